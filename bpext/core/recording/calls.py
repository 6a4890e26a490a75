"""Module calls as a part of a graph's structure. Each is bound to its record in every step."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Graph, Operation, node_and_slot
from bpext.core.recording import holding, threads
from bpext.core.recording.kept import Hooked
from bpext.core.recording.records import LINEAR_END, CallRecord, ModelCallRecord, OtherReadings
from bpext.core.recording.survey import Survey
from bpext.utils.reachable import reachable

T = TypeVar("T")


class _Facts(NamedTuple):
    """What a plan may read of an outermost call."""

    samples: tuple[int, ...]
    batch_shape: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    output_shapes: Sequence[tuple[int, ...]]
    packed_rows: dict[int, tuple[int, ...]]
    takes_positions: bool
    is_watched: bool
    picked: frozenset[int]


class ModelCall:
    """An outermost call, as `ModelCallRecord` describes it. Its sizes are symbols.

    Attributes:
        is_watched: The outputs alone do not show the samples, and the watch has followed them.
        picked: The outputs whose rows were picked or folded, in a model with compiled parts.
    """

    def __init__(self, graph: CallGraph, record: ModelCallRecord, numbers: list[int]) -> None:
        self.record: Any = record
        self.batch_dim, self.declared = record.batch_dim, record.declared
        self.start, self.end = bisect_left(numbers, record.start), bisect_left(numbers, record.end)
        self.span: Collection[int] = range(self.start, self.end)
        facts = graph.guards.observe(ModelCall._facts, self)
        self.samples: int | None = facts.samples[0] if facts.samples else None
        self.batch_shape, self.batch_sizes = facts.batch_shape, facts.batch_sizes
        self.output_shapes, self.packed_rows = facts.output_shapes, facts.packed_rows
        self.takes_positions, self.is_watched = facts.takes_positions, facts.is_watched
        self.picked = facts.picked

    def _facts(self) -> _Facts:
        record = self.record
        return _Facts(
            torch.Size([] if record.samples is None else [record.samples]),
            record.batch_shape,
            torch.Size(record.batch_sizes),
            record.output_shapes,
            record.packed_rows,
            record.takes_positions,
            record.watch.is_needed,
            record.watch.picked,
        )

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.record.module()
        return module

    def other_readings(self, graph: CallGraph) -> OtherReadings:
        return graph.guards.observe(ModelCall._others, self)

    def _others(self) -> OtherReadings:
        others: OtherReadings = self.record.others
        return others

    def axis(self, shape: tuple[int, ...]) -> int | None:
        """Return the position of `batch_dim` in `shape`."""
        return self.batch_dim % len(shape) if -len(shape) <= self.batch_dim < len(shape) else None

    def spans(self, op: Operation) -> bool:
        return op.sequence in self.span


class Argument(NamedTuple):
    """A tensor that a module was called with. `edge` is `None` if the graph does not reach it."""

    key: int | str
    edge: Edge | None
    shape: tuple[int, ...]
    needs_gradient: bool


class Call:
    """One call of a module, and the range of operations that it made."""

    def __init__(
        self, graph: CallGraph, record: CallRecord, model_call: ModelCall | None, numbers: list[int]
    ) -> None:
        self.record: Any = record
        self.guards, self.model_call, self.outermost = graph.guards, model_call, record.outermost
        self.start, self.end = bisect_left(numbers, record.start), bisect_left(numbers, record.end)
        self.span: Collection[int] = range(self.start, self.end)

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.record.module()
        return module

    def observe(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Call a function that reads the record, and guard the plan by its result."""
        return self.guards.observe(function, self, *arguments)

    @property
    def stock(self) -> bool:
        """Whether the module is one of torch's own, and still describes what this call computed."""
        return self.observe(_is_stock)

    def spans(self, op: Operation) -> bool:
        return op.sequence in self.span


def _is_stock(call: Call) -> bool:
    try:
        arguments = holding.arguments_of(call.record)
    except LookupError:
        return False
    if arguments.settings is None or arguments.settings != holding.settings_of(call.module):
        return False
    return all(x.is_intact() for x in arguments.values.values() if isinstance(x, Hooked))


