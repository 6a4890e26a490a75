"""Stock layers are served by rules like any other, in module and functional calls alike."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext.core.derivatives.linear import LinearDerivatives
from bpext.extensions import (
    BatchGrad,
    BatchL2Grad,
    DiagGGNExact,
    DiagGGNMC,
    ModuleExtension,
    layer_rules,
)
from test.reference import assert_first_order, assert_results, per_sample_gradients


class Functional(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setitem(layer_rules.DERIVATIVE_RULES, nn.Linear, layer_rules.STOCK_RULES[nn.Linear])


def run(model, extension, autocast):
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=autocast):
        loss = extend(nn.MSELoss())(extend(model)(torch.randn(4, 3)), torch.zeros(4, 3))
    with backpack(extension):
        loss.backward()
    return getattr(model[0].weight, extension.savefield)


class Doubling(LinearDerivatives):
    """Doubles what reaches the layer's input."""

    def bind_input(self, op, wanted):
        product = super().bind_input(op, wanted)
        return product and (lambda op, columns: 2 * product(op, columns))


class Tripling(LinearDerivatives):
    """Triples the per-sample gradients."""

    def bind(self, op, index, layouts):
        bound = super().bind(op, index, layouts)

        def form(op, index, cotangents, memo):
            return bound.form(op, index, {0: cotangents[0].times(3)}, memo)

        return bound._replace(form=form, replaces_autograd=False)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear, Functional])
@pytest.mark.parametrize(
    ("derivatives", "make", "factor"),
    [
        (Tripling, BatchGrad, 3),
        (Tripling, BatchL2Grad, 9),
        (Doubling, DiagGGNExact, 4),
        (Doubling, DiagGGNMC, 4),
    ],
)
def test_replaced_derivatives_serve_every_call(layer, autocast, derivatives, make, factor):
    model = nn.Sequential(layer(3, 3), layer(3, 3))
    stock = run(model, make(), autocast)
    bpext.register_derivatives(nn.Linear, derivatives(), ["weight", "bias"])
    torch.testing.assert_close(run(model, make(), autocast), factor * stock)
    assert derivatives.__name__ in bpext.explain(model)


class ByModule(LinearDerivatives):
    def _weight_jac_t_mat_prod(self, module, g_inp, g_out, mat, sum_batch, subsampling):
        return 3 * super()._weight_jac_t_mat_prod(module, g_inp, g_out, mat, sum_batch, subsampling)


class Rule(ModuleExtension):
    def weight(self, ext, module, g_inp, g_out, nothing):
        return 3 * g_out[0][:, :, None] * module.input0[:, None]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("door", ["derivatives", "module extension"])
@pytest.mark.parametrize(("layer", "factor"), [(nn.Linear, 3), (Functional, 1)])
def test_a_rule_that_needs_a_module_serves_the_modules_calls(door, autocast, layer, factor):
    model, extension = nn.Sequential(layer(3, 3)), BatchGrad()
    stock = run(model, BatchGrad(), autocast)
    if door == "derivatives":
        bpext.register_derivatives(nn.Linear, ByModule(), ["weight", "bias"])
    else:
        extension.set_module_extension(nn.Linear, Rule(["weight"]), overwrite=True)
    # Under autocast the module's input is the one before the cast.
    tolerance = {"rtol": 2**-6, "atol": 0} if autocast else {}
    torch.testing.assert_close(run(model, extension, autocast), factor * stock, **tolerance)


@pytest.mark.parametrize("layer", [nn.Linear, Functional])
def test_without_its_rule_a_stock_layer_has_no_other_fast_path(layer, monkeypatch):
    monkeypatch.delitem(layer_rules.DERIVATIVE_RULES, nn.Linear)
    model, x = layer(3, 2).double(), torch.randn(4, 3).double()
    output = model(x)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with pytest.warns(bpext.SlowPathWarning), backpack(BatchGrad()):
        extend(model)(x).sin().sum().backward()
    assert_first_order(model, gradients, ["grad_batch"])


def test_an_extension_that_overrides_its_call_sees_the_stock_layers():
    class Watching(BatchGrad):
        def __call__(self, module, g_inp, g_out):
            seen.append(module)
            super().__call__(module, g_inp, g_out)

    seen, model = [], nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.LayerNorm(3))
    torch.testing.assert_close(run(model, Watching(), False), run(model, BatchGrad(), False))
    assert seen == [model[2], model[0]]
    with backpack(BatchL2Grad(), Watching()):
        model(torch.randn(4, 3)).sum().backward()
    assert seen == [model[2], model[0]] * 2


@pytest.mark.parametrize("layer", [nn.LSTM, nn.Bilinear, nn.EmbeddingBag])
def test_a_layer_whose_stock_rule_knows_no_module_takes_one_without_overwrite(layer):
    extension = BatchGrad()
    extension.set_module_extension(layer, rule := Rule(["weight"]))
    assert extension.get_module_extension(layer) is rule


def test_a_derivative_object_may_decline_the_way_without_forms():
    class Declining(LinearDerivatives):
        def bind_statistic(self, op, bounds, layouts, need):
            offered.append(super().bind_statistic(op, bounds, layouts, need))

    offered, model, x = [], nn.Linear(3, 2).double(), torch.randn(4, 3).double()
    output = model(x)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    bpext.register_derivatives(nn.Linear, Declining(), ["weight", "bias"])
    with backpack(BatchL2Grad()):
        extend(model)(x).sin().sum().backward()
    assert len(offered) == 1 and offered[0] is not None
    assert_first_order(model, gradients, ["batch_l2"])


def test_a_statistic_of_a_user_may_take_small_parameters_in_stacks():
    class Largest(bpext.extensions.GradientStatistic):
        def evaluate(self, gradients):
            return gradients.dense().amax(0)

        def receive_stack(self, backward, leaves, stack):
            sizes.append(len(leaves))
            for leaf, values in zip(leaves, stack):
                backward.publish(self, leaf, values[0].amax(0))

    sizes, model = [], nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))).double()
    output = model(x := torch.randn(5, 3).double())
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with backpack(Largest("largest")):
        extend(model)(x).sin().sum().backward()
    assert sizes == [4, 4]
    assert_results(model, {"largest": {name: g.amax(0) for name, g in gradients.items()}})
