"""Gradients that are sums of outer products: linear layers, matmuls and recurrent weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set

import torch
from torch import Tensor

from bpext.core.forms.base import ALL, Form, Need, Summary, slices
from bpext.core.forms.statistics import dense, summarize_in_blocks
from bpext.core.kernels import costs, memory
from bpext.core.kernels.matmul import (
    batched_matmul,
    contract,
    multiplier,
    stays_narrow,
    suits_onednn,
)
from bpext.core.kernels.moments import squared_norms, subtract_squared_mean
from bpext.core.kernels.precision import alike, scaled, wide_like, widen

# A sum that cancels keeps three float32 digits down to this fraction of its terms.
_CANCELLED = 2e-3


class Product(Form):
    """g[v, n] is the sum over t of the outer product of grads[v, n, t] and inputs[n, t].

    Args:
        grads: [V, N, T, O].
        inputs: [N, T, I].
        flipped: The matrix is [I, O] and not [O, I].
        shape: Any shape that the matrix is viewed as.
        real: [N, T], false at positions that only pad a ragged batch.
    """

    def __init__(
        self,
        grads: Tensor,
        inputs: Tensor,
        flipped: bool = False,
        shape: Sequence[int] | None = None,
        real: Tensor | None = None,
    ) -> None:
        self.real = real
        self.grads, self.inputs = alike(grads, inputs)
        self.flipped = flipped
        columns, samples, self.positions, d_out = grads.shape
        d_in = inputs.shape[2]
        self.matrix = (d_in, d_out) if flipped else (d_out, d_in)
        like = wide_like(self.grads)
        super().__init__(columns, samples, self.matrix if shape is None else shape, like)
        self.splits_rows = self.shape[:1] == self.matrix[:1]

    def sides(self, column: int = 0) -> tuple[Tensor, Tensor]:
        """The factors [N, T, .] along the matrix's rows and along its columns."""
        grads = self.grads[column]
        return (self.inputs, grads) if self.flipped else (grads, self.inputs)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        left, right = self.sides(column)
        left, right = left[samples, :, rows].mT, right[samples]
        count, height = left.shape[:2]
        out = None if out is None else out.view(count, height, self.matrix[1])
        result = batched_matmul(left, right, out)
        return result.reshape(count, *(self.shape if rows == ALL else (height, *self.shape[1:])))

    def explicit(self) -> Tensor:
        if self.columns == 1:
            left, right = self.sides()
            made = batched_matmul(left.mT, right, exact=True)
        else:
            grads, inputs = widen(self.grads), widen(self.inputs)
            made = inputs.mT @ grads if self.flipped else grads.mT @ inputs
        return made.reshape(self.columns, self.samples, *self.shape)

    def tile_size(self) -> tuple[int, int]:
        left, right = self.sides()
        if suits_onednn(left.mT, right):  # It multiplies one pair at a time.
            return 1, costs.block_numbers(left.device)
        return costs.product_tile(self.numel, left.device)

    def tiles(self, at_once: int, rows: slice, outs: Sequence[Tensor]) -> Iterator[Tensor]:
        sides = [self.sides(column) for column in range(self.columns)]
        pairs = [zip(a[:, :, rows].mT.split(at_once), b.split(at_once)) for a, b in sides]
        multiply = multiplier(sides[0][0][:, :, rows].mT, sides[0][1])
        for (left, right), out in zip(itertools.chain(*zip(*pairs)), outs):
            matrix = left.shape[0], left.shape[1], self.matrix[1]
            place = out if out.shape == matrix else out.view(matrix)
            tile = multiply(left, right, out=place)
            yield out if tile is place else tile

    def select(self, samples: Tensor) -> Form:
        return Product(self.grads[:, samples], self.inputs[samples], self.flipped, self.shape)

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        left, right = self.sides()
        if weights is not None:
            narrow = stays_narrow(left, self.samples * self.positions * self.numel)
            if self.matrix[0] < self.matrix[1]:
                left = scaled(left, weights, narrow)
            else:
                right = scaled(right, weights, narrow)
        if not left.is_contiguous() and left.transpose(0, 1).is_contiguous():
            left, right = left.transpose(0, 1), right.transpose(0, 1)  # Sequence-first: no copy.
        return contract(left.flatten(0, 1), right.flatten(0, 1)).reshape(self.shape)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        found: Summary = {}
        single = self.positions == 1
        if single and needs & {Need.SUM_OF_SQUARES, Need.SAMPLE_SQUARES, Need.VARIANCE}:
            wide = Product(widen(self.grads), widen(self.inputs), self.flipped, self.shape)
            found = wide._single_position_squares(needs)
        if single and Need.DENSE in needs and not torch.is_grad_enabled():
            found[Need.DENSE] = self._outer_products()
        if Need.DOTS in needs and costs.pairwise_gram_is_cheaper(
            self.samples, self.positions, *self.matrix
        ):
            dots = self._dots()
            if not self._cancels(dots.diagonal()):
                found[Need.DOTS] = dots
        blocks_anyway = needs - found.keys() - {Need.SQUARED_NORMS, Need.TOTAL}
        if Need.SQUARED_NORMS in needs and (
            single or (not blocks_anyway and costs.gram_is_cheaper(self.positions, *self.matrix))
        ):
            found[Need.SQUARED_NORMS] = self.gram_norms()
        return found

    def _outer_products(self) -> Tensor:
        """With one position nothing else reads the gradients, so tiles would only add calls."""
        result = memory.allocate((self.columns, self.samples, *self.shape), self.like)
        for column, out in enumerate(result):
            self.block(column, ALL, out=out)
        return result

    def gram_norms(self) -> Tensor:
        """The squared norms in O(T^2) memory, with no explicit gradient unless digits are lost."""
        grads, inputs = self.grads[0], self.inputs
        if self.positions == 1:
            return squared_norms(grads[:, 0]) * squared_norms(inputs[:, 0])
        at_once = costs.block_numbers(grads.device) // max(self.positions**2, 1)
        pieces = []
        for part in slices(self.samples, at_once):
            pairs = _position_gram(grads[part]) * _position_gram(inputs[part])
            norms = pairs.sum((1, 2))
            if costs.may_look_at_values(grads.device):
                # Where a sample's positions cancel each other, squaring them first loses twice
                # the digits that its explicit gradient does.
                lost = norms < _CANCELLED * pairs.diagonal(dim1=1, dim2=2).sum(1)
                if lost.any():
                    chosen = self.select(lost.nonzero()[:, 0] + part.start)
                    again = summarize_in_blocks(chosen, {Need.SQUARED_NORMS})
                    norms = norms.masked_scatter(lost, again[Need.SQUARED_NORMS])
            pieces.append(norms)
        return torch.cat(pieces).clamp(min=0)

    def _cancels(self, norms: Tensor) -> bool:
        """Whether any of these squared norms, from Gram matrices, is known to have lost digits."""
        if self.positions == 1 or not costs.may_look_at_values(norms.device):
            return False
        grads, inputs = (torch.linalg.vector_norm(widen(x), dim=2) for x in self.sides())
        return bool((norms < _CANCELLED * (grads * inputs).square().sum(1)).any())

    def _dots(self) -> Tensor:
        grads, inputs = (side.flatten(0, 1).T for side in self.sides())
        count, positions = self.samples, self.positions
        at_once = costs.block_numbers(grads.device) // max(count * positions**2, 1)
        pieces = []
        for part in slices(count, at_once):
            rows = slice(part.start * positions, part.stop * positions)
            pairs = contract(grads[:, rows], grads, True) * contract(inputs[:, rows], inputs, True)
            size = (part.stop - part.start, positions, count, positions)
            pieces.append(pairs.view(size).sum((1, 3)))
        return torch.cat(pieces)

    def _single_position_squares(self, needs: Set[Need]) -> Summary:
        """With one position, the square of an outer product is an outer product of squares."""
        grads = self.grads.square()
        grads = grads if self.columns == 1 else grads.sum(0, keepdim=True)
        squares = Product(grads, self.inputs.square(), self.flipped, self.shape)
        found: Summary = {}
        if Need.SAMPLE_SQUARES in needs:
            found[Need.SAMPLE_SQUARES] = dense(squares)[0]
        if Need.SUM_OF_SQUARES in needs:
            found[Need.SUM_OF_SQUARES] = squares.weighted_sum()
        if Need.VARIANCE in needs:
            total = found[Need.TOTAL] = self.weighted_sum()
            found[Need.VARIANCE] = self._variance(total, squares, found.get(Need.SUM_OF_SQUARES))
        return found

    def _variance(self, total: Tensor, squares: Product, summed: Tensor | None) -> Tensor:
        """For one position. `summed` is the sum of `squares`, if that is at hand."""
        count, device = self.samples, total.device
        left, right = (side[:, 0] for side in self.sides())
        if count == 1:
            return total * 0
        if not costs.may_look_at_values(device) or torch.is_grad_enabled():
            if device.type == "mps":  # It has no float64.
                return summarize_in_blocks(self, {Need.VARIANCE})[Need.VARIANCE]
            left, right = left.double(), right.double()
            exact = left.square().T @ right.square() / count - (left.T @ right / count).square()
            return exact.clamp(min=0).to(total.dtype).view(self.shape)
        shares = total.new_full([count], 1 / count)
        variance = squares.weighted_sum(shares) if summed is None else summed / count
        if (lost := subtract_squared_mean(variance, total, count, _CANCELLED)) is not None:
            # Only the entries that lost their digits are computed again, from centred values.
            rows, columns = lost.view(self.matrix).nonzero().T
            for part in slices(len(rows), costs.block_numbers(device) // count):
                values = left[:, rows[part]] * right[:, columns[part]]
                centred = (values - values.mean(0)).square().mean(0)
                variance.view(self.matrix)[rows[part], columns[part]] = centred
        return variance

    def reshaped(self, shape: Sequence[int]) -> Form:
        return Product(self.grads, self.inputs, self.flipped, shape, self.real)

    def permuted(self, order: Sequence[int]) -> Form | None:
        if (same_order := super().permuted(order)) is not None:
            return same_order
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        moved = [axis for axis in order if axis in axes]
        cut = axes.index(moved[0])
        rows = math.prod(self.shape[axis] for axis in axes[:cut])
        if moved != axes[cut:] + axes[:cut] or rows != self.matrix[0]:
            return None
        shape = [self.shape[axis] for axis in order]
        return Product(self.grads, self.inputs, not self.flipped, shape, self.real)


def _position_gram(factor: Tensor) -> Tensor:
    return batched_matmul(factor, factor.mT, exact=True)
