"""Derivatives of the layers that scale and shift by feature: the normalisations and PReLU."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bpext.core.derivatives.broadcast import bind_broadcast
from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Memo,
    OutputLayouts,
    past_copies,
    sample_axis,
)
from bpext.core.derivatives.stock import StockDerivatives
from bpext.core.forms import Dense, Form
from bpext.core.forms.base import stack
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import fused
from bpext.core.kernels.precision import widen
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout

#: What a norm saves: its input, and for most the mean and the reciprocal deviation.
_STATISTICS = ("input", "result1", "result2")


def per_channel(cotangent: Cotangent) -> Form:
    """Return the form of a vector that was broadcast along axis 1."""
    channels, *space = cotangent.shape[1:]
    return Dense(cotangent.summed_to([channels, *[1] * len(space)]).flatten(2))


def channel_bias(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    return per_channel(cotangents[0])


def standardized(inputs: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    """Normalise consecutive runs of `inputs`, one for each entry of the saved statistics."""
    runs = widen(inputs).reshape(rstd.numel(), inputs.numel() // max(rstd.numel(), 1))
    if torch.is_grad_enabled():
        # Saved statistics carry no history. Their values are kept and their derivatives added.
        live = runs if mean is None else runs - runs.mean(1, keepdim=True)
        squares = live.square().mean(1, keepdim=True)
        total = rstd.detach().reshape(-1, 1).to(runs.dtype) ** -2 + (squares - squares.detach())
        return (live * total.rsqrt()).view(inputs.shape)
    runs = runs if mean is None else runs - mean.reshape(-1, 1)
    return (runs * rstd.reshape(-1, 1)).view(inputs.shape)


def _suits_one_sweep(cotangent: Cotangent, inputs: Tensor) -> bool:
    grads, layout = cotangent
    alike = grads.dtype is inputs.dtype and grads.is_contiguous() and inputs.is_contiguous()
    plain = layout is not None and layout.axis == 0 and inputs.ndim > 2 and inputs.numel() > 0
    return alike and plain and not torch.is_grad_enabled()


def _weight_in_one_sweep(cotangent: Cotangent, inputs: Tensor, mean: Tensor, rstd: Tensor) -> Form:
    """Return a BatchNorm's form, for inputs [R, C, *space] and statistics [C].

    Its kernel gives that without any temporary, if each (row, channel) is a channel.
    """
    size = inputs.shape[:2]
    mean, rstd = (widen(x).repeat(size[0]) for x in (mean, rstd))
    planes, ones = inputs.view(1, size.numel(), -1), torch.ones_like(mean)
    backward = torch.ops.aten.native_batch_norm_backward.default
    options = planes, ones, None, None, mean, rstd, True, 0, [False, True, False]
    sums = [backward(grad.view_as(planes), *options)[1] for grad in cotangent.tensor.unbind()]
    return Dense(_by_sample(stack(sums).view(-1, *size), cotangent))


class LayerNormDerivatives(StockDerivatives):
    layers: tuple[type[nn.Module], ...] = (nn.LayerNorm,)
    kinds: Collection[str] = ("NativeLayerNorm",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        axis, shape = sample_axis(layouts, or_groups=True), op.option("normalized_shape")
        if not index or not (axis is None or 0 <= axis < len(op.shapes[0]) - len(shape)):
            return None
        saved = _STATISTICS[: 2 if op.kind == "FusedRmsNorm" else 3] if index == 1 else ()
        return Bound(_layer_norm, True, rows=saved)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > len(module.normalized_shape)


def _layer_norm(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    if index == 2 and memo:
        return Dense(memo["bias"])
    cotangent, shape = cotangents[0], op.input(index).shape
    if index == 2:
        return Dense(cotangent.summed_to(shape))
    inputs, rstd = op.tensor("input"), op.tensor("result1")
    mean, rstd = (None, rstd) if op.kind == "FusedRmsNorm" else (rstd, op.tensor("result2"))
    if not cotangent.is_in_order() or torch.is_grad_enabled() or not inputs.numel():
        return Dense(cotangent.times(standardized(inputs, mean, rstd)).summed_to(shape))
    grads, samples, width = cotangent.tensor, cotangent.layout.samples, math.prod(shape)
    weight, bias = fused.layer_norm_sums(
        grads.reshape(grads.shape[0], samples, -1, width),
        inputs.reshape(samples, -1, width),
        None if mean is None else mean.reshape(samples, -1),
        rstd.reshape(samples, -1),
    )
    if len(shape) > 1:
        weight, bias = weight.unflatten(2, shape), bias.unflatten(2, shape)
    memo["bias"] = bias
    return Dense(weight)


class RMSNormDerivatives(LayerNormDerivatives):
    """The derivatives of `nn.RMSNorm`. Without a fused kernel, its weight is a plain factor."""

    layers = (nn.RMSNorm,)
    kinds = ("FusedRmsNorm", "Mul")

    def layer_of(self, op: Operation, layouts: OutputLayouts) -> type[nn.Module] | None:
        return None if op.kind == "Mul" else nn.RMSNorm  # A product does not tell its layer.

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        return (bind_broadcast if op.kind == "Mul" else super().bind)(op, index, layouts)


class GroupNormDerivatives(StockDerivatives):
    layers = (nn.GroupNorm,)
    kinds = ("NativeGroupNorm",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not index or sample_axis(layouts):
            return None
        return Bound(_group_norm, True, rows=_STATISTICS if index == 1 else ())


def _group_norm(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    cotangent = cotangents[0]
    if index == 2:
        return Dense(memo["bias"]) if memo else per_channel(cotangent)
    inputs, mean, rstd = map(op.tensor, _STATISTICS)
    if not _suits_one_sweep(cotangent, inputs):
        return per_channel(cotangent.times(standardized(inputs, mean, rstd)))
    # With all rows' channels side by side in one image, the layer's own kernel keeps them apart.
    size = inputs.shape[:2]
    image = widen(inputs).view(1, size.numel(), -1)
    statistics = widen(mean).view(1, -1), widen(rstd).view(1, -1), image.new_empty(size.numel())
    options = *statistics, *image.shape, mean.numel(), [False, True, True]
    backward = torch.ops.aten.native_group_norm_backward.default
    sums = [backward(widen(x).view_as(image), image, *options)[1:] for x in cotangent.tensor]
    weight, memo["bias"] = (_by_sample(stack(x).view(-1, *size), cotangent) for x in zip(*sums))
    return Dense(weight)


def _by_sample(sums: Tensor, cotangent: Cotangent) -> Tensor:
    """Add up the sums [V, R, C] of each sample's rows."""
    rows = Cotangent(sums, cotangent.layout)
    is_one_each = rows.is_in_order() and rows.layout.inner == 1
    return sums if is_one_each else rows.summed_to(sums.shape[2:])


