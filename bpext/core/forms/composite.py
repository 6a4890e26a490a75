"""Forms made of forms: the uses of one parameter added, or its pieces side by side."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from bpext.core.forms.banded import Banded
from bpext.core.forms.base import ALL, Dense, Form, Need, Summary, named
from bpext.core.forms.product import Product
from bpext.core.forms.ragged import Ragged, RaggedProduct, joined, joined_runs
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import summarize, with_lost_norms
from bpext.core.kernels import costs, fused, grams
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.runs import Samples


def add_uses(uses: Sequence[Form]) -> Form:
    """Return the form of the per-sample sum. Uses of one kind become more positions of one."""
    if len(uses) == 1:
        return uses[0]
    kinds: dict[Hashable, list[Form]] = {}
    for use in uses:
        for part in use.parts if isinstance(use, Sum) else [use]:
            kinds.setdefault(_kind(part), []).append(part)
    parts = [_join(same) for same in kinds.values()]
    if len(parts) == 1:
        return parts[0]
    ragged = [part for part in parts if isinstance(part, Ragged)]
    return RaggedSum(ragged) if len(ragged) == len(parts) else Sum(parts)


def _kind(form: Form) -> Hashable:
    if isinstance(form, Product):
        return form.flipped, form.matrix
    return next((kind for kind in (Dense, Rows, Slabs) if isinstance(form, kind)), id(form))


def _join(same: Sequence[Any]) -> Form:
    first = same[0]
    if len(same) == 1:
        return first
    if isinstance(first, Dense):
        return Dense(functools.reduce(torch.add, (form.values for form in same)))
    if isinstance(first, Slabs):
        places = sorted({place for form in same for place in form.parts})
        uses = {place: [x.parts[place] for x in same if place in x.parts] for place in places}
        return Slabs({place: add_uses(parts) for place, parts in uses.items()}, first.shape[0])
    if all(isinstance(form, RaggedProduct) for form in same):
        return joined(same)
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

    def dots_with(self, queries: Tensor) -> Tensor:
        return add_up(part.dots_with(queries.to(part.like)) for part in self.parts)

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        return add_up(part.projected(left, right) for part in self.parts)

    def method(self, needs: Set[Need]) -> str:
        head, table = self.parts[0], self.parts[-1]
        is_tied = len(self.parts) == 2 and isinstance(table, Rows) and head.splits_rows
        if is_tied and isinstance(head, Product):
            return fused.choose(head.layer(), needs, head.grads, fusable=False)
        return Form.last_method

    def shortcuts(self, needs: Set[Need]) -> Summary:
        self.last_method = self.method(needs)
        if self.last_method != costs.GRAM:
            return {}
        head, table = self.parts
        assert isinstance(head, Product) and isinstance(table, Rows)
        looks, lookups = costs.may_look_at_values(self.like.device), (table.indices, table.grads[0])
        norms, lost = grams.squared_norms(*head.sides(), lookups, double=not looks)
        norms = with_lost_norms(self, norms, lost) if looks else norms.clamp(min=0)
        return {Need.SQUARED_NORMS: norms.to(self.like.dtype)}


class RaggedSum(Banded, Sum):
    """A tied embedding of packed documents. Its padded output gradients would be the largest."""

    def __init__(self, parts: Sequence[Ragged]) -> None:
        Sum.__init__(self, parts)
        self._ragged, self.runs = parts, joined_runs(parts)

    def bands(self, samples: list[Samples]) -> list[Form]:
        return [Sum(parts) for parts in zip(*[part.bands(samples) for part in self._ragged])]

    def layer(self) -> costs.Layer:
        return max((part.layer() for part in self._ragged), key=lambda x: x.height + x.channels)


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

    def dots_with(self, queries: Tensor) -> Tensor:
        pairs = zip(self.parts, queries.split([part.shape[0] for part in self.parts], 1))
        return add_up(part.dots_with(own.to(part.like)) for part, own in pairs if part.numel)

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        pairs = zip(self.parts, left.split([part.numel // len(right) for part in self.parts]))
        return add_up(part.projected(own, right) for part, own in pairs if part.numel)

    def method(self, needs: Set[Need]) -> str:
        if Need.DENSE in needs:
            return Form.last_method
        return named(part.method(needs) for part in self.parts)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        if Need.DENSE in needs:
            self.last_method = Form.last_method
            return {}
        summaries = [summarize(part, needs) for part in self.parts]
        self.last_method = named(part.last_method for part in self.parts)
        found: Summary = {}
        for need in needs:
            pieces = [summary[need] for summary in summaries]
            if need in (Need.SQUARED_NORMS, Need.DOTS):
                found[need] = functools.reduce(torch.add, pieces)
            else:
                found[need] = torch.cat(pieces, -len(self.shape))
        return found


class Slabs(Form):
    """Forms of some of the `count` entries of the first axis, such as experts. The rest is zero."""

    def __init__(self, parts: Mapping[int, Form], count: int) -> None:
        self.parts, first = dict(parts), next(iter(parts.values()))
        super().__init__(first.columns, first.samples, (count, *first.shape), first.like)

    def _filled(self, pieces: Sequence[Tensor]) -> Tensor:
        """Stack one tensor for each part, which ends in the part's shape."""
        given, zeros = dict(zip(self.parts, pieces)), pieces[0].new_zeros(()).expand_as(pieces[0])
        return torch.stack([given.get(i, zeros) for i in range(self.shape[0])], -len(self.shape))

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        return self._filled([part.block(column, samples) for part in self.parts.values()])

    def explicit(self) -> Tensor:
        return self._filled([part.explicit() for part in self.parts.values()])

    def select(self, samples: Tensor) -> Form:
        return Slabs({i: part.select(samples) for i, part in self.parts.items()}, self.shape[0])

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        return self._filled([part.weighted_sum(weights) for part in self.parts.values()])

    def dots_with(self, queries: Tensor) -> Tensor:
        return add_up(part.dots_with(queries[:, i].to(part.like)) for i, part in self.parts.items())

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        own = left.chunk(self.shape[0])
        return add_up(part.projected(own[i], right) for i, part in self.parts.items())

    def method(self, needs: Set[Need]) -> str:
        return named(part.method(needs) for part in self.parts.values())

    def shortcuts(self, needs: Set[Need]) -> Summary:
        summaries = [summarize(part, needs) for part in self.parts.values()]
        self.last_method = named(part.last_method for part in self.parts.values())
        pieces = {need: [summary[need] for summary in summaries] for need in needs}
        added = Need.SQUARED_NORMS, Need.DOTS
        return {
            need: functools.reduce(torch.add, found) if need in added else self._filled(found)
            for need, found in pieces.items()
        }

    def permuted(self, order: Sequence[int]) -> Form | None:
        inner = [axis - 1 for axis in order[1:]]
        parts = {} if order[0] else {i: part.permuted(inner) for i, part in self.parts.items()}
        moved = {i: part for i, part in parts.items() if part is not None}
        return Slabs(moved, self.shape[0]) if len(moved) == len(self.parts) else None
