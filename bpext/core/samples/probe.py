"""Carry layouts across an operation that has no rule, by measuring its derivative."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial

import torch

from bpext.core import torch_api
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import remembered, scaling
from bpext.core.samples.layout import Layout
from bpext.core.samples.measuring import Fitting, Known, measure

#: What was measured of `as_strided`, which reads no values. Measuring waits for the device.
_strided: dict[Hashable, Fitting] = {}
_MOST_STRIDED = 4096
_Pairs = tuple[tuple[int, Layout], ...]


def input_choices(op: Operation, outputs: Known) -> list[list[Layout]]:
    """Return the layouts that fit each input's gradient, given the outputs' by slot."""
    wanted = tuple(i for i, edge in enumerate(op.inputs) if edge and not edge.op.rearranged_leaf)
    found = op.observe(_backwards, tuple(outputs.items()), wanted) if wanted else {}
    return [found.get(index, []) for index in range(len(op.inputs))]


def output_layouts(op: Operation, inputs: Known, show_gaps: bool) -> dict[int, Layout] | None:
    """Return the layout of each output whose slices depend on one sample each, by slot.

    Return `None` if the operation has no forward derivative to measure. A lone sample fits every
    axis; `show_gaps` asks for one along which it does not claim what it has no part in.
    """
    found = op.observe(_forwards, tuple(inputs.items()))
    if not found:
        return None
    return {
        slot: max(fitting, key=Layout.has_gaps) if show_gaps else fitting[0]
        for slot, fitting in found.items()
        if fitting
    }


def _backwards(op: Operation, pairs: _Pairs, wanted: tuple[int, ...]) -> Fitting:
    outputs = dict(pairs)
    if (known := remembered.input_layouts(op, outputs, wanted)) is not None:
        return known
    if op.kind == "Function" and pairs[0][1].samples > 2:
        scaled = scaling.findings(op, outputs).layouts
        if all(map(scaled.get, wanted)):
            return scaled
    if kinds.is_attention(op.kind):
        return _through_attention(op, outputs)
    key = (_geometry(op), pairs) if op.kind == "AsStrided" else None
    if (found := _strided.get(key)) is None:
        found = _pulled(op, outputs, wanted)
        if key is not None and len(_strided) < _MOST_STRIDED:
            _strided[key] = found
    return found


def _pulled(op: Operation, outputs: Known, wanted: Sequence[int]) -> Fitting:
    return measure(outputs, partial(Edge, op), lambda grads: nodes.pull(op, grads, wanted))


def _geometry(op: Operation) -> Hashable:
    """Return all that decides what `as_strided` does. Only a gradient shows its input's strides."""
    grad = torch_api.call_node(op.node, [torch.empty(op.shapes[0], device="meta")])[0]
    assert grad is not None
    view = op.shapes[0], op.option("stride"), op.option("storage_offset")
    return *view, grad.shape, grad.stride(), grad.storage_offset()


def _forwards(op: Operation, pairs: _Pairs) -> Fitting:
    layouts = dict(pairs)
    if (known := remembered.output_layouts(op, layouts)) is not None:
        return known
    if op.kind == "Function" and (by_rows := scaling.output_layouts(op, layouts)):
        return by_rows
    return measure(layouts, op.input, lambda tangents: nodes.push(op, tangents, thorough=False))


def _through_attention(op: Operation, outputs: Known) -> Fitting:
    """Measure the value's gradient alone, in which nothing cancels.

    Where a query sees one key, the gradients of both are differences of equal numbers, and rounding
    decides which are zero. But a key's comes from the same queries as its value's, and a query's or
    a bias's from its own row.
    """
    found = _pulled(op, outputs, [2]) if op.inputs[2] else {}
    output, layout = Edge(op, 0), outputs[0]
    features = len(output.shape) - 1
    found[1] = [x for x in found.get(2, ()) if x.axis != features and op.inputs[1]]
    for index, edge in enumerate(op.inputs):
        if edge is not None and index in (0, 3) and layout.axis != features:
            has_rows = edge.shape[layout.axis] == output.shape[layout.axis]
            found[index] = [layout] if has_rows else []
    return found
