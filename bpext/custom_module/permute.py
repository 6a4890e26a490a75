"""A transposition as a module."""

from __future__ import annotations

from torch import Tensor, nn


class Permute(nn.Module):
    """Reorders the axes to `dims`, or with `init_transpose` swaps two. Axis 0 must stay."""

    def __init__(self, *dims: int, init_transpose: bool = False) -> None:
        super().__init__()
        if (0 in dims) if init_transpose else (dims[:1] != (0,)):
            raise ValueError(f"Permute must leave the batch axis 0 in place, but got {dims}.")
        self.dims, self.init_transpose = dims, init_transpose

    def forward(self, input: Tensor) -> Tensor:
        return input.transpose(*self.dims) if self.init_transpose else input.permute(self.dims)
