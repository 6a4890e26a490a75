"""The per-sample gradients and their statistics.

Throughout, g_n is sample n's part of `.grad`. A loss that takes the mean puts its 1/N into g_n.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, distributed

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Need
from bpext.core.forms.batching import unstack
from bpext.core.graph.operations import Operation
from bpext.extensions.firstorder.pooling import Pooled, with_mean
from bpext.extensions.firstorder.sample_sums import note_sums
from bpext.extensions.firstorder.statistic import NeedStatistic, PerSampleGradients
from bpext.extensions.merging import Concatenated, MergeRule, Summed, Unmergeable


class BatchGrad(NeedStatistic):
    """Writes `grad_batch`, [N, *P]: the gradients g_n, which add up to `.grad`.

    Args:
        subsampling: The indices of the samples to keep, in this order and with repeats.
    """

    need = Need.DENSE
    needs = (need,)
    is_gradient = True

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("grad_batch", subsampling)

    def add_uses(self, existing: Any, other: Any) -> Any:
        return existing + other

    def merge_rule(self) -> MergeRule:
        return Concatenated(power=1).of_gradients()

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        backward.require_memory(self, plan, copies=1)


class BatchL2Grad(NeedStatistic):
    """Writes `batch_l2`, [N]: the squared norm of each g_n, parameter by parameter."""

    need = Need.SQUARED_NORMS
    needs = (need,)

    def __init__(self) -> None:
        super().__init__("batch_l2")

    def merge_rule(self) -> MergeRule:
        return Concatenated(power=2)

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        if self.savefield == "batch_l2":
            note_sums(backward, plan, self.accumulating)


class SumGradSquared(NeedStatistic):
    """Writes `sum_grad_squared`, shaped like the parameter: the sum of g_n squared elementwise."""

    need = Need.SUM_OF_SQUARES
    needs = (need,)

    def __init__(self) -> None:
        super().__init__("sum_grad_squared")

    def merge_rule(self) -> MergeRule:
        return Summed(power=2)


class Variance(NeedStatistic):
    """Writes `variance`, shaped like the parameter: that of g_n, without Bessel's correction."""

    need = Need.VARIANCE
    needs: Collection[Need] = (need,)
    #: No other extension of the pass keeps a tensor that this one reads.
    is_among_stock = False

    def __init__(self) -> None:
        super().__init__("variance")

    def merge_rule(self) -> MergeRule:
        return Pooled()

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        # Merging needs the batch's own mean, and DDP overwrites `.grad` with that of all ranks.
        several_ranks = distributed.is_available() and distributed.is_initialized()
        keeps_mean = self.accumulating or several_ranks
        self.needs = (*type(self).needs, Need.TOTAL) if keeps_mean else type(self).needs

    def receive(
        self,
        backward: BackwardPass,
        leaf: Operation,
        gradients: PerSampleGradients | None,
        given: list[Any],
    ) -> None:
        super().receive(backward, leaf, gradients, given)
        if Need.TOTAL in self.needs and gradients is not None:
            result = getattr(leaf.leaf, self.savefield, None)
            if not isinstance(result, Tensor):
                return
            total, samples = gradients[Need.TOTAL], max(len(gradients), 1)
            if self.is_among_stock and leaf.leaf.grad is not None:
                # It is only added to `.grad`, and fresh memory costs more than the division.
                backward.at_end(lambda: with_mean(result, total.div_(samples)))
            else:
                with_mean(result, total.detach() / samples)

    def receive_stack(self, backward: BackwardPass, leaves: list[Operation], stack: Tensor) -> None:
        super().receive_stack(backward, leaves, stack)
        if self.stacks is not None:
            with_mean(self.stacks[-1][1], stack.mean((1, 2)))
        elif Need.TOTAL in self.needs:
            for leaf, mean in zip(leaves, unstack(stack.mean((1, 2)))):
                with_mean(getattr(leaf.leaf, self.savefield), mean)


class BatchDotGrad(NeedStatistic):
    """Writes `batch_dot`, [N, N]: the inner products of the g_n, parameter by parameter."""

    need = Need.DOTS
    needs = (need,)

    def __init__(self) -> None:
        super().__init__("batch_dot")

    def merge_rule(self) -> MergeRule:
        return Unmergeable(
            power=2,
            obstacle="the products between samples of different batches are never computed. "
            "Merge BatchGrad and multiply its rows, or use one batch.",
        )
