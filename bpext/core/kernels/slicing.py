"""Cut an axis into pieces or windows."""

from __future__ import annotations

import math
from typing import NamedTuple

ALL = slice(None)


def slices(length: int, most: int) -> list[slice]:
    """Cut `range(length)` into nearly equal pieces of at most `most`."""
    step = math.ceil(length / math.ceil(length / max(most, 1))) if length else 1
    return ranges(length, step)


def ranges(length: int, step: int) -> list[slice]:
    """Cut `range(length)` into pieces of `step`, and what is left."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Axis(NamedTuple):
    """The steps of a convolution's window along one axis of an image."""

    outputs: int = 1
    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def taps(self) -> list[slice]:
        """List what each entry of the kernel reads of the padded axis."""
        span = (self.outputs - 1) * self.stride + 1
        starts = range(0, self.kernel * self.dilation, self.dilation)
        return [slice(start, start + span, self.stride) for start in starts]
