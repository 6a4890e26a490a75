"""Compare two computations of one tensor."""

from __future__ import annotations

import torch
from torch import Tensor


def agree(found: Tensor, expected: Tensor, tolerance: float, order: float = 2) -> bool:
    """Tell whether |found - expected| <= tolerance * |expected|, in the norm of that `order`.

    Tensors of different shapes disagree, and so do tensors with a NaN.
    """
    if found.shape != expected.shape:
        return False
    if not expected.numel():
        return True
    dtype = torch.promote_types(torch.result_type(found, expected), torch.float32)
    found, expected = found.detach().to(dtype), expected.detach().to(dtype)
    error = torch.linalg.vector_norm(found - expected, order)
    return bool(error <= tolerance * torch.linalg.vector_norm(expected, order))


def repeats(first: Tensor | None, second: Tensor | None) -> bool:
    """Tell whether two runs of one kernel gave the same, although it may add in any order."""
    if first is None or second is None:
        return first is second
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    tolerance = min(64 * torch.finfo(first.dtype).eps, 0.02)
    first, second = (x.detach().to_dense().nan_to_num(0, 0, 0) for x in (first, second))
    return agree(second, first, tolerance, order=torch.inf)
