"""Which sample owns each slice of a tensor."""

from __future__ import annotations

import functools
import math
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from bpext.core.graph.guards import Entries, ask, pinned, with_sizes
from bpext.core.kernels.runs import Runs, gathered, with_zero_row
from bpext.utils.constants import constant

NOBODY = -1
_CPU = torch.device("cpu")
Function = TypeVar("Function", bound=Callable[..., Any])


class Owners(tuple[int, ...]):
    """Owners that were computed as a tensor. What is asked of them again and again is kept.

    Scattered rows have other owners in every step, so no cache by value would spare that work.
    """

    @classmethod
    def of(cls, values: Tensor | Iterable[int]) -> Owners:
        if type(values := pinned(values)) is cls:
            return values
        if not isinstance(values, Tensor):
            return cls(values)
        owners = cls((values := values.to(_CPU)).tolist())
        owners._buffer = array("q", bytes(8 * len(owners)))
        owners.ids.copy_(values)
        return owners

    @property
    def ids(self) -> Tensor:
        """A plan holds its owners and no tensor, so this is a view of their buffer."""
        return torch.frombuffer(self._buffer, dtype=torch.long) if self else constant((), _CPU)

    @functools.cached_property
    def _buffer(self) -> array[int]:
        return array("q", self)

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


@functools.lru_cache(maxsize=64)
def _regular_owners(samples: int, inner: int, size: int) -> Owners:
    return Owners([index // inner % samples for index in range(size)])


def _on(owners: tuple[int, ...], device: torch.device) -> Tensor:
    return Owners.of(owners).ids if str(device) == "cpu" else constant(owners, device)


def of_any_owners(function: Function) -> Function:
    """Decorate a function of layouts, which a plan then calls again for other owners."""

    @functools.wraps(function)
    def derived(*arguments: Any) -> Any:
        symbol = _symbol_in(arguments)
        return (
            function(*arguments) if symbol is None else symbol.guards.derive(function, *arguments)
        )

    return cast(Function, derived)


def _symbol_in(values: tuple[Any, ...]) -> Entries | None:
    for value in values:
        found = _symbol_in(value) if type(value) is tuple else getattr(value, "owners", None)
        if type(found) is Entries:
            return found
    return None


def _present(owners: tuple[int, ...], _: None) -> frozenset[int]:
    if owners and NOBODY != owners[0] != owners[-1] != NOBODY:
        return frozenset([0, 1])
    found = frozenset(owners) - {NOBODY}
    return found if len(found) < 2 else frozenset([0, 1])


def _has_length(owners: tuple[int, ...], length: int) -> bool:
    return len(owners) == length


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
        """Give all but the axis the sizes of a step, for `guards.with_sizes`."""
        owners = None if self.owners is None else change(self.owners)
        return Layout(change(self.samples), self.axis, change(self.inner), owners)

    def owner_list(self, size: int) -> tuple[int, ...]:
        if self.owners is not None:
            return Owners.of(self.owners)
        return _regular_owners(int(self.samples), int(self.inner), int(size))

    def owner_vector(self, size: int) -> Tensor:
        return self.on_axis(0).owner_tensor([size], _CPU)

    def owner_tensor(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Return the owners, shaped to broadcast against a tensor of `shape`."""
        size = int(shape[self.axis])
        if self.owners is None:
            owners = torch.arange(size, device=device) // int(self.inner) % int(self.samples)
        else:
            owners = _on(self.owners, device)
        return owners.view(size, *[1] * (len(shape) - self.axis - 1))

    def is_plain(self, shape: Sequence[int]) -> bool:
        """Tell whether slice n is sample n, and there are no others."""
        return self.owners is None and shape[self.axis] == self.samples

    def is_leading(self, shape: Sequence[int]) -> bool:
        return self.axis == 0 and self.is_plain(shape)

    def has_gaps(self) -> bool:
        return self.owners is not None and ask(operator.contains, self.owners, NOBODY)

    def present(self) -> set[int]:
        """Return the samples that own a slice. Two stand for any larger number."""
        if self.owners is None:
            return {0} if self.samples == 1 else {0, 1}
        return set(ask(_present, self.owners))

    def lone_owner(self) -> int | None:
        """Return the sample that owns every slice, if there is one."""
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
        return gathered(with_zero_row(tensor, axis), self.runs().places(), axis)

    def runs(self) -> Runs:
        """Return the runs of slices with one owner. The layout must have `owners`."""
        return _runs(self.owners, self.samples)

    def describe(self, shape: Sequence[int]) -> str:
        kind = "ragged " if self.owners is not None else "" if self.is_plain(shape) else "folded "
        return f"{kind}axis {self.axis} of {list(shape)}"


class Groups(NamedTuple):
    """Owners that vary along several `axes`, as those of packed tokens do.

    `owners` lists them in row-major order, for the `sizes` of those axes.
    """

    samples: int
    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    owners: tuple[int, ...]

    @property
    def axis(self) -> int:
        """The last one."""
        return max(self.axes)

    def resized(self, change: Callable[[Any], Any]) -> Groups:
        return self._replace(samples=change(self.samples), owners=change(self.owners))

    def ids(self) -> Tensor:
        return _on(self.owners, _CPU).view(self.sizes)

    def owner_tensor(self, shape: Sequence[int], device: torch.device) -> Tensor:
        ids = _on(self.owners, device).view(*self.sizes, *[1] * (len(shape) - len(self.axes)))
        return ids.movedim(tuple(range(len(self.axes))), self.axes)

    def has_gaps(self) -> bool:
        return ask(operator.contains, self.owners, NOBODY)

    def present(self) -> set[int]:
        return set(ask(_present, self.owners))

    def lone_owner(self) -> None:
        return None

    def describe(self, shape: Sequence[int]) -> str:
        return f"groups along axes {sorted(self.axes)} of {list(shape)}"


Held = TypeVar("Held", Layout, Layout | Groups)


def from_ids(samples: int, axes: Sequence[int], ids: Tensor) -> Layout | Groups:
    """Make a layout of the owners along `axes`, less the axes along which they are constant."""
    kept = list(axes)
    for number in reversed(range(ids.ndim)):
        size = ids.shape[number]
        is_constant = size == 1 or (size < ids.numel() and (ids == ids.narrow(number, 0, 1)).all())
        if len(kept) > 1 and is_constant:
            ids = ids.select(number, 0)
            del kept[number]
    owners = Owners.of(ids.flatten())
    if len(kept) == 1:
        return from_owners(samples, kept[0], owners)
    return Groups(samples, tuple(kept), tuple(ids.shape), owners)


def _reshaped_ids(layout: Layout | Groups, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Return the owners along the leading axes of `new`. They are constant along the others."""
    old, new = tuple(map(int, old)), tuple(map(int, new))
    tails = {math.prod(new[count:]): count for count in range(len(new), 0, -1)}
    count = next(n for n in range(layout.axis + 1, len(old) + 1) if math.prod(old[n:]) in tails)
    ids = layout.owner_tensor(old[:count], _CPU).expand(old[:count])
    return ids.reshape(new[: tails[math.prod(old[count:])]])


@of_any_owners
def regrouped(
    layout: Layout | Groups, old: Sequence[int], new: Sequence[int]
) -> Layout | Groups | None:
    """Reshape owners that may lie on several axes, before or afterwards."""
    if not new or not math.prod(old):
        return None
    found: Layout | Groups = _regrouped(*with_sizes((layout, tuple(old), tuple(new)), pinned))
    return found._replace(samples=layout.samples)


@functools.lru_cache(maxsize=32)
def _regrouped(layout: Layout | Groups, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """Regroup once, since every layer of a model folds the same tokens in the same way."""
    ids = _reshaped_ids(layout, old, new)
    return from_ids(layout.samples, range(ids.ndim), ids)


@functools.lru_cache(maxsize=64)
def _runs(owners: tuple[int, ...], samples: int) -> Runs:
    with torch.inference_mode(False):
        return Runs(_on(owners, _CPU), samples)


def from_owners(samples: int, axis: int, owners: Sequence[int] | Tensor) -> Layout:
    """Return the layout with these owners, in its regular form if it has one."""
    owners = Owners.of(owners)
    in_order = owners and owners[0] == 0 and owners[-1] == samples - 1
    inner = in_order and (owners.index(1) if 1 in owners else len(owners))
    if inner and len(owners) % (samples * inner) == 0:
        regular = Layout(samples, axis, inner)
        if regular.owner_list(len(owners)) == owners:
            return regular
    return Layout(samples, axis, 1, owners)


def whole(samples: int, owner: int, shape: Sequence[int], axis: int = 0) -> Layout | None:
    """Return the layout of a tensor that belongs to a single sample, or to `NOBODY`."""
    if not shape:
        return None
    if samples == 1 and owner == 0 and shape[axis]:
        return Layout(1, axis, shape[axis])
    return Layout(samples, axis, 1, (owner,) * shape[axis])


@of_any_owners
def merge(first: Held, second: Held, shape: Sequence[int]) -> Held | None:
    """Return the layout that agrees with both, if there is one."""
    if first == second:
        return first
    if first.samples != second.samples:
        return None
    if type(first) is type(second) is Layout and first.axis != second.axis:
        some, others = first.present(), second.present()
        if not some or not others:
            return first if some else second
        return whole(first.samples, some.pop(), shape) if len(some | others) == 1 else None
    ours, theirs = first.owner_tensor(shape, _CPU), second.owner_tensor(shape, _CPU)
    if ((ours != theirs) & (torch.minimum(ours, theirs) != NOBODY)).any():
        return None
    ids = torch.maximum(ours, theirs)
    return cast(Held, from_ids(first.samples, range(len(shape) - ids.ndim, len(shape)), ids))


def put(layout: Layout, places: Tensor | Sequence[int], axis: int, size: int) -> Layout | None:
    """Return the layout of an axis of `size`, at whose `places` the slices of `layout` lie."""
    places = torch.as_tensor(places, dtype=torch.long, device=_CPU) % max(int(size), 1)
    owners = layout.owner_vector(len(places))
    found = owners.new_full([int(size)], NOBODY).scatter_reduce_(0, places, owners, "amax")
    is_pure = ((found[places] == owners) | (owners == NOBODY)).all()
    return from_owners(layout.samples, axis, found) if is_pure else None


@of_any_owners
def cut(layout: Layout, sizes: tuple[int, ...]) -> list[Layout]:
    """Return the layouts of consecutive pieces of the samples' axis."""
    owners, ends = layout.owner_list(sum(sizes)), pairwise([0, *accumulate(sizes)])
    return [from_owners(layout.samples, layout.axis, owners[start:stop]) for start, stop in ends]


@of_any_owners
def joined(pieces: tuple[Layout | None, ...], sizes: tuple[int, ...]) -> Layout:
    """Undo `cut`. A piece without a layout belongs to `NOBODY`."""
    samples, axis, *_ = next(filter(None, pieces))
    lists = (x.owner_list(size) if x else [NOBODY] * size for x, size in zip(pieces, sizes))
    return from_owners(samples, axis, [*chain.from_iterable(lists)])


def completed(layout: Layout) -> Layout:
    """Give back the rows of a plain batch that happened to get no gradient."""
    owners = layout.owners
    if owners is None or not ask(_has_length, owners, layout.samples) or len(layout.present()) < 2:
        return layout
    moved = [owner for index, owner in enumerate(owners) if owner not in (index, NOBODY)]
    return layout if moved else Layout(layout.samples, layout.axis)


@of_any_owners
def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    """Return the layout after a row-major reshape, unless the samples end up on several axes."""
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
            each, times = int(after // trailing), int(span // (size * after))
            if each == times == 1:
                return from_owners(layout.samples, axis, layout.owners)
            repeated = _on(layout.owners, _CPU).repeat_interleave(each)
            return from_owners(layout.samples, axis, repeated.repeat(times))
        trailing = span
    if layout.owners is None or not new:
        return None
    return next(iter(layouts_of(_reshaped_ids(layout, old, new), layout.samples)), None)


def layouts_of(owners: Tensor, samples: int) -> list[Layout]:
    """List every layout that fits a tensor of elementwise owners."""
    found = []
    for axis, size in enumerate(owners.shape):
        slices = owners.movedim(axis, 0).reshape(size, -1)
        highest = slices.amax(1, keepdim=True)
        if ((slices == highest) | (slices == NOBODY)).all():
            found.append(from_owners(samples, axis, highest.flatten()))
    return found
