"""Indexing a tuple as a module."""

from __future__ import annotations

from typing import Any

from torch import nn


class ReduceTuple(nn.Module):
    """Returns element `index` of its input, such as the output sequence of an RNN."""

    _only_routes = True

    def __init__(self, index: int = 0) -> None:
        super().__init__()
        self.index = index

    def forward(self, input: tuple[Any, ...]) -> Any:
        return input[self.index]
