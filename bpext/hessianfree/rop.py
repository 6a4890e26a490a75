"""Products with a Jacobian."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.hessianfree.lop import L_op, Tensors, as_tuple


def R_op(
    ys: Tensors, xs: Tensors, vs: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return the derivative of each of `ys` as `xs` move along `vs`."""
    outputs = as_tuple(ys)
    # The transposed product is linear in its vector, so its derivative is the product we want.
    dummies = [torch.zeros_like(y, requires_grad=True) for y in outputs]
    with torch.enable_grad():
        pulled = L_op(outputs, xs, dummies, detach=False)
    return L_op(pulled, dummies, vs, retain_graph, detach)


def jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v`, shaped like `x`, by the Jacobian of `f` with respect to `x`."""
    return R_op(f, x, v, retain_graph, detach)
