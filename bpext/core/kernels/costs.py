"""The cost model: every choice between algorithms for a form is made here.

Costs are counted in multiply-adds of a matrix product. On a CPU, a sweep over a block that is
already in cache is bound by memory traffic, and costs `SWEEP` of them for each number. The second
half of this file is about accelerators.
"""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels.needs import Need
from bpext.core.kernels.slicing import ranges

BMM, GRAM, FUSED = "bmm", "Gram matrices", "fused kernel"

SWEEP = 8
#: Numbers in a block of explicit gradients: cache-sized on a CPU, enough to fill an accelerator.
CPU_BLOCK = 2**20
ACCELERATOR_BLOCK = 2**25


def block_numbers(device: torch.device) -> int:
    return CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK


def is_small(numbers: int, device: torch.device) -> bool:
    """Tell whether so many explicit numbers cost less than the calls that avoid them."""
    return numbers <= (2**16 if device.type == "cpu" else 2**20)


@functools.cache  # A device spells out its type each time.
def may_look_at_values(device: torch.device) -> bool:
    """Tell whether branching on values is free. On an accelerator it would stall the stream."""
    return device.type == "cpu"


def blas_lags(device: torch.device) -> bool:
    """Tell whether PyTorch's own matrix product is behind oneDNN's kernels.

    It calls MKL, which is the faster of the two on Intel's processors and not on AMD's.
    """
    return device.type == "cpu" and _mkl_runs_on("AMD|EPYC|Ryzen")


def blas_is_slow(device: torch.device) -> bool:
    """Tell whether PyTorch's product is so slow that oneDNN repays a transposed copy.

    MKL leaves AMD's AVX-512 unused. That is twice as wide as AVX2 only from Zen 5 on, which is
    also the first to have this instruction.
    """
    return _mkl_runs_on("avx512_vp2intersect") and blas_lags(device)


@functools.cache
def _mkl_runs_on(pattern: str) -> bool:
    matches = re.search(pattern, torch_api.cpu_description()) is not None
    return matches and torch.backends.mkl.is_available()


