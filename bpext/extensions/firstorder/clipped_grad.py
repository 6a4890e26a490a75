"""The sum of clipped per-sample gradients, as in DP-SGD."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.engine.regions import Held, SecondRun
from bpext.core.forms import Dense, Form, Need
from bpext.core.forms.base import read_stack
from bpext.core.forms.batching import copied, unstack, weighted_sums
from bpext.core.graph.operations import Operation
from bpext.core.kernels import costs
from bpext.core.torch_api import owner_of
from bpext.errors import RuleError, SampleLayoutError, UsageError, listed
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients, as_result
from bpext.extensions.merging import MergeRule, Summed
from bpext.utils.arguments import not_negative

_GAMMA = 0.01


class ClippedGrad(GradientStatistic):
    """Writes `clipped_grad`: the sum of g_n * min(1, max_norm / |g_n|).

    g_n includes the loss's reduction, so use a loss with `reduction="sum"` to clip each sample's
    own gradient. No noise is added here: `bpext.integrations.opacus` trains privately.

    Args:
        max_norm: The largest norm, over all parameters, that a sample's gradient may keep. Or
            groups as for an optimiser, `[{"params": [...], "max_norm": 0.5}, ...]`, each clipped
            by its own norm. Every parameter that gets a gradient must be in exactly one.
        normalize: Sum g_n * max_norm / (|g_n| + gamma) instead, which scales every sample.
        gamma: What keeps `normalize` from blowing up the smallest gradients.
        replace_grad: Add the sum to `.grad` in place of the gradient, which is not computed.
            `autograd.grad` returns it likewise, and no `clipped_grad` is written.
    """

    needs = (Need.SQUARED_NORMS,)
    takes_held = expands = True

    def __init__(
        self,
        max_norm: float | Iterable[Mapping[str, Any]],
        *,
        normalize: bool = False,
        gamma: float = _GAMMA,
        replace_grad: bool = False,
    ) -> None:
        super().__init__("clipped_grad")
        is_list = isinstance(max_norm, Iterable) and not isinstance(max_norm, Tensor | str)
        self.max_norm: Any = _groups(max_norm) if is_list else _positive(max_norm)
        gamma = not_negative(gamma, "gamma must be")
        if gamma != _GAMMA and not normalize:
            raise ValueError("gamma has no effect on clipping. Pass normalize=True as well.")
        self.normalize, self.gamma, self.replace_grad = normalize, gamma, replace_grad

    def evaluate(self, gradients: PerSampleGradients) -> tuple[Form, Tensor]:
        """Keep the form, since no sample can be clipped before its last parameter is in."""
        form = gradients.form
        form = Dense(gradients[Need.DENSE]) if form.is_worth_expanding() else form
        return form, gradients[Need.SQUARED_NORMS]

    def merge_rule(self) -> MergeRule:
        return Summed(power=None).of_gradients()

    def start(self, backward: BackwardPass) -> None:
        if isinstance(self.max_norm, list) and len(self.max_norm) > 1:
            backward.batch.waits = False  # A bias that waited would keep its group's activations.
        super().start(backward)

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        sizes = plan.batch_sizes()
        if len(sizes) > 1:
            raise SampleLayoutError(
                f"ClippedGrad needs one norm for each sample, but the pass has batches of "
                f"{sizes[0]} and {sizes[1]} samples. Give each its own backward pass."
            )
        if isinstance(self.max_norm, list):
            backward.shared[self] = _groups_by_leaf(self.max_norm, backward, plan)
        else:
            whole = _Group(self.max_norm, backward.wanted, len(plan.leaves))
            backward.shared[self] = dict.fromkeys(plan.leaves, whole)
        backward.expect(list(backward.wanted))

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
        self._keep(backward, [leaf], None if gradients is None else self.evaluate(gradients))

    def receive_stack(self, backward: BackwardPass, leaves: list[Operation], stack: Tensor) -> None:
        is_mixed = isinstance(self.max_norm, list) and len(self.max_norm) > 1
        parts = zip(([x] for x in leaves), stack.split(1)) if is_mixed else [(leaves, stack)]
        for own, part in parts:
            self._keep(backward, own, (part, read_stack(part, Need.SQUARED_NORMS)))

    def receive_held(
        self, backward: BackwardPass, held: list[Held], norms: Mapping[Operation, Tensor]
    ) -> None:
        while held:  # `_clip` frees each as soon as it is done.
            leaves, gradients = held.pop()
            self._keep(backward, leaves, (gradients, torch.stack([norms[x] for x in leaves])))

    def _keep(self, backward: BackwardPass, leaves: list[Operation], kept: Any) -> None:
        group: _Group = backward.shared[self][leaves[0]]
        if kept is not None:
            group.kept.append((leaves, kept[0], kept[1].view(len(leaves), -1)))
        group.missing -= len(leaves)
        if not group.missing:
            self._clip(backward, group)

    def _clip(self, backward: BackwardPass, group: _Group) -> None:
        kept = group.kept
        factors: Any = self._factors([x for *_, x in kept], group.max_norm) if kept else None
        if sum([len(x) for x, *_ in kept]) < len(group.leaves):
            unreached = set(group.leaves).difference(*(leaves for leaves, *_ in kept))
            kept += [([leaf], None, None) for leaf in unreached]
        if (shards := backward.shards) is not None:
            kept.sort(key=lambda one: shards.in_order(one[0][0]))
        # Sums that are part of a stack, or in another dtype. They are copied together.
        unfinished: list[tuple[Operation, Tensor]] = []
        while kept:  # Each is freed as soon as it is done.
            leaves, gradients, _ = kept.pop()
            if self.replace_grad:
                self._replace(backward, leaves, gradients, factors)
            elif isinstance(gradients, Form):
                total = gradients.sum_as_made(factors)
                if total.element_size() < 4 and not total.requires_grad:
                    unfinished.append((leaves[0], total))
                else:
                    backward.publish(self, leaves[0], as_result(total, leaves[0]))
            elif isinstance(gradients, SecondRun):
                for leaf, total in zip(leaves, gradients.weighted_sums(factors)):
                    backward.publish(self, leaf, as_result(total, leaf))
            elif gradients is not None:
                unfinished += zip(leaves, weighted_sums(gradients, factors).unbind())
            if backward.extension_hook or shards or not kept:
                totals = [total for _, total in unfinished]
                dtypes = [owner_of(leaf.leaf).dtype for leaf, _ in unfinished]
                for (leaf, _), total in zip(unfinished, copied(totals, dtypes)):
                    backward.publish(self, leaf, total)
                unfinished.clear()
            if backward.extension_hook or shards:
                for leaf in leaves:
                    backward.settle(leaf)

    def _replace(
        self, backward: BackwardPass, leaves: list[Operation], gradients: Any, factors: Any
    ) -> None:
        if gradients is None:  # DDP waits for every parameter of the graph.
            backward.delivery.supply(leaves[0], torch.zeros_like(leaves[0].leaf))
        elif isinstance(gradients, Form):
            total = gradients.weighted_sum(factors)
            self._note_totals(leaves, [total])
            backward.delivery.supply(leaves[0], total)
        elif isinstance(gradients, SecondRun):
            sums = gradients.weighted_sums(factors)
            self._note_totals(leaves, sums)
            backward.delivery.supply_all(leaves, sums)
        else:
            totals = weighted_sums(gradients, factors)
            self._note_totals(leaves, totals)
            backward.delivery.supply_all(leaves, unstack(totals))

    def _note_totals(self, leaves: list[Operation], totals: Sequence[Tensor] | Tensor) -> None:
        """See the sums that replace the gradients, before they take the parameters' dtypes."""

    def _factors(self, parts: Sequence[Tensor], max_norm: float) -> Tensor:
        """Compute the samples' factors from squared norms, with a finite derivative at zero."""
        device = parts[0].device
        stacked = torch.cat([x if x.device == device else x.to(device) for x in parts])
        # The sum may overflow float32 where no parameter's part does.
        squares = stacked.sum(0, dtype=torch.float64 if costs.has_float64(device) else None)
        if not self.normalize and max_norm >= math.sqrt(torch.finfo(squares.dtype).max):
            return torch.ones_like(squares, dtype=stacked.dtype)
        # A smaller square has underflowed, and so may stand for a norm of up to this one's root.
        norms = squares.clamp(min=torch.finfo(stacked.dtype).tiny).sqrt()
        if self.normalize:
            factors = max_norm / (norms + self.gamma)
        else:
            factors = (max_norm / norms).clamp(max=1)
        # An overflowed norm would give the factor 0, and so drop its sample without a trace.
        return factors.where(squares.isfinite(), math.nan).to(stacked.dtype)


