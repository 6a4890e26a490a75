"""How many more bytes Linux lets this process have. Each is infinite where it is unknown."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from pathlib import Path

PROC, CGROUP = Path("/proc"), Path("/sys/fs/cgroup")
#: By the controller's name: the files of the limit and of the usage, and the statistics' prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _number(path: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def free_on_host() -> float:
    with suppress(OSError, IndexError):
        return _number(PROC / "meminfo", "MemAvailable") * 1024
    return math.inf


def free_addresses() -> float:
    """Return what is left under `ulimit -v` and `ulimit -d`."""
    free = math.inf
    for limit, used in (("Max address space", "VmSize"), ("Max data size", "VmData")):
        with suppress(OSError, IndexError):
            allowed = _number(PROC / "self/limits", limit)
            free = min(free, allowed - _number(PROC / "self/status", used) * 1024)
    return free


def free_in_container() -> float:
    """Return what is left in this process's control group and its ancestors, v1 or v2."""
    free, lines = math.inf, ["0::/"]
    with suppress(OSError):
        lines = (PROC / "self/cgroup").read_text().splitlines()
    for line in lines:
        _, controller, place = line.split(":", 2)
        if controller in _CGROUP_FILES:
            own = Path(place.lstrip("/"))
            for group in (own, *own.parents):
                free = min(free, _free_in(CGROUP / controller / group, *_CGROUP_FILES[controller]))
    return free


def _free_in(group: Path, limit: str, usage: str, prefix: str) -> float:
    free = math.inf
    with suppress(OSError, ValueError, IndexError):
        free = int((group / limit).read_text())
        free -= int((group / usage).read_text())
        # The system drops cached files, and pages that were given back, before it kills.
        for cache in ("inactive_file", "active_file"):
            free += _number(group / "memory.stat", prefix + cache)
    return free
