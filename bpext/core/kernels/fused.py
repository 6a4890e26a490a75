"""The seam to the CUDA back end: which algorithm serves a layer, and the launch of the fused one.

Triton is imported at the first launch. `BPEXT_TRITON=0` in the environment keeps it out.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Sequence, Set
from typing import Any, TypeVar

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels import costs, grams, memory
from bpext.core.kernels.matmul import stays_narrow
from bpext.core.kernels.needs import Need, Summary, of_all_rows
from bpext.core.kernels.precision import wide_like, widen
from bpext.core.kernels.slicing import Axis
from bpext.errors import KernelWarning, ResultTooLargeError, warn

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OF_COLUMNS = frozenset({Need.DENSE, Need.SUM_OF_SQUARES})
_OF_GRADIENTS = _OF_COLUMNS | {Need.TOTAL, Need.SQUARED_NORMS, Need.VARIANCE}
#: The kernel counts a sample's positions, and the pairs of sample and column, in 32 bits.
MOST_COUNTED = 2**30
_POOLED_AT_ONCE = 256
_NORM_TILE = 64, 128
#: One program adds up a sample's Gram matrices. Longer ones are worth a reduction of torch's.
_LONGEST_GRAM = 256
_GRAM_BLOCK = 4096
_Result = TypeVar("_Result")

_NO_AXES: tuple[int, ...] = (*Axis(), *Axis(), *Axis())

_has_failed = False


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def takes(factor: Tensor) -> bool:
    """Tell whether the Triton kernels take this factor. They have no derivative."""
    card = costs.card_of(factor.device)
    return (
        card is not None
        and card.capability >= (8, 0)
        and factor.dtype in _DTYPES
        and not (_has_failed or torch.is_grad_enabled() or torch_api.inside_func_transform())
        and os.environ.get("BPEXT_TRITON") != "0"
        and _is_installed()
    )


def choose(layer: costs.Layer, needs: Set[Need], factor: Tensor, copied: int = 0) -> str:
    """Name the cheapest way to `needs` that is open to factors of this dtype and device.

    `copied` counts the numbers in factors whose features are not innermost in memory.
    """
    device, size = factor.device, factor.element_size()
    has_grams = needs - {Need.TOTAL} == {Need.SQUARED_NORMS}
    card = costs.card_of(device)
    if card is None:
        cheaper = has_grams and costs.gram_is_cheaper(layer.positions, layer.channels, layer.height)
        return costs.GRAM if cheaper else costs.BMM
    native = size < 4 and stays_narrow(factor, layer.positions * layer.height * layer.channels)
    rate = costs.rate(card, size if native else max(size, 4), torch_api.allows_tf32(False))
    fused = gram = math.inf
    if takes(factor) and _fits(layer, needs):
        fused = costs.rate(card, size, _uses_tf32(factor, layer.is_convolution))
    if has_grams and layer.taps == 1 and costs.has_float64(device):
        # Only the fused kernel can compute cancelled norms again without a look at them.
        gram = rate if size < 4 and fused < math.inf else costs.rate(card, 8, False)
    return costs.cheapest(card, layer, frozenset(needs), size, copied, rate, gram, fused)


def _fits(layer: costs.Layer, needs: Set[Need]) -> bool:
    counts = layer.positions, layer.columns * layer.samples, layer.height, layer.channels
    served = _OF_GRADIENTS if layer.columns == 1 else _OF_COLUMNS
    return needs <= served and min(counts) > 0 and max(counts) < MOST_COUNTED


def _uses_tf32(factor: Tensor, is_convolution: bool) -> bool:
    return factor.dtype is torch.float32 and torch_api.allows_tf32(is_convolution)


def reduce_product(
    layer: costs.Layer,
    needs: Set[Need],
    left: Tensor,
    right: Tensor,
    shape: Sequence[int],
    axes: Sequence[Axis] = (),
    known: Tensor | None = None,
) -> Summary | None:
    """Read `needs` off the products of two factors, or return `None` if Triton has failed.

    Args:
        layer: Their sizes.
        needs: Those for which `choose` has named this kernel.
        left: [V or 1, N, *positions, height].
        right: [V or 1, N, *pixels, channels].
        shape: That of one gradient, a view of [height, channels, taps].
        axes: For a convolution: the positions and pixels are [images, *axes].
        known: [N], squared norms that are passed on. Only those that are negative are computed.
    """
    pieces = costs.aligned_pieces(layer, left.element_size(), frozenset(needs))
    if pieces and known is None:
        return _attempt(_launch_in_pieces, left, right, layer, needs, tuple(shape), pieces)
    return _attempt(_launch, left, right, layer, needs, tuple(shape), axes, known)


def _launch_in_pieces(
    left: Tensor,
    right: Tensor,
    layer: costs.Layer,
    needs: Set[Need],
    shape: tuple[int, ...],
    pieces: Sequence[slice],
) -> Summary:
    """Copy a factor of odd width piece by piece, into rows that can be loaded 16 bytes at once."""
    parts = []
    for piece in pieces:
        own = layer._replace(height=piece.stop - piece.start)
        size = own.height, layer.channels
        parts.append(_launch(left[..., piece].contiguous(), right, own, needs, size, (), None))
    return of_all_rows(parts, shape)


def _attempt(launch: Callable[..., _Result], first: Tensor, *rest: Any) -> _Result | None:
    global _has_failed
    if _has_failed:
        return None
    try:
        with torch.cuda.device_of(first):  # Triton takes the current device and its stream.
            return launch(first, *rest)
    except (torch.OutOfMemoryError, ResultTooLargeError):
        raise
    except Exception as error:  # No C compiler, an unknown card, too little shared memory...
        _has_failed = True
        warn(
            KernelWarning,
            f"bpext's Triton kernel failed on {first.device}, so torch.bmm serves from now on. The "
            "results are the same, and a step may be slower. Set BPEXT_TRITON=0 in the environment "
            f"to skip the attempt. The cause: {type(error).__name__}: {str(error)[-500:]}",
        )
        return None


def _launch(
    left: Tensor,
    right: Tensor,
    layer: costs.Layer,
    needs: Set[Need],
    shape: tuple[int, ...],
    axes: Sequence[Axis],
    known: Tensor | None,
) -> Summary:
    from bpext.core.kernels import triton_kernels

    columns, samples, positions, height, channels, taps, _ = layer
    like, centred = wide_like(left), Need.VARIANCE in needs
    card = costs.card_of(left.device)
    assert card is not None
    plan = costs.fused_plan(card, layer, left.element_size(), frozenset(needs))
    window, axis_count = _NO_AXES, len(axes)
    if axes:
        window = (*(number for axis in reversed(axes) for number in axis), *_NO_AXES)[:18]
        axis_count = axis_count if left.shape[2] == 1 else 4

    found: Summary = {}
    dense = norms = sums = squares = None
    is_final = plan.parts == 1 and taps == 1
    partial = shape if is_final else (plan.parts, height, taps, channels)
    if Need.DENSE in needs:
        dense = found[Need.DENSE] = memory.allocate((columns, samples, *shape), like)
    if Need.SQUARED_NORMS in needs:
        norms = like.new_empty(samples, plan.tiles * (plan.high if known is None else 1))
    if centred or Need.TOTAL in needs:
        sums = like.new_empty(partial)
    if centred or Need.SUM_OF_SQUARES in needs:
        squares = like.new_empty(partial)
    (left, left_layout), (right, right_layout) = _operand(left), _operand(right)
    triton_kernels.sweep[plan.tiles, plan.parts](
        left, right, known, dense, norms, sums, squares,
        columns, samples, plan.per_part, positions, *left_layout, *right_layout, *window,
        axis_count, centred, _uses_tf32(left, layer.is_convolution),
        plan.high, plan.wide, plan.deep, plan.mixes_taps,
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip

    if is_final or (sums is None and squares is None):
        norms = None if norms is None else norms.sum(1)
    else:
        sums, squares, norms = _pooled(sums, squares, norms, layer, plan, shape, centred)
    second = Need.VARIANCE if centred else Need.SUM_OF_SQUARES
    made = {Need.SQUARED_NORMS: norms, Need.TOTAL: sums, second: squares}
    found |= {need: value for need, value in made.items() if value is not None}
    if centred and Need.SUM_OF_SQUARES in needs:
        total, variance = found[Need.TOTAL], found[Need.VARIANCE]
        found[Need.SUM_OF_SQUARES] = (variance * samples).addcmul_(total, total / samples)
    return found


def _pooled(
    sums: Tensor | None,
    squares: Tensor | None,
    norms: Tensor | None,
    layer: costs.Layer,
    plan: costs.FusedPlan,
    shape: tuple[int, ...],
    centred: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Merge all that a sweep has left in parts, in one launch."""
    from bpext.core.kernels import triton_kernels

    samples, pieces = (0, 0) if norms is None else norms.shape
    total, spread = (None if x is None else x.new_empty(shape) for x in (sums, squares))
    squared_norms = None if norms is None else norms.new_empty(samples)
    numel = math.prod(shape)
    triton_kernels.pool[(samples + math.ceil(numel / _POOLED_AT_ONCE),)](
        sums, squares, norms, total, spread, squared_norms,
        layer.columns * layer.samples, plan.per_part, samples, pieces, numel, layer.channels,
        layer.taps, centred, _POOLED_AT_ONCE,
    )  # fmt: skip
    return total, spread, squared_norms


