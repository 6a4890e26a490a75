"""Place the samples in a whole graph, from the anchors of each model that it passes through."""

from __future__ import annotations

from collections.abc import Container, Iterable

from torch import Tensor, nn

from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import Call, CallGraph, ModelCall
from bpext.core.recording.models import Models
from bpext.core.samples import coupling, lineage, regions, rows, stated
from bpext.core.samples.anchors import Anchors
from bpext.core.samples.following import Owned, follow
from bpext.core.samples.layout import NOBODY, Groups, Layout, reshaped
from bpext.core.samples.penalties import recorded_by_backward
from bpext.core.samples.sweep import Anchor, Layouts, Sweep
from bpext.errors import SampleLayoutError, listed

Marks = dict[Edge, Layout | Groups]


def place_samples(graph: CallGraph, models: Models, scope: Container[Operation]) -> Layouts:
    """Find the layout of every tensor between the models' outputs and their parameters."""
    marks: Marks = dict(graph.guards.observe(stated.marks, graph))
    governed = {edge: _governed_by(graph, models, edge) for edge in marks}
    marks_of: dict[ModelCall | None, Marks] = {}
    for edge, ops in governed.items():
        for model_call in set(map(graph.model_call_of, ops)):
            marks_of.setdefault(model_call, {})[edge] = marks[edge]
    calls: dict[ModelCall | None, Anchors] = {
        call: Anchors(models, scope, call, marks_of.get(call, {})) for call in models.model_calls
    }
    anchors = {edge: anchor for call in calls.values() for edge, anchor in call.found.items()}
    # Marks hold against all but a later one on an output, or after it.
    overruled = {op for edge, ops in governed.items() for op in ops if op is not edge.op}
    for edge, layout in marks.items():
        anchors[edge] = Anchor(layout, edge.op not in overruled, edge.op not in overruled)

    def owner(edge: Edge) -> Layout | None:
        call = calls.get(graph.model_call_of(edge.op))
        return None if call is None else call.owners.layouts.get(edge)

    def place(penalty: Container[Operation]) -> Layouts:
        layouts = Sweep(graph, anchors, owner, penalty, has_groups=bool(marks)).run(scope)
        later = _later_terms(graph, scope, layouts) if layouts.left_out else {}
        if more := {edge: Anchor(x) for edge, x in later.items() if edge.op not in penalty}:
            layouts = Sweep(graph, more | anchors, owner, penalty, bool(marks)).run(scope)
        layouts.coupled = coupling.first(graph, layouts, penalty) or layouts.coupled
        return layouts

    # A gradient penalty belongs to the samples, unless it has a batch of its own or pools them.
    penalty = recorded_by_backward(graph, models.model_calls)
    is_apart = bool(penalty) and len({call.samples for call in calls.values()}) > 1
    layouts = place(penalty if is_apart else ())
    if not is_apart and penalty and layouts.coupled in graph.leading_to(penalty):
        layouts = place(penalty)
    if not marks:
        _check_sequence_layers(models, layouts)
    if layouts.left_out:
        _check_compiled_parts(graph, models, layouts)
        for call in calls.values():
            call.check_coverage(layouts)
    if not marks:
        _check_parts_agree(calls.values(), layouts)
    return layouts


def _governed_by(graph: CallGraph, models: Models, mark: Edge) -> set[Operation]:
    """Return what a mark speaks for. On a model's output, or after it, that is all it came from."""
    model_call = graph.model_call_of(mark.op)
    outputs = None if model_call is None else models.model_calls.get(model_call)
    is_inside = outputs is not None and all(output.edge != mark for output in outputs.values())
    return {mark.op} if is_inside else upstream([mark.op])


def _later_terms(graph: CallGraph, scope: Container[Operation], layouts: Layouts) -> Owned:
    """Find the tensors in which the samples meet something left out, as a policy's `log_std`."""
    frontier = layouts.frontier
    seeds = {edge: x for edge, x in frontier.items() if isinstance(x, Layout) and not x.has_gaps()}
    above = coupling.above(graph, layouts, frontier)
    left_out = graph.leading_to(edge.op for edge in layouts.left_out).difference(above)
    ops = [
        op
        for op in above
        if op in scope
        and any(edge and edge.op in left_out and edge not in frontier for edge in op.inputs)
        and any(op.shapes)
    ]
    before = upstream(ops)
    owned = follow([op for op in above if op in before], seeds)
    edges = (Edge(op, slot) for op in ops for slot in range(len(op.shapes)))
    return {edge: owned[edge] for edge in edges if edge in owned and not owned[edge].has_gaps()}


