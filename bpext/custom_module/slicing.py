"""Slicing as a module."""

from __future__ import annotations

from torch import Tensor, nn


class Slicing(nn.Module):
    """Returns `input[slice_info]`. The first entry, for the batch axis, must be `slice(None)`."""

    def __init__(self, slice_info: tuple[slice | int, ...]) -> None:
        super().__init__()
        if slice_info[:1] != (slice(None),):
            raise ValueError(f"Slicing must start with slice(None), but got {slice_info}.")
        self.slice_info = slice_info

    def forward(self, input: Tensor) -> Tensor:
        return input[self.slice_info]
