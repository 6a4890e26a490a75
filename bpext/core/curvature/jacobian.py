"""Products with the Jacobian between tensors of a graph, node by node and without firing hooks."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Graph, Operation, Scan


class Jacobian:
    """That of some tensors with respect to others, on a graph of its own.

    Args:
        outputs: One that needs no gradient is a constant.
        inputs: The node and the slot of each.
        independent: The inputs count as such, even if one was computed from another.

    Attributes:
        outputs: Their edges, with `None` for a constant.
        inputs: Their edges, with `None` for one that no output depends on.
        ops: The operations between them, in backward order.
    """

    def __init__(
        self, outputs: Sequence[Tensor], inputs: Sequence[tuple[Any, int]], independent: bool
    ) -> None:
        graph = self.graph = Graph(Scan([output for output in outputs if output.requires_grad]))
        roots = iter(graph.roots)
        self.outputs = [next(roots) if output.requires_grad else None for output in outputs]
        self.inputs = [graph.edge(node, slot) for node, slot in inputs]
        ends = {edge.op for edge in self.inputs if edge}
        between = graph.leading_to(reader for end in ends for reader, _ in graph.consumers[end])
        between -= ends if independent else set()
        self.ops = [op for op in graph.order if op in between]

    def pull(
        self, cotangents: Sequence[Tensor | None], step: nodes.Step = nodes.pull_columns
    ) -> list[Tensor | None]:
        """The transposed product for each input, or `None` for zero. `step` crosses one node."""
        targets = [edge for edge in self.inputs if edge]
        found: Any = nodes.pull_through(self.ops, _by_edge(self.outputs, cotangents), targets, step)
        return [found.get(edge) for edge in self.inputs]

    def push(self, tangents: Sequence[Tensor]) -> list[Tensor | None]:
        """The product with columns [V, *shape] for each output, or `None` for zero."""
        ends = {edge for edge in self.outputs if edge}
        found: Any = push_through(self.ops, _by_edge(self.inputs, tangents), ends)
        return [found.get(edge) for edge in self.outputs]


def _by_edge(edges: Sequence[Edge | None], values: Sequence[Tensor | None]) -> dict[Edge, Tensor]:
    found: dict[Edge, Tensor] = {}
    for edge, value in zip(edges, values):
        if edge is not None and value is not None:
            value = value.to(edge.dtype)
            found[edge] = found[edge] + value if edge in found else value
    return found


def push_through(
    ops: Sequence[Operation], starts: Mapping[Edge, Tensor], ends: Collection[Edge]
) -> dict[Edge, Tensor]:
    """Carry columns of tangents forwards through `ops`, which are in backward order."""
    tangents = dict(starts)
    last_reader = {edge: op for op in reversed(ops) for edge in op.inputs}
    for op in reversed(ops):
        known = {i: tangents[edge] for i, edge in enumerate(op.inputs) if edge in tangents}
        for slot, pushed in nodes.push_columns(op, known).items() if known else ():
            edge = Edge(op, slot)
            tangents[edge] = pushed + starts[edge] if edge in starts else pushed
        for source in op.inputs:
            if source is not None and last_reader[source] is op and source not in ends:
                tangents.pop(source, None)
    return {edge: tangents[edge] for edge in ends if edge in tangents}
