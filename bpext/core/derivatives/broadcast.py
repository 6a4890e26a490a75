"""Derivatives of a shared tensor that meets the data elementwise: a gain, a shift, a token."""

from __future__ import annotations

import math

import torch
from torch import nn

from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Memo,
    OperationDerivatives,
    OutputLayouts,
    may_view_parameter,
    sample_axis,
)
from bpext.core.forms import Dense, Form
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import reshaped


class BroadcastDerivatives(OperationDerivatives):
    """The derivatives of a parameter of no layer in particular. Its rule is `nn.Module`'s."""

    layers: tuple[type[nn.Module], ...] = (nn.Module,)
    kinds = kinds.ELEMENTWISE | {"Expand", "Repeat"}

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        return bind_broadcast(op, index, layouts)


def bind_broadcast(op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
    if sample_axis(layouts, op.kind != "Repeat") in (None, -1) or Edge(op, 0).dtype.is_complex:
        return None
    if op.kind == "Repeat":
        return Bound(_repeated)
    if op.kind == "Mul" and len(op.inputs) == 2:
        is_by_row = op.input_shape(1 - index) == op.shapes[0]
        if is_by_row and not may_view_parameter(op.inputs[1 - index]):
            return Bound(_multiplied, True, rows=("self" if index else "other",))
        return Bound(_multiplied, True)
    if op.kind == "Expand" or op.is_plain_sum:
        return Bound(_added, True, rows=())
    return Bound(_by_node)


def _added(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    return Dense(cotangents[0].summed_to(op.input(index).shape))


def _multiplied(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    other = op.tensor("self" if index else "other")
    other = other if other.layout is torch.strided else other.to_dense()
    return Dense(cotangents[0].times(other).summed_to(op.input(index).shape))


def _by_node(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    """Sum by sample the gradient of its output's shape that an elementwise node returns."""
    tensor, layout = cotangents[0]
    columns = [nodes.unreduced(op, {0: column})[index] for column in tensor]
    full = [column for column in columns if column is not None and column.shape == op.shapes[0]]
    if len(full) < len(columns):
        return None
    return Dense(Cotangent(torch.stack(full), layout).summed_to(op.input(index).shape))


def _repeated(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    cotangent, shape = cotangents[0], op.input(index).shape
    assert cotangent.layout is not None
    full = cotangent.shape
    aligned = (1,) * (len(full) - len(shape)) + shape
    tiled = [n for size, own in zip(full, aligned) for n in (size // max(own, 1), own)]
    layout = reshaped(cotangent.layout, full, tiled)
    if layout is None or not math.prod(full):
        return None
    split = Cotangent(cotangent.tensor.reshape(-1, *tiled), layout)
    return Dense(split.summed_to([n for own in aligned for n in (1, own)])).reshaped(shape)
