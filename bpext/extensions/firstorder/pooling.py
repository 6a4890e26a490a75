"""Merge variances without cancellation, from each part's mean."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from bpext.core.torch_api import each, version_of
from bpext.errors import UsageError
from bpext.extensions.merging import AddUp, BulkRule, Part, scaled

_MEAN = "_bpext_mean"


def with_mean(variance: Tensor, mean: Tensor) -> Tensor:
    """Note on `variance` the mean that it was taken around, which `.grad` need not tell."""
    variance.__dict__[_MEAN] = mean, version_of(variance)
    return variance


def _mean_of(variance: Tensor) -> Tensor | None:
    mean, version = variance.__dict__.get(_MEAN, (None, None))
    return mean if version == version_of(variance) else None


def _means(variances: Sequence[Tensor]) -> list[Tensor]:
    try:
        return [variance.__dict__[_MEAN][0] for variance in variances]
    except KeyError:
        raise UsageError(
            "A `variance` cannot be merged, because the mean that it was taken around is "
            "unknown: it was changed after the backward pass, or a module's own rule gave it. "
            "Change it only through `remove_scale`, and state rules with `register_grad_sampler`."
        ) from None


class Pooled(BulkRule):
    """The variance within the parts plus that between them (Chan, Golub and LeVeque's update)."""

    def __init__(self) -> None:
        super().__init__(power=2)

    def merge(self, parts: Sequence[Part]) -> Tensor:
        (variance, count), (mean,) = parts[0], _means([parts[0].result])
        merged: Sequence[Tensor] = [with_mean(variance.detach(), mean)]
        for other, samples in parts[1:]:
            merged = self.merge_each(Part(merged, count), Part([other], samples), in_place=False)
            count += samples
        return merged[0]

    def merge_each(self, earlier: Part, later: Part, in_place: bool) -> Sequence[Tensor]:
        share = later.samples / (earlier.samples + later.samples)
        variances, means = earlier.result, _means(earlier.result)
        steps = _means(later.result)
        if in_place:
            each("sub_")(steps, means)
            each("lerp_")(variances, later.result, share)
            each("add_")(means, steps, alpha=share)
        else:
            steps = each("sub")(steps, means)
            variances = each("lerp")(variances, later.result, share)
            variances = list(map(with_mean, variances, each("add")(means, steps, alpha=share)))
        each("addcmul_")(variances, steps, steps, share * (1 - share))
        return variances

    def unstacked(self, stack: Tensor) -> Sequence[Tensor]:
        return list(map(with_mean, *map(super().unstacked, [stack, *_means([stack])])))

    def over_ranks(
        self, own: list[Tensor], counts: Sequence[int], rank: int, add_up: AddUp
    ) -> list[Tensor]:
        share = counts[rank] / (sum(counts) or 1)
        means = add_up(list(each("mul")(_means(own), share)))
        steps = each("sub")(_means(own), means)
        spreads = each("addcmul")(own, steps, steps)
        del steps
        each("mul_")(spreads, share)
        return list(map(with_mean, add_up(list(spreads)), means))

    def rescale(self, result: Tensor, factor: float) -> Tensor:
        variance, mean = super().rescale(result, factor), _mean_of(result)
        return variance if mean is None else with_mean(variance, scaled(mean, factor))

    def absent(self, like: Tensor, samples: int) -> Tensor:
        return with_mean(torch.zeros_like(like), torch.zeros_like(like))

    def finish(self, result: Tensor, parameter: Tensor) -> Tensor:
        finished: Tensor = super().finish(result.detach(), parameter)
        # `merge_ranks` may follow.
        among_ranks = distributed.is_available() and distributed.is_initialized()
        mean = _mean_of(result) if among_ranks else None
        return finished if mean is None else with_mean(finished, mean)
