"""Place the samples across a write into a view, such as `out[:, t] = h`, by the view's strides.

A loop makes one such node in each turn, and measuring each would sweep over all of `out`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from bpext.core import torch_api
from bpext.core.graph.operations import Operation
from bpext.core.samples.layout import NOBODY, Layout, from_owners, whole


def across(op: Operation, layout: Layout) -> tuple[Layout | None, ...] | None:
    """Return the inputs' layouts for an elementwise `CopySlices`, if the strides tell them."""
    if (found := torch_api.written_view(op.node)) is None:
        return None
    strides, shape, steps, offset = found
    base, overwrites = op.shapes[0], op.effective_kind == "Copy"
    # The slice at an address is `address // stride % size`, if the base has no holes.
    stride, size = strides[layout.axis], base[layout.axis]
    if 0 in shape or size < 2 or not _is_dense(base, strides):
        return None
    sources = [edge and edge.shape for edge in op.inputs[1:]]
    if _stays_within(stride, stride * size, offset, shape, steps):
        if layout.lone_owner() is not None:
            return None
        owners, place = list(layout.owner_list(size)), offset // stride % size
        given = [whole(layout.samples, owners[place], x or ()) for x in sources]
        if overwrites and math.prod(shape) * size == math.prod(base):
            owners[place] = NOBODY
        return from_owners(layout.samples, layout.axis, owners), *given
    # What is overwritten may have been another sample's, which matters if whole slices are.
    erases_all = overwrites and op.inputs[0] is not None and math.prod(shape) == math.prod(base)
    if layout.owners is not None or erases_all:
        return None
    run = stride * layout.inner
    period = run * layout.samples
    for axis, (length, step) in enumerate(zip(shape, steps)):
        others = (*shape[:axis], 1, *shape[axis + 1 :])
        in_order = step and not run % step and not length * step % period
        if in_order and length > 1 and _stays_within(step, period, offset, others, steps):
            if offset % period >= step:
                return None
            axes = [axis - len(shape) + len(x or ()) for x in sources]
            return layout, *(
                Layout(layout.samples, own, run // step) if x and own >= 0 and x[own] > 1 else None
                for x, own in zip(sources, axes)
            )
    return None


def forwards(op: Operation, known: Mapping[int, Layout]) -> dict[int, Layout]:
    """Return the output's layout, if this assigns one sample's result to a whole slice."""
    if op.kind != "CopySlices" or op.effective_kind != "Copy" or 1 not in known:
        return {}
    owner, before = known[1].lone_owner(), known.get(0)
    if owner is None or known[1].samples < 2 or (found := op.observe(_assigned_slice)) is None:
        return {}
    axis, place = found
    if before is not None and before.axis != axis:
        return {}
    size = int(op.shapes[0][axis])
    owners = [NOBODY] * size if before is None else list(before.owner_list(size))
    owners[place] = owner
    return {0: from_owners(known[1].samples, axis, owners)}


def _assigned_slice(op: Operation) -> tuple[int, int] | None:
    """Return the axis and the index of the slice that is assigned, if it is a whole one."""
    if (found := torch_api.written_view(op.node)) is None:
        return None
    (strides, shape, steps, offset), base = found, op.shapes[0]
    if not _is_dense(base, strides):
        return None
    for axis, (size, stride) in enumerate(zip(base, strides)):
        is_whole = size > 1 and 0 < math.prod(shape) * size == math.prod(base)
        if is_whole and _stays_within(stride, stride * size, offset, shape, steps):
            return axis, offset // stride % size
    return None


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = sorted((stride, size) for size, stride in zip(shape, strides) if size > 1)
    return all(x[0] == math.prod(size for _, size in axes[:n]) for n, x in enumerate(axes))


def _stays_within(
    span: int, period: int, offset: int, shape: tuple[int, ...], steps: tuple[int, ...]
) -> bool:
    """Tell whether all addresses of a view have the same `address % period // span`."""
    reach = sum((length - 1) * (step % period) for length, step in zip(shape, steps))
    return offset % span + reach < span
