"""Turn what the watch has recorded into the layouts from which following starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import CallGraph, ModelCall
from bpext.core.recording.watching import Watch
from bpext.core.samples.layout import Layout, from_owners, layouts_of, whole
from bpext.core.watch.memory import varying_axes
from bpext.core.watch.rules import Motion

UNWATCHED = "this call took another way than the earlier ones, and so was not watched far enough"


class Seeds(NamedTuple):
    """The layouts of some tensors of a call.

    Attributes:
        motion: What was done to the rows before they met a parameter.
        gap: Why some of the data could not be followed, if so.
        is_mixed: Some of it mixed the samples before it met a parameter.
    """

    layouts: dict[Edge, Layout]
    motion: Motion = Motion.NONE
    gap: str = ""
    is_mixed: bool = False


def of_inputs(graph: CallGraph, model_call: ModelCall, axis: int, widely: bool = False) -> Seeds:
    """Return the tensors in which the slices along `axis` of the inputs have met a parameter."""
    return graph.guards.observe(_of_inputs, graph, model_call, axis, widely)


@torch_api.hidden_from_modes
def _of_inputs(graph: CallGraph, model_call: ModelCall, axis: int, widely: bool) -> Seeds:
    watch: Watch = model_call.record.watch
    if not watch.has_followed:
        return Seeds({}, gap=UNWATCHED)
    watch.keep_watching()
    meetings = {
        Edge(graph.operations[place], slot): meeting
        for (place, slot), meeting in graph.survey.meetings.items()
        if graph.model_call_of(graph.operations[place]) is model_call
    }
    if not meetings:
        return Seeds({}, gap="no input reaches a parameter by way of PyTorch's operations")
    layouts, motion, gap = {}, Motion.NONE, ""
    readings = watch.read(list(meetings.values()), axis, widely)
    for edge, found in zip(meetings, readings):
        if found.gap and not gap:
            gap = f"they cannot be followed from the input through `{found.gap}`"
        if layout := layout_of(found.owners, edge.shape, watch.shape[axis]):
            layouts[edge], motion = layout, motion | found.motion
    return Seeds(layouts, motion, gap, any(found.is_mixed for found in readings))


def meet_among(graph: CallGraph, places: frozenset[int]) -> bool:
    """Tell whether the watch saw data meet a parameter at one of these places, in this step."""
    return any(place in places for place, _ in graph.survey.meetings)


def of_labels(graph: CallGraph, model_call: ModelCall) -> dict[Edge, Layout]:
    """Return the layouts of what losses compare with an input, each row with its own label."""
    found = {}
    for op in graph.contents[model_call][0]:
        edge = op.inputs[0] if op.inputs else None
        is_loss = torch_api.has_saved_tensor(op.node, "target")
        if edge is not None and is_loss and (layout := op.observe(_labelled, model_call)):
            found[edge] = layout
    return found


@torch_api.hidden_from_modes
def _labelled(loss: Operation, model_call: ModelCall) -> Layout | None:
    watch: Watch = model_call.record.watch
    target = loss.tensor("target")
    if (labels := watch.tape.among_inputs(target)) is None:
        return None
    layout = layout_of(watch.owners_of_labels(labels), target.shape, watch.samples)
    if layout is None:
        return None
    leading = slice(layout.axis + 1)
    return layout if loss.input(0).shape[leading] == target.shape[leading] else None


def layout_of(owners: Tensor | None, shape: Sequence[int], samples: int) -> Layout | None:
    """Return the layout of a tensor with these owners, if they lie along one axis."""
    if owners is None or owners.ndim != len(shape):
        return None
    ids, axes = owners.long() - 1, varying_axes(owners)
    if not axes:
        return whole(samples, int(ids), shape)
    if len(axes) == 1:
        layout = from_owners(samples, axes[0], ids.flatten())
        return layout if layout.present() else None
    fitting = [layout for layout in layouts_of(ids, samples) if layout.axis in axes]
    # One sample fits any axis, but must not claim what it has no part in.
    return max(fitting, key=Layout.has_gaps, default=None)
