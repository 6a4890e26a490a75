"""Tell whether a Python number follows the batch's size N, and with which power.

Python does not show where a number came from, so once a script has learnt N, any number may be made
of it. Each place in the code is compared with its last step: the number has stayed, or is a power
of N, or is refused. Until the size has changed, it is taken for N if its own line has just read N,
and the optimiser can still undo the updates.
"""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Hashable
from types import FrameType
from typing import NamedTuple

from bpext.privacy.knowledge import UNSCALED, Piece

_POWERS = 1.0, -1.0, 0.5, -0.5, 2.0, -2.0
#: Small batch sizes equal too many constants for a first sight to tell.
_SMALLEST_TELLING = 5
_OURS = "torch.", "bpext."


class Size(enum.Enum):
    """What a length counts."""

    EXAMPLES = enum.auto()  # N times a constant.
    UNEVEN = enum.auto()  # Rows of which the data decides how many there are.
    OTHER = enum.auto()


class _Sight(NamedTuple):
    """A number that a place has used, with the powers that a step of another size has proved."""

    size: int
    value: float
    powers: frozenset[float] | None


def users_frame() -> FrameType:
    """Return the innermost frame that is neither PyTorch's nor ours."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def note_size(piece: Piece, frame: FrameType, size: int, kind: Size) -> None:
    """Note that a line has read a length of a private tensor."""
    on_line = piece.sizes.setdefault((frame.f_code, frame.f_lineno, kind), set())
    on_line.add(size)
    if kind is Size.EXAMPLES:
        piece.last_sizes = on_line
    if kind is not Size.OTHER:
        piece.shows_size = True
    piece.sizes.setdefault((frame.f_code, kind), set()).add(size)


def powers_of(piece: Piece, value: float, divides_total: bool = False) -> frozenset[float]:
    """Return the powers of N that `value` may be a multiple of; none if it is another function."""
    frame, value = users_frame(), abs(value)
    place = frame.f_code, frame.f_lasti
    visit = piece.visits[place] = piece.visits.get(place, 0) + 1
    earlier: _Sight | None = piece.run.numbers.get((place, visit))
    powers = None if earlier is None else _compared(earlier, piece, frame, value)
    piece.run.numbers[place, visit] = _Sight(piece.size, value, powers)
    if powers is not None:
        return powers
    piece.has_unproved_numbers |= piece.shows_size
    line = frame.f_code, frame.f_lineno
    if _power_among(piece, (*line, Size.OTHER), value) is None:
        if value in piece.sizes.get((*line[: 1 if divides_total else 2], Size.UNEVEN), ()):
            return frozenset()
        power = _power_among(piece, (*line, Size.EXAMPLES), value)
        if power is not None and piece.size >= _SMALLEST_TELLING:
            return frozenset([power])
    return UNSCALED.union(power for power in (1.0, -1.0) if _is_whole(value**power / piece.size))


def _compared(
    earlier: _Sight, piece: Piece, frame: FrameType, value: float
) -> frozenset[float] | None:
    if value == earlier.value:
        return earlier.powers if piece.size == earlier.size else UNSCALED
    if not piece.shows_size:
        return UNSCALED
    is_vouched = piece.run.numbers_ignore_batch_size
    # A schedule may change as N happens to. That is no power if the number has stayed while N
    # changed, or if it is vouched for and its function does not read N.
    may_be_power = not is_vouched or (frame.f_code, Size.EXAMPLES) in piece.sizes
    if may_be_power and earlier.powers != UNSCALED:
        for power in _POWERS:
            if math.isclose(value / earlier.value, (piece.size / earlier.size) ** power):
                return frozenset([power])
    is_own_length = _power_among(piece, (frame.f_code, Size.OTHER), value) is not None
    has_counted_rows = (frame.f_code, Size.UNEVEN) in piece.sizes
    return UNSCALED if is_own_length or (is_vouched and not has_counted_rows) else frozenset()


def _power_among(piece: Piece, key: Hashable, value: float) -> float | None:
    sizes = piece.sizes.get(key, ())
    return next((k for k in _POWERS for x in sizes if x and math.isclose(value, x**k)), None)


def _is_whole(number: float) -> bool:
    return 0.5 < number < 2**31 and math.isclose(number, round(number))
