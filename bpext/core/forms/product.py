"""Gradients that are sums of outer products: linear layers, matmuls and recurrent weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.forms.base import Form, LayerForm
from bpext.core.forms.statistics import dense, summarize_in_blocks, with_lost_norms
from bpext.core.kernels import costs, fused, grams, memory
from bpext.core.kernels.matmul import (
    add_up,
    batched_matmul,
    contract,
    matmul,
    multiplier,
    signed_sums,
    stays_narrow,
    suits_onednn,
)
from bpext.core.kernels.moments import balanced_squares, outer_norms, subtract_squared_mean
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.precision import alike, scaled, wide_like, widen
from bpext.core.kernels.slicing import ALL, slices

#: The methods beside those of the cost model: for one position, and for the total alone.
OUTER, PLAIN = "outer products", "one product"
_NORMS = frozenset({Need.SQUARED_NORMS})


class Product(LayerForm):
    """A form in which g[v, n] is the sum of the outer products of grads[v, n, t] and inputs[n, t].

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
        """Return the factors [N, T, .] along the matrix's rows and along its columns."""
        grads = self.grads[column]
        return (self.inputs, grads) if self.flipped else (grads, self.inputs)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        left, right = self.sides(column)
        if samples != ALL or rows != ALL:
            left, right = left[samples, :, rows], right[samples]
        left = left.mT
        count, height = left.shape[:2]
        out = None if out is None else out.view(count, height, self.matrix[1])
        result = batched_matmul(left, right, out)
        return result.reshape(count, *(self.shape if rows == ALL else (height, *self.shape[1:])))

    def explicit(self) -> Tensor:
        if self.columns == 1:
            left, right = self.sides()
            made = batched_matmul(left.mT, right, exact=True)
        elif self.grads.element_size() < 4 and torch_api.has_wide_product(self.grads):
            return super().explicit()
        else:
            grads, inputs = widen(self.grads), widen(self.inputs)
            made = inputs.mT @ grads if self.flipped else grads.mT @ inputs
        return made.reshape(self.columns, self.samples, *self.shape)

    def tile_size(self) -> tuple[int, int]:
        device = self.like.device
        if costs.blas_is_slow(device):
            left, right = self.sides()
            if suits_onednn(left.mT, right):  # It multiplies one pair at a time.
                return 1, costs.block_numbers(device)
        return costs.product_tile(self.numel, device)

    def tiles(self, at_once: int, rows: slice, outs: Sequence[Tensor]) -> Iterator[Tensor]:
        sides = [self.sides(column) for column in range(self.columns)]
        pairs = [zip(a[:, :, rows].mT.split(at_once), b.split(at_once)) for a, b in sides]
        multiply = multiplier(sides[0][0][:, :, rows].mT, sides[0][1])
        for (left, right), out in zip(itertools.chain(*zip(*pairs)), outs):
            matrix = left.shape[0], left.shape[1], self.matrix[1]
            place = out if out.shape == matrix else out.view(matrix)
            tile = multiply(left, right, out=place)
            yield out if tile is place else tile

    def with_factors(self, grads: Tensor, inputs: Tensor, real: Tensor | None = None) -> Product:
        return Product(grads, inputs, self.flipped, self.shape, real)

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        left, right = self.sides()
        if weights is not None:
            if self._weights_blocks():
                weights, parts = weights.to(self.like), slices(self.samples, self.tile_size()[0])
                return add_up(torch.tensordot(weights[p], self.block(0, p), 1) for p in parts)
            narrow = stays_narrow(left, self.samples * self.positions * self.numel)
            if self.matrix[0] < self.matrix[1]:
                left = scaled(left, weights, narrow)
            else:
                right = scaled(right, weights, narrow)
        if not left.is_contiguous() and left.transpose(0, 1).is_contiguous():
            left, right = left.transpose(0, 1), right.transpose(0, 1)  # Sequence-first: no copy.
        return contract(left.flatten(0, 1), right.flatten(0, 1)).reshape(self.shape)

    def _weights_blocks(self) -> bool:
        """Tell whether to weight float32 blocks, since float16 factors are too narrow for that."""
        is_native = self.grads.dtype is torch.float16 and torch_api.has_wide_product(self.grads)
        return is_native and self.samples > 0 and costs.blocks_beat_widening(self.positions)

    def dots_with(self, queries: Tensor) -> Tensor:
        if not costs.queries_go_through_layer(self.positions, len(queries), self.grads):
            return super().dots_with(queries)
        narrow, wide = self.sides()
        matrices = queries.reshape(len(queries), *self.matrix)
        if self.matrix[0] > self.matrix[1]:
            narrow, wide, matrices = wide, narrow, matrices.mT
        budget, each = 4 * costs.block_numbers(self.like.device), narrow[0].numel()
        found = []
        for some in slices(len(queries), budget // max(narrow.numel(), self.numel)):
            weight, parts = matrices[some].flatten(0, 1).T, []
            for part in slices(self.samples, max(budget, self.numel) // each):
                moved = matmul(widen(wide[part]), weight).unflatten(2, (-1, narrow.shape[2]))
                parts.append((moved * narrow[part, :, None]).sum((1, 3)))
            found.append(torch.cat(parts))
        return torch.cat(found, 1)

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        if len(left) != self.matrix[0] or not self.positions:
            return super().projected(left, right)
        rows, columns = map(signed_sums, self.sides(), (left, right))
        return rows.mT @ columns

    def is_worth_expanding(self) -> bool:
        return costs.explicit_is_worth_keeping(self.layer(), self.grads, self.inputs)

    def layer(self) -> costs.Layer:
        return costs.Layer(self.columns, self.samples, self.positions, *self.matrix)

    def method(self, needs: Set[Need]) -> str:
        if needs <= {Need.TOTAL}:
            return PLAIN
        if self.positions == 1:
            return OUTER
        if Need.DOTS in needs and costs.pairwise_gram_is_cheaper(self.layer(), self.like.device):
            rest = needs - {Need.DOTS, Need.SQUARED_NORMS}
            return self.method(rest) if rest - {Need.TOTAL} else costs.GRAM
        copied = sum(x.numel() for x in (self.grads, self.inputs) if x.stride(-1) != 1)
        return fused.choose(self.layer(), needs, self.grads, copied)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        method = self.last_method = self.method(needs)
        found = self._of_one_position(needs) if method == OUTER else {}
        if Need.DOTS in needs and costs.pairwise_gram_is_cheaper(self.layer(), self.like.device):
            found = self._dots() | found
            needs = needs - found.keys()
        if method == costs.GRAM and Need.SQUARED_NORMS in needs:
            found[Need.SQUARED_NORMS] = self._gram_norms()
        elif method == costs.FUSED:
            made = self._fused(needs)
            if made is None:
                return self.shortcuts(needs) | found
            found |= made
        return found

    def _fused(self, needs: Set[Need], known: Tensor | None = None) -> Summary | None:
        grads, inputs = self.grads, self.inputs[None]
        left, right = (inputs, grads) if self.flipped else (grads, inputs)
        return fused.reduce_product(self.layer(), needs, left, right, self.shape, known=known)

    def _gram_norms(self) -> Tensor:
        left, right = self.sides()
        if costs.may_look_at_values(left.device):
            return with_lost_norms(self, *grams.squared_norms(left, right))
        if left.element_size() < 4 and left.numel() and fused.takes(left):
            repaired = self._fused(_NORMS, fused.gram_norms(left, right))
            if repaired is not None:
                return repaired[Need.SQUARED_NORMS]
        return grams.squared_norms(left, right, double=True)[0].to(self.like.dtype).clamp(min=0)

    def _dots(self) -> Summary:
        """Return the inner products and squared norms, or nothing if they have lost digits."""
        cancels, looks = self.positions > 1, costs.may_look_at_values(self.like.device)
        dots, lost = grams.dots(*self.sides(), double=cancels and not looks)
        if looks and lost.any():
            return {}
        dots = dots.to(self.like.dtype)
        return {Need.DOTS: dots, Need.SQUARED_NORMS: dots.diagonal().clamp(min=0)}

    def _of_one_position(self, needs: Set[Need]) -> Summary:
        found: Summary = {}
        if needs & {Need.SUM_OF_SQUARES, Need.SAMPLE_SQUARES, Need.VARIANCE}:
            wide = self.with_factors(widen(self.grads), widen(self.inputs))
            found = wide._single_position_squares(needs)
        if Need.DENSE in needs and not torch.is_grad_enabled():
            found[Need.DENSE] = self._outer_products()
        if Need.SQUARED_NORMS in needs:
            found[Need.SQUARED_NORMS] = outer_norms(self.grads[0, :, 0], self.inputs[:, 0])
        return found

    def _outer_products(self) -> Tensor:
        """Write all gradients at once. With one position, tiles would only add calls."""
        result = memory.allocate((self.columns, self.samples, *self.shape), self.like)
        for column, out in enumerate(result):
            self.block(column, ALL, out=out)
        return result

    def _single_position_squares(self, needs: Set[Need]) -> Summary:
        """Read the squares of one position's outer product off the squares of its factors."""
        grads, inputs = balanced_squares(self.grads, self.inputs)
        grads = grads if self.columns == 1 else grads.sum(0, keepdim=True)
        squares = self.with_factors(grads, inputs)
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
        """Return the variance for one position. `summed` is the sum of `squares`, if at hand."""
        count, device = self.samples, total.device
        left, right = (side[:, 0] for side in self.sides())
        if count == 1:
            return total * 0
        if not costs.may_look_at_values(device) or torch.is_grad_enabled():
            if not costs.has_float64(device):
                return summarize_in_blocks(self, {Need.VARIANCE})[Need.VARIANCE]
            left, right = left.double(), right.double()
            mean_squares = (left.square() / count).T @ right.square()
            mean = (left / count).T @ right
            exact = torch.addcmul(mean_squares, mean, mean, value=-1)
            is_noise = exact < mean_squares * (4 * count * torch.finfo(exact.dtype).eps)
            return exact.to(total.dtype).masked_fill(is_noise, 0).view(self.shape)
        shares = total.new_full([count], 1 / count)
        variance = squares.weighted_sum(shares) if summed is None else summed / count
        if (lost := subtract_squared_mean(variance, total, count, grams.CANCELLED)) is not None:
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
