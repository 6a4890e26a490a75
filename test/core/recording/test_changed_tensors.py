"""What changes between the forward pass and a read never shows in `input0` or `output`."""

import pytest
import torch
from torch import nn

from bpext.core.recording import demand
from test.core.recording.models import around, hook_reads, shift_class
from test.hostile import Net


def scaling(function):
    return Net(function, weight=nn.Parameter(torch.randn(3)))


LAYERS = {
    "linear": lambda: nn.Linear(3, 3),
    "norm": lambda: nn.LayerNorm(3),
    "product": lambda: scaling(lambda m, h: h * m.weight),
    "random": lambda: scaling(lambda m, h: nn.functional.dropout(h * m.weight)),
}


@pytest.mark.parametrize("change", ["batch refilled", "earlier layer stepped"])
@pytest.mark.parametrize("middle", LAYERS)
def test_a_change_further_down_does_not_matter(middle, change):
    model, x = around(LAYERS[middle]()), torch.randn(4, 5, 3).double()
    changed = x if change == "batch refilled" else model.first.bias.detach()
    for _ in range(2):
        assert hook_reads(model, x, change=lambda _: changed.normal_()) is None


def step(model):
    model.middle.bias.detach().add_(1)


def replace(model):
    model.middle.bias = nn.Parameter(model.middle.bias + 1)


def load_vector(model):
    parameters = list(model.middle.parameters())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters) + 1, parameters)


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("change", [step, replace, load_vector])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(3, 3), lambda: nn.GroupNorm(1, 3)])
def test_an_output_is_not_computed_from_other_weights(x, layer, change, asked):
    model = around(layer())
    if asked:
        demand.arguments.add(model.middle)
    refusal = f"`output` of this {type(model.middle).__name__} is not available"
    assert refusal in hook_reads(model, x, change=change)
    assert hook_reads(model, x, change=change) is None


def test_a_custom_layer_holds_its_output_past_any_change_of_weights(x):
    model = around(shift_class()())
    assert hook_reads(model, x, change=lambda m: m.middle.bias.data.add_(1)) is None


def test_a_stock_layer_that_was_read_once_holds_its_output_past_any_change_of_weights(x):
    model = around(nn.Linear(3, 3))
    assert hook_reads(model, x) is None
    assert hook_reads(model, x, change=lambda m: m.middle.bias.data.add_(1)) is None


def test_an_output_is_not_computed_from_other_statistics(x):
    model = around(nn.BatchNorm1d(3).eval())
    error = hook_reads(model, x, change=lambda m: m.middle.train()(x))
    assert "`output` of this BatchNorm1d is not available" in error


def test_an_output_is_not_computed_with_the_options_of_a_later_call(x):
    def with_two_dilations(layer, h):
        h = h[:, None]
        for dilation in (1, 2):
            layer.dilation = layer.padding = (dilation,)
            h = layer(h) + 1
        return h[:, 0]

    model = around(nn.Conv1d(1, 1, 3), with_two_dilations)
    assert "`output` of this Conv1d is not available" in hook_reads(model, x)
    assert hook_reads(model, x) is None


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_output_is_not_computed_from_a_tensor_that_a_later_call_has_set(x, name):
    def perturb_and_call(layer, h):
        for _ in range(2):
            setattr(layer, name, layer.mean + torch.randn_like(layer.mean))
            h = layer(h) + 1
        setattr(layer, name, getattr(layer, name).detach())  # So that the model can be copied.
        return h

    layer = nn.Linear(3, 3)
    layer.mean = getattr(layer, name)
    delattr(layer, name)
    model = around(layer, perturb_and_call)
    assert (hook_reads(model, x) is None) == (name == "weight")
    assert hook_reads(model, x) is None


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda p: p.data], ids=["detach", "data"])
def test_an_optimiser_that_steps_during_the_pass_costs_one_refusal(x, alias):
    def step_parameter(parameter):
        alias(parameter).sub_(0.1 * parameter.grad)

    block = Net(lambda m, h: m.b(m.a(h).tanh()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    model = around(block)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step_parameter)
    assert "not available" in hook_reads(model, x, ["middle"], ["output"])
    for _ in range(2):
        assert hook_reads(model, x, ["middle", "middle.a", "middle.b"]) is None


def test_the_output_of_a_layer_whose_state_moves_on_with_each_call(x):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    layer = Counting(3, 3)
    layer.register_buffer("calls", torch.zeros(()))
    model = around(layer)
    for _ in range(3):
        assert hook_reads(model, x) is None
    assert layer.calls == 3


def test_an_output_that_is_changed_in_place_is_refused_once(x):
    model = around(shift_class()(), lambda m, h: m(h).relu_())
    assert "`output` of this Shift is not available" in hook_reads(model, x)
    assert hook_reads(model, x) is None


def test_an_input_that_is_changed_in_place_is_refused_in_every_step(x):
    def clamp_and_scale(module, h):
        h.detach().clamp_(max=0)
        return h * module.weight

    model = around(scaling(clamp_and_scale))
    for _ in range(2):
        assert "changed in place. Turn `inplace` off" in hook_reads(model, x, names=["input0"])
