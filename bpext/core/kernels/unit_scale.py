"""Keep a linear map linear in float16, whose range is narrow at both ends."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

#: Where sums of entries near 1 overflow, the vectors are tried again at this size.
_SMALLER = 2.0**-8


def at_unit_scale(multiply: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    """Multiply each of [V, ...] with its largest entry brought near 1, by a power of two."""
    if not vectors.numel():
        return multiply(vectors)
    wide = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    largest = wide.abs().reshape(len(wide), -1).amax(1).nan_to_num(1, 1)
    sizes = largest.where(largest > 0, 1).log2().ceil().exp2().view(-1, *[1] * (wide.ndim - 1))
    found = multiply(wide / sizes)
    if not found.isfinite().all():
        found = multiply(wide / (sizes := sizes / _SMALLER))
    return (found * sizes).to(vectors.dtype)
