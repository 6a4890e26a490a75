"""Refuse a walk with so many columns that it would not end within hours."""

from __future__ import annotations

import math

from bpext.core.engine.plan import Plan
from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation
from bpext.errors import UnsupportedError

_MOST_HOURS = 2
#: Multiplications in a second, as on a large machine of each kind. Numbers in memory count as more.
_RATE_OF_CPU, _RATE_OF_ACCELERATOR, _PRODUCTS_FOR_A_NUMBER = 2e11, 1e14, 30


def refuse_hours(plan: Plan, columns: int, instead: str) -> None:
    if not plan.leaves:
        return
    rate = _RATE_OF_CPU if plan.leaves[0].leaf.is_cpu else _RATE_OF_ACCELERATOR
    hours = columns * sum(map(_products, plan.steps)) / rate / 3600
    if hours > _MOST_HOURS:
        raise UnsupportedError(
            f"This curvature has {columns:,} columns, each of which costs a backward pass: at "
            f"least {hours:,.0f} hours in all. Use {instead}, with few `mc_samples`."
        )


def _products(op: Operation) -> int:
    """Count the multiplications of one column at `op`, from below."""
    numbers, depth = math.prod(op.shapes[0]), 0
    if op.kind in ("Mm", "Addmm") or op.kind == "Convolution":
        weight = op.input_shape(1 if op.kind == "Convolution" else len(op.inputs) - 1) or ()
        depth = math.prod(weight[1:] if op.kind == "Convolution" else weight[:1])
    return 0 if op.kind in kinds.REARRANGEMENTS else numbers * (depth + _PRODUCTS_FOR_A_NUMBER)
