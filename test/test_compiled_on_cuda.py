"""Compiled graphs for a card, which differ from the CPU's. DEVICE=cpu runs most on a CPU."""

import copy
import os
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bpext
from bpext import backpack, extend
from bpext import extensions as E
from test import reference

DEVICE = os.environ.get("DEVICE", "cuda")
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs CUDA"
)
cuda_only = pytest.mark.skipif(DEVICE != "cuda", reason="has no CPU counterpart")
#: Inductor's kernels need a real driver.
BACKEND = "aot_eager" if "simulated_device" in sys.modules else "inductor"
inductor_only = pytest.mark.skipif(BACKEND != "inductor", reason="needs Inductor")
#: It is odd, so that Inductor may pad the head's product.
WORDS = 1001


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Language(nn.Module):
    def __init__(self, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.attend = attend
        self.table, self.qkv = nn.Embedding(WORDS, 64), nn.Linear(64, 192)
        self.first, self.last = nn.LayerNorm(64), nn.RMSNorm(64, eps=1e-6)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, tokens):
        h = self.table(tokens)
        q, k, v = self.qkv(self.first(h)).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        h = h + self.attend(q, k, v).transpose(1, 2).flatten(2)
        return F.linear(self.last(h), self.table.weight)


def language(attend=F.scaled_dot_product_attention):
    return Language(attend), torch.randint(WORDS, (4, 128))


def images():
    stem = nn.Conv2d(3, 64, 3), nn.GroupNorm(4, 64), nn.GELU(), nn.Conv2d(64, 64, 3, 2)
    head = nn.BatchNorm2d(64).eval(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, *head), torch.randn(4, 3, 24, 24)


def terms_of(output):
    """The targets differ, or else bfloat16's rounding would be most of the variance."""
    output = output.to(torch.promote_types(output.dtype, torch.float32)).flatten(1)
    return (output - torch.arange(len(output), device=output.device)[:, None]).square()


def assert_steps(model, x, extensions, autocast=False, **options):
    model, x = model.to(DEVICE), x.to(DEVICE)
    plain = copy.deepcopy(model).double()
    plain.attend = F.scaled_dot_product_attention
    terms = terms_of(plain(x.double() if x.is_floating_point() else x)).mean(1)
    gradients = reference.gradients_of_terms(plain, terms)
    norms = sum(g.flatten(1).square().sum(1) for g in gradients.values()).sqrt()
    factors = (0.01 / norms).clamp(max=1)
    expected = reference.statistics(gradients)
    expected["clipped_grad"] = {k: torch.tensordot(factors, g, 1) for k, g in gradients.items()}
    expected["grad"] = {name: g.sum(0) for name, g in gradients.items()}
    call = torch.compile(extend(model), backend=BACKEND, **options)
    for _ in range(2):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            output = call(x)
        with backpack(*extensions):
            terms_of(output).mean(1).sum().backward()
    for field in ["grad", *(extension.savefield for extension in extensions)]:
        largest = max(value.norm() for value in expected[field].values())
        for name, parameter in model.named_parameters():
            wanted = expected[field][name]
            error = (getattr(parameter, field) - wanted).norm() / max(wanted.norm(), largest / 100)
            assert error < (5e-2 if autocast else 2e-4), f"{name}.{field} is off by {error:.1e}"


REQUESTS = {
    "statistics": lambda: [E.BatchL2Grad(), E.Variance()],
    "clipping": lambda: [E.ClippedGrad(0.01)],
}


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", [language, images])
def test_first_order(build, autocast, request_name):
    assert_steps(*build(), REQUESTS[request_name](), autocast)


@pytest.mark.parametrize("build", [language, images])
def test_clipping_by_a_second_run(build, monkeypatch):
    monkeypatch.setattr("bpext.core.compiled.holding.MOST_HELD", 0)
    assert_steps(*build(), [E.ClippedGrad(0.01)], autocast=True, dynamic=build is language)


def test_dynamic_shapes():
    assert_steps(*language(), [E.BatchL2Grad()], autocast=True, dynamic=True)


class Noisy(nn.Module):
    """Returns its dropout's mask too. On a card, the recomputation has generators of its own."""

    def __init__(self, last):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), last

    def block(self, x, mask=None):
        h = self.first(x).sin()
        mask = F.dropout(torch.ones_like(h), 0.5) if mask is None else mask
        return self.last(*[h * mask] * (1 + isinstance(self.last, nn.Bilinear))), mask

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def noisy(last):
    model, x = Noisy(last).to(DEVICE).double(), torch.randn(4, 6, device=DEVICE).double()
    plain = copy.deepcopy(model)

    def expected(mask):
        return reference.gradients_of_terms(plain, plain.block(x, mask)[0].square().sum(1))

    call, loss = torch.compile(extend(model), backend=BACKEND), extend(nn.MSELoss(reduction="sum"))

    def forward():
        output, mask = call(x)
        return loss(output, torch.zeros_like(output)), expected(mask)

    return model, forward


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@pytest.mark.parametrize("way", ["one program", "curvature", "each sample"])
def test_dropout_under_a_checkpoint_stays_in_step(way):
    model, forward = noisy(nn.Bilinear(6, 6, 3) if way == "each sample" else nn.Linear(6, 3))
    extensions = [E.BatchGrad(), *[E.DiagGGNMC()] * (way == "curvature")]

    def backward(loss, gradients, is_measured, keeps=False):
        model.zero_grad()
        with backpack(*extensions) if is_measured else nullcontext():
            loss.backward(retain_graph=keeps)
        reference.assert_results(model, {"grad": {k: g.sum(0) for k, g in gradients.items()}})
        if is_measured:
            reference.assert_results(model, {"grad_batch": gradients})

    with torch._functorch.config.patch(donated_buffer=False):
        for is_measured in True, False, False, True, True, False:
            backward(*forward(), is_measured)
        first, second, third = forward(), forward(), forward()
        backward(*second, True, keeps=True)
        for step, is_measured in (first, True), (third, False), (second, False), (forward(), False):
            backward(*step, is_measured)


@cuda_only
def test_generators_that_cannot_be_rewound_are_refused(monkeypatch):
    monkeypatch.setattr("bpext.core.torch_api.draws._COUNTS", ["renamed"])
    model, forward = noisy(nn.Linear(6, 3))
    with pytest.raises(bpext.UnsupportedError, match="graphsafe_rng"), backpack(E.BatchGrad()):
        forward()[0].backward()
    torch.compiler.reset()
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        loss, gradients = forward()
    with backpack(E.BatchGrad()):
        loss.backward()
    reference.assert_results(model, {"grad_batch": gradients})


@inductor_only
def test_padded_products():
    with torch._inductor.config.patch(force_shape_pad=True):
        assert_steps(*language(), [E.BatchL2Grad()], autocast=True)


@cuda_only
@inductor_only
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    assert_steps(*language(flex_attention), [E.BatchL2Grad()])


@cuda_only
@inductor_only
def test_cuda_graphs_are_refused_by_name():
    with pytest.raises(bpext.UnsupportedError, match="reduce-overhead"):
        assert_steps(*language(), [E.BatchL2Grad()], mode="reduce-overhead")
