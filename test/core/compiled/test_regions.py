"""Models with trainable parameters inside compiled regions."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.compiled import parts
from bpext.core.torch_api import MODES_PASS_GUARDS
from bpext.extensions.firstorder.base import FirstOrderModuleExtension
from test import reference, zoo
from test.core.compiled.models import WORDS, Model, assert_exact, batch, gradients, loss_of, twins
from test.core.compiled.whole_zoo import zoo_outcome
from test.random_models import outcome


def compiled(model, **options):
    return torch.compile(model, **{"backend": "aot_eager"} | options)


def assert_steps(call, model, plain, shapes=((3, 5), (3, 5)), **options):
    """The block opens after the forward pass in the first step, and before it in the next."""
    for step, shape in enumerate(shapes):
        tokens = batch(*shape)
        model.zero_grad()
        loss = None if step % 2 else loss_of(call(tokens), tokens)
        with zoo.first_order():
            (loss_of(call(tokens), tokens) if step % 2 else loss).backward()
        assert_exact(model, gradients(plain, tokens), **options)


@pytest.fixture
def programs(caplog):
    return lambda: sum("is compiling" in record.message for record in caplog.records)


@pytest.mark.parametrize("returns", ["logits", "both", "loss"])
@pytest.mark.parametrize("way", ["wrapped", "extended later", "in place", "blocks", "breaks"])
def test_each_way_to_compile(way, returns):
    model = Model(returns, breaks=way == "breaks").double()
    plain = copy.deepcopy(model)
    call = extend(compiled(model) if way == "extended later" else model)
    if way in ("wrapped", "breaks"):
        call = compiled(model, fullgraph=way == "wrapped")
    for part in {"in place": [model], "blocks": model.blocks}.get(way, ()):
        part.compile(backend="aot_eager")
    if (way, returns) == ("breaks", "loss"):  # No graph has both the input and the loss.
        with pytest.raises(bpext.SampleLayoutError, match="Let the model return such an output"):
            assert_steps(call, model, plain)
        model.returns = "both"
    assert_steps(call, model, plain)


@pytest.mark.slow
@pytest.mark.parametrize("returns", ["logits", "loss"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_new_sizes_compile_no_more_often_than_the_model(dynamic, returns, programs):
    (model, plain), before = twins(returns=returns), counters["stats"]["unique_graphs"]
    shapes = [(3, 5), (3, 8), (3, 9), (4, 11), (5, 5), (2, 6), (1, 4), (1, 7), (7, 2)]
    assert_steps(compiled(model, dynamic=dynamic), model, plain, shapes)
    assert 0 < programs() <= counters["stats"]["unique_graphs"] - before


def test_a_block_compiles_one_program_and_an_idle_step_none(programs):
    model, plain = twins()
    call, tokens = compiled(model), batch()
    loss_of(call(tokens), tokens).backward()
    assert not programs()
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):
            assert_steps(call, model, plain)
            model.zero_grad()
            loss_of(call(tokens), tokens).backward()
            assert_exact(model, gradients(plain, tokens), ())
    assert programs() == 1


@pytest.mark.skipif(not MODES_PASS_GUARDS, reason="Torch 2.6 runs a watched call eagerly.")
@pytest.mark.parametrize("way", ["breaks", "blocks"])
@pytest.mark.parametrize("make", [ext.BatchL2Grad, lambda: ext.ClippedGrad(1)])
def test_several_regions_compile_in_the_first_step_alone(way, make, programs):
    (model, _), tokens, counts = twins(breaks=way == "breaks"), batch(), []
    for block in model.blocks if way == "blocks" else ():
        block.compile(backend="aot_eager")
    call = compiled(model) if way == "breaks" else model
    for _ in range(2):
        with backpack(make()):
            loss_of(call(tokens), tokens).backward()
        counts.append(programs())
    assert counts[1] == counts[0] > 0


def test_a_graph_that_was_traced_for_a_plain_twin():
    model, plain = twins()
    compiled(plain)(batch()).sum().backward()
    plain.zero_grad()
    assert_steps(compiled(model), model, plain)


@pytest.mark.parametrize("returns", ["logits", "loss"])
def test_checkpointing(returns):
    model, plain = twins(returns=returns, checkpoints=True)
    assert_steps(compiled(model, fullgraph=True), model, plain)


def test_autocast():
    model, plain = twins(torch.float32)
    tokens = batch()
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(compiled(model)(tokens), tokens)
    with backpack(ext.BatchGrad()):
        loss.backward()
    for name, expected in gradients(plain, tokens).items():
        found = model.get_parameter(name).grad_batch
        assert found.dtype is torch.float32
        assert (found - expected).norm() < 16 * torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("most", [0, parts.MOST_TRACED])
def test_backward_inside_autocast_keeps_the_precision_of_the_forward_pass(most, monkeypatch):
    monkeypatch.setattr(parts, "MOST_TRACED", most)
    (model, plain), tokens = twins(torch.float32), batch()
    loss = loss_of(compiled(model)(tokens), tokens)
    with torch.autocast("cpu", torch.bfloat16), zoo.first_order():
        loss.backward()
    assert_exact(model, gradients(plain, tokens))


def test_an_empty_batch_is_named():
    call, x = compiled(extend(nn.Linear(4, 3))), torch.randn(0, 4)
    with pytest.raises(bpext.SampleLayoutError, match="empty batch"), zoo.first_order():
        call(x).sum().backward()
    with torch.compiler.set_stance("force_eager"), zoo.first_order():
        call(x).sum().backward()
    assert call.weight.grad_batch.shape == (0, 3, 4)


def test_large_weights_keep_their_factors(monkeypatch):
    monkeypatch.setattr(parts, "MOST_TRACED", 0)
    model, plain = twins()
    assert_steps(compiled(model), model, plain, [(3, 5), (3, 6), (4, 7)])


@pytest.mark.parametrize("most", [0, parts.MOST_TRACED])
def test_convolutions_inside_the_program_and_beside_it(most, monkeypatch, programs):
    monkeypatch.setattr(parts, "MOST_TRACED", most)
    first = nn.Conv2d(2, 3, (3, 2), (2, 1), (2, 0), (2, 3)), nn.Flatten(2)
    plain = nn.Sequential(*first, nn.Conv1d(3, 4, 2, 3, 1), nn.Conv1d(4, 2, 1, groups=2)).double()
    model = extend(copy.deepcopy(plain))
    call = compiled(model)
    for samples in 3, 4, 5:
        x = torch.randn(samples, 2, 7, 6).double()
        model.zero_grad()
        with zoo.first_order():
            call(x).sin().sum().backward()
        assert_exact(model, reference.gradients_of_terms(plain, plain(x).sin().sum((1, 2))))
    assert programs() == 2


class Routed(nn.Module):
    """Sorts the rows by expert, as a mixture of experts does. Each expert has a bias."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(4, 4), nn.Linear(4, 4)
        self.biases = nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        rows = self.first(x).flatten(0, 1)
        experts, order = rows[:, :3].argmax(1).sort()
        moved = (self.shared(rows[order]) + self.biases[experts]).sin()
        return (rows + moved[order.argsort()]).view(x.shape)


