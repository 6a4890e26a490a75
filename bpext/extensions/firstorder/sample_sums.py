"""The norm of the sum of the samples' gradients, which the noise scale needs beside `batch_l2`.

It is read off `.grad` as a pass ends, before anyone can clip or unscale it. That costs one sweep
over the gradients, and covers the micro-batches and ranks that autograd and DDP have added up.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, distributed, nn

from bpext.core import torch_api
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Need
from bpext.core.graph.operations import Operation, upstream
from bpext.core.kernels.moments import squared_norms
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients
from bpext.extensions.merging import scaled

#: The CPU's norm kernel adds in sequence, and loses digits on more numbers than these.
_LONGEST_SUM = 2**16


@dataclass(frozen=True)
class SampleSums:
    """The sums of one pass, or of several that were merged. Parameters are known by their `id`.

    All numbers stay tensors, because reading one would wait for the device in every step.

    Attributes:
        norms: The norm of each `.grad`, or of this rank's shard of it.
        apart: The sums of parameters whose `.grad` holds something else, such as a penalty's
            gradient. A sum that is not going to be merged is replaced by its norm.
        foreign: The size of what `.grad` held besides the sums; 0 if it was cleared before.
        unreduced: The norms of the gradients that FSDP holds back from `.grad`.
        obstacle: Why the sums are unknown, and the way out.
    """

    norms: dict[int, Tensor] = field(default_factory=dict)
    apart: dict[int, Tensor] = field(default_factory=dict)
    foreign: Tensor | float = 0.0
    unreduced: Collection[Tensor] = ()
    obstacle: str | None = None

    def followed_by(self, later: SampleSums) -> SampleSums:
        """Merge with the next micro-batch, which must have found `.grad` as these left it."""
        obstacle = self.obstacle or later.obstacle
        if obstacle or self.apart.keys() != later.apart.keys():
            return SampleSums(obstacle=obstacle or UNEVEN_PENALTY)
        left = _total([*self.norms.values(), *self.unreduced])
        found = torch.as_tensor(later.foreign).to(left)
        has_changed = ~torch.isclose(found, left, rtol=1e-6, atol=0, equal_nan=True)
        apart = {key: total + later.apart[key] for key, total in self.apart.items()}
        return dataclasses.replace(later, apart=apart, foreign=self.foreign + has_changed)

    def times(self, factor: float) -> SampleSums:
        """Give the sums for `factor` times the loss."""
        if factor == 1:
            return self
        norms = {}
        if self.norms:
            norms = dict(zip(self.norms, torch_api.each("mul")(list(self.norms.values()), factor)))
        apart = {key: scaled(total, factor) for key, total in self.apart.items()}
        return dataclasses.replace(self, norms=norms, apart=apart)

    def find_obstacle(self) -> str | None:
        """Tell why the sums are not those of the samples alone. This waits for the device."""
        if self.obstacle is None and self.foreign:
            return (
                "`.grad` held other gradients before a pass, or was changed between two. Call "
                "`zero_grad` first, and run all batches through `accumulate` or an Accumulator."
            )
        if self.obstacle is None and self.unreduced:
            return "FSDP has not reduced `.grad` yet. Let the last pass synchronise."
        return self.obstacle


UNEVEN_PENALTY = (
    "A penalty or a hook reaches `.grad` in only some micro-batches or ranks. Backpropagate the "
    "penalty after the last micro-batch, outside the block."
)
#: The sums that go with each model's `batch_l2`, latest last.
filed: weakref.WeakKeyDictionary[nn.Module, SampleSums] = weakref.WeakKeyDictionary()


def file_sums(model: nn.Module, sums: SampleSums) -> None:
    filed.pop(model, None)
    filed[model] = sums


def sums_of(parameters: Iterable[Tensor]) -> SampleSums:
    """Collect the latest sums of these parameters, which may belong to several models."""
    missing, parts = set(map(id, parameters)), []
    for model, sums in reversed(list(filed.items())):
        if own := missing.intersection(map(id, model.parameters())):
            parts.append((own, sums))
            missing -= own
    return SampleSums(
        {key: sums.norms[key] for own, sums in parts for key in own & sums.norms.keys()},
        {key: sums.apart[key] for own, sums in parts for key in own & sums.apart.keys()},
        obstacle=next(filter(None, (sums.find_obstacle() for _, sums in parts)), None),
    )


def note_sums(backward: BackwardPass, plan: Plan, is_merged: bool) -> None:
    """Have the pass file its sums as it ends. `is_merged` says that other passes' will be added."""
    parameters, accumulates = backward.models.parameters, backward.request.accumulate
    groups = backward.shards.groups if backward.shards is not None else []

    def unreduced() -> Collection[Tensor]:
        held = [grad for group in groups for grad in group.held_gradients()]
        return list(norms_of(dict(enumerate(held))).values())

    earlier = [*gradient_norms(parameters).values(), *unreduced()] if accumulates else []
    foreign = _total(earlier) if earlier else 0.0
    apart: dict[int, Tensor] = {}
    if leaves := _leaves_apart(backward, plan):
        among_ranks = distributed.is_available() and distributed.is_initialized()
        _SumsApart(leaves, apart, is_merged or among_ranks).start(backward)

    def finish() -> None:
        if backward.report.replaced_grad:
            obstacle = "`.grad` holds a clipped sum. Measure in a pass without `replace_grad`."
            sums = SampleSums(obstacle=obstacle)
        elif backward.changed_by_hooks:
            sums = SampleSums(obstacle="A hook has changed `.grad`. Change it after the pass.")
        elif accumulates:
            sums = SampleSums(gradient_norms(parameters), apart, foreign, unreduced())
        else:
            returned = zip(map(id, backward.request.inputs), backward.returned)
            sums = SampleSums(norms_of({key: x for key, x in returned if x is not None}), apart)
        for model in backward.models.roots:
            file_sums(model, sums)

    backward.at_end(finish)


