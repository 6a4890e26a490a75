"""Large matrix products, by the fastest library at hand."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels import costs


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether the product of the last two axes should go to oneDNN."""
    return (
        costs.blas_is_slow(left.device)
        and costs.is_worth_a_kernel(left.shape[-2], *right.shape[-2:])
        and left.dtype is right.dtype is torch.float32
        and not torch.is_grad_enabled()
        and torch_api.onednn_is_on()
        and not torch_api.inside_func_transform()
    )


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply [..., K] by the matrix [K, N]."""
    if not costs.blas_is_slow(left.device) or not left.numel():
        return left @ right
    rows = left.reshape(-1, left.shape[-1])
    if not suits_onednn(rows, right):
        return left @ right
    return _onednn_product(rows, right).view(*left.shape[:-1], right.shape[1])


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T
    if not (right.is_contiguous() or weight.is_contiguous()):
        weight = right.contiguous().T if right.stride(1) == 1 else weight.contiguous()
    if not left.is_contiguous():
        left = left[None].contiguous()[0]  # A matrix is transposed by one thread, a batch by all.
    return torch_api.onednn_linear(left, weight)


def _one_by_one(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    products = [_onednn_product(*pair)[None] for pair in zip(left.unbind(), right.unbind())]
    return products[0] if len(products) == 1 else torch.cat(products, out=out)


def multiplier(left: Tensor, right: Tensor) -> Callable[..., Tensor]:
    """Choose a function like `torch.bmm` for batches like these. It may ignore its `out`."""
    if left.shape[2] == 1:
        return torch.mul
    return _one_by_one if len(left) and suits_onednn(left, right) else torch.bmm


def batched_matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply [B, M, K] by [B, K, N]. The result may or may not be written into `out`."""
    return multiplier(left, right)(left, right, out=out)


def gram(rows: Tensor) -> Tensor:
    """Return rows^T rows. Only the blocks on and below the diagonal are multiplied."""
    width, strips = rows.shape[1], costs.symmetric_strips(*rows.shape)
    if strips == 1 or torch.is_grad_enabled():
        return matmul(rows.T, rows)
    by_feature, result = rows.T, rows.new_empty(width, width)
    if suits_onednn(by_feature, rows):  # It would copy each strip's factors otherwise.
        by_feature = by_feature[None].contiguous()[0]
    step = -(-width // strips)
    for start in range(0, width, step):
        stop = min(start + step, width)
        strip = matmul(by_feature[:stop], by_feature[start:stop].T)
        result[:stop, start:stop] = strip
        result[None, start:stop, :start] = strip[None, :start].mT
    return result
