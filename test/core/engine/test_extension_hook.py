"""`extension_hook` runs once for each module, when the results of its parameters are final."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bpext import backpack, extend
from bpext.extensions import BatchGrad, ClippedGrad
from test.reference import assert_close, per_sample_gradients


class Block(nn.Module):
    """Like BERT's layers, it has a child named `output`."""

    def __init__(self):
        super().__init__()
        self.shift, self.output = nn.Parameter(torch.randn(3)), nn.Linear(3, 3)

    def forward(self, x):
        return self.output(x + self.shift)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), Block()).double()


@pytest.fixture
def x():
    return torch.randn(4, 2, 3, dtype=torch.float64)


def backward(output, hook, *extensions):
    with backpack(*extensions, extension_hook=hook):
        output.square().sum().backward()


def test_it_runs_once_for_each_module_and_the_loss_with_children_first(model, x):
    loss_function, seen = extend(nn.MSELoss()), []
    backward(loss_function(extend(model)(x), x), seen.append, BatchGrad())
    expected = [loss_function, model[2].output, model[2], model[1], model[0]]
    assert sorted(seen, key=id) == sorted(expected, key=id)
    assert seen.index(model[2].output) < seen.index(model[2])


def test_it_runs_without_extensions(model, x):
    seen = []
    backward(extend(model)(x), seen.append)
    assert set(seen) == set(model.modules()) - {model}


@pytest.mark.parametrize("pattern", ["once", "tied", "twice", "checkpointed"])
def test_results_are_final_and_may_be_deleted(model, x, pattern):
    if pattern == "tied":
        model[2].output.weight = model[0].weight
    run = {
        "twice": lambda: model(model(x)),
        "checkpointed": lambda: checkpoint(model, x, use_reentrant=False),
    }.get(pattern, lambda: model(x))
    output = run()
    gradients, taken = per_sample_gradients(model, output, output.square().sum()), {}

    def take(module):
        for parameter in module.parameters(recurse=False):
            if parameter not in taken:
                taken[parameter] = parameter.grad_batch.clone()
                del parameter.grad_batch

    extend(model)
    backward(run(), take, BatchGrad())
    for name, parameter in model.named_parameters():
        assert not hasattr(parameter, "grad_batch")
        assert_close(taken[parameter], gradients[name])
        assert_close(parameter.grad, gradients[name].sum(0))


def test_changing_a_result_in_place_leaves_grad_alone(model, x):
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    def wipe(module):
        for parameter in module.parameters(recurse=False):
            parameter.grad_batch.zero_()

    backward(extend(model)(x), wipe, BatchGrad())
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)


def test_it_waits_for_results_that_need_all_parameters(model, x):
    ready = []

    def note(module):
        ready.extend(hasattr(p, "clipped_grad") for p in module.parameters(recurse=False))

    backward(extend(model)(x), note, ClippedGrad(1.0))
    assert ready == [True] * 5


def test_it_sees_the_first_call_and_leaves_nothing_on_the_module(model, x):
    expected, seen = model[0](x), {}

    def read(module):
        if module is model[0]:
            seen.update(input=module.input0, output=module.output)
        if module is model[2]:
            seen.update(child=module.output, hidden=module.input0)

    backward(extend(model)(model(x)), read, BatchGrad())
    assert torch.equal(seen["input"], x) and torch.equal(seen["output"], expected)
    assert seen["child"] is model[2].output and torch.equal(seen["hidden"], expected.relu())
    assert not hasattr(model[0], "input0") and not hasattr(model[0], "output")


def test_it_may_copy_the_module(model, x):
    copies = []
    backward(extend(model[0])(x), lambda module: copies.append(copy.deepcopy(module)), BatchGrad())
    assert torch.equal(copies[0](x), model[0](x)) and not hasattr(copies[0], "input0")


def test_a_hook_that_is_no_function_is_refused():
    with pytest.raises(ValueError, match="extension_hook must be a function"):
        backpack(extension_hook=3)
