"""A square root of the generalised Gauss-Newton matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Form, Need
from bpext.core.graph.operations import Operation
from bpext.core.kernels import memory
from bpext.core.kernels.needs import Summary
from bpext.extensions.merging import MergeRule
from bpext.extensions.secondorder.columns import ColumnStatistic, Reducer, checked_mc_samples
from bpext.extensions.secondorder.merge_rules import SideBySide


class _Stack(Reducer):
    needs = frozenset([Need.DENSE])

    def __init__(self, columns: int, dtype: torch.dtype) -> None:
        self.columns, self.dtype, self.filled = columns, dtype, 0
        self.values: Tensor | None = None

    def add(self, form: Form, summary: Summary, sign: float | Tensor) -> None:
        block = summary[Need.DENSE].to(self.dtype)
        if len(block) >= self.columns:
            self.values = block
            return
        if self.values is None:
            self.values = memory.allocate((self.columns, *block.shape[1:]), block)
        self.values[self.filled : self.filled + len(block)] = block
        self.filled += len(block)

    def result(self) -> Tensor | None:
        return self.values


class SqrtGGN(ColumnStatistic):
    """Base class of the square roots, whose entry [v, n] is J_n^T s_vn.

    All parameters share the columns. Flattened and put side by side, they form R with R^T R the
    whole matrix, the blocks between parameters included.
    """

    any_root = False

    def reducer(self, backward: BackwardPass, plan: Plan, leaf: Operation, columns: int) -> Reducer:
        return _Stack(columns, leaf.leaf.dtype)

    def check_memory(self, backward: BackwardPass, plan: Plan, columns: int) -> None:
        backward.require_memory(self, plan, copies=columns)

    def merge_rule(self) -> MergeRule:
        return SideBySide().of_gradients()

    def add_uses(self, existing: Any, other: Any) -> Any:
        return existing + other


class SqrtGGNExact(SqrtGGN):
    """Writes `sqrt_ggn_exact`, [V, N, *P], where V counts the numbers in a sample's prediction."""

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("sqrt_ggn_exact", None, subsampling)


class SqrtGGNMC(SqrtGGN):
    """Writes `sqrt_ggn_mc`, [mc_samples, N, *P], a square root in expectation."""

    def __init__(self, mc_samples: int = 1, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("sqrt_ggn_mc", checked_mc_samples(mc_samples), subsampling)
