"""Follow the samples forwards, from a model's input towards its outputs.

The outputs alone define the samples of most models. This is for the others: those that return
only a loss or folded logits, and losses on tensors that are no output.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from bpext.core import kinds
from bpext.core.calls import Footprint, Origin
from bpext.core.graph import RESHAPES, Edge, Graph, Operation, upstream
from bpext.core.kept import is_ordinary
from bpext.core.samples import probe, transfer
from bpext.core.samples.layout import Layout, reshaped, whole

Owned = dict[Edge, Layout]
_DATA_OPERANDS = ("indices", "input", "mat1", "mat2", "self", "other", "i1")
_MOST_SOURCES = 8


def follow(ops: Iterable[Operation], seeds: Mapping[Edge, Layout]) -> Owned:
    """Extend `seeds` over `ops`, in forward order, for as long as samples stay apart."""
    owned = dict(seeds)
    for op in ops:
        known = {i: (e, owned[e]) for i, e in enumerate(op.inputs) if e is not None and e in owned}
        slots = [s for s, shape in enumerate(op.shapes) if shape and Edge(op, s) not in owned]
        if not known or not slots or len({layout.samples for _, layout in known.values()}) > 1:
            continue
        found = {slot: layout for slot in slots if (layout := _by_rule(op, slot, known))}
        found = found or probe.output_layouts(op, known)
        owned.update({Edge(op, slot): found[slot] for slot in slots if slot in found})
    return owned


def _by_rule(op: Operation, slot: int, known: probe.Placed) -> Layout | None:
    """The output layout from which the backward rule arrives at the known ones."""
    (edge, layout), shape = next(iter(known.values())), op.shapes[slot]
    if layout.samples == 1:
        return whole(1, 0, shape)
    if op.kind in RESHAPES:
        return reshaped(layout, edge.shape, shape)
    for axis, size in enumerate(shape):
        if size == edge.shape[layout.axis]:
            implied = transfer.by_rule(op, slot, layout.on_axis(axis))
            if implied and all(implied[index] == given for index, (_, given) in known.items()):
                return layout.on_axis(axis)
    return None


class Ownership:
    """The layouts of the tensors inside one outermost call, as far as they can be told.

    Attributes:
        ambiguous: Some operation could hold the samples on either of two axes.
    """

    def __init__(self, graph: Graph, origin: Origin, seeds: Mapping[Edge, Layout]) -> None:
        self.graph, self.origin = graph, origin
        self.ops = [
            op
            for op in reversed(graph.order)
            if not op.rearranged_leaf and origin.spans(op.sequence)
        ]
        self.ambiguous = False
        self.owned: Owned = follow(self.ops, seeds)

    def add_input(self, samples: int, guess: bool = True) -> None:
        """Follow the model's input, and with `guess` also data that was computed from it."""
        if samples == 1:
            edges = [Edge(op, slot) for op in self.ops for slot in range(len(op.shapes))]
            self.owned = {e: layout for e in edges if (layout := whole(1, 0, e.shape))}
            return
        if samples == self.origin.samples:
            self.owned = follow(self.ops, dict(self._views_of_input(samples)) | self.owned)
        while guess and (best := self._best_hypothesis(samples)):
            self.owned = best

    def _views_of_input(self, samples: int) -> Iterator[tuple[Edge, Layout]]:
        origin, graph = self.origin, self.graph
        for node, slot in origin.input_edges:
            if (edge := graph.edge(node, slot)) is not None:
                yield edge, Layout(samples, origin.batch_dim % len(edge.shape))
        for call, outputs in graph.calls.items():
            if call.origin is origin and call.reads_input and 0 in outputs:
                layout, output = self._layout_of_view(*call.reads_input), outputs[0]
                if layout and _keeps_axis(call.module, layout, call.reads_input[1], output.shape):
                    if layout := reshaped(layout, output.shape, output.edge.shape):
                        yield output.edge, layout
        for op in self.ops:
            if op.kind in kinds.LAYERS or op.kind == "Mul":
                yield from self._saved_views_of_input(op)

    def _saved_views_of_input(self, op: Operation) -> Iterator[tuple[Edge, Layout]]:
        if any(edge and edge.op.kind in kinds.LAYERS for edge in op.inputs):
            return
        for name in _DATA_OPERANDS:
            saved = op.tensor(name) if hasattr(type(op.node), f"_raw_saved_{name}") else None
            if not isinstance(saved, Tensor) or not is_ordinary(saved):
                continue
            for whole_input in self.origin.footprints:
                if whole_input.storage() is saved.untyped_storage():
                    layout, shape = (
                        self._layout_of_view(whole_input, Footprint.of(saved)),
                        op.shapes[0],
                    )
                    fits = layout and shape[layout.axis : layout.axis + 1] == (
                        saved.shape[layout.axis],
                    )
                    aligned = op.kind != "Mul" or saved.ndim == len(shape)
                    if layout and fits and aligned and _starts_here(op, layout):
                        yield Edge(op, 0), layout

    def _layout_of_view(self, base: Footprint, view: Footprint) -> Layout | None:
        dim = self.origin.batch_dim % len(base.shape)
        samples, step = base.shape[dim], base.stride[dim]
        for axis, (size, stride) in enumerate(zip(view.shape, view.stride)):
            if stride and step and step % stride == 0:
                inner = step // stride
                exact = size == samples * inner
                folded = math.prod(view.shape) == math.prod(base.shape)
                if exact or (folded and size % (samples * inner) == 0):
                    return Layout(samples, axis, inner)
        return None

    def _best_hypothesis(self, samples: int) -> Owned | None:
        """Try each way in which data of unknown layout could hold the samples.

        The right way keeps them apart up to the last parameter. If two ways do, the answer would
        be a guess, and there is none.
        """
        touched = {edge.op for edge in self.owned}
        settled = upstream(touched) | self.graph.leading_to(touched)
        trials = []
        for op in self.ops:
            if op not in settled and len(trials) < _MOST_SOURCES:
                layouts = [x for x in _candidates(op, samples) if _starts_here(op, x)]
                trials += [follow(self.ops, self.owned | {Edge(op, 0): x}) for x in layouts]
                settled |= self.graph.leading_to([op] if layouts else [])
        if not trials:
            return None
        weighted = [
            Edge(op, 0)
            for op in self.ops
            if Edge(op, 0) not in self.owned and any(e and e.op.rearranged_leaf for e in op.inputs)
        ]

        def merit(trial: Owned) -> tuple[int, bool]:
            reach = max((i for i, edge in enumerate(weighted) if edge in trial), default=-1)
            new = trial.keys() - self.owned.keys()
            return reach, any(trial[edge].is_plain(edge.shape) for edge in new)

        best = max(trials, key=merit)
        for rival in trials:
            common = rival.keys() & best.keys()
            if merit(rival) == merit(best) and any(rival[edge] != best[edge] for edge in common):
                self.ambiguous = True
                return None
        return best


def _candidates(op: Operation, samples: int) -> Iterator[Layout]:
    for axis, size in enumerate(op.shapes[0] if op.shapes else ()):
        if size and size % samples == 0:
            yield from {Layout(samples, axis, 1), Layout(samples, axis, size // samples)}


def _starts_here(op: Operation, layout: Layout) -> bool:
    """Whether samples with this layout can only have come from an input without a gradient."""
    implied = transfer.by_rule(op, 0, layout)
    if implied is None:
        return (
            op.kind == "Function"
            and layout.axis == 0
            and not any(edge and not edge.op.rearranged_leaf for edge in op.inputs)
        )
    return not any(implied)


def _keeps_axis(module: nn.Module, layout: Layout, view: Footprint, shape: tuple[int, ...]) -> bool:
    """Whether a stock layer leaves the samples on the axis where its input has them."""
    if isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.RMSNorm | nn.RNNBase):
        leading = layout.axis < len(shape) - 1
    else:
        leading = layout.axis == 0
    return leading and shape[: layout.axis + 1] == tuple(view.shape[: layout.axis + 1])
