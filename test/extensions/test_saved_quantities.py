"""A quantity is found under the `data_ptr()` of its tensor, as in BackPACK."""

import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import DiagGGNExact, ModuleExtension
from test.reference import assert_close


class Scale(nn.Module):
    def forward(self, x):
        return 3 * x


def step(model, extension, hook=None):
    """Run a loss whose Hessian is the identity. The hook also gets the first layer's output."""
    hidden = []
    model[0].register_forward_hook(lambda module, args, output: hidden.append(output))
    output = extend(model.double())(torch.randn(4, 3).double())
    with backpack(extension, extension_hook=hook and (lambda module: hook(module, hidden[0]))):
        (extend(nn.MSELoss(reduction="sum"))(output, torch.zeros_like(output)) / 2).backward()


def outer_products(columns):
    return torch.einsum("vni,vnj->nij", columns, columns)


def test_a_quantity_between_stock_layers_is_under_its_tensors_address():
    def hook(module, hidden):
        if module is model[1]:
            found.append(extension.saved_quantities.retrieve_quantity(hidden.data_ptr(), False))

    model, extension, found = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)), DiagGGNExact(), []
    step(model, extension, hook)
    weight = model[1].weight.detach()
    assert_close(outer_products(found[0]), (weight.T @ weight).expand(4, 5, 5))


def test_a_rule_finds_its_quantity_under_the_address_of_the_output():
    class Rule(ModuleExtension):
        def __call__(self, extension, module, g_inp, g_out):
            store = extension.saved_quantities
            found.append(store.retrieve_quantity(module.output.data_ptr(), False))
            super().__call__(extension, module, g_inp, g_out)
            found.append(store.retrieve_quantity(module.input0.data_ptr(), False))

        def backpropagate(self, ext, module, g_inp, g_out, columns):
            return 3 * columns

    extension, found = DiagGGNExact(), []
    extension.set_module_extension(Scale, Rule())
    step(nn.Sequential(nn.Linear(3, 2), Scale()), extension)
    identity = torch.eye(2, dtype=torch.float64).expand(4, 2, 2)
    assert_close(outer_products(found[0]), identity)
    assert_close(outer_products(found[1]), 9 * identity)