def threads(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else 1


def product_tile(numbers: int, device: torch.device, inputs: int = 1) -> tuple[int, int]:
    """Return the samples and the most numbers in a tile that one batched product makes.

    Each thread gets whole samples, and on a CPU few enough numbers for its own cache. `inputs` is
    how many numbers have to be copied for a sample first. A gradient may take twice its share
    before it is cut into rows, because each range of rows packs the other factor again.
    """
    count, block = threads(device), block_numbers(device)
    share, most = count * block // 8, count * block // 4
    if device.type != "cpu":
        share = most = 2 * block
    return max(min(share // numbers, block // inputs) // count, 1) * count, most


def convolution_tile(numbers: int, factors: int, device: torch.device) -> int:
    """Count the samples for one call of the library's kernel, which on a CPU copies them all."""
    count, block = threads(device), block_numbers(device)
    fitting = 3 * block // (4 * (numbers + factors)) if device.type == "cpu" else block // numbers
    return max(fitting // count, 1) * count


def lanes_are_affordable(tile: int, device: torch.device) -> bool:
    """Tell whether each sample of a tile can have running sums of its own."""
    return tile <= block_numbers(device) * (threads(device) // 8 + 1)


def plain_squares_are_likely_to_do(samples: int, device: torch.device) -> bool:
    """Try the variance as a difference, and check it. A few samples often agree by chance."""
    return may_look_at_values(device) and samples >= 16


def gram_is_cheaper(positions: int, d_in: int, d_out: int) -> bool:
    """Compare norms from two T x T Gram matrices with sweeping explicit gradients.

    The product that makes the explicit gradients is not counted: it also yields `.grad`.
    """
    return positions * positions * (d_in + d_out) < 3 * SWEEP * d_in * d_out


def pixel_gram_is_cheaper(layer: Layer, pixels: int) -> bool:
    """Compare as `gram_is_cheaper` does, for patches whose products come from the pixels'."""
    _, _, positions, height, channels, taps, _ = layer
    grams = pixels * pixels * (channels + 6 * SWEEP) + positions * positions * height
    return grams < 3 * SWEEP * height * channels * taps


def pairwise_gram_is_cheaper(layer: Layer, device: torch.device) -> bool:
    """Compare all inner products from NT x NT Gram matrices with explicit gradients."""
    _, samples, positions, height, width, *_ = layer
    grams = samples * positions * positions * (height + width)
    card = card_of(device)
    if card is None or positions == 1:
        return grams < (positions + samples + SWEEP) * height * width
    explicit = (positions + samples * rate(card, 4, False) + 8 * BYTE) * height * width
    return has_float64(device) and grams * rate(card, 8, False) < explicit


def explicit_is_worth_keeping(layer: Layer, grads: Tensor, inputs: Tensor) -> bool:
    """Compare keeping the explicit gradients with keeping their factors and a second product."""
    columns, samples, positions, height, channels, taps, _ = layer
    size, card = grads.element_size(), card_of(grads.device)
    explicit = columns * samples * height * channels * taps * max(size, 4)
    is_faster = card is None or positions * rate(card, size, False) >= 4 * BYTE
    return is_faster and explicit <= 3 * size * (grads.numel() + inputs.numel())


def rows_worth_a_band(layer: Layer, numbers: int, device: torch.device) -> int:
    """Count the rows of padding that cost as much as one more band, with `numbers` results."""
    edges = layer.height + layer.channels
    product = min(layer.height * layer.channels, layer.positions * edges)
    calls, copy = (2**26, 4 * SWEEP) if device.type == "cpu" else (16 * LAUNCH, 8 * BYTE)
    return (calls + copy * numbers) // max(layer.columns * (product + copy * edges), 1)


def queries_go_through_layer(positions: int, queries: int, factor: Tensor) -> bool:
    """Compare running the layer with each query as its weight with making explicit gradients.

    The queries are never rounded, so only the latter multiplies in half precision.
    """
    card = card_of(factor.device)
    gain = rate(card, 4, False) if card and factor.element_size() < 4 else 1
    return 0 < queries * positions <= positions / gain + queries + 2 * SWEEP


def may_round(dtype: torch.dtype, work: int) -> bool:
    """Let a product of `work` multiply-adds round its result, where it has no float32 one.

    The kernel accumulates in float32 and rounds once, as autograd's own does. A small product
    gains nothing by that, and float16 could overflow.
    """
    return dtype is torch.bfloat16 and work >= 2**21


def patches_are_cheaper(positions: int, d_in: int, d_out: int, device: torch.device) -> bool:
    """Compare copying and multiplying a convolution's patches with the library's own kernel.

    The kernel, given one group for each sample, needs no copy of the input but rearranges its
    result. It wins if there is little to do with a copied number, or if one sample's patches
    outgrow the cache. The further the product lags behind it, the more often it wins.
    """
    if blas_is_slow(device):
        return 4 * positions <= d_out
    if blas_lags(device) and positions > 2 * d_out and d_in >= 16 * SWEEP:
        return False
    fits = positions * d_in <= 2 * block_numbers(device)
    return all_patches_at_once(positions, d_out) or (fits and d_out >= 2 * SWEEP)


def all_patches_at_once(positions: int, d_out: int) -> bool:
    """Copy the whole batch's patches, so that a gradient can be made a few rows at a time."""
    return 2 * positions <= d_out


def is_worth_a_kernel(rows: int, inner: int, columns: int) -> bool:
    """Tell whether a matrix product repays oneDNN's set-up and its copy of one operand."""
    return rows * inner * columns >= 2**21 and min(rows, inner, columns) >= 2 * SWEEP


def symmetric_strips(rows: int, width: int, device: torch.device) -> int:
    """Count the strips to cut a Gram matrix into. Mirroring costs a slow, strided sweep."""
    enough = 2**25 * threads(device) if device.type == "cpu" else 8 * LAUNCH
    if rows < 16 * SWEEP or width < 256 or rows * width * width < enough:
        return 1
    return min(max(width // 256, 3), 8)


# Accelerators. The unit is a half-precision multiply-add with the whole card at work, and the
# constants are fitted to single layers on an H200.

#: Reading or writing one byte of the card's memory.
BYTE = 90
#: One more kernel in the stream.
LAUNCH = 2**30
#: A half-precision product whose factors' rows are not aligned to 16 bytes, in aligned ones. It is
#: the ratio of the fused kernel's instructions, and cuBLAS leaves its fast kernels there too.
UNALIGNED = 3.5


class Card(NamedTuple):
    """An accelerator. Only NVIDIA's have a `capability` above (0, 0)."""

    processors: int = 1
    capability: tuple[int, int] = (0, 0)

    @property
    def is_for_servers(self) -> bool:
        """Whether it has fast float64, and 160 KiB or more of shared memory in place of 99."""
        return self.capability in ((8, 0), (9, 0), (10, 0))


class Layer(NamedTuple):
    """The sizes of gradients [height, channels, taps] that are sums over a sample's positions."""

    columns: int
    samples: int
    positions: int
    height: int
    channels: int
    taps: int = 1
    is_convolution: bool = False


class FusedPlan(NamedTuple):
    """A launch of `tiles` x `parts` programs, which takes the time of `turns` gradients' tiles."""

    high: int
    wide: int
    deep: int
    mixes_taps: bool
    warps: int
    stages: int
    tiles: int
    parts: int
    per_part: int
    turns: int


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """Describe an accelerator; `None` for a CPU."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None if device.type == "cpu" else Card()
    found = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, (found.major, found.minor))


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def rate(card: Card, itemsize: int, tf32: bool) -> float:
    """Return the cost of one multiply-add in a dtype of so many bytes."""
    if itemsize > 4:
        return 16 if card.is_for_servers else 256
    return 1 if itemsize < 4 else 2 if tf32 else 16


def blocks_beat_widening(positions: int) -> bool:
    """Compare weighting explicit float16 gradients with one product of widened factors."""
    return 15 * positions > 8 * BYTE


@functools.lru_cache(maxsize=4096)
def cheapest(
    card: Card, layer: Layer, needs: frozenset[Need], itemsize: int, copied: int, *rates: float
) -> str:
    """Name the least of `estimates`. A steady step looks the answer up."""
    found = estimates(card, layer, needs, itemsize, copied, *rates)
    return min(found, key=found.__getitem__)


def estimates(
    card: Card, layer: Layer, needs: frozenset[Need], itemsize: int, copied: int, *rates: float
) -> dict[str, float]:
    """Estimate each algorithm's cost from the `rates` of BMM, GRAM and FUSED, inf if closed."""
    columns, samples, positions, height, channels, taps, _ = layer
    (bmm_rate, gram_rate, fused_rate), centred = rates, Need.VARIANCE in needs
    gradients, numel = columns * samples, height * channels * taps
    features = gradients * positions * (height + channels)
    reading, copying = features * itemsize * BYTE, 3 * itemsize * BYTE
    is_odd = itemsize == 2 and taps == 1 and bool(height % 8 or channels % 8)
    slowdown = UNALIGNED if is_odd else 1
    product = max(gradients * positions * numel * max(bmm_rate, slowdown), reading)

    # Explicit gradients are written once in float32, and read for each statistic.
    sweeps: float = 1 + len(needs - {Need.DENSE})
    if centred and Need.TOTAL in needs:
        sweeps -= 0.5
    bmm = product + sweeps * (gradients * numel * 4 * BYTE + 1.5 * LAUNCH)
    if taps > 1:
        bmm += samples * positions * channels * taps * copying + 6 * LAUNCH

    # cuBLAS leaves its fast half-precision kernels if the result's rows are not aligned.
    narrow_rate = 8 if positions % 8 else slowdown
    multiplying = features * positions * (gram_rate if gram_rate > 1 else narrow_rate)
    gram = multiplying + samples * positions**2 * 14 * BYTE + reading + 12 * LAUNCH
    if Need.TOTAL in needs:
        gram += product
    if gram_rate > bmm_rate:  # The factors are widened first.
        gram += features * 16 * BYTE

    fused = math.inf
    if fused_rate < math.inf:
        plan = fused_plan(card, layer, itemsize, needs)
        fused_rate *= 1 if itemsize < 4 else 2  # Tensor cores transpose only half precision.
        pieces = aligned_pieces(layer, itemsize, needs)
        fused_rate *= 1 if pieces else slowdown
        one = _fused_gradient(card, layer, plan.high * plan.wide, plan.deep, centred, fused_rate)
        fused = max(plan.turns * one, reading) + 2 * LAUNCH
        if pieces:
            fused += gradients * positions * height * copying + 3 * len(pieces) * LAUNCH
        if plan.parts > 1 or taps > 1:
            fused += _merging(plan.parts, numel, centred) + (4 if centred else 1) * LAUNCH
        if Need.DENSE in needs:
            fused += gradients * numel * 4 * BYTE
        if copied:
            fused += copied * copying + LAUNCH
    return {BMM: bmm, GRAM: gram if gram_rate < math.inf else math.inf, FUSED: fused}


@functools.lru_cache(maxsize=4096)
def aligned_pieces(layer: Layer, itemsize: int, needs: frozenset[Need]) -> list[slice]:
    """Cut an odd height, such as a vocabulary of 50,257, if that repays an aligned copy."""
    columns, samples, positions, height, channels, _, is_convolution = layer
    if itemsize != 2 or is_convolution or channels % 8 or not height % 8:
        return []
    rows = columns * samples * positions
    pieces = pieces_to_copy(height, rows, ACCELERATOR_BLOCK)
    gain = rows * height * (channels * (UNALIGNED - 1) - 3 * itemsize * BYTE)
    repays = len(pieces) > 1 and gain > 3 * len(pieces) * LAUNCH
    return pieces if repays and Need.DENSE not in needs else []  # That would be held twice.


def pieces_to_copy(height: int, rows: int, block: int) -> list[slice]:
    """Cut the features of so many rows into a few blocks. Only the last has an odd number."""
    aligned = height - height % 8
    pieces = ranges(aligned, max(4 * block // max(rows, 1) // 128, 1) * 128)
    return pieces if aligned == height else [*pieces, slice(aligned, height)]


def _fused_gradient(
    card: Card, layer: Layer, area: int, deep: int, centred: bool, rate: float = 1
) -> float:
    """Estimate one gradient's tile on every processor. The pipeline restarts for each."""
    slope, restart = (1.37, 400) if centred else (1.22, 240)
    padded = math.ceil(layer.positions / deep) * deep
    return card.processors * area * (slope * rate * padded + restart)


def _merging(parts: int, numel: int, centred: bool) -> int:
    return parts * numel * (16 if centred else 8) * BYTE


@functools.lru_cache(maxsize=4096)
def fused_plan(card: Card, layer: Layer, itemsize: int, needs: frozenset[Need]) -> FusedPlan:
    """Plan a launch. What is compiled depends on the weight, and only the parts on the batch."""
    columns, samples, _, height, channels, taps, _ = layer
    mixes_taps, centred = taps > 1 and channels < 32, Need.VARIANCE in needs
    width, windows = (taps * channels, 1) if mixes_taps else (channels, taps)
    is_thin = min(height, width) <= 32
    most = 64 if is_thin or itemsize > 2 else 128
    high, wide = _side(height, most), _side(width, most if taps == 1 else 64)
    deep = 32 if itemsize > 2 or mixes_taps else 128 if is_thin else 64
    # A thread has 255 registers, for the gradient's tile and one more for each result of its size.
    results = len(needs - {Need.SQUARED_NORMS} | ({Need.TOTAL} if centred else set()))
    warps = 8 if high * wide * (1 + max(results, 1)) > 2**14 else 4
    stages = 4 if card.is_for_servers and itemsize <= 2 else 3
    tiles = math.ceil(height / high) * math.ceil(width / wide) * windows
    one, plans = _fused_gradient(card, layer, high * wide, deep, centred), []
    for power in range(min(columns * samples, 512).bit_length() + 1):
        per_part = math.ceil(columns * samples / 2**power)
        parts = math.ceil(columns * samples / per_part)
        turns = math.ceil(tiles * parts / card.processors) * per_part
        merging = _merging(parts, height * channels * taps, centred) if parts > 1 else 0
        plans.append((turns * one + merging, parts, per_part, turns))
    return FusedPlan(high, wide, deep, mixes_taps, warps, stages, tiles, *min(plans)[1:])


def _side(size: int, most: int) -> int:
    """Round `size` up to a power of two, between what tensor cores need and `most`."""
    return min(max(1 << (size - 1).bit_length(), 16), most)
