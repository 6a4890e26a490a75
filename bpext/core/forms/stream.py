"""One pass over explicit gradients, tile by tile, which feeds every statistic that needs them."""

from __future__ import annotations

import math
from collections.abc import Set

import torch
from torch import Tensor

from bpext.core import memory
from bpext.core.forms import costs
from bpext.core.forms.base import ALL, Form, Need, Summary, slices


class Stream:
    """Cuts the gradients into tiles of samples and rows, each small enough to stay in cache."""

    def __init__(self, form: Form, needs: Set[Need]) -> None:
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
        # For the variance, these two hold the running mean and the squares around it (Welford).
        self.centred = Need.VARIANCE in needs
        if self.centred or Need.TOTAL in needs:
            self.sums = like.new_zeros(self.shape)
        if self.centred or Need.SUM_OF_SQUARES in needs:
            self.squares = like.new_zeros(self.shape)

    def _tiling(self) -> tuple[list[slice], list[slice]]:
        form, budget = self.form, costs.block_numbers(self.form.like.device)
        at_once = max(budget // form.numel, form.least_samples())
        if self.dots is not None:
            at_once = form.samples
        rows = budget * self.shape[0] // (min(at_once, form.samples) * form.numel)
        # Whole samples are contiguous in a dense result, so they can be written in place.
        whole = rows >= self.shape[0] or not form.splits_rows
        whole = whole or (self.dense is not None and self.dots is None)
        return slices(form.samples, at_once), [ALL] if whole else slices(self.shape[0], rows)

    def run(self) -> Summary:
        sample_ranges, row_ranges = self._tiling()
        heights = [len(range(self.shape[0])[rows]) for rows in row_ranges]
        largest = (sample_ranges[0].stop, heights[0], *self.shape[1:])
        memory.require(math.prod(largest) * 8, self.form.like.device, "A block of gradients")
        buffer = self.form.like.new_empty(math.prod(largest))
        for rows, height in zip(row_ranges, heights):
            running = [x if x is None else x[rows] for x in (self.sums, self.squares)]
            for samples in sample_ranges:
                size = (samples.stop - samples.start, height, *self.shape[1:])
                scratch = buffer[: math.prod(size)].view(size)
                for column in range(self.form.columns):
                    self._visit(column, samples, rows, scratch, *running)
        return self._finish()

    def _visit(
        self,
        column: int,
        samples: slice,
        rows: slice,
        scratch: Tensor,
        sums: Tensor | None,
        squares: Tensor | None,
    ) -> None:
        place = None if self.dense is None else self.dense[column, samples, rows]
        out = place if place is not None and rows == ALL else scratch
        if self.dots is None:
            tiles = self.form.tiles(column, samples, rows, out)
        else:
            tiles = iter([self.form.block(column, samples, rows, out)])
        start = samples.start
        for tile in tiles:
            tile = tile.reshape(len(tile), *scratch.shape[1:])
            part = slice(start, start + len(tile))
            if (
                self.dense is not None
                and tile.data_ptr() != self.dense[column, part, rows].data_ptr()
            ):
                self.dense[column, part, rows] = tile
            self._by_sample(tile, column, part, rows)
            if not costs.sweep_one_by_one(tile[0].numel(), tile.device):
                self._add_tile(tile, scratch[: len(tile)], start, sums, squares)
            elif sums is not None or squares is not None:
                self._add_samples(tile, scratch[0], start, sums, squares)
            start = part.stop

    def _by_sample(self, tile: Tensor, column: int, samples: slice, rows: slice) -> None:
        if self.norms is not None:
            self.norms[samples].add_(_squared_norms(tile.flatten(1)))
        if self.dots is not None:
            self.dots.addmm_(tile.flatten(1), tile.flatten(1).T)
        if self.sample_squares is not None:
            place = self.sample_squares[samples, rows]
            if column:
                place.addcmul_(tile, tile)
            else:
                torch.mul(tile, tile, out=place)

    def _add_samples(
        self, tile: Tensor, scratch: Tensor, seen: int, sums: Tensor | None, squares: Tensor | None
    ) -> None:
        for count, sample in enumerate(tile.unbind(), seen + 1):
            if self.centred:
                assert sums is not None and squares is not None
                step = torch.sub(sample, sums, out=scratch)
                sums.add_(step, alpha=1 / count)
                squares.addcmul_(step, step, value=1 - 1 / count)
                continue
            if sums is not None:
                sums.add_(sample)
            if squares is not None:
                squares.addcmul_(sample, sample)

    def _add_tile(
        self, tile: Tensor, scratch: Tensor, seen: int, sums: Tensor | None, squares: Tensor | None
    ) -> None:
        if self.centred:
            assert sums is not None and squares is not None
            mean, share = tile.mean(0), len(tile) / (seen + len(tile))
            squares += torch.sub(tile, mean, out=scratch).square_().sum(0)
            step = mean.sub_(sums)
            sums.add_(step, alpha=share)
            squares.addcmul_(step, step, value=seen * share)
            return
        if sums is not None:
            sums += tile.sum(0)
        if squares is not None:
            squares += torch.mul(tile, tile, out=scratch).sum(0)

    def _finish(self) -> Summary:
        count, sums, squares, variance = self.form.samples, self.sums, self.squares, None
        if self.centred:
            assert sums is not None and squares is not None
            variance = squares
            if Need.SUM_OF_SQUARES in self.needs:
                squares = torch.addcmul(squares, sums, sums, value=count)
            variance.div_(count)
            sums.mul_(count)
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


def _squared_norms(rows: Tensor) -> Tensor:
    """The norm kernel keeps one running sum, which loses digits on a long row; so cut it."""
    if len(rows) == 1 and rows.numel() <= costs.CPU_BLOCK:
        return torch.dot(rows[0], rows[0])
    piece = math.gcd(rows.shape[1], 4096)
    if piece < 64:
        return rows.square().sum(1)
    return torch.linalg.vector_norm(rows.unflatten(1, (-1, piece)), dim=2).square_().sum(1)
