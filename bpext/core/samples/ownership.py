"""Follow the samples forwards, from a model's input towards its outputs.

The outputs alone define the samples of most models. This is for the others: those that return
only a loss or folded logits, and losses on tensors that are no output.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import Call, CallGraph, Origin, Output
from bpext.core.samples import input_views, shifting, tracing
from bpext.core.samples.folding import PICKS
from bpext.core.samples.following import Owned, follow, starts_here
from bpext.core.samples.input_views import View
from bpext.core.samples.layout import NOBODY, Layout, from_owners, reshaped, whole
from bpext.core.samples.lineage import of_parameters_alone
from bpext.core.samples.shadows import Motion

_LOOKUPS = frozenset(["Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "Function"])


class Ownership:
    """The layouts of the tensors inside one outermost call, as far as they can be told.

    Attributes:
        gap: Why the record of the input runs out, if it was needed and does.
        motion: How far the rows of the input were moved before they met a parameter.
    """

    def __init__(self, graph: CallGraph, origin: Origin, seeds: Mapping[Edge, Layout]) -> None:
        self.graph, self.origin, self.placed = graph, origin, seeds
        inputs = {edge.op for edge in origin.input_edges}
        ops, self.calls = graph.contents[origin]
        self.ops = [op for op in reversed(ops) if not op.rearranged_leaf or op.source in inputs]
        self.gap, self.motion = "", Motion.NONE
        self.owned: Owned = follow(self.ops, seeds)

    def add_input(self, samples: int, record: bool = True) -> None:
        """Follow the model's input, and with `record` also data that was computed from it."""
        origin = self.origin
        if samples == 1:
            ops = [op for op in self.ops if not of_parameters_alone(op)]
            edges = [Edge(op, slot) for op in ops for slot in range(len(op.shapes))]
            self.owned = {e: layout for e in edges if (layout := whole(1, 0, e.shape))}
            return
        if origin.samples is None or not origin.input_shapes:
            return
        # The tensors that are placed already may show that the samples lie on another axis.
        shape = origin.input_shapes[0]
        others = [dim for dim, size in enumerate(shape) if size == samples] if self.placed else []
        for dim in dict.fromkeys([origin.batch_dim % len(shape), *others]):
            if self._add_axis(dim, samples, record):
                return

    def add_other_axis(self, dim: int) -> None:
        """Follow the slices of the input along `dim`, as if they were the samples."""
        self._add_axis(dim, self.origin.input_shapes[0][dim], record=True)

    def _add_axis(self, dim: int, samples: int, record: bool) -> bool:
        """Returns false if the slices of the input along `dim` are not parts of the samples."""
        fits = self.origin.input_shapes[0][dim] == samples
        views = dict(self._views_of_input(dim))
        seeds = _relabelled(views, self.placed, samples, fits)
        if seeds is None and any(edge in self.placed for edge in views):
            return False
        owned = follow(self.ops, (seeds or {}) | self.owned)
        # Unless they have one in common, the placed tensors may be in another order.
        unrelated = seeds and self.placed and not any(edge in self.placed for edge in views)
        if record and (unrelated or self._readers(owned)):
            ops = None if unrelated else tuple(self._unsettled(owned))
            found, self.gap = tracing.record_of(self.graph, self.origin, dim, ops)
            major = views | {seed.edge: seed.layout for seed in found}
            if (seeds := _relabelled(major, self.placed, samples, fits)) is None:
                return False
            self.motion = max((seed.motion for seed in found), default=Motion.NONE)
            owned = follow(self.ops, seeds | dict(self.placed))
            if seeds == major and self._readers(owned):
                rest = tuple(self._unsettled(owned))
                found = tracing.record_of(self.graph, self.origin, dim, rest, minor=True).seeds
                self.motion = max([self.motion, *(seed.motion for seed in found)])
                owned = follow(self.ops, {e: x for e, x, *_ in found if e.op in rest} | owned)
            if seeds == major and (readers := self._readers(owned)):
                owned = follow(self.ops, dict(self._shifted(dim, readers, not owned)) | owned)
        self.owned = owned
        return seeds is not None

    def _readers(self, owned: Owned) -> tuple[Operation, ...]:
        return tuple(filter(reads_data, self._unsettled(owned)))

    def _shifted(
        self, dim: int, ops: tuple[Operation, ...], is_all: bool
    ) -> Iterator[tuple[Edge, Layout]]:
        found: list[Any] = self.graph.guards.observe(
            shifting.find, self.graph, self.origin, dim, ops, is_all
        )
        for where, what in found:
            if isinstance(where, Edge):
                yield where, what
            elif (layout := _layout_after(where, what)) is not None:
                yield Edge(where, 0), layout

    def picks(self) -> Motion:
        """How far indices have moved the rows along the samples' axis, in the graph or before."""
        found = self.motion
        for op in self.ops:
            before = self.owned.get(op.input(0)) if op.kind in PICKS and op.inputs[0] else None
            after = self.owned.get(Edge(op, 0))
            if before and after and after.owners and after != before:
                owners = before.owner_list(op.input(0).shape[before.axis])
                is_folded = 1 < len(set(owners)) < len(owners)
                found = max(found, Motion.POSITIONS if is_folded else Motion.SOME)
        return found

    def _unsettled(self, owned: Owned) -> list[Operation]:
        """The operations that neither lead to an owned tensor nor come from one."""
        touched = {edge.op for edge in owned}
        settled = upstream(touched) | self.graph.leading_to(touched)
        return [op for op in self.ops if op not in settled]

    def of_output(self, output: Output) -> Layout | None:
        """The layout of an output in the shape that the module returned."""
        layout = self.owned.get(output.edge)
        if layout is None or output.shape == output.edge.shape:
            return layout
        return reshaped(layout, output.edge.shape, output.shape)

    def _views_of_input(self, dim: int) -> Iterator[tuple[Edge, Layout]]:
        origin, graph = self.origin, self.graph
        for edge in origin.input_edges:
            yield edge, Layout(edge.shape[dim], dim)
        calls = tuple(call for call in self.calls if 0 in graph.calls[call])
        # Only what needs no gradient can be a view of an input that needs none.
        ops = tuple(
            op
            for op in self.ops
            if (op.kind in kinds.LAYERS or op.kind == "Mul")
            and not any(edge and edge.op.kind in kinds.LAYERS for edge in op.inputs)
            and (origin.input_edges or None in op.inputs or op.kind.startswith("Embedding"))
        )
        for reader, view in graph.guards.observe(input_views.find, origin, dim, calls, ops):
            if isinstance(reader, Call):
                output = graph.calls[reader][0]
                edge, layout = output.edge, _layout_after_call(reader, view, output)
            else:
                edge, layout = Edge(reader, 0), _layout_after(reader, view)
            if layout is not None:
                yield edge, layout


