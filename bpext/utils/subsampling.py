"""Select samples by index."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from bpext.utils.constants import constant


def subsample(tensor: Tensor, dim: int = 0, subsampling: Sequence[int] | None = None) -> Tensor:
    """Return the slices of `tensor` along `dim` at these indices; all of them for `None`."""
    if subsampling is None:
        return tensor
    indices = constant(map(int, subsampling), tensor.device)
    return tensor.index_select(dim, indices % tensor.shape[dim])


def spread(tensor: Tensor, dim: int, subsampling: Sequence[int] | None, size: int) -> Tensor:
    """Undo `subsample` as far as that can be: the slices that were not selected are zero."""
    if subsampling is None:
        return tensor
    places = {index % size: place for place, index in enumerate(subsampling)}
    full = tensor.new_zeros(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
    indices = constant(places, tensor.device)
    return full.index_copy(dim, indices, subsample(tensor, dim, list(places.values())))
