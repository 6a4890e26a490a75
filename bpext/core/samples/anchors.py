"""Find the tensors that define the samples of one call of a model."""

from __future__ import annotations

from collections.abc import Container, Mapping
from functools import cached_property

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import ModelCall
from bpext.core.recording.models import Models
from bpext.core.samples import lineage, ownership, rows, seeds
from bpext.core.samples.layout import Groups, Layout, from_owners, reshaped
from bpext.core.samples.seeds import Seeds
from bpext.core.samples.sweep import Anchor, Layouts
from bpext.errors import SampleLayoutError, listed


class Anchors:
    """What defines the samples of a call: marks, or else its outputs, its labels or its input.

    Args:
        models: The models, with their graph.
        scope: The operations that lead to a wanted parameter.
        model_call: The call.
        marks: Those that speak of the call.

    Attributes:
        found: The anchors among the outputs and labels.
        primary: The tensors that the others have to agree with. Without any, the input counts.
    """

    def __init__(
        self,
        models: Models,
        scope: Container[Operation],
        model_call: ModelCall,
        marks: Mapping[Edge, Layout | Groups],
    ) -> None:
        self.models, self.scope, self.model_call = models, scope, model_call
        graph = self.graph = models.graph
        outputs = self.outputs = models.model_calls[model_call]
        self.name = type(model_call.module).__name__
        self.samples, self.primary = model_call.samples, dict(marks)
        self.found: dict[Edge, Anchor] = {}
        self._by_input = False
        if marks:
            self.samples = next(iter(marks.values())).samples
            return
        sizes = self._lengths_of_outputs()
        first = self._first_output(sizes) if sizes else None
        if first is None:
            self._take_input()
        elif model_call.packed_rows:
            self._take_outputs(next(iter(model_call.packed_rows)), sizes)
        elif first not in outputs or rows.are_samples(graph, model_call, outputs[first], first):
            self._take_outputs(first, sizes)
        else:
            self._take_input()

    @cached_property
    def owners(self) -> Seeds:
        """The layouts of the tensors inside the call. Few plans need to ask."""
        graph, model_call = self.graph, self.model_call
        if self._by_input:
            return ownership.from_input(graph, model_call)
        samples = self.samples or 0
        return ownership.from_anchors(graph, model_call, self.scope, self.primary, samples)

    def _take_input(self) -> None:
        model_call = self.model_call
        if (others := model_call.other_readings(self.graph)).has_samples_for_items:
            problem = f"No output of {self.name} shows the samples"
            cause = f"it got a list of {others.items} items, which are no slices of one tensor"
            rows.refuse(model_call, problem, cause)
        is_vector = len(model_call.batch_shape) == 1
        if is_vector and any(size != self.samples for size in model_call.batch_sizes):
            problem = f"No output of {self.name} shows the samples, and its inputs disagree"
            cause = f"the first is a vector of length {self.samples}, and another is of another"
            rows.refuse(model_call, problem, cause)
        if others.is_outnumbered and not self.graph.guards.observe(_has_seen_batches, model_call):
            rows.refuse(model_call, f"No output of {self.name} shows the samples", rows.LENGTH_ONE)
        if not model_call.is_watched and self.samples != 1:
            self.primary.update(seeds.of_labels(self.graph, model_call))
            self.found = {edge: Anchor(layout) for edge, layout in self.primary.items()}
        self._by_input = not self.primary

    def _take_outputs(self, first: int, sizes: Mapping[int, int]) -> None:
        model_call, packed = self.model_call, self.model_call.packed_rows
        self.samples = max(packed[first]) + 1 if packed else sizes[first]
        if not self.samples:
            raise SampleLayoutError(f"{self.name} got an empty batch. Skip it, or fill it.")
        # A part of a model, or a later output, yields to what was computed from it.
        is_repeated = self.models.call_counts[id(model_call.module)] > 1
        over_shared = model_call.declared and not model_call.takes_positions
        if first in self.outputs and (layout := self._along_batch_dim(first, sizes)):
            edge = self.outputs[first].edge
            self.primary[edge] = layout
            self.found[edge] = Anchor(layout, is_repeated and model_call.declared, over_shared)
        for index, output in self.outputs.items():
            if index != first and (layout := self._of_later_output(index, sizes)):
                self.found[output.edge] = Anchor(layout, False, over_shared)

    def _lengths_of_outputs(self) -> dict[int, int]:
        """Return the length along `batch_dim` of each output that can hold samples."""
        model_call, samples = self.model_call, self.model_call.samples
        edges = {index: output.edge for index, output in self.outputs.items()}
        # An output that the loss does not depend on can only confirm the input's samples.
        sizes = {
            index: shape[axis]
            for index, shape in enumerate(model_call.output_shapes)
            if (axis := model_call.axis(shape)) is not None
        }
        if samples is not None or not sizes.keys().isdisjoint(edges):
            sizes = {i: size for i, size in sizes.items() if i in edges or size == samples}
        if len(sizes) > 1:
            learned = {i for i, edge in edges.items() if lineage.of_parameters_alone(edge.op)}
            sizes = {i: size for i, size in sizes.items() if i not in learned} or sizes
        if samples is not None and samples not in sizes.values():
            losses = {i for i, edge in edges.items() if lineage.of_scalars_alone(edge)}
            batches = model_call.batch_sizes
            sizes = {i: size for i, size in sizes.items() if i not in losses or size in batches}
        return sizes

    def _first_output(self, sizes: Mapping[int, int]) -> int:
        """Choose the output that defines the samples: the first that agrees with the input."""
        model_call = self.model_call
        fitting = [index for index, size in sizes.items() if size == model_call.samples]
        if len(fitting) < 2 or not model_call.is_watched:
            return next(iter(fitting or sizes))
        # A recurrent state [layers, N, D] can have as many layers as there are samples, and a mean
        # over the batch as many steps or features.
        owned = ownership.from_input(self.graph, model_call).layouts
        for index in [index for index in fitting if index in self.outputs]:
            layout = ownership.of_output(owned, self.outputs[index])
            if layout and layout.axis == model_call.axis(model_call.output_shapes[index]):
                return index
        return fitting[0]

    def _along_batch_dim(self, index: int, sizes: Mapping[int, int]) -> Layout | None:
        model_call, output = self.model_call, self.outputs[index]
        if (owners := model_call.packed_rows.get(index)) is not None:
            return from_owners(max(owners) + 1, 0, owners)
        axis = model_call.axis(output.shape)
        if axis is None or sizes.get(index) != self.samples:
            return None
        layout = Layout(sizes[index], axis)
        if output.shape == output.edge.shape:
            return layout
        return reshaped(layout, output.shape, output.edge.shape)

    def _of_later_output(self, index: int, sizes: Mapping[int, int]) -> Layout | None:
        model_call, output = self.model_call, self.outputs[index]
        literal = self._along_batch_dim(index, sizes)
        if index in model_call.packed_rows or not output.shape:
            return literal
        owned = self.owners.layouts
        followed = ownership.of_output(owned, output)
        if followed is not None and not followed.present():  # The second half of a joined batch.
            return literal or owned[output.edge]
        if followed is None:
            return None if lineage.is_batch_statistic(output.edge, owned) else literal
        # Along `batch_dim` the output's own order counts, even if the model sorted the batch.
        is_along = followed.axis == model_call.axis(output.shape) and len(followed.present()) > 1
        return literal if literal and is_along else owned[output.edge]

    def check_coverage(self, layouts: Layouts) -> None:
        """Raise if a layer inside the call worked on data whose samples could not be told."""
        ops, models = self.graph.contents[self.model_call][0], self.models
        lost = [
            op
            for op in ops
            if op.kind in kinds.LAYERS
            and op in self.scope
            and op not in layouts
            and not all(edge and edge.op.rearranged_leaf for edge in op.inputs)
        ]
        if not lost and any(op in layouts.has_layout for op in ops):
            return
        below = upstream(lost or [output.edge.op for output in self.outputs.values()])
        if names := [models.names[op] for op in below if op in models.names and op not in layouts]:
            problem = (
                f"Cannot tell the samples of {listed(sorted(names))} in {self.name}, since no "
                f"output has them along batch_dim={self.model_call.batch_dim}"
            )
            mixed = "they are mixed before they meet a parameter" if self.owners.is_mixed else ""
            rows.refuse(self.model_call, problem, self.owners.gap or mixed)


def _has_seen_batches(model_call: ModelCall) -> bool:
    return bool(model_call.record.watch.has_seen_batches)
