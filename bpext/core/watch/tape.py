"""Note the operations that a forward pass applies to its inputs, and where those meet parameters.

Noting is all that happens in the forward pass. `reading.py` applies the rules, if anyone asks.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.torch_api import Node, Schema, has_memory, schema_of, version_of
from bpext.core.watch.indexing import INSERTIONS, READ_VALUES
from bpext.core.watch.memory import Place

#: The key in a node's metadata of its meetings, by slot.
MET = "bpext_met"
#: Stands for the operator in the step by which `mark_samples` states a tensor's owners.
MARK = Schema("mark_samples", ("self", "owners"))
_COMPILED = Schema("torch.compile")
_OPTIONS = frozenset([int, bool, str, type(None)])


class Index(NamedTuple):
    """An operand whose values a rule may read, and the version that they had."""

    place: Place
    tensor: Tensor
    version: int


class Step(NamedTuple):
    """One operation, with a `Place` or an `Index` for each tensor.

    Attributes:
        reads: The regions of its operands.
        node: The number of the node that autograd has made for it, if it has made one.
    """

    schema: Schema
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: list[int]
    outputs: list[Place]
    node: int


class Sighting(NamedTuple):
    """A tensor as it was after `time` steps. `is_marked`: it was computed from a marked one."""

    time: int
    place: Place
    is_marked: bool = False


@dataclass(slots=True)
class _Region:
    """A storage, or the bytes of one from `start` to `stop` that an input lies in.

    Attributes:
        version: That of the input.
        is_new: It was computed from data without a history, so the graph does not show how.
        is_inserted: Such data has rows of its own in it, or a mark.
    """

    number: int
    start: int = 0
    stop: int | None = None
    version: int = 0
    is_new: bool = False
    is_inserted: bool = False
    is_marked: bool = False


class Tape:
    """The operations of one call of a model.

    A *meeting* is the first tensor with a history that was computed from the inputs along some way.
    From there on, autograd's graph shows what happens to the samples.

    Attributes:
        inputs: Where those lie that may hold the samples.
        meetings: How many there have been. Each is noted on its node.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self._notes_meetings = True
        self.steps: list[Step] = []
        self.meetings = self._count = 0
        self.has_marked_meeting = False
        self._regions: dict[weakref.ref[Any], list[_Region]] = {}
        self._after_meeting: dict[Node, bool] = {}
        self.inputs = [self._add_input(x) for x in inputs if x.numel() and has_memory(x)]

    def without_meetings(self) -> Tape:
        """Return a copy that goes on by itself, and notes nothing on autograd's nodes."""
        other = copy.copy(self)
        other.steps, other._notes_meetings = self.steps[:], False
        other._regions = {key: [*map(copy.copy, x)] for key, x in self._regions.items()}
        return other

    def _add_input(self, x: Tensor) -> Place:
        """Inputs may be slices of one data set, so each gets a region of its own."""
        span = Place.of(x)
        regions = self._regions.setdefault(weakref.ref(x.untyped_storage()), [])
        if not any((one.start, one.stop) == (span.offset, span.end) for one in regions):
            regions.append(_Region(self._count, span.offset, span.end, version_of(x)))
            self._count += 1
        return self.place_of(x)

    def _region_of(self, x: Tensor) -> _Region | None:
        regions = self._regions.get(weakref.ref(x.untyped_storage())) if has_memory(x) else None
        if not regions or not x.numel():
            return None
        if regions[0].stop is None:
            return regions[0]
        span = Place.of(x)
        around = [
            one for one in regions if one.start <= span.offset and span.end <= (one.stop or 0)
        ]
        for region in around:
            if (region.start, region.stop) == (span.offset, span.end):
                return region
        # In x = data[:, :-1] and y = data[:, 1:] the rows agree. Shifted by a row, they do not.
        row = max(span.steps, default=0)
        return around[0] if around and abs(around[-1].start - around[0].start) <= row // 2 else None

    def place_of(self, x: Tensor) -> Place:
        region = self._region_of(x)
        return _unwatched(x) if region is None else _place(x, region)

    def sighting(self, x: Tensor) -> Sighting:
        return Sighting(len(self.steps), self.place_of(x))

    def among_inputs(self, x: Tensor) -> Sighting | None:
        """Return `x` as a view of an input, if it is one and that has not been changed."""
        region = self._region_of(x)
        if region is None or region.stop is None or region.version != version_of(x):
            return None
        return Sighting(0, _place(x, region))

    def observe(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and note it if an input went into it."""
        schema = schema_of(operator)
        if schema.only_views or schema.takes_shape:
            return operator(*args, **kwargs)
        operands: list[tuple[Tensor, _Region]] = []
        keeps_values = schema.name in READ_VALUES
        noted = self._noted(args, operands, keeps_values)
        options = dict(zip(kwargs, self._noted(kwargs.values(), operands, keeps_values)))
        if not operands:
            return operator(*args, **kwargs)
        raw = [(x, region) for x, region in operands if not self._has_history(x, region)]
        node = torch_api.next_sequence_number() - 1
        result = operator(*args, **kwargs)
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        for name in schema.written:
            changed = torch_api.tensors_in(schema.named(args, kwargs).get(name))
            outputs += [x for x in changed if not any(x is y for y in outputs)]
        if torch_api.inside_inductor():
            schema = _COMPILED
        places = [self._add_output(x, schema, raw) for x in outputs]
        reads = [region.number for _, region in operands]
        self.steps.append(Step(schema, noted, options, reads, places, node))
        return result

    def _noted(
        self, values: Iterable[Any], operands: list[tuple[Tensor, _Region]], keeps_values: bool
    ) -> list[Any]:
        """Replace tensors by their places, and add the watched ones to `operands`."""
        found: list[Any] = []
        for x in values:
            if isinstance(x, Tensor):
                if (region := self._region_of(x)) is None:
                    place = _unwatched(x)
                else:
                    place = _place(x, region)
                    operands.append((x, region))
                is_index = keeps_values and not (x.is_floating_point() or x.is_complex())
                found.append(Index(place, x, version_of(x)) if is_index else place)
            elif isinstance(x, (tuple, list)):
                found.append(self._noted(x, operands, keeps_values))
            else:
                found.append(x if type(x) in _OPTIONS else None)
        return found

    def _add_output(self, x: Any, schema: Schema, raw: list[tuple[Tensor, _Region]]) -> Place:
        """Open the region of an output. `raw` are the watched operands without a history."""
        if not isinstance(x, Tensor) or (region := self._claim(x)) is None:
            return _NOTHING
        region.is_new = bool(raw)
        region.is_marked = any([one.is_marked for _, one in raw])
        inserts = schema.name in INSERTIONS and any([y.is_floating_point() for y, _ in raw])
        region.is_inserted = inserts or region.is_marked
        return _place(x, region)

    def _claim(self, x: Tensor) -> _Region | None:
        """Return the region of a tensor, and open one if its storage has none."""
        if has_memory(x) and (key := weakref.ref(x.untyped_storage())) not in self._regions:
            self._regions[key] = [_Region(self._count)]
            self._count += 1
        return self._region_of(x)

    def derive(self, schema: Schema, x: Any, sources: Sequence[Any]) -> None:
        """Note an operation that has not passed the mode."""
        operands: list[tuple[Tensor, _Region]] = []
        noted = self._noted(sources, operands, False)
        if reads := [region.number for _, region in operands]:
            self.steps.append(Step(schema, noted, {}, reads, [self._add_output(x, schema, [])], -1))

    def mark(self, x: Tensor, owners: Tensor) -> None:
        """Note that `mark_samples` has given `x` these owners."""
        if (region := self._claim(x)) is not None:
            region.is_marked = True
            place = _place(x, region)
            self.steps.append(Step(MARK, [place, owners], {}, [region.number], [place], -1))

    def look_at(self, x: Tensor) -> None:
        """Note `x` if it is a meeting. A tensor gets its node only after its operation."""
        if x.requires_grad and (region := self._region_of(x)) is not None:
            self._has_history(x, region)

    def _has_history(self, x: Tensor, region: _Region) -> bool:
        if not x.requires_grad or region.stop is not None or not self._notes_meetings:
            return False
        # A view's node does not survive a change in place. That of its base does.
        base = torch_api.base_of(x)
        whole = base if base is not None and base.requires_grad else x
        node: Node = whole.grad_fn
        if node is None:
            return False
        if region.is_new and whole.output_nr not in node.metadata.get(MET, ()):
            if region.is_inserted or not self._comes_after_meeting(node):
                meeting = Sighting(len(self.steps), _place(whole, region), region.is_marked)
                node.metadata.setdefault(MET, {})[whole.output_nr] = meeting
                self._after_meeting[node] = True
                self.meetings += 1
                self.has_marked_meeting |= region.is_marked
            # Other parts of the storage may have nodes of their own, as those of `unsafe_split`.
            is_part = whole.numel() * whole.element_size() < whole.untyped_storage().nbytes()
            region.is_new = is_part or (whole is x and base is not None)
        return True

    def _comes_after_meeting(self, node: Node) -> bool:
        """Tell whether a node was computed from a meeting, other than one on itself."""
        known = self._after_meeting
        earlier = [one for one, _ in node.next_functions if one is not None]
        unseen = earlier[:] if self.meetings else []
        while unseen:
            if unseen[-1] in known:
                unseen.pop()
                continue
            inputs = [one for one, _ in unseen[-1].next_functions if one is not None]
            is_after = any([known.get(one) for one in inputs])
            if is_after or not (unknown := [one for one in inputs if one not in known]):
                known[unseen.pop()] = is_after
            else:
                unseen += unknown
        return any([known.get(one) for one in earlier])

    def close(self) -> None:
        """Let go of the nodes, since they hold the tape, and of all regions but the inputs'."""
        self._after_meeting.clear()
        self._regions = {key: x for key, x in self._regions.items() if x[0].stop is not None}


_NOTHING = Place(-1, (), (), 0, 0)


def _place(x: Tensor, region: _Region) -> Place:
    return Place.of(x, region.number, region.start)


def _unwatched(x: Tensor) -> Place:
    return Place(-1, () if x.is_nested else x.shape, (), 0, x.element_size())
