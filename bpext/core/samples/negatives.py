"""Recognise a contrastive loss whose negatives carry no gradient.

In the graph, they are a constant that each sample is compared with, just like fixed prototypes.
Only the values tell the two apart, so those are read in every step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording import demand
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.records import is_stock
from bpext.core.samples.input_views import is_weight, saved_data
from bpext.core.samples.layout import Layout
from bpext.utils.constants import is_capturing

#: The names of the operands that they save.
_COMPARISONS = {
    "Mm": ("self", "mat2"),
    "Bmm": ("self", "mat2"),
    "Mul": ("self", "other"),
    "Cdist": ("x1", "x2"),
    "EuclideanDist": ("x1", "x2"),
}
#: With fewer samples, ordinary labels are too often 0, 1, 2.
_FEWEST_FOR_LABELS = 5


def find(graph: CallGraph, layout_of: Callable[[Edge], Any]) -> Operation | None:
    """The operation that compares each sample with the others."""
    for op in graph.order:
        if op.kind not in _COMPARISONS or op.inputs.count(None) != 1:
            continue
        layout, call = layout_of(Edge(op, 0)), graph.enclosing_call(op)
        is_layer = call is not None and is_stock(type(call.module)) and call.module._parameters
        if is_layer or not isinstance(layout, Layout) or not _is_pairwise(op, layout):
            continue
        with graph.guards.record(False):
            is_frozen = is_weight(_constant(op))
        if not is_frozen and op.observe(_holds_the_batch, graph, layout.axis):
            return op
    return None


def _is_pairwise(op: Operation, layout: Layout) -> bool:
    """Whether each sample's row meets every row of the constant."""
    own, shape = op.inputs[0] or op.input(1), op.shapes[0]
    if own.op.rearranged_leaf or layout.samples == 1:
        return False
    if op.kind != "Mul":
        lead = len(shape) - 2
        is_matrix = shape[:lead] in ((), (1,)) and layout.axis >= lead
        return is_matrix and op.inputs[layout.axis - lead] is not None
    is_expanded = any(edge and edge.op.kind == "Expand" for edge in own.op.inputs)
    return len(shape) == 3 and (is_expanded or (own.shape != shape and own.shape[-1] == shape[-1]))


def _constant(op: Operation) -> Tensor:
    constant: Tensor = op.tensor(_COMPARISONS[op.kind][op.inputs.index(None)])
    return constant


def _holds_the_batch(op: Operation, graph: CallGraph, axis: int) -> bool:
    keys, count = _constant(op), op.shapes[0][axis]
    if keys.ndim < 2 or keys.layout is not torch.strided or is_capturing(keys.device):
        return False
    keys = (keys.mT if op.kind in ("Mm", "Bmm") and op.inputs[1] is None else keys).flatten(0, -2)
    if len(keys) < count or keys.shape[1] < 2:
        return False
    if count >= _FEWEST_FOR_LABELS and _asks_for_the_diagonal(graph, op, count):
        return True
    # Up to a factor, as after normalising. A few features suffice, and bound the cost.
    directions = F.normalize(keys[:, :16].float())
    for rows in _activations(graph, op):
        if (
            rows.ndim > 1
            and rows.shape[-1] == keys.shape[1]
            and rows.numel() == count * keys.shape[1]
        ):
            rows = F.normalize(rows.reshape(count, -1)[:16, :16].to(directions))
            nearest = (rows[:, None] - directions).abs().amax(2).amin(1)
            if (nearest < 8 * max(torch.finfo(keys.dtype).eps, 1e-6)).all():
                return True
    return False


def _asks_for_the_diagonal(graph: CallGraph, op: Operation, count: int) -> bool:
    """Whether the loss wants column n for row n, as it does with keys from another encoder."""
    losses = (x for x in graph.leading_to([op]) if x.kind == "NllLoss")
    return any(x.tensor("target").tolist() == [*range(count)] for x in losses)


def _activations(graph: CallGraph, op: Operation) -> Iterator[Tensor]:
    """What is still known of the models' outputs, and of the loss's way from there to `op`."""
    if (enclosing := graph.origin_of(op)) is not None:
        demand.repeatable.discard(enclosing.module)  # Its calls then refer to their outputs.
    for call in graph.calls:
        output = call.record.output and call.record.output()
        if output is not None and (call.outermost or call.origin is enclosing):
            yield output.detach()
    for origin in graph.origins:
        yield from origin.record.replay.excerpts if origin.record.replay else ()
    ends = {output.edge.op for outputs in graph.calls.values() for output in outputs.values()}
    for one in upstream([op], ends):
        if not torch_api.is_python_function(one.node):
            yield from (x.detach() for x in saved_data(one.node, "result").values() if x.grad_fn)
