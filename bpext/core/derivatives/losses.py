"""Closed forms for the Hessians of the common losses, with all their options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bpext.core.derivatives.basederivatives import BaseLossDerivatives, Grads, Subsampling
from bpext.core.derivatives.hessians import Bernoulli, Categorical, Elementwise, Hessian
from bpext.core.kernels.precision import widen
from bpext.core.samples.layout import Layout
from bpext.utils.subsampling import subsample


class ClosedFormLoss(BaseLossDerivatives):
    """A loss whose Hessian is stated once, and from which all the loss methods follow."""

    def hessian(self, module: Any, weight: Tensor, varied: Mapping[int, Any]) -> Hessian | None:
        """Return the Hessian of <weight, loss> in the inputs that `varied` maps to their keys.

        It is `None` where the closed form does not apply.
        """
        raise NotImplementedError

    def _of_prediction(self, module: Any) -> Hessian:
        hessian = self.hessian(module, widen(module.input0).new_ones(()), {0: 0})
        if hessian is None:
            raise ValueError(f"Give {type(module).__name__} a target of its input's shape.")
        return hessian

    def _sqrt_hessian(
        self, module: Any, g_inp: Grads, g_out: Grads, subsampling: Subsampling = None
    ) -> Tensor:
        layouts = {0: Layout(len(module.input0), 0)}
        (columns,) = self._of_prediction(module).roots(layouts, compact=False)
        return subsample(columns.make(0, columns.count)[0], 1, subsampling)

    def _sqrt_hessian_sampled(
        self,
        module: Any,
        g_inp: Grads,
        g_out: Grads,
        mc_samples: int = 1,
        subsampling: Subsampling = None,
    ) -> Tensor:
        drawn = self._of_prediction(module).sample(mc_samples, subsampling)
        return subsample(drawn[0], 1, subsampling)

    def _make_hessian_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads
    ) -> Callable[[Tensor], Tensor]:
        hessian = self._of_prediction(module)
        return lambda mat: hessian.multiply({0: mat})[0]


def _by_element(module: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    weight = weight / inputs.numel() if module.reduction == "mean" else weight
    return weight.to(inputs.dtype).expand(inputs.shape)


class MSELossDerivatives(ClosedFormLoss):
    def hessian(self, module: Any, weight: Tensor, varied: Mapping[int, Any]) -> Hessian | None:
        inputs = widen(module.input0)
        if inputs.shape != module.input1.shape:
            return None
        directions = {key: -1.0 if number else 1.0 for number, key in varied.items()}
        shapes = dict.fromkeys(directions, inputs.shape)
        return Elementwise(2 * _by_element(module, weight, inputs), directions, shapes)


class BCEWithLogitsLossDerivatives(ClosedFormLoss):
    def hessian(self, module: Any, weight: Tensor, varied: Mapping[int, Any]) -> Hessian | None:
        if list(varied) != [0]:
            return None
        logits = widen(module.input0)
        weights = _by_element(module, weight, logits)
        if module.weight is not None:
            weights = weights * module.weight
        if module.pos_weight is not None:
            weights = weights * (1 + (module.pos_weight - 1) * module.input1)
        return Bernoulli(varied[0], logits, weights.to(logits.dtype))


class CrossEntropyLossDerivatives(ClosedFormLoss):
    """The Hessian of a weighted sum of -log p, which at each position scales with the weights."""

    def hessian(self, module: Any, weight: Tensor, varied: Mapping[int, Any]) -> Hessian | None:
        if list(varied) != [0]:
            return None
        logits, target, smoothing = widen(module.input0), module.input1, module.label_smoothing
        axis = min(logits.ndim - 1, 1)
        weight, is_mean = weight.to(logits.dtype), module.reduction == "mean"
        if not target.is_floating_point():
            target = target.long().reshape(logits.shape[:axis] + logits.shape[axis + 1 :])
            valid = target != module.ignore_index
            if module.weight is None:  # Smoothing then only moves a position's weight of one.
                share = weight / valid.sum().clamp(min=1) if is_mean else weight
                return Categorical(varied[0], logits, valid * share)
        by_class = logits.new_ones(logits.shape[axis]) if module.weight is None else module.weight
        by_class = by_class.to(logits.dtype)
        count: Tensor | int
        if target.is_floating_point():
            own = target.to(logits.dtype).movedim(axis, -1) @ by_class
            mass, count = (1 - smoothing) * own + smoothing * by_class.mean(), own.numel()
        else:
            own = by_class[target * valid] * valid
            mass, count = (1 - smoothing) * own + smoothing * by_class.mean() * valid, own.sum()
        if is_mean:
            mass = torch.where(mass == 0, mass, mass / count)
        return Categorical(varied[0], logits, mass * weight)
