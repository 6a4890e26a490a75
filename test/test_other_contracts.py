"""What code that was written for torch, Opacus or BackPACK relies on."""

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, call_for_per_sample_grads, extend
from bpext import extensions as ext
from bpext.custom_module.slicing import Slicing
from bpext.extensions.module_extension import ModuleExtension
from test.hostile import Net
from test.reference import assert_close, assert_first_order, gradients_of_terms


class Positions(nn.Module):
    """Scales each step of [T, N, D]."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 1, 3))

    def forward(self, x):
        return x * self.weight


class Sampled(Positions):
    pass


@bpext.register_grad_sampler(Sampled)
def sample_positions(module, activations, backprops):
    return {module.weight: (activations[0] * backprops)[:, :, None]}


class PositionsRule(ModuleExtension):
    def weight(self, extension, module, g_inp, g_out, bpQuantities):
        return (module.input0 * g_out[0])[:, :, None]


@pytest.mark.parametrize("layer", [Positions, Sampled])
@pytest.mark.parametrize("batch_dim", [0, 1])
def test_a_rule_sees_a_lone_sequence_first_sample_on_axis_0(batch_dim, layer):
    def body(m, x):
        return m.b(m.p(m.a(x.movedim(batch_dim, 1)))).movedim(1, batch_dim)

    model = Net(body, a=nn.Linear(3, 3), p=layer(), b=nn.Linear(3, 2)).double()
    x = torch.randn(5, 1, 3).double().movedim(1, batch_dim)
    rows, extension = gradients_of_terms(model, [model(x).square().sum()]), ext.BatchGrad()
    extension.set_module_extension(Positions, PositionsRule(params=["weight"]))
    with backpack(extension):
        extend(model, batch_dim=batch_dim)(x).square().sum().backward()
    assert_first_order(model, rows, ["grad_batch"])


@pytest.mark.parametrize("steps", [4, 7])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    "body", [lambda m, x: m.a(x).transpose(0, 1), lambda m, x: m.a(x.transpose(0, 1)).tanh()]
)
def test_batch_first_speaks_of_the_inputs(body, batch_first, steps):
    model, axis = Net(body, a=nn.Linear(3, 2)).double(), 1 - batch_first
    x = torch.randn(4, steps, 3).double().movedim(0, axis)
    rows = gradients_of_terms(model, [model(one).square().sum() for one in x.split(1, axis)])
    call_for_per_sample_grads(model, batch_first=batch_first)(x).square().sum().backward()
    assert_close(model.a.weight.grad_sample, rows["a.weight"])


def test_the_outputs_decide_if_that_axis_does_not_reach_them():
    model = Net(lambda m, x: m.a(x).mean(0), a=nn.Linear(3, 7)).double()
    x = torch.randn(7, 4, 3).double()
    rows = gradients_of_terms(model, model(x).square().sum(1))
    call_for_per_sample_grads(model)(x).square().sum().backward()
    assert_close(model.a.weight.grad_sample, rows["a.weight"])


@pytest.mark.parametrize("index", [(Ellipsis, 0), (slice(0, None), None, 1), (slice(None), [0, 2])])
def test_slicing_takes_any_index(index):
    model, x = (
        nn.Sequential(nn.Linear(3, 4), Slicing(index)).double(),
        torch.randn(5, 3, 3).double(),
    )
    rows = gradients_of_terms(model, model[0](x)[index].square().flatten(1).sum(1))
    with backpack(ext.BatchGrad()):
        extend(model)(x).square().sum().backward()
    assert_first_order(model, rows, ["grad_batch"])


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    "mask", [[1, 0, 1], [[0, 1, 0], [1, 1, 0], [0, 0, 1]], torch.eye(3).tolist()]
)
def test_a_uint8_mask_selects_as_a_bool_mask_does(mask):
    model = extend(Net(lambda m, x, mask: m.b(m.a(x)[mask]), a=nn.Linear(3, 3), b=nn.Linear(3, 2)))
    x, found = torch.randn(3, 3, 3), []
    for dtype in (torch.bool, torch.uint8):
        with backpack(ext.BatchGrad()):
            model(x, torch.tensor(mask).to(dtype)).square().sum().backward()
        found.append([parameter.grad_batch for parameter in model.parameters()])
    torch.testing.assert_close(*found)
