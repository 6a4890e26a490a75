"""Merge variances without cancellation, from each part's mean."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bpext.core.torch_api import version_of
from bpext.errors import UsageError
from bpext.extensions.merging import MergeRule, Part, scaled

_MEAN = "_bpext_mean"


def with_mean(variance: Tensor, mean: Tensor) -> Tensor:
    """Note on `variance` the mean that it was taken around, which `.grad` need not tell."""
    variance.__dict__[_MEAN] = mean, version_of(variance)
    return variance


def _mean_of(variance: Tensor) -> Tensor | None:
    mean, version = variance.__dict__.get(_MEAN, (None, None))
    return mean if version == version_of(variance) else None


class Pooled(MergeRule):
    """The variance within the parts plus that between them (Chan, Golub and LeVeque's update)."""

    def __init__(self) -> None:
        super().__init__(power=2)

    def merge(self, parts: Sequence[Part]) -> Tensor:
        if not all(_MEAN in part.result.__dict__ for part in parts):
            raise UsageError(
                "A `variance` cannot be merged, because the mean that it was taken around is "
                "unknown: it was changed after the backward pass, or a module's own rule gave it. "
                "Change it only through `remove_scale`, and state rules with "
                "`register_grad_sampler`."
            )
        variance, count = parts[0]
        mean = variance.__dict__[_MEAN][0]
        for other, samples in parts[1:]:
            count += samples
            share = samples / count
            step = other.__dict__[_MEAN][0] - mean
            variance = variance.lerp(other, share).addcmul_(step, step, value=share * (1 - share))
            mean = mean.add(step, alpha=share)
        return with_mean(variance.detach(), mean)

    def rescale(self, result: Tensor, factor: float) -> Tensor:
        variance, mean = super().rescale(result, factor), _mean_of(result)
        return variance if mean is None else with_mean(variance, scaled(mean, factor))

    def absent(self, like: Tensor, samples: int) -> Tensor:
        return with_mean(torch.zeros_like(like), torch.zeros_like(like))

    def finish(self, result: Tensor, parameter: Tensor) -> Tensor:
        return super().finish(result.detach(), parameter)
