"""Large matrix products, by the fastest library at hand."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels import costs
from bpext.core.kernels.precision import widen
from bpext.core.kernels.slicing import ranges, slices


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Tell whether the product of the last two axes should go to oneDNN."""
    # Where the two are close, only many rows repay oneDNN's copy of the other factor.
    is_ready = left.ndim == 2 and left.shape[0] >= 64 * costs.SWEEP and left.is_contiguous()
    return (
        costs.blas_lags(left.device)
        and (is_ready or costs.blas_is_slow(left.device))
        and costs.is_worth_a_kernel(left.shape[-2], *right.shape[-2:])
        and left.dtype is right.dtype is torch.float32
        and not torch.is_grad_enabled()
        and torch_api.onednn_is_on()
        and not torch_api.inside_func_transform()
    )


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply [..., K] by the matrix [K, N], in their own dtype."""
    if not costs.blas_lags(left.device) or not left.numel():
        return left @ right
    rows = left if left.ndim == 2 else left.reshape(-1, left.shape[-1])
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


def _widened(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return batched_matmul(left.float(), right.float(), out)


def _rounded(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    product = torch.bmm(left, right)
    return product.float() if out is None else out.copy_(product)


def multiplier(left: Tensor, right: Tensor, exact: bool = False) -> Callable[..., Tensor]:
    """Choose `batched_matmul`'s function for batches like these."""
    count, rows, inner = left.shape
    if left.element_size() < 4:
        if inner > 1 and torch_api.has_wide_product(left):
            return torch_api.wide_bmm
        rounds = inner > 1 and costs.may_round(left.dtype, rows * inner * right.shape[2])
        return _rounded if rounds and not exact else _widened
    if inner == 1:
        return torch.mul
    return _one_by_one if count and suits_onednn(left, right) else torch.bmm


def batched_matmul(
    left: Tensor, right: Tensor, out: Tensor | None = None, exact: bool = False
) -> Tensor:
    """Multiply [B, M, K] by [B, K, N], in at least float32. It may or may not use `out`.

    With `exact`, the result has never been in half precision.
    """
    return multiplier(left, right, exact)(left, right, out=out)


def stays_narrow(factor: Tensor, work: int) -> bool:
    """Tell whether `contract` multiplies this half-precision factor as it is."""
    return torch_api.has_wide_product(factor) or costs.may_round(factor.dtype, work)


def contract(left: Tensor, right: Tensor, exact: bool = False) -> Tensor:
    """Return left^T right for [K, M] and [K, N], with the precision of `batched_matmul`."""
    if left.element_size() >= 4 and right.element_size() >= 4:
        return matmul(left.T, right)
    if left.dtype is right.dtype:
        if torch_api.has_wide_product(left):
            return torch_api.wide_bmm(left.T, right)
        if not exact and costs.may_round(left.dtype, left.numel() * right.shape[1]):
            return (left.T @ right).float()
    return add_up(matmul(widen(left[part]).T, widen(right[part])) for part in _tiles(left, right))


def signed_sums(factor: Tensor, signs: Tensor) -> Tensor:
    """Multiply [..., K] by a matrix of 0, 1 and -1, with the precision of `contract`."""
    rows = factor.flatten(0, -2)
    return contract(rows.T, signs.to(rows)).view(*factor.shape[:-1], signs.shape[1])


def _tiles(left: Tensor, right: Tensor) -> list[slice]:
    """Cut the rows into tiles to widen: a few blocks, or as many numbers as their product."""
    (count, height), width = left.shape, right.shape[1]
    budget = max(4 * costs.block_numbers(left.device), height * width)
    return slices(max(count, 1), budget // max(height + width, 1))


def add_up(parts: Iterable[Tensor]) -> Tensor:
    """Add up fresh tensors, of which only two are alive at a time."""
    remaining = iter(parts)
    total = next(remaining)
    for part in remaining:
        total = total + part if torch.is_grad_enabled() else total.add_(part)
    return total


def gram(rows: Tensor) -> Tensor:
    """Return rows^T rows, never rounded. Only the blocks up to the diagonal are multiplied."""
    if rows.element_size() < 4:
        if torch_api.has_wide_product(rows):
            return torch_api.wide_bmm(rows.T, rows)
        return add_up(gram(rows[part].float()) for part in _tiles(rows, rows))
    count, width = rows.shape
    strips = costs.symmetric_strips(count, width, rows.device)
    if strips == 1 or torch.is_grad_enabled():
        return matmul(rows.T, rows)
    by_feature, result = rows.T, rows.new_empty(width, width)
    if by_onednn := costs.blas_is_slow(rows.device) and suits_onednn(by_feature, rows):
        by_feature = by_feature[None].contiguous()[0]  # It would copy each strip's factors.
    for part in ranges(width, -(-width // (16 * strips)) * 16):
        strip = result[: part.stop, part]
        if by_onednn:
            strip.copy_(matmul(by_feature[: part.stop], by_feature[part].T))
        else:
            torch.mm(by_feature[: part.stop], rows[:, part], out=strip)
        result[None, part, : part.start] = strip[None, : part.start].mT
    return result


def add_gram(total: Tensor, rows: Tensor, factor: float) -> None:
    """Add `factor` rows^T rows to a running sum, which is whole only after `mirror`."""
    if rows.dtype is not total.dtype or costs.blas_is_slow(rows.device):
        total.add_(gram(rows), alpha=factor)
    elif costs.symmetric_strips(len(rows), len(total), rows.device) == 1:
        total.addmm_(rows.T, rows, alpha=factor)
    else:
        for part in _strips(len(total)):
            total[: part.stop, part].addmm_(rows[:, : part.stop].T, rows[:, part], alpha=factor)


def mirror(total: Tensor) -> None:
    """Fill in what `add_gram` has left out below the diagonal."""
    for part in _strips(len(total))[1:]:
        total[None, part, : part.start] = total[None, : part.start, part].mT


def _strips(width: int) -> list[slice]:
    return ranges(width, max(-(-width // 128) * 16, 128))
