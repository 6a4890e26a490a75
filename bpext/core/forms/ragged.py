"""Forms whose rows have owners: the tokens of an expert or a document, or a graph's nodes.

Whatever reads the factors of the ordinary form gets them padded to the longest sample.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from bpext.core.forms.banded import Banded
from bpext.core.forms.base import Form
from bpext.core.forms.product import Product
from bpext.core.forms.rows import Rows
from bpext.core.kernels import costs
from bpext.core.kernels.precision import alike, wide_like
from bpext.core.kernels.runs import Runs, Samples, beside, gathered, with_zero_row


class Ragged(Banded):
    """The rows of a weight's use, as they came.

    Args:
        grad_rows: [V, R, O].
        input_rows: [R, ...].
        runs: Whose they are.
        shape: That of the weight.
        counted: [R], false at rows that are padding although they have an owner.
    """

    def __init__(
        self,
        grad_rows: Tensor,
        input_rows: Tensor,
        runs: Runs,
        shape: Sequence[int],
        counted: Tensor | None = None,
    ) -> None:
        self.grad_rows, self.input_rows, self.counted = grad_rows, input_rows, counted
        self.runs, self.positions = runs, runs.longest
        Form.__init__(self, len(grad_rows), runs.samples, shape, wide_like(grad_rows))

    @abstractmethod
    def _regular(self, grads: Tensor, inputs: Tensor) -> Form:
        """The ordinary form of factors [V, N, T, O] and [N, T, ...]."""

    def _padded(self, rows: Tensor, axis: int = 0) -> Tensor:
        return gathered(with_zero_row(rows, axis), self.runs.places(), axis)

    @functools.cached_property
    def grads(self) -> Tensor:
        return self._padded(self.grad_rows, 1)

    @functools.cached_property
    def real(self) -> Tensor:  # type: ignore[override]
        every = self.like.new_ones(len(self.input_rows), dtype=torch.bool)
        return self._padded(every if self.counted is None else self.counted)

    def bands(self, samples: list[Samples]) -> list[Form]:
        grads, inputs = with_zero_row(self.grad_rows, 1), with_zero_row(self.input_rows, 0)
        places = map(self.runs.places, samples)
        return [self._regular(gathered(grads, at, 1), gathered(inputs, at, 0)) for at in places]

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        grads, inputs, owners = self.grad_rows[:1], self.input_rows, self.runs.owners
        if self.runs.gaps:
            owned, owners = beside(self.like, self.runs.owned), owners[self.runs.owned]
            grads, inputs = grads.index_select(1, owned), inputs.index_select(0, owned)
        rows = self._regular(grads[:, :, None], inputs[:, None])
        return rows.weighted_sum(None if weights is None else weights[beside(weights, owners)])


class RaggedProduct(Ragged, Product):  # type: ignore[override]
    def __init__(
        self,
        grad_rows: Tensor,
        input_rows: Tensor,
        runs: Runs,
        flipped: bool,
        shape: Sequence[int] | None = None,
    ) -> None:
        sizes = grad_rows.shape[2], input_rows.shape[1]
        self.flipped, self.matrix = flipped, sizes[::-1] if flipped else sizes
        super().__init__(
            *alike(grad_rows, input_rows), runs, self.matrix if shape is None else shape
        )
        self.splits_rows = self.shape[:1] == self.matrix[:1]

    @functools.cached_property
    def inputs(self) -> Tensor:  # type: ignore[override]
        return self._padded(self.input_rows)

    def _regular(self, grads: Tensor, inputs: Tensor) -> Form:
        return Product(grads, inputs, self.flipped, self.shape)

    def _viewed(self, flipped: bool, shape: Sequence[int]) -> Form:
        return RaggedProduct(self.grad_rows, self.input_rows, self.runs, flipped, shape)

    def layer(self) -> costs.Layer:
        return Product.layer(self)

    def is_worth_expanding(self) -> bool:
        layer = self.layer()._replace(positions=len(self.input_rows) // max(self.samples, 1))
        return costs.explicit_is_worth_keeping(layer, self.grad_rows, self.input_rows)


class RaggedRows(Ragged, Rows):  # type: ignore[override]
    """Its `input_rows` are the indices into the table."""

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.grad_rows.shape[2]

    @functools.cached_property
    def indices(self) -> Tensor:  # type: ignore[override]
        return self._padded(self.input_rows)

    def _regular(self, grads: Tensor, inputs: Tensor) -> Form:
        return Rows(grads, inputs, self.shape)

    def layer(self) -> costs.Layer:
        return costs.Layer(self.columns, self.samples, 1, self.width, self.width)


def joined_runs(forms: Sequence[Ragged]) -> Runs:
    return Runs(torch.cat([form.runs.owners for form in forms]), forms[0].samples)


def joined(uses: Sequence[RaggedProduct]) -> Form:
    """The sum of several uses of one matrix."""
    grads, inputs = zip(*[(use.grad_rows, use.input_rows) for use in uses])
    factors = torch.cat(grads, 1), torch.cat(inputs)
    return RaggedProduct(*factors, joined_runs(uses), uses[0].flipped, uses[0].shape)