def reads_data(op: Operation) -> bool:
    """Whether an operand may have come from the input without leaving a history."""
    leaves = [edge.op.rearranged_leaf for edge in op.inputs if edge is not None]
    has_data = any(x is not None and not isinstance(x.leaf, nn.Parameter) for x in leaves)
    return has_data or None in op.inputs or op.kind in _LOOKUPS


def _relabelled(
    seeds: Owned, placed: Mapping[Edge, Layout], samples: int, fits: bool
) -> Owned | None:
    """Give the slices of the input the numbers that the placed tensors have for them.

    Those differ if the model sorts its batch, or if several rows are stated to be one sample.
    """
    common = [(edge, x, placed[edge]) for edge, x in seeds.items() if edge in placed]
    if all(ours == theirs for _, ours, theirs in common):
        return seeds if fits else None
    numbers: dict[int, int] = {}
    for edge, ours, theirs in common:
        if (alone := ours.lone_owner()) is not None:
            pairs = [(alone, new) for new in theirs.present()]
        elif ours.axis == theirs.axis:
            size = edge.shape[ours.axis]
            pairs = list(zip(ours.owner_list(size), theirs.owner_list(size)))
        elif len(theirs.present()) > 1:
            return None
        else:
            continue
        known = (pair for pair in pairs if NOBODY not in pair)
        if any(numbers.setdefault(old, new) != new for old, new in known):
            return None
    if fits and all(old == new for old, new in numbers.items()):
        return seeds
    owners = {edge: x.owner_list(edge.shape[x.axis]) for edge, x in seeds.items()}
    return {
        edge: from_owners(samples, x.axis, [numbers.get(old, NOBODY) for old in owners[edge]])
        for edge, x in seeds.items()
    }


def _layout_after_call(call: Call, view: View, output: Output) -> Layout | None:
    """The layout of the output of a stock layer that reads a view of the model's input."""
    if view.layout is None or not _keeps_axis(call.module, view.layout, view, output.shape):
        return None
    return reshaped(view.layout, output.shape, output.edge.shape)


def _layout_after(op: Operation, view: View) -> Layout | None:
    """The layout of the output of an operation that reads a view of the model's input."""
    layout, shape = view.layout, op.shapes[0]
    if layout is None:
        return None
    if len(present := layout.present()) == 1:
        return whole(layout.samples, present.pop(), shape)
    fits = shape[layout.axis : layout.axis + 1] == (view.shape[layout.axis],)
    aligned = op.kind != "Mul" or len(view.shape) == len(shape)
    return layout if fits and aligned and starts_here(op, layout) else None


def _keeps_axis(module: nn.Module, layout: Layout, view: View, shape: tuple[int, ...]) -> bool:
    """Whether a stock layer leaves the samples on the axis where its input has them."""
    if isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.RMSNorm | nn.RNNBase):
        leading = layout.axis < len(shape) - 1
    else:
        leading = layout.axis == 0
    return leading and shape[: layout.axis + 1] == tuple(view.shape[: layout.axis + 1])
