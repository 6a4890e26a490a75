"""Users' own rules and extensions in the second order."""

import pytest
import torch
from torch import nn

import bpext
from bpext import extensions as ext
from bpext.core.derivatives.basederivatives import BaseDerivatives, BaseParameterDerivatives
from bpext.core.derivatives.linear import LinearDerivatives
from bpext.core.derivatives.losses import CrossEntropyLossDerivatives
from bpext.extensions import layer_rules
from bpext.extensions.mat_to_mat_jac_base import MatToJacMat
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.secondorder import columns
from bpext.extensions.secondorder.base import SecondOrderBackpropExtension
from test.dense_curvature import C, Dense, N, Net, Problem, randn, weight
from test.extensions.test_curvature import assert_blocks
from test.reference import assert_close, assert_results


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = weight(4)

    def forward(self, x):
        return x * self.weight


class Square(nn.Module):
    def forward(self, x):
        return x * x


def chain(middle):
    torch.manual_seed(0)
    layers = nn.Linear(4, 4), nn.Tanh(), middle(), nn.Sigmoid(), nn.Linear(4, C)
    return Problem(nn.Sequential(*layers), randn(N, 4))


def with_rule(extension, module_type, rule):
    extension.set_module_extension(module_type, rule)
    return extension


class ScaleDiagGGN(ModuleExtension):
    def __init__(self, factor=1.0):
        super().__init__(["weight"])
        self.factor, self.calls = factor, []

    def weight(self, ext, module, g_inp, g_out, columns):
        self.calls.append((columns.shape, g_inp[0], g_out[0]))
        return (columns * module.input0).square().sum((0, 1))

    def backpropagate(self, ext, module, g_inp, g_out, columns):
        return columns * module.weight * self.factor


def test_rule_gets_all_columns_and_the_real_gradients_once(monkeypatch):
    monkeypatch.setattr(columns, "MOST_COLUMNS", 1)
    problem, rule = chain(Scale), ScaleDiagGGN()
    dense, model = Dense(problem), problem.run(with_rule(ext.DiagGGNExact(), Scale, rule))
    assert_results(model, {"diag_ggn_exact": dense.diagonals(dense.ggn)})
    ((shape, g_inp, g_out),) = rule.calls
    assert shape == (C, N, 4)
    assert_close((g_out * model[:2](problem.x)).sum(0), model[2].weight.grad)
    assert_close(g_inp, g_out * model[2].weight)


def test_rule_wins_over_autograd():
    problem = chain(Scale)
    model = problem.run(with_rule(ext.DiagGGNExact(), Scale, ScaleDiagGGN(2.0)))
    assert_close(model[0].bias.diag_ggn_exact, 4 * Dense(problem).ggn("0.bias").diag())


def test_rule_that_returns_the_wrong_shape_is_named():
    class Wrong(ModuleExtension):
        def backpropagate(self, ext, module, g_inp, g_out, columns):
            return columns[0]

    with pytest.raises(bpext.RuleError, match=r"Wrong\.backpropagate"):
        chain(Square).run(with_rule(ext.DiagGGNExact(), Square, Wrong()))


def test_rule_sees_the_subsample():
    class ScaleRoot(MatToJacMat):
        def weight(self, ext, module, g_inp, g_out, columns):
            return columns * module.input0[ext.get_subsampling()]

    problem, rule = chain(Scale), ScaleRoot(BaseDerivatives(), ["weight"])
    ruled = problem.run(with_rule(ext.SqrtGGNExact([2, 0]), Scale, rule))
    dense = Dense(problem)
    for name, parameter in ruled.named_parameters():
        root = parameter.sqrt_ggn_exact[:, 0].flatten(1)
        assert_close(root.T @ root, dense.ggn(name, sample=2))


def test_rule_adds_its_residual_to_the_hessian_diagonal():
    class SquareDiagH(ModuleExtension):
        def backpropagate(self, ext, module, g_inp, g_out, quantity):
            matrices = [2 * module.input0 * matrix for matrix in quantity["matrices"]]
            for sign in (1.0, -1.0):
                matrices.append(torch.diag_embed((2 * sign * g_out[0]).relu().sqrt()).movedim(1, 0))
            return {"matrices": matrices, "signs": [*quantity["signs"], 1.0, -1.0]}

    problem = chain(Square)
    dense, model = Dense(problem), problem.run(with_rule(ext.DiagHessian(), Square, SquareDiagH()))
    assert_results(model, {"diag_h": dense.diagonals(dense.hessian)})


@pytest.mark.parametrize("factor", [1.0, 3.0])
def test_rule_for_a_matrix_product(factor):
    class ScaleProduct(ModuleExtension):
        def weight(self, ext, module, g_inp, g_out, multiply):
            return lambda v: (multiply(v[:, None] * module.input0) * module.input0).sum(1)

        def backpropagate(self, ext, module, g_inp, g_out, multiply):
            return lambda v: multiply(v * module.weight) * module.weight * factor

    problem = chain(Scale)
    dense = Dense(problem)
    model = problem.run(with_rule(ext.GGNMP(), Scale, ScaleProduct(["weight"])))
    assert_blocks(model, "ggnmp", lambda name: dense.ggn(name) * (factor if name < "1" else 1))
    model = problem.run(with_rule(ext.HMP(), Scale, ScaleProduct(["weight"])))
    if factor == 1:
        assert_blocks(model, "hmp", dense.hessian)


