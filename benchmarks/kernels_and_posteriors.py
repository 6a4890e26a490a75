"""`empirical_ntk` beside torch.func, `GGNGram` beside the square root, and a posterior's variance.

python -m benchmarks.kernels_and_posteriors ntk gram variance
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import bpext
from benchmarks.timing import seconds
from benchmarks.workloads import WORKLOADS
from bpext.extensions import GGNGram, SqrtGGNExact

#: The batch of each workload. The peers' Jacobians have to fit.
SIZES = {"mlp": 16, "cnn": 16, "transformer": 2}


def median(job: Callable[[], object], rounds: int = 3) -> float:
    return statistics.median(seconds(job) for _ in range(rounds))


def recipes(model: nn.Module, x: Tensor) -> list[Callable[[], Tensor]]:
    """The kernel by contracting Jacobians, and by products with it."""
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def outputs(weights: dict[str, Tensor], x: Tensor) -> Tensor:
        return func.functional_call(model, weights, x[None])[0]

    def by_contraction() -> Tensor:
        slopes = func.vmap(func.jacrev(outputs), (None, 0))(weights, x).values()
        return sum(torch.einsum("ncp,mdp->ncmd", j.flatten(2), j.flatten(2)) for j in slopes)

    def block(first: Tensor, second: Tensor) -> Tensor:
        found, pull = func.vjp(lambda w: outputs(w, second), weights)

        def column(v: Tensor) -> Tensor:
            return func.jvp(lambda w: outputs(w, first), (weights,), pull(v))[1]

        return func.vmap(column)(torch.eye(len(found))).T

    def by_products() -> Tensor:
        return func.vmap(func.vmap(block, (None, 0)), (0, None))(x, x).transpose(1, 2)

    return [sdpa_kernel(SDPBackend.MATH)(job) for job in (by_contraction, by_products)]


def ntk() -> None:
    for name, size in SIZES.items():
        model, x, _ = WORKLOADS[name](size)
        found, times = bpext.empirical_ntk(model.eval(), x), []
        for job in recipes(model, x):
            assert (job() - found).norm() < 1e-3 * found.norm()
            times.append(median(job, 1 if times else 3))
        ours = median(lambda model=model, x=x: bpext.empirical_ntk(model, x))
        print(
            f"empirical_ntk, {name}: {ours:.3f} s, {min(times) / ours:.1f} times as fast",
            flush=True,
        )


def gram() -> None:
    model, x, y = WORKLOADS["mlp"](32)
    bpext.extend(model)

    def ours() -> Tensor:
        with bpext.backpack(GGNGram()):
            F.cross_entropy(model(x), y).backward()
        return sum(p.ggn_gram for p in model.parameters())

    def by_root() -> Tensor:
        with bpext.backpack(SqrtGGNExact()):
            F.cross_entropy(model(x), y).backward()
        rows = (p.sqrt_ggn_exact.flatten(0, 1).flatten(1) for p in model.parameters())
        return sum(r @ r.T for r in rows)

    assert (ours() - (expected := by_root())).norm() < 1e-3 * expected.norm()
    print(f"GGNGram, mlp: {median(by_root) / median(ours):.0f} times as fast", flush=True)


def variance() -> None:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
    model.fc.requires_grad_()
    x, y = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    posterior = bpext.curvature_operator(
        model, nn.CrossEntropyLoss(reduction="sum"), [(x, y)], "ekfac"
    )
    assert posterior.predictive_variance(model, x, 1.0).shape == (16, 1000)
    unit = median(torch.no_grad()(lambda: model(x)))
    passes = median(lambda: posterior.predictive_variance(model, x, 1.0)) / unit
    print(f"predictive_variance of 1,000 classes: {passes:.2f} forward passes", flush=True)


if __name__ == "__main__":
    for job in (ntk, gram, variance):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            torch.manual_seed(0)
            job()
