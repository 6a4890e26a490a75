"""Products with the Hessian."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bpext.core.curvature.differentiable import needs_care
from bpext.core.kernels.precision import widen
from bpext.hessianfree.walking import Tensors, as_tuple, is_plain, pulled, vectors_for, walking


def hessian_vector_product(
    f: Tensor, params: Tensors, v: Tensors, grad_params: Tensors | None = None, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v` by the Hessian of the scalar `f` with respect to `params`.

    Args:
        f: A scalar.
        params: The tensors to differentiate by.
        v: One tensor for each of them.
        grad_params: The gradient, taken with `create_graph=True`, to save taking it again. If it
            is that of `f`, it is taken anew where PyTorch's own may lack a correct derivative.
        detach: Whether the result is cut off from the graph.
    """
    params = as_tuple(params)
    vectors = vectors_for(params, v)
    if grad_params is None:
        return pulled(_gradient(f, params), params, vectors, detach)
    grads = _mended(f, params, vectors_for(params, grad_params))
    return pulled(grads, params, vectors, detach)


def _gradient(f: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
    return pulled([f], params, [torch.ones_like(f)], detach=False)


def _mended(
    f: Tensor | None, params: Sequence[Tensor], given: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Take the gradient anew if `given` may lack a derivative, unless that is another vector."""
    if not isinstance(f, Tensor) or is_plain([f], twice=True):
        return given
    with walking([f], params, detach=True) as jacobian:
        if not any(map(needs_care, jacobian.ops)):
            return given
        dtypes = {edge.dtype for op in jacobian.ops for edge in op.inputs if edge}
    own, rounding = _gradient(f, params), max(torch.finfo(dtype).eps for dtype in dtypes)
    pairs = [[widen(x.detach().to_dense()) for x in pair] for pair in zip(own, given)]
    error = math.hypot(*((ours - theirs).norm() for ours, theirs in pairs))
    size = math.hypot(*(ours.norm() for ours, _ in pairs))
    return given if error > rounding**0.5 * size else own
