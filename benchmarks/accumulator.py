"""Four micro-batches in an Accumulator, in units of four separate passes with the same extensions.

    python -m benchmarks.accumulator [--models mlp gpt2 ...] [--quantities Variance ...]

The narrow models have hundreds of tiny parameters, so their time is that of Python.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import timing
from benchmarks.narrow_models import NARROW_MODELS
from benchmarks.steps import Batches, Step
from benchmarks.workloads import WORKLOADS
from bpext import Accumulator, backpack, extend
from bpext.extensions import BackpropExtension, BatchL2Grad, ClippedGrad, SumGradSquared, Variance

MICRO_BATCHES, TARGET = 4, 1.10
QUANTITIES: dict[str, Callable[[], list[BackpropExtension]]] = {
    "BatchL2Grad": lambda: [BatchL2Grad()],
    "SumGradSquared": lambda: [SumGradSquared()],
    "Variance": lambda: [Variance()],
    "BatchL2Grad+Variance": lambda: [BatchL2Grad(), Variance()],
    "ClippedGrad": lambda: [ClippedGrad(1.0)],
}
MODELS = [*WORKLOADS, *(f"narrow_{name}" for name in NARROW_MODELS)]


def _problem(name: str) -> tuple[nn.Module, Batches]:
    if name in WORKLOADS:
        model, x, y = WORKLOADS[name]()
        return model, [(x, y)]
    return NARROW_MODELS[name.removeprefix("narrow_")]()


def _step(model: nn.Module, batches: Batches, quantity: str, merges: bool) -> Step:
    model, extensions = extend(copy.deepcopy(model)), QUANTITIES[quantity]()
    block = Accumulator(model, *extensions) if merges else backpack(*extensions)
    stream = itertools.cycle(batches)

    def step() -> None:
        model.zero_grad()
        for x, y in itertools.islice(stream, MICRO_BATCHES):
            loss = F.cross_entropy(model(x), y)
            with block:
                loss.backward()
        if isinstance(block, Accumulator):
            block.finish()

    return step


def measure(name: str, quantity: str, seconds: float) -> float:
    """The median over pairs of steps, in alternating order, for about so long."""
    torch.manual_seed(0)
    model, batches = _problem(name)
    separate, merged = (_step(model, batches, quantity, merges) for merges in (False, True))
    for _ in range(0, len(batches), MICRO_BATCHES):  # Plans are made at the first of each size.
        separate(), merged()
    ratios, spent = [], 0.0
    while len(ratios) < 3 or spent < seconds:
        order = (merged, separate) if len(ratios) % 2 else (separate, merged)
        times = {step: timing.seconds(step) for step in order}
        ratios.append(times[merged] / times[separate])
        spent += sum(times.values())
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--quantities", nargs="+", choices=QUANTITIES, default=list(QUANTITIES))
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    options = parser.parse_args()
    for name, quantity in itertools.product(options.models, options.quantities):
        ratio = measure(name, quantity, options.seconds)
        print(f"{name:18} {quantity:21} {ratio:.2f}{'' if ratio <= TARGET else '  over target'}")


if __name__ == "__main__":
    main()
