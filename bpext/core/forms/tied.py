"""Statistics of a table that is also the weight of a head.

A sample looks up few rows. At those its gradient is made explicitly, so that the two uses may
cancel there without harm. At all other rows it is the head's, which has algorithms of its own.
"""

from __future__ import annotations

from collections.abc import Set

import torch

from bpext.core.forms.product import Product
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import batched_matmul
from bpext.core.kernels.needs import Need, Summary, of_all_rows

NEEDS = frozenset({Need.TOTAL, Need.SQUARED_NORMS, Need.SUM_OF_SQUARES, Need.VARIANCE})


def summarize_tied(head: Product, table: Rows, needs: Set[Need]) -> Summary:
    """Return some of `NEEDS`, for one column."""
    needs = {*needs, Need.TOTAL} if Need.VARIANCE in needs else needs
    looked_up = summarize(_looked_up_rows(head, table), needs)
    others = _of_other_rows(head, table, needs)
    if Need.VARIANCE in needs:  # No sample has both parts, so their covariance is this product.
        totals = looked_up[Need.TOTAL], others[Need.TOTAL]
        others[Need.VARIANCE].addcmul_(*totals, value=-2 / head.samples**2)
    found = {need: others[need].add_(looked_up[need]) for need in needs}
    if Need.VARIANCE in needs:
        found[Need.VARIANCE].clamp_(min=0)
    return found


def _looked_up_rows(head: Product, table: Rows) -> Rows:
    left, right = head.sides()
    at_rows = left.gather(2, table.indices[:, None].expand(-1, head.positions, -1))
    of_head = batched_matmul(at_rows.mT, right, exact=True)
    of_table, is_first = table.merged()
    return table.with_factors(of_table + of_head.where(is_first[..., None], 0), table.indices)


def _of_other_rows(head: Product, table: Rows, needs: Set[Need]) -> Summary:
    """Read the head's gradients without the looked-up rows, from a few masked rows at a time."""
    left, right = head.sides()
    samples, positions, height = left.shape
    is_looked_up = left.new_zeros(samples, 1, height, dtype=torch.bool)
    is_looked_up.scatter_(2, table.indices[:, None], True)
    parts = []
    for piece in costs.pieces_to_copy(
        height, samples * positions, costs.block_numbers(left.device)
    ):
        masked = torch.where(is_looked_up[..., piece], 0, left[..., piece])
        parts.append(summarize(Product(masked[None], right), needs))
    return of_all_rows(parts, head.shape)
