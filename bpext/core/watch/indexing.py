"""The rules for ATen operations that read or write at an index.

An index is read only if the owners change along the axes that it points into.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bpext.core.watch.memory import nobody, varying_axes
from bpext.core.watch.rules import Application, Motion, Operand, Outputs, pooled, rule, union

_READS = "index unsafe_index index_select embedding gather masked_select"
_ADDITIONS = "index_add index_reduce scatter_add scatter_reduce"
_WRITES = f"index_put index_put_impl index_copy index_fill scatter {_ADDITIONS}"
#: The operations whose integer and boolean operands a rule may read.
READ_VALUES = frozenset(
    f"{_READS} {_WRITES} pack_padded_sequence embedding_bag embedding_bag_forward_only".split()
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

    def take(self, owners: Tensor) -> Tensor:
        sizes = [size if n in self.axes else -1 for n, size in enumerate(self.table.shape)]
        picks = [slice(None) if x is None else x.values() for x in self.indices]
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
        owners = union(x.owners for x in self.used)
        if owners is None or any(x.is_mask for x in self.used):
            return None
        is_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        before = self.axes[0] if is_adjacent else 0
        after = rank - before - max(len(x.shape) for x in self.used)
        return owners.reshape((*owners.shape, *[1] * after))


class _Along(_Indices):
    """The index of `gather` or `scatter`, which names a place for each number."""

    def __init__(self, table: Operand, index: Operand, axis: int) -> None:
        self.table, self.used, self.axes = table, [index], [axis]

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
    if table.owners is None:  # What is looked up in a constant belongs to the sample that asks.
        return [indices.askers(len(call.shapes[0]))]
    if set(axes).isdisjoint(varying_axes(table.owners)):
        return [indices.take_uniform(table.owners)]
    found = indices.take(table.owners)
    slices = math.prod(table.shape[axis] for axis in axes)
    if len(indices.used) > 1:
        call.motion = Motion.PAIRS
    elif len(axes) > 1 or slices > len(table.owners.unique()):
        call.motion = Motion.POSITIONS
    elif slices == call.samples and call.shapes[0] == table.shape:
        call.motion = Motion.RESAMPLED
    else:
        call.motion = Motion.REGROUPED
    return [found]


@rule(_WRITES)
def _write(call: Application) -> Outputs:
    indices, given = _indices_of(call), call.given
    base, source = indices.table, given.get("values", given.get("source", given.get("src")))
    if source is None or source.owners is None:
        if base.owners is None and isinstance(indices, _Along):  # As one_hot does.
            return [pooled(indices.askers(0), indices.axes)]
        return [base.owners]  # Rows stay their samples' if constants are written into them.
    owners = indices.take_uniform(source.owners) if isinstance(indices, _Along) else source.owners
    adds = call.name in _ADDITIONS.split() or given.get("accumulate") or given.get("reduce")
    before = nobody(*[1] * len(base.shape)) if base.owners is None else base.owners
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
    return []


@rule("masked_scatter")
def _masked_scatter(call: Application) -> Outputs:
    """Follow features that are put among a sample's tokens, as those of its images are."""
    base, source = call.given["self"], call.given["source"]
    return [base.owners] if source.owners is None else []


@rule("pack_padded_sequence")
def _pack(call: Application) -> Outputs:
    data, lengths = call.operands
    if data.owners is None:
        return []
    owners = data.owners.expand(*data.shape[:2], *data.owners.shape[2:])
    owners = owners.transpose(0, 1) if call.given["batch_first"] else owners
    return [owners[torch.arange(len(owners), device="cpu")[:, None] < lengths.values()]]


@rule("embedding_bag embedding_bag_forward_only")
def _bags(call: Application) -> Outputs:
    indices, count = call.given["indices"], call.shapes[0][0]
    if indices.owners is None:
        return []
    owners = indices.owners.expand(indices.shape)
    starts = call.given["offsets"].values()[:count]
    bags = torch.bucketize(torch.arange(len(owners), device="cpu"), starts, right=True) - 1
    found = nobody(count).scatter_reduce_(0, bags, owners, "amax")
    return [found[:, None]] if found[bags].equal(owners) else []
