"""Derivatives of `nn.Linear` and `nn.Bilinear`, and of any matrix product with a shared factor."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.derivatives.basederivatives import Grads, Subsampling
from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    DirectStatistic,
    Memo,
    OperationDerivatives,
    OutputLayouts,
    may_view_parameter,
    past_copies,
    sample_axis,
)
from bpext.core.derivatives.stock import StockDerivatives
from bpext.core.forms import Dense, Form, Need, Product
from bpext.core.forms.composite import Slabs
from bpext.core.forms.product import OUTER
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.matmul import contract, matmul
from bpext.core.kernels.moments import balanced_squares, factor_norms
from bpext.core.kernels.precision import widen
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import from_owners
from bpext.core.samples.transfer import groups_rows, is_bilinear_layer


class LinearDerivatives(StockDerivatives):
    """The derivatives of a linear map of [N, *, in], whose middle axes share the weight."""

    layers = (nn.Linear,)
    kinds = ("Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Add", "GroupedMm", "Linear")

    def layer_of(self, op: Operation, layouts: OutputLayouts) -> type[nn.Module] | None:
        return nn.Linear if op.kind != "Add" or _adds_a_bias(op) else None

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        axis = sample_axis(layouts, or_groups=op.kind == "Add")
        if axis == -1:
            return None
        if op.kind == "Add":
            return Bound(_Bias(1), True, is_bias=True, rows=()) if index else None
        if op.kind == "GroupedMm":
            return Bound(_experts, True) if index == 1 and axis == 0 and groups_rows(op) else None
        if op.kind == "Linear":
            return _bind_whole_layer(op, index, axis)
        if op.kind == "Mv":
            return Bound(_matrix_vector) if not axis and index == 1 else None
        left, names, scale = nodes.matmul_factors(op)
        is_right = index > left
        edge, transposed = past_copies(op.input(index), transposes=op.kind in ("Mm", "Addmm"))
        if edge.op.leaf is None and Edge(op, 0).dtype.is_complex:
            return None
        if index < left:
            return Bound(_Bias(op.option("beta")), True, is_bias=True, rows=())
        if axis is not None and len(op.shapes[0]) - axis != 1 + index - left:
            return None
        copy = may_view_parameter(op.inputs[left if is_right else left + 1])
        form = _Weight(names[0 if is_right else 1], is_right, transposed, scale, copy)
        is_by_row = is_right and not copy and op.kind in ("Mm", "Addmm")
        return Bound(form, True, edge, rows=(form.saved,) if is_by_row else None)

    def bind_statistic(
        self, op: Operation, bounds: Mapping[int, Bound | None], layouts: OutputLayouts, need: Need
    ) -> DirectStatistic | None:
        if need not in (Need.SQUARED_NORMS, Need.SUM_OF_SQUARES) or not (bounds and layouts):
            return None
        *biases, (_, last) = bounds.items()
        weight = last.form if last and last.rows else None
        if not isinstance(weight, _Weight) or weight.scale != 1:
            return None
        for index, bias in biases:
            if not bias or bias.form != _Bias(1) or op.input_shape(index) != op.shapes[0][1:]:
                return None
        if not layouts[0].is_leading(op.shapes[0]) or not layouts[0].samples:
            return None
        return _OneRowEach(weight.saved, weight.is_right != weight.transposed, need)

    def _jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        weight: Tensor = module.weight
        return matmul(mat.to(weight.dtype), weight)

    def hessian_is_zero(self, module: Any) -> bool:
        return True


def _bind_whole_layer(op: Operation, index: int, axis: int | None) -> Bound | None:
    """Serve the one node that Apple's MPS makes for `linear`, on an input of any rank."""
    rank = len(op.shapes[0])
    if not index or rank < 2 or axis == rank - 1 or Edge(op, 0).dtype.is_complex:
        return None
    if index == 2:
        return Bound(_Bias(1), True, is_bias=True)
    return Bound(_whole_layers_weight, True) if len(op.input(1).shape) == 2 else None


