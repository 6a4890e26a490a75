"""Products with a transposed Jacobian."""

from __future__ import annotations

import functools

from torch import Tensor

from bpext.core.curvature.differentiable import differentiable_pull
from bpext.core.graph import nodes
from bpext.hessianfree.walking import Tensors, as_tuple, by_engine, pulled, vectors_for


def L_op(
    ys: Tensors, xs: Tensors, ws: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return the gradient of the sum of <w, y> with respect to each of `xs`.

    Hooks on tensors fire only if the graph is to be freed, with `retain_graph=False`.
    """
    outputs, inputs = as_tuple(ys), as_tuple(xs)
    weights = vectors_for(outputs, ws)
    if detach and not retain_graph:  # Only autograd's engine can free a graph.
        return by_engine(outputs, inputs, weights, False, detach)
    step = nodes.pull if detach else functools.partial(differentiable_pull, strict=False)
    return pulled(outputs, inputs, weights, detach, step)


def transposed_jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v`, shaped like `f`, by the transposed Jacobian of `f` with respect to `x`."""
    return L_op(f, x, v, retain_graph, detach)
