"""Random generators of any library, as something whose state can be put back."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def rewinder(value: Any) -> Callable[[], Any] | None:
    """What puts a generator back to where it is now; `None` for anything else."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    is_pythons = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    if is_pythons or value is random:
        return partial(value.setstate, value.getstate())
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and (value is numpy or isinstance(value, numpy.RandomState)):
        return partial(value.set_state, value.get_state(legacy=False))
    if numpy is not None and isinstance(value, numpy.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def global_rewinders() -> list[Callable[[], Any]]:
    """For Python's generator and NumPy's."""
    return list(filter(None, map(rewinder, (random, sys.modules.get("numpy.random")))))
