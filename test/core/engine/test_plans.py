"""A plan is made once, serves other sizes, and is never used for a step that it does not fit."""

import copy
import cProfile
import gc
import pickle
import pstats
import types
import warnings
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bpext
from bpext import backpack, extend
from bpext.core.engine import cache, plan
from bpext.extensions import (
    KFAC,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagGGNExact,
    DiagGGNMC,
    ModuleExtension,
    Variance,
)
from test.reference import assert_close, assert_first_order, per_sample_gradients

WIDTH = 4


@pytest.fixture(autouse=True)
def empty_cache():
    cache.clear()


@pytest.fixture
def plans(monkeypatch):
    """Counts the plans that are made."""
    made, make = [], plan.Plan.__init__
    monkeypatch.setattr(plan.Plan, "__init__", lambda *a, **k: made.append(1) or make(*a, **k))
    return made


@dataclass(frozen=True)
class Setting:
    """All that may differ between two steps. Most changes leave the graph's wiring as it is."""

    samples: int = 3
    length: int = 5
    swapped: tuple[int, int] = (1, 2)
    softmax_axis: int = -1
    flipped_axis: int = 1
    alpha: float = 1.0
    stride: int = 1
    padding_idx: int | None = None
    order: int = 0
    training: bool = False
    frozen: str = ""
    tied: bool = False
    generation: int = 0
    hook: str = ""
    rule: bool = False


CHANGES = {
    "samples": st.integers(1, 5),
    "length": st.integers(1, 5),
    "swapped": st.sampled_from([(0, 1), (0, 2), (1, 2), (1, 1)]),
    "softmax_axis": st.integers(-1, 1),
    "flipped_axis": st.integers(0, 2),
    "alpha": st.sampled_from([1.0, -2.0]),
    "stride": st.integers(1, 2),
    "padding_idx": st.sampled_from([None, 0, 2]),
    "order": st.integers(0, 3),
    "training": st.booleans(),
    "frozen": st.sampled_from(["", "first.weight", "second.bias", "norm.weight", "table.weight"]),
    "tied": st.booleans(),
    "generation": st.integers(0, 1),
    "hook": st.sampled_from(["", "node", "tensor", "forward"]),
    "rule": st.booleans(),
}


class Changeable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.first, self.second, self.third = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv, self.batch_norm = nn.Conv1d(WIDTH, WIDTH, 1), nn.BatchNorm1d(WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.spare = [[nn.Parameter(torch.randn(WIDTH, WIDTH).double()) for _ in range(2)]]

    def configure(self, setting):
        self.setting = setting
        self.train(setting.training)
        self.table.padding_idx, self.conv.stride = setting.padding_idx, (setting.stride,)
        own = self.spare[0][setting.generation]
        self.third.weight = self.first.weight if setting.tied else own
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name != setting.frozen)
            parameter.grad = None
        self.second._forward_hooks.pop("test", None)
        if setting.hook == "forward":
            self.second._forward_hooks["test"] = lambda module, args, output: output.sin()

    def forward(self, tokens):
        s = self.setting
        h = self.first(self.table(tokens)).transpose(*s.swapped)
        h = h.softmax(s.softmax_axis).flip(s.flipped_axis).transpose(*s.swapped)
        order = torch.randperm(len(h), generator=torch.Generator().manual_seed(s.order))
        h = self.second(self.norm(h[order]))
        if s.hook == "tensor" and h.requires_grad:
            h.register_hook(torch.neg)
        rows = torch.addmm(self.third.bias, h.flatten(0, 1), self.third.weight.t(), alpha=s.alpha)
        if s.hook == "node":
            rows.grad_fn.register_hook(lambda grads, _: self.seen.append(grads[2]))
        h = self.conv(self.batch_norm(rows.view(h.shape).mT.repeat(1, 1, 2))).mT
        return torch.add(h * self.gain, self.gain, alpha=s.alpha)


