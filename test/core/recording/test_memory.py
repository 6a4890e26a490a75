"""Calls hold the tensors that a rule or a hook may read, and no longer than it could."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad
from test.core.recording.models import around, read_late, shift_class
from test.hostile import checkpointed


@pytest.fixture(autouse=True)
def without_collector():
    """No tensor may wait for the cycle collector."""
    gc.disable()
    yield
    gc.enable()


def tracked(layer, wrapper=lambda function, h: function(h)):
    """A model, and a function that tells whether the layer's input and output still have memory."""
    storages = []

    def call(layer, h):
        output = layer(h := h + 1)
        storages[:] = storages or [weakref.ref(x.untyped_storage()) for x in (h, output)]
        return output + 1

    model = extend(around(layer, lambda layer, h: wrapper(lambda h: call(layer, h), h)))
    return model, lambda: [storage() is not None for storage in storages]


@pytest.mark.parametrize(
    ("make", "held"),
    [
        (lambda: shift_class()(), [True, True]),
        (lambda: nn.Linear(3, 3), [True, False]),
        (lambda: nn.Linear(3, 3).requires_grad_(False), [False, False]),
        (nn.Dropout, [False, False]),
    ],
    ids=["custom", "stock", "frozen", "without parameters"],
)
def test_what_an_idle_forward_pass_holds(x, make, held):
    model, alive = tracked(make())
    loss = model(x).sum()
    assert alive() == held
    del loss
    assert alive() == [False, False]


@pytest.mark.parametrize(
    "wrapper",
    [checkpointed, torch.autocast("cpu")(lambda function, h: function(h))],
    ids=["checkpoint", "autocast"],
)
def test_nothing_is_held_in_a_checkpoint_or_under_autocast(x, wrapper):
    model, alive = tracked(shift_class()(), wrapper)
    loss = model(x).sum()
    assert loss.requires_grad and alive() == [False, False]


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("reader", ["plain", "extension", "rule", "hook"])
def test_a_backward_pass_releases_them_while_the_loss_is_held(x, reader, asked):
    layer = shift_class()()
    if asked:
        read_late(extend(around(layer))(x).sum(), layer, "hook")
    model, alive = tracked(layer)
    loss = model(x).sum()
    assert alive()[0]
    if reader in ("rule", "hook"):
        read_late(loss, layer, reader)
    else:
        with backpack(BatchGrad()) if reader == "extension" else contextlib.nullcontext():
            loss.backward()
    assert alive() == [False, False]


def test_a_pass_without_rules_releases_them_before_it_reaches_the_layer(x):
    model, alive = tracked(shift_class()())
    found = []
    model.last.register_forward_pre_hook(
        lambda _, args: args[0].register_hook(lambda _: found.append(alive())) and None
    )
    with backpack(BatchGrad()):
        model(x).sum().backward()
    assert found == [[False, False]]


def test_a_model_that_was_read_is_freed(x):
    model = extend(around(shift_class()()))
    read_late(model(x).sum(), model.middle, "hook")
    references = [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
