"""Merge square roots and Kronecker factors over batches."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.curvature.kronecker import EXPAND, as_mean, mean_of
from bpext.core.kernels.precision import result_dtype
from bpext.errors import RuleError, UnsupportedError
from bpext.extensions.merging import Concatenated, MergeRule, Part, added, scaled


class SideBySide(Concatenated):
    """The rule for square roots [V, N, *P]. Zero columns fill up a batch of shorter sequences."""

    def __init__(self) -> None:
        super().__init__(power=0.5, axis=1)

    def merge(self, parts: Sequence[Part]) -> Tensor:
        roots = [part.result for part in parts]
        widths = [root.shape[1] for root in roots]
        merged = roots[0].new_zeros(max(map(len, roots)), sum(widths), *roots[0].shape[2:])
        for place, root in zip(merged.split(widths, 1), roots):
            place[: len(root)] = root
        return merged


Factors = Sequence[Tensor]


def _like(old: Factors, factors: Iterable[Tensor]) -> list[Tensor]:
    """Mark the new factors as means where the old ones are."""
    pairs = zip(factors, map(mean_of, old))
    return [factor if mean is None else as_mean(factor, *mean) for factor, mean in pairs]


def _structure(factors: Factors) -> list[tuple[int, str | None]]:
    """List each factor's size, with the approximation if it is a mean."""
    means = map(mean_of, factors)
    return [(len(factor), mean[1] if mean else None) for factor, mean in zip(factors, means)]


class FactorByFactor(MergeRule):
    """The rule for Kronecker factors: one may be a mean, and the other is a sum like the loss."""

    def __init__(self) -> None:
        super().__init__(power=1)

    def rescale(self, result: Any, factor: float) -> Factors:
        if not isinstance(result, list) or list(map(mean_of, result)).count(None) != 1:
            raise RuleError(
                "A rule gave Kronecker factors that do not say which of them follows the loss. "
                "Return `[B, as_mean(A, N)]` or `[B]`, with `as_mean` from "
                "bpext.core.curvature.kronecker."
            )
        return _like(result, [scaled(x, 1 if mean_of(x) else factor) for x in result])

    def merge(self, parts: Sequence[Part]) -> Factors:
        results: list[Factors] = [part.result for part in parts]
        if any(_structure(result) != _structure(results[0]) for result in results):
            raise UnsupportedError(
                "A parameter is used differently from batch to batch, so its Kronecker factors "
                "differ in kind and cannot be merged. Use DiagGGNExact, or freeze that parameter."
            )
        return [_merged(factors) for factors in zip(*results)]

    def absent(self, like: Factors, samples: int) -> Factors:
        zeros = [torch.zeros_like(factor) for factor in like]
        for zero, mean in zip(zeros, map(mean_of, like)):
            if mean is not None:
                # "expand" averages over the rows that reached the layer, the others over samples.
                as_mean(zero, 0 if mean[1] == EXPAND else samples, mean[1])
        return zeros

    def finish(self, result: Factors, parameter: Tensor) -> Factors:
        return _like(result, [factor.to(result_dtype(parameter)) for factor in result])


def _merged(factors: Factors) -> Tensor:
    means = [mean for mean in map(mean_of, factors) if mean is not None]
    if not means:
        return functools.reduce(added, factors)
    total = sum(count for count, _ in means)
    terms = (scaled(factor, count / (total or 1)) for factor, (count, _) in zip(factors, means))
    return as_mean(functools.reduce(added, terms), total, means[0][1])
