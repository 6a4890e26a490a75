"""The results are exact however the forward pass calls the model and its layers."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bpext import extend
from test.core.engine.steps import assert_exact, everything, loop, loss_of
from test.reference import (
    assert_first_order,
)


def test_a_batch_of_one(model, x):
    gradients = loop(model, lambda m: m(x[:1]))
    with everything():
        loss_of(extend(model)(x[:1])).backward()
    assert_first_order(model, gradients)


def test_frozen_and_unused_parameters_get_no_result(model, x):
    model[0].weight.requires_grad_(False)
    model[2].requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(2))
    assert_exact(model, lambda m: m(x))
    for parameter in (model[0].weight, model[2].bias, model.spare):
        assert parameter.grad is None and not vars(parameter)


def test_tied_weights(device):
    model = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 6)).to(device).double()
    model[2].weight = model[0].weight
    tokens = torch.randint(6, (4, 4), device=device)
    assert_exact(model, lambda m: m(tokens))


def test_a_layer_called_twice(device, x):
    layer = nn.Linear(3, 3)
    assert_exact(nn.Sequential(layer, nn.Tanh(), layer).to(device).double(), lambda m: m(x))


@pytest.mark.parametrize("run", [lambda m, x: m(m(x)), lambda m, x: m(x) * m(x.cos())])
def test_a_model_called_twice(model, x, run):
    assert_exact(model, lambda m: run(m, x))


def test_a_checkpointed_model(model, x):
    assert_exact(model, lambda m: checkpoint(m, x, use_reentrant=False))


def test_options_that_change_between_calls(device, x):
    def run(layer):
        layer.dilation, layer.padding = (1,), (1,)
        first = layer(x)
        layer.dilation, layer.padding = (2,), (2,)
        return first * layer(x)

    assert_exact(nn.Conv1d(2, 2, 3).to(device).double(), run)


def test_buffers_that_are_swapped_for_one_call(device, x):
    layer = nn.BatchNorm1d(2).to(device).double().eval()
    buffers = {"running_mean": layer.running_mean + 1}
    assert_exact(layer, lambda m: torch.func.functional_call(m, buffers, x))


def test_a_patched_method_of_a_stock_layer(device, x, monkeypatch):
    layers = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(3, 3)).to(device).double()
    convolve, forward = layers[0]._conv_forward, nn.Linear.forward
    layers[0]._conv_forward = lambda x, weight, bias: convolve(x.sin(), weight, bias)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x.tanh()))
    assert_exact(layers, lambda m: m(x))


def test_a_padding_index_that_is_set_later(device):
    layer = nn.Embedding(3, 2).to(device).double()
    layer.padding_idx = -1
    assert_exact(layer, lambda m: m(torch.tensor([[0, 2], [2, 1]], device=device)))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_kernel_and_options_that_are_assigned_later(device, x, kind):
    layer = kind(1, 1, 1)
    layer.weight, layer.stride = nn.Parameter(torch.randn(1, 1, 2, 3)), (2, 2)
    layer.padding = (1, 1) if layer.transposed else 1
    assert_exact(layer.to(device).double(), lambda m: m(x[:, None]))


def test_running_statistics_that_are_updated_before_backward(device, x):
    def run(layer):
        layer.reset_running_stats()
        output = layer.eval()(x)
        layer.train()(x + 2)
        layer.eval()
        return output

    assert_exact(nn.InstanceNorm1d(2, affine=True, track_running_stats=True).to(x), run)


def test_one_parameter_as_weight_and_bias(x):
    layer = nn.LayerNorm(3).to(x)
    layer.bias = layer.weight
    assert_exact(layer, lambda m: m(x))


@pytest.mark.parametrize("view", [lambda weight: weight, torch.t])
def test_a_layer_applied_to_its_own_weight(x, view):
    assert_exact(nn.Linear(3, 3).to(x), lambda m: m(view(m.weight)))


def test_a_later_pre_hook_that_uses_the_parameters(x):
    layer = extend(nn.Linear(3, 3).to(x))
    layer.register_forward_pre_hook(lambda m, args: (args[0] @ m.weight + m.bias,))
    assert_exact(layer, lambda m: m(x))


@pytest.mark.parametrize("how", ["plain", "checkpointed", "offloaded"])
def test_an_input_that_is_changed_in_place_after_the_call(x, how):
    def block(layer):
        hidden = x.sin()
        output = layer(hidden)  # Autograd saves the padded copy, and so does not object.
        return output * hidden.mul_(2)

    def run(layer):
        if how == "checkpointed":
            return checkpoint(block, layer, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if how == "offloaded" else contextlib.nullcontext():
            return block(layer)

    assert_exact(nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect").to(x), run)


def test_other_forward_passes_before_backward(model, x, gradients):
    extend(model)(x[:2])
    loss = loss_of(model(x))
    other = model(x[:3] + 1)
    with everything():
        loss.backward()
    assert other.requires_grad
    assert_first_order(model, gradients)