def _whole_layers_weight(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    cotangent, inputs = cotangents[0], op.tensor("input")
    if inputs.ndim == 2:
        return cotangent.product(inputs, False)
    axis = 0 if cotangent.layout is None else cotangent.layout.axis
    grads, rows = cotangent.by_sample(axis), cotangent.matching(inputs, axis)
    real = cotangent.real()
    if real is not None:
        real = real.repeat_interleave(math.prod(rows.shape[2:-1]), 1)
    return Product(grads.flatten(2, -2), rows.flatten(1, -2), False, real=real)


def _adds_a_bias(op: Operation) -> bool:
    """Recognise the step in which `linear` adds its bias to an input that is not contiguous."""
    product, bias = (*op.inputs, None)[:2]
    if product is None or bias is None or not bias.op.rearranged_leaf or not op.is_plain_sum:
        return False
    while product.op.kind in kinds.RESHAPES:
        product = product.op.input(0)
    is_vector = len(op.shapes[0]) > 1 and bias.shape == op.shapes[0][-1:]
    return product.op.kind in ("Mm", "Bmm") and is_vector and not Edge(op, 0).dtype.is_complex


@dataclass(frozen=True)
class _Weight:
    """The form of one factor of a matrix product, whose other factor was `saved`."""

    saved: str
    is_right: bool
    transposed: bool
    scale: float
    copy: bool

    def __call__(self, op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
        cotangent, other, is_right = cotangents[0], op.tensor(self.saved), self.is_right
        if self.scale != 1:
            cotangent = cotangent.times(self.scale)
        if other.layout is not torch.strided:
            other = other.to_dense()
        elif self.copy:
            other = other.clone()
        axis = other.ndim - (2 if is_right else 1)
        if other.ndim == 2:
            return cotangent.product(other, is_right != self.transposed, axis)
        grads, inputs = cotangent.by_sample(axis), cotangent.matching(other, axis)
        if len(other) == 1:
            shape = op.input_shape(index)
            return Product(grads[:, :, :, 0], inputs[:, :, 0], is_right, shape, cotangent.real())
        grads = widen(grads)
        values = torch.einsum("vntbo,ntbi->vnboi", grads, inputs.to(grads.dtype))
        return Dense(values.mT if is_right else values)


@dataclass(frozen=True)
class _Bias:
    scale: float

    def __call__(self, op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
        edge = op.input(index)
        values = cotangents[0].summed_to(edge.shape if edge.op.leaf is None else edge.op.leaf.shape)
        return Dense(values if self.scale == 1 else values * self.scale)


@dataclass
class _OneRowEach:
    """The norms or sums of squares of a layer that sees one row of each sample.

    Either takes two sweeps over the rows. Making and reading forms would take three times as long.
    """

    saved: str
    flipped: bool
    need: Need
    method: str = OUTER

    def read(
        self, op: Operation, grad: Tensor, wants_total: Sequence[bool]
    ) -> list[tuple[Tensor, Tensor | None]] | None:
        inputs, dtype = op.tensor(self.saved), grad.dtype
        if dtype not in (torch.float32, torch.float64) or inputs.dtype is not dtype:
            return None
        if not (grad.layout is inputs.layout is torch.strided and grad.numel() and inputs.numel()):
            return None
        has_bias = len(wants_total) == 2
        if self.need is Need.SQUARED_NORMS:
            of_grad, of_inputs = factor_norms(grad, inputs)
            of_weight = of_inputs.mul_(of_grad).mul_(of_inputs).to(dtype)
            of_bias = of_grad.mul_(of_grad).to(dtype) if has_bias else None
        else:
            squares = grad * grad
            of_bias = squares.sum(0) if has_bias else None
            of_weight = self._product(*balanced_squares(grad, inputs, squares))
        weight = of_weight, self._product(grad, inputs) if wants_total[-1] else None
        if of_bias is None:
            return [weight]
        return [(of_bias, grad.sum(0) if wants_total[0] else None), weight]

    def _product(self, grad: Tensor, inputs: Tensor) -> Tensor:
        return contract(inputs, grad) if self.flipped else contract(grad, inputs)


def _matrix_vector(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    cotangent, matrix = cotangents[0], op.tensor("self")
    if matrix.is_complex() or matrix.layout is not torch.strided:
        return None
    grads = widen(cotangent.by_sample())
    return Dense(torch.einsum("vnt,nti->vni", grads, cotangent.matching(matrix).to(grads.dtype)))


def _experts(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    """Serve a grouped matrix product, in which each run of rows has its own weight."""
    (grads, layout), inputs = cotangents[0], op.tensor("self")
    assert layout is not None
    owners, parts = layout.owner_tensor([len(inputs)], torch.device("cpu")), {}
    for expert, (start, stop) in enumerate(pairwise([0, *op.tensor("offs").tolist()])):
        if stop > start or not expert:
            own = from_owners(layout.samples, 0, owners[start:stop])
            parts[expert] = Cotangent(grads[:, start:stop], own).product(inputs[start:stop], True)
    return Slabs(parts, op.input(1).shape[0])


class BilinearDerivatives(OperationDerivatives):
    layers = (nn.Bilinear,)
    kinds = ("Trilinear",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        suits = not sample_axis(layouts) and index == 1 and is_bilinear_layer(op)
        return Bound(_bilinear) if suits else None


def _bilinear(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    cotangent = cotangents[0]
    pairs = (widen(op.tensor("i1"))[:, :, None] * op.tensor("i3")[:, None]).flatten(1)
    return cotangent.product(pairs, False).reshaped(op.input(index).shape)
