"""Users' own first-order rules: module extensions, derivative objects and grad samplers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bpext
from bpext import backpack, call_for_per_sample_grads, extend
from bpext.core.derivatives.basederivatives import BaseParameterDerivatives
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance, layer_rules
from bpext.extensions.firstorder.base import FirstOrderBackpropExtension, FirstOrderModuleExtension
from test.reference import (
    assert_close,
    assert_first_order,
    assert_results,
    per_sample_gradients,
    statistics,
)


class Scale(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.weight, self.dropout = nn.Parameter(torch.rand(3) + 0.5), dropout

    def forward(self, x):
        return F.dropout(x * self.weight, self.dropout) if self.dropout else x * self.weight


def by_sample(values):
    return values.reshape(len(values), -1, 3).sum(1)


class Rule(FirstOrderModuleExtension):
    """Returns what `formula(module, g_inp, g_out)` gives, summed over positions."""

    def __init__(self, formula=lambda module, g_inp, g_out: g_out[0] * module.input0):
        super().__init__(["weight"])
        self.formula, self.calls = formula, 0

    def weight(self, ext, module, g_inp, g_out, bpQuantities):
        self.calls += 1
        return by_sample(self.formula(module, g_inp, g_out))


class ScaleDerivatives(BaseParameterDerivatives):
    def _weight_jac_t_mat_prod(self, module, g_inp, g_out, mat, sum_batch, subsampling):
        return torch.stack([by_sample(column * module.input0) for column in mat])


def scale_sampler(module, activations, backprops):
    return {module.weight: by_sample(activations[0] * backprops)}


class Net(nn.Module):
    """Calls its `Scale` in the way that `use` says."""

    def __init__(self, use=lambda layer, x: layer(x), dropout=0.0):
        super().__init__()
        self.use, self.scale = use, Scale(dropout)
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 2)
        self.double()

    def forward(self, x):
        return self.last(self.use(self.scale, self.first(x)))


USES = {
    "plain": lambda layer, x: layer(x),
    "in place after": lambda layer, x: layer(x).relu_(),
    "keyword": lambda layer, x: layer(x=x),
    "sequence first": lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1),
    "checkpointed": lambda layer, x: checkpoint(
        lambda x: layer(x.sin()).relu_(), x, use_reentrant=False
    ),
    "twice": lambda layer, x: layer(layer(x).tanh()),
}
HARDER_USES = {
    "folded": lambda layer, x: layer(x.flatten(0, 1)).view(x.shape),
    "also functional": lambda layer, x: layer(x) + layer.weight.square() * x,
    "on a constant": lambda layer, x: x * layer(torch.ones_like(x[0])),
}


@pytest.fixture(autouse=True)
def registries():
    with pytest.MonkeyPatch.context() as patch:
        for table in (layer_rules.DERIVATIVE_RULES, layer_rules.GRAD_SAMPLERS):
            for kind in (Scale, nn.Linear):
                patch.setitem(table, kind, table.get(kind))
        yield


@pytest.fixture
def x():
    """As many positions as samples, so that a confusion of the two goes unnoticed by shapes."""
    return torch.randn(4, 4, 3, dtype=torch.float64)


def loop(model, x, batch_dim=0):
    torch.manual_seed(1)
    output = model(x)
    return per_sample_gradients(model, output, output.sin().sum(), batch_dim)


def run(model, x, *extensions):
    torch.manual_seed(1)
    loss = extend(model)(x).sin().sum()
    with backpack(*extensions):
        loss.backward()


def everything():
    return BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance()


def with_rule(rule, extension=None):
    extension = extension or BatchGrad()
    extension.set_module_extension(Scale, rule)
    return extension


FORMULAS = {
    "input0": lambda m, g_inp, g_out: g_out[0] * m.input0,
    "g_inp": lambda m, g_inp, g_out: g_inp[0] * m.input0 / m.weight,
    "output": lambda m, g_inp, g_out: g_out[0] * m.output / m.weight,
}


# As in a full backward hook, `g_inp` is for positional arguments only.
@pytest.mark.parametrize(
    ("use", "reads"), [(u, f) for u in USES for f in FORMULAS if (u, f) != ("keyword", "g_inp")]
)
def test_a_module_extension_sees_the_tensors_of_its_call(x, use, reads):
    model, rule = Net(USES[use], 0.0 if reads == "input0" else 0.5), Rule(FORMULAS[reads])
    gradients = loop(model, x)
    expected_draw = torch.rand(3)
    run(model, x, with_rule(rule), Variance())
    assert rule.calls == (2 if use == "twice" else 1)
    assert torch.equal(torch.rand(3), expected_draw)
    assert_first_order(model, gradients, ["grad_batch", "variance"])


@pytest.mark.parametrize("use", ["plain", "keyword"])
def test_a_rule_sees_the_arguments_that_a_later_pre_hook_made(x, use):
    def replace(module, args, kwargs):
        kwargs.update({key: value * module.weight for key, value in kwargs.items()})
        return tuple(value * module.weight for value in args) or args, kwargs

    model = extend(Net(USES[use], dropout=0.5))
    model.scale.register_forward_pre_hook(replace, with_kwargs=True)
    gradients = loop(model, x)
    run(model, x, with_rule(Rule(FORMULAS["output"])))
    assert_first_order(model, gradients, ["grad_batch"])


def test_a_rule_wins_in_its_own_extension_and_leaves_grad_alone(x):
    model = Net()
    gradients = loop(model, x)
    run(model, x, with_rule(Rule(lambda m, g_inp, g_out: 2 * g_out[0] * m.input0)), BatchL2Grad())
    assert_close(model.scale.weight.grad_batch, 2 * gradients["scale.weight"])
    assert_close(model.scale.weight.grad, gradients["scale.weight"].sum(0))
    assert_first_order(model, gradients, ["batch_l2"])


def test_a_rule_can_replace_that_of_a_stock_layer(x):
    model, extension = extend(nn.Linear(3, 3).double()), BatchGrad()
    gradients = loop(model, x)
    with pytest.raises(ValueError, match="overwrite=True"):
        extension.set_module_extension(nn.Linear, Rule())
    extension.set_module_extension(nn.Linear, Rule(lambda m, *_: m.output), overwrite=True)
    run(model, x, extension)
    assert_close(model.weight.grad_batch, model(x).sum(1))
    assert_close(model.bias.grad_batch, gradients["bias"])


def test_finished_results_of_two_uses_are_not_added(x):
    with pytest.raises(bpext.RuleError, match=r"'scale\.weight' is used 2 times"):
        run(Net(USES["twice"]), x, with_rule(Rule(), SumGradSquared()))


def test_a_module_extension_refuses_folded_rows(x):
    with pytest.raises(bpext.SampleLayoutError, match="register_grad_sampler"):
        run(Net(HARDER_USES["folded"]), x, with_rule(Rule()))


def test_a_rule_needs_a_method_for_each_parameter():
    with pytest.raises(NotImplementedError, match="'bias'"):
        FirstOrderModuleExtension(["bias"])


def test_the_hyperparameter_check_runs_first(x):
    class Picky(Rule):
        def check_hyperparameters_module_extension(self, ext, module, g_inp, g_out):
            raise ValueError("unsuitable")

    rule = Picky()
    with pytest.raises(ValueError, match="unsuitable"):
        run(Net(), x, with_rule(rule))
    assert rule.calls == 0


def own_extension(fail_mode):
    return FirstOrderBackpropExtension("own", {Scale: Rule()}, fail_mode)


def test_a_whole_new_extension_serves_the_modules_that_it_has_rules_for(x):
    model = Net()
    gradients = loop(model, x)
    run(model, x, own_extension("SILENT"))
    assert_results(model, {"own": {"scale.weight": gradients["scale.weight"]}})


def test_fail_modes(x):
    with pytest.warns(bpext.MissingRuleWarning, match=r"first\.weight"):
        run(Net(), x, own_extension("WARNING"))
    with pytest.raises(NotImplementedError, match="Linear"):
        run(Net(), x, own_extension("ERROR"))
    with pytest.raises(AssertionError, match="fail_mode"):
        own_extension("LOUD")


def test_a_whole_new_extension_refuses_to_miss_a_use(x):
    with pytest.raises(bpext.UnsupportedError, match="miss a use"):
        run(Net(HARDER_USES["also functional"]), x, own_extension("SILENT"))


@pytest.mark.parametrize("use", USES | HARDER_USES)
@pytest.mark.parametrize("door", ["derivatives", "sampler"])
def test_one_registration_serves_every_extension(x, use, door):
    model = Net((USES | HARDER_USES)[use])
    gradients = loop(model, x)
    if door == "sampler":
        bpext.register_grad_sampler([Scale])(scale_sampler)
    else:
        bpext.register_derivatives(Scale, ScaleDerivatives(), ["weight"])
    run(model, x, *everything())
    assert_first_order(model, gradients)
    named = "scale_sampler" if door == "sampler" else "ScaleDerivatives"
    assert (named in bpext.explain(model)) == (use != "on a constant")


def test_a_grad_sampler_wins_over_the_stock_rule(x):
    @bpext.register_grad_sampler(nn.Linear)
    def doubled(module, activations, backprops):
        weight = torch.einsum("nto,nti->noi", backprops, activations[0])
        return {module.weight: 2 * weight, module.bias: 2 * backprops.sum(1)}

    model = nn.Linear(3, 2).double()
    gradients = loop(model, x)
    run(model, x, *everything())
    assert_results(model, statistics({name: 2 * g for name, g in gradients.items()}))
    assert_close(model.weight.grad, gradients["weight"].sum(0))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda p, g: {p: g.sum(0)},
        lambda p, g: {p: g[1:]},
        lambda p, g: {p: g[:, None]},
        lambda p, g: {},
        lambda p, g: g,
    ],
)
def test_a_wrong_result_of_a_grad_sampler_names_it(x, spoil):
    @bpext.register_grad_sampler(Scale)
    def broken(module, activations, backprops):
        return spoil(module.weight, by_sample(backprops))

    with pytest.raises(bpext.RuleError, match="`broken`"):
        run(Net(), x, Variance())


def test_a_grad_sampler_gets_one_dtype_under_autocast():
    @bpext.register_grad_sampler(nn.Linear)
    def sampler(module, activations, backprops):
        return {module.weight: backprops.mT @ activations[0]}

    model, x = extend(nn.Linear(3, 2, bias=False)), torch.randn(4, 4, 3)
    with torch.autocast("cpu"):
        loss = model(x).sum()
    with backpack(BatchGrad()):
        loss.backward()
    assert_close(model.weight.grad_batch, x.double().sum(1, keepdim=True).expand(4, 2, 3))


def test_a_grad_sampler_for_a_module_with_children_and_parameters(x):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.inner = nn.Parameter(torch.randn(3)), nn.Linear(3, 3)

        def forward(self, x):
            return x * self.weight + self.inner(x)

    model = Gated().double()
    gradients = loop(model, x)
    bpext.register_grad_sampler(Gated)(scale_sampler)
    run(model, x, *everything())
    assert_first_order(model, gradients)


@pytest.mark.parametrize("use", USES | HARDER_USES)
@pytest.mark.parametrize("extended", [False, True])
def test_call_for_per_sample_grads(x, use, extended):
    model = Net((USES | HARDER_USES)[use])
    gradients = loop(model, x)
    call_for_per_sample_grads(extend(model) if extended else model)(x).sin().sum().backward()
    assert_results(model, {"grad_sample": gradients})
    assert all(bool(part._forward_hooks) == extended for part in model.modules())


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_call_for_per_sample_grads_agrees_with_torch(x, reduction):
    model = nn.Sequential(nn.Conv1d(4, 2, 2), nn.Tanh(), nn.Linear(2, 3)).double()
    twin = copy.deepcopy(model)
    theirs = pytest.importorskip("torch.nn.utils._per_sample_grad").call_for_per_sample_grads
    for call, one in ((call_for_per_sample_grads, model), (theirs, twin)):
        getattr(call(one, loss_reduction=reduction)(x).sin(), reduction)().backward()
    assert_results(model, {"grad_sample": {k: p.grad_sample for k, p in twin.named_parameters()}})


def test_call_for_per_sample_grads_with_the_sequence_first(x):
    model = Net()
    gradients = loop(model, x, batch_dim=1)
    call_for_per_sample_grads(model, batch_first=False, batch_size=4)(x).sin().sum().backward()
    assert_results(model, {"grad_sample": gradients})


def test_call_for_per_sample_grads_lets_go_of_the_engine(x):
    engine, model = torch.autograd._engine_run_backward, Net()
    call_for_per_sample_grads(model)(x)
    assert torch.autograd._engine_run_backward is engine
    loss = call_for_per_sample_grads(model)(x).sum()
    loss.backward()
    assert torch.autograd._engine_run_backward is engine


def test_misuse_of_call_for_per_sample_grads(x):
    model = Net()
    with pytest.raises(RuntimeError, match="loss_reduction"):
        call_for_per_sample_grads(model, loss_reduction="none")
    with pytest.raises(RuntimeError, match="batch_size"):
        call_for_per_sample_grads(model, batch_size=3)(x).sum().backward()
    call_for_per_sample_grads(model)(x).sum().backward()
    with pytest.raises(RuntimeError, match="still has a `grad_sample`"):
        call_for_per_sample_grads(model)


def test_rule_steps_aside_for_a_layer_that_is_fed_its_own_parameter(monkeypatch):
    class Fed(nn.Linear):
        pass

    monkeypatch.setitem(bpext.extensions.layer_rules.GRAD_SAMPLERS, Fed, None)
    bpext.register_grad_sampler(Fed)(lambda m, xs, g: {m.weight: g[:, :, None] * xs[0][:, None]})
    layer = Fed(3, 3, bias=False).double()
    expected = torch.autograd.functional.jacobian(lambda w: (w @ w.T).sin().sum(1), layer.weight)
    with bpext.backpack(bpext.extensions.BatchGrad()):
        bpext.extend(layer)(layer.weight).sin().sum().backward()
    torch.testing.assert_close(layer.weight.grad_batch, expected)
