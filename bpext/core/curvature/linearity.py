"""Tell from an operation's kind which inputs it may be curved in."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable

from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation

_PIECEWISE_LINEAR = (
    kinds.ELEMENTWISE_LINEAR
    | kinds.ELEMENTWISE_PIECEWISE
    | kinds.MOVEMENTS
    | kinds.PIECEWISE_REDUCTIONS
    | {"Sort", "Topk", "NllLoss", "NllLoss2D"}
)


def curved_pairs(op: Operation) -> Iterable[tuple[int, int]]:
    """Return the pairs of inputs in which `op` may have a second derivative."""
    kind = op.effective_kind
    all_pairs = itertools.combinations_with_replacement(range(len(op.inputs)), 2)
    if kind in ("Abs", "Sgn") and any(edge and edge.dtype.is_complex for edge in op.inputs):
        return all_pairs
    if kind in _PIECEWISE_LINEAR or kinds.spatial_axes(kind):
        return []
    if kind in kinds.MATMULS:
        return [(len(op.inputs) - 2, len(op.inputs) - 1)]
    if kind in ("Mul", "PreluKernel", "Linear", "Convolution", "Embedding", "EmbeddingBag"):
        return [(0, 1)] if len(op.inputs) > 1 else []
    if kind == "Trilinear":
        return [(0, 1), (0, 2), (1, 2)]
    if kind == "Div":
        return [(0, 1), (1, 1)] if len(op.inputs) > 1 else []
    if kind in kinds.BATCH_NORMS and not op.uses_batch_statistics:
        return [(0, 1)]
    return [(0, 0), (0, 1)] if kind in kinds.NORMS else all_pairs


def curved_inputs(
    ops: Iterable[Operation], varied: Container[Operation]
) -> dict[Operation, list[int]]:
    """Find the operations that may be curved in their inputs from `varied`, with those inputs."""
    found = {}
    for op in ops:
        indices = [i for i, edge in enumerate(op.inputs) if edge and edge.op in varied]
        if indices and any(a in indices and b in indices for a, b in curved_pairs(op)):
            found[op] = indices
    return found
