"""The rules for ATen operations that read or write at an index.

An index is read only if the owners change along the axes that it points into.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from bpext.core.watch.memory import counting, nobody, varying_axes
from bpext.core.watch.rules import Application, Mixed, Motion, Operand, Outputs, pooled, rule, union

_READS = "index unsafe_index index_select embedding gather masked_select"
READS = frozenset(_READS.split())
_ADDITIONS = "index_add index_reduce scatter_add scatter_reduce"
_WRITES = f"index_put index_put_impl index_copy index_fill scatter {_ADDITIONS}"
WRITES = frozenset(_WRITES.split())
#: The operations whose integer and boolean operands a rule may read.
READ_VALUES = frozenset(
    f"""{_READS} {_WRITES} pack_padded_sequence repeat_interleave embedding_bag
    embedding_bag_forward_only""".split()
)
#: Those that put an operand's numbers beside or over another's.
INSERTIONS = frozenset(f"{_WRITES} cat stack copy masked_scatter".split())


class _Indices:
    """Those of `table[i, :, j]`, or of an operation that can be written so."""

    def __init__(self, table: Operand, indices: Sequence[Operand | None]) -> None:
        self.table, self.indices = table, indices
        self.used = [x for x in indices if x is not None]
        taken = [x is not None for x in indices for _ in range(_span(x))]
        self.axes = [axis for axis, is_taken in enumerate(taken) if is_taken]
        self.rank = max(1 if x.is_mask else len(x.shape) for x in self.used)

    def take(self, owners: Tensor) -> Tensor:
        sizes = [size if n in self.axes else -1 for n, size in enumerate(self.table.shape)]
        picks: list[slice | Tensor] = []
        axis = 0
        for x in self.indices:
            if x is None:
                picks.append(slice(None))
            else:
                picks.append(
                    x.values() if x.is_mask or owners.shape[axis] > 1 else nobody(*x.shape)
                )
            axis += _span(x)
        return owners.expand(sizes)[tuple(picks)]

    def take_uniform(self, owners: Tensor) -> Tensor:
        """Take without the index's values, for owners that are the same wherever it points."""
        picks: list[slice | Tensor] = []
        for x in self.indices:
            rank = 1 if x is None or x.is_mask else len(x.shape)
            picks += [slice(None) if x is None else nobody(*[1] * rank)] * _span(x)
        return owners[tuple(picks)]

    def askers(self, rank: int) -> Tensor | None:
        """Return the owners of the indices, placed as in an output of this rank."""
        owners = union(x.owners for x in self.used if not x.is_mask)
        if owners is None:
            return None
        is_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        before = self.axes[0] if is_adjacent else 0
        return owners.reshape((*owners.shape, *[1] * (rank - before - self.rank)))

    def table_owners(self) -> Tensor | None:
        """Return the owners of the table, with those of the masks that choose among its numbers."""
        parts, axis = [self.table.owners], 0
        for x in self.indices:
            if x is not None and x.is_mask and x.owners is not None:
                after = len(self.table.shape) - axis - len(x.shape)
                parts.append(x.owners.reshape((*[1] * axis, *x.owners.shape, *[1] * after)))
            axis += _span(x)
        return union(parts)


class _Along(_Indices):
    """The index of `gather` or `scatter`, which names a place for each number."""

    def __init__(self, table: Operand, index: Operand, axis: int) -> None:
        self.table, self.used, self.axes, self.indices = table, [index], [axis], []
        self.rank = 1

    def take(self, owners: Tensor) -> Tensor:
        index = self.used[0].values()
        for axis, size in enumerate(owners.shape):
            if size == 1 and not index.stride(axis):
                index = index.narrow(axis, 0, 1)
        return owners.expand(self.table.shape).gather(self.axes[0], index)

    def take_uniform(self, owners: Tensor) -> Tensor:
        return owners[tuple(map(slice, self.used[0].shape))]

    def askers(self, rank: int) -> Tensor | None:
        return self.used[0].owners


def _span(index: Operand | None) -> int:
    return len(index.shape) if index is not None and index.is_mask else 1


def _indices_of(call: Application) -> _Indices:
    given, table = call.given, call.operands[0]
    if call.name in ("embedding", "masked_select"):
        return _Indices(table, [call.operands[1]])
    if "indices" in given:
        return _Indices(table, given["indices"])
    axis = given["dim"] % len(table.shape)
    if call.name.startswith("index"):
        return _Indices(table, [*[None] * axis, given["index"]])
    return _Along(table, given["index"], axis)


