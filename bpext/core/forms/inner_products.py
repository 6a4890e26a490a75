"""The inner products between the gradients of two forms, for all their columns and samples."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bpext.core.forms.base import Form
from bpext.core.forms.composite import Sum
from bpext.core.forms.convolution import Convolution
from bpext.core.forms.product import Product
from bpext.core.forms.ragged import padded
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import dense
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import add_up, matmul
from bpext.core.kernels.precision import widen
from bpext.core.kernels.slicing import slices

#: The factors along a matrix's rows and columns, as [V or 1, N, T, D]. Integers [1, N, T] stand for
#: rows of the identity.
Sides = tuple[Tensor, Tensor]


def inner_products(first: Form, second: Form) -> Tensor:
    """Return <first[v, n], second[w, m]> as [V, N, W, M]."""
    ours, theirs = _sides(first), _sides(second)
    rows, columns = first.columns * first.samples, second.columns * second.samples
    if ours and theirs:
        pairs = [(a, b) for a in ours for b in theirs]
        positions = (
            sum(a[0].shape[2] for a in ours) * rows + sum(b[0].shape[2] for b in theirs) * columns
        )
        if sum(_work(*pair) for pair in pairs) < first.numel * (rows * columns + positions):
            return add_up(_by_factors(a, b, first.like) for a, b in pairs)
    left = dense(first).reshape(rows, first.numel)
    right = left if second is first else dense(second).reshape(columns, first.numel)
    return matmul(left, right.T).view(first.columns, first.samples, second.columns, second.samples)


def _sides(form: Form) -> list[Sides]:
    """Return those of each use, or nothing if some use is no sum of outer products."""
    form = padded(form)
    if isinstance(form, Sum):
        parts = [_sides(part) for part in form.parts]
        return [sides for part in parts for sides in part] if all(parts) else []
    if isinstance(form, Rows):
        return [(form.indices[None], form.grads)]
    if isinstance(form, Product) and form.splits_rows:
        grads, inputs = widen(form.grads), widen(form.inputs)[None]
        return [(inputs, grads) if form.flipped else (grads, inputs)]
    if not isinstance(form, Convolution) or form.geometry.groups > 1 or form.geometry.transposed:
        return []
    # Patches that are larger than the gradients which they make would save nothing.
    if form.positions <= form.columns * form.shape[0]:
        return [(widen(form.grads_by_position()), widen(form.patches(form.inputs))[None])]
    return []


def _work(first: Sides, second: Sides) -> int:
    # An entry of a Gram matrix is written and read again, at the cost of so many products.
    traffic = 32
    sizes = [(math.prod(a.shape[:3]) * math.prod(b.shape[:3]), a, b) for a, b in zip(first, second)]
    return sum(n * (traffic + (a.shape[3] if a.ndim == b.ndim == 4 else 0)) for n, a, b in sizes)


def _by_factors(first: Sides, second: Sides, like: Tensor) -> Tensor:
    (_, samples, positions), columns = first[0].shape[:3], max(map(len, first))
    others = max(map(len, second)) * math.prod(second[0].shape[1:3])
    at_once = 16 * costs.block_numbers(like.device) // max(columns * positions * others, 1)
    blocks = []
    for part in slices(samples, at_once):
        left, right = (_gram(a[:, part], b).to(like.dtype) for a, b in zip(first, second))
        product = left * right
        is_flat = product.shape[2] == product.shape[5] == 1
        blocks.append(product[:, :, 0, :, :, 0] if is_flat else product.sum((2, 5)))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


def _gram(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner products of two sides' vectors, [V, N, T, W, M, S]."""
    if a.ndim == b.ndim == 3:
        return a[..., None, None, None] == b
    if a.ndim == 3:
        return b[..., a].permute(3, 4, 5, 0, 1, 2)
    if b.ndim == 3:
        return a[..., b]
    return matmul(a.flatten(0, 2), b.flatten(0, 2).T).view(*a.shape[:3], *b.shape[:3])


def all_inner_products(first: list[Form], second: list[Form]) -> Tensor:
    """Do the same for successive blocks of columns."""
    ours = _as_one(first)
    theirs = ours if second is first else _as_one(second)
    rows = [torch.cat([inner_products(a, b) for b in theirs], 2) for a in ours]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _as_one(blocks: list[Form]) -> list[Form]:
    first = blocks[0]
    if len(blocks) > 1 and isinstance(first, Product | Convolution | Rows):
        grads = torch.cat([block.grads for block in blocks])  # type: ignore[attr-defined]
        return [first.with_factors(grads, first.inputs, first.real)]
    return blocks
