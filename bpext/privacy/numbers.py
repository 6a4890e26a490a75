"""Tell whether a Python number follows the batch's size N, and with which power.

Python does not show where a number came from. So each place in the code is compared with the last
step of another size. Until there is one, a number is taken for N if its own line has just read N.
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
    """A number that a place has used.

    Attributes:
        powers: Those that a step of another size has proved.
        is_scheduled: It has changed in a way that N does not explain, so any later match is chance.
    """

    size: int
    value: float
    powers: frozenset[float] | None = None
    is_scheduled: bool = False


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
    piece.sizes.setdefault((frame.f_code, kind), set()).add(size)


def powers_of(piece: Piece, value: float, divides_total: bool = False) -> frozenset[float]:
    """Return the powers of N that `value` may be a multiple of; none if it is another function."""
    frame, value = users_frame(), abs(value)
    place = frame.f_code, frame.f_lasti
    visit = piece.visits[place] = piece.visits.get(place, 0) + 1
    earlier: _Sight | None = piece.run.numbers.get((place, visit))
    sight = _Sight(piece.size, value)
    if earlier is not None and not earlier.is_scheduled:
        sight = sight._replace(powers=_compared(earlier, piece.size, value))
    if earlier is not None and sight.powers is None:
        sight = sight._replace(is_scheduled=earlier.is_scheduled or value != earlier.value)
    piece.run.numbers[place, visit] = sight
    if sight.powers is not None:
        return sight.powers
    if sight.is_scheduled and (frame.f_code, Size.UNEVEN) in piece.sizes:
        return frozenset()  # Its function has counted rows that the data has picked.
    line = frame.f_code, frame.f_lineno
    if _power_among(piece, (*line, Size.OTHER), value) is None:
        if value in piece.sizes.get((*line[: 1 if divides_total else 2], Size.UNEVEN), ()):
            return frozenset()
        power = _power_among(piece, (*line, Size.EXAMPLES), value)
        if power is not None and piece.size >= _SMALLEST_TELLING:
            return frozenset([power])
    return UNSCALED.union(power for power in (1.0, -1.0) if _is_whole(value**power / piece.size))


def _compared(earlier: _Sight, size: int, value: float) -> frozenset[float] | None:
    if size == earlier.size:
        return earlier.powers if value == earlier.value else None
    if value == earlier.value:
        return UNSCALED
    if earlier.powers == UNSCALED:  # It has stayed while N changed, as an epoch's weight does.
        return None
    for power in _POWERS:
        if math.isclose(value / earlier.value, (size / earlier.size) ** power):
            return frozenset([power])
    shifts = value - earlier.value, 1 / value - 1 / earlier.value
    is_shifted = min(size, earlier.size) >= _SMALLEST_TELLING and any(
        math.isclose(shift, size - earlier.size) for shift in shifts
    )
    return frozenset() if is_shifted and _is_near(value, size) else None


def _is_near(value: float, size: int) -> bool:
    """Tell N - 1 and N + 1 from a count of the steps, which may grow as the size happens to."""
    return any(math.isclose(abs(number - size), 1) for number in (value, 1 / value))


def _power_among(piece: Piece, key: Hashable, value: float) -> float | None:
    sizes = piece.sizes.get(key, ())
    return next((k for k in _POWERS for x in sizes if x and math.isclose(value, x**k)), None)


def _is_whole(number: float) -> bool:
    return 0.5 < number < 2**31 and math.isclose(number, round(number))
