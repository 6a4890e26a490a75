"""Read statistics off a form: by its shortcuts, else in one shared pass over explicit blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set

import torch
from torch import Tensor

from bpext.core import memory
from bpext.core.forms import costs
from bpext.core.forms.base import ALL, Dense, Form, Need, Summary


def summarize(form: Form, needs: Iterable[Need]) -> Summary:
    """Return everything in `needs`, computing each explicit gradient at most once."""
    wanted = set(needs)
    if not form.numel:
        return Dense(form.like.new_zeros(form.columns, form.samples, *form.shape)).shortcuts(wanted)
    found = form.shortcuts(wanted)
    missing = wanted - found.keys()
    if Need.TOTAL in missing and (len(missing) == 1 or not form.cheap_blocks()):
        found[Need.TOTAL] = form.weighted_sum()
        missing.remove(Need.TOTAL)
    return found | summarize_in_blocks(form, missing) if missing else found


def summarize_in_blocks(form: Form, needs: Set[Need]) -> Summary:
    """Return everything in `needs` from explicit gradients."""
    if not torch.is_grad_enabled():
        return _Stream(form, needs).run()
    # Autograd would keep every block anyway, and cannot follow a reused buffer.
    size = form.columns * form.samples * form.numel * form.like.element_size()
    memory.require(size, form.like.device, "A differentiable per-sample gradient")
    blocks = [form.block(column, ALL) for column in range(form.columns)]
    return Dense(torch.stack(blocks)).shortcuts(needs)


def dense(form: Form) -> Tensor:
    """Return the gradients as [V, N, *P], for reading only."""
    return form.values if isinstance(form, Dense) else summarize(form, [Need.DENSE])[Need.DENSE]


def slices(length: int, most: int) -> list[slice]:
    """Cut `range(length)` into nearly equal pieces of at most `most`."""
    step = math.ceil(length / math.ceil(length / max(most, 1))) if length else 1
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class _Stream:
    """One pass over tiles of samples and rows, each small enough to stay in cache."""

    def __init__(self, form: Form, needs: Set[Need]) -> None:
        self.form, self.needs = form, needs
        self.shape = form.shape or (1,)
        self.sample_ranges, self.row_ranges = self._tiling()
        like, count = form.like, form.samples
        self.found: Summary = {}
        if Need.DENSE in needs:
            self.found[Need.DENSE] = memory.allocate((form.columns, count, *self.shape), like)
        if Need.SAMPLE_SQUARES in needs:
            self.found[Need.SAMPLE_SQUARES] = memory.allocate((count, *self.shape), like)
        if Need.SQUARED_NORMS in needs:
            self.found[Need.SQUARED_NORMS] = like.new_zeros(count)
        if Need.DOTS in needs:
            self.found[Need.DOTS] = like.new_zeros(count, count)
        # With the variance, both sums are taken around the mean of the first tile. That bounds
        # the cancellation by the number of tiles, however large the mean is.
        self.centre = like.new_empty(self.shape) if Need.VARIANCE in needs else None
        self.sums = like.new_empty(self.shape) if needs & {Need.TOTAL, Need.VARIANCE} else None
        squared = needs & {Need.SUM_OF_SQUARES, Need.VARIANCE}
        self.squares = like.new_empty(self.shape) if squared else None

    def _tiling(self) -> tuple[list[slice], list[slice]]:
        form, budget = self.form, costs.block_numbers(self.form.like.device)
        if Need.DOTS in self.needs:
            at_once = form.samples
        elif Need.DENSE in self.needs or not form.splits_rows:
            # Whole samples are contiguous in the result, so they are written in place.
            return slices(form.samples, max(budget // form.numel, form.least_samples())), [ALL]
        else:
            # Several samples to a tile spread the cost of touching the running sums.
            at_once = min(form.samples, max(budget // form.numel, 8))
        rows = budget * self.shape[0] // (at_once * form.numel)
        whole = rows >= self.shape[0] or not form.splits_rows
        return slices(form.samples, at_once), [ALL] if whole else slices(self.shape[0], rows)

    def run(self) -> Summary:
        form, result = self.form, self.found.get(Need.DENSE)
        tallest = len(range(self.shape[0])[self.row_ranges[0]])
        buffer = memory.allocate((self.sample_ranges[0].stop, tallest, *self.shape[1:]), form.like)
        for rows in self.row_ranges:
            height = len(range(self.shape[0])[rows])
            for samples in self.sample_ranges:
                size = (samples.stop - samples.start, height, *self.shape[1:])
                scratch = buffer.view(-1)[: math.prod(size)].view(size)
                for column in range(form.columns):
                    place = None if result is None else result[column, samples, rows]
                    out = place if place is not None and rows == ALL else scratch
                    tile = form.block(column, samples, rows, out).reshape(size)
                    if place is not None and tile.data_ptr() != place.data_ptr():
                        place.copy_(tile)
                    self._absorb(tile, scratch, column, samples, rows)
        return self._finish()

    def _absorb(
        self, tile: Tensor, scratch: Tensor, column: int, samples: slice, rows: slice
    ) -> None:
        found, first = self.found, column == 0 and samples.start == 0
        if Need.SQUARED_NORMS in found:
            found[Need.SQUARED_NORMS][samples] += _squared_norms(tile.flatten(1))
        if Need.DOTS in found:
            found[Need.DOTS].addmm_(tile.flatten(1), tile.flatten(1).T)
        if Need.SAMPLE_SQUARES in found:
            place = found[Need.SAMPLE_SQUARES][samples, rows]
            if column:
                place.addcmul_(tile, tile)
            else:
                torch.mul(tile, tile, out=place)
        if self.centre is not None:
            if first:
                torch.sum(tile, 0, out=self.centre[rows]).div_(len(tile))
            tile = torch.sub(tile, self.centre[rows], out=scratch)
        if self.sums is not None and self.centre is not None and first:
            self.sums[rows] = 0
        elif self.sums is not None:
            _add_samples(self.sums[rows], tile, first)
        if self.squares is not None:
            _add_samples(self.squares[rows], torch.mul(tile, tile, out=scratch), first)

    def _finish(self) -> Summary:
        found, count, sums, squares = self.found, self.form.samples, self.sums, self.squares
        if self.centre is not None:
            assert sums is not None and squares is not None
            variance = squares.addcmul_(sums, sums, value=-1 / count).div_(count).clamp_(min=0)
            found[Need.VARIANCE] = variance
            sums.add_(self.centre, alpha=count)
            if Need.SUM_OF_SQUARES in self.needs:
                squares = (variance * count).addcmul_(sums, sums, value=1 / count)
        if sums is not None and Need.TOTAL in self.needs:
            found[Need.TOTAL] = sums
        if squares is not None and Need.SUM_OF_SQUARES in self.needs:
            found[Need.SUM_OF_SQUARES] = squares
        if not self.form.shape:
            for need in found.keys() - {Need.SQUARED_NORMS, Need.DOTS}:
                found[need] = found[need].squeeze(-1)
        return found


def _squared_norms(rows: Tensor) -> Tensor:
    """The norm kernel keeps one running sum, which loses digits on a long row; so cut it."""
    piece = math.gcd(rows.shape[1], 4096)
    if piece < 64:
        return rows.square().sum(1)
    return torch.linalg.vector_norm(rows.unflatten(1, (-1, piece)), dim=2).square_().sum(1)


def _add_samples(running: Tensor, tile: Tensor, first: bool) -> None:
    if first:
        torch.sum(tile, 0, out=running)
    elif len(tile) <= 2:
        for sample in tile:
            running += sample
    else:
        running += tile.sum(0)
