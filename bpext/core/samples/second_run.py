"""Run an outermost call again, as far as needed, and see whether it did what the first run did.

The evidence is what the nodes of the two runs have saved.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation
from bpext.core.graph.snapshot import Snapshot
from bpext.core.recording import kept, recorder
from bpext.core.recording.calls import CallGraph, Origin
from bpext.core.recording.parts import parts_of
from bpext.core.recording.records import OriginRecord, Tree, tensors_in
from bpext.core.recording.replay import Replay
from bpext.core.samples.input_views import is_weight, saved_data
from bpext.core.samples.settings import Settings

_MOST_MEMOS = 32
_OWN_HOOKS = recorder.before_forward, recorder.after_forward
R = TypeVar("R", bound="Run")


@dataclass
class Memo:
    """What saves work in later steps of one model and graph. If it is stale, a run shows that.

    Attributes:
        needed: What a run must have seen before it may stop.
        hooks: Users' forward hooks change what the model computes, and so have to run.
        repeats: Some run has had the values of the first.
        is_idle: The question had no answer that matters, and is not asked again.
        gap: Where the record of the input ran out then.
        programs: By the inputs' shapes, what can confirm an answer without another run.
        is_heavy: They hold frozen layers.
        picks: The model has picked rows, and may pick any others in the next step.
        settings: Those with which it last picked none.
    """

    needed: set[Hashable] = field(default_factory=set)
    hooks: bool = False
    repeats: bool = True
    is_idle: bool = False
    gap: str = ""
    programs: dict[Hashable, Any] = field(default_factory=dict)
    is_heavy: bool = False
    picks: bool = False
    settings: Settings | None = None


_memos: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Memo]] = weakref.WeakKeyDictionary()
_answers: weakref.WeakKeyDictionary[OriginRecord, dict[Any, Any]] = weakref.WeakKeyDictionary()


def memo_of(graph: CallGraph, origin: Origin, *question: Hashable) -> Memo:
    memos = _memos.setdefault(origin.module, {})
    key = graph.scan.key, origin.start, question
    if (memo := memos.get(key)) is None:
        if len(memos) >= _MOST_MEMOS:
            memos.clear()
        memo = memos[key] = Memo()
    return memo


def answers_of(graph: CallGraph, origin: Origin) -> dict[Any, Any]:
    """For this call and graph. They know operations by place, since the plan may be made anew."""
    answers: dict[Any, Any] = _answers.setdefault(origin.record, {}).setdefault(graph.scan.key, {})
    return answers


class _Done(BaseException):
    """Ends a run early."""


class Run(torch_api.DispatchMode):
    """One more run of a call, whose input has the samples along `dim`.

    Attributes:
        nodes: Those that it has made, by their number within the call.
        seen: Their numbers, and whatever else a subclass notes, each with the `count` of
            operations until then.
        used: The part of that which was looked at afterwards.
        failure: Why it could not be run, if so.
    """

    def __init__(self, graph: CallGraph, origin: Origin, dim: int) -> None:
        super().__init__()
        self.graph, self.origin, self.dim = graph, origin, dim
        self.shape = origin.record.first_shape
        self.samples, self.failure = self.shape[dim], ""
        self.nodes: dict[int, Any] = {}
        self.seen: dict[Hashable, int] = {}
        self.count = 0
        self.used: set[Hashable] = set()
        # In older torch a custom Function's node dies with its output, whoever refers to it.
        self._outputs: list[Tensor] = []

    def take(self, inputs: list[Tensor], batches: list[Tensor]) -> None:
        """Is shown the copies of the inputs, and those among them that may hold the samples."""

    def compute(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        return function(*args, **kwargs)

    def note(self, tensors: list[Tensor]) -> None:
        """A tensor gets its node after its operation, so it is looked at when it is read."""
        for x in tensors:
            if (node := x.grad_fn) is not None and (number := self.number(node)) not in self.seen:
                self.nodes[number], self.seen[number] = node, self.count
                self._outputs += [x] * torch_api.is_python_function(node)

    def number(self, node: Any) -> int:
        return torch_api.sequence_number(node) - self._start

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operands = list(tensors_in((args, kwargs)))
        self.note(operands)
        if self._needed and self._needed <= self.seen.keys():
            raise _Done
        self.count += 1
        return self.compute(function, args, kwargs or {}, operands)

    def go(self, hooks: bool, needed: set[Hashable]) -> None:
        record, module, self._needed = self.origin.record, self.origin.module, needed
        tree = Tree([module])
        own = (x for state in tree.states for name, x in state.items() if name[0] != "_")
        logs = Snapshot((), [x for x in own if type(x) in (list, dict, set, deque)])
        try:
            if (arguments := record.arguments()) is None:
                raise LookupError("its arguments are gone")
            twin = OriginRecord(module, [], 0)
            twin.keeps_all = record.keeps_all
            with (record.replay or Replay(*parts_of(module), arguments)).restored(module, twin):
                for state, name, table in () if hooks else _hook_tables(tree):
                    state[name] = type(table)(x for x in table.items() if x[1] in _OWN_HOOKS)
                self._call(module, kept.copied(kept.restore(arguments.values)))
        except Exception as error:  # A model that has changed its own state may raise anything.
            self.failure = f"the model could not be run again ({error})"
        finally:
            logs.restore()

    def _call(self, module: nn.Module, values: dict[int | str, Any]) -> None:
        inputs, dim = list(tensors_in(values)), self.dim
        # A vector as long as the batch may as well hold positions.
        rank = max(min(2, len(self.shape)), dim + 1, -dim)
        batches = [x for x in inputs if kept.is_ordinary(x) and x.ndim >= rank]
        self.take(inputs, [x for x in batches if x.shape[dim] == self.samples])
        args = [value for key, value in values.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in values.items() if isinstance(key, str)}
        self._start = torch_api.next_sequence_number()
        with suppress(_Done):
            with self:
                outputs = module.forward(*args, **kwargs)
            self.note(list(tensors_in(outputs)))

    def twin(self, op: Operation, name: str) -> tuple[int | None, bool]:
        """The number of the node that stands for `op`, and whether it has saved the same `name`.

        PyTorch takes other routes through a few functions while it is watched, so numbers drift.
        """
        own = torch_api.sequence_number(op.node) - self.origin.record.body_start
        alike = [number for number, node in self.nodes.items() if is_alike(node, op)]
        alike.sort(key=lambda number: abs(number - own))
        wanted = torch_api.saved_tensor(op.node, name)
        equal = next((n for n in alike if is_same(self.saved(n, name), wanted)), None)
        found = next(iter(alike), None) if equal is None else equal
        self.used |= {found} - {None}
        return found, equal is not None

    def saved(self, number: int | None, name: str) -> Tensor | None:
        if number not in self.nodes:
            return None
        found: Tensor | None = torch_api.saved_tensor(self.nodes[number], name)
        return found


def _hook_tables(tree: Tree) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Those that hold a hook of a user's. The model's own do not run anyway."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        for state, table in zip(tree.states[1:], tree.each(name)[1:]):
            if table and (len(table) > 1 or next(iter(table.values())) not in _OWN_HOOKS):
                yield state, name, table


def best_run(memo: Memo, make: Callable[[], R], is_faithful: Callable[[R], bool]) -> R:
    """A run that has repeated the first, if any does. Users' hooks fire only if that takes them."""

    def attempts() -> Iterator[tuple[bool, set[Hashable]]]:
        yield memo.hooks, memo.needed
        if memo.repeats and (memo.hooks or memo.needed):
            yield False, set()
        if memo.repeats and any(_hook_tables(Tree([runs[0].origin.module]))):
            yield True, set()

    runs: list[R] = []
    for hooks, needed in attempts():
        runs.append(run := make())
        run.go(hooks, needed)
        if not run.failure and is_faithful(run):
            memo.hooks, memo.needed, memo.repeats = hooks, run.used, True
            return run
    memo.needed, memo.repeats = runs[0].used, False
    return runs[0]


