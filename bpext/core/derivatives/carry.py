"""Carry a form through an operation that only rearranges a shared tensor."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from bpext.core.forms import Dense, Form, Product, Stacked
from bpext.core.forms.composite import Slabs
from bpext.core.forms.ragged import Ragged
from bpext.core.forms.statistics import dense
from bpext.core.graph.kinds import COPIES, PERMUTATIONS, RESHAPES, SPLITS
from bpext.core.graph.operations import Edge, Operation


def carry(op: Operation, forms: Mapping[int, Form]) -> Form | None:
    """Return the form at `op`'s input, with what structure survives; `None` for other kinds."""
    form, shape = next(iter(forms.values())), op.input_shape(0) or ()
    if op.kind in COPIES and (source := op.inputs[0]) is not None:
        same_device = source.zeros(0).device == form.like.device
        return form if same_device and not form.like.is_complex() else None
    if op.kind in RESHAPES:
        return form.reshaped(shape) or Dense(dense(form)).reshaped(shape)
    if op.kind in PERMUTATIONS:
        order = op.permutation
        inverse = [order.index(axis) for axis in range(len(order))]
        return form.permuted(inverse) or Dense(dense(form)).permuted(inverse)
    is_product = isinstance(form, Product | Ragged)
    if op.kind == "Select" and op.option("dim") % len(shape) == 0 and is_product:
        return Slabs({op.option("index") % shape[0]: form}, shape[0])
    if op.kind in SPLITS:
        pieces = [
            forms.get(slot)
            or Dense(Edge(op, slot).zeros().expand(form.columns, form.samples, *size))
            for slot, size in enumerate(op.shapes)
        ]
        axis = op.option("dim") % len(shape)
        if axis == 0:
            return Stacked(pieces)
        return Dense(torch.cat([dense(piece) for piece in pieces], axis + 2))
    return None
