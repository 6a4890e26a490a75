"""DiagHessianMC against dense Hessians from plain autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test import hostile
from test.dense_curvature import PROBLEMS, Net, Problem, attention, build, randn, weight
from test.reference import assert_close, assert_results

DRAWS = 256


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def dense_hessian(problem):
    model = copy.deepcopy(problem.model)
    with sdpa_kernel(SDPBackend.MATH):
        _, value = problem.forward(model, problem.losses)
    grad = flat(torch.autograd.grad(value, list(model.parameters()), create_graph=True))
    rows = [
        torch.autograd.grad(g, list(model.parameters()), None, True, materialize_grads=True)
        for g in grad
    ]
    return torch.stack([flat(row) for row in rows]), grad.detach()


def assert_estimates(model, hessian, draws):
    """Within five of the standard errors that the Hessian's other entries give."""
    errors = flat(p.diag_h_mc for p in model.parameters()) - hessian.diag()
    spread = ((hessian - hessian.diag().diag()).square().sum(1) / draws).sqrt() + 1e-12
    assert (errors / spread).abs().max() < 5
    assert 0.4 < (errors / spread).square().mean() < 2


def normalised():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Softmax(1), nn.Linear(4, 3))
    return Problem(model, randn(5, 3))


@pytest.mark.parametrize("make", [*PROBLEMS, normalised])
def test_estimate_and_its_spread(make):
    problem = build(make)
    hessian, grad = dense_hessian(problem)
    model = problem.run(ext.DiagHessianMC(DRAWS))
    assert_estimates(model, hessian, DRAWS)
    assert_close(flat(p.grad for p in model.parameters()), grad)


def separable():
    """A diagonal Hessian with negative entries, which one draw gives exactly."""
    model = Net(lambda m, x: hostile.checkpointed(lambda x: (x * m.w).sin(), x), w=weight(4))
    x, y = randn(7, 4), 3 * randn(7, 4)
    loss = lambda w: ((x * w).sin() - y).square().mean()  # noqa: E731
    return model, x, y, {"w": torch.autograd.functional.hessian(loss, model.w.detach()).diag()}


def test_exact_without_other_entries_for_weighted_losses_and_beside_others():
    model, x, y, expected = separable()
    out, loss = extend(model)(x), extend(nn.MSELoss())
    seen = []
    hook = lambda module: seen.append(hasattr(model.w, "diag_h_mc"))  # noqa: E731
    with backpack(ext.BatchL2Grad(), ext.DiagHessianMC(), extension_hook=hook):
        (3 * loss(out, y) - 2 * loss(out, y)).backward()
    assert_results(model, {"diag_h_mc": expected})
    assert seen[-1]


def test_merged_over_uneven_batches():
    model, x, y, expected = separable()
    bpext.accumulate(model, nn.MSELoss(), zip(x.split(3), y.split(3)), ext.DiagHessianMC(3))
    assert "unused" not in bpext.explain(model)
    assert_results(model, {"diag_h_mc": expected})


def test_draws_follow_the_global_generator_also_under_autocast():
    problem = build(attention)

    def estimate(seed, dtype=None):
        model = extend(copy.deepcopy(problem.model).float())
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = extend(nn.CrossEntropyLoss())(model(problem.x.float()), torch.arange(3))
        torch.manual_seed(seed)
        with backpack(ext.DiagHessianMC(2)):
            loss.backward()
        return flat(p.diag_h_mc for p in model.parameters())

    first, narrow = estimate(0), estimate(0, torch.bfloat16)
    assert torch.equal(first, estimate(0)) and not torch.allclose(first, estimate(1))
    assert narrow.dtype is torch.float32 and (narrow - first).norm() < 0.05 * first.norm()


def test_refusals():
    with pytest.raises(ValueError, match="mc_samples"):
        ext.DiagHessianMC(0)
    with pytest.raises(bpext.UnsupportedError, match="rule"):
        ext.DiagHessianMC().set_module_extension(nn.Tanh, ext.ModuleExtension())
    layer = extend(nn.Linear(2, 2))
    out = hostile.SINES["Overwrites"](layer(torch.randn(3, 2)))
    with pytest.raises(bpext.UnsupportedError, match="Overwrites"), backpack(ext.DiagHessianMC()):
        extend(nn.MSELoss())(out, torch.zeros(3, 2)).backward()