def _operand(factor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return [V, N, T, features], and its width and strides in a unit of up to 16 bytes."""
    # Loads along any other axis would be aligned for some lengths only, and never under a window.
    factor = (factor if factor.stride(-1) == 1 else factor.contiguous()).resolve_neg()
    factor = factor.flatten(2, -2) if factor.ndim > 4 else factor
    *sizes, width = factor.shape
    v, n, t = (stride if size > 1 else 0 for size, stride in zip(sizes, factor.stride()))
    unit = math.gcd(16 // factor.element_size(), width, v, n, t)
    return factor, (width // unit, v // unit, n // unit, t // unit, unit)


def gram_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return squared norms from the factors' Gram matrices, and -1 for those that are lost."""
    samples, positions, _ = left.shape
    fits = samples * positions**2 <= costs.block_numbers(left.device)
    if fits and positions <= _LONGEST_GRAM:
        found = _attempt(_launch_gram, grams.pairs_of(left), grams.pairs_of(right))
        if found is not None:
            return found
    norms, lost = grams.squared_norms(left, right)
    return norms.masked_fill_(lost, -1)


def _launch_gram(first: Tensor, second: Tensor) -> Tensor:
    from bpext.core.kernels import triton_kernels

    samples, positions, _ = first.shape
    norms = first.new_empty(samples)
    triton_kernels.gram_norms[(samples,)](
        first.contiguous(), second.contiguous(), norms, positions, grams.CANCELLED, _GRAM_BLOCK,
        num_warps=8,
    )  # fmt: skip
    return norms


def layer_norm_sums(
    grads: Tensor, inputs: Tensor, mean: Tensor | None, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients [V, N, D] of a layer norm's weight and bias, in at least float32.

    Args:
        grads: [V, N, T, D].
        inputs: [N, T, D].
        mean: [N, T], or `None` for an RMS norm. Like `rstd`, it counts as a constant.
        rstd: [N, T], the reciprocal deviations.
    """
    fits = inputs.dtype in _DTYPES and grads.numel() > 0
    if takes(grads) and fits and (found := _attempt(_launch_norm, grads, inputs, mean, rstd)):
        return found
    centred = inputs if mean is None else inputs - widen(mean)[..., None]
    weighted = grads * (centred * widen(rstd)[..., None])
    return weighted.sum(2), grads.sum(2, dtype=weighted.dtype)


def _launch_norm(
    grads: Tensor, inputs: Tensor, mean: Tensor | None, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    from bpext.core.kernels import triton_kernels

    (columns, samples, positions, width), (high, wide) = grads.shape, _NORM_TILE
    chunks = -(-positions // high)
    sums = wide_like(grads).new_empty(columns, samples, chunks, 2, width)
    (grads, grads_layout), (inputs, inputs_layout) = _operand(grads), _operand(inputs[None])
    triton_kernels.layer_norm_sums[(columns * samples * chunks * -(-width // wide),)](
        grads, inputs, mean if mean is None else mean.contiguous(), rstd.contiguous(), sums,
        samples, positions, *grads_layout, *inputs_layout[2:], high, wide,
    )  # fmt: skip
    weight, bias = sums.sum(2).unbind(2)
    return weight, bias
