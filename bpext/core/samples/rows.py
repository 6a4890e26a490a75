"""Decide whether the rows of an output are the samples, or were folded or picked from them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import NoReturn

from bpext.core.graph.guards import ask
from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import CallGraph, ModelCall, Output
from bpext.core.samples import ownership
from bpext.core.samples.choices import input_choices
from bpext.core.samples.layout import NOBODY, Layout
from bpext.core.samples.scattered import SCATTERS
from bpext.core.samples.seeds import UNWATCHED, Seeds
from bpext.core.watch.rules import Motion
from bpext.errors import SampleLayoutError

WAY_OUT = (
    "State them with `bpext.mark_samples(tensor, dim)`: on the input, in `forward` or on an output."
)
LENGTH_ONE = "its first input has length 1, and may be a batch of one or a condition for all"
_PICKS = frozenset(["Index", "IndexSelect", "MaskedSelect", "Gather"])


def refuse(model_call: ModelCall, problem: str, gap: str) -> NoReturn:
    """Raise for samples that cannot be told. Later calls are watched, in case that was amiss."""
    watch = model_call.record.watch
    if model_call.batch_shape:
        watch.ask_for_more()
        if not watch.is_complete and gap in (UNWATCHED, ""):
            raise SampleLayoutError(f"{problem}: {UNWATCHED}. Run the step again. Or: {WAY_OUT}")
    raise SampleLayoutError(f"{problem}: {gap or 'they are mixed on the way'}. {WAY_OUT}")


def are_samples(graph: CallGraph, model_call: ModelCall, output: Output, index: int) -> bool:
    """Tell whether the output's slices along `batch_dim` count, and not the input's."""
    samples, axis = model_call.samples, model_call.axis(output.shape)
    if not samples or axis is None:
        return True
    rows = output.shape[axis]
    others = model_call.other_readings(graph)
    if 0 < rows == others.items and (samples > 1 or others.has_samples_for_items):
        return True
    if samples == 1:
        return rows == 1 or _outnumber_one_slice(graph, model_call, output, rows)
    return _are_whole_samples(graph, model_call, output, index, axis)


def _outnumber_one_slice(
    graph: CallGraph, model_call: ModelCall, output: Output, rows: int
) -> bool:
    """Tell whether the rows count, since a first input of length 1 is a condition for them all.

    Otherwise that is a batch of one, which was folded. No watch can tell one slice from another.
    """
    others = model_call.other_readings(graph)
    has_folded = graph.guards.observe(_has_folded, model_call)
    ops = _with_these_rows(model_call, output) if others.folded_lengths else ()
    shows_fold = has_folded or any(map(_folds_or_picks, ops))
    # A vector of integers may hold ids for the rows, or positions in the one slice.
    may_be_picked = bool(others.folded_lengths) and rows not in model_call.batch_sizes
    if rows not in others.lengths:
        if shows_fold or not others.has_rival:
            return False
    elif rows in others.folded_lengths or may_be_picked:
        if shows_fold:
            return False
    elif not has_folded:
        return True
    refuse(model_call, f"{type(model_call.module).__name__} has returned {rows} rows", LENGTH_ONE)


def _has_folded(model_call: ModelCall) -> bool:
    return bool(model_call.record.watch.has_folded)


def _folds_or_picks(op: Operation) -> bool:
    """Tell whether `op` makes rows of an activation in a way that is written for any batch size."""
    source = op.inputs[0] if op.kind in _PICKS | {"View", "UnsafeView", "ReshapeAlias"} else None
    if source is None or source.op.rearranged_leaf or source.shape[:1] == op.shapes[0][:1]:
        return False
    if source.shape[:1] == (1,):
        return len(source.shape) > len(op.shapes[0])
    return op.kind in _PICKS


def _are_whole_samples(
    graph: CallGraph, model_call: ModelCall, output: Output, index: int, axis: int
) -> bool:
    """Decide for a batch of several, by what was done to the input's slices."""
    samples, rows = model_call.samples or 0, output.shape[axis]
    is_picked = rows == samples and index in model_call.picked
    is_unseen = not (model_call.is_watched or is_picked)
    if rows == samples and is_unseen and not _are_positions(model_call, output):
        return True
    problem = (
        f"{type(model_call.module).__name__} got {samples} samples and returned {rows} rows, and "
        "it cannot be told which of the two count"
    )
    found = ownership.from_input(graph, model_call)
    layout = ownership.of_output(found.layouts, output)
    if layout is None:
        if is_picked and found.gap != UNWATCHED:
            refuse(model_call, problem, "it picks or folds rows, and a compiled part hides whose")
        if _may_be_folded(model_call, output, rows, found.gap):
            refuse(model_call, problem, found.gap)
        return True
    is_lone = len(layout.present()) < 2
    if layout.axis != axis and not is_lone:
        return not _has_moved_the_batch(graph, model_call, output, layout)
    if rows == samples and layout.axis == axis and _are_distinct(layout, rows):
        return True
    motion = _motion_before(output.edge, found)
    if Motion.POOLED in motion and rows < samples:
        return True
    if _are_slices_of_another_axis(graph, model_call, output, motion):
        if is_lone and motion not in Motion.PAIRS:
            refuse(model_call, problem, "an index has picked one slice, a sample or a time step")
        return True
    if rows == samples and motion is Motion.RESAMPLED:
        return True
    if motion & (Motion.POSITIONS | Motion.PAIRS):
        is_clear = rows != samples or not motion & (Motion.REGROUPED | Motion.JOINED)
    else:
        is_clear = rows != samples and (bool(motion) or rows == 1 or not is_lone)
    if not is_clear:
        refuse(model_call, problem, "the rows come from only some of the input's slices")
    return False


