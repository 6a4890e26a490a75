"""Carry layouts across a compiled region, by the graph of its backward pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from bpext.core import torch_api
from bpext.core.compiled.region import BIAS, LOOSE, SHARED, Given, Region
from bpext.core.graph.operations import Operation
from bpext.core.samples.layout import Layout, whole
from bpext.core.watch.rules import Mixed
from bpext.errors import UnsupportedError

EAGER_STEP = 'Or run this step under `torch.compiler.set_stance("force_eager")`.'


class Crossing(NamedTuple):
    """How the samples pass through a region. It is a part of a plan.

    Attributes:
        outputs: What enters at each slot: a layout, or `LOOSE`.
        anchored: The layouts that the region itself gives to its outputs.
        inputs: What leaves, by index: a layout, `SHARED` or `BIAS`, or `LOOSE`.
        samples: The batch size, as the only entry.
    """

    outputs: tuple[tuple[int, Any], ...]
    anchored: dict[int, Layout]
    inputs: dict[int, Any]
    samples: Any
    has_checks: bool
    may_be_coupled: bool
    has_batch_norm: bool


def is_region(op: Operation) -> bool:
    return op.kind == "Function" and torch_api.is_compiled(op.node)


def shared_places(op: Operation) -> tuple[int, ...]:
    """List the outputs of a region's backward graph that are the gradients of parameters."""
    places = torch_api.gradient_places(op.node).items()
    return tuple(place for index, place in places if op.input(index).op.rearranged_leaf)


def given_by(
    op: Operation, outputs: Mapping[int, Any], shared: tuple[int, ...], samples: int | None = None
) -> Given:
    """Describe what enters a region in this step."""
    tangents = []
    for slot in Region.of(op.node).slots:
        x = outputs.get(slot)
        if isinstance(x, Layout):
            samples, size = x.samples, op.shapes[slot][x.axis]
            x = (0, 1) if samples == 1 else (x.axis, size // (samples * x.inner))
        tangents.append(x)
    return Given(tuple(tangents), shared, samples)


def cross(op: Operation, outputs: Mapping[int, Any]) -> Crossing | None:
    """Return the way through a region, or `None` if it is to be served as any Function is."""
    layouts = [x for x in outputs.values() if x != LOOSE]
    is_regular = all(type(x) is Layout and x.owners is None for x in layouts)
    if not is_regular or len({x.samples for x in layouts}) > 1:
        return None
    if not layouts and not Region.of(op.node).has_anchors:
        return None
    found: Crossing | None = op.observe(_remembered, tuple(outputs.items()), shared_places(op))
    return found


def _remembered(op: Operation, *arguments: Any) -> Any:
    known, key = Region.of(op.node).crossings, (*arguments, torch_api.saved_sizes(op.node))
    if key not in known:
        known[key] = _cross(op, *arguments)
    return known[key]


def _cross(op: Operation, outputs: Any, shared: tuple[int, ...]) -> Crossing | None:
    region = Region.of(op.node)
    if region.uses_cuda_graphs and shared:
        raise UnsupportedError(
            'A region that is compiled with CUDA graphs, as by mode="reduce-overhead", cannot run '
            f"another backward pass. Compile it in the default mode. {EAGER_STEP}"
        )
    found = region.findings(op.node, given_by(op, dict(outputs), shared))
    # Without parameters, the probe serves well and needs no program.
    if region.uses_cuda_graphs or (found.has_checks and not shared):
        return None
    if found.failure is not None:
        is_whole = all(x != LOOSE for _, x in outputs)
        # One of several outputs may be a statistic of the batch, which only looks like samples.
        is_clear = len(outputs) == 1 or not isinstance(found.failure, Mixed)
        if not shared or (is_whole and is_clear):
            return None
        raise UnsupportedError(
            "The samples cannot be followed through a compiled region, because of "
            f"{found.cause}. Compute losses and statistics outside the compiled part. {EAGER_STEP}"
        )
    inputs: dict[int, Any] = {}
    for index, place in torch_api.gradient_places(op.node).items():
        x, edge = found.gradients.get(place), op.input(index)
        if x is None:
            continue
        if type(x) is tuple:
            x = _layout(x, edge.shape, found.samples)
        elif found.samples == 1 and edge.shape and not edge.op.rearranged_leaf:
            x = whole(1, 0, edge.shape)
        inputs[index] = x if isinstance(x, Layout) or x in (SHARED, BIAS) else LOOSE
    anchored = {s: _layout(x, op.shapes[s], found.samples) for s, x in found.anchored.items()}
    flags = found.has_checks, found.may_be_coupled, found.has_batch_norm
    return Crossing(outputs, anchored, inputs, Layout(found.samples, 0), *flags)


def _layout(found: tuple[int, int], shape: tuple[int, ...], samples: int) -> Layout:
    axis, outer = found
    return Layout(samples, axis, shape[axis] // (outer * samples))


def keeps_apart(op: Operation, held: Mapping[int, Any]) -> bool:
    """Tell whether a region that only returns losses computes each sample's from it alone."""
    first = next(iter(held.values()))
    if any(type(x) is not Layout or x.owners is not None for x in held.values()):
        return False
    given = given_by(op, dict.fromkeys(op.read_slots, LOOSE), shared_places(op), first.samples)
    found = Region.of(op.node).findings(op.node, given)
    places = torch_api.gradient_places(op.node)
    for index, layout in held.items():
        fitting = found.gradients.get(places[index], LOOSE)
        outer = op.input(index).shape[layout.axis] // (layout.samples * layout.inner)
        if fitting != LOOSE and (layout.axis, outer) not in fitting:
            return False
    return found.failure is None
