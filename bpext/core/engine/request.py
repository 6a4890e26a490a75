"""A call of autograd's engine."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Edge

#: Held while a pass sets `.grad` past the leaves' nodes. No other pass starts meanwhile.
assigning = threading.RLock()


class Attempt:
    """A pass whose extensions only look on: autograd makes every gradient, whatever befalls them.

    Attributes:
        failure: The first error of their own.
        results: What the engine has returned, or `NotImplemented` until it has.
        is_running: The engine has started and not returned, so an error is the user's.
    """

    failure: Exception | None = None
    results: Any = NotImplemented
    is_running = False

    def run(self, request: Request) -> Any:
        self.is_running = True
        self.results = request.run()
        self.is_running = False
        return self.results


class Request(NamedTuple):
    """The arguments that `backward` (which accumulates) or `autograd.grad` gave the engine.

    `autocast` restores the caller's autocast, if that was on. A pass does its own work without.
    """

    roots: tuple[Any, ...]
    grads: tuple[Tensor | None, ...]
    keep_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unreachable: bool
    accumulate: bool
    autocast: Callable[[], Any] | None
    attempt: Attempt | None = None

    def run(self) -> Any:
        """Run the engine itself."""
        with assigning:  # Wait for a pass that is setting `.grad`.
            pass
        with (self.autocast or nullcontext)():
            return torch_api.run_engine(*self[:6], accumulate_grad=self.accumulate)

    def root_grad(self, index: int, edge: Edge) -> Tensor:
        """Give the gradient that the caller has passed for a root, in the shape of `edge`."""
        grad = self.grads[index]
        return edge.zeros() if grad is None else grad.to(edge.dtype).expand(edge.shape)
