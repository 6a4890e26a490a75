"""Recognise tensors that hold no samples, even if an axis is as long as the batch."""

from __future__ import annotations

import math
from collections.abc import Container

from torch import nn

from bpext.core.graph import kinds
from bpext.core.graph.kinds import PERMUTATIONS, RESHAPES
from bpext.core.graph.operations import Edge, Graph, Operation

_KEEP_EVERY_AXIS = kinds.ELEMENTWISE | RESHAPES | PERMUTATIONS
# A deeper chain is no penalty and no learned scale, and a search from each link would be slow.
_MOST_STEPS = 16


def of_parameters_alone(op: Operation) -> bool:
    """Tell whether `op` is an elementwise function of parameters, and has only their axes."""
    unseen = [op]
    for _ in range(_MOST_STEPS):
        op = unseen.pop()
        if (source := op.rearranged_leaf) is not None:
            if not isinstance(source.leaf, nn.Parameter):
                return False
        elif op.kind in kinds.ELEMENTWISE and any(e and e.shape == op.shapes[0] for e in op.inputs):
            unseen += [edge.op for edge in op.inputs if edge and not _is_norm_of_parameter(edge.op)]
        else:
            return False
        if not unseen:
            return True
    return False


def _is_norm_of_parameter(op: Operation) -> bool:
    """Tell the divisor of `F.normalize(weight)`, with which prototypes are returned."""
    if op.kind == "Expand":
        before, after = op.input(0).shape, op.shapes[0]
        if len(before) != len(after) or before[:1] != after[:1]:
            return False
        op = op.input(0).op
    if op.kind == "ClampMin":
        op = op.input(0).op
    source = op.input(0).op.rearranged_leaf if op.kind == "LinalgVectorNorm" else None
    return source is not None and isinstance(source.leaf, nn.Parameter)


def of_scalars_alone(edge: Edge) -> bool:
    """Tell whether `edge` is a loss, or a few, that got an axis after the samples were reduced."""
    unseen = {edge}
    while unseen:
        edge = unseen.pop()
        if len(edge.shape) > 1 or edge.op.kind not in _KEEP_EVERY_AXIS | {"Stack", "Cat"}:
            return False
        unseen.update(before for before in edge.op.inputs if before and before.shape)
    return True


def is_batch_statistic(edge: Edge, owned: Container[Edge]) -> bool:
    """Tell whether `edge`, which no sample owns, comes of reducing a tensor that they do own."""
    for _ in range(_MOST_STEPS):
        inputs = [before for before in edge.op.inputs if before and before.shape]
        if edge.op.kind in kinds.REDUCTIONS and inputs and inputs[0] in owned:
            return True
        if len(inputs) != 1 or edge.op.kind not in _KEEP_EVERY_AXIS | kinds.REDUCTIONS:
            return False
        (edge,) = inputs
    return False


def is_broadcast(graph: Graph, op: Operation, has_layout: Container[Operation]) -> bool:
    """Tell whether the output of `op` meets the samples only by being broadcast over them."""
    unseen = [op]
    for _ in range(_MOST_STEPS):
        for reader, index in graph.consumers[unseen.pop()]:
            if reader.kind not in _KEEP_EVERY_AXIS | {"Expand", "Repeat"}:
                return False
            if reader not in has_layout:
                unseen.append(reader)
            elif math.prod(reader.shapes[0]) == math.prod(reader.input_shape(index) or ()):
                return False
        if not unseen:
            return True
    return False
