"""Who owns the numbers in a storage, so that views, and writes through views, need no rules.

A tensor's *owners* are an integer tensor on the CPU that broadcasts to it. Each entry is a sample's
number plus one, or zero for nobody. Axes along which they do not change have length 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: Owners that take more entries than this are given up, rather than fill the host's memory.
MOST_ENTRIES = 2**24


class Place(NamedTuple):
    """Where a tensor's numbers lie.

    Attributes:
        region: The number of a stretch of memory, or -1 for one that no input went into.
        offset: In bytes, from the start of that.
    """

    region: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int

    @classmethod
    def of(cls, x: Tensor, region: int = -1, start: int = 0) -> Place:
        """Describe a tensor in a region that begins `start` bytes into its storage."""
        itemsize = x.element_size()
        offset = int(x.storage_offset()) * itemsize - start
        return cls(region, x.shape, x.stride(), offset, itemsize)

    @property
    def steps(self) -> list[int]:
        """The strides in bytes, and 0 for an axis of length 1."""
        pairs = zip(self.shape, self.strides)
        return [stride * self.itemsize if size > 1 else 0 for size, stride in pairs]

    @property
    def end(self) -> int:
        reach = sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides)])
        return self.offset + (reach + 1) * self.itemsize


def nobody(*shape: int) -> Tensor:
    if math.prod(shape) > MOST_ENTRIES:
        raise LookupError("too many owners")
    return torch.zeros(shape, dtype=torch.int32, device="cpu")


def counting(shape: Sequence[int], axis: int) -> Tensor:
    """Return the owners of a tensor whose slice n along `axis` is sample n."""
    ids = torch.arange(1, shape[axis] + 1, dtype=torch.int32, device="cpu")
    return ids.view([-1 if other == axis % len(shape) else 1 for other in range(len(shape))])


def varying_axes(owners: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(owners.shape) if size > 1]


def compact(owners: Tensor) -> Tensor:
    """Shorten the axes along which the owners do not change."""
    for axis in varying_axes(owners):
        first = owners.narrow(axis, 0, 1)
        if owners.equal(first.expand_as(owners)):
            owners = first
    return owners


def unexpanded(x: Tensor) -> Tensor:
    """Shorten the axes along which an expanded tensor only repeats its numbers."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


class _Table(NamedTuple):
    """The owner of each `grain` bytes of a region."""

    grain: int
    owners: Tensor

    def refined(self, grain: int, end: int) -> Tensor:
        """Return a copy with a finer grain, which reaches at least as far as `end`."""
        times = self.grain // grain
        found = nobody(max(len(self.owners) * times, -(-end // grain)))
        found[: len(self.owners) * times].view(-1, times).copy_(self.owners[:, None])
        return found


class Memory:
    """The owners in one region, after `owners` were written at `place` over what was `earlier`.

    Raises `LookupError` where they cannot be told.
    """

    def __init__(self, place: Place, owners: Tensor, earlier: Memory | None = None) -> None:
        self.place, self.owners = place, owners
        self._table: _Table | None = None
        self._is_all: bool = earlier is None or (earlier._is_all and earlier.place == place)
        if earlier is not None and not self._is_all:
            self._table = _written(earlier._tabulated(), place, owners)

    def _tabulated(self) -> _Table:
        if self._table is None:
            self._table = _written(_Table(0, nobody(0)), self.place, self.owners)
        return self._table

    def read(self, place: Place) -> Tensor:
        if place == self.place:
            return self.owners
        table, steps = self._tabulated(), place.steps
        if table.grain % place.itemsize:
            raise LookupError("one number is made of several owners' bytes")
        axes = _axes_across_grains(place, table.grain)
        addresses = nobody(*[size if n in axes else 1 for n, size in enumerate(place.shape)]).long()
        for axis in axes:
            addresses += (counting(place.shape, axis).long() - 1) * steps[axis]
        owners = table.refined(table.grain, place.end)
        return compact(owners[(addresses + place.offset) // table.grain])


def _axes_across_grains(place: Place, grain: int) -> list[int]:
    """Return the axes that are left once those are dropped which stay inside one grain."""
    steps = place.steps
    axes = sorted((axis for axis, step in enumerate(steps) if step), key=steps.__getitem__)
    for count in range(len(axes), 0, -1):
        unit = math.gcd(grain, *[steps[axis] for axis in axes[count:]])
        reach = sum((place.shape[axis] - 1) * steps[axis] for axis in axes[:count])
        if place.offset % unit + reach < unit:
            return axes[count:]
    return axes


def _written(table: _Table, place: Place, owners: Tensor) -> _Table:
    steps = place.steps
    # `run` bytes in a row have one owner. The `outer` axes repeat such runs.
    run = extent = place.itemsize
    outer: list[int] = []
    for axis in sorted(range(len(steps)), key=steps.__getitem__):
        is_uniform = owners.shape[axis] == 1
        if is_uniform and not steps[axis]:
            continue
        if steps[axis] < extent:
            raise LookupError("the slices overlap")
        if is_uniform and steps[axis] == run:
            run *= place.shape[axis]
        else:
            outer.append(axis)
        extent += (place.shape[axis] - 1) * steps[axis]
    grain = math.gcd(table.grain, run, place.offset, *[steps[axis] for axis in outer])
    found = table.refined(grain, place.end) if table.grain else nobody(-(-place.end // grain))
    shape = [size if axis in outer else 1 for axis, size in enumerate(place.shape)]
    strides = [step // grain for step in steps]
    window = found.as_strided([*shape, run // grain], [*strides, 1], place.offset // grain)
    window.copy_(owners[..., None])
    return _Table(grain, found)
