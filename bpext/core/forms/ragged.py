"""Gradients from rows that have owners: an expert's or a document's tokens, or a graph's nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from bpext.core.forms.base import Form, LayerForm, methods_of
from bpext.core.forms.composite import Sum
from bpext.core.forms.product import OUTER, PLAIN, Product
from bpext.core.forms.rows import ROWS
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs, memory
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.runs import Runs, Samples, beside, gathered, with_zero_row
from bpext.core.kernels.slicing import ALL
from bpext.utils.constants import constant

#: The axis of the samples, in the statistics that have one.
_SAMPLE_AXES = {Need.DENSE: 1, Need.SQUARED_NORMS: 0, Need.SAMPLE_SQUARES: 0}
#: The methods whose work does not yield the total too.
_WITHOUT_TOTAL = {costs.GRAM, OUTER, ROWS}


class Ragged(Form):
    """The form of samples that have different numbers of rows.

    They are read in bands of like length, so that one long sample pads no short ones.

    Args:
        uses: For each kind of use, its form as if one sample had all rows, and whose these are.
    """

    def __init__(self, *uses: tuple[LayerForm, Runs]) -> None:
        self.uses, (first, self._runs) = uses, uses[0]
        super().__init__(first.columns, self._runs.samples, first.shape, first.like)
        if len(uses) > 1:
            self._runs = Runs(torch.cat([runs.owners for _, runs in uses]), self.samples)

    @functools.cached_property
    def padded(self) -> LayerForm | Sum:
        """The same gradients with ordinary factors, padded to the longest sample."""
        (form,) = self._bands_of([tuple(range(self.samples))], marks_padding=True)
        return form

    def _bands_of(self, bands: list[Samples], marks_padding: bool = False) -> list[LayerForm | Sum]:
        by_use = [_gathered(form, runs, bands, marks_padding) for form, runs in self.uses]
        return [Sum(parts) if len(parts) > 1 else parts[0] for parts in zip(*by_use)]

    def _bands(self) -> tuple[list[Samples], list[LayerForm | Sum]]:
        """Return the samples of each band, and their form."""
        widest = max((form.layer() for form, _ in self.uses), key=lambda x: x.height + x.channels)
        layer = widest._replace(positions=min(widest.positions, self._runs.longest))
        samples = self._runs.bands(costs.rows_worth_a_band(layer, self.numel, self.like.device))
        return samples, self._bands_of(samples)

    def _in_order(self, samples: list[Samples], values: list[Tensor], axis: int = 0) -> Tensor:
        """Put together what the bands have for each of their samples."""
        first = values[0]
        if first.shape[axis] == self.samples:
            return first
        shape = *first.shape[:axis], self.samples, *first.shape[axis + 1 :]
        whole = memory.allocate(shape, first).zero_()
        for own, part in zip(samples, values):
            whole.index_copy_(axis, constant(own, part.device), part)
        return whole

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        return self.padded.block(column, samples, rows, out)

    def select(self, samples: Tensor) -> Form:
        return self.padded.select(samples)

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
        return add_up(_sum_of_rows(form, runs, weights) for form, runs in self.uses)

    def is_worth_expanding(self) -> bool:
        (form, _), *others = self.uses
        if others or not isinstance(form, Product):
            return False
        positions = form.positions // max(self.samples, 1)
        layer = form.layer()._replace(samples=self.samples, positions=positions)
        return costs.explicit_is_worth_keeping(layer, form.grads, form.inputs)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        if needs <= {Need.TOTAL}:
            self.last_method = PLAIN
            return {}
        if self._must_pad(needs):
            found = summarize(self.padded, needs)
            self.last_method = self.padded.last_method
            return found
        samples, bands = self._bands()
        if Need.VARIANCE in needs:
            needs = {*needs, Need.TOTAL}
        elif {band.method(needs) for band in bands} <= _WITHOUT_TOTAL:
            needs = needs - {Need.TOTAL}  # The rows give it without any padding.
        summaries = [summarize(band, needs) for band in bands]
        self.last_method = methods_of(bands)
        parts = {need: [summary[need] for summary in summaries] for need in needs}
        found = {}
        if Need.VARIANCE in needs:
            counts = [band.samples for band in bands]
            found[Need.VARIANCE] = self._pooled(counts, parts[Need.TOTAL], parts.pop(Need.VARIANCE))
        for need, values in parts.items():
            axis = _SAMPLE_AXES.get(need)
            found[need] = add_up(values) if axis is None else self._in_order(samples, values, axis)
        return found

    def _must_pad(self, needs: Set[Need]) -> bool:
        """Tell whether bands would miss products of two samples, or hold a large result twice."""
        numbers = self.columns * self.samples * self.numel
        is_large = numbers > 16 * costs.block_numbers(self.like.device)
        by_sample = Need.DENSE in needs or Need.SAMPLE_SQUARES in needs
        return Need.DOTS in needs or (by_sample and is_large)

    def _pooled(self, counts: list[int], totals: list[Tensor], variances: list[Tensor]) -> Tensor:
        """Add the variance within the bands to that between them. Samples without rows are one."""
        if counts == [self.samples]:
            return variances[0]
        mean = functools.reduce(torch.add, totals) / self.samples
        pooled = (mean * math.sqrt(1 - sum(counts) / self.samples)).square()
        for count, total, variance in zip(counts, totals, variances):
            offset, share = torch.add(mean, total, alpha=-1 / count), count / self.samples
            pooled.add_(variance, alpha=share).addcmul_(offset, offset, value=share)
        return pooled

    def reshaped(self, shape: Sequence[int]) -> Form | None:
        return self._viewed([form.reshaped(shape) for form, _ in self.uses])

    def permuted(self, order: Sequence[int]) -> Form | None:
        return self._viewed([form.permuted(order) for form, _ in self.uses])

    def _viewed(self, views: list[Form | None]) -> Form | None:
        uses = [(x, runs) for x, (_, runs) in zip(views, self.uses) if isinstance(x, LayerForm)]
        return Ragged(*uses) if len(uses) == len(views) else None


def padded(form: Form) -> Form:
    """Give a form ordinary factors, if it is ragged."""
    return form.padded if isinstance(form, Ragged) else form


def _gathered(rows: LayerForm, runs: Runs, bands: list[Samples], marks: bool) -> list[LayerForm]:
    """Deal out `rows` to the samples of each band. With `marks`, the forms know their padding."""
    grads, inputs = with_zero_row(rows.grads[:, 0], 1), with_zero_row(rows.inputs[0], 0)
    forms = []
    for places in map(runs.places, bands):
        real = None
        if marks:  # A row of a convolution is an image, with many positions.
            count = rows.inputs.shape[1]
            flags = rows.real_positions(rows.positions).view(count, rows.positions // max(count, 1))
            real = gathered(with_zero_row(flags, 0), places, 0).flatten(1)
        factors = gathered(grads, places, 1), gathered(inputs, places, 0)
        forms.append(rows.with_factors(*factors, real))
    return forms


def _sum_of_rows(rows: LayerForm, runs: Runs, weights: Tensor | None) -> Tensor:
    """Take each row for a sample, with the weight of its owner."""
    each = rows.with_factors(rows.grads[:1].transpose(1, 2), rows.inputs.transpose(0, 1))
    owners = runs.owners
    if runs.gaps:
        each, owners = each.select(beside(rows.like, runs.owned)), owners[runs.owned]
    return each.weighted_sum(None if weights is None else weights[beside(weights, owners)])
