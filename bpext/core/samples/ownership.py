"""Follow the samples forwards, from a model's input towards its outputs.

The outputs alone define the samples of most models. This is for the others: those that return
only a loss or folded logits, and losses on tensors that are no output.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import Call, CallGraph, Origin, Output
from bpext.core.samples import input_views
from bpext.core.samples.following import Owned, follow, starts_here
from bpext.core.samples.hypotheses import Hypotheses
from bpext.core.samples.input_views import View
from bpext.core.samples.layout import Layout, reshaped, whole
from bpext.core.samples.lineage import of_parameters_alone


class Ownership:
    """The layouts of the tensors inside one outermost call, as far as they can be told.

    Attributes:
        ambiguous: Some operation could hold the samples on either of two axes.
    """

    def __init__(self, graph: CallGraph, origin: Origin, seeds: Mapping[Edge, Layout]) -> None:
        self.graph, self.origin = graph, origin
        inputs = {edge.op for edge in origin.input_edges}
        ops, self.calls = graph.contents[origin]
        self.ops = [op for op in reversed(ops) if not op.rearranged_leaf or op.source in inputs]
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
        for edge in origin.input_edges:
            yield edge, Layout(samples, origin.batch_dim % len(edge.shape))
        calls = tuple(call for call in self.calls if 0 in graph.calls[call])
        # Only what needs no gradient can be a view of an input that needs none.
        ops = tuple(
            op
            for op in self.ops
            if (op.kind in kinds.LAYERS or op.kind == "Mul")
            and not any(edge and edge.op.kind in kinds.LAYERS for edge in op.inputs)
            and (origin.input_edges or None in op.inputs or op.kind.startswith("Embedding"))
        )
        for reader, view in graph.guards.observe(input_views.find, origin, calls, ops):
            if isinstance(reader, Call):
                output, readers = graph.calls[reader][0], graph.region(reader)
                edge, layout = output.edge, _layout_after_call(reader, view, output)
            else:
                edge, layout, readers = Edge(reader, 0), _layout_after(reader, view), {reader}
            if not view.is_batch:
                self._on_pieces.update(readers)
            if layout is not None:
                yield edge, layout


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
