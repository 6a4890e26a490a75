"""`replace_grad` gives the right `.grad`, or raises before it has touched any."""

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext.core.engine import delivery
from bpext.extensions import ClippedGrad
from test.core.engine.steps import loss_of
from test.core.engine.test_users_hooks import hooked_model
from test.reference import assert_close, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")


def replacing():
    return backpack(ClippedGrad(0.01, replace_grad=True))


def clipped(rows):
    factors = (0.01 / torch.cat([g.flatten(1) for g in rows.values()], 1).norm(dim=1)).clamp(max=1)
    return {name: torch.tensordot(factors, g, 1) for name, g in rows.items()}


def assert_untouched(*modules):
    assert all(p.grad is None for module in modules for p in module.parameters())


@pytest.mark.parametrize("call", [torch.autograd.backward, torch.autograd.grad])
def test_a_penalty_is_refused_and_counts_outside_the_block(model, x, gradients, call):
    weight = extend(model)[0].weight
    for _ in range(2):
        with pytest.raises(bpext.UnsupportedError, match=r"'0\.weight'.*outside"), replacing():
            call(loss_of(model(x)) + weight.square().sum(), inputs=list(model.parameters()))
        assert_untouched(model)
    with replacing():
        loss_of(model(x)).backward()
    weight.square().sum().backward()
    assert_close(weight.grad, clipped(gradients)["0.weight"] + 2 * weight.detach())


def test_a_parameter_outside_the_model_is_refused_unless_it_is_left_out(model, x, gradients):
    head = nn.Linear(3, 3, bias=False).to(x)
    nn.init.eye_(head.weight)
    loss = loss_of(head(extend(model)(x)))
    with pytest.raises(bpext.UnsupportedError, match=r"\[3, 3\].*no extended model"), replacing():
        loss.backward()
    assert_untouched(model, head)
    with replacing():
        loss.backward(inputs=list(model.parameters()))
    assert_close(model[0].weight.grad, clipped(gradients)["0.weight"])


@pytest.mark.parametrize("place", ["computed", "view"])
def test_a_hook_that_changes_a_shared_gradient_is_refused(place, monkeypatch):
    monkeypatch.setattr(delivery, "BUCKET_BYTES", 1)
    model = extend(hooked_model(place, lambda grad: 2 * grad))
    groups = [{"params": [p], "max_norm": 1} for p in model.parameters()]
    for max_norm in (1, groups):
        block = backpack(ClippedGrad(max_norm, replace_grad=True))
        with pytest.raises(bpext.UnsupportedError, match=r"hook.*'a\.weight'"), block:
            model(torch.randn(5, 4).double()).square().sum().backward()
        assert_untouched(model)


@pytest.mark.parametrize(
    ("place", "factor"), [("computed", 1), ("view", 1), ("parameter", 2), ("accumulator", 2)]
)
def test_other_hooks_look_on_or_act_on_the_sum(place, factor):
    model, x = hooked_model(place, lambda grad: factor * grad), torch.randn(5, 4).double()
    plain = hooked_model(place, lambda grad: None)
    plain.load_state_dict(model.state_dict())
    expected = clipped(gradients_of_terms(plain, plain(x).square().sum(1)))
    with replacing():
        extend(model)(x).square().sum().backward()
    assert_close(model.a.weight.grad, factor * expected["a.weight"])
    assert_close(model.a.bias.grad, expected["a.bias"])
