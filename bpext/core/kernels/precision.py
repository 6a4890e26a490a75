"""Factors keep the dtype of the step. Whatever is added up is in at least float32."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least float32, in which all sums are taken."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def result_dtype(parameter: Tensor) -> torch.dtype:
    """Return the dtype of a result made of squares. Float16 squares only 2e-4 to 256."""
    return torch.float32 if parameter.dtype is torch.float16 else parameter.dtype


def wide_like(tensor: Tensor) -> Tensor:
    """Return any tensor with the dtype and device of `widen(tensor)`."""
    return _no_floats(tensor.device) if tensor.element_size() < 4 else tensor


@functools.cache
def _no_floats(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return both in the narrowest dtype that holds either."""
    if first.dtype is second.dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def scaled(factor: Tensor, weights: Tensor, narrow: bool) -> Tensor:
    """Return weights[n] * factor[n]. With `narrow`, bfloat16 stays so.

    The weights are never rounded, which would bias a whole sample. Float16 is widened, because a
    clipping factor would push it below its range.
    """
    weights = weights.to(wide_like(factor)).view(-1, *[1] * (factor.ndim - 1))
    if not narrow or factor.dtype is not torch.bfloat16:
        return factor * weights
    if torch.is_grad_enabled():
        return (factor * weights).bfloat16()
    return torch.mul(factor, weights, out=torch.empty_like(factor))
