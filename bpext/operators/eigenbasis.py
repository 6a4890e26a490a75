"""Square a form's gradients in the eigenbasis of a block."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.curvature import kronecker
from bpext.core.curvature.kronecker import sum_of_squared_gradients
from bpext.core.forms import Convolution, Form, Need, Product, Rows, summarize
from bpext.core.forms.ragged import Ragged
from bpext.core.forms.statistics import dense
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.precision import widen
from bpext.errors import UsageError
from bpext.operators.blocks import Block
from bpext.operators.walks import pieces


def bias_gradients(form: Form) -> Tensor:
    """Return the gradients [V, N, O] of a vector that is added to the layer's outputs."""
    uses = kronecker.uses_with_factors(form, kronecker.REDUCE)
    if uses is None:
        raise UsageError("A weight was used otherwise in a second reading. Pass joint_bias=False.")
    return kronecker.gradient_rows(uses, kronecker.REDUCE)[0].flatten(2).to(form.like.dtype)


def squares_along(block: Block, form: Form) -> Tensor:
    """Add up the squares over the columns and the samples, [O, I]."""
    if (turned := _turned(block, form)) is not None:
        squares = sum_of_squared_gradients(turned)
        return block.matrix.of(squares[None])[0] if _is_table(turned) else squares
    return functools.reduce(torch.add, (x.square().sum((0, 1)) for x in _explicit(block, form)))


def quadratic_forms(block: Block, form: Form, scales: Tensor) -> Tensor:
    """Add up each gradient's squares with the weights `scales` [O, I], to [V, N]."""
    is_diagonal = form.numel == len(scales) and block.bases[0] is None and len(block.names) == 1
    if is_diagonal and isinstance(form, Product) and form.positions == 1:
        return _of_outer_products(form, scales.view(form.matrix))
    turned = _turned(block, form)
    if isinstance(turned, Product) and turned.positions == 1:
        return _of_outer_products(turned, scales)
    if isinstance(turned, Rows):
        rooted = turned.grads * scales.T.sqrt().to(form.like)[turned.indices]
        each = (Rows(column[None], turned.indices, turned.shape) for column in rooted)
        return torch.stack([summarize(x, [Need.SQUARED_NORMS])[Need.SQUARED_NORMS] for x in each])
    if turned is None or _is_table(turned):
        parts = _explicit(block, form)
    else:
        parts = (dense(piece) for _, piece in pieces(turned))
    return torch.cat([x.square().flatten(2) @ scales.to(x).flatten() for x in parts], 1)


def _of_outer_products(form: Product, scales: Tensor) -> Tensor:
    scales = scales.to(form.like)
    weights = matmul(widen(form.inputs[:, 0]).square(), scales if form.flipped else scales.T)
    return torch.linalg.vecdot(widen(form.grads[:, :, 0]).square(), weights)


def _is_table(form: Form) -> bool:
    return isinstance(form.uses[0][0] if isinstance(form, Ragged) else form, Rows)


def _turned(block: Block, form: Any, positions: float | None = None) -> Any:
    """Turn the factors at each position, unless it is cheaper to turn each explicit gradient."""
    if isinstance(form, Ragged) and len(form.uses) == 1:
        rows, runs = form.uses[0]
        if isinstance(rows, Convolution):
            return _turned(block, form.padded)
        turned = _turned(block, rows, rows.positions / max(form.samples, 1))
        return None if turned is None else Ragged((turned, runs))
    shape = block.eigenvalues().shape
    is_convolution = isinstance(form, Convolution) and form.geometry.groups == 1
    if not (is_convolution or isinstance(form, Product | Rows)) or shape[0] != form.grads.shape[3]:
        return None
    left, right = (basis if basis is None else basis.to(form.like) for basis in block.bases)
    if isinstance(form, Rows):
        return Rows(_times(form.grads, left), form.indices, form.shape) if right is None else None
    sides = [len(basis) for basis in block.bases if basis is not None]
    by_factors = (positions or form.positions) * sum(side**2 for side in sides)
    if form.positions > 1 and by_factors > shape.numel() * sum(sides):
        return None
    grads = form.grads_by_position() if is_convolution else form.grads
    inputs = form.patches(form.inputs) if is_convolution else form.inputs
    inputs = F.pad(inputs, (0, 1), value=1) if len(block.names) > 1 else inputs
    return Product(_times(grads, left), _times(inputs, right))


def _times(factor: Tensor, basis: Tensor | None) -> Tensor:
    return widen(factor) if basis is None else matmul(widen(factor), basis)


def _explicit(block: Block, form: Form) -> Iterator[Tensor]:
    """Yield the turned gradients of a few samples at a time, [V, n, O, I]."""
    for _, piece in pieces(form):
        matrices = block.matrix.of(dense(piece).flatten(0, 1))
        if len(block.names) > 1:
            matrices = torch.cat([matrices, bias_gradients(piece).flatten(0, 1)[..., None]], 2)
        yield block.rotated(matrices.to(block.eigenvalues())).unflatten(0, (form.columns, -1))
