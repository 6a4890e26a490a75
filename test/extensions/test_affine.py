"""Norms or sums of squares by themselves, on linear maps that see one row of each sample."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bpext import backpack, extend
from bpext.core.forms import Form
from bpext.core.kernels import costs
from bpext.extensions import BatchL2Grad, DiagGGNExact, SumGradSquared
from test.reference import assert_first_order, assert_results, double_copy, gradients_of_terms

MAPS = [
    F.linear,
    lambda x, w, b: x @ w + b,
    lambda x, w, b: torch.addmm(b, x, w),
    lambda x, w, b: torch.addmm(b, x, w, alpha=2),
    lambda x, w, b: torch.addmm(b, x, w.T, beta=0.5),
    lambda x, w, b: torch.addmm(b[:1], x, w),
    lambda x, w, b: torch.addmm(x * b, x, w),
    lambda x, w, b: torch.addmm(b[:, None], w, x.T).T,
    lambda x, w, b: F.linear(x.flip(0), w, b).flip(0),
    lambda x, w, b: F.linear(F.linear(x, w, b).sin(), w),
    lambda x, w, b: F.linear(x.double(), w.double(), b.double()).to(x),
    lambda x, w, b: F.linear(x, 2 * w, b),
    lambda x, w, b: F.linear(torch.cat([x, -x]), w, b).unflatten(0, (2, -1)).prod(0),
]


class Chain(nn.Module):
    def __init__(self, maps, width):
        super().__init__()
        self.maps = maps
        self.weights = nn.ParameterList(torch.randn(width, width) / width for _ in maps)
        self.biases = nn.ParameterList(torch.randn(width) for _ in maps)

    def forward(self, x):
        for function, weight, bias in zip(self.maps, self.weights, self.biases):
            x = function(x, weight, bias).sin()
        return x


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(MAPS), min_size=1, max_size=3),
    st.sampled_from([1, 3, 4]),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([None, "weights.0", "biases.0"]),
    st.sampled_from([BatchL2Grad, SumGradSquared]),
    st.booleans(),
)
def test_results_and_gradients_match_autograd(maps, width, dtype, frozen, statistic, slow_blas):
    torch.manual_seed(0)
    model = Chain(maps, width).to(dtype)
    if frozen:
        model.get_parameter(frozen).requires_grad_(False)
    plain, totals = double_copy(model), {}
    for samples in 4, 3, 1:
        x = torch.randn(samples, width, dtype=dtype)
        expected = gradients_of_terms(plain, plain(x.double()).square().sum(1))
        with backpack(statistic()), mock.patch.object(costs, "blas_is_slow", lambda _: slow_blas):
            extend(model)(x).square().sum().backward()
        totals = {name: totals.get(name, 0) + g.sum(0) for name, g in expected.items()}
        assert_first_order(model, expected, [statistic().savefield])
        assert_results(model, {"grad": totals})


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(MAPS), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([None, "weights.0", "biases.0"]),
)
def test_the_diagonal_of_one_column_matches_autograd(maps, dtype, frozen):
    torch.manual_seed(0)
    model = nn.Sequential(Chain(maps, 3), nn.Linear(3, 1)).to(dtype)
    if frozen:
        model[0].get_parameter(frozen).requires_grad_(False)
    plain, loss = double_copy(model), extend(nn.MSELoss(reduction="sum"))
    for samples in 4, 3, 1:
        x = torch.randn(samples, 3, dtype=dtype)
        rows = gradients_of_terms(plain, plain(x.double())[:, 0])
        with backpack(DiagGGNExact()):
            loss(extend(model)(x), x[:, :1]).backward()
        expected = {name: 2 * one.square().sum(0) for name, one in rows.items()}
        assert_results(model, {"diag_ggn_exact": expected})


@pytest.mark.parametrize("size", [1, 1e22, 1e-24])
def test_squares_need_no_form_and_no_factor_leaves_float32(monkeypatch, size):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 3), size * torch.randn(5, 6)
    grad = torch.randn(5, 3) / size**0.5
    plain = copy.deepcopy(model).double()
    expected = gradients_of_terms(plain, (plain(x.double()) * grad).sum(1))
    monkeypatch.delattr(Form, "__init__")
    with backpack(SumGradSquared()):
        extend(model)(x).backward(grad)
    for name, rows in expected.items():
        found = model.get_parameter(name).sum_grad_squared
        torch.testing.assert_close(found.double(), rows.square().sum(0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("samples", [5, 1500])
@pytest.mark.parametrize("size", [1, 1e22, 1e-24])
def test_no_form_is_made_and_no_factor_leaves_float32(monkeypatch, size, samples):
    model, x = nn.Linear(6, 3), size * torch.randn(samples, 6)
    grad = torch.randn(samples, 3) / size**0.5
    plain = copy.deepcopy(model).double()
    expected = gradients_of_terms(plain, (plain(x.double()) * grad).sum(1)[:5])
    monkeypatch.delattr(Form, "__init__")
    with backpack(BatchL2Grad()):
        extend(model)(x).backward(grad)
    for name, rows in expected.items():
        found = model.get_parameter(name).batch_l2
        assert found.dtype is torch.float32
        wanted = rows.flatten(1).square().sum(1)
        torch.testing.assert_close(found[:5].double(), wanted, rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:Initializing zero-element", "ignore:.*degrees of freedom")
@pytest.mark.parametrize("statistic", [BatchL2Grad, SumGradSquared])
@pytest.mark.parametrize("widths", [(0, 3), (3, 0)])
def test_a_layer_without_inputs_or_outputs(widths, statistic):
    model = nn.Sequential(nn.Linear(*widths), nn.Linear(widths[1], 1))
    plain, x = double_copy(model), torch.randn(5, widths[0])
    expected = gradients_of_terms(plain, plain(x.double()).square().sum(1))
    with backpack(statistic()):
        extend(model)(x).square().sum().backward()
    assert_first_order(model, expected, [statistic().savefield])
