"""The cost model: every choice between algorithms for a form is made here.

Costs are counted in multiply-adds of a matrix product. A sweep over a block that is already in
cache is bound by memory traffic, and costs `SWEEP` of them for each number.
"""

from __future__ import annotations

import torch

SWEEP = 8
#: Numbers in a block of explicit gradients: cache-sized on a CPU, enough to fill an accelerator.
CPU_BLOCK = 2**20
ACCELERATOR_BLOCK = 2**25


def block_numbers(device: torch.device) -> int:
    return CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK


def may_look_at_values(device: torch.device) -> bool:
    """Whether branching on values is free; on an accelerator it would stall the stream."""
    return device.type == "cpu"


def samples_for_threads(device: torch.device) -> int:
    """A batched product gives each thread whole samples."""
    return torch.get_num_threads() if device.type == "cpu" else 1


def sweep_one_by_one(numbers: int, device: torch.device) -> bool:
    """Add samples to a running sum in turn, against a reduction, which costs two sweeps.

    It pays once a sample is large enough to hide the cost of a call.
    """
    return device.type == "cpu" and numbers >= 2**15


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


def total_from_blocks(positions: int) -> bool:
    """Sweep blocks that exist anyway, against one more product over all positions."""
    return positions > SWEEP


def patches_are_cheaper(positions: int, d_out: int) -> bool:
    """Copy a convolution's patches and multiply, against the library's own kernel.

    The kernel, given one group for each sample, needs no copy of the input but rearranges its
    result. So the smaller of the two, patches or gradient, is the one to move.
    """
    return 4 * positions <= d_out


def is_worth_a_kernel(rows: int, inner: int, columns: int) -> bool:
    """Whether a matrix product repays oneDNN's set-up and its copy of one operand."""
    return rows * inner * columns >= 2**21 and min(rows, inner, columns) >= 2 * SWEEP


def symmetric_strips(rows: int, width: int) -> int:
    """Into how many strips to cut a Gram matrix. Mirroring a number costs a slow, strided sweep."""
    return max(1, min(width // 128, 6)) if rows >= 128 * SWEEP else 1
