"""Operators beside curvlinops, and `influence` beside Kronfluence, on the same parameters.

python -m benchmarks.operators mlp cnn --jobs ggn hessian fisher kfac ekfac influence
"""

from __future__ import annotations

import argparse
import copy
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import TensorDataset

import bpext
from benchmarks.timing import seconds
from benchmarks.workloads import WORKLOADS

Batches = list[tuple[Tensor, Tensor]]
Job = Callable[[], Tensor]
PRODUCTS, FACTORED = ("ggn", "hessian", "fisher"), ("kfac", "ekfac")
#: Samples in each of the two batches. `influence` gets at most 64, for Kronfluence's sake.
SIZES = {"mlp": 256, "cnn": 64, "transformer": 4}
QUERIES = 8


def problem(workload: str, job: str) -> tuple[nn.Module, Batches]:
    """The peers' factored methods know Linear and convolution layers, so the rest is frozen."""
    torch.manual_seed(0)
    size = min(SIZES[workload], 64) if job == "influence" else SIZES[workload]
    model, x, y = WORKLOADS[workload](2 * size)
    for module in model.modules() if job not in PRODUCTS else ():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(isinstance(module, nn.Linear | nn.Conv2d))
    return model.eval(), list(zip(x.chunk(2), y.chunk(2)))


def operator_jobs(kind: str, model: nn.Module, batches: Batches) -> tuple[Job, Job]:
    """One product; for the factored kinds also the building, which the peer puts off until then."""
    import curvlinops

    loss, parameters = nn.CrossEntropyLoss(), [p for p in model.parameters() if p.requires_grad]
    v = torch.randn(sum(p.numel() for p in parameters))
    name = {"hessian": "Hessian", "fisher": "EF"}.get(kind, kind.upper())
    options = {"check_deterministic": False, "num_data": sum(len(y) for _, y in batches)}
    if kind in FACTORED:
        options |= {"num_per_example_loss_terms": 1, "separate_weight_and_bias": False}

    def ours() -> Any:
        return bpext.curvature_operator(model, loss, batches, kind, progress=False)

    def theirs() -> Any:
        peer = getattr(curvlinops, f"{name}LinearOperator")
        return peer(model, loss, parameters, batches, **options)

    if kind in FACTORED:
        return lambda: ours() @ v, lambda: theirs() @ v
    first, second = ours(), theirs()
    # The peer cannot differentiate fused attention twice.
    return lambda: first @ v, sdpa_kernel(SDPBackend.MATH)(lambda: second @ v)


def kronfluence_scores(
    model: nn.Module, train: TensorDataset, queries: TensorDataset, size: int, damping: Any
) -> Tensor:
    """Its EKFAC scores for the cross-entropy. `damping=None` asks for its own heuristic."""
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    class Classification(Task):  # type: ignore[misc]
        def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Tensor:
            logits, labels = model(batch[0]), batch[1]
            if sample:
                labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
            return F.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch: Any, model: nn.Module) -> Tensor:
            return self.compute_train_loss(batch, model)

    task = Classification()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quiet = {"cpu": True, "disable_tqdm": True, "log_level": logging.ERROR}
        prepared = prepare_model(copy.deepcopy(model), task)
        analyzer = Analyzer("run", prepared, task, output_dir=folder, **quiet)
        analyzer.fit_all_factors("ekfac", train, size, factor_args=FactorArguments())
        analyzer.compute_pairwise_scores(
            *("scores", "ekfac", queries, train, len(queries), size),
            score_args=ScoreArguments(damping_factor=damping),
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"].clone()


def influence_jobs(model: nn.Module, batches: Batches) -> tuple[Job, Job]:
    x, y = map(torch.cat, zip(*batches))
    asked, loss = (x[:QUERIES], y[:QUERIES]), nn.CrossEntropyLoss()
    sets = TensorDataset(x, y), TensorDataset(*asked)
    return (
        lambda: bpext.influence(model, loss, batches, [asked], progress=False),
        lambda: kronfluence_scores(model, *sets, len(batches[0][1]), None),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    parser.add_argument("--jobs", nargs="+", default=[*PRODUCTS, *FACTORED, "influence"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # So that no time depends on how many there happen to be.
    for workload in arguments.workloads:
        for job in arguments.jobs:
            given = problem(workload, job)
            jobs = influence_jobs(*given) if job == "influence" else operator_jobs(job, *given)
            found, expected = (run() for run in jobs)
            assert found.shape == expected.shape
            assert job not in PRODUCTS or (found - expected).norm() < 1e-3 * expected.norm()
            rounds = [list(map(seconds, jobs)) for _ in range(arguments.rounds)]
            ours, theirs = (1000 * statistics.median(times) for times in zip(*rounds))
            print(f"{workload:12} {job:10} {ours:7.0f} ms, peer {theirs:7.0f} ms", flush=True)


if __name__ == "__main__":
    main()
