"""Curvatures that users define, and GGNGram, on a model with tied, norm and bare parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.derivatives.basederivatives import BaseParameterDerivatives
from bpext.core.forms import inner_products
from bpext.extensions import Need
from test.dense_curvature import Dense, Net, Problem, randn, weight
from test.operators import dense as cases
from test.reference import assert_close


def run(case, *extensions):
    model = extend(copy.deepcopy(case.model))
    with backpack(*extensions):
        extend(copy.deepcopy(case.loss))(model(case.x), case.y).backward()
    return {name: model.get_parameter(name) for name in case.places() if name != "unused"}


@pytest.mark.parametrize("by_factors", [False, True])
@pytest.mark.parametrize("build", [cases.tied, cases.convolutional])
def test_the_gram_matrix_has_the_spectrum(build, by_factors, monkeypatch):
    monkeypatch.setattr(inner_products, "_work", lambda *_: 0 if by_factors else 10**18)
    monkeypatch.setattr(ext.secondorder.columns, "MOST_COLUMNS", 2)
    case = cases.solved(build)
    parameters = run(case, ext.GGNGram(), ext.SqrtGGNExact()).values()
    for p in parameters:
        rows = p.sqrt_ggn_exact.flatten(0, 1).flatten(1)
        assert_close(p.ggn_gram, rows @ rows.T)
    ours, theirs = (
        torch.linalg.eigvalsh(x)[-12:]
        for x in (sum(p.ggn_gram for p in parameters), case.matrices["ggn"])
    )
    assert_close(ours, theirs)
    assert next(iter(run(case, ext.GGNGram(2)).values())).ggn_gram.shape == (16, 16)


class Traces(ext.CurvatureStatistic):
    needs = Need.SQUARED_NORMS, Need.SUM_OF_SQUARES

    def evaluate(self, columns):
        return columns[Need.SQUARED_NORMS], columns[Need.SUM_OF_SQUARES].max(), columns.name


def test_a_curvature_statistic():
    case = cases.solved(cases.tied)
    for name, p in run(case, Traces("traces")).items():
        diagonal = case.matrices["ggn"].diag()[case.places()[name]]
        assert p.traces[0].shape == (8,) and p.traces[0][6] == 0 and p.traces[2] == name
        assert_close(p.traces[0].sum(), diagonal.sum())
        assert_close(p.traces[1], diagonal.max())
    assert all(
        issubclass(x, ext.CurvatureStatistic) for x in (ext.DiagGGNMC, ext.KFAC, ext.GGNGram)
    )


def test_a_need_that_is_not_listed_is_named():
    class Greedy(Traces):
        def evaluate(self, columns):
            return columns[Need.DENSE]

    with pytest.raises(bpext.UsageError, match="`needs`"):
        run(cases.solved(cases.tied), Greedy("greedy"))


class Columns(ext.OperationExtension):
    quantity_layout = "columns"

    def at_loss(self, loss):
        return loss.columns()

    def at_parameter(self, parameter, columns):
        return columns.square().sum(0)


def test_columns_cross_any_graph():
    case = cases.solved(cases.tied)
    one = cases.reference(case.model, case.loss, case.x[1:2], case.y[1:2])
    for name, p in run(one, Columns("own")).items():
        assert_close(p.own.flatten(), one.matrices["ggn"].diag()[one.places()[name]])


class HesScale(ext.OperationExtension):
    def at_loss(self, loss):
        return loss.hessian_diagonal()

    def elementwise(self, op, diagonal):
        return op.pull_squared(diagonal) + op.curvature()

    def linear(self, op, diagonal):
        return op.pull_squared(diagonal)


def squared_jacobian(function, x):
    return torch.autograd.functional.jacobian(function, x).reshape(-1, x.numel()).square()


LINEAR = {
    "linear": (lambda x, w: F.linear(x, w, w[:, 0].detach()), (2, 4, 3), (5, 3)),
    "scaled": (lambda x, w: torch.addmm(w[0].detach(), x, w, alpha=-0.5), (2, 3), (3, 5)),
    "batched": (lambda x, w: x @ w, (2, 4, 3), (2, 3, 5)),
    "convolution": (lambda x, w: F.conv2d(x, w, stride=2, groups=2), (2, 4, 5, 5), (6, 2, 2, 3)),
    "gain and mean": (lambda x, w: (x * w).mean(2), (2, 4, 3), (3,)),
    "difference": (lambda x, w: torch.cat([x - w, -2 * x.flip(1)], 1).mT, (2, 4, 3), (4, 1)),
}


@pytest.mark.parametrize("name", LINEAR)
def test_entries_cross_by_the_squared_jacobian(name):
    function, *shapes = LINEAR[name]
    model = extend(
        Net(lambda m, x: function(x + m.shift, m.w), shift=weight(*shapes[0]), w=weight(*shapes[1]))
    )
    x = randn(*shapes[0])
    output = model(x)
    scales = torch.rand_like(output)
    with backpack(HesScale("h")):
        (scales * output.square()).sum().backward()
    x, top = x + model.shift.detach(), 2 * scales.flatten()
    assert_close(model.shift.h.flatten(), top @ squared_jacobian(lambda x: function(x, model.w), x))
    assert_close(model.w.h.flatten(), top @ squared_jacobian(lambda w: function(x, w), model.w))


def test_a_chain_of_single_units_gets_its_hessian():
    def body(m, x):
        h = F.gelu(m.a(x))
        return m.b((h * m.gain).tanh().pow(3))

    layers = {"a": nn.Linear(2, 1), "b": nn.Linear(1, 1), "gain": weight(1)}
    problem = Problem(
        Net(body, **layers), randn(3, 2), objective=lambda _, z: (z - 1).square().sum()
    )
    model, value = problem.run(HesScale("h")), problem.forward(problem.model, [])[1]
    for name, p in problem.model.named_parameters():
        grad = cases.gradient(value, [p], create_graph=True)
        assert_close(model.get_parameter(name).h.flatten(), cases.jacobian(grad, [p]).diag())


def test_a_missing_rule_and_a_wrong_shape_are_named():
    class Sloppy(HesScale):
        def other(self, op, diagonal):
            return diagonal.sum()

    with pytest.raises(bpext.UnsupportedError, match="no rule for NativeLayerNorm"):
        run(cases.solved(cases.tied), HesScale("h"))
    with pytest.raises(bpext.RuleError, match=r"Sloppy\.other returned \[\]"):
        run(cases.solved(cases.tied), Sloppy("h"))


# Rules for modules


class Gate(nn.Module):
    def forward(self, value, gate):
        return value * gate


def rule(backpropagate, **results):
    methods = {name: staticmethod(function) for name, function in results.items()}
    kind = type(
        "Rule", (ext.ModuleExtension,), {"backpropagate": staticmethod(backpropagate), **methods}
    )
    return kind(list(results))


class Diagonal(ext.BackpropExtension):
    quantity_layout = "entries"

    def __init__(self, gate):
        linear = rule(
            lambda e, m, i, o, q: q @ m.weight.square(), bias=lambda e, m, i, o, q: q.sum((0, 1))
        )
        loss = rule(lambda e, m, *_: torch.full_like(m.input0, 2))
        super().__init__("own", {nn.Linear: linear, nn.MSELoss: loss, Gate: rule(gate)})

    def expects_backpropagation_quantities(self):
        return True

    def accumulate_backpropagated_quantities(self, existing, other):
        return existing + other


def gated():
    def body(m, x):
        left, right = m.left(x), m.right(x)
        return m.flat((m.gate(left, right) + left).mT)

    model = Net(body, left=nn.Linear(2, 3), right=nn.Linear(2, 3), gate=Gate(), flat=nn.Flatten())
    model.left.weight.requires_grad = model.right.weight.requires_grad = False
    return Problem(
        model, randn(4, 5, 2), [nn.MSELoss(reduction="sum")], lambda f, z: f[0](z, z.detach() * 0)
    )


def test_a_rule_gives_each_input_its_own_quantity():
    problem = gated()
    model = problem.run(
        Diagonal(lambda e, m, i, o, q: (q * m.input1.square(), q * m.input0.square()))
    )
    left, right = problem.model.left(problem.x), problem.model.right(problem.x)
    assert_close(model.left.bias.own, (2 * right.square() + 2).sum((0, 1)))
    assert_close(model.right.bias.own, 2 * left.square().sum((0, 1)))
    with pytest.raises(bpext.RuleError, match="a tuple with one for each"):
        problem.run(Diagonal(lambda e, m, i, o, q: q * m.input1.square()))


def test_a_derivative_object_is_for_the_first_input_alone():
    class Ruled(Gate):
        pass

    class FirstInput(BaseParameterDerivatives):
        def _jac_t_mat_prod(self, module, g_inp, g_out, mat, subsampling=None):
            return mat * module.input1

    bpext.register_derivatives(Ruled, FirstInput())
    (problem := gated()).model.gate = Ruled()
    model, dense = problem.run(ext.DiagGGNExact()), Dense(problem)
    assert_close(model.right.bias.diag_ggn_exact, dense.ggn("right.bias").diag())


def test_a_matrix_for_each_sample_is_not_taken_for_columns():
    class Blocks(ext.BackpropExtension):
        def expects_backpropagation_quantities(self):
            return True

    blocks = rule(lambda e, m, *_: torch.eye(4).double().expand(4, 4, 4))
    rules = {nn.MSELoss: blocks, nn.Linear: rule(lambda *x: x[-1], bias=lambda *x: x[-1])}
    model = Net(lambda m, x: m.a(x).tanh(), a=nn.Linear(2, 4))
    model.a.weight.requires_grad = False
    problem = Problem(model, randn(4, 2), [nn.MSELoss()], lambda f, z: f[0](z, z.detach() * 0))
    with pytest.raises(bpext.UnsupportedError, match="State `quantity_layout`"):
        problem.run(Blocks("own", rules))


# Kronecker factors

SCALINGS = {
    "number": lambda w: w / 6,
    "rows": lambda w: torch.arange(30.0)[:, None] * w,
    "columns": lambda w: -(w * (torch.arange(36) % 3 > 0)),
}


@pytest.mark.parametrize("name", SCALINGS)
@pytest.mark.parametrize("copies", [1, 2])
def test_a_scaled_weight_keeps_its_factors(name, copies):
    model = Net(
        lambda m, x: m.b(F.linear(x, SCALINGS[name](m.w) / 30).tanh()),
        w=weight(30, 36),
        b=nn.Linear(30, 3),
    )
    problem = Problem(model, randn(1, 36).repeat(copies, 1))
    assert_close(torch.kron(*problem.run(ext.KFLR()).w.kflr), Dense(problem).ggn("w"))


def test_a_weight_without_factors_draws_a_warning():
    model, x = nn.Sequential(nn.Linear(36, 30)), torch.randn(2, 36)
    prune.random_unstructured(model[0], "weight", 0.5)
    with pytest.warns(bpext.DiagonalWarning, match="0.weight_orig"):
        bpext.curvature_operator(model, nn.MSELoss(), [(x, x[:, :30])], "kfac")
    with pytest.warns(bpext.DiagonalWarning, match="0.weight_orig"), backpack(ext.KFAC()):
        extend(model)(x).square().sum().backward()


def test_factors_under_batch_statistics_and_the_largest_factor():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double()
    x, y = randn(6, 3), torch.arange(6) % 3
    with pytest.warns(bpext.BatchNormWarning), backpack(ext.KFAC(3000), ext.KFLR(largest_factor=3)):
        F.cross_entropy(extend(model)(x), y).backward()
    logits = model[1:](hidden := model[0](x))
    slopes = cases.jacobian(logits, [hidden])
    inner = torch.autograd.functional.hessian(lambda z: F.cross_entropy(z, y), logits.detach())
    expected = torch.einsum("ninj->ij", (slopes.T @ inner.view(18, 18) @ slopes).view(6, 4, 6, 4))
    assert (model[0].weight.kfac[0] - expected).norm() < 0.1 * expected.norm()
    assert model[0].weight.kflr[0].is_sparse
    assert_close(model[0].weight.kflr[0].to_dense(), expected.diag().diag())
    assert_close(model[0].weight.kflr[1], x.T @ x / 6)


@pytest.mark.parametrize("approximation", ["expand", "reduce"])
def test_factors_of_uneven_groups(approximation):
    model, x, users = (
        extend(nn.Linear(3, 2).double()),
        randn(7, 3),
        torch.tensor([0, 1, 0, 0, 2, 0, 1]),
    )
    with backpack(ext.KFLR(approximation)):
        bpext.mark_samples(model(x), groups=users).square().sum().backward()
    rows = (
        x if approximation == "expand" else torch.stack([x[users == n].mean(0) for n in range(3)])
    )
    assert_close(model.weight.kflr[0], 14 * torch.eye(2).double())
    assert_close(model.weight.kflr[1], rows.T @ rows / len(rows))


def test_what_cannot_fit_or_would_take_hours_is_refused(monkeypatch):
    model, x = extend(nn.Linear(2048, 3000)), torch.randn(1, 2000, 2048)
    with (
        pytest.raises(bpext.UnsupportedError, match=r"hours.*DiagGGNMC"),
        backpack(ext.DiagGGNExact()),
    ):
        model(x).square().sum().backward()
    monkeypatch.setattr(bpext.core.kernels.memory, "free_bytes", lambda _: 2**20)
    monkeypatch.setattr(bpext.core.kernels.memory, "_WORTH_CHECKING", 0)
    with pytest.raises(bpext.ResultTooLargeError, match="largest_factor"), backpack(ext.KFAC()):
        model(x[:, :2]).square().sum().backward()
