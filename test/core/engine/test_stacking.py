"""Small layers of one shape have their gradients noted in the pass, and are served together."""

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.core import torch_api
from bpext.core.engine.driver import Driver
from bpext.core.kernels import costs
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from test.reference import assert_close, assert_first_order, per_sample_gradients


class Residual(nn.Module):
    """Each layer's gradient is also that of the path around it, to which autograd adds."""

    def __init__(self, depth=6):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3).double() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.tanh())
        return x


def step(model, x, *extensions, **options):
    output = model(x)
    gradients = per_sample_gradients(model, output, loss := output.sin().sum())
    model.zero_grad()
    with backpack(*extensions):
        loss.backward(**options)
    return gradients, loss


@pytest.fixture
def x():
    return torch.randn(4, 2, 3, dtype=torch.float64)


@pytest.fixture
def hooked(monkeypatch):
    calls, after = [], Driver._after
    monkeypatch.setattr(Driver, "_after", lambda *args: calls.append(1) or after(*args))
    return calls


@pytest.mark.parametrize("input_gradient", [False, True])
@pytest.mark.parametrize("kind", [BatchGrad, BatchL2Grad, SumGradSquared, Variance])
def test_a_statistic_that_is_alone_leaves_grad_intact(x, kind, input_gradient):
    model = extend(Residual())
    x.requires_grad_(input_gradient)
    gradients, _ = step(model, x, extension := kind())
    assert_first_order(model, gradients, [extension.savefield])
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, gradients[name].sum(0))


def test_noted_layers_need_no_hook_of_their_own(x, hooked):
    model = extend(Residual())
    gradients, _ = step(model, x, Variance(), BatchGrad())
    assert_first_order(model, gradients, ["variance", "grad_batch"])
    assert not hooked


def test_noted_layers_do_not_overfill_the_queue(x, hooked, monkeypatch):
    monkeypatch.setattr(costs, "CPU_BLOCK", 150)
    model = extend(Residual(12))
    gradients, _ = step(model, x, Variance())
    assert_first_order(model, gradients, ["variance"])
    assert 3 <= len(hooked) < 12


def test_among_ranks_noted_layers_are_delivered_in_buckets(x, monkeypatch):
    sizes, accumulate = [], torch_api.accumulate_within_pass
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch_api, "accumulate_within_pass", lambda *args: sizes.append(1) or accumulate(*args)
    )
    model = extend(Residual(32))
    gradients, _ = step(model, x, BatchGrad())
    assert_first_order(model, gradients, ["grad_batch"])
    assert 6 <= len(sizes) <= 8


def test_a_graph_that_is_kept_serves_later_passes(x):
    model = extend(Residual())
    gradients, loss = step(model, x, BatchGrad(), retain_graph=True)
    with backpack(BatchL2Grad()):
        loss.backward()
    assert_first_order(model, gradients, ["batch_l2"])
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, 2 * gradients[name].sum(0))


def test_a_noted_layer_that_gets_no_gradient_gets_no_result(x):
    class Stopping(Residual):
        def forward(self, x):
            stopped = torch._C._functions.UndefinedGrad()(self.layers[0](x))
            return self.layers[2](self.layers[1](x) + stopped)

    model = extend(Stopping(3))
    gradients, _ = step(model, x[:, 0], BatchGrad())
    assert not hasattr(model.layers[0].weight, "grad_batch") and model.layers[0].bias.grad is None
    assert_close(model.layers[1].weight.grad_batch, gradients["layers.1.weight"])
