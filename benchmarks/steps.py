"""One whole training step, which yields `.grad` and a quantity, by each library."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], object]
Batches = Sequence[tuple[Tensor, Tensor]]

#: The extensions behind each row of the tables.
QUANTITIES = {
    "idle": [],
    "all four": ["BatchGrad", "BatchL2Grad", "Variance", "SumGradSquared"],
}
FROM_GRADIENTS = {
    "BatchGrad": lambda g: g,
    "BatchL2Grad": lambda g: torch.linalg.vector_norm(g.flatten(1), dim=1).square(),
    "Variance": lambda g: g.square().mean(0) - g.mean(0).square(),
}
MAX_NORM = 1.0


def plain(model: nn.Module, batches: Batches) -> Step:
    stream = itertools.cycle(batches)

    def step() -> None:
        x, y = next(stream)
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()

    return step


def extended(package: str, quantity: str, model: nn.Module, batches: Batches) -> Step:
    library, stream = importlib.import_module(package), itertools.cycle(batches)
    model, loss = library.extend(model), library.extend(nn.CrossEntropyLoss())
    arguments = [MAX_NORM] if quantity == "ClippedGrad" else []
    names = QUANTITIES.get(quantity, [quantity])
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step() -> list[object]:
        x, y = next(stream)
        model.zero_grad()
        value = loss(model(x), y)
        if not names:
            value.backward()
            return []
        extensions = [getattr(library.extensions, name)(*arguments) for name in names]
        with library.backpack(*extensions):
            value.backward()
        return [_take(trainable, extension.savefield) for extension in extensions]

    return step


def _take(parameters: Iterable[Tensor], attribute: str) -> list[Tensor]:
    """Remove and return every parameter's result; raise if one has none."""
    return [parameter.__dict__.pop(attribute) for parameter in parameters]


def opacus(quantity: str, model: nn.Module, batches: Batches) -> Step:
    from opacus import GradSampleModule

    reduce, ((x, y),) = FROM_GRADIENTS[quantity], batches
    wrapped = GradSampleModule(model, loss_reduction="sum")

    def step() -> list[Tensor]:
        model.zero_grad()
        F.cross_entropy(wrapped(x), y).backward()
        results = [reduce(parameter.grad_sample) for parameter in model.parameters()]
        wrapped.set_grad_sample_to_none()
        return results

    return step


def ghost_step(quantity: str, model: nn.Module, losses_of: Callable[[nn.Module], Tensor]) -> Step:
    """Opacus's ghost norms, given a function from the model to each sample's loss."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    if quantity not in ("BatchL2Grad", "ClippedGrad"):
        raise NotImplementedError(quantity)
    wrapped = GradSampleModuleFastGradientClipping(
        model, loss_reduction="sum", max_grad_norm=MAX_NORM
    )

    def step() -> Tensor:
        model.zero_grad()
        losses = losses_of(wrapped)
        losses.sum().backward(retain_graph=quantity == "ClippedGrad")
        if quantity == "ClippedGrad":  # Ghost clipping is a second pass, on reweighted losses.
            model.zero_grad()
            wrapped.disable_hooks()
            (losses * wrapped.get_clipping_coef()).sum().backward()
            wrapped.enable_hooks()
        return wrapped.get_norm_sample()

    return step


def opacus_ghost(quantity: str, model: nn.Module, batches: Batches) -> Step:
    ((x, y),) = batches
    return ghost_step(quantity, model, lambda m: F.cross_entropy(m(x), y, reduction="none"))


def expanded_weights(quantity: str, model: nn.Module, batches: Batches) -> Step:
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    reduce, ((x, y),) = FROM_GRADIENTS[quantity], batches

    def step() -> list[object]:
        F.cross_entropy(call_for_per_sample_grads(model)(x), y).backward()
        return [(g.sum(0), reduce(g)) for g in _take(model.parameters(), "grad_sample")]

    return step


def vmap(quantity: str, model: nn.Module, batches: Batches) -> Step:
    reduce, ((x, y),) = FROM_GRADIENTS[quantity], batches
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, parameters, x[None]), y[None])

    gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))
    return lambda: [(g.sum(0), reduce(g)) for g in gradients(parameters, x, y).values()]


ours = partial(extended, "bpext")
PEERS = {
    "BackPACK": partial(extended, "backpack"),
    "Opacus": opacus,
    "Opacus ghost": opacus_ghost,
    "ExpandedWeights": expanded_weights,
    "vmap": vmap,
}
