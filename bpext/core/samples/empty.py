"""A batch without samples, as Poisson sampling yields. There is nothing to follow in it."""

from __future__ import annotations

from collections.abc import Collection

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import CallGraph, ModelCall
from bpext.core.recording.models import Models
from bpext.core.samples.layout import Layout
from bpext.core.samples.sweep import Entry, Layouts


def is_empty(models: Models) -> bool:
    """Tell whether a call of a model had no samples, and all others only add to such a batch."""
    graph = models.graph
    full = [call for call in models.model_calls if not _has_no_samples(graph, call)]
    if len(full) == len(models.model_calls):
        return False
    hollow = {op for op in graph.order if any(0 in shape for shape in op.shapes)}
    reached = upstream({root.op for root in graph.roots} - hollow, hollow)
    return not any(x.edge.op in reached for one in full for x in models.model_calls[one].values())


def _has_no_samples(graph: CallGraph, model_call: ModelCall) -> bool:
    """Neither sign is enough: no row of a batch may be selected, and a cache may be empty."""
    ops, calls = graph.contents[model_call]
    if any(0 in shape for shape in model_call.output_shapes):
        given = [x.shape for call in calls if call.outermost for x in graph.arguments(call)]
        return not model_call.samples or 0 in model_call.batch_shape or any(0 in x for x in given)
    layers = [op for op in ops if op.kind in kinds.LAYERS]
    return model_call.samples == 0 and (not layers or any(0 in op.shapes[0] for op in layers))


def for_forms(models: Models, wanted: Collection[Operation]) -> Layouts:
    """Give each parameter a form without samples when its gradient would have come."""
    entries = [
        Entry(op, index, Edge(leaf, 0), Layout(0, 0))
        for op in models.graph.order
        for index, edge in enumerate(op.inputs)
        if edge and not op.source and (leaf := edge.op.rearranged_leaf) and leaf in wanted
    ]
    return Layouts(shared={leaf: [0] for leaf in wanted}, entries=entries)


def for_rules(wanted: Collection[Operation], scope: Collection[Operation]) -> Layouts:
    """Place the samples on each tensor's axis of length 0, for the rules of modules."""
    has_layout = {
        op: {slot: Layout(0, shape.index(0)) for slot, shape in enumerate(op.shapes) if 0 in shape}
        for op in scope
        if op.rearranged_leaf is None and 0 in op.shapes[0]
    }
    return Layouts(has_layout, shared={leaf: [0] for leaf in wanted})
