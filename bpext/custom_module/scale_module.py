"""A constant factor as a module."""

from __future__ import annotations

from torch import Tensor, nn


class ScaleModule(nn.Module):
    """Multiplies its input by the constant `weight`."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        if not isinstance(weight, float):
            raise ValueError(f"weight must be a float, such as 2.0, not {weight!r}.")
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        return input * self.weight
