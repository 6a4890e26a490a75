"""The diagonal of the generalised Gauss-Newton matrix G, the sum of G_n = J_n^T H_n J_n."""

from __future__ import annotations

from torch import Tensor

from bpext.core.forms import Need
from bpext.extensions.merging import Concatenated, MergeRule, Summed
from bpext.extensions.secondorder.columns import CurvatureStatistic, checked_mc_samples
from bpext.extensions.secondorder.reducers import PerSampleColumns


class DiagGGN(CurvatureStatistic):
    """Base class of the diagonals that are summed over the samples."""

    needs: tuple[Need] = (Need.SUM_OF_SQUARES,)
    is_its_need = adds_up_losses = True

    @property
    def need(self) -> Need:
        return self.needs[0]

    def evaluate(self, columns: PerSampleColumns) -> Tensor:
        return columns[self.need]

    def merge_rule(self) -> MergeRule:
        return Concatenated(power=1) if self.need is Need.SAMPLE_SQUARES else Summed(power=1)


class BatchDiagGGN(DiagGGN):
    """Base class of the diagonals for each sample."""

    needs = (Need.SAMPLE_SQUARES,)
    adds_up_losses = False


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
