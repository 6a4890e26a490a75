"""A narrow Llama with LoRA that returns only its loss, in steps of one that returns its logits.

python -m benchmarks.loss_only

With labels, the loss shows the samples. Without, each step has to be watched.
"""

from __future__ import annotations

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bpext
from benchmarks import report, timing
from benchmarks.narrow_models import llama_lora
from benchmarks.steps import Batches, Step
from bpext.extensions import BatchL2Grad

TARGET = 1.15


def _loss(logits: Tensor, labels: Tensor, uses_labels: bool) -> Tensor:
    if uses_labels:
        return F.cross_entropy(logits.reshape(labels.numel(), -1), labels.flatten())
    return logits.square().mean()


class _LossOnly(nn.Module):
    def __init__(self, model: nn.Module, uses_labels: bool) -> None:
        super().__init__()
        self.model, self.uses_labels = model, uses_labels

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return _loss(self.model(x), labels, self.uses_labels)


def _step(model: nn.Module, batches: Batches, inside: bool, labels: bool, idle: bool) -> Step:
    whole = _LossOnly(copy.deepcopy(model), labels)
    bpext.extend(whole if inside else whole.model)

    def step() -> None:
        whole.zero_grad()
        with nullcontext() if idle else bpext.backpack(BatchL2Grad()):
            whole(*batches[0]).backward()

    step()
    step()
    return step


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batches = llama_lora()
    rows = {}
    for name, labels in {"with labels": True, "without": False}.items():
        pairs = [
            [_step(model, batches, x, labels, idle) for x in (False, True)]
            for idle in (True, False)
        ]
        rows[name] = [timing.ratio(*pair, rounds=61) for pair in pairs]
    print(report.table(["", "idle", "BatchL2Grad"], [[name, *row] for name, row in rows.items()]))
    if max(map(max, rows.values())) > TARGET:
        raise SystemExit(f"The target is {TARGET}.")


if __name__ == "__main__":
    main()
