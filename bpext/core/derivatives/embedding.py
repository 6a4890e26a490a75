"""Derivatives of looking up rows in a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.derivatives.basederivatives import FormDerivatives
from bpext.core.forms import Form, Rows
from bpext.core.samples.cotangent import Cotangent


def lookup_form(
    cotangent: Cotangent,
    indices: Tensor,
    shape: Sequence[int],
    padding_idx: int | None = None,
    scale_by_frequency: bool = False,
) -> Form:
    """The form of a table of `shape`, whose rows at `indices` received `cotangent`."""
    row, padding_idx = (1,) * (len(shape) - 1), -1 if padding_idx is None else padding_idx
    real = indices != padding_idx
    if padding_idx >= 0:
        cotangent = cotangent.times(real.view(*indices.shape, *row))
    if scale_by_frequency:
        # The count is that of the whole batch, as in the gradient that the samples add up to.
        flat = indices.flatten().long()
        counts = flat.new_zeros(shape[0]).index_add_(0, flat, torch.ones_like(flat))
        dtype = torch.promote_types(cotangent.tensor.dtype, torch.float32)
        cotangent = cotangent.times(1 / counts[indices].view(*indices.shape, *row).to(dtype))
    if not indices.ndim:
        cotangent, indices = Cotangent(cotangent.tensor[:, :, None], None), indices[None]
        real = real[None]
    axis = 0 if cotangent.layout is None else cotangent.layout.axis
    places = cotangent.matching(indices, axis).flatten(1)
    size = (len(cotangent.tensor), *places.shape, math.prod(shape[1:]))
    return Rows(
        cotangent.by_sample(axis).reshape(size),
        places,
        shape,
        cotangent.matching(real, axis).flatten(1),
    )


class EmbeddingDerivatives(FormDerivatives):
    """For `nn.Embedding`, with all its options."""

    def form(self, param_str: str, module: Any, inputs: Tensor, cotangent: Cotangent) -> Form:
        shape = module.weight.shape
        padding_idx = None if module.padding_idx is None else module.padding_idx % shape[0]
        return lookup_form(cotangent, inputs, shape, padding_idx, module.scale_grad_by_freq)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > 0

    def hessian_is_zero(self, module: Any) -> bool:
        return True