class Output(NamedTuple):
    """An output of a call. With `view`, the edge is the base that this output merely reshapes."""

    edge: Edge
    view: tuple[Call, int] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the module returned."""
        if self.view is None:
            return self.edge.shape
        return tuple(self.view[0].observe(_view_shape, self.view[1]))


def _view_shape(call: Call, index: int) -> torch.Size:
    shape: torch.Size = call.record.view_shapes[index]
    return shape


class CallGraph(Graph):
    """A graph with the module calls in it, and the plans that were made for it.

    Attributes:
        calls: Those that the graph passes through, outer before inner and earlier before later,
            each with the outputs that it reaches by their index.
        outlives_pass: A result goes on using the nodes, so the graph serves no other step.
        one_of_each_type: A call for each class of module.
    """

    def __init__(self, survey: Survey, earlier: Sequence[Graph] = ()) -> None:
        super().__init__(survey.scan, earlier)
        self.survey = survey
        self.plans: dict[Hashable, Any] = {}
        self.outlives_pass = False
        numbers = torch_api.sequence_numbers(survey.scan.nodes)
        ordered = sorted(numbers)
        for op, number in zip(self.operations, numbers):
            op.sequence = bisect_left(ordered, number)
        with self.guards.record():
            model_calls: dict[Any, ModelCall] = {
                one: ModelCall(self, one, ordered) for one in survey.model_calls
            }
        self.model_calls = list(model_calls.values())
        self._calls = [
            Call(self, x, model_calls.get(x.model_call), ordered) for x in survey.records
        ]
        found: dict[Call, dict[int, Output]] = {}
        for place, number, marks in _triples(survey.marks):
            call, op = self._calls[number], self.operations[place]
            if survey.modules[number] is None:
                continue
            if marks is LINEAR_END:
                for view, _ in self.consumers[op]:
                    if view.kind == "View" and call.spans(view):
                        found[call] = {0: Output(Edge(view, 0))}
            for index, slot, on_base in _triples(marks):
                if not on_base:
                    found.setdefault(call, {}).setdefault(index, Output(Edge(op, slot)))
                elif any(reader.kind not in kinds.RESHAPES for reader, _ in self.consumers[op]):
                    # The view's gradient can reach its base other than through the view's node.
                    found.setdefault(call, {})[index] = Output(Edge(op, slot), (call, index))
        self.calls = {call: found[call] for call in sorted(found, key=_outer_and_earlier_first)}
        self.one_of_each_type = list({type(call.module): call for call in self.calls}.values())
        unnumbered = bisect_left(ordered, 2**63)
        disordered = threads.out_of_order(self, unnumbered)
        if disordered or any(a.end > b.start for a, b in pairwise(self.model_calls)):
            self._span_by_wiring(threads.Wiring(self, unnumbered), disordered)

    def _span_by_wiring(self, wiring: threads.Wiring, disordered: list[Operation]) -> None:
        """Give each call what led to its outputs. Ranks decide the rest, where they are sound."""
        with self.guards.record():
            given = {c: {x.edge.op for x in self.arguments(c) if x.edge} for c in self.calls}
        ends = {c: [output.edge.op for output in self.calls[c].values()] for c in self.calls}
        spans: dict[Any, set[Operation]] = {}
        after: dict[Any, set[Operation]] = {}
        for model_call in self.model_calls:
            calls = [call for call in self.calls if call.model_call is model_call]
            own = [call for call in calls if call.outermost]
            inputs = [self.edge(node, slot) for node, slot in model_call.record.input_edges]
            stops = {edge.op for edge in inputs if edge}.union(*(given[c] for c in own))
            spans[model_call] = wiring.between(
                (op for c in calls for op in ends[c]), stops, model_call.start
            )
            after[model_call] = self.leading_to(op for call in own for op in ends[call])
        unsound = self.leading_to(disordered)
        unclaimed = set(self.order).difference(unsound, *spans.values())
        for model_call in self.model_calls:
            spans[model_call] |= set(filter(model_call.spans, unclaimed - after[model_call]))
        for call in self.calls:
            inside = spans.get(call.model_call, set())
            led = wiring.between(ends[call], given[call], call.start) & inside
            spans[call] = led.union(filter(call.spans, inside - unsound))
        for op in self.operations:
            op.sequence = op.place
        holders: list[ModelCall | Call] = [*self.model_calls, *self._calls]
        for one in holders:
            one.span = {op.place for op in spans.get(one, ())}

    def bind(self, survey: Survey) -> None:
        super().bind(survey.scan)
        self.survey = survey
        for call, record in zip(self._calls, survey.records):
            call.record = record
        for model_call, outermost in zip(self.model_calls, survey.model_calls):
            model_call.record = outermost

    def unbind(self) -> None:
        if self.outlives_pass:
            self.guards.abandon()
            self.plans.clear()
        else:
            super().unbind()
        del self.survey
        for call in self._calls:
            call.record = None
        for model_call in self.model_calls:
            model_call.record = None

    def planned(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave for this key in an earlier step, or call it under guards.

        The result must refer to no node, record, module or tensor.
        """
        if key not in self.plans:
            with self.guards.record():
                self.plans[key] = make()
        found: T = self.plans[key]
        return found

    def leaf_of(self, tensor: Any) -> Operation | None:
        place = self.survey.leaf_places.get(id(tensor))
        return None if place is None else self.operations[place]

    def arguments(self, call: Call) -> list[Argument]:
        return call.observe(_arguments, self)

    def region(self, call: Call) -> set[Operation]:
        """Return the operations inside a call that its reached outputs were computed from."""
        ends = [output.edge.op for output in self.calls[call].values()]
        return reachable(ends, lambda op: [x.op for x in op.inputs if x and call.spans(x.op)])

    @functools.cached_property
    def _innermost(self) -> dict[int, Call]:
        return {rank: call for call in self.calls for rank in call.span}

    def enclosing_call(self, op: Operation) -> Call | None:
        """Return the innermost call that ran `op`."""
        return self._innermost.get(op.sequence)

    @functools.cached_property
    def _outermost(self) -> dict[int, ModelCall]:
        return {rank: one for one in self.model_calls for rank in one.span}

    def model_call_of(self, op: Operation) -> ModelCall | None:
        return None if op.leaf is not None else self._outermost.get(op.sequence)

    @functools.cached_property
    def contents(self) -> dict[ModelCall, tuple[list[Operation], list[Call]]]:
        """The operations of each model call, in backward order, and its calls."""
        found: dict[Any, tuple[list[Operation], list[Call]]] = {
            model_call: ([], []) for model_call in (None, *self.model_calls)
        }
        for op in self.order:
            found[self.model_call_of(op)][0].append(op)
        for call in self.calls:
            found[call.model_call][1].append(call)
        return found


def _triples(flat: Sequence[Any]) -> Iterator[Any]:
    return zip(flat[::3], flat[1::3], flat[2::3])


def _arguments(call: Call, graph: CallGraph) -> list[Argument]:
    found = []
    for key, node, slot, shape, *_ in call.record.tensors:
        edge = (
            graph.edge(*node_and_slot(node)) if isinstance(node, Tensor) else graph.edge(node, slot)
        )
        found.append(Argument(key, edge, shape, node is not None))
    return found


def _outer_and_earlier_first(call: Call) -> tuple[int, int, bool]:
    return call.record.start, -call.record.end, not call.module._modules
