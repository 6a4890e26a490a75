"""Gradients that touch a few rows of a table: embeddings and indexed parameters."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from bpext.core.forms.base import LayerForm, stack
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import signed_sums
from bpext.core.kernels.moments import squared_norms, sum_of_squares
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.precision import widen
from bpext.core.kernels.slicing import ALL, slices

ROWS = "rows of a table"


class Rows(LayerForm):
    """A form in which g[v, n] is zero, except that grads[v, n, t] is added to row indices[n, t].

    Args:
        grads: [V, N, T, D], where D is the size of a row.
        indices: [N, T], none negative.
        shape: The table's shape.
        real: [N, T], false at positions that are padding.
    """

    splits_rows = True
    last_method = ROWS

    def __init__(
        self, grads: Tensor, indices: Tensor, shape: Sequence[int], real: Tensor | None = None
    ) -> None:
        self.grads, self.real = widen(grads), real
        self.inputs = self.indices = indices.long()
        columns, samples, self.positions, self.width = grads.shape
        super().__init__(columns, samples, shape, self.grads)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        size = (len(self.indices[samples]), len(range(self.shape[0])[rows]), *self.shape[1:])
        tile = self.grads.new_zeros(size) if out is None else out.zero_()
        return self.add_block(tile, column, samples, rows)

    def explicit(self) -> Tensor:
        grads = self.grads
        table = grads.new_zeros(self.columns, self.samples, self.shape[0], self.width)
        table.scatter_add_(2, self.indices.unsqueeze(2).expand(grads.shape), grads)
        return table.view(self.columns, self.samples, *self.shape)

    def add_block(self, tile: Tensor, column: int, samples: slice, rows: slice) -> Tensor:
        """Add g[column, samples, rows] to the contiguous `tile`, in place."""
        count, height = tile.shape[:2]
        grads, indices = self.grads[column, samples], self.indices[samples] - (rows.start or 0)
        inside = (indices >= 0) & (indices < height)
        offsets = height * torch.arange(count, device=indices.device)[:, None]
        places = indices.clamp(0, height - 1) + offsets
        if rows == ALL:
            places, grads = places.flatten(), grads.flatten(0, 1)
        elif costs.may_look_at_values(indices.device):
            places, grads = places[inside], grads[inside]
        else:
            places, grads = places.flatten(), grads.where(inside[..., None], 0).flatten(0, 1)
        tile.view(count * height, self.width).index_add_(0, places, grads)
        return tile

    def with_factors(self, grads: Tensor, inputs: Tensor, real: Tensor | None = None) -> Rows:
        return Rows(grads, inputs, self.shape, real)

    def layer(self) -> costs.Layer:
        return costs.Layer(self.columns, self.samples, 1, self.width, self.width)

    def method(self, needs: Set[Need]) -> str:
        return ROWS

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        grads = self.grads[0]
        grads = grads if weights is None else grads * weights.to(grads)[:, None, None]
        return self._into_table(self.indices, grads).view(self.shape)

    def dots_with(self, queries: Tensor) -> Tensor:
        tables, grads = queries.reshape(len(queries), -1, self.width), self.grads[0]
        at_once = 4 * costs.block_numbers(grads.device) // max(grads.numel(), 1)
        found = [(some[:, self.indices] * grads).sum((2, 3)) for some in tables.split(at_once or 1)]
        return torch.cat(found).T.contiguous()

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        if len(left) != self.shape[0]:
            return super().projected(left, right)
        return left[self.indices].to(self.like).mT @ signed_sums(self.grads[0], right)

    def _into_table(self, indices: Tensor, values: Tensor) -> Tensor:
        table = values.new_zeros(self.shape[0], values.shape[-1])
        return table.index_add_(0, indices.flatten(), values.flatten(0, 1))

    def merged(self) -> tuple[Tensor, Tensor]:
        """Add the rows of equal (sample, index) pairs into the first of them.

        Returns the gradients, now zero at each repeat, and a mask [N, T] of the first ones.
        """
        ordered, order = self.indices.sort(dim=1, stable=True)
        starts = torch.searchsorted(ordered.contiguous(), self.indices.contiguous())
        firsts = order.gather(1, starts)
        offsets = self.positions * torch.arange(self.samples, device=firsts.device)[:, None]
        places, flat = (firsts + offsets).flatten(), self.grads.flatten(1, 2)
        merged = [column.new_zeros(column.shape).index_add_(0, places, column) for column in flat]
        is_first = firsts == torch.arange(self.positions, device=firsts.device)
        return stack(merged).view(self.grads.shape), is_first

    def shortcuts(self, needs: Set[Need]) -> Summary:
        found: Summary = {}
        if Need.DOTS in needs:
            found[Need.DOTS] = self._dots()
        if Need.TOTAL in needs and Need.VARIANCE not in needs:
            found[Need.TOTAL] = self.weighted_sum()
        if needs <= {Need.DENSE, Need.TOTAL, Need.DOTS}:
            return found
        merged, is_first = self.merged()
        if Need.SQUARED_NORMS in needs:
            found[Need.SQUARED_NORMS] = squared_norms(merged[0].flatten(1))
        if Need.SUM_OF_SQUARES in needs:
            squares = self._into_table(self.indices, sum_of_squares(merged))
            found[Need.SUM_OF_SQUARES] = squares.view(self.shape)
        if Need.VARIANCE in needs:
            total = self._into_table(self.indices, merged[0])
            found[Need.TOTAL] = total.view(self.shape)
            found[Need.VARIANCE] = self._variance(merged[0], is_first, total).view(self.shape)
        return found

    def _variance(self, merged: Tensor, is_first: Tensor, total: Tensor) -> Tensor:
        """Add the centred squares of the samples that use a row to those of the others' zeros."""
        count, present = self.samples, is_first[..., None].to(merged.dtype)
        means = total[self.indices] / count
        users = self._into_table(self.indices, present)[self.indices].clamp(min=1)
        squares = (merged - means).square() + means.square() * ((count - users) / users)
        return self._into_table(self.indices, squares * (present / count))

    def _dots(self) -> Tensor:
        """Fill one table with each sample in turn, and let all samples look their rows up."""
        grads = self.grads[0]
        table = grads.new_zeros(self.shape[0], self.width)
        at_once = costs.block_numbers(grads.device) // max(self.positions * self.width, 1)
        parts, dots = slices(self.samples, at_once), []
        for indices, rows in zip(self.indices, grads):
            table.index_add_(0, indices, rows)
            dots += [(table[self.indices[part]] * grads[part]).sum((1, 2)) for part in parts]
            table.index_fill_(0, indices, 0)
        return torch.cat(dots).view(self.samples, self.samples)
