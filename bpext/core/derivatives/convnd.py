"""Derivatives of convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bpext.core.derivatives.basederivatives import FormDerivatives, Grads, Subsampling
from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Layouts,
    may_view_parameter,
    sample_axis,
)
from bpext.core.derivatives.normalization import channel_bias, per_channel
from bpext.core.forms import Convolution, Form, Geometry
from bpext.core.graph import nodes
from bpext.core.graph.operations import Operation
from bpext.core.samples.cotangent import Cotangent


class ConvNDDerivatives(FormDerivatives):
    """For `nn.Conv1d` to `nn.ConvTranspose3d`, with all their options."""

    layers = (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
    kinds = ("Convolution",)

    def layer_of(self, op: Operation, layouts: Layouts) -> type[nn.Module]:
        return self.layers[len(op.shapes[0]) - 3 + 3 * op.option("transposed")]

    def bind(self, op: Operation, index: int, layouts: Layouts) -> Bound | None:
        if not index or sample_axis(layouts):
            return None
        if index == 2:
            return Bound(channel_bias, True, is_bias=True, rows=())
        options = nodes.geometry_of(op), may_view_parameter(op.inputs[0])
        return Bound(
            functools.partial(_kernel, *options), True, rows=None if options[1] else ("input",)
        )

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        if param_str == "bias":
            return per_channel(cotangent)
        if _pads_first(module):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            inputs = F.pad(inputs, _pads(module), mode)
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
        return bool(len(input_shape) == module.weight.ndim)

    def hessian_is_zero(self, module: Any) -> bool:
        return True


def _kernel(
    geometry: Geometry, copy: bool, op: Operation, index: int, cotangents: Cotangents, memo: Any
) -> Form:
    cotangent, inputs = cotangents[0], op.tensor("input")
    images = cotangent.matching(inputs.clone() if copy else inputs)
    real = cotangent.real(math.prod(cotangent.shape[2:]))
    return Convolution(cotangent.by_sample(), images, op.input(index).shape, geometry, real)


def _option(module: Any, name: str) -> list[int]:
    """One entry for each spatial axis. An option that was assigned later may be a bare number."""
    value = getattr(module, name)
    values = [value] if isinstance(value, int) else list(value)
    return values * (module.weight.ndim - 2) if len(values) == 1 else values


def _spans(module: Any) -> list[int]:
    """The distance from the kernel's first element to its last, along each axis."""
    kernel = module.weight.shape[2:]
    return [gap * (size - 1) for gap, size in zip(_option(module, "dilation"), kernel)]


def _pads(module: Any) -> list[int]:
    """The padding on both sides of each axis, last axis first, as `F.pad` takes it."""
    if module.padding_mode != "zeros":
        return list(module._reversed_padding_repeated_twice)
    if isinstance(module.padding, str):
        totals = [span if module.padding == "same" else 0 for span in _spans(module)]
    else:
        totals = [2 * pad for pad in _option(module, "padding")]
    return [pad for total in reversed(totals) for pad in (total // 2, total - total // 2)]


def _pads_first(module: Any) -> bool:
    """Whether the padding is more than the kernel can do: not zeros, or unequal on two sides."""
    pads = _pads(module)
    return module.padding_mode != "zeros" or pads[::2] != pads[1::2]


def _geometry(module: Any, input_shape: Sequence[int], output_shape: Sequence[int]) -> Geometry:
    stride, dilation = _option(module, "stride"), _option(module, "dilation")
    extra = [0] * len(stride)
    padding = extra if _pads_first(module) else _pads(module)[::-2]
    if module.transposed:  # `output_size` may have overridden the module's own output padding.
        axes = zip(output_shape[2:], input_shape[2:], stride, padding, _spans(module))
        extra = [
            out - (size - 1) * step + 2 * pad - span - 1 for out, size, step, pad, span in axes
        ]
    return Geometry(stride, padding, dilation, module.transposed, extra, module.groups)


@contextmanager
def weight_jac_t_save_memory(save_memory: bool = True) -> Iterator[None]:
    """Accepted for BackPACK's sake. Convolutions always work block by block here."""
    yield
