"""Find a gradient penalty, so that it can be left out where it does not belong to the samples.

That is so if it has a batch of its own, or if it is on the gradient of a weight.
"""

from __future__ import annotations

from collections.abc import Collection

from bpext.core.graph.operations import Edge, Graph, Operation
from bpext.core.recording.calls import CallGraph, ModelCall

# The derivatives of these are constant between kinks.
_FLAT = frozenset(["ThresholdBackward", "LeakyReluBackward", "HardtanhBackward"])


def recorded_by_backward(graph: CallGraph, model_calls: Collection[ModelCall]) -> set[Operation]:
    """Find the operations outside the models that a pass with `create_graph` has recorded.

    Nothing marks them. Some give themselves away, by their kind or by reading a transposed weight
    that never left its layer, and the others are joined to those by more than a scalar.
    """

    def inside(op: Operation) -> bool:
        return graph.model_call_of(op) in model_calls

    outputs = {output.edge for outputs in graph.calls.values() for output in outputs.values()}
    unseen = [op for op in graph.order if differentiates_a_derivative(op) and not inside(op)]
    for op in graph.order:
        if op.kind == "T" and op.source and Edge(op, 0) not in outputs and inside(op):
            unseen += [reader for reader, _ in graph.consumers[op] if not inside(reader)]
    found = set(unseen)
    while unseen:
        op = unseen.pop()
        near = [edge.op for edge in op.inputs if edge and edge.shape]
        near += [reader for reader, _ in graph.consumers[op] if any(op.shapes)]
        for other in near:
            if other not in found and other.leaf is None and not inside(other):
                found.add(other)
                unseen.append(other)
    return found


def differentiates_a_derivative(op: Operation) -> bool:
    return op.kind.endswith(("Backward", "BackwardData"))


def sends_nothing(graph: Graph, op: Operation, index: int) -> bool:
    """Tell whether the gradient that such an operation passes to input `index` is always zero."""
    if index != 1:
        return False
    if op.kind == "ConvolutionBackward":
        # Only the weight's gradient depends on the layer's input.
        read = (reader.inputs[number] for reader, number in graph.consumers[op])
        return Edge(op, 1) not in read
    return op.kind in _FLAT or "Pool" in op.kind
