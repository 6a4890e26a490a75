"""Note which products have been added up in which memory. That is a guess, for others to check."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.isolation import Isolation
from bpext.core.graph.kinds import names

_PRODUCTS = names("mm bmm addmm baddbmm")
_COPIES = names("to_copy clone")


class Term(NamedTuple):
    """A product, `scale` times left^T right, as a block of a matrix. A vector has one column.

    Attributes:
        number: The product's, in the order of the run.
        is_flipped: The block is its transpose.
        total: The number of the matrix's rows.
    """

    number: int
    row: int
    column: int
    height: int
    width: int
    scale: float = 1
    is_flipped: bool = False
    total: int = 0

    def transposed(self) -> Term:
        sizes = self.column, self.row, self.width, self.height
        return Term(self.number, *sizes, self.scale, not self.is_flipped)


def _is_plain(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested and torch_api.has_storage(x)


def _matrix(x: Tensor) -> Tensor | None:
    if x.ndim > 1:
        return x[(0,) * (x.ndim - 2)] if x.numel() == x.shape[-2:].numel() > 0 else None
    return x[:, None] if x.ndim else None


class Ledger:
    """The terms in each storage. `note` takes each product's number and factors [R, m], [R, n]."""

    def __init__(self, note: Callable[[int, Tensor, Tensor], None]) -> None:
        self._take, self._count = note, 0
        #: Each term, with the offset and the strides of the matrix that it is a block of.
        self._terms: dict[int | None, list[tuple[Term, int, tuple[int, ...]]]] = {}

    def follow(
        self, run: Callable[..., Any], operator: torch_api.Operator, args: Any, kwargs: Any
    ) -> Any:
        """Run one operation, and note what its result holds."""
        if not all(map(_is_plain, torch_api.tensors_in(args))):
            return run(args, kwargs)
        schema = torch_api.schema_of(operator)
        terms = self._of_result(schema.name, args, kwargs) if torch_api.is_aten(operator) else []
        result = run(args, kwargs)
        if isinstance(result, Tensor) and _is_plain(result) and not schema.only_views:
            is_added = schema.name.startswith(("add", "badd")) and result is args[0]
            is_added |= schema.name == "copy" and result.data_ptr() == args[1].data_ptr()
            is_part = (
                schema.name in ("copy", "mm") and result.nbytes < result.untyped_storage().nbytes()
            )
            own = self._terms.setdefault(torch_api.storage_id(result), [])
            if not is_added and not is_part:
                own.clear()
            if terms and (matrix := _matrix(result)) is not None:
                own += [(term, int(matrix.storage_offset()), matrix.stride()) for term in terms]
        return result

    def _note(self, left: Tensor, right: Tensor) -> int:
        self._take(self._count, left, right)
        self._count += 1
        return self._count - 1

    def _of_result(self, name: str, args: Any, kwargs: Any) -> list[Term]:
        """Return the terms of an operation's result, but for those that it adds to in place."""
        if not args or not isinstance(args[0], Tensor):
            return []
        scale = kwargs.get("alpha", 1)
        if name in _PRODUCTS:
            left, right = [x for x in args if isinstance(x, Tensor)][-2:]
            if left.numel() != left.shape[-2:].numel() or not left.is_floating_point():
                return []
            left, right = left.reshape(left.shape[-2:]).T, right.reshape(right.shape[-2:])
            return [Term(self._note(left, right), 0, 0, left.shape[1], right.shape[1], scale)]
        if name == "sum" and len(args) > 1 and args[0].ndim > 1 and args[0].is_floating_point():
            if sorted(axis % args[0].ndim for axis in args[1] or ()) != [*range(args[0].ndim - 1)]:
                return []
            rows = args[0].flatten(0, -2)
            term = Term(self._note(rows, rows.new_ones(len(rows), 1)), 0, 0, rows.shape[1], 1)
            return [term.transposed() if any(args[2:]) else term]  # With `keepdim` it is a row.
        if name in _COPIES:
            return self.terms_of(args[0])
        if name in ("add", "copy") and isinstance(args[1], Tensor):
            # `total[rows] += part` ends in a copy of those rows onto themselves.
            is_own = torch_api.storage_id(args[0]) == torch_api.storage_id(args[1])
            return [] if is_own else _scaled(self.terms_of(args[1]), scale)
        if name in ("mul", "div") and isinstance(args[1], int | float) and args[1]:
            return _scaled(self.terms_of(args[0]), args[1] if name == "mul" else 1 / args[1])
        return []

    def terms_of(self, tensor: Tensor) -> list[Term]:
        """Return the terms that lie inside a tensor, by its own rows and columns."""
        entries = self._terms.get(torch_api.storage_id(tensor))
        if not entries or (matrix := _matrix(tensor)) is None:
            return []
        found = []
        for term, offset, steps in entries:
            start = offset + term.row * steps[0] + term.column * steps[1]
            ways = (term, steps), (term.transposed(), steps[::-1])
            found += [x for way in ways if (x := _placed(*way, start, matrix))][:1]
        return found


class WithLedger(Isolation):
    """The mode of an extra run whose operations a ledger follows."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def call(self, operator: torch_api.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.ledger.follow(functools.partial(super().call, operator), operator, args, kwargs)


def _placed(term: Term, steps: tuple[int, ...], start: int, matrix: Tensor) -> Term | None:
    """Place a block in a matrix, by where it starts in their memory and by its strides."""
    (height, width), (down, across) = matrix.shape, matrix.stride()
    if (term.height > 1 and steps[0] != down) or (term.width > 1 and steps[1] != across):
        return None
    rest, place = start - int(matrix.storage_offset()), [0, 0]
    for axis in sorted((0, 1), key=matrix.stride, reverse=True):
        if matrix.shape[axis] > 1 and matrix.stride(axis):
            place[axis], rest = divmod(rest, matrix.stride(axis))
    fits = 0 <= place[0] <= height - term.height and 0 <= place[1] <= width - term.width
    return term._replace(row=place[0], column=place[1], total=height) if fits and not rest else None


def _scaled(terms: list[Term], factor: float) -> list[Term]:
    return [term._replace(scale=term.scale * factor) for term in terms]
