"""Gather scattered rows by their sample, padded to one length or to a few."""

from __future__ import annotations

from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.utils.constants import constant

Samples = tuple[int, ...]


class Runs:
    """The rows of each sample. All layers that see the same rows share one of these.

    Args:
        owners: The sample of each row, or -1, on the host.
        samples: How many there are. Some may have no row.

    Attributes:
        longest: The most rows that a sample has, and at least 1.
        gaps: How many rows belong to no sample.
    """

    def __init__(self, owners: Tensor, samples: int) -> None:
        self.owners, self.samples = owners, samples
        counts = torch.bincount(owners + 1, minlength=samples + 1)
        self._spans = torch.stack([counts.cumsum(0)[:-1], counts[1:]])
        self._order = F.pad(owners.argsort(stable=True), (0, 1), value=len(owners))
        self.gaps, *self._lengths = counts.tolist()
        self.longest = max([1, *self._lengths])
        self._bands: dict[int, list[Samples]] = {}
        self._places: dict[Samples, Tensor] = {}

    @property
    def is_even(self) -> bool:
        return min(self._lengths, default=1) == self.longest

    @property
    def owned(self) -> Tensor:
        """The rows that belong to a sample."""
        return self._order[self.gaps : -1]

    def places(self, samples: Samples = ()) -> Tensor:
        """List the rows of these samples or of all. One past the last row pads the shorter."""
        if samples not in self._places:
            own = samples or range(self.samples)
            with torch.inference_mode(False):
                ranks = torch.arange(max([1, *map(self._lengths.__getitem__, own)]), device="cpu")
                starts, counts = self._spans[:, constant(own, ranks.device), None]
                places = (starts + ranks).where(ranks < counts, -1)
                self._places[samples] = self._order[places]
        return self._places[samples]

    def bands(self, least_saving: int) -> list[Samples]:
        """Sort the samples that have rows into bands of like length.

        A band is cut in two wherever that spares about so many rows of padding.
        """
        least = 2 ** least_saving.bit_length() // 2  # A power of two, so that layers share bands.
        if least not in self._bands:
            ranked = sorted(range(self.samples), key=self._lengths.__getitem__, reverse=True)
            ranked = [sample for sample in ranked if self._lengths[sample]] or ranked
            lengths = [self._lengths[sample] for sample in ranked]
            steps = [0, *accumulate(len(list(run)) for _, run in groupby(lengths))]
            cuts = _cut(lengths, steps, least)
            self._bands[least] = [tuple(sorted(ranked[start:stop])) for start, stop in cuts]
        return self._bands[least]


def _cut(lengths: list[int], steps: list[int], least: int) -> list[tuple[int, int]]:
    """Cut the falling `lengths` into ranges, from the first of `steps` to the last."""
    start, *inner, stop = steps
    savings = [(lengths[start] - lengths[step]) * (stop - step) for step in inner]
    if max(savings, default=-1) < least:
        return [(start, stop)]
    best = 1 + savings.index(max(savings))
    return _cut(lengths, steps[: best + 1], least) + _cut(lengths, steps[best:], least)


def beside(like: Tensor, indices: Tensor) -> Tensor:
    """Copy the host's `indices` to a vector on the device of `like`."""
    flat = indices.flatten()
    return flat if like.is_cpu else constant(flat.tolist(), like.device)


def with_zero_row(tensor: Tensor, axis: int) -> Tensor:
    """Put `axis` first, and append zeros to it. Filling in padding afterwards is slower."""
    rows = tensor.movedim(axis, 0)  # Whole rows are copied several times as fast as slices.
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def gathered(rows: Tensor, places: Tensor, axis: int) -> Tensor:
    """Take `places` [N, K] of what `with_zero_row` returned, as two axes in the place of `axis`."""
    found = rows.index_select(0, beside(rows, places)).unflatten(0, places.shape)
    return found.movedim((0, 1), (axis, axis + 1)) if axis else found
