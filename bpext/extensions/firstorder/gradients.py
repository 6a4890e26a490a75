"""The per-sample gradients and their statistics.

Throughout, g_n is sample n's part of `.grad`. A loss that takes the mean puts its 1/N into g_n.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from bpext.core.forms import Need
from bpext.core.plan import Plan
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients

if TYPE_CHECKING:
    from bpext.core.backward_pass import BackwardPass


class BatchGrad(GradientStatistic):
    """Writes `grad_batch`, [N, *P]: the gradients g_n, which add up to `.grad`.

    Args:
        subsampling: The indices of the samples to keep, in this order and with repeats.
    """

    needs = (Need.DENSE,)

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("grad_batch", subsampling)

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients.dense()

    def add_uses(self, existing: Any, other: Any) -> Any:
        return existing + other

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        backward.require_memory(self, plan, copies=1)


class BatchL2Grad(GradientStatistic):
    """Writes `batch_l2`, [N]: the squared norm of each g_n, parameter by parameter."""

    needs = (Need.SQUARED_NORMS,)

    def __init__(self) -> None:
        super().__init__("batch_l2")

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients[Need.SQUARED_NORMS]


class SumGradSquared(GradientStatistic):
    """Writes `sum_grad_squared`, shaped like the parameter: the sum of g_n squared elementwise."""

    needs = (Need.SUM_OF_SQUARES,)

    def __init__(self) -> None:
        super().__init__("sum_grad_squared")

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients[Need.SUM_OF_SQUARES]


class Variance(GradientStatistic):
    """Writes `variance`, shaped like the parameter: that of g_n, without Bessel's correction."""

    needs = (Need.VARIANCE,)

    def __init__(self) -> None:
        super().__init__("variance")

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients[Need.VARIANCE]


class BatchDotGrad(GradientStatistic):
    """Writes `batch_dot`, [N, N]: the inner products of the g_n, parameter by parameter."""

    needs = (Need.DOTS,)

    def __init__(self) -> None:
        super().__init__("batch_dot")

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients[Need.DOTS]
