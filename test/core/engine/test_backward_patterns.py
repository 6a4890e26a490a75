"""The results are exact however the backward pass is requested."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from test.core.engine.steps import everything, loss_of
from test.reference import (
    STATISTICS,
    assert_close,
    assert_first_order,
)


def test_retain_graph_overwrites_results_and_accumulates_grad(model, x, gradients):
    loss = loss_of(extend(model)(x))
    loss.backward(retain_graph=True)
    for retain in (True, False):
        with everything():
            loss.backward(retain_graph=retain)
        assert_first_order(model, gradients)
    assert_close(model[0].weight.grad, 3 * gradients["0.weight"].sum(0))
    with pytest.raises(RuntimeError, match="second time"), everything():
        loss.backward()


@pytest.mark.parametrize("name", ["0.weight", "2.bias", "3.weight"])
def test_backward_with_inputs(model, x, gradients, name):
    output = extend(model)(x)
    with everything():
        loss_of(output).backward(inputs=[model.get_parameter(name), output])
    assert_first_order(model, {name: gradients[name]})
    assert [key for key, p in model.named_parameters() if p.grad is not None] == [name]
    assert_close(model.get_parameter(name).grad, gradients[name].sum(0))
    assert_close(output.grad, output.cos() / output.numel())


def test_autograd_grad(model, x, gradients):
    with everything():
        grads = torch.autograd.grad(loss_of(extend(model)(x)), list(model.parameters()))
    assert_first_order(model, gradients)
    torch.testing.assert_close(list(grads), [g.sum(0) for g in gradients.values()])
    assert all(p.grad is None for p in model.parameters())


def test_autograd_grad_of_the_input(model, x, gradients):
    expected = torch.autograd.grad(loss_of(model(x.requires_grad_())), x)
    with everything():
        found = torch.autograd.grad(loss_of(extend(model)(x)), x)
    torch.testing.assert_close(found, expected)
    assert_first_order(model, gradients)


@pytest.mark.parametrize("kind", [BatchGrad, BatchL2Grad, SumGradSquared, Variance])
def test_results_are_differentiable_with_create_graph(device, kind):
    layers = [nn.Embedding(5, 3), nn.Conv1d(2, 2, 2), nn.GroupNorm(1, 2), nn.Linear(2, 3)]
    layers += [nn.PReLU(), nn.LayerNorm(3), nn.Flatten(), nn.Linear(6, 2)]
    model = nn.Sequential(*layers).to(device).double()
    tokens, parameters = torch.randint(5, (3, 2), device=device), list(model.parameters())
    field = kind().savefield

    def slope(results):
        return torch.autograd.grad(sum(r.sin().sum() for r in results), parameters)

    losses = model(tokens).sin().sum(1)
    rows = [torch.autograd.grad(loss, parameters, create_graph=True) for loss in losses]
    expected = slope([STATISTICS[field](torch.stack(column)) for column in zip(*rows)])
    with backpack(kind()):
        torch.autograd.grad(extend(model)(tokens).sin().sum(), parameters, create_graph=True)
    for found, wanted in zip(slope([getattr(p, field) for p in parameters]), expected):
        assert_close(found, wanted, scale=1e-2)


def test_backward_from_another_thread(model, x, gradients):
    loss = loss_of(extend(model)(x))
    with everything(), ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert_first_order(model, gradients)


def test_an_inner_block_replaces_the_outer_one(model, x):
    with backpack(BatchL2Grad()):
        with backpack(Variance()):
            loss_of(extend(model)(x)).backward()
        assert set(vars(model[0].weight)) == {"variance"}
        loss_of(model(x)).backward()
    assert set(vars(model[0].weight)) == {"variance", "batch_l2"}


def test_subsampling_keeps_order_and_repeats(model, x, gradients):
    with backpack(BatchGrad(subsampling=[3, 0, 3, -1]), Variance()):
        loss_of(extend(model)(x)).backward()
    assert_first_order(model, gradients, ["variance"])
    assert_first_order(model, {k: g[[3, 0, 3, 4]] for k, g in gradients.items()}, ["grad_batch"])
