"""Merge square roots and Kronecker factors over batches."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.curvature.kronecker import EXPAND, Factors
from bpext.errors import RuleError, UnsupportedError
from bpext.extensions.merging import Concatenated, MergeRule, Part, added, scaled

#: The kind of a mean that counts the padding up to the batch's longest sample.
PADDED = "padded"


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


class Approximation(Factors):
    """Factors that know how they treat positions, which decides what `mean_count` counts."""

    def __init__(
        self,
        factors: Iterable[Tensor] = (),
        mean_index: int | None = None,
        mean_count: float = 0,
        kind: str = EXPAND,
    ) -> None:
        super().__init__(factors, mean_index, mean_count)
        self.kind = kind


def _kind(factors: Factors) -> str:
    return factors.kind if isinstance(factors, Approximation) else EXPAND


def _like(old: Factors, factors: Iterable[Tensor], count: float | None = None) -> Factors:
    count = old.mean_count if count is None else count
    return Approximation(factors, old.mean_index, count, _kind(old))


def _structure(factors: Factors) -> tuple[Any, ...]:
    return [len(factor) for factor in factors], factors.mean_index, _kind(factors)


class FactorByFactor(MergeRule):
    """The rule for Kronecker factors: one may be a mean, and the other is a sum like the loss."""

    def __init__(self) -> None:
        super().__init__(power=1)

    def rescale(self, result: Any, factor: float) -> Factors:
        if not isinstance(result, Factors) or len(result) - (result.mean_index is not None) != 1:
            raise RuleError(
                "A rule gave Kronecker factors that do not say which of them follows the loss. "
                "Return `Factors([B, A], mean_index=1, mean_count=N)` or `Factors([B])`, from "
                "bpext.core.curvature.kronecker."
            )
        mean = result.mean_index
        return _like(result, [scaled(x, 1 if i == mean else factor) for i, x in enumerate(result)])

    def merge(self, parts: Sequence[Part]) -> Factors:
        results: list[Factors] = [part.result for part in parts]
        first = results[0]
        if len(results) > 1 and any(_kind(result) == PADDED for result in results):
            raise UnsupportedError(
                "The samples give an embedding, a convolution or a fused layer different numbers "
                "of rows, so its Kronecker factors depend on the batch and cannot be merged. Use "
                "DiagGGNExact, or freeze that layer."
            )
        if any(_structure(result) != _structure(first) for result in results):
            raise UnsupportedError(
                "A parameter is used differently from batch to batch, so its Kronecker factors "
                "differ in kind and cannot be merged. Use DiagGGNExact, or freeze that parameter."
            )
        count = sum(result.mean_count for result in results)
        shares = [result.mean_count / (count or 1) for result in results]
        merged = []
        for index, factors in enumerate(zip(*results)):
            terms = map(scaled, factors, shares) if index == first.mean_index else factors
            merged.append(functools.reduce(added, terms))
        return _like(first, merged, count)

    def absent(self, like: Factors, samples: int) -> Factors:
        # "expand" averages over the rows that reached the layer, and the others over all samples.
        by_rows = like.mean_index is None or _kind(like) == EXPAND
        return _like(like, map(torch.zeros_like, like), 0 if by_rows else samples)

    def finish(self, result: Factors, parameter: Tensor) -> Factors:
        return _like(result, [factor.to(parameter.dtype) for factor in result])
