"""Decide which tensors define the samples, and place the samples from there."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Mapping

from torch import Tensor, nn

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import CallGraph, Origin, Output
from bpext.core.recording.models import Models
from bpext.core.samples import folding, lineage, terms, tracing
from bpext.core.samples.folding import Picking
from bpext.core.samples.layout import NOBODY, Groups, Layout, from_owners, reshaped
from bpext.core.samples.ownership import Ownership
from bpext.core.samples.penalties import recorded_by_backward
from bpext.core.samples.shadows import Motion
from bpext.core.samples.stated import marks
from bpext.core.samples.sweep import Anchor, Placement, sweep
from bpext.errors import SampleLayoutError, listed

Stated = dict[Edge, Layout | Groups]
_WAY_OUT = (
    "Return a tensor with the samples along `batch_dim` as well, or state them with "
    "`bpext.mark_samples(tensor, dim)` in `forward` or in a forward hook."
)


def place_samples(graph: CallGraph, models: Models, scope: Container[Operation]) -> Placement:
    """Find the layout of every tensor between the models' outputs and their parameters."""
    callers = Counter(origin.module for origin in models.origins)
    stated: Stated = dict(graph.guards.observe(marks, graph)) if graph.survey.stated else {}
    stated_in: dict[Origin | None, Stated] = {}
    for edge, layout in stated.items():
        for origin in {graph.origin_of(op) for op in _governed_by(graph, models, edge)}:
            stated_in.setdefault(origin, {})[edge] = layout
    by_origin: dict[Origin | None, _Finder] = {
        origin: _Finder(
            graph, scope, origin, outputs, stated_in.get(origin, {}), callers[origin.module] > 1
        )
        for origin, outputs in models.origins.items()
    }
    finders = by_origin.values()
    anchors: dict[Edge, Anchor] = {}
    for finder in finders:
        anchors |= finder.anchors()
    anchors |= _as_anchors(graph, models, stated)

    def owner(edge: Edge) -> Layout | None:
        finder = by_origin.get(graph.origin_of(edge.op))
        return None if finder is None else finder.ownership().owned.get(edge)

    def place(penalty: Container[Operation]) -> Placement:
        placement = sweep(graph, scope, anchors, owner, penalty, has_groups=bool(stated))
        later = terms.later_terms(graph, scope, placement) if placement.left_out else {}
        if more := {edge: Anchor(x) for edge, x in later.items() if edge.op not in penalty}:
            placement = sweep(graph, scope, more | anchors, owner, penalty, None, bool(stated))
        placement.coupled = terms.coupling(graph, placement, penalty) or placement.coupled
        return placement

    # A gradient penalty belongs to the samples, unless it has a batch of its own or pools them.
    penalty = recorded_by_backward(graph, models.origins)
    apart = bool(penalty) and len({finder.samples for finder in finders}) > 1
    placement = place(penalty if apart else ())
    if not apart and penalty and placement.coupled in graph.leading_to(penalty):
        placement = place(penalty)
    placement.ambiguous = [finder.name for finder in finders if finder.is_ambiguous]
    if placement.left_out:
        for finder in finders:
            finder.check_coverage(placement, models)
    if not stated:
        _check_parts_agree([finder for finder in finders if not finder.origin.declared], placement)
    return placement


def _governed_by(graph: CallGraph, models: Models, mark: Edge) -> set[Operation]:
    """A mark on a model's output, or after it, speaks for all that its tensor came from."""
    outputs = models.origins.get(graph.origin_of(mark.op))  # type: ignore[arg-type]
    is_inside = outputs is not None and all(output.edge != mark for output in outputs.values())
    return {mark.op} if is_inside else upstream([mark.op])


def _as_anchors(graph: CallGraph, models: Models, stated: Stated) -> dict[Edge, Anchor]:
    """Marks hold against all but a later one on an output, or after it."""
    below = (_governed_by(graph, models, edge) - {edge.op} for edge in stated)
    overruled = set().union(*below)
    return {
        edge: Anchor(layout, edge.op not in overruled, edge.op not in overruled)
        for edge, layout in stated.items()
    }


def _is_ordered(origin: Origin) -> bool:
    return origin.record.order is not None


