"""Leave the random streams of PyTorch, Python and NumPy where they were."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch


def rewinder(value: object) -> Callable[[], object] | None:
    """Return a function that puts a generator back where it is, or `None` for anything else."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and isinstance(value, numpy.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if numpy is not None and isinstance(value, numpy.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


@contextmanager
def fork_rng(devices: Iterable[torch.device]) -> Iterator[None]:
    """Extend `torch.random.fork_rng` to the global streams of Python and NumPy."""
    accelerators = list({device for device in devices if device.type != "cpu"})
    device_type = accelerators[0].type if accelerators else "cpu"
    with torch.random.fork_rng(accelerators, device_type=device_type), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        yield


def host_streams() -> object:
    """Return a value that changes with each draw from the global stream of Python or NumPy."""
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and pickle.dumps(numpy.get_state(legacy=False))
