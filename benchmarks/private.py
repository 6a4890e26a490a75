"""A whole private step, with its noise and its update, beside Opacus's hooks and ghost clipping.

python -m benchmarks.private [cnn resnet transformer] [--rounds 9]
"""

from __future__ import annotations

import argparse
import copy
import statistics
import warnings
from typing import Any

import opacus
import torch
from opacus.data_loader import DPDataLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from benchmarks.steps import MAX_NORM, Step
from benchmarks.timing import seconds
from benchmarks.workloads import WORKLOADS
from bpext.integrations.opacus import PrivacyEngine

#: The data set has as many examples as this many batches.
DRAWS = 10
#: Each engine, with its `grad_sample_mode`.
CONTENDERS = {
    "bpext": (PrivacyEngine, "hooks"),
    "Opacus, hooks": (opacus.PrivacyEngine, "hooks"),
    "Opacus, ghost": (opacus.PrivacyEngine, "ghost"),
}


def training_step(
    model: nn.Module, x: Tensor, y: Tensor, engine: Any = None, mode: str = ""
) -> Step:
    """Make a step that draws its batch. All contenders get the same Poisson batches."""
    optimizer, loss = torch.optim.SGD(model.parameters(), 1e-3), nn.CrossEntropyLoss()
    data = TensorDataset(*(torch.cat([part] * DRAWS) for part in (x, y)))
    loader = DataLoader(data, len(x), generator=torch.Generator().manual_seed(0))
    if engine is None:
        loader = DPDataLoader.from_data_loader(loader)
    else:
        model, optimizer, *losses, loader = engine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=MAX_NORM,
            grad_sample_mode=mode,
        )
        (loss,) = losses or [loss]

    def step() -> None:
        # An epoch of one step, so that bpext's check is off while the others are timed.
        inputs, targets = next(iter(loader))
        optimizer.zero_grad(set_to_none=True)
        loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def row(workload: str, rounds: int) -> list[float]:
    """Return the median times, in plain steps. All take turns, so that a drift hits them alike."""
    torch.manual_seed(0)
    model, x, y = WORKLOADS[workload]()
    steps = [training_step(copy.deepcopy(model), x, y, *one) for one in ((), *CONTENDERS.values())]
    _, *timed = [list(map(seconds, steps)) for _ in range(1 + rounds)]
    ratios = [[time / unit for time in others] for unit, *others in timed]
    return list(map(statistics.median, zip(*ratios)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["cnn", "resnet", "transformer"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {name: row(name, options.rounds) for name in options.workloads}
    print(report.table(["", *CONTENDERS], [[name, *times] for name, times in rows.items()]))
    print(report.machine())
    if behind := [name for name, (ours, *theirs) in rows.items() if ours >= min(theirs)]:
        raise SystemExit(f"bpext is not ahead on {', '.join(behind)}.")


if __name__ == "__main__":
    main()
