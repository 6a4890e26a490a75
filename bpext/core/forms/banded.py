"""Read a form in bands of samples of like length, so that one long sample pads no short ones."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Set

import torch
from torch import Tensor

from bpext.core.forms.base import Form, Need, Summary, named
from bpext.core.forms.product import OUTER, PLAIN
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs, memory
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.runs import Runs, Samples
from bpext.utils.constants import constant

#: The axis of the samples, in the statistics that have one.
_SAMPLE_AXES = {Need.DENSE: 1, Need.SQUARED_NORMS: 0, Need.SAMPLE_SQUARES: 0}
#: The methods whose work does not yield the total too.
_WITHOUT_TOTAL = {costs.GRAM, OUTER, Rows.last_method}


class Banded(Form):
    """Comes first among the bases of a form. The other base serves what bands do not."""

    runs: Runs

    @abstractmethod
    def bands(self, samples: list[Samples]) -> list[Form]:
        """The form of each of these sets of samples."""

    @abstractmethod
    def layer(self) -> costs.Layer:
        """A linear layer that costs as much for each row."""

    def _bands(self) -> tuple[list[Samples], list[Form]]:
        """The samples of each, and their form."""
        least_saving = costs.rows_worth_a_band(self.layer(), self.numel, self.like.device)
        samples = self.runs.bands(least_saving)
        return samples, self.bands(samples)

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

    def explicit(self) -> Tensor:
        samples, bands = self._bands()
        return self._in_order(samples, [band.explicit() for band in bands], 1)

    def dots_with(self, queries: Tensor) -> Tensor:
        samples, bands = self._bands()
        return self._in_order(samples, [band.dots_with(queries) for band in bands])

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        samples, bands = self._bands()
        return self._in_order(samples, [band.projected(left, right) for band in bands])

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
        if self._pads_all(needs):
            return super().shortcuts(needs)
        if needs <= {Need.TOTAL}:
            self.last_method = PLAIN
            return {}
        samples, bands = self._bands()
        methods = [band.method(needs) for band in bands]
        self.last_method = named(methods)
        if Need.VARIANCE in needs:
            needs = {*needs, Need.TOTAL}
        elif {*methods} <= _WITHOUT_TOTAL:  # The rows give it without any padding.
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
