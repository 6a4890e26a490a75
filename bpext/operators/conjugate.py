"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from bpext.errors import SolveError

Map = Callable[[Tensor], Tensor]


def conjugate_gradients(
    multiply: Map, precondition: Map, rows: Tensor, aim: float, enough: float, most: int
) -> Tensor:
    """Solve for each row of [K, P] on its own, with at most `most` products.

    The residuals are to fall to `aim`, relative to the rows. Rounding can stall them, and then
    `enough` will do. The recurrence hides that, so the result is checked with a true product.
    """
    sizes = rows.abs().amax(1, keepdim=True)
    if not sizes.isfinite().all():
        raise SolveError("The vector to solve for is not finite. Check where it came from.")
    # In units of its largest entry, no row's squares leave the dtype's range.
    targets = rows / sizes.where(sizes > 0, 1)
    norms = vector_norm(targets, dim=1).clamp(min=1)
    solution, residual, used, before = torch.zeros_like(rows), targets.clone(), 0, float("inf")
    while True:
        used += _iterate(multiply, precondition, solution, residual, aim * norms, most - used)
        residual = targets - multiply(solution)
        error = float((vector_norm(residual, dim=1) / norms).max())
        has_stalled = not error < before / 2
        if error <= aim or (has_stalled and error <= enough):
            return solution.mul_(sizes)
        if has_stalled or used >= most:
            way_out = "compute in float64" if used < most else "raise `max_iterations`"
            raise SolveError(
                f"Conjugate gradients did not converge: after {used} iterations the relative "
                f"residual is {error:.2g}, and not {aim:.2g}. Raise the damping or `tolerance`, or "
                f"{way_out}. Without damping, the matrix may be singular."
            )
        before = error


def _iterate(
    multiply: Map, precondition: Map, solution: Tensor, residual: Tensor, bounds: Tensor, most: int
) -> int:
    """Improve `solution` in place. Returns the number of products."""
    active = torch.arange(len(solution), device=solution.device)
    direction, previous = torch.zeros_like(residual), torch.ones_like(bounds)
    for used in range(most):
        going = vector_norm(residual, dim=1) > bounds
        if not going.all():
            state = active, residual, direction, previous, bounds
            active, residual, direction, previous, bounds = (x[going] for x in state)
        if not len(active):
            return used
        guess = precondition(residual)
        current = vecdot(residual, guess)
        direction = direction.mul_((current / previous)[:, None]).add_(guess)
        product = multiply(direction)
        curvature = vecdot(direction, product)
        if not (curvature > 0).all():
            lowest = float((curvature / vecdot(direction, direction)).min())
            raise SolveError(
                "Conjugate gradients need a positive definite matrix, but with its damping this "
                f"one has the curvature {lowest:.3g} along some direction: it is indefinite or "
                "singular. Raise the damping. For a Hessian it must exceed minus the lowest "
                'eigenvalue; or use "ggn", or SciPy\'s `minres` with `to_scipy()`.'
            )
        step, previous = (current / curvature)[:, None], current
        solution.index_add_(0, active, step * direction)
        residual.addcmul_(step, product, value=-1)
    return most
