"""Products with the Hessian."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core.curvature.differentiable import differentiable_pull, needs_care
from bpext.core.graph import nodes
from bpext.hessianfree.walking import Tensors, as_tuple, pulled, vectors_for, walking


def hessian_vector_product(
    f: Tensor, params: Tensors, v: Tensors, grad_params: Tensors | None = None, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v` by the Hessian of the scalar `f` with respect to `params`.

    Args:
        f: A scalar.
        params: The tensors to differentiate by.
        v: One tensor for each of them.
        grad_params: The gradient, taken with `create_graph=True`, to save taking it again. It is
            taken anew all the same if PyTorch's own could not be differentiated correctly.
        detach: Whether the result is cut off from the graph.
    """
    params = as_tuple(params)
    vectors, step = vectors_for(params, v), nodes.pull if detach else differentiable_pull
    if grad_params is not None:
        with walking([f], params, detach) as jacobian:
            grad_params = None if any(map(needs_care, jacobian.ops)) else grad_params
    if grad_params is None:
        grad_params = pulled([f], params, [torch.ones_like(f)], False, differentiable_pull)
    return pulled(vectors_for(params, grad_params), params, vectors, detach, step)
