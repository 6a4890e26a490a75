"""Derivatives of convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from bpext.core.derivatives.basederivatives import FormDerivatives, Grads, Subsampling
from bpext.core.derivatives.normalization import per_channel
from bpext.core.forms import Convolution, Form, Geometry
from bpext.core.samples.cotangent import Cotangent


class ConvNDDerivatives(FormDerivatives):
    """For `nn.Conv1d` to `nn.ConvTranspose3d`, with all their options."""

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        if param_str == "bias":
            return per_channel(cotangent)
        if _pads_first(module):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            inputs = F.pad(inputs, module._reversed_padding_repeated_twice, mode)
        geometry = _geometry(module, inputs.shape, cotangent.shape)
        grads, images = cotangent.by_sample(), cotangent.matching(inputs)
        return Convolution(grads, images, module.weight.shape, geometry)

    def _jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        if _pads_first(module):
            return super()._jac_t_mat_prod(module, g_inp, g_out, mat, subsampling)
        rows = mat.flatten(0, 1).to(module.weight.dtype)
        shape = (len(rows), *module.input0.shape[1:])
        pulled = _geometry(module, shape, rows.shape).input_gradient(rows, shape, module.weight)
        return pulled.unflatten(0, mat.shape[:2])

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) == len(module.kernel_size) + 2

    def hessian_is_zero(self, module: Any) -> bool:
        return True


def _pads_first(module: Any) -> bool:
    """Whether the padding is more than the kernel can do: not zeros, or unequal on two sides."""
    pads = module._reversed_padding_repeated_twice
    return module.padding_mode != "zeros" or (module.padding == "same" and pads[::2] != pads[1::2])


def _geometry(module: Any, input_shape: Sequence[int], output_shape: Sequence[int]) -> Geometry:
    zeros = [0] * len(module.kernel_size)
    padding = module.padding
    if _pads_first(module):
        padding = zeros
    elif isinstance(padding, str):
        padding = module._reversed_padding_repeated_twice[::-2]
    extra = zeros
    if module.transposed:  # `output_size` may have overridden the module's own output padding.
        options = module.stride, padding, module.dilation, module.kernel_size
        extra = [
            out - ((size - 1) * stride - 2 * pad + gap * (kernel - 1) + 1)
            for out, size, stride, pad, gap, kernel in zip(
                output_shape[2:], input_shape[2:], *options
            )
        ]
    return Geometry(
        module.stride, padding, module.dilation, module.transposed, extra, module.groups
    )


@contextmanager
def weight_jac_t_save_memory(save_memory: bool = True) -> Iterator[None]:
    """Accepted for BackPACK's sake. Convolutions always work block by block here."""
    yield
