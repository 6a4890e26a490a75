"""Large matrix products, by the fastest library at hand."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core import internals
from bpext.core.forms import costs


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether the product of the last two axes should go to oneDNN.

    PyTorch's own float32 product calls MKL, which leaves half of an AMD processor unused.
    """
    return (
        costs.is_worth_a_kernel(left.shape[-2], *right.shape[-2:])
        and left.is_cpu
        and left.dtype is right.dtype is torch.float32
        and not torch.is_grad_enabled()
        and internals.onednn_is_on()
        and not internals.inside_func_transform()
    )


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply [..., K] by the matrix [K, N]."""
    rows = left.reshape(-1, left.shape[-1]) if left.numel() else left
    if rows.ndim != 2 or not suits_onednn(rows, right):
        return left @ right
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous() if right.stride(1) == 1 else right.T.contiguous().T
    return internals.onednn_linear(rows, right.T).view(*left.shape[:-1], right.shape[1])


def batched_matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply [B, M, K] by [B, K, N]. The result may or may not be written into `out`."""
    if not len(left) or not suits_onednn(left, right):
        return torch.bmm(left, right, out=out)
    if len(left) == 1:
        return matmul(left[0], right[0])[None]
    out = left.new_empty(len(left), left.shape[1], right.shape[2]) if out is None else out
    for place, one, other in zip(out, left, right):
        place.copy_(matmul(one, other))
    return out


def gram(rows: Tensor) -> Tensor:
    """Return rows^T rows. Only the blocks on and below the diagonal are multiplied."""
    width, strips = rows.shape[1], costs.symmetric_strips(*rows.shape)
    if strips == 1 or torch.is_grad_enabled():
        return matmul(rows.T, rows)
    by_feature, result = rows.T.contiguous(), rows.new_empty(width, width)
    step = -(-width // strips)
    for start in range(0, width, step):
        stop = min(start + step, width)
        strip = matmul(by_feature[:stop], by_feature[start:stop].T)
        result[:stop, start:stop] = strip
        result[start:stop, :start] = strip[:start].T
    return result
