"""Branches as modules."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn


class SumModule(nn.Module):
    """Adds any number of tensors of one shape."""

    def forward(self, *inputs: Tensor) -> Tensor:
        if len({tensor.shape for tensor in inputs}) != 1:
            shapes = [list(tensor.shape) for tensor in inputs]
            raise ValueError(f"SumModule adds tensors of one shape, but got {shapes}.")
        return sum(inputs[1:], inputs[0])


class _Branches(nn.Sequential):
    _only_routes = True

    def forward(self, input: Any) -> tuple[Any, ...]:
        return tuple(module(input) for module in self)


class Parallel(nn.Module):
    """Gives its input to each module, and their results to `merge_module`, by default a sum."""

    _only_routes = True

    def __init__(
        self, *args: nn.Module | OrderedDict[str, nn.Module], merge_module: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.branch = _Branches(*args)  # type: ignore[arg-type]
        self.merge = SumModule() if merge_module is None else merge_module

    def forward(self, input: Any) -> Any:
        return self.merge(*self.branch(input))