def _check_compiled_parts(graph: CallGraph, models: Models, layouts: Layouts) -> None:
    """Raise if a gradient without samples reaches a parameter inside what ran compiled."""
    ends = [graph.operations[place] for place in graph.survey.unplaced]
    inside = upstream(ends)
    for op in filter(regions.is_region, graph.order):
        crossed = layouts.regions[op].inputs if op in layouts.regions else None
        for index, edge in enumerate(op.inputs if op not in layouts.shared else ()):
            is_loose = op not in layouts if crossed is None else crossed.get(index) == regions.LOOSE
            if edge and is_loose and edge.op.rearranged_leaf:
                inside.add(edge.op.rearranged_leaf)
    lost = upstream(edge.op for edge in layouts.left_out) & inside
    if names := [name for leaf, name in models.names.items() if leaf in lost]:
        if any(call.is_empty for call in graph.survey.compiled_calls):
            raise SampleLayoutError(
                f"A compiled model got an empty batch. Skip it. {regions.EAGER_STEP}"
            )
        raise SampleLayoutError(
            f"Cannot tell the samples of {listed(names)}: in compiled code, a gradient reaches it "
            "through no output with a row for each slice of the first input along `batch_dim`, as "
            "picked or folded rows are not. Let the model return such an output, or mark one with "
            "`bpext.mark_samples`, which serves any length, and add any weight penalty outside. "
            "If the model was compiled before `extend`, call "
            f"`torch.compiler.reset()`. {regions.EAGER_STEP}"
        )


def _check_sequence_layers(models: Models, layouts: Layouts) -> None:
    """Raise if the samples lie along the axis that one of torch's layers takes for its steps."""
    for call, outputs in models.graph.calls.items():
        if 0 not in outputs or not isinstance(call.module, (nn.RNNBase, nn.MultiheadAttention)):
            continue
        steps, edge, shape = call.observe(_axis_of_steps), outputs[0].edge, outputs[0].shape
        if len(shape) != 3:
            continue
        if (layout := layouts.layout(edge)) is not None:
            layout = reshaped(layout, edge.shape, shape)
            is_wrong = layout is not None and layout.axis == steps and len(layout.present()) > 1
        else:  # A later layer has mixed the steps.
            sizes = layouts.shared.get(edge.op, [])
            length, batch = shape[steps], shape[1 - steps]
            is_wrong = min(length, batch) > 1 and length in sizes and batch not in sizes
        if is_wrong:
            raise SampleLayoutError(
                f"{models.describe(call.module)} has batch_first={bool(steps)}, so axis {steps} of "
                "its output holds time steps, and these would be taken for the samples. If the "
                "model's output has the batch on axis 1, pass batch_dim=1 to `extend`. Or: "
                + rows.WAY_OUT
            )


def _axis_of_steps(call: Call) -> int:
    return int(bool(call.module.batch_first))


def _check_parts_agree(calls: Iterable[Anchors], layouts: Layouts) -> None:
    """Raise if the model was not called, and its first part objects to its last's samples."""
    anchored = [
        (part, edge, layout)
        for part in calls
        if not part.model_call.declared and not part.model_call.takes_positions
        for edge, layout in part.primary.items()
        if layout.samples > 1 and edge.op in layouts
    ]
    if len(anchored) < 2:
        return
    (first, edge, own), (last, end, theirs) = anchored[0], anchored[-1]
    if (found := layouts.layout(edge)) is not None:
        # A matrix of logits after time-major layers is in order; a whole sequence could be either.
        objects = found.axis != own.axis and len(end.shape) > 2
    else:
        subdivided = theirs.samples > own.samples and theirs.samples % own.samples == 0
        objects = subdivided and not lineage.is_broadcast(first.graph, edge.op, layouts.has_layout)
    if objects:
        raise SampleLayoutError(
            f"Parts of an extended model were called without the model, and its first "
            f"({first.name}) and last ({last.name}) disagree on where the samples lie. Call "
            "`model(x)` and not `model.forward(x)`, or state the samples with "
            "`bpext.mark_samples(tensor, dim)`."
        )


def refuse_stray_gradient(
    models: Models, edge: Edge, layout: Layout | Groups, grad: Tensor | None
) -> None:
    """Raise if slices that no sample owns get a gradient, which every rule would drop.

    They may be padding, or data that could not be followed. Only the gradient tells which.
    """
    if grad is None or not layout.has_gaps():
        return
    unowned = layout.owner_tensor(edge.shape, grad.device) == NOBODY
    if grad.detach().to_dense().nan_to_num(0, 0, 0).where(unowned, 0).any():
        problem = f"Cannot tell the samples in the output of {models.locate(edge.op)}"
        cause = f"slices along axis {layout.axis} get a gradient, but come from no input"
        model_call = models.graph.model_call_of(edge.op) or next(iter(models.model_calls))
        rows.refuse(model_call, problem, cause)
