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
from bpext.core.recording.binding import binding_of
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


def _weight_in_one_sweep(grads: Tensor, inputs: Tensor, mean: Tensor, rstd: Tensor) -> Form:
    """The weight's form, for `grads` [V, N, C, *space] and statistics that broadcast to [N, C].

    BatchNorm's kernel gives it without any temporary, if each (sample, channel) is a channel.
    """
    size = inputs.shape[:2]
    mean, rstd = (x.to(inputs.dtype).expand(size).flatten().contiguous() for x in (mean, rstd))
    planes, ones = inputs.view(1, len(mean), -1), torch.ones_like(mean)
    backward = torch.ops.aten.native_batch_norm_backward.default
    options = planes, ones, None, None, mean, rstd, True, 0, [False, True, False]
    sums = [backward(grad.view_as(planes), *options)[1] for grad in grads]
    return Dense(torch.stack(sums).view(-1, *size))


class _ChannelwiseDerivatives(FormDerivatives):
    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        """What the weight multiplies."""
        raise NotImplementedError

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        if param_str != "weight":
            return self.summed(module, cotangent)
        grads, inputs = cotangent.tensor, widen(inputs)
        alike = grads.dtype is inputs.dtype and grads.is_contiguous() and inputs.is_contiguous()
        fusable = alike and inputs.ndim > 2 and inputs.numel() and not torch.is_grad_enabled()
        if fusable and (moments := self.moments(module, inputs)) is not None:
            return _weight_in_one_sweep(grads, inputs, *moments)
        return self.summed(module, cotangent.times(self.scaled(module, inputs)))

    def moments(self, module: Any, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        """The mean and the reciprocal deviation of each (sample, channel), if they are at hand."""
        return None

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

    def moments(self, module: Any, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        binding = binding_of(module)
        op = None if binding is None else binding.operation
        if op is None or op.kind != "NativeGroupNorm" or not inputs.is_set_to(op.tensor("input")):
            return None
        each = inputs.shape[1] // module.num_groups
        mean, rstd = (op.tensor(name).repeat_interleave(each, 1) for name in ("result1", "result2"))
        return mean, rstd


class BatchNormNdDerivatives(_ChannelwiseDerivatives):
    """With batch statistics, the per-sample gradients are each sample's share of the total."""

    def scaled(self, module: Any, inputs: Tensor) -> Tensor:
        mean = None if module.training else module.running_mean
        return by_batch(inputs, mean, module.running_var, module.eps)

    def moments(self, module: Any, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        if module.training or module.running_mean is None:
            return None
        return module.running_mean, (widen(module.running_var) + module.eps).rsqrt()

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