def test_rule_for_the_batch_average():
    class Averaged(ModuleExtension):
        def backpropagate(self, ext, module, g_inp, g_out, matrix):
            return 2 * BaseDerivatives().ea_jac_t_mat_jac_prod(module, g_inp, g_out, matrix)

    problem = chain(Square)
    ruled = problem.run(with_rule(ext.KFRA(), Square, Averaged()))
    assert_close(ruled[0].bias.kfra[0], 2 * problem.run(ext.KFRA())[0].bias.kfra[0])


def test_rule_for_a_loss():
    class Quadratic(nn.Module):
        def forward(self, out):
            return out.square().sum()

    class Root(ModuleExtension):
        def backpropagate(self, ext, module, g_inp, g_out, nothing):
            return 2 * torch.eye(C).to(module.input0)[:, None].expand(C, N, C)

    problem = chain(Scale)
    problem.losses, problem.objective = [Quadratic()], lambda losses, out: 3 * losses[0](out)
    model = problem.run(with_rule(ext.DiagGGNExact(), Quadratic, Root()))
    assert_close(model[0].bias.diag_ggn_exact, 2 * Dense(problem).ggn("0.bias").diag())


@pytest.mark.parametrize(
    ("make", "method", "options"),
    [
        (ext.KFRA, "sum_hessian", {}),
        (ext.GGNMP, "make_hessian_mat_prod", {}),
        (ext.DiagGGNMC, "sqrt_hessian_sampled", {}),
        (lambda: ext.SqrtGGNExact([2, 0]), "sqrt_hessian", {"subsampling": [2, 0]}),
    ],
)
def test_rule_for_a_stock_loss_stands_in_for_its_closed_form(make, method, options):
    """A rule for a sampled curvature draws for itself, here the very same labels."""
    calls = []

    class Stated(ModuleExtension):
        def backpropagate(self, ext, module, g_inp, g_out, nothing):
            calls.append(module)
            return getattr(CrossEntropyLossDerivatives(), method)(module, g_inp, g_out, **options)

    problem, extension = chain(nn.Identity), make()
    problem.objective = lambda losses, out: 3 * losses[0](out, torch.arange(N) % C)
    extension.set_module_extension(nn.CrossEntropyLoss, Stated(), overwrite=True)
    models = problem.run(extension), problem.run(make())
    results = [getattr(model[0].bias, extension.savefield) for model in models]
    found, expected = (x(torch.eye(4).double()) if callable(x) else x for x in results)
    assert len(calls) == 1
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-14)


def test_one_derivative_object_serves_every_extension(monkeypatch):
    class ScaleDerivatives(BaseParameterDerivatives):
        calls = 0

        def _weight_jac_t_mat_prod(self, module, g_inp, g_out, mat, sum_batch, subsampling):
            ScaleDerivatives.calls += 1
            return mat * module.input0

        def _jac_t_mat_prod(self, module, g_inp, g_out, mat, subsampling=None):
            return mat * module.weight

    monkeypatch.setitem(layer_rules.DERIVATIVE_RULES, Scale, None)
    bpext.register_derivatives(Scale, ScaleDerivatives(), ["weight"])
    problem = chain(Scale)
    dense = Dense(problem)
    model = problem.run(ext.DiagGGNExact(), ext.DiagHessian(), ext.KFLR(), ext.HMP())
    expected = {
        "diag_ggn_exact": dense.diagonals(dense.ggn),
        "diag_h": dense.diagonals(dense.hessian),
    }
    assert_results(model, expected)
    assert_close(model[2].weight.kflr[0], dense.ggn("2.weight"))
    assert ScaleDerivatives.calls == 3


class _LinearTrace(MatToJacMat):
    def __init__(self):
        super().__init__(LinearDerivatives(), ["weight", "bias"])

    def weight(self, ext, module, g_inp, g_out, columns):
        return (
            self.derivatives.param_mjp("weight", module, g_inp, g_out, columns, False)
            .square()
            .sum()
        )

    def bias(self, ext, module, g_inp, g_out, columns):
        return columns.square().sum()


class _LossRoot(ModuleExtension):
    def backpropagate(self, ext, module, g_inp, g_out, nothing):
        return CrossEntropyLossDerivatives().sqrt_hessian(module, g_inp, g_out)


class Trace(SecondOrderBackpropExtension):
    def __init__(self, without=None):
        rules = {
            nn.Linear: _LinearTrace(),
            nn.Tanh: MatToJacMat(BaseDerivatives()),
            nn.CrossEntropyLoss: _LossRoot(),
        }
        super().__init__(
            "ggn_trace", {key: rule for key, rule in rules.items() if key is not without}
        )

    def accumulate_backpropagated_quantities(self, existing, other):
        return existing + other


def residual_problem():
    def body(m, x):
        hidden = m.a(x)
        return m.b(m.act(hidden) + hidden.sin()).view(-1, C)

    torch.manual_seed(0)
    return Problem(Net(body, a=nn.Linear(4, 4), act=nn.Tanh(), b=nn.Linear(4, C)), randn(N, 4))


def test_whole_new_extension():
    problem, extension = residual_problem(), Trace()
    dense = Dense(problem)
    traces = {name: dense.ggn(name).trace() for name in dense.parameters}
    assert_results(problem.run(extension), {"ggn_trace": traces})
    assert len(extension.saved_quantities) == 0


@pytest.mark.parametrize("without", [nn.Tanh, nn.CrossEntropyLoss])
def test_new_extension_without_a_rule(without):
    with pytest.raises(NotImplementedError, match=without.__name__):
        residual_problem().run(Trace(without))
