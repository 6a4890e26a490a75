"""Record what a model does to its input where autograd has no nodes.

The outermost call is run again while every operation is watched. That is slow, so it is done only
for a model whose samples cannot be told otherwise, and again only if indices have moved its rows.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording import kept
from bpext.core.recording.calls import CallGraph, Origin
from bpext.core.recording.records import OriginRecord, Tree, tensors_in, values_in
from bpext.core.recording.replay import Replay
from bpext.core.samples import shadows
from bpext.core.samples.input_views import saved_data
from bpext.core.samples.layout import Layout, layouts_of
from bpext.core.samples.shadows import Motion

_MOST_MEMOS = 32
_SETTINGS = bool, str, type(None), FunctionType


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


def record_of(graph: CallGraph, origin: Origin, dim: int) -> Record:
    """Where the slices along axis `dim` of the input meet the parameters."""
    return graph.guards.observe(_record, graph, origin, dim)


def picks_positions(graph: CallGraph, origin: Origin) -> bool:
    """Whether a layer reads positions that were picked from the batch, any number for a sample."""
    return graph.guards.observe(_picks_positions, graph, origin)


@dataclass
class _Memo:
    """What holds for later steps of one model and graph.

    Attributes:
        fixed: If no rows were moved, each seed by its place and slot, with its axis's length.
        needed: The seeds as the second run knows them. It can stop when it has found these.
            Their numbers depend on whether the calls inside keep their arguments.
        takes_whole_samples: Whatever moves the rows, it picks no positions.
    """

    fixed: list[tuple[int, int, Layout, int, bool]] | None = None
    gap: str = ""
    needed: dict[bool, set[tuple[int, int]]] = field(default_factory=dict)
    takes_whole_samples: bool = False


_memos: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Memo]] = weakref.WeakKeyDictionary()
_of_step: weakref.WeakKeyDictionary[OriginRecord, dict[int, Any]] = weakref.WeakKeyDictionary()


def _memo(graph: CallGraph, origin: Origin, dim: int) -> _Memo:
    """Switches of the model, its parts and the call may choose what happens to the input."""
    memos, arguments = _memos.setdefault(origin.module, {}), origin.record.arguments()
    values = values_in([*Tree([origin.module]).states, arguments and arguments.values])
    settings = [id(x) if type(x) is FunctionType else x for x in values if type(x) in _SETTINGS]
    key = graph.scan.key, origin.start, dim, *settings
    if key not in memos and len(memos) >= _MOST_MEMOS:
        memos.clear()
    return memos.setdefault(key, _Memo())


def _picks_positions(graph: CallGraph, origin: Origin) -> bool:
    memo = _memo(graph, origin, origin.batch_dim)
    if not memo.takes_whole_samples:
        for _, layout, _, motion in _record(graph, origin, origin.batch_dim).seeds:
            each_once = sorted(layout.owners or range(layout.samples)) == [*range(layout.samples)]
            if motion is Motion.POSITIONS or (motion is not Motion.SAMPLES and not each_once):
                return True
        memo.takes_whole_samples = True
    return False


def _record(graph: CallGraph, origin: Origin, dim: int) -> Record:
    memo, samples = _memo(graph, origin, dim), origin.record.first_shape[dim]
    if memo.fixed is not None:
        seeds = [_resized(graph, samples, *one) for one in memo.fixed]
        if None not in seeds:
            return Record([seed for seed in seeds if seed], memo.gap)
    runs = _of_step.setdefault(origin.record, {})
    if dim not in runs:
        runs[dim] = _watch(graph, origin, dim, memo)
    places, gap = runs[dim]
    return Record([Seed(Edge(graph.operations[p], s), *rest) for p, s, *rest in places], gap)


def _resized(
    graph: CallGraph, samples: int, place: int, slot: int, layout: Layout, size: int, minor: bool
) -> Seed | None:
    edge = Edge(graph.operations[place], slot)
    length = edge.shape[layout.axis] if layout.axis < len(edge.shape) else 0
    if (samples, length) != (layout.samples, size):
        is_folded, outer = size > layout.samples, size // (layout.samples * layout.inner)
        if layout.owners or not length or length % samples or min(outer, layout.inner) > 1:
            return None
        if is_folded != (length > samples):
            return None
        layout = Layout(samples, layout.axis, length // samples if outer == 1 else 1)
    return Seed(edge, layout, minor, Motion.NONE)


def _watch(graph: CallGraph, origin: Origin, dim: int, memo: _Memo) -> tuple[list[Any], str]:
    record, module = origin.record, origin.module
    watcher = _Watcher(record.first_shape, dim, memo.needed.get(record.keeps_all, set()))
    try:
        if (arguments := record.arguments()) is None:
            raise LookupError("its arguments are gone")
        twin = OriginRecord(module, [], 0)
        twin.keeps_all = record.keeps_all
        with (record.replay or Replay(Tree([module]), arguments)).restored(module, twin):
            watcher.run(module, kept.restore(arguments.values))
    except Exception as error:  # A model that has changed its own state may raise anything.
        return [], f"the model could not be run again to follow its input ({error})"
    found = list(_matches(graph.contents[origin][0], record.body_start, watcher.meetings))
    memo.needed[record.keeps_all] = {key for key, *_ in found}
    places = [(op.place, key[1], *watcher.meetings[key][1:]) for key, op in found]
    gap = memo.gap = watcher.gap and f"they cannot be followed through `{watcher.gap}`"
    if not any(motion for *_, motion in places):
        sizes = [op.shapes[key[1]][x[2].axis] for (key, op), x in zip(found, places)]
        memo.fixed = [(*x[:3], size, x[3]) for x, size in zip(places, sizes)]
    return places, gap


def _matches(
    ops: list[Operation], start: int, meetings: Mapping[tuple[int, int], Any]
) -> Iterator[tuple[tuple[int, int], Operation]]:
    """The twin of each node of the second run. It must have saved the same data.

    PyTorch takes other routes through a few functions while it is watched, so numbers can drift.
    """
    numbered = {torch_api.sequence_number(op.node) - start: op for op in ops}
    drift = 0
    for key in sorted(meetings):
        node = meetings[key][0]
        shapes, data = [tuple(x.shape) for x in torch_api.output_metadata(node)], saved_data(node)
        nearest = sorted(numbered, key=lambda n: abs(n - key[0] - drift)) if data else ()
        for number in (key[0] + drift, *nearest):
            op = numbered.get(number)
            if op is None or type(op.node) is not type(node) or op.shapes != shapes:
                continue
            theirs = saved_data(op.node)
            if data.keys() == theirs.keys() and all(_same(x, theirs[k]) for k, x in data.items()):
                drift = number - key[0]
                yield key, numbered.pop(number) if len(shapes) == 1 else op
                break


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point() or not first.numel():
        return first.equal(second)
    tolerance = torch.finfo(first.dtype).eps ** (2 / 3)
    scale = float(first.detach().abs().nan_to_num(0, 0).max())
    return torch.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)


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


class _Done(BaseException):
    """Ends the second run early."""


class _Watcher(torch_api.DispatchMode):
    """Follows the samples through one call.

    Attributes:
        meetings: A node with the rest of its `Seed`, by its number within the call and its slot.
        gap: The first operation that lost the samples.
    """

    def __init__(self, shape: torch.Size, dim: int, needed: set[tuple[int, int]]) -> None:
        super().__init__()
        self.shape, self.dim, self.samples, self.needed = shape, dim, shape[dim], needed
        self.memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self.meetings: dict[tuple[int, int], tuple[Any, Layout, bool, Motion]] = {}
        self.start, self.gap = 0, ""
        # In older torch a custom Function's node dies with its output, whoever refers to it.
        self._outputs: list[Tensor] = []

    def run(self, module: nn.Module, values: Mapping[int | str, Any]) -> None:
        copies = {key: kept.copied(x) for key, x in values.items()}
        for x in tensors_in(copies):
            has_axis = kept.is_ordinary(x) and -x.ndim <= self.dim < x.ndim
            # A vector as long as the batch may as well hold positions.
            if has_axis and x.shape[self.dim] == self.samples and x.ndim >= min(2, len(self.shape)):
                ids = torch.arange(1, self.samples + 1, device=x.device)
                ids = ids.view(-1, *[1] * (x.ndim - 1 - self.dim % x.ndim))
                self._write(x, ids, x.shape != self.shape, Motion.NONE, x.requires_grad)
        args = [value for key, value in copies.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in copies.items() if isinstance(key, str)}
        self.start = torch_api.next_sequence_number()
        with suppress(_Done):
            with self:
                outputs = module.forward(*args, **kwargs)
            self._note_meetings(list(tensors_in(outputs)))

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tracked = [(x, m) for x in tensors_in((args, kwargs)) if (m := self._memory(x))]
        self._note_meetings([x for x, _ in tracked])
        result = function(*args, **kwargs)
        if tracked and not function.is_view:
            name, given = torch_api.named_arguments(function, args, kwargs)
            if outputs := [x for x in tensors_in(result) if kept.is_ordinary(x)]:
                self._follow(name, function, given, outputs, tracked)
        return result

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
        motion = max(motion, *(memory.motion for _, memory in tracked))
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

    def _note_meetings(self, tensors: list[Tensor]) -> None:
        bases = [base for x in tensors if (base := torch_api.base_of(x)) is not None]
        for x in (*bases, *tensors):
            memory = self._memory(x)
            if memory is None or not memory.is_new or x.grad_fn is None or not x.ndim:
                continue
            if fitting := layouts_of(_view(memory, x).long() - 1, self.samples):
                # One sample fits any axis, but must not claim what it has no part in.
                is_lone = len(fitting[0].present()) == 1
                layout = max(fitting, key=Layout.has_gaps) if is_lone else fitting[0]
                key = torch_api.sequence_number(x.grad_fn) - self.start, x.output_nr
                if key[0] >= 0 and layout.present():
                    self.meetings[key] = x.grad_fn, layout, memory.is_minor, memory.motion
                    self._outputs.append(x)
                memory.is_new = x.numel() != len(memory.owners)
        if self.needed and self.needed <= self.meetings.keys():
            raise _Done


def _view(memory: _Memory, x: Tensor) -> Tensor:
    return memory.owners.as_strided(x.shape, x.stride(), x.storage_offset())


def _broadcasts(shadow: Tensor, x: Tensor) -> bool:
    pairs = zip(shadow.shape[::-1], x.shape[::-1])
    return shadow.ndim <= x.ndim and all(own in (1, size) for own, size in pairs)
