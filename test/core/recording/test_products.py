"""Products that a derivative object lacks come from the function of a stock layer."""

import copy

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.core.derivatives.basederivatives import BaseParameterDerivatives
from test.core.recording.models import around, assert_equal, shift_class
from test.hostile import Net
from test.reference import assert_close


def product_in_hook(model, x, name, vector):
    found = []

    def hook(module):
        if module is model.middle:
            found.append(getattr(BaseParameterDerivatives(), name)(module, None, None, vector))

    loss = extend(model)(x).sum()
    with backpack(extension_hook=hook):
        loss.backward()
    return found[0]


def test_further_arguments_reach_the_function(x):
    layer, vector = nn.ConvTranspose1d(1, 1, 2, 2).double(), torch.randn(1, 1, 2).double()
    model = Net(lambda m, x: m.middle(output_size=[7], input=x), middle=layer)
    expected = nn.functional.conv_transpose1d(x[:, None], vector, stride=2, output_padding=1)
    assert_close(product_in_hook(model, x[:, None], "weight_jac_mat_prod", vector), expected)


def test_the_parameter_may_be_frozen(x):
    model, vector = around(nn.Linear(3, 3)), torch.randn(3, 3).double()
    model.middle.weight.requires_grad_(False)
    expected = (model.first(x / 2) + 1) @ vector.T
    assert_close(product_in_hook(model, x, "weight_jac_mat_prod", vector), expected)


def test_running_statistics_are_left_alone(x):
    model, vector = around(nn.BatchNorm1d(3), lambda m, h: m(input=h)), torch.randn_like(x)
    plain, h = copy.deepcopy(model.middle), model.first(x / 2) + 1
    _, expected = torch.autograd.functional.jvp(plain, h, vector)
    assert_close(product_in_hook(model, x, "jac_mat_prod", vector), expected)
    assert_equal(model.middle.state_dict(), plain.state_dict())


def test_a_custom_layer_is_not_called(x):
    with pytest.raises(NotImplementedError, match="Define the product's method"):
        product_in_hook(around(shift_class()()), x, "jac_mat_prod", torch.randn_like(x))
