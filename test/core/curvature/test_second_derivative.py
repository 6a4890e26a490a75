"""Derivatives of a curvature whose loss has no closed form, and equal eigenvalues."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bpext import backpack, extend
from bpext.extensions import DiagGGNExact

LABELS = torch.tensor([0, -100, 2, 1])


class Loss(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def ignoring(outputs):
    return F.cross_entropy(outputs, LABELS, reduction="none").square().sum()


def round_bowl(outputs):
    return (outputs.square().sum(1) + 1).square().sum()


def masked_pair(first, second):
    return ((first + 2 * second).exp() + first**4)[:, 0] @ (LABELS >= 0).double()


@pytest.mark.parametrize("function", [ignoring, round_bowl, masked_pair])
def test_first_and_second_derivatives_of_the_curvature(function):
    model, x = nn.Linear(2, 4).double(), torch.randn(4, 2).double()

    def parts(outputs):
        return outputs.chunk(2, 1) if function is masked_pair else [outputs]

    def with_derivatives(value):
        (first,) = torch.autograd.grad(value, model.weight, create_graph=True)
        return value, first, *torch.autograd.grad(first.square().sum(), model.weight)

    hessian = torch.autograd.functional.hessian(lambda y: function(*parts(y)), model(x), True)
    expected = with_derivatives(torch.einsum("nini,nj->ij", hessian, x**2).square().sum())
    loss = extend(Loss(function))(*parts(extend(model)(x)))
    with backpack(DiagGGNExact()):
        torch.autograd.grad(loss, model.weight, create_graph=True)
    found = with_derivatives(model.weight.diag_ggn_exact.square().sum())
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
