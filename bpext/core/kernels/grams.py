"""Norms and inner products of sums of outer products, from the Gram matrices of their factors.

The factors are `left` [N, T, rows] and `right` [N, T, columns], and no gradient is ever formed.
Where a sample's positions cancel, squaring them first loses twice the digits that its explicit
gradient does. So a caller either asks for `double` precision, or heeds the samples that are `lost`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import batched_matmul, contract
from bpext.core.kernels.precision import widen
from bpext.core.kernels.slicing import ALL, Axis, slices

#: A sum that cancels keeps three float32 digits down to this fraction of its terms.
CANCELLED = 2e-3


def squared_norms(
    left: Tensor,
    right: Tensor,
    double: bool = False,
    axes: Sequence[Axis] = (),
) -> tuple[Tensor, Tensor]:
    """Return each sample's squared norm, and whether it is lost.

    With `axes`, `right` holds a convolution's pixels, [N, images * pixels, channels].
    """
    count, positions, height = left.shape
    as_they_are = not double and (left.element_size() >= 4 or torch_api.has_wide_product(left))
    longest = max(positions, right.shape[1])
    each = longest * (longest if as_they_are else longest + height + right.shape[2])
    pieces = []
    for part in slices(count, costs.block_numbers(left.device) // max(each, 1)):
        a, b = (left, right) if part.stop - part.start == count else (left[part], right[part])
        if not as_they_are:
            a, b = (a.double(), b.double()) if double else (widen(a), widen(b))
        pieces.append(_sum_and_trace(pairs_of(a) * _of_patches(pairs_of(b), axes)))
    norms, terms = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces))
    return norms, _is_lost(norms, terms)


def _is_lost(norms: Tensor, terms: Tensor) -> Tensor:
    """Mark the norms that have cancelled, or are NaN since one factor's matrix overflowed."""
    return torch.add(norms, terms, alpha=-CANCELLED).ge(0).logical_not_()


def pairs_of(factor: Tensor) -> Tensor:
    """Return the inner products [N, T, T] of each sample's positions."""
    return batched_matmul(factor, factor.mT, exact=True)


def _of_patches(pairs: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Add up the patches' inner products from those of their pixels, tap by tap."""
    if not axes:
        return pairs
    image, between = (-1, *(axis.size for axis in axes)), (ALL,) * len(axes)
    pads = [0, 0, *(axis.padding for axis in reversed(axes) for _ in range(2))]
    # With the samples innermost, the sums run along contiguous memory.
    pairs = pairs.permute(1, 2, 0).contiguous().unflatten(1, image).unflatten(0, image)
    pairs = F.pad(pairs, pads * 2)
    for index, axis in enumerate(axes):
        taps = (pairs[(ALL,) * (index + 1) + (tap, *between, tap)] for tap in axis.taps())
        pairs = functools.reduce(torch.add, taps)
    return pairs.flatten(0, len(axes)).flatten(1, -2).permute(2, 0, 1)


def _sum_and_trace(pairs: Tensor) -> tuple[Tensor, Tensor]:
    return pairs.sum((1, 2)), pairs.diagonal(dim1=1, dim2=2).sum(1)


def dots(left: Tensor, right: Tensor, double: bool = False) -> tuple[Tensor, Tensor]:
    """Return the inner products [N, N], and whether each sample's own is lost."""
    count, positions = left.shape[:2]
    a, b = ((side.double() if double else side).flatten(0, 1).T for side in (left, right))
    pieces = []
    for part in slices(count, costs.block_numbers(left.device) // max(count * positions**2, 1)):
        rows = slice(part.start * positions, part.stop * positions)
        pairs = contract(a[:, rows], a, exact=True) * contract(b[:, rows], b, exact=True)
        size = part.stop - part.start
        terms = pairs.diagonal(rows.start).view(size, positions).sum(1)
        pieces.append((pairs.view(size, positions, count, positions).sum((1, 3)), terms))
    products, terms = map(torch.cat, zip(*pieces))
    return products, _is_lost(products.diagonal(), terms)