class ConvBias(ModuleExtension):
    def bias(self, ext, module, g_inp, g_out, nothing):
        assert module.input0.shape[0] == len(g_out[0])
        return g_out[0].sum(2)


def assert_step_is_exact(model, setting):
    model.configure(setting)
    model.seen = []
    tokens = torch.randint(WIDTH, (setting.samples, setting.length))
    output = model(tokens)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    batch_grad, model.seen = BatchGrad(), []
    loss = model(tokens).sin().sum()
    if setting.rule:
        batch_grad.set_module_extension(nn.Conv1d, ConvBias(["bias"]), overwrite=True)
    with warnings.catch_warnings(record=True) as caught, backpack(batch_grad, BatchL2Grad()):
        warnings.simplefilter("always")
        loss.backward()
    mixes = setting.training and setting.samples > 1
    assert any(one.category is bpext.BatchNormWarning for one in caught) == mixes
    if not mixes:
        assert_first_order(model, gradients, ["grad_batch", "batch_l2"])
    for name, gradient in gradients.items():
        parameter = model.get_parameter(name)
        assert_close(parameter.grad, gradient.sum(0), name, scale=1e-3)
        assert_close(parameter.grad_batch.sum(0), gradient.sum(0), name, scale=1e-3)
    if setting.hook == "node" and model.third.weight.requires_grad:
        assert model.seen[0] is not None


change = st.sampled_from(sorted(CHANGES)).flatmap(lambda k: st.tuples(st.just(k), CHANGES[k]))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(change, min_size=1, max_size=2), min_size=4, max_size=8))
def test_whatever_changes_between_two_steps_the_next_result_is_exact(steps):
    cache.clear()
    torch.manual_seed(0)
    model, setting = extend(Changeable().double()), Setting()
    assert_step_is_exact(model, setting)
    for changes in steps:
        setting = replace(setting, **dict(changes))
        assert_step_is_exact(model, setting)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def transformer(depth=2):
    return nn.Sequential(nn.Embedding(9, 8), *(Block() for _ in range(depth)), nn.Linear(8, 9))


def step(model, extension, samples=5, length=7):
    tokens = torch.randint(9, (samples, length))
    loss = extend(nn.CrossEntropyLoss())(model(tokens).flatten(0, 1), tokens.flatten())
    with backpack(extension):
        loss.backward()
    return tokens


@pytest.mark.parametrize("make", [Variance, lambda: ClippedGrad(1.0), DiagGGNMC, KFAC])
def test_one_plan_serves_every_batch_size_and_length_and_each_copy(plans, make):
    model = extend(transformer())
    for samples, length in (5, 7), (11, 7), (5, 13), (6, 10), (5, 7):
        step(model, make(), samples, length)
    step(copy.deepcopy(model), make())
    assert len(plans) == 1


def test_a_reused_plan_reports_and_computes_with_the_sizes_of_its_step(plans):
    model = extend(transformer().double())
    step(model, BatchGrad())
    tokens = step(model, BatchGrad(), samples=11, length=6)
    assert len(plans) == 1 and "axis 0 of [11, 6, 24]" in bpext.explain(model)
    output = model(tokens)
    loss = F.cross_entropy(output.flatten(0, 1), tokens.flatten())
    assert_first_order(model, per_sample_gradients(model, output, loss), ["grad_batch"])


def test_curvature_from_a_reused_plan_matches_autograd(plans):
    model = extend(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)).double())
    for samples in 4, 7:
        x = torch.randn(samples, 3).double()
        with backpack(DiagGGNExact()):
            extend(nn.MSELoss(reduction="sum"))(
                model(x), torch.zeros(samples, 2).double()
            ).backward()
    rows = [torch.autograd.grad(z, model[0].weight, retain_graph=True) for z in model(x).flatten()]
    assert_close(model[0].weight.diag_ggn_exact, 2 * sum(row**2 for (row,) in rows))
    assert len(plans) == 1


