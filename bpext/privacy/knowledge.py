"""What the check knows of a tensor. It is kept on the storage, so that views need no rules."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from bpext.core.torch_api import has_memory
from bpext.core.watch.memory import Memory, Place, varying_axes
from bpext.core.watch.rules import Mixed, pooled
from bpext.errors import PrivacyError

#: How many results each of the caches keeps. A model needs some dozens for each batch size.
CACHED = 8192
#: The powers of the batch size in a number that does not depend on it.
UNSCALED = frozenset([0.0])
PAD_ALIKE = (
    "Pad to a fixed length. If no example's loss or gradient depends on another's length, as under "
    "a correct mask, pass padding_is_masked=True."
)
_NOTE = "_bpext_knowledge"


def refuse(cause: str, way_out: str) -> NoReturn:
    raise PrivacyError(f"{cause}, so clipping does not bound an example's influence. {way_out}")


@dataclass(eq=False)
class Run:
    """What the draws for one model have in common.

    Attributes:
        padding_is_masked: The user vouches that padding to the longest changes no gradient.
        numbers_ignore_batch_size: The user vouches that a number which changes is a schedule.
        numbers: What `numbers.py` remembers of each place in the code.
        open_epochs: The iterations over the loader that have not ended.
        claim: Gives a backward pass of a piece the extension that clips it.
    """

    model: nn.Module
    batch_dim: int
    padding_is_masked: bool = False
    numbers_ignore_batch_size: bool = False
    numbers: dict[Hashable, Any] = field(default_factory=dict)
    open_epochs: set[int] = field(default_factory=set)
    claim: Any = None


class Draw(NamedTuple):
    """One sample of the data set. An empty one has a spare example, which counts as zero."""

    epoch: int
    number: int
    size: int
    is_empty: bool


@dataclass(eq=False)
class Piece:
    """A batch that the loop is given: a draw, or some of its examples.

    Attributes:
        places: Those of its examples in the draw.
        shows_size: The script can know how many they are: it has read a length, or got a list.
        has_unproved_numbers: It has then used Python numbers that no other size has been seen with.
        escape: How values of the data have reached Python, which may have carried them anywhere.
        is_logged: They were read as numbers, and nothing has been decided or cut since.
        sizes: The lengths that each function and each line of code has read, by their kind.
        last_sizes: Those of the last read, which a view may then take for its shape.
        packed_length: That of the last tensor that was packed into a `PackedSequence`.
        visits: How often each place in the code has used a number.
    """

    run: Run
    draw: Draw
    places: frozenset[int]
    size: int
    shows_size: bool = False
    has_unproved_numbers: bool = False
    is_spent: bool = False
    escape: str = ""
    is_logged: bool = False
    sizes: dict[Hashable, set[int]] = field(default_factory=dict)
    last_sizes: set[int] = field(default_factory=set)
    packed_length: int = 0
    visits: dict[Hashable, int] = field(default_factory=dict)

    @functools.cached_property
    def state_names(self) -> dict[int, str]:
        """The names of the model's parameters and buffers, by the `id` of their storages."""
        named = *self.run.model.named_parameters(), *self.run.model.named_buffers()
        return {id(x.untyped_storage()): name for name, x in named if has_memory(x)}


