"""The sum of clipped per-sample gradients, as in DP-SGD."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Dense, Form, Need
from bpext.core.forms.batching import read_stack, weighted_sums
from bpext.core.graph.operations import Operation
from bpext.core.kernels import costs
from bpext.errors import RuleError, SampleLayoutError
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients, as_result
from bpext.extensions.merging import MergeRule, Summed


class ClippedGrad(GradientStatistic):
    """Writes `clipped_grad`: the sum of g_n * min(1, max_norm / |g_n|).

    The norm is taken over all parameters. g_n includes the loss's reduction, so use a loss with
    `reduction="sum"` to clip each sample's own gradient. No noise is added, and no privacy is
    accounted for.

    Args:
        max_norm: The largest norm that a sample's gradient may keep.
    """

    needs = (Need.SQUARED_NORMS,)

    def __init__(self, max_norm: float) -> None:
        scalar = isinstance(max_norm, Tensor) and max_norm.numel() == 1
        if not (scalar or isinstance(max_norm, numbers.Real)) or not float(max_norm) > 0:
            raise ValueError(f"max_norm must be a positive number, not {max_norm!r}.")
        super().__init__("clipped_grad")
        self.max_norm = float(max_norm)

    def evaluate(self, gradients: PerSampleGradients) -> tuple[Form, Tensor]:
        """No sample can be clipped before its last parameter is in, so keep the form until then."""
        explicit = Need.DENSE in self.needs_of(gradients.form)
        form = Dense(gradients[Need.DENSE]) if explicit else gradients.form
        return form, gradients[Need.SQUARED_NORMS]

    def needs_of(self, form: Form) -> Collection[Need]:
        expands = form.is_worth_expanding()
        return (*self.needs, Need.DENSE) if expands else self.needs

    def merge_rule(self) -> MergeRule:
        return Summed(power=None).of_gradients()

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        sizes = plan.batch_sizes()
        if len(sizes) > 1:
            raise SampleLayoutError(
                f"ClippedGrad needs one norm for each sample, but the pass has batches of "
                f"{sizes[0]} and {sizes[1]} samples. Give each its own backward pass."
            )
        backward.shared[self] = []
        backward.expect(plan.leaves)
        backward.at_end(functools.partial(self._clip, backward, plan))

    def receive(
        self,
        backward: BackwardPass,
        leaf: Operation,
        gradients: PerSampleGradients | None,
        given: list[Any],
    ) -> None:
        if given:
            raise RuleError(
                f"A rule gave ClippedGrad a finished result for '{backward.wanted[leaf]}', but "
                "clipping needs the per-sample gradients. Use `register_grad_sampler`."
            )
        if gradients is not None:
            backward.shared[self].append((leaf, *self.evaluate(gradients)))

    def receive_stack(self, backward: BackwardPass, leaves: list[Operation], stack: Tensor) -> None:
        backward.shared[self].append((leaves, stack, read_stack(stack, Need.SQUARED_NORMS).sum(0)))

    def _clip(self, backward: BackwardPass, plan: Plan) -> None:
        kept: list[tuple[Any, Any, Tensor]] = backward.shared.pop(self)
        if kept:
            device = kept[0][2].device
            squares = [x if x.device == device else x.to(device) for *_, x in kept]
            # The sum may overflow float32 where no parameter's part does.
            stacked = torch.stack(squares)
            wide = torch.float64 if costs.has_float64(device) else None
            factors = _clipping_factors(stacked.sum(0, dtype=wide), self.max_norm)
            factors = factors.to(stacked.dtype)
        while kept:  # Each is freed as soon as it is done.
            leaves, gradients, _ = kept.pop()
            if isinstance(gradients, Form):
                backward.publish(self, leaves, as_result(gradients.weighted_sum(factors), leaves))
                continue
            for leaf, total in zip(leaves, weighted_sums(gradients, factors)):
                setattr(leaf.leaf, self.savefield, total)
        for leaf in plan.leaves if backward.extension_hook else ():
            backward.settle(leaf)


def _clipping_factors(squares: Tensor, max_norm: float) -> Tensor:
    """min(1, max_norm / norm), with a finite derivative at a norm of zero."""
    numbers = torch.finfo(squares.dtype)
    if max_norm >= math.sqrt(numbers.max):
        return torch.ones_like(squares)
    factors = (max_norm * squares.clamp(min=numbers.tiny).rsqrt()).clamp(max=1)
    # An overflowed norm would give the factor 0, and so drop its sample without a trace.
    return factors.where(squares.isfinite(), math.nan)
