"""Products with a Jacobian."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core.curvature.differentiable import differentiable_pull
from bpext.hessianfree.walking import (
    Tensors,
    as_tuple,
    filled,
    is_walkable,
    pulled,
    vectors_for,
    walking,
)


def R_op(
    ys: Tensors, xs: Tensors, vs: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return the derivative of each of `ys` as `xs` move along `vs`."""
    outputs, inputs = as_tuple(ys), as_tuple(xs)
    tangents = vectors_for(inputs, vs)
    if detach:
        with walking(outputs, inputs, detach) as jacobian:
            if is_walkable(jacobian, inputs):
                pushed = jacobian.push([tangent[None] for tangent in tangents])
                return filled(outputs, (x if x is None else x[0] for x in pushed), detach)
    # The transposed product is linear in its vector, so its derivative is the product we want.
    dummies = [torch.ones_like(y, requires_grad=True) for y in outputs]
    transposed = pulled(outputs, inputs, dummies, False, differentiable_pull)
    return pulled(transposed, dummies, tangents, detach, differentiable_pull)


def jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v`, shaped like `x`, by the Jacobian of `f` with respect to `x`."""
    return R_op(f, x, v, retain_graph, detach)
