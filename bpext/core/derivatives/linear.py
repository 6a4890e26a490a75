"""Derivatives of `nn.Linear` and `nn.Bilinear`, and of any matrix product with a shared factor."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.derivatives.basederivatives import FormDerivatives, Grads, Subsampling
from bpext.core.derivatives.experts import bind_experts
from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Layouts,
    OperationDerivatives,
    may_view_parameter,
    past_copies,
    sample_axis,
)
from bpext.core.forms import Dense, Form, Product
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.precision import widen
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.transfer import is_bilinear_layer


class LinearDerivatives(FormDerivatives):
    """For inputs [N, *, in]. The middle axes are positions that share the weight."""

    layers = (nn.Linear,)
    kinds = ("Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Add", "GroupedMm")

    def layer_of(self, op: Operation, layouts: Layouts) -> type[nn.Module] | None:
        return nn.Linear if op.kind != "Add" or _adds_a_bias(op) else None

    def bind(self, op: Operation, index: int, layouts: Layouts) -> Bound | None:
        if op.kind == "GroupedMm":
            return bind_experts(op, index, layouts)
        axis = sample_axis(layouts, or_groups=op.kind == "Add")
        if axis == -1:
            return None
        if op.kind == "Add":
            return (
                Bound(functools.partial(_bias, 1), True, is_bias=True, rows=()) if index else None
            )
        if op.kind == "Mv":
            return Bound(_matrix_vector) if not axis and index == 1 else None
        left, names, scale = nodes.matmul_factors(op)
        is_right = index > left
        edge, transposed = past_copies(op.input(index), transposes=op.kind in ("Mm", "Addmm"))
        if edge.op.leaf is None and Edge(op, 0).dtype.is_complex:
            return None
        if index < left:
            return Bound(functools.partial(_bias, op.option("beta")), True, is_bias=True, rows=())
        if axis is not None and len(op.shapes[0]) - axis != 1 + index - left:
            return None
        copy = may_view_parameter(op.inputs[left if is_right else left + 1])
        options = names[0 if is_right else 1], is_right, transposed, scale, copy
        rows = options[:1] if is_right and not copy and op.kind in ("Mm", "Addmm") else None
        return Bound(functools.partial(_weight, *options), True, edge, rows=rows)

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        if param_str == "bias":
            return Dense(cotangent.summed_to(module.bias.shape))
        grads, size = cotangent.tensor, (len(inputs), math.prod(inputs.shape[1:-1]))
        return Product(
            grads.reshape(len(grads), *size, grads.shape[-1]),
            inputs.reshape(*size, inputs.shape[-1]),
        )

    def _jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        weight: Tensor = module.weight
        return matmul(mat.to(weight.dtype), weight)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > 1

    def hessian_is_zero(self, module: Any) -> bool:
        return True


def _adds_a_bias(op: Operation) -> bool:
    """`linear` adds its bias in a step of its own if the input is not contiguous."""
    product, bias = (*op.inputs, None)[:2]
    if product is None or bias is None or not bias.op.rearranged_leaf or not op.is_plain_sum:
        return False
    while product.op.kind in kinds.RESHAPES:
        product = product.op.input(0)
    is_vector = len(op.shapes[0]) > 1 and bias.shape == op.shapes[0][-1:]
    return product.op.kind in ("Mm", "Bmm") and is_vector and not Edge(op, 0).dtype.is_complex


def _weight(
    name: str,
    is_right: bool,
    transposed: bool,
    scale: float,
    copy: bool,
    op: Operation,
    index: int,
    cotangents: Cotangents,
    memo: Any,
) -> Form:
    cotangent, other = cotangents[0], op.tensor(name)
    if scale != 1:
        cotangent = Cotangent(widen(cotangent.tensor) * scale, cotangent.layout)
    if other.layout is not torch.strided:
        other = other.to_dense()
    elif copy:
        other = other.clone()
    rank = other.ndim
    axis = rank - (2 if is_right else 1)
    if rank == 2:
        return cotangent.product(other, is_right != transposed, axis)
    grads, inputs = cotangent.by_sample(axis), cotangent.matching(other, axis)
    if len(other) == 1:
        shape = op.input_shape(index)
        return Product(grads[:, :, :, 0], inputs[:, :, 0], is_right, shape, cotangent.real())
    grads = widen(grads)
    values = torch.einsum("vntbo,ntbi->vnboi", grads, inputs.to(grads.dtype))
    return Dense(values.mT if is_right else values)


def _bias(scale: float, op: Operation, index: int, cotangents: Cotangents, memo: Any) -> Form:
    edge = op.input(index)
    values = cotangents[0].summed_to(edge.shape if edge.op.leaf is None else edge.op.leaf.shape)
    return Dense(values if scale == 1 else values * scale)


def outer_factor(bound: Bound | None) -> tuple[str, bool] | None:
    """If the form is the product of the gradient and a saved matrix: its name, and `flipped`."""
    form: Any = bound and bound.rows and bound.form
    if getattr(form, "func", None) is not _weight:
        return None
    name, is_right, transposed, scale, _ = form.args
    return (name, is_right != transposed) if scale == 1 else None


def is_plain_bias(bound: Bound | None) -> bool:
    """Whether the form is the gradient itself, summed to the input's shape."""
    form: Any = bound and bound.form
    return getattr(form, "func", None) is _bias and form.args == (1,)


def _matrix_vector(op: Operation, index: int, cotangents: Cotangents, memo: Any) -> Form | None:
    cotangent, matrix = cotangents[0], op.tensor("self")
    if matrix.is_complex() or matrix.layout is not torch.strided:
        return None
    grads = widen(cotangent.by_sample())
    return Dense(torch.einsum("vnt,nti->vni", grads, cotangent.matching(matrix).to(grads.dtype)))


class BilinearDerivatives(OperationDerivatives):
    layers = (nn.Bilinear,)
    kinds = ("Trilinear",)

    def bind(self, op: Operation, index: int, layouts: Layouts) -> Bound | None:
        suits = not sample_axis(layouts) and index == 1 and is_bilinear_layer(op)
        return Bound(_bilinear) if suits else None


def _bilinear(op: Operation, index: int, cotangents: Cotangents, memo: Any) -> Form:
    cotangent = cotangents[0]
    pairs = (widen(op.tensor("i1"))[:, :, None] * op.tensor("i3")[:, None]).flatten(1)
    return cotangent.product(pairs, False).reshaped(op.input(index).shape)
