"""Which operations a call made, in a graph whose nodes come from several threads.

Each thread numbers its own nodes, so a call's range of numbers says nothing of another thread's.
On a GPU, a pass with `create_graph` makes its nodes in the device's thread. No node names its
thread, but numbers that repeat, or that fall along an edge, show that there were several.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from bpext.core.graph import kinds
from bpext.core.graph.operations import Graph, Operation
from bpext.utils.reachable import reachable

# After a change in place, a view's node is made anew, just after the node that reads it.
_REMADE = kinds.MOVEMENTS | {"Alias", "ViewAsReal", "ViewAsComplex", "Conj", "NegView"}


def out_of_order(graph: Graph, unnumbered: int) -> list[Operation]:
    """List the operations whose ranks one thread cannot have given. Leaves are `unnumbered`."""
    counts = Counter(op.sequence for op in graph.order)
    return [
        op
        for op in graph.order
        if op.sequence < unnumbered
        and (
            counts[op.sequence] > 1
            or any(
                edge and op.sequence < edge.op.sequence < unnumbered and edge.op.kind not in _REMADE
                for edge in op.inputs
            )
        )
    ]


class Wiring:
    """Finds a call's operations by the graph's edges."""

    def __init__(self, graph: Graph, unnumbered: int) -> None:
        #: The highest rank of an operation, and of all that it was computed from.
        self._latest: dict[Operation, int] = {}
        for op in reversed(graph.order):
            earlier = [self._latest[edge.op] for edge in op.inputs if edge]
            self._latest[op] = max([op.sequence if op.sequence < unnumbered else -1, *earlier])

    def between(
        self, outputs: Iterable[Operation], arguments: Collection[Operation], start: int
    ) -> set[Operation]:
        """Return what `outputs` were computed from, after the arguments and the rank `start`."""

        def inside(ops: Iterable[Operation]) -> list[Operation]:
            return [op for op in ops if op not in arguments and self._latest[op] >= start]

        return reachable(inside(outputs), lambda op: inside(x.op for x in op.inputs if x))