def _leaves_apart(backward: BackwardPass, plan: Plan) -> set[Operation]:
    """Find those that a penalty reaches, or whose `.grad` a hook, such as an optimiser's, gets."""
    leaves = upstream(edge.op for edge in plan.layouts.left_out) & backward.wanted.keys()
    if backward.hooks.on_leaves:
        hooked = {op for op in backward.wanted if torch_api.has_gradient_hooks(op.leaf)}
        leaves |= hooked - backward.hooks.editors
    return leaves


class _SumsApart(GradientStatistic):
    """Puts the sums of some leaves, or their norms, into `sums`. It writes no attribute."""

    needs = (Need.TOTAL,)

    def __init__(self, leaves: set[Operation], sums: dict[int, Tensor], keeps_sums: bool) -> None:
        super().__init__("sample_sum")
        self.leaves, self.sums, self.keeps_sums = leaves, sums, keeps_sums
        for leaf in leaves:  # No sample may reach it.
            sums[id(torch_api.owner_of(leaf.leaf))] = leaf.leaf.new_zeros(())

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        total = gradients[Need.TOTAL].detach()
        return total.clone() if self.keeps_sums else norms_of({0: total})[0]

    def receive(
        self,
        backward: BackwardPass,
        leaf: Operation,
        gradients: PerSampleGradients | None,
        *_: object,
    ) -> None:
        if leaf in self.leaves and gradients is not None:
            self.sums[id(torch_api.owner_of(leaf.leaf))] = self.evaluate(gradients)


def gradient_norms(parameters: Iterable[Tensor]) -> dict[int, Tensor]:
    """Take the norm of each trainable parameter's `.grad`, by the parameter's `id`."""
    grads = {id(p): grad for p in parameters if (grad := p.grad) is not None and p.requires_grad}
    return norms_of(grads) if grads else {}


@torch.no_grad()
def norms_of(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Take the norm of each tensor's local numbers, in at least float32 and in few kernels."""
    norms: dict[int, Tensor] = {}
    alike: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if type(tensor) is not Tensor:
            tensor = torch_api.local_part(tensor)
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if tensor.numel() > _LONGEST_SUM and tensor.is_cpu:
            norms[key] = squared_norms(tensor.reshape(1, -1))[0].sqrt()
        else:
            alike[tensor.dtype, tensor.device][key] = tensor
    for (dtype, _), group in alike.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms.update(zip(group, torch_api.each("norm")(list(group.values()), 2, dtype=wide)))
    return norms


def _total(norms: list[Tensor]) -> Tensor:
    if not norms:
        return torch.zeros((), device="cpu")
    if len({norm.device for norm in norms}) > 1:
        norms = [norm.to(norms[0].device) for norm in norms]
    return torch.stack(norms).sum()
