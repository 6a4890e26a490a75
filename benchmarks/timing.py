"""Times as multiples of a plain step, which is timed next to each contender."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks import steps
from benchmarks.library_models import LIBRARY_MODELS
from benchmarks.steps import Batches, Step
from benchmarks.workloads import PROBLEMS


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def ratio(baseline: Step, step: Step, rounds: int) -> float:
    """The median over the rounds. Both steps must go through their batches in the same order."""
    found = []
    for _ in range(rounds):
        unit = seconds(baseline)
        found.append(seconds(step) / unit)
    return statistics.median(found)


def measure(
    make: Callable[[str, nn.Module, Batches], Step],
    quantity: str,
    model: nn.Module,
    batches: Batches,
    rounds: int,
    settle: bool = True,
) -> float:
    step, baseline = make(quantity, copy.deepcopy(model), batches), steps.plain(model, batches)
    step()
    baseline()
    if not settle:
        return ratio(baseline, step, rounds)
    # An untimed plain step lets the allocator settle after the contender.
    return statistics.median((baseline(), ratio(baseline, step, 1))[1] for _ in range(rounds))


def workload_row(
    workload: str, quantity: str, rounds: int, peer_rounds: int
) -> dict[str, float | None]:
    """bpext and each peer on one workload; `None` for a peer that cannot do it."""
    torch.manual_seed(0)
    model, x, y = PROBLEMS[workload]()
    ours = measure(steps.ours, quantity, model, [(x, y)], rounds)
    row: dict[str, float | None] = {"bpext": ours}
    for name, make in (
        steps.PEERS.items() if peer_rounds and quantity not in steps.QUANTITIES else ()
    ):
        try:
            theirs = measure(make, quantity, model, [(x, y)], peer_rounds)
            is_close = theirs < 1.2 * ours  # A few rounds cannot tell which is ahead.
            row[name] = measure(make, quantity, model, [(x, y)], rounds) if is_close else theirs
        except (RuntimeError, LookupError, AttributeError, AssertionError, ValueError):
            row[name] = None
    return row


def together(workload: str, rounds: int) -> float:
    """All four first-order extensions, in steps with BatchGrad alone."""
    torch.manual_seed(0)
    model, x, y = PROBLEMS[workload]()
    alone, four = (steps.ours(q, copy.deepcopy(model), [(x, y)]) for q in ("BatchGrad", "all four"))
    alone(), four()
    return ratio(alone, four, rounds)


def library_row(name: str, quantities: Sequence[str], rounds: int) -> dict[str, float]:
    """The sequence length changes on every step."""
    torch.manual_seed(0)
    model, batches = LIBRARY_MODELS[name]()
    return {q: measure(steps.ours, q, model, batches, rounds, settle=False) for q in quantities}