def refuse_stray_gradient(
    models: Models, edge: Edge, layout: Layout | Groups, grad: Tensor | None
) -> None:
    """Raise if slices that no sample owns get a gradient, which every rule would drop.

    They may be padding, or data that could not be traced. Only the gradient tells which.
    """
    if grad is None or not layout.has_gaps():
        return
    unowned = layout.owner_tensor(edge.shape, grad.device) == NOBODY
    if grad.detach().to_dense().nan_to_num(0, 0, 0).where(unowned, 0).any():
        raise SampleLayoutError(
            f"The output of {models.locate(edge.op)} gets a gradient in slices along axis "
            f"{layout.axis} that cannot be traced to any sample. {_WAY_OUT}"
        )


def _check_parts_agree(parts: list[_Finder], placement: Placement) -> None:
    """Without a call of the model, its last part defines the samples. The first must not object."""
    anchored = [
        (part, edge, layout)
        for part in parts
        for edge, layout in part.primary.items()
        if layout.samples > 1 and not part.origin.takes_positions and edge.op in placement
    ]
    if len(anchored) < 2:
        return
    (first, edge, own), (last, end, theirs) = anchored[0], anchored[-1]
    if (found := placement.layout(edge)) is not None:
        # A matrix of logits after time-major layers is in order; a whole sequence could be either.
        objects = found.axis != own.axis and len(end.shape) > 2
    else:
        subdivided = theirs.samples > own.samples and theirs.samples % own.samples == 0
        objects = subdivided and not lineage.is_broadcast(first.graph, edge.op, placement.packed)
    if objects:
        raise SampleLayoutError(
            f"Parts of an extended model were called without the model, and its first "
            f"({first.name}) and last ({last.name}) disagree on where the samples lie. Call "
            "`model(x)` and not `model.forward(x)`, or state the samples with "
            "`bpext.mark_samples(tensor, dim)`."
        )


