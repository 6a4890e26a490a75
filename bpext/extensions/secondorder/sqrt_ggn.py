"""A square root of the generalised Gauss-Newton matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bpext.core.forms import Need
from bpext.extensions.merging import MergeRule
from bpext.extensions.secondorder.columns import CurvatureStatistic, checked_mc_samples
from bpext.extensions.secondorder.merge_rules import SideBySide
from bpext.extensions.secondorder.reducers import PerSampleColumns


class SqrtGGN(CurvatureStatistic):
    """Base class of the square roots, whose entry [v, n] is J_n^T s_vn.

    All parameters share the columns. Flattened and put side by side, they form R with R^T R the
    whole matrix, the blocks between parameters included.
    """

    any_root = False

    needs = (Need.DENSE,)

    def evaluate(self, columns: PerSampleColumns) -> Tensor:
        return columns[Need.DENSE]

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
