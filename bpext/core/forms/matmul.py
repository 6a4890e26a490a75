"""Large matrix products, by the fastest library at hand."""

from __future__ import annotations

from collections.abc import Iterator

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
    return _onednn_product(rows, right).view(*left.shape[:-1], right.shape[1])


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T
    if not (right.is_contiguous() or weight.is_contiguous()):
        weight = right.contiguous().T if right.stride(1) == 1 else weight.contiguous()
    if not left.is_contiguous():
        left = left[None].contiguous()[0]  # A matrix is transposed by one thread, a batch by all.
    return internals.onednn_linear(left, weight)


def one_by_one(left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """Yield each product of a batch that `suits_onednn`, as [1, M, N]."""
    return (_onednn_product(one, other)[None] for one, other in zip(left.unbind(), right.unbind()))


def batched_matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply [B, M, K] by [B, K, N]. The result may or may not be written into `out`."""
    if not len(left) or not suits_onednn(left, right):
        return torch.bmm(left, right, out=out)
    products = list(one_by_one(left, right))
    return products[0] if len(products) == 1 else torch.cat(products, out=out)


def gram(rows: Tensor) -> Tensor:
    """Return rows^T rows. Only the blocks on and below the diagonal are multiplied."""
    width, strips = rows.shape[1], costs.symmetric_strips(*rows.shape)
    if strips == 1 or torch.is_grad_enabled():
        return matmul(rows.T, rows)
    by_feature, result = rows.T[None].contiguous()[0], rows.new_empty(width, width)
    step = -(-width // strips)
    for start in range(0, width, step):
        stop = min(start + step, width)
        strip = matmul(by_feature[:stop], by_feature[start:stop].T)
        result[:stop, start:stop] = strip
        result[None, start:stop, :start] = strip[None, :start].mT
    return result
