"""Cut an axis into pieces."""

from __future__ import annotations

import math

ALL = slice(None)


def slices(length: int, most: int) -> list[slice]:
    """Cut `range(length)` into nearly equal pieces of at most `most`."""
    step = math.ceil(length / math.ceil(length / max(most, 1))) if length else 1
    return ranges(length, step)


def ranges(length: int, step: int) -> list[slice]:
    """Cut `range(length)` into pieces of `step`, and what is left."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
