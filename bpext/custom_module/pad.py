"""Padding as a module."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn


class Pad(nn.Module):
    """Applies `torch.nn.functional.pad`."""

    def __init__(self, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> None:
        super().__init__()
        self.pad, self.mode, self.value = pad, mode, value

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.pad(input, list(self.pad), self.mode, self.value)
