"""Products with the generalised Gauss-Newton matrix."""

from __future__ import annotations

from torch import Tensor, nn

from bpext.hessianfree.hvp import hessian_vector_product
from bpext.hessianfree.rop import R_op
from bpext.hessianfree.walking import Tensors, as_tuple, pulled


def ggn_vector_product(
    loss: Tensor, output: Tensor, model: nn.Module, v: Tensors
) -> tuple[Tensor, ...]:
    """Multiply `v` by J^T H J, over the parameters of `model` that require a gradient."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return ggn_vector_product_from_plist(loss, output, trainable, v)


def ggn_vector_product_from_plist(
    loss: Tensor, output: Tensor, plist: Tensors, v: Tensors
) -> tuple[Tensor, ...]:
    """Multiply `v` by J^T H J, for the Jacobian J of `output` and the Hessian H of `loss`."""
    parameters = as_tuple(plist)
    weights = hessian_vector_product(loss, output, R_op(output, parameters, v))
    return pulled(as_tuple(output), parameters, weights, detach=True)
