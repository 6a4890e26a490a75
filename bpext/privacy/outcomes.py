"""What one operation makes of private data: numbers with owners, a total, or a mixture."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording.records import STATED
from bpext.core.samples.layout import Groups, Layout
from bpext.core.samples.stated import layout_or_groups
from bpext.core.torch_api import Node, Schema
from bpext.core.watch.memory import nobody
from bpext.privacy import knowledge, numbers, ownership, places
from bpext.privacy.knowledge import CACHED, UNSCALED, Known, Owners, Piece, interned
from bpext.privacy.ownership import MIXES, Result, Seen

Powers = frozenset[float]
BY_SIZE = "may make an example's numbers depend on the batch's size, or on a count of its data"
TO_PYTHON = "hands values of the batch to Python before the loss is complete"
BY_LENGTHS = "a comparison of the examples' lengths"
_BY_PLACE = "gives the examples numbers by their place in the batch, or from outside the loader"
_BY_COUNT = "divides by a count that depends on the other examples"
_JOINS = frozenset(["cat", "stack"])
_SUMS = _JOINS | frozenset(["add", "sub", "rsub", "neg", "sum", "mean", "clone", "to_copy", "copy"])
_MOVES = frozenset(["index", "index_select", "masked_select", "gather", "where", "masked_fill"])
_ROUTES = frozenset(["nonzero", "sort", "repeat_interleave"])
_WRITES = "index_add", "index_put", "index_copy", "index_fill", "index_reduce", "scatter"
_ANSWERS_ON_NO_DATA = {"any": False, "is_any_true": False, "all": True, "is_all_true": True}


def located(schema: Schema, what: str) -> str:
    return f"`{schema.name}` at {numbers.users_line()} {what}"


def powers_in(
    schema: Schema, given: dict[str, Any], piece: Piece, divides_total: bool = False
) -> list[Powers]:
    """Return the possible powers of N in each Python number that the operation computes with."""
    return [numbers.powers_of(piece, x, divides_total) for x in _numbers(schema, given)]


def _numbers(schema: Schema, given: dict[str, Any]) -> list[float]:
    values = [x for name, x in given.items() if name in schema.numbers and type(x) in (int, float)]
    return [x for x in values if x not in (0, 1, -1) and math.isfinite(x)]


class Call:
    """One operation on private data. It is described before it runs, and may change its operands.

    Args:
        schema: The operator's.
        given: Its arguments by name.
        tensors: Those among them.
        reads: What is known of each, or `None` if it is public.
        piece: The batch that is being worked on.
    """

    def __init__(
        self,
        schema: Schema,
        given: dict[str, Any],
        tensors: list[Tensor],
        reads: list[Known | None],
        piece: Piece,
    ) -> None:
        self.schema, self.given, self.tensors, self.reads = schema, given, tensors, reads
        self.name, self.piece = schema.name, piece
        self.private = [known for known in reads if known is not None]
        seen = map(_seen, tensors, reads)
        self.arguments = tuple([(name, _described(x, seen)) for name, x in given.items()])

    def outcome(self, outputs: list[Any], is_in_loss: bool) -> Sequence[Known | None]:
        """Return what is known of each output."""
        piece, first = self.piece, outputs[0]
        if any([known.piece is not piece for known in self.private]):
            found = self._mixed("combines the data of two batches")
        elif mixed := [known for known in self.private if known.cause]:
            found = mixed[0]._replace(question=None)
        elif piece.size == 1:
            self._mark_if_scalar(first)
            return [Known(piece, _whole(1, getattr(x, "ndim", 0))) for x in outputs]
        elif piece.escape and not self._survives_escape(is_in_loss):
            found = Known(piece, cause=f"{piece.escape} {TO_PYTHON}")
        elif any([known.is_total for known in self.private]):
            found = self._of_totals(first, self._output_powers(first))
        elif not (powers := self._output_powers(first)):
            found = self._mixed(BY_SIZE)
        else:
            return self._by_owners(outputs, powers)
        return [found] * len(outputs)

    def _mixed(self, what: str) -> Known:
        return Known(self.piece, cause=located(self.schema, what))

    def _survives_escape(self, is_in_loss: bool) -> bool:
        """Tell whether the operation cannot bring back what was logged."""
        adds_up = self.name in _SUMS and all(self.reads) and not _numbers(self.schema, self.given)
        return self.piece.is_logged and (is_in_loss or adds_up)

    def _is_linear(self, output: Any) -> bool:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return False
        if self.name == "div":
            return not any(self.reads[1:]) and not self.given.get("rounding_mode")
        return self.name in _SUMS or (self.name == "mul" and len(self.private) == 1)

    def _output_powers(self, output: Any) -> Powers:
        """Return none if the output depends on N in another way than by a factor."""
        divides_total = self.name == "div" and self.private[0].is_total
        factors = powers_in(self.schema, self.given, self.piece, divides_total)
        if not factors and all([known.powers == UNSCALED for known in self.private]):
            return UNSCALED
        if self.name in ("mul", "div") and not self.given.get("rounding_mode"):
            operands = [UNSCALED if known is None else known.powers for known in self.reads]
            left, right = [*operands, *factors, UNSCALED][:2]
            sign = 1 if self.name == "mul" else -1
            return frozenset(a + sign * b for a in left for b in right)
        if any(0 not in powers for powers in factors):
            return frozenset()
        if self._is_linear(output) or self.name in _MOVES:
            pairs = zip(self.reads, self.tensors)
            terms = [known.powers for known, x in pairs if known and x.is_floating_point()]
            if terms:
                return frozenset.intersection(*terms)
        return UNSCALED if all(0 in known.powers for known in self.private) else frozenset()

    def _of_totals(self, output: Tensor, powers: Powers) -> Known:
        """Follow sums of the examples' terms, which may be scaled and added to but not spread."""
        if not self._is_linear(output):
            return self._mixed("computes with a total of the batch")
        if self.name == "mean" and self.private[0].steps and self.tensors[0].numel() > 1:
            return self._mixed(_BY_COUNT)  # It averages parts of the batch.
        keeps_shape = self.name not in (*_JOINS, "sum", "mean")
        for x, known in zip(self.tensors, self.reads):
            is_spread = keeps_shape and x.numel() != output.numel()
            if known and (is_spread or (known.owners and len(known.owners.present) > 1)):
                return self._mixed("hands a total of the batch to its rows")
        return self._total(powers) if powers else self._mixed(BY_SIZE)

    def _total(self, powers: Powers) -> Known:
        self._mark_operands()
        return Known(self.piece, is_total=True, powers=powers, steps=self._steps("term"))

    def _by_owners(self, outputs: list[Any], powers: Powers) -> list[Known | None]:
        result = self._of_one_example(outputs) or ownership.of_outputs(
            self.schema, self.arguments, self.tensors, outputs, self.piece.size
        )
        if result.failure:
            return [self._after_failure(result.failure, outputs[0], powers)] * len(outputs)
        if self._depends_on_place(outputs[0], result.owners[0]):
            return [self._mixed(_BY_PLACE)] * len(outputs)
        self._mark_if_scalar(outputs[0])
        is_routed, steps = self._is_routed(result), self._steps(self._key())
        known = Known(self.piece, powers=powers, is_routed=is_routed, steps=steps)
        found = [None if x is None else known._replace(owners=x) for x in result.owners]
        # These are kept for the backward pass, as a normalisation's statistics are.
        unused = Known(self.piece, cause=f"a later output of `{self.name}` cannot be followed")
        return [*found, *[unused] * (len(outputs) - len(found))]

    def _of_one_example(self, outputs: list[Any]) -> Result | None:
        """Give an example all that is computed from it alone, unless it joins other rows."""
        owners = [known.owners for known in self.private if known.owners]
        if any([one.axes or one.present != owners[0].present for one in owners]):
            return None
        if (self.name in _JOINS or self.name.startswith(_WRITES)) and not all(self.reads):
            return None
        (owner,) = owners[0].present
        return Result([_whole(owner, getattr(x, "ndim", 0)) for x in outputs])

    def _depends_on_place(self, output: Tensor, owners: Owners | None) -> bool:
        if owners is None or (self.name == "copy" and self.reads[1] is not None):
            return False
        if self.name in ("tril", "triu"):
            return any(axis >= output.ndim - 2 for axis in owners.axes)
        public = [number for number, known in enumerate(self.reads) if known is None]
        axis = self.given.get("dim") or 0
        return places.depends_on_place(self.schema, self.tensors, public, output, owners, axis)

    def _is_routed(self, result: Result) -> bool:
        if self.name.startswith(_WRITES):
            return self.reads[0] is not None and self.reads[0].is_routed
        is_chosen = result.read_values and (self.name in _ROUTES or any(self.reads[1:]))
        if not is_chosen and not any([known.is_routed for known in self.private]):
            return False
        return not (result.owners[0] and result.owners[0].is_in_order(self.piece.size))

    def _after_failure(self, failure: str, output: Any, powers: Powers) -> Known:
        """Tell a sum over the examples from any other mixture."""
        owners = [known.owners for known in self.private if known.owners]
        if self.name in _ANSWERS_ON_NO_DATA and output.numel() == 1:
            question = _ANSWERS_ON_NO_DATA[self.name], id(self.tensors[0].untyped_storage())
            return self._mixed(MIXES)._replace(question=question)
        if failure != MIXES or not self._is_linear(output):
            return self._mixed(failure)
        if self.name == "sum" or all(len(one.present) == 1 for one in owners):
            return self._total(powers)
        if self.name != "mean":
            return self._mixed(failure)
        is_in_part = len(owners[0].axes) > 1 and output.numel() > 1
        if is_in_part or not owners[0].is_even(self.piece.size):
            return self._mixed(_BY_COUNT)
        return self._total(frozenset(power - 1 for power in powers))

    def _key(self) -> Hashable:
        """Return what tells this operation from those that other examples may go through."""
        values = _numbers(self.schema, self.given)
        is_tally = self.name == "add" and not self.tensors[0].ndim and not values
        if is_tally or self.name in _JOINS:
            return None
        wholes = [*self.tensors, *map(torch_api.base_of, self.tensors)]
        return self.name, *values, *[id(x) for x in wholes if isinstance(x, nn.Parameter)]

    def _steps(self, key: Hashable) -> frozenset[tuple[Hashable, frozenset[int]]]:
        """Collect the operands' steps, and add this one if it leaves some examples out."""
        steps = self.private[0].steps.union(*[known.steps for known in self.private[1:]])
        for known in self.private:
            is_followed = key is not None and not known.is_routed
            if is_followed and known.owners and len(known.owners.present) < self.piece.size:
                steps |= {(key, known.owners.present)}
        return steps

    def _mark_if_scalar(self, output: Any) -> None:
        if isinstance(output, Tensor) and not output.ndim:
            self._mark_operands()

    def _mark_operands(self) -> None:
        """State the owners of the terms of a sum, which the backward pass then clips together."""
        for x, known in zip(self.tensors, self.reads):
            if not x.ndim and (base := torch_api.base_of(x)) is not None:
                x, known = base, knowledge.read(base)
            node: Node = x.grad_fn
            if known and known.owners and x.ndim and node is not None:
                layout = _layout(known.owners, x.shape, self.piece.size)
                node.metadata.setdefault(STATED, {})[x.output_nr] = layout


def _seen(x: Tensor, known: Known | None) -> Seen:
    owners = None if known is None else known.owners
    return Seen(() if x.is_nested else x.shape, owners, x.element_size() == 1)


def _described(value: Any, seen: Iterator[Seen]) -> Hashable:
    """Return an argument as far as a rule may read it, for the key of a cache."""
    if isinstance(value, Tensor):
        return next(seen)
    if isinstance(value, (tuple, list)):
        return tuple([_described(item, seen) for item in value])
    return value if isinstance(value, (int, str)) else None


@functools.lru_cache(CACHED)
def _whole(owner: int, rank: int) -> Owners | None:
    return interned(nobody(1).view([1] * rank) + owner)


@functools.lru_cache(CACHED)
def _layout(owners: Owners, shape: Sequence[int], examples: int) -> Layout | Groups:
    return layout_or_groups(owners.ids, tuple(shape), examples)
