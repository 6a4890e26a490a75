"""One pass over explicit gradients, tile by tile, which feeds every statistic that needs them."""

from __future__ import annotations

import math
from collections.abc import Set

import torch
from torch import Tensor

from bpext.core.forms.base import Form
from bpext.core.kernels import costs, memory
from bpext.core.kernels.moments import Moments, Reductions, norms_of_pieces, subtract_squared_mean
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.slicing import ALL, slices

# A variance of this share of the squared mean loses less than two digits.
_LEAST_SPREAD = 1 / 32


class Stream:
    """A pass over tiles of samples and rows, each small enough to stay in cache.

    With `centred`, the variance comes from squares around the running mean, at one more sweep.
    Otherwise it comes from plain squares, and is computed again if those have lost its digits.
    """

    def __init__(self, form: Form, needs: Set[Need], centred: bool) -> None:
        self.form, self.needs = form, needs
        self.shape = form.shape or (1,)
        like, count = form.like, form.samples
        self.dense = self.sample_squares = self.norms = self.dots = self.sums = self.squares = None
        if Need.DENSE in needs:
            self.dense = memory.allocate((form.columns, count, *self.shape), like)
        if Need.SAMPLE_SQUARES in needs:
            self.sample_squares = memory.allocate((count, *self.shape), like)
        if Need.SQUARED_NORMS in needs:
            self.norms = like.new_zeros(count)
        if Need.DOTS in needs:
            self.dots = like.new_zeros(count, count)
        # If centred, these two hold the mean and the squares around it.
        self.centred = centred and Need.VARIANCE in needs
        if needs & {Need.VARIANCE, Need.TOTAL}:
            self.sums = like.new_empty(self.shape)
        if needs & {Need.VARIANCE, Need.SUM_OF_SQUARES}:
            self.squares = like.new_empty(self.shape)

    def _tiling(self) -> tuple[int, list[slice]]:
        """Return the number of samples in a tile, and the ranges of rows."""
        form = self.form
        at_once, budget = form.tile_size()
        if self.dots is not None:
            at_once, budget = form.samples, costs.block_numbers(form.like.device)
        at_once = min(at_once, form.samples)
        rows = budget * self.shape[0] // (at_once * form.numel)
        # Whole samples are contiguous in a dense result, so they can be written in place.
        whole = rows >= self.shape[0] or not form.splits_rows
        whole = whole or (self.dense is not None and self.dots is None)
        return at_once, [ALL] if whole else slices(self.shape[0], rows)

    def run(self) -> Summary:
        at_once, row_ranges = self._tiling()
        heights = [len(range(self.shape[0])[rows]) for rows in row_ranges]
        largest = at_once * heights[0] * math.prod(self.shape[1:])
        like = self.form.like
        if largest > 2 * costs.block_numbers(like.device):
            memory.require(largest * 8, like.device, "A block of gradients")
        buffer = like.new_empty(largest)
        for rows, height in zip(row_ranges, heights):
            size = (at_once, height, *self.shape[1:])
            self._sweep(rows, buffer[: math.prod(size)].view(size))
        return self._finish()

    def _sweep(self, rows: slice, scratch: Tensor) -> None:
        """Visit these rows of every sample and column, in tiles of the shape of `scratch`."""
        form, at_once = self.form, len(scratch)
        places = form.places(at_once)
        in_place = self.dense is not None and rows == ALL
        if self.dense is not None and in_place:
            outs = [self.dense[place] for place in places]
        else:
            last = scratch[: form.samples - places[-1][1].start]
            outs = [last if part.stop == form.samples else scratch for _, part in places]
        moments = self._moments(scratch)
        norms = []
        for (column, samples), out, tile in zip(places, outs, form.tiles(at_once, rows, outs)):
            if tile is not out:
                tile = tile.reshape(out.shape)
            if self.dense is not None and not (in_place and tile.data_ptr() == out.data_ptr()):
                self.dense[column, samples, rows] = tile
            if self.norms is not None:
                norms.append(norms_of_pieces(tile))
            if self.dots is not None:
                self.dots.addmm_(tile.flatten(1), tile.flatten(1).T)
            if self.sample_squares is not None:
                if column:
                    self.sample_squares[samples, rows].addcmul_(tile, tile)
                else:
                    torch.mul(tile, tile, out=self.sample_squares[samples, rows])
            if moments is not None:
                moments.add(tile)
        if self.norms is not None:
            self.norms += torch.cat(norms).square_().sum(1)
        if moments is not None:
            moments.merge_into(*(x if x is None else x[rows] for x in (self.sums, self.squares)))

    def _moments(self, scratch: Tensor) -> Moments | Reductions | None:
        if self.sums is None and self.squares is None:
            return None
        wanted = self.sums is not None, self.squares is not None, self.centred
        if costs.card_of(scratch.device) is not None and scratch.shape[0] > 1:
            return Reductions(*wanted)
        affordable = costs.lanes_are_affordable(scratch.numel(), scratch.device)
        return Moments(scratch if affordable else scratch[:1], *wanted)

    def _variance_from(self, sums: Tensor, squares: Tensor) -> Tensor:
        count = self.form.samples
        variance = squares / count if Need.SUM_OF_SQUARES in self.needs else squares.div_(count)
        if subtract_squared_mean(variance, sums, count, _LEAST_SPREAD) is None:
            return variance
        again = Stream(self.form, {Need.VARIANCE}, centred=True).run()
        return again[Need.VARIANCE].view(self.shape)

    def _finish(self) -> Summary:
        count, sums, squares, variance = self.form.samples, self.sums, self.squares, None
        if self.centred:
            assert sums is not None and squares is not None
            variance = squares
            if Need.SUM_OF_SQUARES in self.needs:
                squares = torch.addcmul(squares, sums, sums, value=count)
            variance.div_(count)
            sums.mul_(count)
        elif Need.VARIANCE in self.needs:
            assert sums is not None and squares is not None
            variance = self._variance_from(sums, squares)
        shaped = {
            Need.DENSE: self.dense,
            Need.SAMPLE_SQUARES: self.sample_squares,
            Need.TOTAL: sums,
            Need.SUM_OF_SQUARES: squares,
            Need.VARIANCE: variance,
        }
        found = {
            need: x if x is None or self.form.shape else x.squeeze(-1) for need, x in shaped.items()
        }
        found |= {Need.SQUARED_NORMS: self.norms, Need.DOTS: self.dots}
        return {need: x for need, x in found.items() if x is not None and need in self.needs}
