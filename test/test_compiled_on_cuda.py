"""Compiled graphs for a card, which differ from the CPU's. DEVICE=cpu runs most on a CPU."""

import copy
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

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


def test_dynamic_shapes():
    assert_steps(*language(), [E.BatchL2Grad()], autocast=True, dynamic=True)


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
