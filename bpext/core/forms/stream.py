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
_MOMENTS = Need.TOTAL, Need.SUM_OF_SQUARES


class Stream:
    """A pass over tiles of samples and rows, each small enough to stay in cache.

    With `centred`, the variance comes from squares around the running mean, at one more sweep.
    Otherwise it comes from plain squares, and is computed again if those have lost its digits.
    """

    def __init__(self, form: Form, needs: Set[Need], centred: bool) -> None:
        self.form, self.needs = form, needs
        self.shape = form.shape or (1,)
        self.centred = centred and Need.VARIANCE in needs
        like, count = form.like, form.samples
        #: If centred, the total and the sum of squares hold the mean and the squares around it.
        self.found = found = Summary()
        if Need.DENSE in needs:
            found[Need.DENSE] = memory.allocate((form.columns, count, *self.shape), like)
        if Need.SAMPLE_SQUARES in needs:
            found[Need.SAMPLE_SQUARES] = memory.allocate((count, *self.shape), like)
        if Need.SQUARED_NORMS in needs:
            found[Need.SQUARED_NORMS] = like.new_zeros(count)
        if Need.DOTS in needs:
            found[Need.DOTS] = like.new_zeros(count, count)
        for need in _MOMENTS:
            if need in needs or Need.VARIANCE in needs:
                found[need] = like.new_empty(self.shape)

    def _tiling(self) -> tuple[int, list[slice]]:
        """Return the number of samples in a tile, and the ranges of rows."""
        form = self.form
        at_once, budget = form.tile_size()
        if Need.DOTS in self.needs:
            at_once, budget = form.samples, costs.block_numbers(form.like.device)
        at_once = min(at_once, form.samples)
        rows = budget * self.shape[0] // (at_once * form.numel)
        # Whole samples are contiguous in a dense result, so they can be written in place.
        whole = rows >= self.shape[0] or not form.splits_rows
        whole = whole or (Need.DENSE in self.needs and Need.DOTS not in self.needs)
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
        if Need.VARIANCE in self.needs:
            self.found[Need.VARIANCE] = self._variance()
        found = {need: self.found[need] for need in self.needs}
        if not self.form.shape:  # A scalar was given an axis of rows.
            for need in found.keys() - {Need.SQUARED_NORMS, Need.DOTS}:
                found[need] = found[need].squeeze(-1)
        return found

    def _sweep(self, rows: slice, scratch: Tensor) -> None:
        """Visit these rows of every sample and column, in tiles of the shape of `scratch`."""
        form, found, at_once = self.form, self.found, len(scratch)
        dense, squares, dots = map(found.get, (Need.DENSE, Need.SAMPLE_SQUARES, Need.DOTS))
        places, in_place = form.places(at_once), rows == ALL
        if dense is not None and in_place:
            outs = [dense[place] for place in places]
        else:
            last = scratch[: form.samples - places[-1][1].start]
            outs = [last if part.stop == form.samples else scratch for _, part in places]
        moments, norms = self._moments(scratch), []
        for (column, samples), out, tile in zip(places, outs, form.tiles(at_once, rows, outs)):
            if tile is not out:
                tile = tile.reshape(out.shape)
            if dense is not None and not (in_place and tile.data_ptr() == out.data_ptr()):
                dense[column, samples, rows] = tile
            if Need.SQUARED_NORMS in found:
                norms.append(norms_of_pieces(tile))
            if dots is not None:
                dots.addmm_(tile.flatten(1), tile.flatten(1).T)
            if squares is not None and column:
                squares[samples, rows].addcmul_(tile, tile)
            elif squares is not None:
                torch.mul(tile, tile, out=squares[samples, rows])
            if moments is not None:
                moments.add(tile)
        if norms:
            found[Need.SQUARED_NORMS] += torch.cat(norms).square_().sum(1)
        if moments is not None:
            moments.merge_into(*(found[need][rows] if need in found else None for need in _MOMENTS))

    def _moments(self, scratch: Tensor) -> Moments | Reductions | None:
        sums, squares = (need in self.found for need in _MOMENTS)
        if not (sums or squares):
            return None
        if costs.card_of(scratch.device) is not None and scratch.shape[0] > 1:
            return Reductions(sums, squares, self.centred)
        affordable = costs.lanes_are_affordable(scratch.numel(), scratch.device)
        return Moments(scratch if affordable else scratch[:1], sums, squares, self.centred)

    def _variance(self) -> Tensor:
        """Compute the variance, and leave the total and the sum of squares if they are needed."""
        count, keeps_squares = self.form.samples, Need.SUM_OF_SQUARES in self.needs
        sums, squares = (self.found[need] for need in _MOMENTS)
        variance = squares / count if keeps_squares else squares.div_(count)
        if self.centred:
            if keeps_squares:
                squares.addcmul_(sums, sums, value=count)
            sums.mul_(count)
        elif subtract_squared_mean(variance, sums, count, _LEAST_SPREAD) is not None:
            return Stream(self.form, {Need.VARIANCE}, True).run()[Need.VARIANCE].view(self.shape)
        return variance
