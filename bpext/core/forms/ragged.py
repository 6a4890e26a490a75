"""A Product whose rows have owners: the tokens of an expert or a document, or a graph's nodes."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from bpext.core.forms.base import Form, Need, Summary, named
from bpext.core.forms.product import OUTER, PLAIN, Product
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs, memory
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.precision import alike, wide_like
from bpext.core.kernels.runs import Runs, beside, gathered, with_zero_row

#: The axis of the samples, in the statistics that have one.
_SAMPLE_AXES = {Need.DENSE: 1, Need.SQUARED_NORMS: 0, Need.SAMPLE_SQUARES: 0}


class Ragged(Product):
    """Its statistics come from bands of samples of like length, so one long sample costs little.

    Whatever reads the factors of a `Product` gets them padded to the longest sample.

    Args:
        grad_rows: [V, R, O].
        input_rows: [R, I].
        runs: Whose they are.
        flipped: As for `Product`.
    """

    def __init__(self, grad_rows: Tensor, input_rows: Tensor, runs: Runs, flipped: bool) -> None:
        self.grad_rows, self.input_rows = alike(grad_rows, input_rows)
        self.runs, self.positions, self.flipped = runs, runs.longest, flipped
        sizes = grad_rows.shape[2], input_rows.shape[1]
        self.matrix, self.splits_rows = sizes[::-1] if flipped else sizes, True
        Form.__init__(self, len(grad_rows), runs.samples, self.matrix, wide_like(self.grad_rows))

    @staticmethod
    def joined(uses: Sequence[Ragged]) -> Form:
        """The sum of several uses of one weight."""
        runs = Runs(torch.cat([use.runs.owners for use in uses]), uses[0].samples)
        grads, inputs = zip(*[(use.grad_rows, use.input_rows) for use in uses])
        whole = Ragged(torch.cat(grads, 1), torch.cat(inputs), runs, uses[0].flipped)
        return whole.reshaped(uses[0].shape)

    @functools.cached_property
    def grads(self) -> Tensor:  # type: ignore[override]
        return gathered(with_zero_row(self.grad_rows, 1), self.runs.places, 1)

    @functools.cached_property
    def inputs(self) -> Tensor:  # type: ignore[override]
        return gathered(with_zero_row(self.input_rows, 0), self.runs.places, 0)

    @functools.cached_property
    def real(self) -> Tensor:  # type: ignore[override]
        places = beside(self.like, self.runs.places).view(self.samples, self.positions)
        return places < len(self.input_rows)

    def _bands(self) -> tuple[list[Tensor], list[Form]]:
        """The samples of each, and their form."""
        bands = self.runs.bands(costs.rows_worth_a_band(self.layer(), self.like.device))
        grads, inputs = with_zero_row(self.grad_rows, 1), with_zero_row(self.input_rows, 0)
        return [beside(self.like, samples) for samples, _ in bands], [
            Product(gathered(grads, at, 1), gathered(inputs, at, 0), self.flipped, self.shape)
            for _, at in bands
        ]

    def _in_order(self, samples: list[Tensor], values: list[Tensor], axis: int = 0) -> Tensor:
        """Put together what the bands have for each of their samples."""
        first = values[0]
        if first.shape[axis] == self.samples:
            return first
        shape = *first.shape[:axis], self.samples, *first.shape[axis + 1 :]
        whole = memory.allocate(shape, first).zero_()
        for own, part in zip(samples, values):
            whole.index_copy_(axis, own, part)
        return whole

    def explicit(self) -> Tensor:
        samples, bands = self._bands()
        return self._in_order(samples, [band.explicit() for band in bands], 1)

    def dots_with(self, queries: Tensor) -> Tensor:
        samples, bands = self._bands()
        return self._in_order(samples, [band.dots_with(queries) for band in bands])

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        samples, bands = self._bands()
        return self._in_order(samples, [band.projected(left, right) for band in bands])

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        grads, inputs, owners = self.grad_rows[:1], self.input_rows, self.runs.owners
        if self.runs.gaps:
            owned, owners = beside(self.like, self.runs.owned), owners[self.runs.owned]
            grads, inputs = grads.index_select(1, owned), inputs.index_select(0, owned)
        rows = Product(grads[:, :, None], inputs[:, None], self.flipped, self.shape)
        return rows.weighted_sum(None if weights is None else weights[beside(weights, owners)])

    def is_worth_expanding(self) -> bool:
        layer = self.layer()._replace(positions=len(self.input_rows) // max(self.samples, 1))
        return costs.explicit_is_worth_keeping(layer, self.grad_rows, self.input_rows)

    def _pads_all(self, needs: Set[Need]) -> bool:
        """Bands know no product of two samples, and would hold a large result twice."""
        is_large = not needs.isdisjoint([Need.DENSE, Need.SAMPLE_SQUARES]) and (
            self.columns * self.samples * self.numel > 16 * costs.block_numbers(self.like.device)
        )
        return Need.DOTS in needs or is_large

    def method(self, needs: Set[Need]) -> str:
        if self._pads_all(needs):
            return super().method(needs)
        if needs <= {Need.TOTAL}:
            return PLAIN
        return named(band.method(needs) for band in self._bands()[1])

    def shortcuts(self, needs: Set[Need]) -> Summary:
        if self._pads_all(needs) or needs <= {Need.TOTAL}:
            return super().shortcuts(needs)
        samples, bands = self._bands()
        methods = [band.method(needs) for band in bands]
        self.last_method = named(methods)
        if Need.VARIANCE in needs:
            needs = {*needs, Need.TOTAL}
        elif {*methods} <= {costs.GRAM, OUTER}:  # The rows then give it without any padding.
            needs = needs - {Need.TOTAL}
        summaries = [summarize(band, needs) for band in bands]
        parts = {need: [summary[need] for summary in summaries] for need in needs}
        found: Summary = {}
        if Need.VARIANCE in needs:
            counts = [band.samples for band in bands]
            found[Need.VARIANCE] = self._pooled(counts, parts[Need.TOTAL], parts.pop(Need.VARIANCE))
        for need, values in parts.items():
            axis = _SAMPLE_AXES.get(need)
            found[need] = add_up(values) if axis is None else self._in_order(samples, values, axis)
        return found

    def _pooled(self, counts: list[int], totals: list[Tensor], variances: list[Tensor]) -> Tensor:
        """The variance within the bands and between them. Samples without rows are one more."""
        if counts == [self.samples]:
            return variances[0]
        mean = functools.reduce(torch.add, totals) / self.samples
        pooled = (mean * math.sqrt(1 - sum(counts) / self.samples)).square()
        for count, total, variance in zip(counts, totals, variances):
            offset, share = torch.add(mean, total, alpha=-1 / count), count / self.samples
            pooled.add_(variance, alpha=share).addcmul_(offset, offset, value=share)
        return pooled

    def _viewed(self, flipped: bool, shape: Sequence[int]) -> Form:
        twin = copy.copy(self)
        twin.matrix = self.matrix if flipped == self.flipped else self.matrix[::-1]
        twin.flipped, twin.shape = flipped, tuple(shape)
        twin.splits_rows = twin.shape[:1] == twin.matrix[:1]
        return twin
