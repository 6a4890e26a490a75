"""Derivatives of the layers that scale and shift by feature: the normalisations and PReLU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.derivatives.basederivatives import FormDerivatives
from bpext.core.forms import Dense, Form
from bpext.core.forms.base import widen
from bpext.core.samples.cotangent import Cotangent


def per_channel(cotangent: Cotangent) -> Form:
    """The form of a vector that was broadcast along axis 1."""
    channels, *space = cotangent.shape[1:]
    return Dense(cotangent.summed_to([channels, *[1] * len(space)])).reshaped([channels])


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


def by_batch(inputs: Tensor, mean: Tensor | None, variance: Tensor | None, eps: float) -> Tensor:
    """Normalise each channel by the given statistics, or without any by the batch's own."""
    inputs = widen(inputs)
    if mean is None or variance is None:
        return F.batch_norm(inputs, None, None, training=True, eps=eps)
    return F.batch_norm(inputs, mean.to(inputs.dtype), variance.to(inputs.dtype), eps=eps)


class _ChannelwiseDerivatives(FormDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        """What the weight multiplies."""
        raise NotImplementedError

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        if param_str == "weight":
            cotangent = cotangent.times(self.scaled(module, widen(inputs)))
        return self.summed(module, cotangent)

    def summed(self, module: Any, cotangent: Cotangent) -> Form:
        return per_channel(cotangent)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > 1


class LayerNormDerivatives(_ChannelwiseDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        return F.layer_norm(inputs, module.normalized_shape, eps=module.eps)

    def summed(self, module: Any, cotangent: Cotangent) -> Form:
        return Dense(cotangent.summed_to(module.normalized_shape))

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > len(module.normalized_shape)


class RMSNormDerivatives(LayerNormDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        return F.rms_norm(inputs, module.normalized_shape, eps=module.eps)


class GroupNormDerivatives(_ChannelwiseDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        return torch.group_norm(inputs, module.num_groups, eps=module.eps)


class BatchNormNdDerivatives(_ChannelwiseDerivatives):
    """With batch statistics, the per-sample gradients are each sample's share of the total."""

    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        mean = None if module.training else module.running_mean
        return by_batch(inputs, mean, module.running_var, module.eps)

    def hessian_is_zero(self, module: Any) -> bool:
        return not module.training and module.running_mean is not None


class InstanceNormDerivatives(_ChannelwiseDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        if module.track_running_stats and not module.training:
            return by_batch(inputs, module.running_mean, module.running_var, module.eps)
        return F.instance_norm(inputs, eps=module.eps)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return bool(len(input_shape) > module._get_no_batch_dim())


class PReLUDerivatives(_ChannelwiseDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        return inputs.clamp(max=0)

    def summed(self, module: Any, cotangent: Cotangent) -> Form:
        shared = module.weight.numel() == 1
        return Dense(cotangent.summed_to(module.weight.shape)) if shared else per_channel(cotangent)

    def hessian_is_zero(self, module: Any) -> bool:
        return True
