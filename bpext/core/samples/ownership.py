"""Follow the samples forwards, from a model's input towards its outputs.

The outputs alone define the samples of most models. This is for the others: those that return
only a loss or folded logits, and losses on tensors that are no output.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from bpext.core import kinds
from bpext.core.calls import Footprint, Origin
from bpext.core.graph import RESHAPES, Edge, Graph, Operation, upstream
from bpext.core.kept import is_ordinary
from bpext.core.samples import probe, transfer
from bpext.core.samples.layout import Layout, completed, layouts_of, reshaped, whole
from bpext.core.samples.lineage import of_parameters_alone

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
        found = _of_one_sample(op, known) or {
            slot: layout for slot in slots if (layout := _by_rule(op, slot, known))
        }
        measured = found or probe.output_layouts(op, known)
        found = _by_trial(op, known) if measured is None else measured
        owned.update({Edge(op, slot): found[slot] for slot in slots if slot in found})
    return owned


def _of_one_sample(op: Operation, known: probe.Placed) -> dict[int, Layout]:
    """What is computed from one sample alone is that sample's, as in a loop over the batch."""
    layouts = [layout for _, layout in known.values()]
    samples, owners = layouts[0].samples, set().union(*(x.present() for x in layouts))
    if len(owners) != 1 or (samples > 1 and op.kind in kinds.MOVEMENTS | {"CopySlices"}):
        return {}
    (owner,) = owners
    return {slot: x for slot, shape in enumerate(op.shapes) if (x := whole(samples, owner, shape))}


def _same_owners(op: Operation, slot: int, known: probe.Placed) -> Iterator[Layout]:
    """The known layout on each axis of an output that has its length."""
    edge, layout = next(iter(known.values()))
    for axis, size in enumerate(op.shapes[slot]):
        if size == edge.shape[layout.axis]:
            yield layout.on_axis(axis)


def _by_rule(op: Operation, slot: int, known: probe.Placed) -> Layout | None:
    """The output layout from which the backward rule arrives at the known ones."""
    if op.kind in RESHAPES:
        return reshaped(known[0][1], known[0][0].shape, op.shapes[slot])
    for layout in _same_owners(op, slot, known):
        implied = transfer.by_rule(op, slot, layout)
        if implied and all(implied[index] == given for index, (_, given) in known.items()):
            return layout
    return None


def _by_trial(op: Operation, known: probe.Placed) -> dict[int, Layout]:
    """The same by measuring backwards, for an operation that cannot be measured forwards."""
    found = {}
    for slot in range(len(op.shapes)):
        dtype = Edge(op, slot).dtype
        for layout in _same_owners(op, slot, known) if dtype.is_floating_point else ():
            implied = probe.input_choices(op, {slot: layout})
            if all(given in map(completed, implied[index]) for index, (_, given) in known.items()):
                found[slot] = layout
                break
    return found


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
        # They read a part of the input that is no whole batch, so no shape of theirs is a hint.
        self._on_pieces: set[Operation] = set()
        self.owned: Owned = follow(self.ops, seeds)

    def add_input(self, samples: int, guess: bool = True) -> None:
        """Follow the model's input, and with `guess` also data that was computed from it."""
        if samples == 1:
            ops = [op for op in self.ops if not of_parameters_alone(op)]
            edges = [Edge(op, slot) for op in ops for slot in range(len(op.shapes))]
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
                (base, view), output = call.reads_input, outputs[0]
                layout = self._layout_of_view(base, view)
                kept = layout and _keeps_axis(call.module, layout, view, output.shape)
                if (
                    layout
                    and kept
                    and (layout := reshaped(layout, output.shape, output.edge.shape))
                ):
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
            for base in self.origin.footprints:
                if base.storage() is saved.untyped_storage() and (
                    layout := self._layout_after(op, base, saved)
                ):
                    yield Edge(op, 0), layout

    def _layout_after(self, op: Operation, base: Footprint, view: Tensor) -> Layout | None:
        """The layout of the output of an operation that reads a view of the model's input."""
        layout, shape = self._layout_of_view(base, Footprint.of(view)), op.shapes[0]
        if layout is None:
            self._on_pieces.add(op)
            layout = self._layout_of_piece(base, view)
        if layout is None:
            return None
        if len(present := layout.present()) == 1:
            return whole(layout.samples, present.pop(), shape)
        fits = shape[layout.axis : layout.axis + 1] == (view.shape[layout.axis],)
        aligned = op.kind != "Mul" or view.ndim == len(shape)
        return layout if fits and aligned and _starts_here(op, layout) else None

    def _layout_of_piece(self, base: Footprint, view: Tensor) -> Layout | None:
        """The layout of any other view of the input, such as one of some of its samples."""
        dim = self.origin.batch_dim % len(base.shape)
        samples, step = base.shape[dim], base.stride[dim]
        # Where the input starts in its memory is known only if it fills that memory.
        fills = math.prod(base.shape) * view.element_size() == view.untyped_storage().nbytes()
        if not fills or not step or not view.numel():
            return None
        places = torch.tensor(view.storage_offset(), device="cpu")
        for size, stride in zip(view.shape, view.stride()):
            places = places[..., None] + torch.arange(size, device="cpu") * stride
        return next(iter(layouts_of(places // step % samples, samples)), None)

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
        settled |= self.graph.leading_to(self._on_pieces)
        trials: list[Owned] = []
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

        def reach(owned: Container[Edge]) -> int:
            return max((i for i, edge in enumerate(weighted) if edge in owned), default=-1)

        def merit(trial: Owned) -> tuple[int, int, bool]:
            new = trial.keys() - self.owned.keys()
            plain = any(trial[edge].is_plain(edge.shape) for edge in new)
            return reach(trial), reach(self._unmixed(trial)), plain

        best = max(trials, key=merit)
        for rival in trials:
            common = rival.keys() & best.keys()
            if merit(rival) == merit(best) and any(rival[edge] != best[edge] for edge in common):
                self.ambiguous = True
                return None
        return best

    def _unmixed(self, owned: Owned) -> set[Edge]:
        """The owned tensors into which nothing went that several samples had a part in."""
        reached = self.graph.leading_to(edge.op for edge in owned)
        placed = {edge.op for edge in owned}
        mixed = self.graph.leading_to(reached - placed)
        return {edge for edge in owned if edge.op not in mixed}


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
