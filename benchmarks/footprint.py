"""What needs a fresh process: peak memory, the first step, growth with size and over time.

Usage: python -m benchmarks.footprint PROBLEM QUANTITY STEPS. It needs Linux's /proc.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import steps
from benchmarks.timing import seconds
from benchmarks.workloads import PROBLEMS


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def in_this_process(problem: str, quantity: str, count: int) -> dict[str, float]:
    model, x, y = PROBLEMS[problem]()
    make = steps.plain if quantity == "plain" else partial(steps.ours, quantity)
    step = make(model, [(x, y)])
    before, times, sizes = megabytes("VmRSS"), [], []
    for _ in range(count):
        times.append(seconds(step))
        sizes.append(megabytes("VmRSS"))
    return {
        "peak": megabytes("VmHWM") - before,
        "first": times[0],
        "steady": statistics.median(times[1:] or times),
        "growth": sizes[-1] - sizes[count // 10],
    }


def in_fresh_process(problem: str, quantity: str, count: int = 1) -> dict[str, float]:
    """With one step, glibc is made to return freed tensors at once, so that peaks repeat."""
    environment = os.environ | ({"MALLOC_MMAP_THRESHOLD_": "65536"} if count == 1 else {})
    command = [sys.executable, "-m", __spec__.name, problem, quantity, str(count)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)


if __name__ == "__main__":
    print(json.dumps(in_this_process(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
