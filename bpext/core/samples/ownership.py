"""Follow the samples forwards, from a model's input towards its outputs.

The outputs alone define the samples of most models. This is for the others: those that return
only a loss or folded logits, and losses on tensors that are no output.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Graph, Operation, Output
from bpext.core.recording.calls import Call, Footprint, Origin
from bpext.core.recording.kept import is_ordinary
from bpext.core.samples.following import Owned, follow, starts_here
from bpext.core.samples.hypotheses import Hypotheses
from bpext.core.samples.layout import Layout, layouts_of, reshaped, whole
from bpext.core.samples.lineage import of_parameters_alone

_DATA_OPERANDS = ("indices", "input", "mat1", "mat2", "self", "other", "i1")


class Ownership:
    """The layouts of the tensors inside one outermost call, as far as they can be told.

    Attributes:
        ambiguous: Some operation could hold the samples on either of two axes.
    """

    def __init__(self, graph: Graph, origin: Origin, seeds: Mapping[Edge, Layout]) -> None:
        self.graph, self.origin = graph, origin
        inputs = {graph.by_node.get(node) for node, _ in origin.input_edges} - {None}
        self.ops = [
            op
            for op in reversed(graph.order)
            if (not op.rearranged_leaf or op.source in inputs) and origin.spans(op.sequence)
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
        if guess:
            search = Hypotheses(self.graph, self.ops, samples, self.origin)
            self.owned = search.extend(self.owned, self._on_pieces)
            self.ambiguous = search.ambiguous

    def of_output(self, output: Output) -> Layout | None:
        """The layout of an output in the shape that the module returned."""
        layout = self.owned.get(output.edge)
        if layout is None or output.shape == output.edge.shape:
            return layout
        return reshaped(layout, output.edge.shape, output.shape)

    def _views_of_input(self, samples: int) -> Iterator[tuple[Edge, Layout]]:
        origin, graph = self.origin, self.graph
        for node, slot in origin.input_edges:
            if (edge := graph.edge(node, slot)) is not None:
                yield edge, Layout(samples, origin.batch_dim % len(edge.shape))
        for call, outputs in graph.calls.items():
            if call.origin is origin and call.reads_input and 0 in outputs:
                layout = self._layout_after_call(call, outputs[0])
                if layout is not None:
                    yield outputs[0].edge, layout
        for op in self.ops:
            if op.kind in kinds.LAYERS or op.kind == "Mul":
                yield from self._saved_views_of_input(op)

    def _layout_after_call(self, call: Call, output: Output) -> Layout | None:
        """The layout of the output of a stock layer that reads a view of the model's input."""
        assert call.reads_input is not None
        base, view = call.reads_input
        layout = self._layout_read(base, view, self.graph.region(call))
        if layout is None or not _keeps_axis(call.module, layout, view, output.shape):
            return None
        return reshaped(layout, output.shape, output.edge.shape)

    def _layout_read(
        self, base: Footprint, view: Footprint, readers: Iterable[Operation]
    ) -> Layout | None:
        """The layout of a view of the input. Its readers are noted if it is no whole batch."""
        layout = self._layout_of_view(base, view)
        if layout is not None:
            return layout
        self._on_pieces.update(readers)
        return self._layout_of_piece(base, view)

    def _saved_views_of_input(self, op: Operation) -> Iterator[tuple[Edge, Layout]]:
        if any(edge and edge.op.kind in kinds.LAYERS for edge in op.inputs):
            return
        for name in _DATA_OPERANDS:
            saved = op.tensor(name) if torch_api.has_saved_tensor(op.node, name) else None
            if not isinstance(saved, Tensor) or not is_ordinary(saved):
                continue
            for base in self.origin.footprints:
                if base.storage() is saved.untyped_storage() and (
                    layout := self._layout_after(op, base, saved)
                ):
                    yield Edge(op, 0), layout

    def _layout_after(self, op: Operation, base: Footprint, view: Tensor) -> Layout | None:
        """The layout of the output of an operation that reads a view of the model's input."""
        layout, shape = self._layout_read(base, Footprint.of(view), [op]), op.shapes[0]
        if layout is None:
            return None
        if len(present := layout.present()) == 1:
            return whole(layout.samples, present.pop(), shape)
        fits = shape[layout.axis : layout.axis + 1] == (view.shape[layout.axis],)
        aligned = op.kind != "Mul" or view.ndim == len(shape)
        return layout if fits and aligned and starts_here(op, layout) else None

    def _layout_of_piece(self, base: Footprint, view: Footprint) -> Layout | None:
        """The layout of any other view of the input, such as one of some of its samples."""
        dim = self.origin.batch_dim % len(base.shape)
        samples, step = base.shape[dim], base.stride[dim]
        # Only if the input fills its memory is every view of that memory a part of it.
        if math.prod(base.shape) != view.capacity or not step or not math.prod(view.shape):
            return None
        places = torch.tensor(view.offset, device="cpu")
        for size, stride in zip(view.shape, view.stride):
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


def _keeps_axis(module: nn.Module, layout: Layout, view: Footprint, shape: tuple[int, ...]) -> bool:
    """Whether a stock layer leaves the samples on the axis where its input has them."""
    if isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.RMSNorm | nn.RNNBase):
        leading = layout.axis < len(shape) - 1
    else:
        leading = layout.axis == 0
    return leading and shape[: layout.axis + 1] == tuple(view.shape[: layout.axis + 1])
