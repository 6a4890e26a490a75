"""The diagonal of the Hessian H as the mean of z * (H z) over random signs z (Hutchinson)."""

from __future__ import annotations

from contextlib import suppress

from torch import nn

from bpext.core.curvature.kronecker import RunningSum
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.graph.operations import Edge
from bpext.core.kernels.precision import result_dtype
from bpext.core.kernels.slicing import slices
from bpext.errors import SampleLayoutError, UnsupportedError
from bpext.extensions.merging import MergeRule, Summed
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.secondorder.base import CurvatureExtension
from bpext.extensions.secondorder.columns import checked_mc_samples, columns_at_once

#: The most numbers in the vectors of one block of products.
_MOST_SIGNS = 2**24


class DiagHessianMC(CurvatureExtension):
    """Writes `diag_h_mc`, shaped like the parameter: an unbiased estimate of `diag_h`.

    It works through any operation with a second derivative, such as LayerNorm and attention. An
    entry's variance is the sum of the other squares in its row of the Hessian, over `mc_samples`.

    Args:
        mc_samples: The number of products with the whole Hessian. Their vectors are drawn from
            the global generator.
    """

    adds_residuals = True

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_h_mc")
        self._mc_samples = checked_mc_samples(mc_samples)

    def get_num_mc_samples(self) -> int:
        return self._mc_samples

    def set_module_extension(
        self, module: type[nn.Module], extension: ModuleExtension, overwrite: bool = False
    ) -> None:
        raise UnsupportedError(
            "DiagHessianMC differentiates the whole graph twice, and would run no module's rule. "
            "Give the rule to DiagHessian or HMP."
        )

    def merge_rule(self) -> MergeRule:
        return Summed(power=1)

    def start(self, backward: BackwardPass) -> None:
        objective = self.objective(backward)
        if not objective.leaves:
            return
        with suppress(SampleLayoutError):  # Only merging needs to know the samples.
            backward.report.batch_sizes.update(x.samples for x in objective.loss_layouts.values())
        ops = backward.graph.ordered(objective.below.union(*(x.ops for x in objective.losses)))
        edges = [Edge(leaf, 0) for leaf in objective.leaves]
        seeds = {loss.output.edge: loss.weight for loss in objective.losses}
        hessian = SecondDerivative(ops, seeds, edges)
        totals = {edge: RunningSum() for edge in edges}
        numbers = sum(leaf.leaf.numel() for leaf in objective.leaves)
        at_once = min(columns_at_once(ops, objective.leaves), _MOST_SIGNS // max(numbers, 1))
        for part in slices(self._mc_samples, at_once):
            signs = {e: e.zeros(part.stop - part.start).random_(2).mul_(2).sub_(1) for e in edges}
            for edge, product in hessian.multiply(signs).items():
                totals[edge].add((product * signs[edge]).sum(0))
        for (leaf, _), total in totals.items():
            backward.note(leaf, "products with the Hessian")
            mean = total.total() / self._mc_samples
            backward.publish(self, leaf, mean.to(result_dtype(leaf.leaf)))
