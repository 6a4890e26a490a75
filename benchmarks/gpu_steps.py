"""One whole step on a GPU's workload, by each library.

Unlike those of `steps`, these allow autocast, frozen parameters and a loss for each token.
"""

from __future__ import annotations

import importlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu_models import Workload
from benchmarks.steps import Step, ghost_step


def trainable(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if p.requires_grad]


def plain(work: Workload, model: nn.Module) -> Step:
    return lambda: (model.zero_grad(), work.loss(model).backward())


def extended(package: str, quantity: str, work: Workload, model: nn.Module) -> Step:
    library = importlib.import_module(package)
    model, loss = library.extend(model), library.extend(nn.CrossEntropyLoss())
    parameters = trainable(model)
    if quantity == "idle":
        return lambda: (model.zero_grad(), work.loss(model, loss).backward())
    extension = getattr(library.extensions, quantity)(*[1.0] * (quantity == "ClippedGrad"))

    def step() -> list[object]:
        model.zero_grad()
        value = work.loss(model, loss)
        with library.backpack(extension):
            value.backward()
        return [p.__dict__.pop(extension.savefield) for p in parameters]

    return step


def from_gradients(quantity: str, gradients: list[Tensor]) -> list[Tensor]:
    if quantity == "Variance":
        return [g.var(0, correction=0) for g in gradients]
    norms = [torch.linalg.vector_norm(g.flatten(1), dim=1) for g in gradients]
    if quantity == "BatchL2Grad":
        return norms
    if quantity != "ClippedGrad":
        raise NotImplementedError(quantity)
    factors = torch.stack(norms).norm(dim=0).reciprocal().clamp(max=1)
    return [torch.tensordot(factors.to(g), g, 1) for g in gradients]


def opacus(quantity: str, work: Workload, model: nn.Module) -> Step:
    from opacus import GradSampleModule

    wrapped, parameters = GradSampleModule(model, loss_reduction="sum"), trainable(model)

    def step() -> list[Tensor]:
        model.zero_grad()
        work.loss(wrapped).backward()
        if any(len(p.grad_sample) != len(work.x) for p in parameters):
            raise ValueError("a result has another number of samples than the batch")
        results = from_gradients(quantity, [p.grad_sample for p in parameters])
        wrapped.set_grad_sample_to_none()
        return results

    return step


def opacus_ghost(quantity: str, work: Workload, model: nn.Module) -> Step:
    each = partial(F.cross_entropy, reduction="none")
    return ghost_step(quantity, model, lambda m: work.loss(m, each).view(len(work.x), -1).sum(1))


def vmap(quantity: str, work: Workload, model: nn.Module) -> Step:
    parameters = {k: p.detach() for k, p in model.named_parameters() if p.requires_grad}

    def loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        one = Workload(model, x[None], y[None], work.autocast)
        return one.loss(partial(torch.func.functional_call, model, parameters))

    gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")

    def step() -> list[Tensor]:
        found = list(gradients(parameters, work.x, work.y).values())
        return [*from_gradients(quantity, found), *(g.sum(0) for g in found)]

    return step


PEERS = {
    "BackPACK": partial(extended, "backpack"),
    "Opacus": opacus,
    "Opacus ghost": opacus_ghost,
    "vmap": vmap,
}
