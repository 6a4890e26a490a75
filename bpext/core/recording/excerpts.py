"""A few numbers of an output, which tell whether a second run has made it again."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.recording import kept

_WHOLE_OUTPUT = 2**12


def excerpt(output: Tensor) -> Tensor:
    """A small output whole, and a grid of the entries of a large one."""
    if torch_api.count_modes():  # A selective checkpoint expects these in its second run too.
        with torch_api.without_modes():
            return excerpt(output)
    output = output.detach()
    if output.numel() > _WHOLE_OUTPUT:
        output = output[tuple([slice(None, None, size // 4 + 1) for size in output.shape])]
    return output.clone()


def excerpts(outputs: list[Tensor]) -> list[Tensor]:
    """The `excerpt` of each output with a history. The norms of its rows follow a large one's."""
    found = []
    for x in outputs:
        if x.grad_fn is not None and kept.is_ordinary(x):
            found.append(excerpt(x))
            if x.numel() > _WHOLE_OUTPUT:
                found.append(torch.linalg.vector_norm(x.detach(), dim=[*range(1, x.ndim)] or None))
    return found


def agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    tolerance = torch.finfo(first.dtype).eps ** (2 / 3)
    scale = float(first.abs().nan_to_num(0, 0).max()) if first.numel() else 0
    return torch.allclose(first, second.to(first), tolerance, tolerance * scale, equal_nan=True)
