"""Derivatives of looking up rows in a table."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Memo,
    OperationDerivatives,
    OutputLayouts,
    sample_axis,
)
from bpext.core.derivatives.stock import StockDerivatives
from bpext.core.forms import Form, Rows
from bpext.core.forms.ragged import Ragged
from bpext.core.graph.fused import bag_entries
from bpext.core.graph.operations import Operation
from bpext.core.kernels.precision import wide_like
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Groups, from_owners


def lookup_form(
    cotangent: Cotangent,
    indices: Tensor,
    shape: Sequence[int],
    padding_idx: int = -1,
    scale_by_frequency: bool = False,
) -> Form:
    """Return the form of a table of `shape`, whose rows at `indices` received `cotangent`."""
    if isinstance(groups := cotangent.layout, Groups):
        owners = groups.owner_tensor(indices.shape, torch.device("cpu")).expand(indices.shape)
        layout = from_owners(groups.samples, 0, owners.flatten().tolist())
        cotangent = Cotangent(cotangent.tensor.flatten(1, indices.ndim), layout)
        indices = indices.flatten()
    if not indices.ndim:
        cotangent, indices = Cotangent(cotangent.tensor[:, :, None], None), indices[None]
    by_row, width = (*indices.shape, *[1] * (len(shape) - 1)), math.prod(shape[1:])
    layout, real = cotangent.layout, None
    if padding_idx >= 0:
        real = indices != padding_idx
        cotangent = cotangent.times(real.view(by_row))
    elif layout is not None and layout.owners is not None:
        real = torch.ones_like(indices, dtype=torch.bool)
    if scale_by_frequency:
        counts = _counts(indices, shape[0]).to(wide_like(cotangent.tensor).dtype)
        cotangent = cotangent.times(1 / counts.view(by_row))
    columns = len(cotangent.tensor)
    if indices.ndim == 1 and (runs := cotangent.uneven_runs()) is not None:
        grads = cotangent.tensor.reshape(columns, 1, len(indices), width)
        rows = Rows(grads, indices[None], shape, None if real is None else real[None])
        return Ragged((rows, runs))
    axis = 0 if layout is None else layout.axis
    places = cotangent.matching(indices, axis).flatten(1)
    real = None if real is None else cotangent.matching(real, axis).flatten(1)
    grads = cotangent.by_sample(axis).reshape(columns, *places.shape, width)
    return Rows(grads, places, shape, real)


def _counts(indices: Tensor, rows: int) -> Tensor:
    """Count each index in the whole batch, as the gradient does that the samples add up to."""
    flat = indices.flatten().long()
    return flat.new_zeros(rows).index_add_(0, flat, torch.ones_like(flat))[indices]


class EmbeddingDerivatives(StockDerivatives):
    """The derivatives of `nn.Embedding`, with all its options, and of `table[indices]`."""

    layers = (nn.Embedding,)
    kinds = ("Embedding", "Index", "IndexSelect")

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        axis = sample_axis(layouts, or_groups=op.kind == "Embedding")
        if axis == -1:
            return None
        if op.kind != "Embedding":
            return Bound(_indexed) if op.observe(_takes_rows, axis or 0) else None
        if axis == len(op.shapes[0]) - 1:
            return None
        options = op.option("padding_idx"), op.option("scale_grad_by_freq")
        return Bound(functools.partial(_embedded, *options), not op.option("sparse"))

    def _weight_jac_mat_prod(self, module: Any, g_inp: Any, g_out: Any, mat: Tensor) -> Tensor:
        """Divide autograd's product by the frequencies, which it leaves out."""
        pushed = super()._weight_jac_mat_prod(module, g_inp, g_out, mat)
        if not module.scale_grad_by_freq:
            return pushed
        return pushed / _counts(module.input0, len(module.weight))[..., None]

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > 0

    def hessian_is_zero(self, module: Any) -> bool:
        return True


def _embedded(
    padding_idx: int, rescaled: bool, op: Operation, index: int, cotangents: Cotangents, memo: Memo
) -> Form:
    shape = op.input(index).shape
    return lookup_form(cotangents[0], op.tensor("indices"), shape, padding_idx, rescaled)


def _indices_of(op: Operation) -> Sequence[Tensor]:
    if op.kind == "IndexSelect":
        return [op.tensor("index")] if op.option("dim") == 0 else []
    indices: Sequence[Tensor] = op.tensor("indices")
    return indices


def _takes_rows(op: Operation, axis: int) -> bool:
    """Tell whether the operation is `table[indices]`, with the samples in the indices."""
    found = _indices_of(op)
    return len(found) == 1 and found[0].dtype in (torch.int64, torch.int32) and found[0].ndim > axis


def _indexed(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    shape, (indices,) = op.input(index).shape, _indices_of(op)
    return lookup_form(cotangents[0], indices.to(cotangents[0].tensor.device) % shape[0], shape)


class EmbeddingBagDerivatives(OperationDerivatives):
    """The derivatives of `nn.EmbeddingBag` in the modes "sum" and "mean"."""

    layers = (nn.EmbeddingBag,)
    kinds = ("EmbeddingBag",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        is_linear = op.option("mode") < 2 and not op.option("scale_grad_by_freq")
        return Bound(_bagged) if is_linear and sample_axis(layouts) == 0 and not index else None


def _bagged(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    (grads, layout), indices = cotangents[0], op.tensor("indices")
    assert layout is not None
    count, dtype = grads.shape[1], torch.promote_types(grads.dtype, torch.float32)
    bags, real, weights = bag_entries(op, count, dtype)
    if (given := op.tensor("per_sample_weights")) is not None:
        weights = weights * given
    owners = layout.owner_tensor([count], bags.device)[bags].tolist()
    spread = Cotangent(grads[:, bags] * weights[:, None], from_owners(layout.samples, 0, owners))
    shape = op.input(index).shape
    return Rows(spread.by_sample(), spread.matching(indices), shape, spread.matching(real))
