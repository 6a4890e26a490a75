"""Which sample owns each slice of a tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.utils.constants import constant

NOBODY = -1


class Layout(NamedTuple):
    """Each slice along `axis` belongs to one of `samples` samples.

    Slice i belongs to `owners[i]`, which may be `NOBODY` where no gradient arrives. Without
    `owners` the layout is regular: it belongs to `i // inner % samples`.
    A tensor that has no layout is *shared* by the samples, and `None` stands for that.
    """

    samples: int
    axis: int
    inner: int = 1
    owners: tuple[int, ...] | None = None

    def on_axis(self, axis: int) -> Layout:
        return self if axis == self.axis else Layout(self.samples, axis, self.inner, self.owners)

    def resized(self, change: Callable[[Any], Any]) -> Layout:
        """For `guards.with_sizes`: of the numbers, these two follow the batch."""
        return Layout(change(self.samples), self.axis, change(self.inner), self.owners)

    def owner_list(self, size: int) -> tuple[int, ...]:
        if self.owners is not None:
            return self.owners
        inner, samples = int(self.inner), int(self.samples)
        return tuple([index // inner % samples for index in range(size)])

    def owner_tensor(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """The owners, shaped to broadcast against a tensor of `shape`."""
        size = int(shape[self.axis])
        if self.owners is None:
            owners = torch.arange(size, device=device) // int(self.inner) % int(self.samples)
        else:
            owners = constant(self.owners, device)
        return owners.view(size, *[1] * (len(shape) - self.axis - 1))

    def is_plain(self, shape: Sequence[int]) -> bool:
        """Whether slice n is sample n, and there are no others."""
        return self.owners is None and shape[self.axis] == self.samples

    def is_leading(self, shape: Sequence[int]) -> bool:
        return self.axis == 0 and self.is_plain(shape)

    def has_gaps(self) -> bool:
        return NOBODY in (self.owners or ())

    def present(self) -> set[int]:
        """The samples that own a slice. Two stand for all of a regular layout's, however many."""
        if self.owners is None:
            return {0} if self.samples == 1 else {0, 1}
        return set(self.owners) - {NOBODY}

    def lone_owner(self) -> int | None:
        """The sample that owns every slice, if there is one."""
        present = self.present()
        return present.pop() if len(present) == 1 and not self.has_gaps() else None

    def by_sample(self, tensor: Tensor, axis: int) -> Tensor:
        """Replace `axis` of `tensor` by two, [N, K]: the samples and the slices of each.

        Samples with fewer slices than others are padded with zeros.
        """
        if self.owners is None:
            shape = tensor.shape
            outer = shape[axis] // (self.samples * self.inner)
            if outer == 1:
                return tensor.view(*shape[:axis], self.samples, self.inner, *shape[axis + 1 :])
            split = tensor.unflatten(axis, (outer, self.samples, self.inner))
            return split.transpose(axis, axis + 1).flatten(axis + 1, axis + 2)
        places, most = _places_by_sample(self.owners, self.samples)
        zeros = tensor.new_zeros(*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
        gathered = torch.cat([tensor, zeros], axis).index_select(
            axis, constant(places, tensor.device)
        )
        return gathered.unflatten(axis, (self.samples, most))

    def describe(self, shape: Sequence[int]) -> str:
        kind = "ragged " if self.owners is not None else "" if self.is_plain(shape) else "folded "
        return f"{kind}axis {self.axis} of {list(shape)}"


@functools.lru_cache(maxsize=64)
def _places_by_sample(owners: tuple[int, ...], samples: int) -> tuple[tuple[int, ...], int]:
    """The slices of each sample in turn, padded with the index one past the last slice."""
    groups: list[list[int]] = [[] for _ in range(samples)]
    for index, owner in enumerate(owners):
        if owner != NOBODY:
            groups[owner].append(index)
    most = max(1, *map(len, groups))
    places = [index for group in groups for index in group + [len(owners)] * (most - len(group))]
    return tuple(places), most


def from_owners(samples: int, axis: int, owners: Sequence[int]) -> Layout:
    """Return the layout with these owners, in its regular form if it has one."""
    owners = tuple(owners)
    inner = owners.index(1) if 1 in owners else len(owners)
    if inner and owners[0] == 0 and len(owners) % (samples * inner) == 0:
        regular = Layout(samples, axis, inner)
        if regular.owner_list(len(owners)) == owners:
            return regular
    return Layout(samples, axis, 1, owners)


def whole(samples: int, owner: int, shape: Sequence[int], axis: int = 0) -> Layout | None:
    """The layout of a tensor that belongs to a single sample, or to `NOBODY`."""
    if not shape:
        return None
    if samples == 1 and owner == 0 and shape[axis]:
        return Layout(1, axis, shape[axis])
    return Layout(samples, axis, 1, (owner,) * shape[axis])


def merge(first: Layout, second: Layout, shape: Sequence[int]) -> Layout | None:
    """The layout that agrees with both, if there is one."""
    if first == second:
        return first
    if first.samples != second.samples:
        return None
    if first.axis == second.axis:
        size = shape[first.axis]
        pairs = list(zip(first.owner_list(size), second.owner_list(size)))
        if [a for a, b in pairs if a != b and NOBODY not in (a, b)]:
            return None
        return from_owners(first.samples, first.axis, [a if a > b else b for a, b in pairs])
    ours, theirs = first.present(), second.present()
    if not ours or not theirs:
        return first if ours else second
    return whole(first.samples, ours.pop(), shape) if len(ours | theirs) == 1 else None


def completed(layout: Layout) -> Layout:
    """Give back the rows of a plain batch that happened to get no gradient."""
    owners = layout.owners
    if owners is None or len(owners) != layout.samples or len(layout.present()) < 2:
        return layout
    moved = [owner for index, owner in enumerate(owners) if owner not in (index, NOBODY)]
    return layout if moved else Layout(layout.samples, layout.axis)


def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    """The layout after a row-major reshape, unless the samples end up on several axes."""
    size, after = old[layout.axis], math.prod(old[layout.axis + 1 :])
    if not math.prod(old):
        return whole(layout.samples, NOBODY, new)
    trailing = 1
    for axis in reversed(range(len(new))):
        span = trailing * new[axis]
        if layout.owners is None:
            run = layout.inner * after
            if run % trailing == 0 and span % (run * layout.samples) == 0:
                return Layout(layout.samples, axis, run // trailing)
        elif span % (size * after) == 0 and after % trailing == 0:
            repeated = [owner for owner in layout.owners for _ in range(after // trailing)]
            return from_owners(layout.samples, axis, repeated * (span // (size * after)))
        trailing = span
    return None if layout.owners is None else _split_ragged_axis(layout, old, new)


def _split_ragged_axis(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    owners = layout.owner_tensor(old, torch.device("cpu")).expand(*map(int, old))
    return next(iter(layouts_of(owners.reshape(tuple(map(int, new))), layout.samples)), None)


def layouts_of(owners: Tensor, samples: int) -> list[Layout]:
    """Every layout that fits a tensor of elementwise owners."""
    found = []
    for axis, size in enumerate(owners.shape):
        slices = owners.movedim(axis, 0).reshape(size, -1)
        highest = slices.amax(1, keepdim=True)
        if ((slices == highest) | (slices == NOBODY)).all():
            found.append(from_owners(samples, axis, highest.flatten().tolist()))
    return found
