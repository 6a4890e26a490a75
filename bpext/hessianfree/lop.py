"""Products with a transposed Jacobian."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

Tensors = Tensor | Iterable[Tensor]


def as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def L_op(
    ys: Tensors, xs: Tensors, ws: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return the gradient of the sum of <w, y> with respect to each of `xs`."""
    outputs, inputs, weights = as_tuple(ys), as_tuple(xs), as_tuple(ws)
    if len(outputs) != len(weights):
        raise ValueError(
            f"Pass one vector for each of the {len(outputs)} tensors, not {len(weights)}."
        )
    pairs = [(y, w) for y, w in zip(outputs, weights) if y.requires_grad]
    if not pairs:
        return tuple(torch.zeros_like(x) for x in inputs)
    varying, seeds = zip(*pairs)
    return torch.autograd.grad(
        varying, inputs, seeds, retain_graph, create_graph=not detach, materialize_grads=True
    )


def transposed_jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v`, shaped like `f`, by the transposed Jacobian of `f` with respect to `x`."""
    return L_op(f, x, v, retain_graph, detach)
