"""Allocate large results: refuse what cannot fit, and avoid page faults for the rest."""

from __future__ import annotations

import math
import mmap
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.errors import ResultTooLargeError

CHEAPER = (
    "Use a smaller batch or `subsampling`, freeze parameters that you do not need, or ask for a "
    "statistic such as BatchL2Grad, Variance or SumGradSquared, which store no gradient per sample."
)
_WORTH_CHECKING = 2**27
_WORTH_HUGE_PAGES = 2**22


def free_bytes(device: torch.device) -> float:
    """The memory that is still available on `device`; infinite where that is unknown."""
    if device.type == "cuda":
        unclaimed, total = torch.cuda.mem_get_info(device)
        reachable = unclaimed + torch.cuda.memory_reserved(device)
        allowed = torch_api.memory_fraction(device) * total
        return min(reachable, allowed) - torch.cuda.memory_allocated(device)
    free = math.inf
    if device.type == "cpu":
        with suppress(OSError, IndexError):
            kilobytes = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
            free = int(kilobytes[0]) * 1024
        with suppress(OSError, ValueError):  # A container may allow less than its host has.
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def require(size: int, device: torch.device, what: str, way_out: str = CHEAPER) -> None:
    """Raise unless `size` bytes fit on `device`."""
    if size >= _WORTH_CHECKING and size > (free := free_bytes(device)):
        raise ResultTooLargeError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, but {free / 2**30:,.1f} GiB is free "
            f"on {device}. {way_out}"
        )


def allocate(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return an uninitialised tensor with the dtype and device of `like`."""
    size = math.prod(shape) * like.element_size()
    if size < _WORTH_HUGE_PAGES:
        return like.new_empty(shape)
    if not like.is_cpu:  # Its allocator can refuse, and asking the driver first is slow.
        with suppress(torch.OutOfMemoryError):
            return like.new_empty(shape)
    require(size, like.device, f"A per-sample tensor of shape {list(shape)}")
    if not (like.is_cpu and hasattr(mmap, "MADV_HUGEPAGE")):
        return like.new_empty(shape)
    # Filling fresh memory is bound by page faults: a huge page replaces 512 of them, and memory
    # from the last step needs none.
    with _lock:
        pages = _idle[size].pop() if _idle.get(size) else None
    if pages is not None:
        _reused.add(id(pages))
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    lease = memoryview(pages)
    weakref.finalize(lease, _take_back, pages).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype).view(tuple(shape))


#: The memory of results that are gone, by size. The system may reclaim it at any time.
_idle: dict[int, list[mmap.mmap]] = {}
_reused: set[int] = set()
_lock = threading.RLock()


def _take_back(pages: mmap.mmap) -> None:
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_FREE)
        _idle.setdefault(len(pages), []).append(pages)


@contextmanager
def recycling() -> Iterator[None]:
    """Around a pass: afterwards, give up the memory that was idle before and has stayed so."""
    waiting = {id(pages) for group in list(_idle.values()) for pages in group}
    _reused.clear()
    try:
        yield
    finally:
        unused = waiting - _reused
        with _lock:
            for size in list(_idle):
                if left := [pages for pages in _idle.pop(size) if id(pages) not in unused]:
                    _idle.setdefault(size, []).extend(left)
