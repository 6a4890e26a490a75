"""Find the terms of an objective that no extended module has computed.

A term ends at the first curved operation under the sums and factors of the objective. One of
torch's loss functions begins at its own arguments, and any other formula at the models' outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from bpext.core.curvature.linearity import curved_inputs
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import CallGraph

_LOSSES = kinds.ELEMENTWISE_LOSSES | {"LogSoftmax"}
MOVE_NUMBERS = kinds.REARRANGEMENTS | kinds.MOVEMENTS


class Formula(NamedTuple):
    """A term: its operations in backward order, of which a linear one has none."""

    output: Edge
    inputs: list[Edge]
    ops: list[Operation]


def formulas(
    graph: CallGraph,
    scope: Collection[Operation],
    predictions: Collection[Edge],
    taken: Collection[Operation],
) -> Iterator[Formula]:
    """Yield the terms, other than those that end at `taken`, and penalties on weights alone."""
    of_models = {edge.op for edge in predictions}
    after = graph.leading_to(of_models)
    unseen, seen = list(graph.roots), set()
    while unseen:
        op = (edge := unseen.pop()).op
        if edge in seen or op not in scope or op in taken or op.rearranged_leaf:
            continue
        seen.add(edge)
        inputs = [x for x in op.inputs if x and x.op in scope]
        if edge in predictions and back_through_moves(edge)[-1].op.kind != "LogSoftmax":
            yield Formula(edge, [edge], [])
        elif op.kind in _LOSSES:
            if op in after or graph.model_call_of(op) or any(x.op in after for x in inputs):
                yield Formula(edge, inputs, [op])
        elif not curved_inputs([op], scope):
            unseen += inputs
        elif op in after and op not in of_models:
            ops = (upstream([op], stop=of_models) & after) - of_models
            read = [x for one in graph.ordered(ops) for x in one.inputs if x and x in predictions]
            if read and ops.isdisjoint(taken):
                yield Formula(edge, list(dict.fromkeys(read)), graph.ordered(ops))


def back_through_moves(edge: Edge) -> list[Edge]:
    """List `edge`, and in turn each tensor whose numbers were only moved to make the last."""
    way = [edge]
    while edge.op.kind in MOVE_NUMBERS and len(sources := [x for x in edge.op.inputs if x]) == 1:
        way.append(edge := sources[0])
    return way
