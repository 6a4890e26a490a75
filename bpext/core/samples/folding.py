"""Recognise an output whose rows were folded, or picked, from a tensor that holds the batch."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import Origin, Output
from bpext.core.samples.choices import input_choices
from bpext.core.samples.layout import Layout
from bpext.core.samples.scattered import SCATTERS

PICKS = frozenset(["Index", "IndexSelect", "MaskedSelect"])
# More pieces than this come of a loop over the batch.
_MOST_PIECES = 4


class Picking(enum.Enum):
    """How an output's rows were chosen from the positions of a batch."""

    NONE = "not at all, or one for each sample, as in hidden[samples, last]"
    POSITIONS = "any number for each sample, as in hidden[mask]"
    TIME_MAJOR = "one for each slice of another axis, as in hidden[last, samples]"


def _with_these_rows(edge: Edge, rows: int, origin: Origin) -> Iterator[Operation]:
    """The operation of `edge`, and those before it for as long as the number of rows stays."""
    before: Edge | None = edge
    while before is not None and origin.spans(before.op):
        yield before.op
        inputs = (e for e in before.op.inputs if e and not e.op.rearranged_leaf)
        reshapes = before.op.kind in RESHAPES
        before = next((e for e in inputs if reshapes or e.shape[:1] == (rows,)), None)


def _merges(edge: Edge, rows: int, origin: Origin) -> bool:
    for op in _with_these_rows(edge, rows, origin):
        shape = (op.input_shape(0) or ()) if op.kind in RESHAPES else ()
        leading = (shape[:count] for count in range(2, len(shape) + 1))
        if any(math.prod(x) == rows != origin.samples and origin.samples in x for x in leading):
            return True
    return False


def first_with_these_rows(output: Output, origin: Origin) -> Operation | None:
    """The operation that made the output's rows from data, if they have not changed since."""
    ops = list(_with_these_rows(output.edge, output.shape[0], origin))
    if not ops or (ops[-1].kind in SCATTERS and ops[-1].inputs[0] is None):
        return ops[-1] if ops else None
    return ops[-1] if all(not edge or edge.op.rearranged_leaf for edge in ops[-1].inputs) else None


def pieces_of(output: Output, origin: Origin) -> list[Output]:
    """The few tensors whose rows were joined to give the output's, or else the output."""
    ops = list(_with_these_rows(output.edge, output.shape[0], origin))
    if not ops or ops[-1].kind != "Cat" or len(ops[-1].inputs) > _MOST_PIECES:
        return [output]
    return [Output(edge) for edge in ops[-1].inputs if edge and edge.shape]


def share_their_rows(pieces: list[Output], origin: Origin) -> bool:
    """Whether two were made from the same rows, which then were fewer than the samples."""
    firsts = [x for piece in pieces if (x := first_with_these_rows(piece, origin))]
    return len(set(firsts)) < len(firsts)


def is_pieced_together(output: Output, origin: Origin, has_picks: bool) -> bool:
    """Whether the rows are as many as the samples only by merging, joining or picking."""
    rows = output.shape[0]
    if rows != origin.samples:
        return False
    for op in _with_these_rows(output.edge, rows, origin):
        shape = op.input_shape(0) or ()
        if op.kind in RESHAPES and op.shapes[0][:1] == (rows,) and shape[:1] != (rows,):
            lengths = [size for size in shape if size != 1]
            if any(math.prod(lengths[:count]) == rows for count in range(2, len(lengths) + 1)):
                return True
        elif has_picks and op.kind in PICKS | {"Cat"} and shape[:1] != (rows,):
            return not (op.inputs[0] and op.inputs[0].op.rearranged_leaf)
    return False


def merges_the_batch(output: Output, origin: Origin) -> bool:
    """Whether the rows were folded from several axes, one of which is as long as the batch."""
    return _merges(output.edge, output.shape[0], origin)


def picking(output: Output, origin: Origin) -> Picking:
    rows = output.shape[0]
    for op in _with_these_rows(output.edge, rows, origin):
        source = op.inputs[0] if op.kind in PICKS else None
        if source is None or not source.shape or op.shapes[0][:1] != (rows,):
            continue
        several_axes = len(source.shape) > len(op.shapes[0]) and source.shape[0] == origin.samples
        if several_axes or _merges(source, source.shape[0], origin):
            axes = _axes_taken_once(op, source, rows)
            if 0 in axes:
                return Picking.NONE
            by_pairs = op.kind == "Index" and op.observe(_has_several_indices)
            return Picking.TIME_MAJOR if axes and by_pairs else Picking.POSITIONS
    return Picking.NONE


def _axes_taken_once(op: Operation, source: Edge, rows: int) -> set[int]:
    """The axes of `source` from each of whose slices exactly one row comes."""
    if not rows or rows not in source.shape:
        return set()
    layouts = input_choices(op, {0: Layout(rows, 0)}, {})[0]
    each = list(range(rows))
    return {x.axis for x in layouts if sorted(x.owner_list(source.shape[x.axis])) == each}


def _has_several_indices(op: Operation) -> bool:
    return len(op.tensor("indices")) > 1
