"""The diagonal of the generalised Gauss-Newton matrix G, the sum of G_n = J_n^T H_n J_n."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Form, Need
from bpext.core.forms.statistics import dense
from bpext.core.graph.operations import Operation
from bpext.core.kernels.needs import Summary
from bpext.core.kernels.precision import result_dtype
from bpext.extensions.merging import Concatenated, MergeRule, Summed
from bpext.extensions.secondorder.columns import ColumnStatistic, Reducer, checked_mc_samples


class Squares(Reducer):
    """The sum of the squared columns, and with `Need.SUM_OF_SQUARES` of the samples too."""

    adds_up = True

    def __init__(self, need: Need, dtype: torch.dtype) -> None:
        self.need, self.needs, self.dtype = need, frozenset([need]), dtype
        self.total: Tensor | None = None

    def add(self, form: Form, summary: Summary, sign: float | Tensor) -> None:
        if isinstance(sign, Tensor):
            squares = torch.tensordot(sign, dense(form).square(), 1)
            self.include(squares.sum(0) if self.need is Need.SUM_OF_SQUARES else squares)
        else:
            self.include(summary[self.need], sign)

    def include(self, values: Tensor, sign: float = 1.0) -> None:
        if self.total is None:
            self.total = values if sign > 0 else -values
        elif torch.is_grad_enabled():
            self.total = self.total.add(values, alpha=sign)
        else:
            self.total.add_(values, alpha=sign)

    def result(self) -> Tensor:
        assert self.total is not None
        return self.total if self.total.dtype is self.dtype else self.total.to(self.dtype)


class DiagGGN(ColumnStatistic):
    """Base class of the diagonals that are summed over the samples."""

    need = Need.SUM_OF_SQUARES

    def reducer(self, backward: BackwardPass, plan: Plan, leaf: Operation, columns: int) -> Reducer:
        return Squares(self.need, result_dtype(leaf.leaf))

    def merge_rule(self) -> MergeRule:
        return Concatenated(power=1) if self.need is Need.SAMPLE_SQUARES else Summed(power=1)

    def check_memory(self, backward: BackwardPass, plan: Plan, columns: int) -> None:
        if self.need is Need.SAMPLE_SQUARES:
            backward.require_memory(self, plan, copies=1)


class BatchDiagGGN(DiagGGN):
    """Base class of the diagonals for each sample."""

    need = Need.SAMPLE_SQUARES


class DiagGGNExact(DiagGGN):
    """Writes `diag_ggn_exact`, shaped like the parameter. It costs a backward pass per class."""

    def __init__(self) -> None:
        super().__init__("diag_ggn_exact")


class DiagGGNMC(DiagGGN):
    """Writes `diag_ggn_mc`: an unbiased estimate, at a backward pass for each of `mc_samples`."""

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_ggn_mc", checked_mc_samples(mc_samples))


class BatchDiagGGNExact(BatchDiagGGN):
    """Writes `diag_ggn_exact_batch`, [N, *P]: the diagonal of each G_n."""

    def __init__(self) -> None:
        super().__init__("diag_ggn_exact_batch")


class BatchDiagGGNMC(BatchDiagGGN):
    """Writes `diag_ggn_mc_batch`, [N, *P]: an unbiased estimate of the diagonal of each G_n."""

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_ggn_mc_batch", checked_mc_samples(mc_samples))
