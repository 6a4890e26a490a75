"""Collate a batch so that each row is known to hold one example, and nothing of the others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from bpext.privacy.knowledge import PAD_ALIKE, refuse
from bpext.utils.generators import host_streams

#: Each tensor of a batch, with its owners.
Owned = list[tuple[Tensor, Tensor]]
_KEEP_ORDER = "Let it keep the order of the examples, and compute each one's rows from it alone."


class Collated(NamedTuple):
    """A batch. `shows_size`: it may have an item for each example, which Python can count."""

    batch: Any
    owned: Owned
    shows_size: bool


@dataclass
class Collation:
    """A user's collate function, checked against what it makes of each example alone.

    Attributes:
        batch_dim: The axis of the examples in all but vectors.
        padding_is_masked: The user vouches that padding to the longest changes no gradient.
    """

    collate: Callable[[list[Any]], Any]
    batch_dim: int
    padding_is_masked: bool

    def __call__(self, examples: list[Any]) -> Collated:
        alone, walk = None, _Walk(self, len(examples))
        if self.collate is default_collate or len(examples) == 1:
            whole = self.collate(examples)
        else:
            try:
                alone = [self.collate([example]) for example in copy.deepcopy(examples)]
            except Exception as error:
                self.collate(examples)  # A fault that has nothing to do with the check shows here.
                cause = f"The collate function cannot be checked on an example alone ({error!r})"
                refuse(cause, "Let it take any one example, and filter the data set beforehand.")
            streams = _streams()
            whole = self.collate(examples)
            walk.is_random = streams != _streams()
        batch = walk.visit(whole, alone, "batch")
        return Collated(batch, walk.owned, walk.shows_size)


def _streams() -> object:
    return host_streams(), bytes(torch.get_rng_state().numpy())


@dataclass
class _Walk:
    """One walk through a batch, beside the batches of its single examples if there are any."""

    collation: Collation
    size: int
    owned: Owned = field(default_factory=list)
    is_random: bool = False
    shows_size: bool = False

    def visit(self, whole: Any, alone: Sequence[Any] | None, path: str) -> Any:
        def part(key: Any, get: Callable[[Any, Any], Any] = lambda x, key: x[key]) -> Any:
            parts = None if alone is None else [get(one, key) for one in alone]
            return self.visit(get(whole, key), parts, f"{path}[{key!r}]")

        if isinstance(whole, Tensor):
            return self._tensor(whole, alone, path)
        if whole is None or isinstance(whole, (str, bytes)):
            self.shows_size |= whole is not None
            return whole
        if isinstance(whole, Mapping):
            twin = copy.copy(whole) if isinstance(whole, MutableMapping) else {}
            twin.update({key: part(key) for key in whole})
            return twin
        if is_dataclass(whole) and not isinstance(whole, type):
            record = copy.copy(whole)
            for one in fields(whole):
                object.__setattr__(record, one.name, part(one.name, getattr))
            return record
        if isinstance(whole, (tuple, list)):
            if alone is None or all(len(one) == len(whole) for one in alone):
                items = list(map(part, range(len(whole))))
            else:  # It lists the examples.
                self.shows_size = True
                items = [self._example(x, n, path) for n, one in enumerate(alone) for x in one]
            return type(whole)(*items) if hasattr(whole, "_fields") else type(whole)(items)
        is_number = alone is not None and isinstance(whole, (int, float))
        is_constant = is_number and all(type(x) is type(whole) and x == whole for x in alone or ())
        if self.size > 1 and not is_constant:
            cause = f"{path} is of type {type(whole).__name__}, in which data cannot be followed"
            refuse(cause, "Let the collate function return tensors, in tuples, lists or dicts.")
        return whole

    def _example(self, value: Any, number: int, path: str) -> Any:
        """Return an item of a list that has one for each example."""
        walk = _Walk(self.collation, 1)
        found = walk.visit(value, None, path)
        if not walk.owned and not isinstance(value, (str, bytes, type(None))):
            cause = f"{path} lists values of type {type(value).__name__}, which cannot be followed"
            refuse(cause, "Let the collate function return them as a tensor.")
        self.owned += [(x, ids * (number + 1)) for x, ids in walk.owned]
        return found

    def _tensor(self, whole: Tensor, alone: Sequence[Tensor] | None, path: str) -> Tensor:
        if self.size == 1:  # It may be the data set's own memory.
            return self._own(whole.clone(), torch.ones([1] * whole.ndim))
        if alone is None:
            return self._own(whole, _along(torch.arange(self.size), 0, whole.ndim))
        if all(one.shape == whole.shape and _agree(one, whole) for one in alone):
            return whole  # A constant.
        axes = dict.fromkeys([min(self.collation.batch_dim, whole.ndim - 1), *range(whole.ndim)])
        for axis in axes if all(one.ndim == whole.ndim > 0 for one in alone) else ():
            lengths = torch.tensor([one.shape[axis] for one in alone])
            if lengths.sum() == whole.shape[axis]:
                return self._joined(whole, alone, axis, lengths, path)
        refuse(f"The collate function makes {path} of several examples", _KEEP_ORDER)

    def _joined(
        self, whole: Tensor, alone: Sequence[Tensor], axis: int, lengths: Tensor, path: str
    ) -> Tensor:
        is_padded = len({one.shape[:axis] + one.shape[axis + 1 :] for one in (whole, *alone)}) > 1
        if is_padded and not self.collation.padding_is_masked:
            cause = f"The collate function pads {path} to a length that one example sets for all"
            refuse(cause, PAD_ALIKE)
        in_blocks = torch.arange(self.size).repeat_interleave(lengths)
        # All first rows may come before all second ones, as the two answers of a pair do.
        in_turns = torch.arange(len(in_blocks)) % self.size
        for owners in in_blocks, in_turns:
            order = owners.argsort(stable=True)
            parts = whole.index_select(axis, order).split(lengths.tolist(), axis)
            if owners[order].equal(in_blocks) and all(map(_holds, parts, alone)):
                return self._own(whole.clone(), _along(owners, axis, whole.ndim))
        if not self.is_random or is_padded:
            refuse(f"In {path}, the collate function mixes or sorts the examples", _KEEP_ORDER)
        # What is random cannot be compared, so each example gets what was made of it alone.
        return self._own(torch.cat(list(alone), axis), _along(in_blocks, axis, whole.ndim))

    def _own(self, x: Tensor, ids: Tensor) -> Tensor:
        self.owned.append((x, ids))
        self.shows_size |= ids.numel() == 1
        return x


def _along(examples: Tensor, axis: int, rank: int) -> Tensor:
    return (examples + 1).view([-1 if other == axis else 1 for other in range(rank)])


def _holds(padded: Tensor, alone: Tensor) -> bool:
    """Tell whether rows are an example's own, with one value as padding before or after them."""
    if padded.shape == alone.shape:
        return _agree(padded, alone)
    if any(own > size for own, size in zip(alone.shape, padded.shape)):
        return False
    after = [slice(own) for own in alone.shape]
    before = [slice(size - own, size) for own, size in zip(alone.shape, padded.shape)]
    return any(_agree(padded[tuple(window)], alone) for window in (after, before))


def _agree(first: Tensor, second: Tensor) -> bool:
    if first.dtype is not second.dtype:
        return False
    if not first.is_floating_point():
        return torch.equal(first, second)
    rounding = 16 * torch.finfo(first.dtype).eps
    return torch.equal(first, second) or torch.allclose(first, second, rounding, rounding, True)
