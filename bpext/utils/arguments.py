"""Checks of the numbers that users pass. `demand` begins the message: "damping must be"."""

from __future__ import annotations

import math
import operator
from typing import Any

from torch import Tensor


def not_negative(value: Any, demand: str) -> float:
    value = value.detach() if isinstance(value, Tensor) else value
    is_number = value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")
    if not is_number or not 0 <= float(value) < math.inf:
        raise ValueError(f"{demand} one finite number that is not negative, not {value!r}.")
    return float(value)


def positive_integer(value: Any, demand: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{demand} a positive integer, not {value!r}.")
    return operator.index(value)
