"""Derivatives of `nn.Linear`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bpext.core.derivatives.basederivatives import FormDerivatives, Grads, Subsampling
from bpext.core.forms import Dense, Form, Product
from bpext.core.kernels.matmul import matmul
from bpext.core.samples.cotangent import Cotangent


class LinearDerivatives(FormDerivatives):
    """For inputs [N, *, in]. The middle axes are positions that share the weight."""

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        if param_str == "bias":
            return Dense(cotangent.summed_to(module.bias.shape))
        grads, size = cotangent.tensor, (len(inputs), math.prod(inputs.shape[1:-1]))
        return Product(
            grads.reshape(len(grads), *size, grads.shape[-1]),
            inputs.reshape(*size, inputs.shape[-1]),
        )

    def _jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        weight: Tensor = module.weight
        return matmul(mat.to(weight.dtype), weight)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > 1

    def hessian_is_zero(self, module: Any) -> bool:
        return True
