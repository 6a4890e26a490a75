"""Forms made of forms: the uses of one parameter added, or its pieces side by side."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from bpext.core.forms.base import ALL, Dense, Form, Need, Summary
from bpext.core.forms.product import Product
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import batched_matmul
from bpext.core.kernels.precision import alike


def add_uses(uses: Sequence[Form]) -> Form:
    """Return the form of the per-sample sum. Uses of one kind become more positions of one."""
    if len(uses) == 1:
        return uses[0]
    kinds: dict[Hashable, list[Form]] = {}
    for use in uses:
        for part in use.parts if isinstance(use, Sum) else [use]:
            kinds.setdefault(_kind(part), []).append(part)
    parts = [_join(same) for same in kinds.values()]
    return parts[0] if len(parts) == 1 else Sum(parts)


def _kind(form: Form) -> Hashable:
    if isinstance(form, Product):
        return form.flipped, form.matrix
    return type(form) if isinstance(form, Dense | Rows) else id(form)


def _join(same: Sequence[Any]) -> Form:
    first = same[0]
    if len(same) == 1:
        return first
    if isinstance(first, Dense):
        return Dense(functools.reduce(torch.add, (form.values for form in same)))
    grads = torch.cat([form.grads for form in same], 2)
    real = None
    if any(form.real is not None for form in same):
        real = torch.cat([form.real_positions(form.positions) for form in same], 1)
    if isinstance(first, Rows):
        return Rows(grads, torch.cat([form.indices for form in same], 1), first.shape, real)
    inputs = torch.cat([form.inputs for form in same], 1)
    return Product(grads, inputs, first.flipped, first.shape, real)


class Sum(Form):
    """Uses of different kinds, such as an embedding that is tied to an output layer."""

    def __init__(self, parts: Sequence[Form]) -> None:
        # Rows come last: they are added into a block that another part has filled.
        self.parts = sorted(parts, key=lambda part: isinstance(part, Rows))
        first = self.parts[0]
        super().__init__(first.columns, first.samples, first.shape, first.like)
        self.splits_rows = all(part.splits_rows for part in parts)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        tile = self.parts[0].block(column, samples, rows, out)
        if out is None:
            tile = tile.clone(memory_format=torch.contiguous_format)
        elif tile.data_ptr() != out.data_ptr():
            tile = out.view(tile.shape).copy_(tile)
        for part in self.parts[1:]:
            if isinstance(part, Rows) and part.like.dtype == tile.dtype:
                part.add_block(tile, column, samples, rows)
            else:
                tile += part.block(column, samples, rows)
        return tile

    def explicit(self) -> Tensor:
        return functools.reduce(torch.add, (part.explicit() for part in self.parts))

    def select(self, samples: Tensor) -> Form:
        return Sum([part.select(samples) for part in self.parts])

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        return functools.reduce(torch.add, (part.weighted_sum(weights) for part in self.parts))

    def shortcuts(self, needs: Set[Need]) -> Summary:
        head, table = self.parts[0], self.parts[-1]
        if not (
            needs - {Need.TOTAL} == {Need.SQUARED_NORMS}
            and len(self.parts) == 2
            and isinstance(head, Product)
            and isinstance(table, Rows)
            and head.splits_rows
            and costs.gram_is_cheaper(head.positions, *head.matrix)
        ):
            return {}
        # |a + b|^2 = |a|^2 + |b|^2 + 2 <a, b>, and the table touches only its own rows.
        left, right = head.sides()
        touched = left.gather(2, table.indices[:, None].expand(-1, head.positions, -1))
        cross = (touched * batched_matmul(*alike(right, table.grads[0].mT), exact=True)).sum((1, 2))
        own = summarize(table, [Need.SQUARED_NORMS])[Need.SQUARED_NORMS]
        return {Need.SQUARED_NORMS: (head.gram_norms() + own + 2 * cross).clamp(min=0)}


class Stacked(Form):
    """Forms of consecutive ranges of the first axis, as after `weight.chunk(3)`."""

    def __init__(self, parts: Sequence[Form]) -> None:
        self.parts, first = list(parts), parts[0]
        shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
        super().__init__(first.columns, first.samples, shape, first.like)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        return torch.cat([part.block(column, samples) for part in self.parts], 1, out=out)

    def explicit(self) -> Tensor:
        return torch.cat([part.explicit() for part in self.parts], 2)

    def select(self, samples: Tensor) -> Form:
        return Stacked([part.select(samples) for part in self.parts])

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        return torch.cat([part.weighted_sum(weights) for part in self.parts])

    def shortcuts(self, needs: Set[Need]) -> Summary:
        if Need.DENSE in needs:
            return {}
        summaries = [summarize(part, needs) for part in self.parts]
        found: Summary = {}
        for need in needs:
            pieces = [summary[need] for summary in summaries]
            if need in (Need.SQUARED_NORMS, Need.DOTS):
                found[need] = functools.reduce(torch.add, pieces)
            else:
                found[need] = torch.cat(pieces, -len(self.shape))
        return found
