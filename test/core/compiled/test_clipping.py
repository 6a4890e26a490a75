"""What a compiled region holds until the samples' factors are known, and the sums from that."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.compiled import holding, parts
from bpext.core.engine.regions import SecondRun
from bpext.core.kernels import costs
from test import reference
from test.core.compiled.models import assert_exact, batch, gradients, loss_of, twins
from test.extensions.test_clipping import clipped

BOUND = 0.5


def compiled(model, **options):
    return torch.compile(model, backend="aot_eager", **options)


@pytest.fixture
def second_runs(monkeypatch):
    runs, run = [], SecondRun.weighted_sums
    monkeypatch.setattr(SecondRun, "weighted_sums", lambda *x: runs.append(1) or run(*x))
    return runs


@pytest.fixture(params=["stacks", "factors", "arguments"])
def holds(request, monkeypatch):
    if request.param != "stacks":
        monkeypatch.setattr(parts, "MOST_TRACED", 0)
        monkeypatch.setattr(costs, "is_small", lambda *_: False)
    monkeypatch.setattr(holding, "MOST_HELD", 0 if request.param == "arguments" else 100)
    return request.param


def assert_clipped(model, expected, replaces=False):
    field = "grad" if replaces else "clipped_grad"
    reference.assert_results(model, {field: clipped(expected, BOUND)})
    if not replaces:
        assert_exact(model, expected, ())


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("options", [{"breaks": True}, {"returns": "loss"}], ids=str)
def test_each_way_to_hold(holds, options, replaces, second_runs):
    (model, plain), tokens = twins(**options), batch()
    with backpack(ext.ClippedGrad(BOUND, replace_grad=replaces)):
        loss_of(compiled(model)(tokens), tokens).backward()
    assert_clipped(model, gradients(plain, tokens), replaces)
    assert bool(second_runs) == (holds == "arguments")


@pytest.mark.slow
def test_beside_a_statistic_and_another_bound_at_any_size(holds):
    model, plain = twins()
    call, other = compiled(model, dynamic=True), ext.ClippedGrad(2 * BOUND)
    other.savefield = "other"
    for shape in (3, 5), (4, 8), *[(1, 4)] * (holds == "arguments"):
        tokens = batch(*shape)
        model.zero_grad()
        with backpack(ext.ClippedGrad(BOUND), ext.BatchL2Grad(), other):
            loss_of(call(tokens), tokens).backward()
        expected = gradients(plain, tokens)
        assert_clipped(model, expected)
        assert_exact(model, expected, ["batch_l2"])
        reference.assert_results(model, {"other": clipped(expected, 2 * BOUND)})


def test_replacing_beside_several_statistics():
    (model, plain), tokens = twins(), batch()
    with backpack(ext.Variance(), ext.ClippedGrad(BOUND, replace_grad=True), ext.BatchGrad()):
        loss_of(compiled(model)(tokens), tokens).backward()
    expected = gradients(plain, tokens)
    assert_clipped(model, expected, replaces=True)
    reference.assert_first_order(model, expected, ["variance", "grad_batch"])


class Deep(nn.Module):
    def __init__(self, checkpoints, last=torch.sin):
        super().__init__()
        self.checkpoints, self.last = checkpoints, last
        self.layers = nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(96, 96), nn.Tanh())))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False) if self.checkpoints else self.block(x)

    def block(self, x):
        return self.last(self.layers(x))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_only_a_region_that_recomputes_runs_again(checkpoints, second_runs):
    plain, x = Deep(checkpoints).double(), torch.randn(8, 32, 96).double()
    model = extend(copy.deepcopy(plain))
    with backpack(ext.ClippedGrad(BOUND)):
        compiled(model, fullgraph=True)(x).square().sum().backward()
    assert_clipped(model, reference.gradients_of_terms(plain, plain(x).square().sum((1, 2))))
    assert len(second_runs) == checkpoints


class NoisyDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.rand(grad.shape, dtype=grad.dtype).mul(9).exp()


@pytest.mark.parametrize("last", [NoisyDerivative.apply, lambda h: F.dropout(h, 0.5)])
def test_the_sum_is_of_the_gradients_that_gave_the_norms(last, monkeypatch):
    monkeypatch.setattr(holding, "MOST_HELD", 0)
    model, x = extend(Deep(True, lambda h: last(h)).double()), torch.randn(3, 2, 96).double()
    with backpack(ext.ClippedGrad(BOUND), ext.BatchGrad()):
        compiled(model, fullgraph=True)(x).sin().sum().backward()
    assert_clipped(model, {name: p.grad_batch for name, p in model.named_parameters()})


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(3)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def add(self, x, skipped):
        return self.second(x) + skipped

    def forward(self, x):
        return self.add(x, Overwriting.apply(self.first(x)))


def test_a_function_that_overwrites_the_gradient_which_a_region_passes_on(holds):
    plain, x = Skip().double(), torch.randn(3, 2, 4).double()
    model = extend(copy.deepcopy(plain))
    model.add = compiled(model.add)
    with backpack(ext.ClippedGrad(BOUND)):
        model(x).sin().sum().backward()
    terms = (plain.second(x) + 3 * plain.first(x)).sin().sum((1, 2))
    assert_clipped(model, reference.gradients_of_terms(plain, terms))