class _Finder:
    """Finds the anchors of one outermost call."""

    def __init__(
        self,
        graph: CallGraph,
        scope: Container[Operation],
        origin: Origin,
        outputs: Mapping[int, Output],
        stated: Stated,
        repeated: bool,
    ) -> None:
        self.graph, self.scope, self.origin, self.outputs = graph, scope, origin, outputs
        self.repeated = repeated
        self.samples = origin.samples
        self.primary, self.is_ambiguous = stated, False
        self._ownership: Ownership | None = None

    def anchors(self) -> dict[Edge, Anchor]:
        origin = self.origin
        if self.primary:
            self.samples = next(iter(self.primary.values())).samples
            return {}
        self._check_sequence_first()
        sizes = self._sample_counts()
        if not sizes:
            return {}
        if moved := self._moved_from_input():
            return moved
        first = self._first_output(sizes)
        if origin.packed:
            first = next(iter(origin.packed))
            self.samples = max(origin.packed[first]) + 1
        elif self._may_be_folded(first, sizes[first]):
            reached = first if first in self.outputs else next(iter(self.outputs), None)
            if self._is_folded(reached, sizes[first]):
                return {}
            self.samples, self._ownership = sizes[first], None
        if not self.samples:
            raise SampleLayoutError(f"{self.name} got an empty batch. Skip it, or fill it.")
        found = {}
        for index in sorted(self.outputs, key=lambda index: index != first):
            edge = self.outputs[index].edge
            if (layout := self._layout(index, index == first, sizes.get(index))) is not None:
                # A part of a model, or a later output, yields to what was computed from it.
                decisive = self.repeated and origin.declared and index == first
                found[edge] = Anchor(
                    layout, decisive, origin.declared and not origin.takes_positions
                )
                if index == first:
                    self.primary[edge] = layout
        return found

    def _moved_from_input(self) -> dict[Edge, Anchor]:
        """`batch_first` speaks of the inputs, whose axis may end up elsewhere in the outputs."""
        origin, samples = self.origin, self.samples
        if not samples or not self.outputs or not self.graph.guards.observe(_is_ordered, origin):
            return {}
        first = self.outputs[min(self.outputs)]
        others = [axis for axis in range(len(first.shape)) if axis != origin.axis(first.shape)]
        if not any(first.shape[axis] == samples for axis in others):
            return {}
        ownership = Ownership(self.graph, origin, {})
        ownership.add_input(samples)
        layout = ownership.of_output(first)
        if not layout or not layout.is_plain(first.shape) or layout.axis not in others:
            return {}
        self.primary[first.edge], self._ownership = ownership.owned[first.edge], ownership
        edges = [out.edge for out in self.outputs.values() if out.edge in ownership.owned]
        return {edge: Anchor(ownership.owned[edge]) for edge in edges}

    def _sample_counts(self) -> dict[int, int]:
        """The length along `batch_dim` of each output that can hold samples."""
        origin = self.origin
        edges = {index: output.edge for index, output in self.outputs.items()}
        sizes = {
            index: shape[axis]
            for index, shape in enumerate(origin.output_shapes)
            if (axis := origin.axis(shape)) is not None
        }
        if any(index in edges for index in sizes) or origin.samples in sizes.values():
            # An output that the loss does not depend on can only confirm the input's samples.
            sizes = {i: size for i, size in sizes.items() if i in edges or size == origin.samples}
        elif origin.samples is not None:
            return {}
        if len(sizes) > 1:
            learned = {i for i, edge in edges.items() if lineage.of_parameters_alone(edge.op)}
            sizes = {i: size for i, size in sizes.items() if i not in learned} or sizes
        if origin.samples is not None and origin.samples not in sizes.values():
            losses = {i for i, edge in edges.items() if lineage.of_scalars_alone(edge)}
            batches = origin.float_batches
            sizes = {i: size for i, size in sizes.items() if i not in losses or size in batches}
        return sizes

    def _first_output(self, sizes: Mapping[int, int]) -> int:
        """The output that defines the samples: the first that agrees with the input."""
        origin = self.origin
        fitting = [index for index, size in sizes.items() if size == origin.samples]
        if len(fitting) < 2:
            return next(iter(fitting or sizes))
        # A recurrent state [layers, N, D] can have as many layers as there are samples, and a mean
        # over the batch as many steps or features.
        first, size = origin.output_shapes[fitting[0]], sizes[fitting[0]]
        if all(shape.count(size) < 2 for shape in (first, *origin.input_shapes)):
            ranks = {len(origin.output_shapes[index]) for index in fitting}
            if len(first) > 1 or ranks == {1}:
                return fitting[0]
        ownership = Ownership(self.graph, origin, {})
        ownership.add_input(size)
        layouts = {i: ownership.of_output(self.outputs[i]) for i in fitting if i in self.outputs}
        along = [
            index
            for index, layout in layouts.items()
            if layout and layout.axis == origin.axis(origin.output_shapes[index])
        ]
        return (along or fitting)[0]

    def _may_be_features(self, index: int) -> bool:
        """Whether `batch_dim` names the last axis of a matrix, as in time-major folded logits."""
        shape = self.origin.output_shapes[index]
        return len(shape) == 2 and self.origin.axis(shape) == 1

    def _picking(self, index: int | None) -> Picking:
        output, origin = None if index is None else self.outputs.get(index), self.origin
        if output is None or not origin.samples or origin.axis(output.shape) != 0:
            return Picking.NONE
        has_picks = any(op.kind in folding.PICKS for op in self.graph.contents[origin][0])
        found = folding.picking(output, origin) if has_picks else Picking.NONE
        if found is Picking.NONE and folding.is_pieced_together(output, origin, has_picks):
            return Picking.POSITIONS
        if found is not Picking.NONE or output.shape[0] != origin.samples or origin.samples == 1:
            return found
        pieces = folding.pieces_of(output, origin) if origin.input_shapes else []
        if folding.share_their_rows(pieces, origin):
            return Picking.POSITIONS
        readers = filter(None, map(self._reader_of_positions, pieces))
        picked = any(tracing.picks_positions(self.graph, origin, op) for op in readers)
        return Picking.POSITIONS if picked else found

    def _reader_of_positions(self, output: Output) -> Operation | None:
        """What made the rows from data that is shaped like positions, if any."""
        origin = self.origin
        shape, first = origin.input_shapes[0], folding.first_with_these_rows(output, origin)
        if first is None or len(shape) < 2 or first.shapes[0][:-1] != output.shape[:1]:
            return None
        if first.kind == "Embedding":
            return first if len(shape) == 2 else None
        weight = first.inputs[-1] if first.kind in ("Mm", "Addmm") else None
        if len(shape) > 2 and (weight is None or weight.shape[0] == shape[-1]):
            return first
        # Frozen layers turn tokens, or steps, into features of any width.
        is_sequence = len(shape) == 3 or (len(shape) == 2 and not origin.float_batches)
        has_frozen = not all(x.requires_grad for x in origin.module.parameters())
        is_flat = weight is not None and weight.shape[0] == math.prod(shape[1:])
        return first if is_sequence and has_frozen and not is_flat else None

    def _may_be_folded(self, index: int, rows: int) -> bool:
        if rows != self.origin.samples or self._may_be_features(index):
            return True
        return self._picking(index) is Picking.POSITIONS

    def _layout(self, index: int, first: bool, size: int | None) -> Layout | None:
        origin, output = self.origin, self.outputs[index]
        if index in origin.packed:
            return from_owners(max(origin.packed[index]) + 1, 0, origin.packed[index])
        if not output.shape:
            return None
        axis = origin.axis(origin.output_shapes[index])
        fits = size == self.samples
        if not first:
            ownership = self.ownership()
            followed = ownership.of_output(output)
            # Along `batch_dim` the output's own order counts, even if the model sorted the batch.
            if followed and not (fits and followed.axis == axis and len(followed.present()) > 1):
                return ownership.owned[output.edge]
            if not followed and lineage.is_batch_statistic(output.edge, ownership.owned):
                return None
        if not fits or axis is None or size is None:
            return None
        layout = Layout(size, axis)
        if output.shape == output.edge.shape:
            return layout
        return reshaped(layout, output.shape, output.edge.shape)

    def _is_folded(self, index: int | None, rows: int) -> bool:
        """Whether the output's rows, although not as many, each belong to a sample of the input."""
        samples = self.origin.samples
        picking = self._picking(index)
        if not samples or picking is Picking.TIME_MAJOR:
            return False
        picked = picking is Picking.POSITIONS
        if index is None or samples == 1:
            return picked or rows not in self._batch_sizes()
        ownership = self._ownership = Ownership(self.graph, self.origin, {})
        output, is_batch = self.outputs[index], rows in self._batch_sizes()
        doubtful = rows % samples == 0 and not is_batch
        merges = doubtful and bool(output.shape) and folding.merges_the_batch(output, self.origin)
        ownership.add_input(samples, record=picked or not is_batch)
        if output.edge not in ownership.owned and (merges or (doubtful and ownership.gap)):
            cause = ownership.gap or "it is ambiguous which rows belong to which sample"
            raise SampleLayoutError(
                f"{self.name} got {samples} samples and returned {rows} rows, and {cause}. "
                + _WAY_OUT
            )
        layout = ownership.of_output(output)
        if layout is None or self._takes_last_steps(ownership, layout, output):
            return False
        if self._is_one_step(ownership, layout, output):
            return False
        picked = picked or (rows != samples and ownership.picks() > Motion.NONE)
        if not picked and self._input_is_time_major(layout, output.shape):
            return False
        if rows == samples and layout.owners and sorted(layout.owners) == [*range(samples)]:
            return False
        along = layout.axis == self.origin.axis(output.shape)
        if along and rows == samples and not picked:
            return False
        ownership.add_input(samples)
        return True

    def _takes_last_steps(self, ownership: Ownership, layout: Layout, output: Output) -> bool:
        """Whether a row was taken for each slice of the input's axis 1, as by x[last, samples]."""
        rows = output.shape[layout.axis]
        if ownership.motion is not Motion.PAIRS or self.origin.input_shapes[0][1:2] != (rows,):
            return False
        seeds = tracing.record_of(self.graph, self.origin, 1).seeds
        return any(sorted(seed.layout.owner_list(rows)) == [*range(rows)] for seed in seeds)

    def _is_one_step(self, ownership: Ownership, layout: Layout, output: Output) -> bool:
        """Whether the rows are those of one slice of the input, as in a time-major `h[-1]`."""
        origin, axis = self.origin, self.origin.axis(output.shape)
        if len(layout.present()) > 1 or axis is None or output.shape[axis] < 2:
            return False
        motion = ownership.picks()
        if motion > Motion.SOME or folding.picking(output, origin) is Picking.POSITIONS:
            return False
        shape = origin.input_shapes[0]
        for dim in range(len(shape) - 1):
            other = Ownership(self.graph, origin, {})
            if dim != origin.axis(shape) and shape[dim] >= output.shape[axis]:
                other.add_other_axis(dim)
            if (found := other.of_output(output)) and found.axis == axis and not found.has_gaps():
                owners = found.owner_list(output.shape[axis])
                if len(set(owners)) == len(owners):
                    self.is_ambiguous = motion > Motion.NONE
                    return True
        return False

    def _batch_sizes(self) -> set[int]:
        """Those of all inputs that could be the batch. Labels, which may be folded, could not."""
        origin = self.origin
        calls = (call for call in self.graph.contents[origin][1] if call.outermost)
        shapes = [argument.shape for call in calls for argument in self.graph.arguments(call)]
        matrices = [shape for shape in shapes if len(shape) > 1 and shape[-1] > 1]
        axes = [(shape, origin.axis(shape)) for shape in matrices]
        return {*origin.float_batches, *(shape[axis] for shape, axis in axes if axis is not None)}

    def _input_is_time_major(self, layout: Layout, shape: tuple[int, ...]) -> bool:
        """Whether the input's `batch_dim` holds something else than the output's, such as time."""
        axis = self.origin.axis(shape)
        if axis is None or (axis == len(shape) - 1 and layout.axis != axis):
            return False
        if len(layout.present()) > 1:
            return layout.axis != axis
        return any(shape[axis] in given[1:] for given in self.origin.input_shapes)

    def ownership(self) -> Ownership:
        """Who owns the tensors inside the call. Few passes need to ask."""
        if self._ownership is None:
            anchors = {edge: Anchor(layout) for edge, layout in self.primary.items()}
            grouped = any(isinstance(x, Groups) for x in self.primary.values())
            below = (
                sweep(self.graph, self.scope, anchors, has_groups=grouped).packed if anchors else {}
            )
            seeds = {Edge(op, s): x for op, layouts in below.items() for s, x in layouts.items()}
            seeds = {edge: x for edge, x in seeds.items() if isinstance(x, Layout)}
            self._ownership = Ownership(self.graph, self.origin, seeds)
            if self.samples and not grouped:
                self._ownership.add_input(self.samples)
        return self._ownership

    def check_coverage(self, placement: Placement, models: Models) -> None:
        """Raise if a layer inside the call worked on data whose samples could not be told."""
        ops = self.graph.contents[self.origin][0]
        lost = [
            op
            for op in ops
            if op.kind in kinds.LAYERS
            and op in self.scope
            and op not in placement
            and not all(edge and edge.op.rearranged_leaf for edge in op.inputs)
        ]
        if not lost and any(op in placement.packed for op in ops):
            return
        lost = lost or [output.edge.op for output in self.outputs.values()]
        names = [
            models.names[op] for op in upstream(lost) if op in models.names and op not in placement
        ]
        if names:
            gap = self._ownership and self._ownership.gap
            cause = f"no output has them along batch_dim={self.origin.batch_dim}, and " + (
                gap or "they cannot be followed from the input"
            )
            raise SampleLayoutError(
                f"Cannot tell the samples of {listed(sorted(names))} in {self.name}: {cause}. "
                f"{_WAY_OUT}"
            )

    def _check_sequence_first(self) -> None:
        """torch's sequence layers say themselves where they keep the batch."""
        module, origin = self.origin.module, self.origin
        if not isinstance(module, nn.RNNBase | nn.MultiheadAttention) or not origin.declared:
            return
        rank = len(origin.output_shapes[0]) if origin.output_shapes else 0
        if rank == 3 and origin.batch_dim == 0 and not module.batch_first:
            raise SampleLayoutError(
                f"{self.name} has batch_first=False, so axis 0 of its output holds time steps and "
                "not samples. Pass batch_dim=1 to `extend`, or extend the whole model."
            )

    @property
    def name(self) -> str:
        return type(self.origin.module).__name__
