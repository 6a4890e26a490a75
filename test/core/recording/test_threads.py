"""Graphs whose nodes several threads have numbered, as on a GPU after `create_graph`."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.core import torch_api
from bpext.errors import SampleLayoutError
from bpext.extensions import BatchGrad
from test.reference import assert_close, assert_first_order, gradients_of_terms

#: How far the other thread's numbers are ahead of those of the model's thread.
OFFSETS = [-60, *range(-4, 16, 3), 60]


def in_thread(first_number, function, *arguments):
    def run():
        x = torch.ones(1, requires_grad=True)
        while torch_api.next_sequence_number() < first_number:
            x.sin()
        return function(*arguments)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def slope(y, x, offset=None):
    def run():
        return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]

    return run() if offset is None else in_thread(100 + offset, run)


def network():
    layers = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1, bias=False)
    return nn.Sequential(*layers).double()


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = network()

    def forward(self, x, offset=None):
        return slope(self.energy(x), x, offset)


@pytest.mark.parametrize("offset", OFFSETS)
def test_a_model_that_differentiates_in_another_thread(offset):
    model, x = Forces(), torch.randn(6, 4).double().requires_grad_()
    gradients = gradients_of_terms(model, model(x).square().sum(1))
    extend(model)
    for _ in range(2):
        loss = in_thread(100, lambda: model(x, offset).square().sum())
        with backpack(BatchGrad()):
            loss.backward()
        assert_first_order(model, gradients, ["grad_batch"])


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("offset", OFFSETS)
def test_a_penalty_counts_the_same_from_any_thread(offset, alone):
    def step(model, offset):
        output = extend(model)(x)
        loss = slope(output, x, offset).square().sum()
        with warnings.catch_warnings(record=True) as caught, backpack(BatchGrad()):
            warnings.simplefilter("always")
            try:
                (loss if alone else loss + output.square().sum()).backward()
            except SampleLayoutError:
                assert alone  # No output of the model is in that graph.
                return SampleLayoutError
        return {warning.category for warning in caught}

    model, x = network(), torch.randn(6, 4).double().requires_grad_()
    twin = copy.deepcopy(model)
    assert in_thread(100, step, model, offset) == step(twin, None)
    for found, expected in zip(model.parameters(), twin.parameters()):
        assert hasattr(found, "grad_batch") == hasattr(expected, "grad_batch")
        if hasattr(expected, "grad_batch"):
            assert_close(found.grad_batch, expected.grad_batch)


@pytest.mark.parametrize("offset", OFFSETS)
def test_two_models_that_ran_in_two_threads(offset):
    models, x = nn.ModuleList([network(), network()]), torch.randn(6, 4).double()
    gradients = gradients_of_terms(models, (models[0](x) - models[1](x)).square().sum(1))
    first, second = (
        in_thread(100, extend(models[0]), x),
        in_thread(100 + offset, extend(models[1]), x),
    )
    loss = in_thread(102, lambda: (first - second).square().sum())
    with backpack(BatchGrad()):
        loss.backward()
    assert_first_order(models, gradients, ["grad_batch"])
