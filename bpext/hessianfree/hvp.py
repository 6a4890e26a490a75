"""Products with the Hessian."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.hessianfree.lop import L_op, Tensors, as_tuple


def hessian_vector_product(
    f: Tensor, params: Tensors, v: Tensors, grad_params: Tensors | None = None, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v` by the Hessian of the scalar `f` with respect to `params`.

    Args:
        f: A scalar.
        params: The tensors to differentiate by.
        v: One tensor for each of them.
        grad_params: The gradient, taken with `create_graph=True`, to save taking it again.
        detach: Whether the result is cut off from the graph.
    """
    params = as_tuple(params)
    if grad_params is None:
        with torch.enable_grad():
            grad_params = L_op(f, params, torch.ones_like(f), detach=False)
    return L_op(grad_params, params, v, detach=detach)
