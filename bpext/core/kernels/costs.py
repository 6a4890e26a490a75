"""The cost model: every choice between algorithms for a form is made here.

Costs are counted in multiply-adds of a matrix product. A sweep over a block that is already in
cache is bound by memory traffic, and costs `SWEEP` of them for each number.
"""

from __future__ import annotations

import functools
import re

import torch

SWEEP = 8
#: Numbers in a block of explicit gradients: cache-sized on a CPU, enough to fill an accelerator.
CPU_BLOCK = 2**20
ACCELERATOR_BLOCK = 2**25


def block_numbers(device: torch.device) -> int:
    return CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK


def is_small(numbers: int, device: torch.device) -> bool:
    """Whether explicit gradients of so many numbers cost less than the calls that avoid them."""
    return numbers <= (2**16 if device.type == "cpu" else 2**20)


def may_look_at_values(device: torch.device) -> bool:
    """Whether branching on values is free; on an accelerator it would stall the stream."""
    return device.type == "cpu"


def blas_is_slow(device: torch.device) -> bool:
    """Whether PyTorch's own matrix product is well behind oneDNN's kernels.

    It calls MKL, which is the faster of the two on Intel's processors and half as fast on AMD's.
    """
    return device.type == "cpu" and _mkl_runs_on_amd()


@functools.cache
def _mkl_runs_on_amd() -> bool:
    name = str(torch.cpu.get_capabilities().get("cpu_name", ""))
    return torch.backends.mkl.is_available() and re.search("AMD|EPYC|Ryzen", name) is not None


def threads(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else 1


def product_tile(numbers: int, device: torch.device, inputs: int = 1) -> tuple[int, int]:
    """The samples and the most numbers in a tile that one batched product makes.

    Each thread gets whole samples, and on a CPU few enough numbers for its own cache. `inputs` is
    how many numbers have to be copied for a sample first.
    """
    count, block = threads(device), block_numbers(device)
    budget = count * block // 8 if device.type == "cpu" else block
    fitting = min(budget // numbers, block // inputs)
    return max(fitting // count, 1) * count, budget


def lanes_are_affordable(tile: int, device: torch.device) -> bool:
    """Keep running sums for each sample of a tile, against one that they take turns at."""
    return tile <= block_numbers(device) * (threads(device) // 8 + 1)


def plain_squares_are_likely_to_do(samples: int, device: torch.device) -> bool:
    """Try the variance as a difference, and check it. A few samples often agree by chance."""
    return may_look_at_values(device) and samples >= 16


def gram_is_cheaper(positions: int, d_in: int, d_out: int) -> bool:
    """Norms from two T x T Gram matrices, against writing and sweeping explicit gradients.

    The product that makes the explicit gradients is not counted: it also yields `.grad`.
    """
    return positions * positions * (d_in + d_out) < 3 * SWEEP * d_in * d_out


def pairwise_gram_is_cheaper(samples: int, positions: int, d_in: int, d_out: int) -> bool:
    """All inner products from NT x NT Gram matrices, against explicit gradients."""
    explicit = (positions + samples + SWEEP) * d_in * d_out
    return samples * positions * positions * (d_in + d_out) < explicit


def explicit_is_worth_keeping(gradient: int, factors: int) -> bool:
    """Keep a sample's explicit gradient for later, against its factors and a second product."""
    return gradient <= 3 * factors


def may_round(dtype: torch.dtype, work: int) -> bool:
    """Let a product of `work` multiply-adds round its result, where it has no float32 one.

    The kernel accumulates in float32 and rounds once, as autograd's own does. A small product
    gains nothing by that, and float16 could overflow.
    """
    return dtype is torch.bfloat16 and work >= 2**21


def patches_are_cheaper(positions: int, d_in: int, d_out: int, device: torch.device) -> bool:
    """Copy a convolution's patches and multiply, against the library's own kernel.

    The kernel, given one group for each sample, needs no copy of the input but rearranges its
    result. It wins if there is little to do with a copied number, or if one sample's patches
    outgrow the cache. Beside a slow product, it loses only if its result is much the larger.
    """
    if blas_is_slow(device):
        return 4 * positions <= d_out
    fits = positions * d_in <= 2 * block_numbers(device)
    return all_patches_at_once(positions, d_out) or (fits and d_out >= 2 * SWEEP)


def all_patches_at_once(positions: int, d_out: int) -> bool:
    """Copy the whole batch's patches, so that a gradient can be made a few rows at a time."""
    return 2 * positions <= d_out


def is_worth_a_kernel(rows: int, inner: int, columns: int) -> bool:
    """Whether a matrix product repays oneDNN's set-up and its copy of one operand."""
    return rows * inner * columns >= 2**21 and min(rows, inner, columns) >= 2 * SWEEP


def symmetric_strips(rows: int, width: int) -> int:
    """Into how many strips to cut a Gram matrix. Mirroring a number costs a slow, strided sweep."""
    return max(1, min(width // 256, 4)) if rows >= 128 * SWEEP else 1