def test_a_table_that_sorted_rows_look_up():
    plain = Routed().double()
    model = extend(copy.deepcopy(plain))
    call = compiled(model)
    for shape in (3, 5, 4), (6, 7, 4):
        x = torch.randn(shape).double()
        model.zero_grad()
        with zoo.first_order():
            call(x).square().sum().backward()
        assert_exact(model, reference.gradients_of_terms(plain, plain(x).square().sum((1, 2))))


def test_a_parameter_inside_and_outside():
    model, plain = twins()
    call, tokens = compiled(model), batch()

    def terms(model, call):
        return (call(tokens) @ model.table.weight * model.gain).sin().sum((1, 2))

    with zoo.first_order():
        terms(model, call).sum().backward()
    assert_exact(model, reference.gradients_of_terms(plain, terms(plain, plain)))


@pytest.mark.parametrize("extension", [ext.BatchL2Grad, ext.Variance, ext.SumGradSquared])
def test_one_statistic_alone(extension):
    (model, plain), tokens = twins(), batch()
    with backpack(one := extension()):
        loss_of(compiled(model)(tokens), tokens).backward()
    assert_exact(model, gradients(plain, tokens), [one.savefield])


def test_the_accumulator_and_a_hook():
    (model, plain), tokens, seen = twins(), batch(5), []
    call, accumulator = compiled(model), bpext.Accumulator(model, ext.Variance())
    for part in tokens.split(3):
        with accumulator:
            loss_of(call(part), part).backward()
    accumulator.finish()
    assert_exact(model, gradients(plain, tokens), ["variance"])
    with backpack(ext.BatchGrad(), extension_hook=seen.append):
        loss_of(call(tokens), tokens).backward()
    assert {model.table, model.blocks[1].mix} <= set(seen)


def convolutional():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.Upsample(scale_factor=2)
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(12, 4)).double()


