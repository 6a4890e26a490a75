"""A step with GradDot, ProjectedGrad or DiagHessianMC, as a multiple of a plain step.

python -m benchmarks.queries [--workloads cnn transformer] [--quantities ...] [--rounds 9]
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.steps import Batches, Step
from benchmarks.timing import measure
from benchmarks.workloads import WORKLOADS
from bpext import backpack, extend
from bpext.extensions import BackpropExtension, DiagHessianMC, GradDot, ProjectedGrad

#: The extension for some queries, the number of those, and the target on `JUDGED`.
QUANTITIES: dict[str, tuple[Callable[..., BackpropExtension], int, float | None]] = {
    "GradDot": (GradDot, 1, 1.6),
    "GradDot-16": (GradDot, 16, None),
    "ProjectedGrad": (lambda queries: ProjectedGrad(16), 0, 1.3),
    "DiagHessianMC": (lambda queries: DiagHessianMC(), 0, None),
}
JUDGED = ["cnn", "transformer"]


def extended(quantity: str, model: nn.Module, batches: Batches) -> Step:
    (make, count, _), ((x, y),) = QUANTITIES[quantity], batches
    model, loss = extend(model), extend(nn.CrossEntropyLoss())
    queries = {p: torch.randn(count, *p.shape) for p in model.parameters()}

    def step() -> list[object]:
        model.zero_grad()
        value = loss(model(x), y)
        with backpack(extension := make(queries)):
            value.backward()
        return [p.__dict__.pop(extension.savefield) for p in queries]

    return step


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=JUDGED, choices=list(WORKLOADS))
    parser.add_argument("--quantities", nargs="+", default=QUANTITIES, choices=list(QUANTITIES))
    parser.add_argument("--rounds", type=int, default=9)
    args, missed = parser.parse_args(), False
    for workload in args.workloads:
        torch.manual_seed(0)
        model, x, y = WORKLOADS[workload]()
        for quantity in args.quantities:
            found = measure(extended, quantity, model, [(x, y)], args.rounds)
            target = QUANTITIES[quantity][2] if workload in JUDGED else None
            missed |= target is not None and found > target
            print(f"{workload:12}{quantity:15}{found:.2f}", f"(target {target})" * bool(target))
    return missed


if __name__ == "__main__":
    sys.exit(main())
