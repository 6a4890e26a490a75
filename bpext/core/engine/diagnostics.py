"""Tell the user what a plan cannot do, what it does slowly, and what served each parameter."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

from bpext.core.engine.plan import Meeting, Plan
from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation, upstream
from bpext.core.recording.calls import Call
from bpext.core.samples.layout import Layout
from bpext.core.samples.transfer import uses_batch_statistics
from bpext.errors import (
    BatchNormWarning,
    OutsideGradientWarning,
    SampleLayoutError,
    SlowPathWarning,
    listed,
)


def names_below(plan: Plan, ops: Iterable[Operation]) -> list[str]:
    """The wanted parameters that `ops` were computed from."""
    below = upstream(ops)
    return [
        name for leaf, name in plan.models.names.items() if leaf in below and leaf in plan.wanted
    ]


def check_batch_sizes(plan: Plan) -> None:
    for leaf in plan.leaves:
        if len(sizes := sorted(plan.placement.shared.get(leaf, ()))) > 1:
            raise SampleLayoutError(
                f"'{plan.models.names[leaf]}' was used with two batch sizes, {sizes[0]} and "
                f"{sizes[1]}, so its uses cannot be added sample by sample. Concatenate the "
                "batches into one forward pass, or give each its own backward pass."
            )


def mixing_batch_norms(plan: Plan) -> list[str]:
    """The layers that normalise with statistics over several samples."""
    found = []
    for op, layouts in plan.placement.packed.items():
        if op.kind not in kinds.BATCH_NORMS or not uses_batch_statistics(op):
            continue
        if any(layout.axis != 1 and len(layout.present()) > 1 for layout in layouts.values()):
            call = plan.graph.enclosing_call(op)
            name = None if call is None else plan.models.module_names.get(call.module)
            found.append(name or (op.label if call is None else type(call.module).__name__))
    return found[::-1]


def warnings_for(plan: Plan) -> Iterator[tuple[type[Warning], str]]:
    """At most one warning of each kind."""
    if layers := mixing_batch_norms(plan):
        message = (
            f"BatchNorm {listed(layers)} uses the statistics of the batch, which mixes the "
            "samples. The results are each sample's share of the gradient, and not the gradient "
            "of its own loss. For that, call `.eval()` on the layer or use GroupNorm."
        )
        yield BatchNormWarning, message
    if names := names_below(plan, (edge.op for edge in plan.placement.left_out)):
        message = (
            "A gradient that belongs to no sample, such as that of a weight penalty or a gradient "
            f"penalty, reaches {listed(names)}. It is in `.grad`, but the results leave it out. "
            "To keep the two apart, backpropagate it outside the `backpack` block."
        )
        yield OutsideGradientWarning, message
    if slow := _slow_operations(plan):
        op = slow[0]
        names = names_below(plan, (m.edge.op for one in slow for m in plan.meetings[one]))
        packed = op in plan.placement.packed
        cause = "has no fast rule" if packed else "lies before samples are mixed"
        others = f", like {len(slow) - 1} more," if len(slow) > 1 else ""
        message = (
            f"{plan.models.locate(op)} {cause}, so it{others} runs once for each sample to serve "
            f"{listed(names)}. The results are exact. For speed, give the layer a rule with "
            "`register_grad_sampler`, or freeze these parameters."
        )
        yield SlowPathWarning, message


def _runs_per_sample(meeting: Meeting) -> bool:
    return meeting.rule is None and meeting.layout is None


def _slow_operations(plan: Plan) -> list[Operation]:
    placement = plan.placement
    slow = [
        op
        for op, meetings in plan.meetings.items()
        if plan.layouts(op) and not kinds.is_light(op.kind) and any(map(_runs_per_sample, meetings))
    ]
    heavy = [
        op
        for op in plan.meetings
        if op in placement.shared and op.kind in kinds.LAYERS and max(placement.shared[op]) > 1
    ]
    if not heavy:
        return slow
    # Shared operations on parameters alone, such as a parametrization, are in order. Those that
    # work on the batch are not.
    defining = {
        origin
        for origin, outputs in plan.models.origins.items()
        if not any(
            output.edge.op in placement.shared for output in outputs.values() if output.shape
        )
    }
    readers = [
        output.edge.op
        for call, outputs in plan.graph.calls.items()
        for output in outputs.values()
        if call.origin in defining
        and call.origin.samples in placement.shared.get(output.edge.op, ())
        and _reads_the_batch(call)
    ]
    # The warning about a penalty already says how to avoid what it costs.
    penalised = upstream(edge.op for edge in placement.left_out)
    on_batch = upstream(edge.op for edge in placement.mixed) | plan.graph.leading_to(readers)
    return slow + [op for op in heavy if op in on_batch and op not in penalised]


def _reads_the_batch(call: Call) -> bool:
    origin = call.origin
    if origin is None or not origin.declared or origin.takes_positions:
        return False
    first = call.arguments[0] if call.stock and call.arguments else None
    if first is None or len(first.shape) < 2:
        return False
    # Relative positions [T, T] look like a batch of tokens, but little else looks like the input.
    alike = any(base.shape == first.shape for base in origin.footprints)
    prepared = alike and first.node is None and not isinstance(call.module, nn.Embedding)
    return prepared or call.reads_input is not None


class Use(NamedTuple):
    """One place at which a parameter met the data."""

    operation: str
    layout: Layout | None
    shape: tuple[int, ...]
    rule: str


class Record(NamedTuple):
    """What the last pass through a model did, by the `id` of each parameter."""

    number: int
    wrote_grad: bool
    uses: dict[int, list[Use]]
    notes: dict[int, list[str]]


records: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def new_record(wrote_grad: bool) -> Record:
    return Record(next(_numbers), wrote_grad, {}, {})


def uses_of(plan: Plan) -> dict[int, list[Use]]:
    found: dict[int, list[Use]] = {}
    for site in plan.all_sites():
        use = Use(type(site.call.module).__name__, site.layout, site.output.shape, site.rule.name)
        for key in site.leaves:
            found.setdefault(key, []).append(use)
    below: dict[Operation, set[Operation]] = {}
    for op in reversed(plan.meetings):
        for meeting in plan.meetings[op]:
            leaves = below.get(meeting.edge.op, {meeting.edge.op})
            if op in plan.placement.shared:
                below.setdefault(op, set()).update(leaves)
                continue
            slot, layout = next(iter(plan.placement.packed[op].items()))
            rule = "autograd, per sample" if _runs_per_sample(meeting) else "autograd"
            rule = f"{meeting.rule.name} rule" if meeting.rule else rule
            rule += "" if meeting.edge.op.rearranged_leaf else ", then autograd"
            for leaf in leaves:
                use = Use(op.label, layout, op.shapes[slot], rule)
                found.setdefault(id(leaf.leaf), []).append(use)
    return found
