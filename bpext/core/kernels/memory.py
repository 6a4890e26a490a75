"""Allocate large results: refuse what cannot fit, and avoid page faults for the rest."""

from __future__ import annotations

import errno
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels import limits
from bpext.errors import BpextError, ResultTooLargeError

CHEAPER = (
    "Use a smaller batch or `subsampling`, freeze parameters that you do not need, or ask for a "
    "statistic such as BatchL2Grad, Variance or SumGradSquared, which store no gradient per sample."
)
_WORTH_CHECKING = 2**26
_WORTH_HUGE_PAGES = 2**22


def free_bytes(device: torch.device) -> float:
    """Return the memory that is still available on `device`; infinite where that is unknown."""
    if device.type == "cuda":
        unclaimed, total = torch.cuda.mem_get_info(device)
        reachable = unclaimed + torch.cuda.memory_reserved(device)
        allowed = torch_api.memory_fraction(device) * total
        return min(reachable, allowed) - torch.cuda.memory_allocated(device)
    if device.type != "cpu":
        return math.inf
    # What is idle can be used again or unmapped, but counts against an address space.
    idle = sum(size * len(group) for size, group in list(_idle.items()))
    return min(limits.free_on_host(), limits.free_in_container(), limits.free_addresses() + idle)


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
        pages = _map(size)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    lease = memoryview(pages)
    weakref.finalize(lease, _take_back, pages).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype).view(tuple(shape))


def _map(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        if not _idle:
            raise
    with _lock:
        _idle.clear()
    return _map(size)


def explain(error: BaseException, what: str) -> None:
    """Raise for an allocation that failed although `require` let it pass, or was not asked."""
    is_full = isinstance(error, RuntimeError) and torch_api.is_cpu_full(error)
    refused = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    if (refused or is_full) and not isinstance(error, BpextError):
        raise ResultTooLargeError(f"{what} ran out of memory. {CHEAPER}") from error


#: The memory of results that are gone, by size. The system may reclaim it at any time.
_idle: dict[int, list[mmap.mmap]] = {}
_reused: set[int] = set()
_lock = threading.RLock()


def _take_back(pages: mmap.mmap) -> None:
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_FREE)
        _idle.setdefault(len(pages), []).append(pages)


def start_recycling() -> set[int]:
    """Note the start of a pass, and return what is idle, for `give_up`."""
    _reused.clear()
    return {id(pages) for group in list(_idle.values()) for pages in group}


def give_up(idle: set[int]) -> None:
    """Unmap the memory that was idle before a pass, and has stayed so."""
    if unused := idle - _reused:
        with _lock:
            for size in list(_idle):
                if left := [pages for pages in _idle.pop(size) if id(pages) not in unused]:
                    _idle.setdefault(size, []).extend(left)
