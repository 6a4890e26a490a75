"""Whose extensions a pass gets, and what it leaves behind."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test.reference import assert_close


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result(30) for future in [pool.submit(one) for one in functions]]


def results_of_a_step():
    model = extend(nn.Linear(3, 2))
    model(torch.randn(4, 3)).sum().backward()
    return set(vars(model.weight))


def test_a_threads_own_block_wins():
    barrier = threading.Barrier(3, timeout=10)

    def step(*extensions):
        with backpack(*extensions):
            barrier.wait()
            found = results_of_a_step()
            barrier.wait()
        return found

    found = in_threads(lambda: step(ext.BatchGrad()), lambda: step(ext.Variance()), step)
    assert found == [{"grad_batch"}, {"variance"}, set()]


def test_a_thread_without_a_block_borrows_one_for_extended_models_only():
    def other_work():
        layer = nn.Linear(3, 2)
        layer.weight.grad_batch = "mine"
        extend(nn.MSELoss())(layer(torch.randn(4, 3)), torch.zeros(4, 2)).backward()
        x = torch.randn(4, 3, requires_grad=True)
        checkpoint(layer, x, use_reentrant=True).sum().backward()
        return layer.weight.grad_batch

    with backpack(ext.BatchGrad()):  # It saw no pass, so it does not complain of a missing model.
        assert in_threads(other_work) == ["mine"]
    with backpack(ext.BatchGrad()):
        assert in_threads(results_of_a_step) == [{"grad_batch"}]


def test_threads_can_share_a_curvature_extension():
    block = backpack(ext.DiagGGNExact())

    def steps():
        model = extend(nn.Sequential(nn.Linear(3, 4), nn.Identity(), nn.Linear(4, 2)).double())
        for _ in range(20):
            out = model(torch.randn(5, 3).double())
            out.register_hook(lambda _: threading.Event().wait(0.001) or None)
            with block:
                extend(nn.MSELoss(reduction="sum"))(out, out.detach()).backward()
            assert_close(model[0].bias.diag_ggn_exact, 10 * model[2].weight.square().sum(0))

    in_threads(steps, steps)


def disabled(model, x):
    with bpext.disable():
        return model(x)


@pytest.mark.parametrize(
    "refused",
    [
        disabled,
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: torch.cat([model(x), model(x[:2])]),
        lambda model, x: bpext.unextend(model)(x),
    ],
)
def test_a_refused_pass_leaves_no_earlier_result(refused):
    model, x = extend(nn.Linear(3, 2)), torch.randn(4, 3, requires_grad=True)
    with backpack(ext.BatchGrad()):
        model(x).sum().backward()
    loss = refused(model, x).sum()
    with pytest.raises(bpext.BpextError), backpack(ext.BatchGrad()):
        loss.backward()
    assert not vars(model.weight) and not vars(model.bias)


def test_two_extensions_with_one_attribute_are_refused():
    block = backpack(ext.BatchGrad(), ext.BatchGrad([0]))
    with pytest.raises(bpext.UsageError, match=r"'grad_batch'.*savefield"), block:
        pass
    assert results_of_a_step() == set()
    block.exts[1].savefield = "first"
    with block:
        assert results_of_a_step() == {"grad_batch", "first"}
    with backpack(ext.ClippedGrad(1), ext.ClippedGrad(2, replace_grad=True)):
        assert results_of_a_step() == {"clipped_grad"}
    with backpack(*[ext.BatchGrad()] * 2):
        assert results_of_a_step() == {"grad_batch"}


def test_the_collector_runs_during_a_pass_without_extensions():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: seen.append(gc.isenabled()))
    with backpack():
        x.sum().backward()
    assert seen == [True]