@dataclass
class _Group:
    """The parameters that share a norm, in one pass.

    Attributes:
        missing: How many have gradients that are still to come.
        kept: Leaves, with what is held of their gradients and their squared norms [L, N].
    """

    max_norm: float
    leaves: Collection[Operation]
    missing: int
    kept: list[tuple[list[Operation], Any, Any]] = field(default_factory=list)


class _GroupError(UsageError, ValueError):
    """The groups do not divide the parameters among them."""


def _positive(max_norm: Any) -> float:
    scalar = isinstance(max_norm, Tensor) and max_norm.numel() == 1
    if not (scalar or isinstance(max_norm, numbers.Real)) or not float(max_norm) > 0:
        raise ValueError(f"max_norm must be a positive number, not {max_norm!r}.")
    return float(max_norm)


def _groups(given: Any) -> list[dict[str, Any]]:
    """Check and copy the groups, and read their generators. Keys such as `lr` are ignored."""
    groups: list[dict[str, Any]] = []
    homes: dict[int, int] = {}
    for number, group in enumerate([given] if isinstance(given, Mapping) else given):
        if not isinstance(group, Mapping) or not {"params", "max_norm"} <= group.keys():
            raise ValueError(
                'max_norm must be a positive number, or a list of dicts with "params" and '
                f'"max_norm", which entry {number} is not.'
            )
        own = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        params = [x[1] if isinstance(x, tuple) else x for x in own]  # From `named_parameters`.
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"Group {number} must list parameters, not {parameter!r}.")
            if (home := homes.setdefault(id(parameter), number)) != number:
                raise _GroupError(
                    f"A parameter of shape {list(parameter.shape)} is in two groups of "
                    f"ClippedGrad, {home} and {number}. If it is tied, list it in only one."
                )
        groups.append({"params": params, "max_norm": _positive(group["max_norm"])})
    if not groups:
        raise ValueError("max_norm must be a positive number, or list at least one group.")
    return groups


def _groups_by_leaf(
    groups: list[dict[str, Any]], backward: BackwardPass, plan: Plan
) -> dict[Operation, _Group]:
    found: dict[Operation, _Group] = {}
    for group in groups:
        reached = set(map(backward.graph.leaf_of, group["params"])) - {None}
        if not reached <= backward.models.names.keys():
            raise _GroupError(
                "A group of ClippedGrad lists a parameter that belongs to no extended model, and "
                "so cannot be clipped. Make it a part of the model, or leave it out."
            )
        leaves = backward.wanted.keys() & reached
        missing = len(plan.arrivals.keys() & leaves)
        found |= dict.fromkeys(leaves, _Group(group["max_norm"], leaves, missing))
    if len(found) < len(backward.wanted):
        raise _GroupError(
            f"{listed(name for leaf, name in backward.wanted.items() if leaf not in found)} is in "
            "no group of ClippedGrad. Add it to one, or freeze it. Make the groups after "
            "`fully_shard`, which replaces the parameters."
        )
    return found
