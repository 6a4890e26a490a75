"""Time each algorithm on single layers of a real card, and fit the cost model's constants.

    python -m benchmarks.gpu_costs [--device cpu --tiny]

The unit of `bpext/core/kernels/costs.py` is one multiply-add of a large half-precision product.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from benchmarks import report
from bpext.core.forms import Need, Product, summarize
from bpext.core.kernels import costs

#: Samples, positions, output features and input features.
LAYERS = [
    (16, 1024, 768, 768),
    (16, 1024, 3072, 768),
    (32, 512, 2304, 768),
    (64, 197, 3072, 768),
    (64, 128, 3072, 768),
    (128, 64, 3072, 768),
    (8, 1024, 8192, 2048),
    (16, 1024, 50304, 768),
    (16, 1024, 50257, 768),
    (8, 1024, 2048, 16),
]
REQUESTS = {
    "norms": frozenset({Need.SQUARED_NORMS, Need.TOTAL}),
    "variance": frozenset({Need.VARIANCE, Need.TOTAL}),
}
METHODS = costs.BMM, costs.GRAM, costs.FUSED


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 10) -> float:
    """Return the time of one call among several in a row, as the median of three such rows."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    work()
    found = []
    for _ in range(3):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        found.append((time.perf_counter() - start) / repeats)
    return statistics.median(found)


def constants(device: torch.device, side: int) -> dict[str, float]:
    """Measure the constants that stand for a property of the card."""
    square = torch.randn(side, side, device=device).bfloat16()
    odd, one = square[:, :-1].contiguous(), square.new_zeros(1)
    unit = seconds(lambda: square.T @ square, device) / side**3
    return {
        "BYTE": seconds(square.clone, device) / (2 * square.nbytes) / unit,
        "LAUNCH": seconds(one.zero_, device, 1000) / unit,
        "UNALIGNED": seconds(lambda: odd.T @ square, device) / side**3 / unit,
    }


def _time_of(form: Product, needs: frozenset[Need], method: str) -> float:
    """Force an algorithm, where the cost model has it open."""

    def cheapest(*arguments: object) -> str:
        return method if costs.estimates(*arguments)[method] < math.inf else costs.BMM

    with mock.patch.object(costs, "cheapest", cheapest):
        if form.method(needs) != method:
            return math.nan
        return seconds(partial(summarize, form, needs), form.like.device)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the layers, to try the script")
    options = parser.parse_args()
    device, shrink = options.device, 64 if options.tiny else 1
    fitted = constants(device, 8192 // shrink)
    rows = [[name, f"{x:.3g}", f"{getattr(costs, name):.3g}"] for name, x in fitted.items()]
    print(report.table(["Constant", "Measured", "In the cost model"], rows))
    rows = []
    for sizes in LAYERS:
        samples, positions, *widths = (max(size // shrink, 2) for size in sizes)
        grads, inputs = (torch.randn(samples, positions, d, device=device) for d in widths)
        form = Product(grads.bfloat16()[None], inputs.bfloat16())
        left, right = (x.flatten(0, 1) for x in form.sides())
        plain = seconds(partial(torch.mm, left.T, right), device)
        for name, needs in REQUESTS.items():
            times = [_time_of(form, needs, method) / plain for method in METHODS]
            rows.append([str(sizes), name, *times, form.method(needs)])
    print("In plain weight gradients:\n")
    print(report.table(["N, T, out, in", "Statistic", *METHODS, "Chosen"], rows))


if __name__ == "__main__":
    main()