class Evidence(NamedTuple):
    """A tensor that `op` has saved under `name`. It is `edge`, or else data without a history."""

    op: Operation
    name: str
    edge: Edge | None


def evidence(graph: CallGraph, origin: Origin, start: Operation) -> list[Evidence]:
    """The data that `start` has read, or if it has saved none, the first tensor made from it."""
    own = [name for name, x in saved_data(start.node).items() if _is_data(x)]
    if own:
        return [Evidence(start, name, None) for name in own]
    reached = [start]
    for op in reached:
        for name, x in saved_data(op.node, "result").items():
            edge = graph.edge(x.grad_fn, x.output_nr)
            if edge is not None and edge.op in reached:
                return [Evidence(op, name, edge)]
        readers = dict.fromkeys(reader for reader, _ in graph.consumers[op])
        reached += [x for x in readers if x not in reached and origin.spans(x)]
    return []


def _is_data(x: Tensor) -> bool:
    return x.grad_fn is None and x.ndim > 0 and not is_weight(x)


def is_alike(node: Any, op: Operation) -> bool:
    if type(node) is not type(op.node):
        return False
    return [tuple(x.shape) for x in torch_api.output_metadata(node)] == op.shapes


def is_same(first: Tensor | None, second: Tensor) -> bool:
    if first is None or first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.equal(second) or not first.is_floating_point():
        return first.equal(second)
    tolerance = torch.finfo(first.dtype).eps ** (2 / 3)
    scale = float(first.detach().abs().nan_to_num(0, 0).max())
    return torch.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)
