"""Half precision, large means and outliers cost the results no needless digits."""

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad, SumGradSquared, Variance
from test.core.engine.steps import everything
from test.reference import (
    STATISTICS,
    assert_close,
    assert_first_order,
    double_copy,
    per_sample_gradients,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(device, dtype, backward_inside):
    # Small integers are exact in half precision, and the sums of their squares are not.
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(3, 2)).to(device)
    for parameter in model.parameters():
        parameter.data = torch.randint_like(parameter, 1, 3)
    x = torch.randint(3, (300, 2, 3), device=device).float()
    plain = double_copy(model)
    output = plain(x.double())
    gradients = per_sample_gradients(plain, output, output.sum())
    with torch.autocast(device.type, dtype):
        loss = extend(model)(x).float().sum()
    with torch.autocast(device.type, dtype, enabled=backward_inside), everything():
        loss.backward()
    assert_first_order(model, gradients)
    for name, parameter in model.named_parameters():
        # The exact sum. Only float16's cast is passed through, since it can overflow.
        exact = gradients[name].sum(0)
        assert torch.equal(parameter.grad, (exact.half() if dtype is torch.half else exact).float())
        assert {getattr(parameter, name).dtype for name in STATISTICS} == {torch.float32}


def test_half_precision_parameters_get_results_of_their_dtype(device):
    layer = extend(nn.Linear(1, 1).to(device, torch.bfloat16))
    with everything():
        layer(torch.ones(512, 1, device=device, dtype=torch.bfloat16)).sum().backward()
    assert {getattr(layer.weight, name).dtype for name in STATISTICS} == {torch.bfloat16}
    assert layer.weight.sum_grad_squared.item() == layer.bias.sum_grad_squared.item() == 512


@pytest.mark.parametrize("others", [[], [BatchGrad, SumGradSquared]], ids=["alone", "together"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(4, 3), (4,)),
        (lambda: nn.Linear(4, 3), (5, 4)),
        (lambda: nn.Conv2d(2, 3, 2), (2, 4, 4)),
        (lambda: nn.Conv1d(2, 8, 2), (2, 2)),
        (lambda: nn.Embedding(3, 4), None),
    ],
    ids=["linear", "sequence", "convolution", "one_patch", "embedding"],
)
def test_variance_keeps_two_digits_under_a_large_mean(device, make, shape, others):
    layer = make().to(device)
    plain = double_copy(layer)
    if shape is None:
        x = exact = torch.tensor([0, 1, 2, 1], device=device).expand(256, 4)
    else:
        x = 1 + 1e-4 * torch.randn(256, *shape, device=device)
        exact = x.double()
    output = plain(exact)
    cotangent = 1 + 1e-4 * torch.randn(output.shape, device=device)
    gradients = per_sample_gradients(plain, output, (output * cotangent).sum())
    with backpack(Variance(), *(kind() for kind in others)):
        extend(layer)(x).backward(cotangent)
    for name, parameter in layer.named_parameters():
        expected = gradients[name].var(0, correction=0)
        torch.testing.assert_close(parameter.variance.double(), expected, rtol=1e-2, atol=0)


def test_an_outlier_costs_grad_and_variance_no_digits(device):
    layer = extend(nn.Linear(8, 8).to(device))
    x, cotangent = torch.randn(2, 4096, 12, 8, device=device)
    cotangent[0] *= 1e4
    gradients = cotangent.double().mT @ x.double()
    with backpack(Variance()):
        layer(x).backward(cotangent)
    assert_close(layer.weight.grad, gradients.sum(0))
    assert_close(layer.weight.variance, gradients.var(0, correction=0))