class BatchNormNdDerivatives(StockDerivatives):
    """The derivatives of BatchNorm. With batch statistics, samples get shares of the total."""

    layers = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    kinds = kinds.BATCH_NORMS

    def layer_of(self, op: Operation, layouts: OutputLayouts) -> type[nn.Module] | None:
        return _by_rank(self.layers, op)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not index or sample_axis(layouts) == -1:
            return None
        return Bound(_batch_norm_weight if index == 1 else channel_bias, True)

    def hessian_is_zero(self, module: Any) -> bool:
        return not module.training and module.running_mean is not None


def _by_rank(layers: Sequence[type[nn.Module]], op: Operation) -> type[nn.Module]:
    return layers[min(max(len(op.shapes[0]) - 3, 0), 2)]


def _batch_norm_weight(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    cotangent, inputs = cotangents[0], op.tensor("input")
    if op.uses_batch_statistics or not _suits_one_sweep(cotangent, inputs):
        return per_channel(cotangent.times(_batch_normalized(op)))
    rstd = (widen(op.tensor("running_var")) + _epsilon(op)).rsqrt()
    return _weight_in_one_sweep(cotangent, inputs, op.tensor("running_mean"), rstd)


def _epsilon(op: Operation) -> float:
    epsilon: float = op.option_or("eps", op.option_or("epsilon", None))
    return epsilon


def _batch_normalized(op: Operation) -> Tensor:
    """Return the layer's output before its weight and bias."""
    inputs = widen(op.tensor("input"))
    if op.uses_batch_statistics:
        return F.batch_norm(inputs, None, None, training=True, eps=_epsilon(op))
    mean, variance = (op.tensor(name).to(inputs.dtype) for name in ("running_mean", "running_var"))
    return F.batch_norm(inputs, mean, variance, eps=_epsilon(op))


class InstanceNormDerivatives(StockDerivatives):
    """The derivatives of InstanceNorm: a BatchNorm of one image, with all samples' channels."""

    layers = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    kinds = kinds.BATCH_NORMS
    samples_axis = 1

    def layer_of(self, op: Operation, layouts: OutputLayouts) -> type[nn.Module] | None:
        if layouts is None or sample_axis(layouts) != 1 or op.shapes[0][0] != 1:
            return None
        for repeat in [past_copies(edge)[0].op for edge in op.inputs[1:] if edge is not None]:
            if repeat.kind != "Repeat" or layouts[0].owners is not None:
                return None
            source, shape = repeat.input(0).op, repeat.input(0).shape
            if len(shape) != 1 or not source.rearranged_leaf or layouts[0].inner % shape[0]:
                return None
        return _by_rank(self.layers, op)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        return Bound(_instance_norm, edge=_repeated(op, index)) if index else None

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return bool(len(input_shape) > module._get_no_batch_dim())


def _repeated(op: Operation, index: int) -> Edge:
    return past_copies(op.input(index))[0].op.input(0)


def _instance_norm(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    grads, layout = cotangents[0].times(_batch_normalized(op)) if index == 1 else cotangents[0]
    assert layout is not None
    (channels,) = _repeated(op, index).shape
    rows = Layout(layout.samples, 0, layout.inner // channels)
    return per_channel(Cotangent(grads[:, 0].unflatten(1, (-1, channels)), rows))


class PReLUDerivatives(StockDerivatives):
    layers = (nn.PReLU,)
    kinds = ("PreluKernel",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        return bind_broadcast(op, index, layouts)

    def hessian_is_zero(self, module: Any) -> bool:
        return True
