"""Old results and activations are freed, also after an exception."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from bpext import backpack, extend, unextend
from bpext.extensions import BatchGrad, Variance
from test.core.engine.steps import assert_exact, everything, loop, loss_of
from test.reference import (
    assert_close,
    assert_first_order,
)


def test_no_old_result_survives_on_a_parameter_that_took_no_part(model, x):
    with everything():
        loss_of(extend(model)(x)).backward()
    model[0].bias.requires_grad_(False)
    with everything():
        loss_of(model[0](x)).backward()
    assert [name for name, p in model.named_parameters() if vars(p)] == ["0.weight"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.dropped = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        self.dropped(x.tanh())
        hidden = self.inner(x)
        hidden += x
        return hidden.relu_()


def fail(*_):
    raise ZeroDivisionError


@pytest.fixture
def watched(device):
    """A model, and a function that counts its activations that are still in memory."""
    layers = nn.Linear(3, 4), nn.ReLU(True), nn.Identity(), Residual(), nn.Linear(4, 2), nn.Tanh()
    model, storages = extend(nn.Sequential(*layers).to(device).double()), []
    for part in model.modules():
        part.register_forward_hook(
            lambda _, args, out: storages.extend(
                weakref.ref(tensor.untyped_storage()) for tensor in (*args, out)
            )
        )
    with everything():  # The first pass imports modules, whose frames can hold on to ours.
        loss_of(model(torch.ones(2, 3, device=device).double())).backward()
    storages.clear()
    gc.disable()
    yield model, lambda: sum(storage() is not None for storage in storages)
    gc.enable()


BLOCKS = {
    "idle": contextlib.nullcontext,
    "active": everything,
    "hook": lambda: backpack(Variance(), extension_hook=lambda module: None),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_backward_frees_activations_while_the_loss_is_held(watched, x, block):
    model, alive = watched
    loss = loss_of(model(x.clone()))
    assert alive()
    with BLOCKS[block]():
        loss.backward()
    assert not alive()


@pytest.mark.parametrize("block", [None, *BLOCKS])
def test_activations_die_with_their_graph(watched, x, block):
    model, alive = watched
    loss = loss_of(model(x.clone()))
    if block:
        with BLOCKS[block]():
            loss.backward(retain_graph=True)
    assert alive()
    del loss
    assert not alive()


@pytest.mark.parametrize("place", ["forward", "tensor hook", "parameter hook", "extension hook"])
def test_an_exception_leaks_nothing_and_the_next_step_is_right(watched, x, place):
    model, alive = watched
    gradients = loop(unextend(copy.deepcopy(model)), lambda m: m(x.clone()))
    register = {
        "forward": lambda: model[4].register_forward_pre_hook(fail),
        "tensor hook": lambda: model[1].register_forward_hook(
            lambda _, args, out: out.register_hook(fail) and None
        ),
        "parameter hook": lambda: model[0].weight.register_hook(fail),
        "extension hook": contextlib.nullcontext,
    }
    block = backpack(BatchGrad(), extension_hook=fail if place == "extension hook" else None)
    with contextlib.suppress(ZeroDivisionError), register[place](), block:
        loss_of(model(x.clone())).backward()
        pytest.fail("the exception was swallowed")
    model.zero_grad()
    with everything():
        loss_of(model(x.clone())).backward()
    assert not alive()
    assert_first_order(model, gradients)
    assert_close(model[4].weight.grad, gradients["4.weight"].sum(0))


def test_a_replaced_argument_that_is_changed_in_place_is_freed(watched, x):
    model, alive = watched
    model[1].register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    model(x.clone())
    assert not alive()


def test_an_interrupted_forward_pass_does_no_harm(model, x, gradients):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), extend(model)[3].register_forward_pre_hook(interrupt):
        model(x[:2])
    with everything():
        loss_of(model(x)).backward()
    assert_first_order(model, gradients)


class Remembering(nn.Linear):
    def forward(self, x):
        self.outputs = [super().forward(x)]
        return self.outputs[0]


def test_a_model_that_stores_an_activation_is_freed_without_a_backward_pass(device, x):
    model = nn.Sequential(nn.Linear(3, 3), Remembering(3, 3)).to(device).double()
    assert_exact(model, lambda m: m(x))
    model(x)
    reference = weakref.ref(model[0].weight)
    del model
    assert reference() is None


def test_a_container_that_only_the_graph_refers_to(model, x, gradients):
    loss = loss_of(extend(nn.Sequential(*model))(x))
    with everything():
        loss.backward()
    assert_first_order(model, gradients)
