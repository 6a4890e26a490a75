"""Forms made of forms: the uses of one parameter added, or its pieces side by side."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from bpext.core.forms import tied
from bpext.core.forms.base import Form, methods_of
from bpext.core.forms.product import Product
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.slicing import ALL


class Sum(Form):
    """The sum of uses of different kinds, such as an embedding and the head tied to it."""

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

    def _tied_uses(self, needs: Set[Need]) -> tuple[Product, Rows] | None:
        """Return a head and its table, if `needs` are best read off each by itself."""
        head, table = self.parts[0], self.parts[-1]
        if len(self.parts) != 2 or not (isinstance(head, Product) and isinstance(table, Rows)):
            return None
        if not (head.splits_rows and self.columns == 1 and needs - {Need.TOTAL} and head.positions):
            return None
        if not needs <= tied.NEEDS or torch.is_grad_enabled():
            return None
        # A CPU adds the rows to tiles that are in its cache, for less than a second product.
        is_on_cpu = costs.card_of(self.like.device) is None
        return None if is_on_cpu and head.method(needs) == costs.BMM else (head, table)

    def method(self, needs: Set[Need]) -> str:
        """Name the algorithm for `needs`. Only a table with its head has a shortcut."""
        uses = self._tied_uses(needs)
        return Form.last_method if uses is None else uses[0].method(needs)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        self.last_method = self.method(needs)
        uses = self._tied_uses(needs)
        return {} if uses is None else tied.summarize_tied(*uses, needs)


class _Pieces(Form):
    """A form whose first axis is cut into pieces, each with a form of its own."""

    def __init__(self, pieces: list[Form], shape: Sequence[int]) -> None:
        self._pieces, first = pieces, pieces[0]
        super().__init__(first.columns, first.samples, shape, first.like)

    @abstractmethod
    def _whole(self, tensors: list[Tensor], out: Tensor | None = None) -> Tensor:
        """Join one tensor for each piece, which ends in the piece's shape."""

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        return self._whole([piece.block(column, samples) for piece in self._pieces], out)

    def explicit(self) -> Tensor:
        return self._whole([piece.explicit() for piece in self._pieces])

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        return self._whole([piece.weighted_sum(weights) for piece in self._pieces])

    def shortcuts(self, needs: Set[Need]) -> Summary:
        summaries = [summarize(piece, needs) for piece in self._pieces]
        self.last_method = methods_of(self._pieces)
        found: Summary = {}
        for need in needs:
            values = [summary[need] for summary in summaries]
            adds_up = need in (Need.SQUARED_NORMS, Need.DOTS)
            found[need] = functools.reduce(torch.add, values) if adds_up else self._whole(values)
        return found


class Stacked(_Pieces):
    """The forms of consecutive ranges of the first axis, as after `weight.chunk(3)`."""

    def __init__(self, parts: Sequence[Form]) -> None:
        self.parts = list(parts)
        super().__init__(self.parts, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))

    def _whole(self, tensors: list[Tensor], out: Tensor | None = None) -> Tensor:
        return torch.cat(tensors, -len(self.shape), out=out)

    def select(self, samples: Tensor) -> Form:
        return Stacked([part.select(samples) for part in self.parts])

    def dots_with(self, queries: Tensor) -> Tensor:
        pairs = zip(self.parts, queries.split([part.shape[0] for part in self.parts], 1))
        return add_up(part.dots_with(own.to(part.like)) for part, own in pairs if part.numel)

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        pairs = zip(self.parts, left.split([part.numel // len(right) for part in self.parts]))
        return add_up(part.projected(own, right) for part, own in pairs if part.numel)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        # Blocks are written into a dense result in place, where the parts' would be held twice.
        return {} if Need.DENSE in needs else super().shortcuts(needs)


class Slabs(_Pieces):
    """The forms of some of `count` entries of the first axis, as of experts. The rest is zero."""

    def __init__(self, parts: Mapping[int, Form], count: int) -> None:
        self.parts, pieces = dict(parts), list(parts.values())
        super().__init__(pieces, (count, *pieces[0].shape))

    def _whole(self, tensors: list[Tensor], out: Tensor | None = None) -> Tensor:
        given, zeros = dict(zip(self.parts, tensors)), tensors[0].new_zeros(())
        zeros = zeros.expand_as(tensors[0])
        return torch.stack([given.get(i, zeros) for i in range(self.shape[0])], -len(self.shape))

    def select(self, samples: Tensor) -> Form:
        return Slabs({i: part.select(samples) for i, part in self.parts.items()}, self.shape[0])

    def dots_with(self, queries: Tensor) -> Tensor:
        return add_up(part.dots_with(queries[:, i].to(part.like)) for i, part in self.parts.items())

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        own = left.chunk(self.shape[0])
        return add_up(part.projected(own[i], right) for i, part in self.parts.items())

    def permuted(self, order: Sequence[int]) -> Form | None:
        if order[0] != 0:
            return None
        inner = [axis - 1 for axis in order[1:]]
        moved = {i: form for i, part in self.parts.items() if (form := part.permuted(inner))}
        return Slabs(moved, self.shape[0]) if len(moved) == len(self.parts) else None
