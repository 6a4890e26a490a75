"""Norms and inner products of sums of outer products, from the Gram matrices of their factors.

The factors are `left` [N, T, rows] and `right` [N, T, columns], and no gradient is ever formed.
Where a sample's positions cancel, squaring them first loses twice the digits that its explicit
gradient does. So a caller either asks for `double` precision, or heeds the samples that are `lost`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import batched_matmul, contract
from bpext.core.kernels.precision import alike, widen
from bpext.core.kernels.slicing import slices

#: A sum that cancels keeps three float32 digits down to this fraction of its terms.
CANCELLED = 2e-3


def squared_norms(
    left: Tensor, right: Tensor, table: tuple[Tensor, Tensor] | None = None, double: bool = False
) -> tuple[Tensor, Tensor]:
    """Return each sample's squared norm, and whether it is lost.

    `table` is indices [N, S] and rows [N, S, columns], which are added to the gradient's rows.
    """
    count, positions, height = left.shape
    as_they_are = not double and (left.element_size() >= 4 or torch_api.has_wide_product(left))
    lookups = 0 if table is None else table[0].shape[1]
    each = (positions + lookups) ** 2 + (not as_they_are) * positions * (height + right.shape[2])
    pieces = []
    for part in slices(count, costs.block_numbers(left.device) // max(each, 1)):
        a, b = (left, right) if part.stop - part.start == count else (left[part], right[part])
        if not as_they_are:
            a, b = (a.double(), b.double()) if double else (widen(a), widen(b))
        norms, terms = _sum_and_trace(_pairs(a, a) * _pairs(b, b))
        if table is not None:
            # A table's left factor is one-hot, so its inner products are look-ups.
            indices, rows = table[0][part], table[1][part].to(norms.dtype)
            own = _sum_and_trace(_pairs(rows, rows) * (indices[:, :, None] == indices[:, None]))
            touched = a.gather(2, indices[:, None].expand(-1, positions, -1))
            norms = norms + own[0] + 2 * (touched * _pairs(*alike(b, rows))).sum((1, 2))
            terms = terms + own[1]
        pieces.append((norms, terms))
    norms, terms = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces))
    return norms, norms < CANCELLED * terms


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    return batched_matmul(first, second.mT, exact=True)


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
    return products, products.diagonal() < CANCELLED * terms
