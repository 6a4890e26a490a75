"""The linear datamodeling score of `influence` and of Kronfluence, on scikit-learn's digits.

For each query it is the rank correlation, over random halves of the training set, between the sum
of a half's scores and how low the query's loss is after retraining on that half.

    python -m benchmarks.datamodeling
"""

from __future__ import annotations

import argparse

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import bpext
from benchmarks.operators import kronfluence_scores

TRAIN, QUERIES, BATCH, STEPS, WEIGHT_DECAY = 1000, 100, 500, 300, 1e-3


def logits(parameters: list[Tensor], x: Tensor) -> Tensor:
    """Those of many copies of the model, side by side."""
    first, first_bias, second, second_bias = parameters
    return (x @ first.mT + first_bias[:, None]).relu() @ second.mT + second_bias[:, None]


def trained(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """A copy of the model for each of the sets [S, N, 64], by full-batch Adam from one start."""
    parameters = [p.detach().expand(len(x), *p.shape).clone() for p in model.parameters()]
    optimizer = torch.optim.Adam(
        [p.requires_grad_() for p in parameters], 0.02, weight_decay=WEIGHT_DECAY
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (F.cross_entropy(logits(parameters, x).mT, y) * len(x)).backward()
        optimizer.step()
        schedule.step()
    return [p.detach() for p in parameters]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.manual_seed(arguments.seed)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]
    train, queries = (x[:TRAIN], y[:TRAIN]), (x[-QUERIES:], y[-QUERIES:])
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    halves = torch.rand(arguments.subsets, TRAIN).argsort(1)[:, : TRAIN // 2]
    outputs = logits(trained(model, x[halves], y[halves]), queries[0]).double()
    losses = F.cross_entropy(outputs.mT, queries[1].expand(len(halves), -1), reduction="none")
    for p, value in zip(model.parameters(), trained(model, train[0][None], train[1][None])):
        p.data = value[0]

    def report(name: str, scores: Tensor) -> None:
        predicted = scores[:, halves].sum(2)
        found = torch.tensor([spearmanr(*pair)[0] for pair in zip(predicted, -losses.T)])
        print(f"{name:34} {found.mean():.3f} +- {found.std() / QUERIES**0.5:.3f}", flush=True)

    batches, loss = list(zip(*(part.split(BATCH) for part in train))), nn.CrossEntropyLoss()
    for method in ("dot", "ekfac", "cg"):
        report(method, bpext.influence(model, loss, batches, [queries], method, progress=False))
    sets = TensorDataset(*train), TensorDataset(*queries)
    for name, damping in (("its default", 1e-8), ("its heuristic", None)):
        report(f"Kronfluence, {name} damping", kronfluence_scores(model, *sets, BATCH, damping))


if __name__ == "__main__":
    main()
