"""Carry a form through an operation that only rearranges or scales a shared tensor."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from bpext.core.forms import Convolution, Dense, Form, Product, Stacked
from bpext.core.forms.base import LayerForm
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
    if op.kind in ("Mul", "Div", "Neg") and (scaled := _scaled(op, form)) is not None:
        return scaled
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


def _scaled(op: Operation, form: Form) -> Form | None:
    """Scale a factor, if the weight was scaled by a constant for all, each row or each column."""
    varied = [index for index, edge in enumerate(op.inputs) if edge]
    if (
        not isinstance(form, LayerForm)
        or len(varied) > 1
        or op.input_shape(*varied) != op.shapes[0]
    ):
        return None
    if op.kind == "Div" and (varied != [0] or op.option_or("rounding_mode", None)):
        return None
    scale = -1.0 if op.kind == "Neg" else op.tensor("self" if varied[0] else "other")
    scale = scale.to(form.like.dtype) if isinstance(scale, Tensor) else scale
    scale = 1 / scale if op.kind == "Div" else scale
    if not isinstance(scale, Tensor) or scale.numel() == 1:
        scale = scale.reshape(()) if isinstance(scale, Tensor) else scale
        return form.with_factors(form.grads * scale, form.inputs, form.real)
    sizes = (*[1] * (len(form.shape) - scale.ndim), *scale.shape)
    if len(axes := [axis for axis, size in enumerate(sizes) if size > 1]) > 1:
        return None
    grads, inputs, scale = form.grads, form.inputs, scale.flatten().to(form.grads.dtype)
    if isinstance(form, Product) and form.shape == form.matrix:
        on_grads = axes[0] == form.flipped
    elif isinstance(form, Convolution) and axes == [0] and not form.geometry.transposed:
        on_grads, scale = True, scale.view(-1, *[1] * (len(form.shape) - 2))
    else:
        return None
    factors = (grads * scale, inputs) if on_grads else (grads, inputs * scale)
    return form.with_factors(*factors, form.real)
