"""Products with a transposed Jacobian."""

from __future__ import annotations

import functools
from contextlib import nullcontext

import torch
from torch import Tensor

from bpext.core.curvature.differentiable import differentiable_pull
from bpext.hessianfree.walking import Tensors, as_tuple, by_engine, mended, vectors_for


def L_op(
    ys: Tensors, xs: Tensors, ws: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return the gradient of the sum of <w, y> with respect to each of `xs`."""
    outputs, inputs = as_tuple(ys), as_tuple(xs)
    weights = vectors_for(outputs, ws)
    step = None if detach else functools.partial(differentiable_pull, strict=False)
    keep = retain_graph or not detach
    with mended(outputs, inputs, step) if keep else nullcontext():
        return by_engine(outputs, inputs, weights, detach, keep, torch.autograd.grad)


def transposed_jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v`, shaped like `f`, by the transposed Jacobian of `f` with respect to `x`."""
    return L_op(f, x, v, retain_graph, detach)
