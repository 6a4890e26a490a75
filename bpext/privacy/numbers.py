"""Tell whether a Python number follows the batch's size N, and with which power.

Python does not show where a number came from. So each place in the code is compared with the last
step of another size. Until there is one, a number is taken for N if its own line has just read N.
"""

from __future__ import annotations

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


class _Sight(NamedTuple):
    """A number that a place has used, and its powers if an earlier size has proved them."""

    size: int
    value: float
    powers: frozenset[float] | None


def users_frame() -> FrameType:
    """Return the innermost frame that is neither PyTorch's nor ours."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return frame


def note_sizes(piece: Piece, frame: FrameType, counts: set[int], others: set[int]) -> None:
    """Note that a line has read lengths that count the examples, and `others` that do not."""
    line = frame.f_code, frame.f_lineno
    piece.sizes.setdefault((line, True), set()).update(counts)
    piece.sizes.setdefault((line, False), set()).update(others)


def powers_of(piece: Piece, value: float) -> frozenset[float]:
    """Return the powers of N that `value` may be a multiple of; none if it is another function."""
    frame, value = users_frame(), abs(value)
    place = frame.f_code, frame.f_lasti
    visit = piece.visits[place] = piece.visits.get(place, 0) + 1
    earlier: _Sight | None = piece.run.numbers.get((place, visit))
    proved = None if earlier is None else _compared(earlier, piece.size, value)
    piece.run.numbers[place, visit] = _Sight(piece.size, value, proved)
    if proved is not None:
        return proved
    if (power := _on_its_line(piece, (frame.f_code, frame.f_lineno), value)) is not None:
        return frozenset([power])
    return UNSCALED.union(power for power in (1.0, -1.0) if _is_whole(value**power / piece.size))


def _compared(earlier: _Sight, size: int, value: float) -> frozenset[float] | None:
    if size == earlier.size:
        return earlier.powers if value == earlier.value else None
    if value == earlier.value:
        return UNSCALED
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


def _on_its_line(piece: Piece, line: Hashable, value: float) -> float | None:
    def power_in(is_count: bool) -> float | None:
        sizes = [x for x in piece.sizes.get((line, is_count), ()) if x]
        return next((k for k in _POWERS for x in sizes if math.isclose(value, x**k)), None)

    if piece.size < _SMALLEST_TELLING or power_in(False) is not None:
        return None
    return power_in(True)


def _is_whole(number: float) -> bool:
    return 0.5 < number < 2**31 and math.isclose(number, round(number))
