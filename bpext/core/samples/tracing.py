"""Record what a model does to its input where autograd has no nodes.

The outermost call is run again while every operation is watched, up to where the data meets the
parameters. That is slow, so it is done only for a model whose samples cannot be told otherwise,
and again only if indices have moved its rows, or if its `Program` no longer explains its data.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording import kept
from bpext.core.recording.calls import CallGraph, Origin
from bpext.core.recording.records import tensors_in
from bpext.core.samples import input_views, second_run, shadows
from bpext.core.samples.following import follow
from bpext.core.samples.input_views import saved_data
from bpext.core.samples.layout import Layout, layouts_of
from bpext.core.samples.program import Program
from bpext.core.samples.settings import Settings
from bpext.core.samples.shadows import Motion

_MOST_PROGRAMS = 64
_HEAVY = re.compile(r"\w*(mm|conv|attention|rnn|encoder_layer)\w*")


class Seed(NamedTuple):
    """A tensor in which data from the input has met a parameter.

    Attributes:
        is_minor: The data is from an input of another shape than the first. Its length alone
            suggests that it holds the samples, so this counts only where nothing else does.
    """

    edge: Edge
    layout: Layout
    is_minor: bool
    motion: Motion


class Record(NamedTuple):
    """`gap` says where the record runs out, if it does."""

    seeds: list[Seed]
    gap: str


def record_of(
    graph: CallGraph,
    origin: Origin,
    dim: int,
    ops: tuple[Operation, ...] | None = None,
    minor: bool = False,
) -> Record:
    """Where the slices along axis `dim` of the input meet the parameters.

    A record that says nothing about `ops` is made only once. `minor` asks for all seeds.
    """
    return graph.guards.observe(_record, graph, origin, dim, ops, minor)


def picks_positions(graph: CallGraph, origin: Origin, op: Operation) -> bool:
    """Whether `op` reads positions that were picked from the batch, any number for a sample."""
    return graph.guards.observe(_picks_positions, graph, origin, op)


def _picks_positions(graph: CallGraph, origin: Origin, op: Operation) -> bool:
    """Many an ordinary model is asked this, so a no is not worth a frozen backbone in each step.

    Where no light program can confirm it, it stands for as long as the model's settings.
    """
    dim = origin.batch_dim % len(origin.record.first_shape)
    memo = second_run.memo_of(graph, origin, Record, dim, False)
    is_cheap = origin.record.first_shape in memo.programs and not memo.is_heavy
    if not (is_cheap or memo.picks) and memo.settings and memo.settings.hold_for(origin.record):
        return False
    for edge, layout, _, motion in _record(graph, origin, dim, None, False).seeds:
        each_once = sorted(layout.owners or range(layout.samples)) == [*range(layout.samples)]
        is_picked = motion in (Motion.SOME, Motion.POSITIONS)
        is_piece = edge.shape[0] != layout.samples
        is_whole = each_once or motion is Motion.SAMPLES or (is_piece and motion is Motion.NONE)
        if edge.op is op and (is_picked or not is_whole):
            memo.picks = True
            return True
    if not (is_cheap or memo.picks):
        memo.settings = Settings(origin.record)
    return False


def _record(
    graph: CallGraph, origin: Origin, dim: int, ops: tuple[Operation, ...] | None, minor: bool
) -> Record:
    question, answers = (Record, dim, minor), second_run.answers_of(graph, origin)
    use = second_run.memo_of(graph, origin, question, ops and tuple(op.place for op in ops))
    if use.is_idle:
        return Record([], use.gap)
    memo = second_run.memo_of(graph, origin, *question)
    if question not in answers:
        answers[question] = _answer(graph, origin, dim, minor, memo)
    places, use.gap = answers[question]
    seeds = [Seed(Edge(graph.operations[place], slot), *rest) for place, slot, *rest in places]
    if ops is not None and memo.repeats and {seed.edge.op for seed in seeds}.isdisjoint(ops):
        use.is_idle, seeds = True, []
    return Record(seeds, use.gap)


def _answer(
    graph: CallGraph, origin: Origin, dim: int, minor: bool, memo: second_run.Memo
) -> tuple[list[Any], str]:
    """The seeds by their places, and the gap: from an earlier step if its program confirms that."""
    arguments, shapes = origin.record.arguments(), origin.record.first_shape
    if (known := memo.programs.get(shapes)) and known.has_same_labels(graph, origin):
        return known.answer
    # Sharded weights are there only while their module runs.
    if known and not torch_api.lenders:
        with suppress(Exception):  # Other shapes, or a parameter that is gone.
            saved = [graph.operations[place].tensor(name) for place, name in known.saved_at]
            if all(map(second_run.is_same, known.program.run(arguments), saved)):
                known.note_labels(graph, origin, dim)
                return known.answer
    run = second_run.best_run(memo, lambda: _Watcher(graph, origin, dim, minor), _Watcher.match)
    answer = run.places, run.failure or (run.gap and f"they cannot be followed through `{run.gap}`")
    memo.programs.pop(shapes, None)
    motion = max((motion for *_, motion in run.places), default=Motion.NONE)
    memo.is_heavy = run.is_heavy
    memo.picks |= run.picks_freely and motion > Motion.SAMPLES
    if memo.repeats and run.evidence and not motion and len(memo.programs) < _MOST_PROGRAMS:
        length = max(run.seen[key] for key in run.used)
        if run.program.finish(list(run.evidence.values()), length):
            known = memo.programs[shapes] = _Known(run.program, list(run.evidence), answer)
            known.note_labels(graph, origin, dim)
    return answer


@dataclass
class _Known:
    """An answer, and what confirms it in a later step.

    Labels do that for nothing. While one plan compares each row with a label from its own sample's
    slice of the arguments, the row is that sample's, whatever frozen layers it has come through.

    Attributes:
        saved_at: Where the nodes have saved what `program` must give.
        losses: The places of the losses, in `graph`, to which all seeds lead.
        labels: Where in the arguments their targets lay.
    """

    program: Program
    saved_at: list[tuple[int, str]]
    answer: tuple[list[Any], str]
    graph: Callable[[], CallGraph | None] = field(default=lambda: None)
    losses: Sequence[int] = ()
    labels: Any = None

    def has_same_labels(self, graph: CallGraph, origin: Origin) -> bool:
        if not self.losses or self.graph() is not graph:
            return False
        return bool(self._find_labels(graph, origin) == self.labels)

    def _find_labels(self, graph: CallGraph, origin: Origin) -> list[Any]:
        return [input_views.target_of(origin, graph.operations[place]) for place in self.losses]

    def note_labels(self, graph: CallGraph, origin: Origin, dim: int) -> None:
        if self.graph() is graph:
            return
        ops = graph.contents[origin][0][::-1]
        seeds = {Edge(graph.operations[at], slot): x for at, slot, x, *_ in self.answer[0]}
        losses = [op for op in ops if input_views.target_of(origin, op)]
        owned = follow(ops, seeds) if losses else {}
        losses = [op for op in losses if input_views.is_labelled(origin, op, dim, owned)]
        is_covered = upstream(losses).issuperset(edge.op for edge in seeds)
        self.graph, self.losses = weakref.ref(graph), [op.place for op in losses if is_covered]
        self.labels = self._find_labels(graph, origin)


@dataclass
class _Memory:
    """The shadow of a whole storage, so that views and writes into them need no rule.

    Attributes:
        is_new: Autograd's graph does not show how the samples came to be here.
    """

    owners: Tensor
    is_minor: bool
    motion: Motion = Motion.NONE
    is_new: bool = False


class _Watcher(second_run.Run):
    """Follows the samples through one call.

    Attributes:
        meetings: A node with the rest of its `Seed`, by its number within the call and its slot.
        places: The same for the nodes of the first run, by their place, once they are matched.
        evidence: What this run has in common with the first, by the place and name it is saved at.
        gap: The first operation that lost the samples.
        is_heavy: The data has passed through a frozen layer.
        picks_freely: An index has chosen rows, other than one for each of a range of samples.
    """

    def __init__(self, graph: CallGraph, origin: Origin, dim: int, minor: bool) -> None:
        super().__init__(graph, origin, dim)
        self.memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self.meetings: dict[tuple[int, int], tuple[Any, Layout, bool, Motion]] = {}
        self.places: list[tuple[Any, ...]] = []
        self.evidence: dict[tuple[int, str], Tensor] = {}
        self.wants_minor, self.gap, self.program = minor, "", Program()
        self.is_heavy = self.picks_freely = False
        self.ranges: weakref.WeakSet[Any] = weakref.WeakSet()

    def take(self, inputs: list[Tensor], batches: list[Tensor]) -> None:
        self.program.give(inputs)
        for x in batches:
            ids = torch.arange(1, self.samples + 1, device=x.device)
            ids = ids.view(-1, *[1] * (x.ndim - 1 - self.dim % x.ndim))
            self._write(x, ids, x.shape != self.shape, Motion.NONE, x.requires_grad)

    def compute(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        tracked = [(x, m) for x in operands if (m := self._memory(x))]
        result = function(*args, **kwargs)
        self.program.add(function, args, kwargs, result)
        if function.overloadpacket is torch.ops.aten.arange:
            self.ranges.add(result.untyped_storage())
        if tracked and not function.is_view:
            name, given = torch_api.named_arguments(function, args, kwargs)
            if outputs := [x for x in tensors_in(result) if kept.is_ordinary(x)]:
                self._follow(name, function, given, outputs, tracked)
        return result

    def match(self) -> bool:
        """Find each meeting in the first run. Returns false if some data was other there."""
        graph, origin, drift, is_faithful = self.graph, self.origin, 0, True
        ops, start = graph.contents[origin][0], origin.record.body_start
        numbered = {torch_api.sequence_number(op.node) - start: op for op in ops}
        for (number, slot), (node, *rest) in sorted(self.meetings.items()):
            at, data = number + drift, saved_data(node)
            alike = [n for n, op in numbered.items() if type(op.node) is type(node)] if data else []
            for n in dict.fromkeys([at, *sorted(alike, key=lambda n: abs(n - at))]):
                if n not in numbered or not second_run.is_alike(node, op := numbered[n]):
                    continue
                if self._repeats(op, data):
                    self.places.append((op.place, slot, *rest))
                    self.used.add((number, slot))
                    drift = n - number
                    if len(op.shapes) == 1:
                        del numbered[n]
                    break
                if n == at:
                    self.used.add((number, slot))
            else:  # Without a node like it, the loss may just not depend on this one.
                is_faithful &= (number, slot) not in self.used
        return is_faithful and bool(self.places or not self.meetings)

    def _repeats(self, op: Operation, data: dict[str, Tensor]) -> bool:
        theirs = saved_data(op.node)
        if not all(second_run.is_same(data.get(name), x) for name, x in theirs.items()):
            return False
        for one in second_run.evidence(self.graph, self.origin, op):
            number, is_same = self.twin(one.op, one.name) if one.edge else (None, True)
            if not is_same:
                return False
            found: Any = self.saved(number, one.name) if one.edge else data[one.name]
            self.evidence[one.op.place, one.name] = found
        return True

    def _memory(self, x: Any) -> _Memory | None:
        if not isinstance(x, Tensor) or not kept.is_ordinary(x) or not x.numel():
            return None
        memory = self.memories.get(storage := x.untyped_storage())
        fits = memory is not None and len(memory.owners) * x.element_size() == storage.nbytes()
        return memory if fits else None

    def _write(self, x: Tensor, shadow: Tensor, minor: bool, motion: Motion, new: bool) -> None:
        if (memory := self._memory(x)) is None:
            size = x.untyped_storage().nbytes() // x.element_size()
            owners = torch.zeros(size, dtype=torch.int32, device=x.device)
            memory = self.memories[x.untyped_storage()] = _Memory(owners, minor)
        _view(memory, x).copy_(shadow.clone())
        memory.is_minor, memory.is_new = minor, new
        memory.motion = max(memory.motion, motion)

    def _follow(
        self,
        name: str,
        function: Any,
        given: dict[str, Any],
        outputs: list[Tensor],
        tracked: list[tuple[Tensor, _Memory]],
    ) -> None:
        if name in ("_unsafe_view", "lift_fresh") or name.startswith("new_"):
            return
        minor = all(memory.is_minor for _, memory in tracked)
        tracked = [(x, memory) for x, memory in tracked if memory.is_minor == minor]
        views = {id(x): _view(memory, x) for x, memory in tracked}

        def lookup(x: Any) -> Tensor | None:
            return views.get(id(x))

        try:
            found = shadows.of_outputs(name, function, given, outputs, lookup)
            motion = shadows.motion(name, given, lookup, self.samples)
        except (RuntimeError, LookupError):  # Such as a sparse operand. The record ends here.
            found, motion = [], Motion.NONE
        earlier = [x for x, _ in tracked if x.requires_grad]
        if earlier:  # The graph shows what happens to those.
            motion = Motion.NONE if len(earlier) == len(tracked) else motion
        if _HEAVY.fullmatch(name):
            self.is_heavy |= not any(x.requires_grad for x in tensors_in(given))
        if motion > Motion.SAMPLES:
            indices = tensors_in(given.get("indices") if motion is Motion.PAIRS else None)
            self.picks_freely |= not any(x.untyped_storage() in self.ranges for x in indices)
        motion = max(motion, *(memory.motion for _, memory in tracked))
        if motion and name in shadows.ADDED and (base := self._memory(given["self"])):
            motion = max(base.motion, Motion.SAMPLES)  # Its rows stay, whatever is added to them.
        for x, shadow in zip(outputs, [*found, *[None] * len(outputs)]):
            if shadow is None or not _broadcasts(shadow, x) or not shadow.any():
                if x is outputs[0] and x.numel() > 1 and not earlier and not minor:
                    self.gap = self.gap or name
                if (memory := self._memory(x)) is not None:
                    _view(memory, x).zero_()
                continue
            is_new = not earlier or any(m.is_new for y, m in tracked if y.requires_grad)
            if not is_new and (moved := shadows.moved_operands(name, given)):
                is_new = any(id(y) in views and not y.requires_grad for y in moved)
            elif not is_new and len(earlier) < len(tracked):
                is_new = all(len(views[id(y)].unique()) < len(shadow.unique()) for y in earlier)
            self._write(x, shadow, minor, motion, is_new)

    def note(self, tensors: list[Tensor]) -> None:
        bases = [base for x in tensors if (base := torch_api.base_of(x)) is not None]
        super().note(tensors := [*bases, *tensors])
        for x in tensors:
            memory = self._memory(x) if x.grad_fn is not None and x.ndim else None
            if memory is None or not memory.is_new:
                continue
            if fitting := layouts_of(_view(memory, x).long() - 1, self.samples):
                # One sample fits any axis, but must not claim what it has no part in.
                is_lone = len(fitting[0].present()) == 1
                layout = max(fitting, key=Layout.has_gaps) if is_lone else fitting[0]
                key = self.number(x.grad_fn), x.output_nr
                if key[0] >= 0 and layout.present() and (self.wants_minor or not memory.is_minor):
                    self.meetings[key] = x.grad_fn, layout, memory.is_minor, memory.motion
                    self.seen[key] = self.count
                memory.is_new = x.numel() != len(memory.owners)


def _view(memory: _Memory, x: Tensor) -> Tensor:
    return memory.owners.as_strided(x.shape, x.stride(), x.storage_offset())


def _broadcasts(shadow: Tensor, x: Tensor) -> bool:
    pairs = zip(shadow.shape[::-1], x.shape[::-1])
    return shadow.ndim <= x.ndim and all(own in (1, size) for own, size in pairs)
