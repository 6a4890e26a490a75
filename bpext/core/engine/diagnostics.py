"""Tell the user what a plan cannot do, what it does slowly, and what served each parameter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from bpext.core.compiled.region import Region
from bpext.core.engine.plan import Plan, Use
from bpext.core.engine.report import UseReport
from bpext.core.graph import functions, kinds
from bpext.core.graph.operations import Operation, upstream
from bpext.core.recording.calls import Call, CallGraph
from bpext.core.recording.models import Models
from bpext.core.recording.records import is_stock
from bpext.core.samples import regions, scaling
from bpext.core.samples.layout import Layout, reshaped
from bpext.core.samples.sweep import Layouts
from bpext.errors import (
    BatchNormWarning,
    CoupledLossWarning,
    OutsideGradientWarning,
    SampleLayoutError,
    SlowPathWarning,
    UnsupportedError,
    listed,
)

#: The key in a node's metadata that says so.
RAN_FOR_EACH_SAMPLE = "bpext_ran_for_each_sample"


class Findings(NamedTuple):
    """What is to be said of a plan: its warnings, and the uses of each leaf by its place."""

    warnings: dict[type[Warning], str]
    uses: dict[int, list[UseReport]]
    #: The Functions with a weight, which may have to run for each sample.
    functions: Sequence[Operation] = ()


def examine(plan: Plan, sizes_may_differ: bool) -> Findings:
    if not sizes_may_differ:
        _check_batch_sizes(plan)
    _refuse_fused_heads(plan)
    warnings, slow = _warnings_for(plan), _slow_operations(plan)
    # Whether a Function runs for each sample shows only in the pass.
    doubtful = [op for op in slow if op in plan.layouts.has_layout and scaling.can_examine(op)]
    if certain := [op for op in slow if op not in doubtful]:
        warnings[SlowPathWarning] = slow_path_message(plan, certain)
    return Findings(warnings, _uses_of(plan), doubtful)


def names_below(plan: Plan, ops: Iterable[Operation]) -> list[str]:
    """Name the wanted parameters that `ops` were computed from."""
    below = upstream(ops)
    return [
        name for leaf, name in plan.models.names.items() if leaf in below and leaf in plan.wanted
    ]


def _check_batch_sizes(plan: Plan) -> None:
    for leaf in plan.leaves:
        if len(sizes := plan.layouts.shared.get(leaf, [])) > 1:
            raise SampleLayoutError(
                f"'{plan.models.names[leaf]}' was used with two batch sizes, {sizes[0]} and "
                f"{sizes[1]}, so its uses cannot be added sample by sample. Concatenate the "
                "batches into one forward pass, or give each its own backward pass."
            )


def _refuse_fused_heads(plan: Plan) -> None:
    """Raise for a Function that totals the samples with a weight, which is no penalty."""
    layouts = plan.layouts
    if not layouts.left_out:
        return
    left_out = upstream(edge.op for edge in layouts.left_out)
    for op in plan.graph.order:
        if op.kind not in functions.KINDS or op in layouts:
            continue
        inputs = [edge.op for edge in op.inputs if edge]
        weights = upstream([x for x in inputs if x not in layouts.has_layout], layouts.has_layout)
        lost = [x for x in weights & left_out if x in plan.wanted]
        if lost and not upstream(inputs).isdisjoint(layouts.has_layout):
            raise UnsupportedError(
                f"{plan.models.locate(op)} adds up the samples inside its own backward, so "
                f"{listed(names_below(plan, lost))} cannot get a gradient for each. Compute the "
                "logits and the loss apart in the steps with extensions, let it return a loss for "
                "each sample, or freeze the parameter."
            )


def mixing_batch_norms(models: Models, layouts: Layouts) -> list[str]:
    """Name the layers that normalise with statistics over several samples."""
    found = []
    for op, by_slot in layouts.has_layout.items():
        if op.kind not in kinds.BATCH_NORMS or not op.uses_batch_statistics:
            continue
        if any(layout.axis != 1 and len(layout.present()) > 1 for layout in by_slot.values()):
            call = models.graph.enclosing_call(op)
            name = None if call is None else models.module_names.get(call.module)
            found.append(name or (op.label if call is None else type(call.module).__name__))
    if any(crossing.has_batch_norm for crossing in layouts.regions.values()):
        found.append("in a compiled region")
    return found[::-1]


def _warnings_for(plan: Plan) -> dict[type[Warning], str]:
    found: dict[type[Warning], str] = {}
    if layers := mixing_batch_norms(plan.models, plan.layouts):
        found[BatchNormWarning] = (
            f"BatchNorm {listed(layers)} uses the statistics of the batch, which mixes the "
            "samples. The results are each sample's share of the gradient, and not the gradient "
            "of its own loss. For that, call `.eval()` on the layer or use GroupNorm."
        )
    if (coupled := plan.layouts.coupled) is not None:
        reads = "may read" if coupled.kind in functions.KINDS else "reads"
        found[CoupledLossWarning] = (
            f"At {plan.models.locate(coupled)}, the loss of one sample {reads} other samples. The "
            "results are each sample's share of the gradient, and not the gradient of its own "
            "loss, so clipping them does not bound a sample's influence. For the gradient of each "
            "loss, pass the vector of losses through `bpext.mark_samples`."
        )
    if names := names_below(plan, (edge.op for edge in plan.layouts.left_out)):
        found[OutsideGradientWarning] = (
            "A gradient that belongs to no sample, such as that of a weight penalty, reaches "
            f"{listed(names)}. It is in `.grad`, and the results leave it out. To keep the two "
            "apart, backpropagate it outside the `backpack` block."
        )
    return found


def slow_path_message(plan: Plan, slow: list[Operation]) -> str:
    op = slow[0]
    names = names_below(plan, (use.edge.op for one in slow for use in plan.uses[one]))
    cause = "has no fast rule" if op in plan.layouts.has_layout else "lies before samples are mixed"
    others = f", like {len(slow) - 1} more," if len(slow) > 1 else ""
    where, remedy = plan.models.locate(op), "give the layer a rule with `register_grad_sampler`"
    if regions.is_region(op):
        where, remedy = "A compiled region", "compile only the parts around the operation"
        cause += f" for {obstacle}" if (obstacle := Region.of(op.node).obstacle) else ""
    return (
        f"{where} {cause}, so it{others} runs once for each sample to serve {listed(names)}. "
        f"The results are exact. For speed, {remedy}, or freeze these parameters."
    )


def _runs_per_sample(use: Use) -> bool:
    return use.bound is None and use.layout is None


def _slow_operations(plan: Plan) -> list[Operation]:
    layouts = plan.layouts
    slow = [
        op
        for op, uses in plan.uses.items()
        if plan.output_layouts(op)
        and not kinds.is_light(op.kind)
        and any(map(_runs_per_sample, uses))
    ]
    heavy = [
        op
        for op in plan.uses
        if op in layouts.shared and op.kind in kinds.LAYERS and max(layouts.shared[op]) > 1
    ]
    if not heavy:
        return slow
    # Shared operations on parameters alone, such as a parametrization, are in order. Those that
    # work on the batch are not.
    defining = {
        model_call
        for model_call, outputs in plan.models.model_calls.items()
        if not any(output.edge.op in layouts.shared for output in outputs.values() if output.shape)
    }
    readers = [
        output.edge.op
        for call, outputs in plan.graph.calls.items()
        for output in outputs.values()
        if call.model_call in defining
        and call.model_call.samples in layouts.shared.get(output.edge.op, ())
        and _reads_the_batch(plan.graph, call)
    ]
    # The warning about a penalty already says how to avoid what it costs.
    penalised = upstream(edge.op for edge in layouts.left_out)
    on_batch = upstream(edge.op for edge in layouts.mixed) | plan.graph.leading_to(readers)
    return slow + [op for op in heavy if op in on_batch and op not in penalised]


def _reads_the_batch(graph: CallGraph, call: Call) -> bool:
    model_call = call.model_call
    if model_call is None or not model_call.declared or model_call.takes_positions:
        return False
    is_layer = is_stock(type(call.module)) and call.module._parameters
    first = next(iter(graph.arguments(call)), None) if is_layer else None
    if first is None or len(first.shape) < 2:
        return False
    # Relative positions [T, T] look like a batch of tokens, but little else looks like the input.
    is_alike = first.shape == model_call.batch_shape and not first.needs_gradient
    return is_alike and not (isinstance(call.module, nn.Embedding) and len(set(first.shape)) == 1)


def _uses_of(plan: Plan) -> dict[int, list[UseReport]]:
    found: dict[int, list[UseReport]] = {}
    for ruled in plan.calls:
        name = type(ruled.call.module).__name__
        for leaf in ruled.leaves:
            report = UseReport(name, ruled.layout, ruled.output.shape, ruled.rule.name)
            found.setdefault(leaf.place, []).append(report)
    below: dict[Operation, set[Operation]] = {}
    for op in reversed(plan.uses):
        for use in plan.uses[op]:
            leaves = below.get(use.edge.op, {use.edge.op})
            if op in plan.layouts.shared:
                below.setdefault(op, set()).update(leaves)
                continue
            alone = _runs_per_sample(use) and plan.output_layouts(op)
            rule = use.rule or ("autograd, per sample" if alone else "autograd")
            rule += "" if use.edge.op.rearranged_leaf else ", then autograd"
            for leaf in leaves:
                found.setdefault(leaf.place, []).append(UseReport(*_where(plan, op), rule))
    return found


def _where(plan: Plan, op: Operation) -> tuple[str, Layout | None, tuple[int, ...]]:
    """Describe an operation. A layer of torch's own is shown with the shape that it returned."""
    if op not in plan.layouts.has_layout:  # A compiled region that returns only a loss.
        return op.label, None, op.shapes[0]
    slot, layout = next(iter(plan.layouts.has_layout[op].items()))
    call = plan.graph.enclosing_call(op)
    if call is not None and is_stock(type(call.module)) and call.module._parameters:
        outputs = list(plan.graph.calls[call].values())
        if len(outputs) == 1 and (outer := plan.layouts.layout(outputs[0].edge)) is not None:
            shape = outputs[0].shape
            if shape == outputs[0].edge.shape or (
                outer := reshaped(outer, outputs[0].edge.shape, shape)
            ):
                return type(call.module).__name__, outer, shape
    return op.label, layout, op.shapes[slot]