def test_an_index_that_leaves_the_samples_in_place_needs_no_new_plan(plans):
    class Last(nn.Linear):
        def forward(self, x, last):
            return super().forward(x)[torch.arange(len(x)), last]

    model, x = extend(Last(3, 2).double()), torch.randn(5, 7, 3).double()
    for _ in range(3):
        output = model(x, torch.randint(7, (5,)))
        gradients = per_sample_gradients(model, output, output.sin().sum())
        with backpack(BatchGrad()):
            output.sin().sum().backward()
        assert_first_order(model, gradients, ["grad_batch"])
    assert len(plans) == 1


def reachable(start):
    seen, unseen = {}, [start]
    while unseen:
        one = unseen.pop()
        if id(one) not in seen and not isinstance(one, (type, types.ModuleType)):
            seen[id(one)] = one
            is_function = isinstance(one, types.FunctionType)
            unseen += (one.__closure__ or ()) if is_function else gc.get_referents(one)
    return seen.values()


def test_the_cache_holds_no_tensor_node_or_module():
    model = extend(transformer())
    for extension in Variance(), DiagGGNMC(), KFAC():
        step(model, extension)
    assert len(cache.kept_graphs()) == 3
    heavy = torch.Tensor, nn.Module, torch.autograd.graph.Node
    assert not [one for one in reachable(cache._graphs) if isinstance(one, heavy)]
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None


def test_plans_are_neither_pickled_nor_copied_with_the_model():
    model = extend(transformer())
    before = pickle.dumps(model)
    step(model, Variance())
    model.zero_grad()
    for parameter in model.parameters():
        del parameter.variance
    assert len(pickle.dumps(model)) == len(before)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_GRAPHS", 3)
    for depth in range(6):
        step(extend(transformer(depth)), BatchL2Grad())
    assert len(cache.kept_graphs()) == 3
    monkeypatch.setattr(cache, "MOST_OPERATIONS", 100)
    step(extend(transformer(1)), BatchL2Grad())
    assert sum(len(graph.operations) for graph in cache.kept_graphs()) <= 100


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.last = nn.Embedding(5, 4), nn.Conv1d(2, 3, 2), nn.Linear(3, 2)

    def forward(self, tokens):
        pieces = [h[:, : 2 + n % 3] for n, h in enumerate(self.table(tokens))]
        return torch.stack([self.last(self.conv(h[None]).mean(2))[0] for h in pieces])


def cell_in_a_loop(steps):
    cell, state = extend(nn.RNNCell(4, 4)), None
    for x in torch.randn(steps, 3, 4):
        state = cell(x, state)
    return state.sum()


def batch_norms(layers):
    parts = [part for _ in range(layers) for part in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
    return extend(nn.Sequential(*parts))(torch.randn(3, 4)).sum()


def loop_over_samples(samples):
    return extend(Looping())(torch.randint(5, (samples, 2))).sum()


class Numbers(TorchDispatchMode):
    """Counts those that operations write."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.count += result.numel()
        return result


@pytest.mark.filterwarnings("ignore::bpext.BatchNormWarning")
@pytest.mark.parametrize("make", [cell_in_a_loop, batch_norms, loop_over_samples])
def test_cost_grows_linearly_with_the_graph(make):
    def cost(size):
        first, second = make(size), make(size)
        with cProfile.Profile() as profile, backpack(BatchL2Grad()):
            first.backward()
        with Numbers() as numbers, backpack(BatchL2Grad()):
            second.backward()
        return pstats.Stats(profile).total_calls, numbers.count

    cost(3)
    for small, large in zip(cost(15), cost(150)):
        assert large < 12 * small


def test_a_loop_over_samples_of_different_sizes_is_exact():
    model, tokens = extend(Looping().double()), torch.randint(5, (7, 2))
    output = model(tokens)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with backpack(BatchGrad(), Variance()):
        output.sin().sum().backward()
    assert_first_order(model, gradients, ["grad_batch", "variance"])
