"""Tell the positions that no loss term reads, such as masked padding, from those that it does.

The gradient at an unread position is zero. So it is behind a ReLU that is off or a maximum that
picked another, where the position counts. One more column, for which all those are open, decides.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.curvature import kronecker
from bpext.core.curvature.objective import Objective
from bpext.core.derivatives.hessians import Columns, fixed
from bpext.core.engine.plan import Plan
from bpext.core.engine.walk import Sink, Walk
from bpext.core.forms import Convolution, Form, Rows
from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation
from bpext.errors import UnsupportedError, UsageError
from bpext.operators.problem import Problem
from bpext.operators.walks import FactoredCurvature, run_pass
from bpext.study.setting import Batch

_PICKS = kinds.names("Max Min Amax Amin Median")


class ReadPositions:
    """The layers' inputs in one batch, and where gradients have been seen."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._uses: dict[str, list[Any]] = {}
        self._read: dict[str, list[Tensor]] = {}

    def see(self, name: str, uses: kronecker.Uses) -> None:
        """Take a block of columns."""
        if name not in self._uses:
            self._uses[name] = [
                x.with_factors(x.grads.new_empty(0, *x.grads.shape[1:]), x.inputs, x.real)
                for x in uses
            ]
            self._read[name] = [~use.real_positions(use.positions) for use in uses]
        rows = kronecker.gradient_rows(uses, kronecker.EXPAND)
        if [x.shape[1:3] for x in rows] == [read.shape for read in self._read[name]]:
            for read, grads in zip(self._read[name], rows):
                read |= grads.any(3).any(0)

    def inputs(self, batch: Batch) -> dict[str, kronecker.Uses]:
        """End the batch. Return the uses without gradients, and unread positions as padding."""
        if doubtful := [
            name for name, masks in self._read.items() if not all(map(Tensor.all, masks))
        ]:
            # A loss that is fused into one Function has no input to start from.
            with suppress(UnsupportedError, UsageError):
                run_pass(self.problem, batch, _Reach(self.problem, None, self._see_form), doubtful)
        found = {
            name: list(map(_only, uses, self._read[name])) for name, uses in self._uses.items()
        }
        self._uses, self._read = {}, {}
        return found  # type: ignore[return-value]

    def _see_form(self, name: str, form: Form) -> None:
        if uses := kronecker.uses_with_factors(form):
            self.see(name, uses)


def _only(use: Any, read: Tensor) -> Any:
    if read.all():
        return use
    real = read & use.real_positions(use.positions)
    is_by_position = not isinstance(use, Convolution | Rows)
    inputs = use.inputs.where(real[..., None], 0) if is_by_position else use.inputs
    return use.with_factors(use.grads, inputs, real)


class _Reach(FactoredCurvature):
    """One column that starts wherever the losses have a gradient, and passes all that is off."""

    allows_batch_statistics = True
    needs_curvature = False
    adds_residuals = True  # A linear loss reads its inputs too.

    def column_groups(self, objective: Objective, plan: Plan) -> list[Columns]:
        # Unequal sizes, so that nothing cancels in a sum over classes or features.
        def column(grad: Tensor) -> Tensor:
            sizes = torch.arange(grad.numel(), device=grad.device).sin().view(grad.shape) + 2
            return (sizes * (grad != 0))[None]

        return [fixed({edge: column(grad) for edge, grad in objective.gradients().items()})]

    def walk(self, plan: Plan, sink: Sink, signs: list[float]) -> Walk:
        return _EveryOperation(plan, self, sink)

    def backpropagate_operation(
        self, op: Operation, quantities: Mapping[int, Any], wanted: Collection[int]
    ) -> Mapping[int, Any]:
        found = dict(super().backpropagate_operation(op, quantities, wanted))
        grads = quantities.get(0)
        if grads is None or 0 not in found:
            return found
        shape = found[0].shape
        if op.kind in kinds.ELEMENTWISE_PIECEWISE and shape == grads.shape:
            found[0] = grads
        elif op.kind in _PICKS and (dims := op.option_or("dim", None)) is not None:
            axes = {axis % (len(shape) - 1) + 1 for axis in ([dims] if type(dims) is int else dims)}
            if axes:
                kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
                found[0] = grads.reshape(kept).expand(shape)
        elif spatial := _thinned_axes(op):
            # Windows may pick one place, and leave out the last few.
            marks = grads.abs().amax(-spatial - 1, keepdim=True)
            marks = F.interpolate(marks.flatten(0, -spatial - 2).float(), shape[-spatial:])
            found[0] = found[0] + marks.view(*shape[: -spatial - 1], 1, *shape[-spatial:]).to(grads)
        return found


def _thinned_axes(op: Operation) -> int:
    if op.kind == "Convolution":
        return len(op.shapes[0]) - 2 if max(op.option("stride")) > 1 else 0
    return kinds.spatial_axes(op.kind) if "Pool" in op.kind else 0


class _EveryOperation(Walk):
    def cross(self, op: Operation, quantities: dict[int, Any], grads: Any) -> Mapping[int, Any]:
        return self.extension.backpropagate_operation(
            op, quantities, self.plan.crossings[op].wanted
        )