def _are_distinct(layout: Layout, rows: int) -> bool:
    """Tell whether no two rows are of one sample."""
    return rows == layout.samples if layout.owners is None else ask(_has_no_repeats, layout.owners)


def _has_no_repeats(owners: tuple[int, ...], _: None) -> bool:
    return len(set(owners) - {NOBODY}) == len(owners) - owners.count(NOBODY)


def _has_moved_the_batch(
    graph: CallGraph, model_call: ModelCall, output: Output, layout: Layout
) -> bool:
    """Tell whether the input's slices count, although they are not along the output's `batch_dim`.

    That is so if it names the features of folded logits, or if it was said of the inputs, as
    `batch_first` is. Otherwise it is taken literally.
    """
    if len(output.shape) == 2 and layout.axis == 0:
        return True
    is_batch = layout.is_plain(output.shape) and len(model_call.batch_shape) > 1
    return is_batch and graph.guards.observe(_is_ordered, model_call)


def _is_ordered(model_call: ModelCall) -> bool:
    return model_call.record.order is not None


def _are_slices_of_another_axis(
    graph: CallGraph, model_call: ModelCall, output: Output, motion: Motion
) -> bool:
    """Tell whether each row has an input slice of its own, as in a time-major `h[-1]`."""
    if Motion.POSITIONS in motion:
        return False
    shape, axis = model_call.batch_shape, model_call.axis(output.shape) or 0
    rows = output.shape[axis]
    # A few picked positions would pass for some of the slices, so those have to be all.
    takes_all = rows == 1 or Motion.PAIRS in motion
    for other, size in enumerate(shape[: max(len(shape) - 1, 2)]):
        if other == model_call.axis(shape) or size < rows or (takes_all and size != rows):
            continue
        layout = ownership.of_output(ownership.from_input(graph, model_call, other).layouts, output)
        if layout is None or layout.has_gaps():
            continue
        if (rows == 1 or layout.axis == axis) and _are_distinct(layout, rows):
            return True
    return False


