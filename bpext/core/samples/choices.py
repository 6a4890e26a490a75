"""The layouts that an operation implies for its inputs.

A sparse gradient fits several: one number of one sample lies in a row and in a column. Only the
tensor's other uses tell which of them keeps all samples apart, so all are passed on. With one
candidate, a layer before a loop over the batch would run once for each sample.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import grouped, probe, transfer
from bpext.core.samples.layout import (
    NOBODY,
    Groups,
    Layout,
    completed,
    merge,
    of_any_owners,
    regrouped,
    reshaped,
    whole,
)

#: Layouts that all hold for one tensor, the preferred one first. A shared tensor has none.
#: Where `mark_samples` has a say, the only one may be `Groups`.
Choices = list[Any]


def agreed(first: Choices, second: Choices, shape: Sequence[int]) -> Choices:
    """Return the layouts of the sum of two gradients."""
    if first == second:
        return first
    merged = [x for a in first for b in second if (x := merge(a, b, shape))]
    return merged[:1] if Groups in map(type, (*first, *second)) else _one_for_each_axis(merged)


@of_any_owners
def agreed_by_all(claims: tuple[tuple[Any, ...], ...], shape: Sequence[int]) -> Choices:
    """Apply `agreed` in one go, so that a plan is not tied to the gaps among some experts' rows."""
    return functools.reduce(lambda both, more: agreed(both, more, shape), map(list, claims))


def preferred(op: Operation, slot: int, choices: Choices) -> Any:
    """Return the layout of an output that suits the rules for `op` best."""
    layout, shape = choices[0], op.shapes[slot]
    if type(layout) is Groups:
        return layout
    axis = transfer.recurrent_axes(op).get(slot)
    if axis is not None and len(present := layout.present()) == 1:
        return whole(layout.samples, present.pop(), shape, axis) or layout
    return completed(layout)


def input_choices(
    op: Operation, outputs: Mapping[int, Layout], others: Mapping[int, Choices]
) -> list[Choices]:
    """Return the inputs' layouts, by rule or measured. `others` are more layouts of the outputs."""
    first = next(iter(outputs.values()))
    if first.samples == 1:
        weight = {"Mm": 1, "Addmm": 2, "Convolution": 1}.get(op.kind)
        return [
            [] if index == weight and _is_scaled_weight(edge) else _all_of(edge, 1, 0)
            for index, edge in enumerate(op.inputs)
        ]
    if (together := transfer.of_all_pieces(op, outputs)) is not None:
        return [[together]]
    by_slot = [_by_rule(op, slot, x, others.get(slot, [])) for slot, x in outputs.items()]
    known = [found for found in by_slot if found is not None]
    if len(known) == len(by_slot):
        found = known[0]
        for more in known[1:]:
            found = [agreed(a, b, e.shape) if e else [] for a, b, e in zip(found, more, op.inputs)]
    else:
        found = probe.input_choices(op, outputs)
    if first.owners is not None:
        # Whatever an operation does inside one sample, it cannot mix it with another.
        present = set().union(*(layout.present() for layout in outputs.values()))
        if len(present) <= 1:
            owner = max(present, default=NOBODY)
            alone = [_all_of(edge, first.samples, owner) for edge in op.inputs]
            found = [
                sorted(_one_for_each_axis(a + b), key=lambda layout: layout.axis)
                for a, b in zip(found, alone)
            ]
    return found


def _is_scaled_weight(edge: Edge | None) -> bool:
    """Tell a weight times constants, which keeps its factors only if it counts as shared."""
    while edge is not None and edge.op.rearranged_leaf is None:
        op, varied = edge.op, [x for x in edge.op.inputs if x]
        is_scaling = op.kind in ("Mul", "Div", "Neg") and varied[0].shape == edge.shape
        edge = (
            varied[0] if len(varied) == 1 and (is_scaling or op.kind in ("T", "ToCopy")) else None
        )
    return edge is not None


def grouped_choices(op: Operation, outputs: Mapping[int, Any]) -> list[Choices] | None:
    """Return the inputs' layouts where owners lie on several axes, or come to; otherwise `None`."""
    first = next(iter(outputs.values()))
    if not any(type(layout) is Groups for layout in outputs.values()):
        if op.kind not in RESHAPES or first.owners is None:
            return None
        groups = regrouped(first, *(shapes := (op.shapes[0], op.input(0).shape)))
        return [[groups]] if type(groups) is Groups and not reshaped(first, *shapes) else None
    found: list[Choices] | None = None
    for slot, layout in outputs.items():
        rule = grouped.backwards if type(layout) is Groups else transfer.by_rule
        implied = rule(op, slot, layout) or [None] * len(op.inputs)
        more = [[] if one is None else [one] for one in implied]
        pairs = zip(found or more, more, op.inputs)
        found = [agreed(a, b, edge.shape) if edge else [] for a, b, edge in pairs]
    return found


def _by_rule(op: Operation, slot: int, layout: Layout, others: Choices) -> list[Choices] | None:
    implied = transfer.by_rule(op, slot, layout)
    if implied is None:
        return None
    found = [[] if one is None else [one] for one in implied]
    more = [other for other in others if other != layout]
    if layout.owners is not None and len(present := layout.present()) == 1:
        owner, shape = present.pop(), op.shapes[slot]
        more += [x for a in range(len(shape)) if (x := whole(layout.samples, owner, shape, a))]
    for other in more:
        for choices, one in zip(found, transfer.by_rule(op, slot, other) or ()):
            if one is not None:
                choices.append(one)
    return [_one_for_each_axis(choices) for choices in found] if more else found


def _one_for_each_axis(layouts: Choices) -> Choices:
    """Keep for each axis the layout that leaves most slices to other samples."""
    best: dict[int, Layout] = {}
    for layout in layouts:
        rival = best.setdefault(layout.axis, layout)
        if rival is not layout and _gaps(layout) > _gaps(rival) and rival.owners:
            best[layout.axis] = layout
    return list(best.values())


def _gaps(layout: Layout) -> int:
    return (layout.owners or ()).count(NOBODY)


def _all_of(edge: Edge | None, samples: int, owner: int) -> Choices:
    layout = None if edge is None or edge.op.rearranged_leaf else whole(samples, owner, edge.shape)
    return [] if layout is None else [layout]
