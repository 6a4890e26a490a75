"""What each operation of a loss does with the samples, for the checks of private training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from bpext.core.graph import functions
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Graph, Operation
from bpext.core.samples import probe
from bpext.core.samples.layout import Layout
from bpext.core.samples.sweep import Placement
from bpext.core.samples.terms import _above, _Blend, _Dependence, _Held, _is_linear

_RANKINGS = {"Max", "Min", "Amax", "Amin", "Median", "Nanmedian", "Mode"}
_RANKINGS |= {"Sort", "Topk", "Kthvalue", "Cummax", "Cummin"}


class Stage(NamedTuple):
    """An operation of the loss.

    Attributes:
        varied: The inputs that depend on the samples.
        is_pooled: Its numbers depend on several samples.
        is_unseen: It is a Function that pools them, or that does not keep their rows apart.
        selects: It ranks the numbers of several samples against each other.
    """

    varied: list[int]
    is_linear: bool
    is_pooled: bool
    is_unseen: bool
    selects: bool


def stages_of(graph: Graph, placement: Placement) -> dict[Operation, Stage]:
    """Unlike `terms.coupling`, this runs the Functions of the loss."""
    seeds = {entry.edge: entry.layout for entry in placement.entries} | placement.frontier
    found = {}
    with graph.guards.record(False):
        state = _Dependence({edge: now(layout) for edge, layout in seeds.items()})
        for op in _above(graph, placement, seeds):
            given = {i: state.found[e] for i, e in enumerate(op.inputs) if e and e in state.found}
            if not (given and state.passes(op)):
                continue
            held = {i: x for i, x in given.items() if isinstance(x, _Held) and len(x.present()) > 1}
            output = state.found.get(Edge(op, 0))
            is_pooled = isinstance(output, _Blend)
            is_unseen = op.effective_kind in functions.KINDS and (
                is_pooled or (bool(held) and not _keeps_rows(graph, op, held, output))
            )
            selects = _ranks_samples(op, given.get(0))
            found[op] = Stage([*given], _is_linear(op, [*given]), is_pooled, is_unseen, selects)
        for op in placement.packed:  # A model may compute its loss itself.
            if op.kind in _RANKINGS or op.kind in ("Mul", "Div"):
                varied = [index for index, edge in enumerate(op.inputs) if edge]
                selects = _ranks_samples(op, now(placement.layout(op.inputs[0])))
                found[op] = Stage(varied, _is_linear(op, varied), False, False, selects)
    return found


def _keeps_rows(graph: Graph, op: Operation, held: Mapping[int, _Held], output: Any) -> bool:
    readers = (reader.input(index) for reader, index in graph.consumers[op])
    if not isinstance(output, Layout) or any(edge.slot for edge in readers):
        return False
    choices = probe.input_choices(op, {0: output})
    return all(any(x.axis == own.axis for x in choices[i]) for i, own in held.items())


def _ranks_samples(op: Operation, layout: Any) -> bool:
    if op.kind not in _RANKINGS or not isinstance(layout, _Held) or len(layout.present()) < 2:
        return False
    rank, dims = len(op.input(0).shape), op.option_or("dim", ())
    axes = {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    return not axes.isdisjoint(getattr(layout, "axes", [layout.axis]))