def _motion_before(edge: Edge, found: Seeds) -> Motion:
    """Return what was done to the rows since they last were the batch in order."""
    owned, motion = found.layouts, Motion.NONE
    while not owned[edge].is_plain(edge.shape):
        op, after = edge.op, owned[edge]
        source = next((one for one in op.inputs if one is not None and one in owned), None)
        if source is None:
            return found.motion if Motion.POSITIONS in found.motion else motion | found.motion
        if op.kind in ("Cat", "Stack") and after.has_gaps() and _joins_a_mixture(op, owned):
            return Motion.POOLED
        before = owned[source]
        is_moved = before[2:] != after[2:] or source.shape[before.axis] != edge.shape[after.axis]
        if op.kind in _PICKS and is_moved and len(before.present()) > 1:
            motion |= _kind_of_pick(op, before, after)
        elif op.kind in SCATTERS | {"Cat", "Stack"} and is_moved and len(after.present()) > 1:
            motion |= Motion.REGROUPED
        if Motion.POSITIONS in motion:
            return Motion.POSITIONS
        edge = source
    return motion


def _joins_a_mixture(op: Operation, owned: Collection[Edge]) -> bool:
    """Tell whether a piece has no layout, although it was computed from the samples."""
    unowned = [edge.op for edge in op.inputs if edge is not None and edge not in owned]
    return not upstream(unowned).isdisjoint(edge.op for edge in owned)


def _kind_of_pick(op: Operation, before: Layout, after: Layout) -> Motion:
    old, new = op.input(0).shape, op.shapes[0]
    if op.kind == "Index" and op.observe(_has_several_indices):
        return Motion.PAIRS
    if len(old) > len(new):
        return Motion.POSITIONS
    if old[before.axis] == before.samples == new[after.axis]:
        return Motion.RESAMPLED  # If samples repeat already, an earlier pick tells why.
    return Motion.REGROUPED if _are_distinct(before, old[before.axis]) else Motion.POSITIONS


def _has_several_indices(op: Operation) -> bool:
    return sum(index is not None for index in op.tensor("indices")) > 1


def _with_these_rows(model_call: ModelCall, output: Output) -> Iterator[Operation]:
    """Yield the output's operation, and those before it for as long as the rows stay as many."""
    edge: Edge | None = output.edge
    while edge is not None and model_call.spans(edge.op):
        yield edge.op
        inputs = [one for one in edge.op.inputs if one and not one.op.rearranged_leaf]
        if edge.op.kind not in RESHAPES:
            inputs = [one for one in inputs if one.shape[:1] == output.shape[:1]]
        edge = next(iter(inputs), None)


def _are_positions(model_call: ModelCall, output: Output) -> bool:
    """Tell by the graph alone whether the rows were picked, and not one from each slice."""
    rows = output.shape[0]
    for op in _with_these_rows(model_call, output):
        source = op.inputs[0] if op.kind in _PICKS else None
        if source is None or source.op.rearranged_leaf or op.shapes[0][:1] != (rows,):
            continue
        if len(source.shape) > len(op.shapes[0]) and source.shape[0] == rows:
            layouts = input_choices(op, {0: Layout(rows, 0)}, {})[0]
            return not any(_are_distinct(x, source.shape[x.axis]) for x in layouts)
    return False


def _may_be_folded(model_call: ModelCall, output: Output, rows: int, gap: str) -> bool:
    """Tell whether rows that cannot be followed from the input may still be parts of its slices."""
    if gap == UNWATCHED:
        return True
    if rows == model_call.samples or rows in model_call.batch_sizes:
        return False
    ops = list(_with_these_rows(model_call, output))
    for op in ops:
        shape = (op.input_shape(0) or ()) if op.kind in RESHAPES else ()
        leading = [shape[:count] for count in range(2, len(shape) + 1)]
        if any(math.prod(sizes) == rows and model_call.samples in sizes for sizes in leading):
            return True
    is_pooled = any(op.kind in SCATTERS for op in ops)
    return bool(gap) and not is_pooled and rows not in model_call.batch_shape
