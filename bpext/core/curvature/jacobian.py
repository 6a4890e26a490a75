"""Multiply by the Jacobian between tensors of a graph, node by node and without firing hooks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Graph, Operation, Scan


class Jacobian:
    """The Jacobian of some tensors with respect to others, on a graph of its own.

    Args:
        outputs: The tensors to differentiate. One that needs no gradient is a constant.
        inputs: The node and the slot of each tensor to differentiate by.
        independent: Treat the inputs as independent, even if one was computed from another.

    Attributes:
        outputs: Their edges, with `None` for a constant.
        inputs: Their edges, with `None` for one that no output depends on.
        ops: The operations between them, in backward order.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[tuple[torch_api.Node, int]],
        independent: bool,
    ) -> None:
        graph = self.graph = Graph(Scan([output for output in outputs if output.requires_grad]))
        roots = iter(graph.roots)
        self.outputs = [next(roots) if output.requires_grad else None for output in outputs]
        self.inputs = [graph.edge(node, slot) for node, slot in inputs]
        ends = {edge.op for edge in self.inputs if edge}
        between = graph.leading_to(reader for end in ends for reader, _ in graph.consumers[end])
        self.ops = graph.ordered(between - ends if independent else between)

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Multiply columns [V, *shape] at the outputs by the transpose. `None` stands for zero."""
        seeds = added_by_edge(zip(self.outputs, cotangents))
        found = nodes.pull_through(self.ops, seeds, [edge for edge in self.inputs if edge])
        return [found.get(edge) if edge else None for edge in self.inputs]

    def push(self, tangents: Sequence[Tensor]) -> list[Tensor | None]:
        """Multiply columns [V, *shape] at the inputs by the Jacobian. `None` stands for zero."""
        starts = added_by_edge(zip(self.inputs, tangents))
        found = push_through(self.ops, starts, {edge for edge in self.outputs if edge})
        return [found.get(edge) if edge else None for edge in self.outputs]


def added_by_edge(pairs: Iterable[tuple[Edge | None, Tensor | None]]) -> dict[Edge, Tensor]:
    """Add up the tensors for each edge, in its dtype. Skip the pairs with a `None`."""
    found: dict[Edge, Tensor] = {}
    for edge, value in pairs:
        if edge is not None and value is not None:
            value = value.to(edge.dtype)
            found[edge] = found[edge] + value if edge in found else value
    return found


def make_rereadable(ops: Iterable[Operation]) -> None:
    """Let saved tensors be read repeatedly, although a selective checkpoint recomputes once."""
    for op in ops:
        if torch_api.saves_through_hooks(op.node):
            torch_api.make_rereadable(op.node)


def push_through(
    ops: Sequence[Operation], starts: Mapping[Edge, Tensor], ends: Collection[Edge]
) -> dict[Edge, Tensor]:
    """Carry columns of tangents forwards through `ops`, which are in backward order."""
    tangents = dict(starts)
    last_reader = {edge: op for op in reversed(ops) for edge in op.inputs}
    for op in reversed(ops):
        if known := {i: tangents[edge] for i, edge in enumerate(op.inputs) if edge in tangents}:
            for slot, pushed in nodes.push_columns(op, known).items():
                edge = Edge(op, slot)
                tangents[edge] = pushed + starts[edge] if edge in starts else pushed
        for source in op.inputs:
            if source is not None and last_reader[source] is op and source not in ends:
                tangents.pop(source, None)
    return {edge: tangents[edge] for edge in ends if edge in tangents}