def test_batch_norm_gives_shares_with_its_warning():
    plain, x = convolutional(), torch.randn(4, 2, 5, 5).double()
    model, eager = extend(copy.deepcopy(plain)), extend(copy.deepcopy(plain))
    for call in compiled(model), eager:
        with pytest.warns(bpext.BatchNormWarning), zoo.first_order():
            call(x).sin().sum().backward()
    plain(x).sin().sum().backward()
    # A sample's share is the gradient at its rows of a layer's output, times the layer's input.
    h = plain[0](x)
    (at_output,) = torch.autograd.grad(plain[1:](h).sin().sum(), h, retain_graph=True)
    shares = reference.gradients_of_terms(plain[0], (h * at_output).flatten(1).sum(1))
    reference.assert_close(model[0].weight.grad_batch, shares["weight"])
    for ours, theirs in zip(model.parameters(), eager.parameters()):
        reference.assert_close(ours.grad_batch, theirs.grad_batch, scale=1.0)


@pytest.mark.parametrize(
    "make", [ext.DiagGGNMC, ext.KFAC, ext.DiagGGNExact, ext.KFLR, lambda: ext.BatchDiagGGNMC(2)]
)
@pytest.mark.parametrize("samples", [1, 4])
def test_curvature_is_that_of_an_eager_step(make, samples):
    """Eager steps are tested against dense matrices, and the same seed draws the same labels."""
    model, loss = extend(convolutional().eval()), extend(nn.CrossEntropyLoss())
    model[1].requires_grad_(False)
    eager, x, y = (
        copy.deepcopy(model),
        torch.randn(samples, 2, 5, 5).double(),
        torch.arange(samples),
    )
    for call in compiled(model), eager:
        torch.manual_seed(1)
        with backpack(one := make(), ext.BatchGrad()):
            loss(call(x), y).backward()
    for ours, theirs in zip(*(reference.trainable(x).values() for x in (model, eager))):
        for field in "grad", "grad_batch", one.savefield:
            torch.testing.assert_close(getattr(ours, field), getattr(theirs, field))


class Rule(FirstOrderModuleExtension):
    def __init__(self):
        super().__init__(params=["bias"])

    def bias(self, extension, module, g_inp, g_out, quantities):
        return g_out[0].sum(1)


def with_a_rule():
    extension = ext.BatchGrad()
    extension.set_module_extension(nn.Linear, Rule(), overwrite=True)
    return extension


@pytest.mark.parametrize("make", [ext.DiagHessian, ext.GGNMP, ext.KFRA, with_a_rule])
def test_what_needs_an_eager_graph_says_so(make):
    (model, plain), tokens, loss = twins(), batch(), extend(nn.CrossEntropyLoss())
    call = compiled(model)
    with pytest.raises(bpext.UnsupportedError, match="needs an eager graph"), backpack(make()):
        loss(call(tokens).view(-1, WORDS), tokens.flatten()).backward()
    assert_steps(call, model, plain)


def test_an_operation_without_a_rule_is_named():
    layer, x = nn.Bilinear(3, 3, 2).double(), torch.randn(4, 3).double()
    expected = reference.gradients_of_terms(layer, layer(x, x.sin()).square().sum(1))
    with pytest.warns(bpext.SlowPathWarning, match="trilinear"), zoo.first_order():
        compiled(extend(layer))(x, x.sin()).square().sum().backward()
    assert_exact(layer, expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler.")
def test_inductor_from_a_cold_and_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        torch.compiler.reset()
        layers = nn.Embedding(WORDS, 4), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, WORDS)
        plain, tokens = nn.Sequential(*layers).double(), batch()
        model = extend(copy.deepcopy(plain))
        with backpack(ext.BatchL2Grad()):
            loss_of(torch.compile(model)(tokens), tokens).backward()
        terms = F.cross_entropy(plain(tokens).mT, tokens, reduction="none").sum(1)
        assert_exact(model, reference.gradients_of_terms(plain, terms), ["batch_l2"])


#: `make compiled` runs the whole zoo.
SERVED = "bias_added_in_place class_token encoder_decoder_with_skip one_condition_comes_first"
MISLEADING = """batch_statistic_beside_logits sorted_batch state_before_output time_major_folded
    time_major_in_batch_major_out"""


@pytest.mark.parametrize("name", SERVED.split() + MISLEADING.split())
def test_the_zoo(name):
    assert zoo_outcome(name) in (["exact"] if name in SERVED else ["exact", "slow", "refused"])


@pytest.mark.parametrize("seed", [1, 2])
def test_random_models(seed):
    assert outcome(seed, "aot_eager")[0] in ("exact", "refused")


def test_a_constant_survives_a_first_backward_pass_that_is_undone():
    assert outcome(59, "aot_eager")[0] == "exact"
