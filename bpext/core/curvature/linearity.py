"""Which inputs an operation is curved in, as far as its kind tells."""

from __future__ import annotations

from collections.abc import Collection

from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation

_PIECEWISE_LINEAR = (
    kinds.ELEMENTWISE_LINEAR
    | kinds.ELEMENTWISE_PIECEWISE
    | kinds.MOVEMENTS
    | kinds.PIECEWISE_REDUCTIONS
    | {"Sort", "Topk", "NllLoss", "NllLoss2D"}
)


def curved_pairs(op: Operation) -> Collection[tuple[int, int]] | None:
    """The pairs of inputs with a second derivative, or `None` if it might be any."""
    kind = op.effective_kind
    if kind in ("Abs", "Sgn") and any(edge and edge.dtype.is_complex for edge in op.inputs):
        return None
    if kind in _PIECEWISE_LINEAR or kinds.spatial_axes(kind):
        return []
    if kind in kinds.MATMULS:
        return [(len(op.inputs) - 2, len(op.inputs) - 1)]
    if kind in ("Mul", "PreluKernel", "Convolution", "Embedding", "EmbeddingBag"):
        return [(0, 1)] if len(op.inputs) > 1 else []
    if kind == "Trilinear":
        return [(0, 1), (0, 2), (1, 2)]
    if kind == "Div":
        return [(0, 1), (1, 1)] if len(op.inputs) > 1 else []
    if kind in kinds.BATCH_NORMS and not op.uses_batch_statistics:
        return [(0, 1)]
    return [(0, 0), (0, 1)] if kind in kinds.NORMS else None


def may_be_curved(op: Operation, varied: Collection[int]) -> bool:
    """Whether `op` may have a second derivative when the inputs `varied` change together."""
    pairs = curved_pairs(op)
    return bool(varied) if pairs is None else any(a in varied and b in varied for a, b in pairs)
