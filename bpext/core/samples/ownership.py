"""Tell who owns the tensors inside one call of a model, by following the samples upwards.

The outputs alone define the samples of most models. This is for the others: those that return
only a loss or folded logits, and losses on tensors that are no output.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import CallGraph, ModelCall, Output
from bpext.core.samples import seeds
from bpext.core.samples.following import Owned, follow
from bpext.core.samples.layout import NOBODY, Groups, Layout, from_owners, reshaped, whole
from bpext.core.samples.lineage import of_parameters_alone
from bpext.core.samples.seeds import Seeds
from bpext.core.samples.sweep import Anchor, Sweep


def from_input(graph: CallGraph, model_call: ModelCall, axis: int | None = None) -> Seeds:
    """Follow the slices of the input along `axis`, which is `batch_dim` by default."""
    if not model_call.batch_shape:
        return Seeds({})
    ops, own_axis = _operations(graph, model_call), model_call.axis(model_call.batch_shape)
    axis = (own_axis or 0) if axis is None else axis
    if model_call.batch_shape[axis] == 1:
        return Seeds(_of_lone_sample(ops))
    found = seeds.of_inputs(graph, model_call, axis)
    owned = follow(ops, found.layouts)
    if axis == own_axis and _has_other_data(graph, ops, owned):
        more = seeds.of_inputs(graph, model_call, axis, widely=True)
        owned = follow(ops, more.layouts | owned)
        return more._replace(layouts=owned, motion=found.motion | more.motion)
    return found._replace(layouts=owned)


def from_anchors(
    graph: CallGraph,
    model_call: ModelCall,
    scope: Container[Operation],
    anchors: Mapping[Edge, Layout | Groups],
    samples: int,
) -> Seeds:
    """Follow what lies below the anchors, and the data of any branch that does not lead to them."""
    ops = _operations(graph, model_call)
    has_groups = any(isinstance(layout, Groups) for layout in anchors.values())
    if samples == 1 and not has_groups:
        return Seeds(_of_lone_sample(ops))
    given = {edge: Anchor(layout) for edge, layout in anchors.items()}
    placed = {
        Edge(op, slot): layout
        for op, layouts in Sweep(graph, given, has_groups=has_groups).run(scope).has_layout.items()
        for slot, layout in layouts.items()
        if isinstance(layout, Layout)
    }
    placed |= {edge: layout for edge, layout in anchors.items() if isinstance(layout, Layout)}
    owned, shape = follow(ops, placed), model_call.batch_shape
    if has_groups or not shape or not _has_other_data(graph, ops, owned):
        return Seeds(owned)
    # The anchors may show that the samples lie on another axis of the input.
    own_axis, gap = model_call.batch_dim % len(shape), ""
    others = [axis for axis, size in enumerate(shape) if placed and size == samples]
    for axis in dict.fromkeys([own_axis, *others]):
        found = seeds.of_inputs(graph, model_call, axis, widely=axis == own_axis)
        more = _renumbered(found.layouts, placed, samples, shape[axis] == samples)
        if more is not None:
            return found._replace(layouts=follow(ops, more | owned))
        gap = found.gap
    return Seeds(owned, gap=gap)


def of_output(owned: Owned, output: Output) -> Layout | None:
    """Return the layout of an output in the shape that the module returned."""
    layout = owned.get(output.edge)
    if layout is None or output.shape == output.edge.shape:
        return layout
    return reshaped(layout, output.edge.shape, output.shape)


def _operations(graph: CallGraph, model_call: ModelCall) -> list[Operation]:
    """List those of a call in forward order, but for views of parameters."""
    return [op for op in reversed(graph.contents[model_call][0]) if not op.rearranged_leaf]


def _of_lone_sample(ops: list[Operation]) -> Owned:
    ops = [op for op in ops if not of_parameters_alone(op)]
    edges = [Edge(op, slot) for op in ops for slot in range(len(op.shapes))]
    return {edge: layout for edge in edges if (layout := whole(1, 0, edge.shape))}


def _has_other_data(graph: CallGraph, ops: list[Operation], owned: Owned) -> bool:
    """Tell whether data has met a parameter neither before nor after an owned tensor."""
    touched = {edge.op for edge in owned}
    settled = upstream(touched) | graph.leading_to(touched)
    places = frozenset(op.place for op in ops if op not in settled)
    return bool(places) and graph.guards.observe(seeds.meet_among, graph, places)


def _renumbered(found: Owned, placed: Owned, samples: int, fits: bool) -> Owned | None:
    """Give the slices of the input the numbers that the placed tensors have for them.

    Those differ if the model sorts its batch, or if several rows are stated to be one sample.
    `fits` says that there are as many slices as samples. Returns `None` if the two disagree.
    """
    common = [(edge, layout, placed[edge]) for edge, layout in found.items() if edge in placed]
    if all(ours == theirs for _, ours, theirs in common):
        return found if fits else None
    numbers: dict[int, int] = {}
    for edge, ours, theirs in common:
        if (alone := ours.lone_owner()) is not None:
            pairs = [(alone, new) for new in theirs.present()]
        elif ours.axis == theirs.axis:
            size = edge.shape[ours.axis]
            pairs = list(zip(ours.owner_list(size), theirs.owner_list(size)))
        elif len(theirs.present()) > 1:
            return None
        else:
            continue
        known = (pair for pair in pairs if NOBODY not in pair)
        if any(numbers.setdefault(old, new) != new for old, new in known):
            return None
    if fits and all(old == new for old, new in numbers.items()):
        return found
    renumbered = {}
    for edge, layout in found.items():
        owners = [numbers.get(old, NOBODY) for old in layout.owner_list(edge.shape[layout.axis])]
        renumbered[edge] = from_owners(samples, layout.axis, owners)
    return renumbered