class Owners:
    """The owners of a tensor, as `watch/memory.py` defines them. Equal ones are one object.

    Attributes:
        axes: Those along which they change.
        shares: The proportions in which nobody, and then each example, owns the numbers.
        present: The examples that own any, counted from 1.
    """

    def __init__(self, ids: Tensor) -> None:
        self.ids, self.axes = ids, varying_axes(ids)
        counts = ids.flatten().bincount().tolist()
        self.shares = tuple(count // math.gcd(*counts) for count in counts)
        self.present = frozenset(owner for owner, count in enumerate(counts) if owner and count)

    def is_in_order(self, examples: int) -> bool:
        """Tell whether slice n is example n."""
        ids = self.ids.flatten()
        return len(ids) == examples and ids.equal(torch.arange(1, examples + 1).to(ids))

    def is_even(self, examples: int) -> bool:
        """Tell whether all examples own equally many numbers, N times a constant in all."""
        has_equal_shares = len(self.present) == examples and len(set(self.shares[1:])) == 1
        return has_equal_shares and self.shares[0] % examples == 0


_interned: weakref.WeakValueDictionary[Hashable, Owners] = weakref.WeakValueDictionary()


def interned(ids: Tensor) -> Owners | None:
    """Return the one object for these owners, or `None` if nobody owns anything."""
    ids = ids.to(torch.int32).contiguous()
    key = ids.shape, ids.numpy().tobytes()
    if (found := _interned.get(key)) is None:
        if not ids.any():
            return None
        found = _interned[key] = Owners(ids.clone())
    return found


class Known(NamedTuple):
    """A tensor that the data went into: with owners, or a total, or else mixed.

    Attributes:
        is_total: Each number is a sum of terms that have one owner each.
        cause: Of a mixed tensor: what has mixed it.
        powers: The tensor is the examples' own numbers times N to one of these.
        is_routed: The data has chosen which rows there are, or their order.
        steps: The operations that only some examples went through, each with those examples.
        question: Of `mask.any()` or `mask.all()`: the answer on no data, and the mask's storage.
    """

    piece: Piece
    owners: Owners | None = None
    is_total: bool = False
    cause: str = ""
    powers: frozenset[float] = UNSCALED
    is_routed: bool = False
    steps: frozenset[tuple[Hashable, frozenset[int]]] = frozenset()
    question: tuple[bool, int] | None = None


def lasting(piece: Piece, cause: str) -> Known:
    """Return a mixture for a tensor that a model keeps, without a reference to that model.

    The garbage collector does not find a cycle that leads through a storage.
    """
    run = Run(nn.Module(), piece.run.batch_dim, claim=lambda *_: None)
    past = Piece(run, piece.draw, piece.places, piece.size, is_spent=True)
    past.state_names = piece.state_names
    return Known(past, cause=cause)


class _Note(NamedTuple):
    known: Known
    memory: Memory | None
    place: Place


def is_private(x: Tensor) -> bool:
    return has_memory(x) and isinstance(getattr(x.untyped_storage(), _NOTE, None), _Note)


def is_random(x: Tensor) -> bool:
    """Tell whether a public tensor is drawn alike for each row, so that its rows may differ."""
    return has_memory(x) and getattr(x.untyped_storage(), _NOTE, None) is True


def note_public(x: Tensor, random: bool) -> None:
    if has_memory(x):
        setattr(x.untyped_storage(), _NOTE, random)


def read(x: Tensor) -> Known | None:
    """Return what is known of a tensor, or `None` if it is public."""
    note = getattr(x.untyped_storage(), _NOTE, None) if has_memory(x) else None
    if not isinstance(note, _Note) or not x.numel():
        return None
    known, memory, written = note
    if known.cause or (place := Place.of(x)) == written:
        return known
    if memory is None:
        if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride())):
            return Known(known.piece, cause="a total of the batch is handed to its rows")
        return known
    try:
        owners = _seen(memory, place)
    except LookupError:
        return Known(known.piece, cause="a view combines the bytes of several examples")
    if known.is_routed and known.owners and (not owners or owners.shares != known.owners.shares):
        return Known(known.piece, cause="rows that the data has picked or sorted are cut off")
    return None if owners is None else known._replace(owners=owners)


def write(x: Tensor, known: Known, in_place: bool = False) -> None:
    """Note what a tensor holds. In place, the rest of its storage stays what it was."""
    storage, place, below = x.untyped_storage(), Place.of(x), None
    earlier = getattr(storage, _NOTE, None)
    if in_place and isinstance(earlier, _Note) and not fills_storage(x):
        known, below = _beside(known, earlier.known), earlier.memory
    memory = None
    if known.owners is not None:
        try:
            memory = _written(place, known.owners, below)
        except LookupError:
            known = Known(known.piece, cause="several examples are written to one place")
    setattr(storage, _NOTE, _Note(known, memory, place))


def fills_storage(x: Tensor) -> bool:
    return x.numel() * x.element_size() >= x.untyped_storage().nbytes()


def _beside(known: Known, earlier: Known) -> Known:
    """Return what holds for a storage of which one part is written."""
    if known.cause or earlier.cause:
        return known if known.cause else earlier
    powers = known.powers & earlier.powers
    if known.piece is not earlier.piece or known.is_total != earlier.is_total or not powers:
        return Known(known.piece, cause="one tensor holds parts that do not go together")
    is_routed = known.is_routed or earlier.is_routed
    return known._replace(powers=powers, is_routed=is_routed, steps=known.steps | earlier.steps)


@functools.lru_cache(CACHED)
def _written(place: Place, owners: Owners, earlier: Memory | None) -> Memory:
    return Memory(place, owners.ids, earlier)


@functools.lru_cache(CACHED)
def _seen(memory: Memory, place: Place) -> Owners | None:
    """Read a view. Constants among the numbers of one example's row count as that example's."""
    ids = memory.read(place)
    for axis in reversed(varying_axes(ids)):
        with suppress(Mixed):
            if len(varying_axes(ids)) > 1 and (rows := pooled(ids, [axis])) is not None:
                ids = rows
    return interned(ids)