@rule(_READS)
def _read(call: Application) -> Outputs:
    indices = _indices_of(call)
    table, axes = indices.table, indices.axes
    owners, askers = indices.table_owners(), indices.askers(len(call.shapes[0]))
    if owners is None:  # What is looked up in a constant belongs to the sample that asks.
        return [askers]
    if set(axes).isdisjoint(varying_axes(owners)):
        return [union([indices.take_uniform(owners), askers])]
    slices = math.prod(table.shape[axis] for axis in axes)
    if len(indices.used) > 1:
        call.motion = Motion.PAIRS
    elif len(axes) == 1 and slices == call.samples and call.shapes[0] == table.shape:
        call.motion = Motion.RESAMPLED
    elif len(axes) > 1 or slices > len(owners.unique()):
        call.motion = Motion.POSITIONS
    else:
        call.motion = Motion.REGROUPED
    # Pairs are taken to name the samples alike in each step, as in `hidden[arange(N), last]`.
    if not call.for_any_index or call.motion is Motion.PAIRS:
        return [union([indices.take(owners), askers])]
    if call.motion is Motion.RESAMPLED:  # Each row is a whole sample, whichever.
        return [owners]
    if askers is None:
        raise LookupError("the index decides whose rows these are")
    return [askers]


@rule(_WRITES)
def _write(call: Application) -> Outputs:
    indices, given = _indices_of(call), call.given
    base, source = indices.table, given.get("values", given.get("source", given.get("src")))
    before, owners = indices.table_owners(), getattr(source, "owners", None)
    askers = indices.askers(len(base.shape) - len(indices.axes) + indices.rank)
    if isinstance(indices, _Along):
        owners = None if owners is None else indices.take_uniform(owners)
        with suppress(Mixed):  # As one_hot does, each writes within its own slice.
            if _fills_other_axes(indices):
                return [union([before, pooled(union([owners, askers]), indices.axes)])]
    if (owners := union([owners, askers])) is None:
        return [before]  # Rows stay their samples' if constants are written into them.
    if call.for_any_index:  # The rows stay their samples'. N new ones are one for each.
        axis = indices.axes[0]
        is_batch = before is None and base.shape[axis] == call.samples
        return [counting(base.shape, axis) if is_batch else before]
    adds = call.name in _ADDITIONS.split() or given.get("accumulate") or given.get("reduce")
    # If the data chooses what is overwritten, the old numbers and their absence both count.
    adds = adds or any(x.owners is not None for x in indices.used)
    before = nobody(*[1] * len(base.shape)) if before is None else before
    # The fewest leading axes that keep the samples apart, since the last one is often long.
    for count in range(max(indices.axes + varying_axes(before)) + 1, len(base.shape) + 1):
        grid = [size if axis < count else 1 for axis, size in enumerate(base.shape)]
        arrived = nobody(math.prod(grid))
        numbered = torch.arange(len(arrived), device="cpu").view(grid)
        cells, sent = (x.flatten() for x in torch.broadcast_tensors(indices.take(numbered), owners))
        arrived.scatter_reduce_(0, cells, sent, "amax")
        if ((arrived[cells] == sent) | (sent == 0)).all():
            arrived = arrived.view(grid)
            found = union([before, arrived]) if adds else arrived.where(arrived > 0, before)
            if found is not None and not found.equal(before.expand_as(found)):
                call.motion = Motion.REGROUPED
            return [found]
    raise Mixed


def _fills_other_axes(indices: _Along) -> bool:
    sizes = enumerate(zip(indices.table.shape, indices.used[0].shape))
    return all(whole == part for axis, (whole, part) in sizes if axis not in indices.axes)


@rule("masked_scatter")
def _masked_scatter(call: Application) -> Outputs:
    """Follow features that are put among a sample's tokens, as those of its images are."""
    base, mask, source = call.operands
    return [base.owners] if source.owners is None and mask.owners is None else []


@rule("repeat_interleave")
def _repeated_indices(call: Application) -> Outputs:
    """Give each index to the owner of the count that asks for it."""
    counts = call.given["repeats"]
    return [counts.owners.expand(counts.shape).repeat_interleave(counts.values())]


@rule("pack_padded_sequence")
def _pack(call: Application) -> Outputs:
    data, lengths = call.operands
    if data.owners is None:
        return []
    owners = data.owners.expand(*data.shape[:2], *data.owners.shape[2:])
    owners = owners.transpose(0, 1) if call.given["batch_first"] else owners
    if lengths.owners is not None:
        union([owners, lengths.owners.view(-1, *[1] * (owners.ndim - 2))])
    return [owners[torch.arange(len(owners), device="cpu")[:, None] < lengths.values()]]


@rule("embedding_bag embedding_bag_forward_only")
def _bags(call: Application) -> Outputs:
    indices, count = call.given["indices"], call.shapes[0][0]
    owners = union([indices.owners, getattr(call.given.get("per_sample_weights"), "owners", None)])
    if owners is None or call.given["weight"].owners is not None:
        return []
    owners = owners.expand(indices.shape)
    starts = call.given["offsets"].values()[:count]
    bags = torch.bucketize(torch.arange(len(owners), device="cpu"), starts, right=True) - 1
    found = nobody(count).scatter_reduce_(0, bags, owners, "amax")
    return [found[:, None]] if found[bags].equal(owners) else []
