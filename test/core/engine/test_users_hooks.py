"""Hooks and optimisers that change tensors in the middle of a pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.engine import users_hooks
from test.hostile import Net
from test.reference import assert_close, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")


def assert_clipped(model, rows):
    factors = (0.1 / torch.cat([g.flatten(1) for g in rows.values()], 1).norm(dim=1)).clamp(max=1)
    for name, parameter in model.named_parameters():
        assert_close(parameter.clipped_grad, torch.tensordot(factors, rows[name], 1), name)


@pytest.mark.parametrize("width", [4, 200])
@pytest.mark.parametrize("place", ["tensor", "node", "input"])
def test_a_hook_that_writes_into_a_gradient_that_a_layer_has_seen(width, place):
    def halve(grad):
        grad.data.mul_(0.5)

    def body(m, x):
        if place == "tensor":
            (x := m.a(x)).register_hook(halve)
        elif place == "node":
            (x := m.a(x)).grad_fn.register_prehook(lambda grads: halve(grads[0]))
        else:
            x = x + 0
        # The sum hands one gradient to both, and the layer is the first to use it.
        return (x + m.b(data)).sin()

    parts = {"b": nn.Linear(width, width)} | (
        {} if place == "input" else {"a": nn.Linear(width, width)}
    )
    model, data = Net(body, **parts).double(), torch.randn(5, width).double()

    def run(model):
        x = data.clone().requires_grad_() * 1
        if place == "input":
            x.register_hook(halve)
        return model(x).square().sum(1)

    plain = copy.deepcopy(model)
    rows = gradients_of_terms(plain, run(plain))
    extend(model)
    for _ in range(2):
        with backpack(ext.ClippedGrad(0.1)):
            run(model).sum().backward()
        assert_clipped(model, rows)


@pytest.mark.parametrize("layer", ["linear", "detached", "convolution"])
def test_an_optimiser_in_backward_leaves_held_factors_alone(layer):
    def body(m, x):
        if layer == "convolution":
            return x * m.a(m.query.view(1, 64, 1)).view(1, 64)
        x = x * m.query
        return m.a(m.query.detach().expand(5, -1) if layer == "detached" else m.query) * x

    a = nn.Conv1d(64, 64, 1) if layer == "convolution" else nn.Linear(64, 64)
    model = Net(body, a=a, query=nn.Parameter(torch.randn(1, 64))).double()
    x = torch.randn(5, 64).double()
    rows = gradients_of_terms(model, model(x).square().sum(1))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: p.data.sub_(p.grad) is None or None)
    with backpack(ext.ClippedGrad(0.1)):
        extend(model)(x).square().sum().backward()
    assert_clipped(model, rows)


def hooked_model(place, hook, dtype=torch.float64):
    def body(m, x):
        weight = {"computed": m.a.weight.tanh(), "view": m.a.weight.t().t()}.get(place, m.a.weight)
        if place in ("computed", "view"):
            weight.register_hook(hook)
        return F.linear(F.linear(x, weight).tanh(), weight, m.a.bias)

    model = Net(body, a=nn.Linear(4, 4)).to(dtype)
    if place == "parameter":
        model.a.weight.register_hook(hook)
    elif place == "accumulator":
        model.node = torch.autograd.graph.get_gradient_edge(model.a.weight).node
        model.node.register_prehook(lambda g: None if (x := hook(g[0])) is None else (x,))
    return model


PLACES = ["parameter", "accumulator", "computed", "view"]


@pytest.mark.parametrize(
    "hook", [lambda g: g.clamp(-0.1, 0.1), lambda g: g.data.zero_() is None or None]
)
@pytest.mark.parametrize("place", PLACES)
def test_a_changed_gradient_of_a_shared_tensor_draws_a_warning(place, hook):
    model, x = hooked_model(place, hook), torch.randn(5, 4).double()
    model(x).square().sum().backward()
    expected = model.a.weight.grad
    for _ in range(2):
        model.zero_grad()
        warns = pytest.warns(bpext.GradientHookWarning, match="of 'a.weight', or")
        with warns, backpack(ext.BatchL2Grad()):
            extend(model)(x).square().sum().backward()
        assert_close(model.a.weight.grad, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("place", PLACES)
def test_a_hook_that_only_looks_draws_none(place, dtype):
    calls = []
    model = hooked_model(place, calls.append, dtype)
    with backpack(ext.BatchL2Grad()):
        extend(model)(torch.randn(5, 4).to(model.a.weight)).square().sum().backward()
    assert len(calls) == 1


def test_autograd_grad_warns_too():
    model = extend(hooked_model("parameter", lambda grad: 2 * grad))
    with pytest.warns(bpext.GradientHookWarning), backpack(ext.BatchGrad()):
        torch.autograd.grad(model(torch.randn(5, 4).double()).sum(), list(model.parameters()))


def test_our_own_hooks_set_off_no_guard(monkeypatch):
    found, make = [], users_hooks.UsersHooks.__init__
    monkeypatch.setattr(
        users_hooks.UsersHooks, "__init__", lambda *args: found.append(args[0]) or make(*args)
    )
    model = extend(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))
    loss = extend(nn.MSELoss())(model(torch.randn(5, 3)), torch.zeros(5, 2))
    for _ in range(2):
        with backpack(ext.BatchL2Grad(), ext.DiagGGNMC()):
            loss.backward(retain_graph=True)
    assert [(x.inside, x.on_leaves, x.editors) for x in found] == [(False, False, set())] * 2


def test_a_hook_for_several_parameters_fires_once():
    model, calls = extend(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))), []
    torch.autograd.graph.register_multi_grad_hook(list(model.parameters()), calls.append)
    with backpack(ext.BatchL2Grad()):
        model(torch.randn(5, 3)).sum().backward()
    assert len(calls) == 1
    torch.testing.assert_close(list(calls[0]), [p.grad for p in model.parameters()])


@pytest.mark.parametrize("views", [lambda w: [w.t(), w.t()], lambda w: list(w.t().chunk(2, 1))])
def test_each_view_of_a_weight_retains_its_gradient(views):
    def body(m, x):
        m.views = views(m.a.weight)
        m.views[0].retain_grad()
        return sum((x @ view).sin() * (index + 1) for index, view in enumerate(m.views))

    model, x = Net(body, a=nn.Linear(3, 4, bias=False)).double(), torch.randn(5, 3).double()
    model(x).sum().backward()
    expected = model.views[0].grad
    with backpack(ext.BatchL2Grad()):
        extend(model)(x).sum().backward()
    assert_close(model.views[0].grad, expected)
