"""A step with the four first-order extensions, and its reference."""

from bpext import backpack, extend
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from test.reference import (
    assert_close,
    assert_first_order,
    per_sample_gradients,
)


def everything():
    return backpack(BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance())


def loss_of(output):
    return output.sin().mean()


def loop(model, run):
    """The per-sample gradients of `run(model)`, before `model` is extended."""
    output = run(model)
    return per_sample_gradients(model, output, loss_of(output))


def assert_exact(model, run):
    """`run(model)` gives the loop's results, and plain autograd's `.grad`."""
    gradients = loop(model, run)
    loss = loss_of(run(extend(model)))
    with everything():
        loss.backward()
    assert_first_order(model, gradients)
    for name, gradient in gradients.items():
        assert_close(model.get_parameter(name).grad, gradient.sum(0), name, scale=1e-3)
