"""A few numbers of an output, which tell whether a second run has made it again."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.recording import kept

_WHOLE_OUTPUT = 2**12
_COMPARABLE = frozenset(
    [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
)


def has_excerpt(output: Tensor) -> bool:
    return output.dtype in _COMPARABLE and kept.is_ordinary(output)


def excerpt(output: Tensor) -> list[Tensor]:
    """A small output whole. Of a large one a grid of its entries, and the norms of its rows."""
    if torch_api.count_modes():  # A selective checkpoint expects these in its second run too.
        with torch_api.without_modes():
            return excerpt(output)
    output = output.detach()
    if output.numel() <= _WHOLE_OUTPUT:
        return [output.clone()]
    grid = output[tuple([slice(None, None, size // 4 + 1) for size in output.shape])]
    return [grid.clone(), row_norms(output)]


def row_norms(output: Tensor) -> Tensor:
    """Without their dtype, CUDA's autocast would widen them in the forward pass alone."""
    axes = [*range(1, output.ndim)] or None
    norms: Tensor = torch.linalg.vector_norm(output, dim=axes, dtype=output.dtype)
    return norms


def excerpts(outputs: list[Tensor]) -> list[Tensor]:
    """The `excerpt` of each output with a history, one after the other."""
    found = []
    for x in outputs:
        if x.grad_fn is not None and has_excerpt(x):
            found += excerpt(x)
    return found


def copy_of(output: Tensor) -> Tensor:
    """The whole output, where no later change in place reaches it."""
    with torch_api.without_modes():
        return output.detach().clone()


def shows(found: list[Tensor], output: Tensor) -> bool:
    """Whether these numbers begin with the `excerpt` of `output`."""
    return all(map(agree, found, excerpt(output)))


def agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    second, tolerance = second.to(first), torch.finfo(first.dtype).eps ** (2 / 3)
    # Entries that are equal, as masked ones are, say nothing about the size of rounding errors.
    differing = first[first != second].abs().nan_to_num(0, 0)
    scale = float(differing.max()) if differing.numel() else 0
    return torch.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)
