"""What a program that serves a region is asked for, and the outputs that give it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.compiled import parts
from bpext.core.compiled.gradients import Summed, plain
from bpext.core.forms import Need
from bpext.core.kernels import costs
from bpext.core.torch_api import hint


class Request(NamedTuple):
    """What a program is to give, by the places of the gradients.

    Attributes:
        returned: Those that it gives as autograd would.
        read: Those of which it gives `needs`.
        stackable: Those that it may give in stacks [L, 1, N, *P], if they are small.
        kept: Those of which it gives the factors.
        weighs_later: Those that are read will also be added up, with weights that come later.
        weighted: Those that it adds up with its last argument, the weights [N].
    """

    returned: frozenset[int] = frozenset()
    needs: tuple[Need, ...] = ()
    read: tuple[int, ...] = ()
    stackable: frozenset[int] = frozenset()
    kept: frozenset[int] = frozenset()
    weighs_later: bool = False
    weighted: tuple[int, ...] = ()


class Compiled(NamedTuple):
    """A program. Its outputs are the graph's, the needs, the stacks, the factors and a check.

    Attributes:
        stacks: The places in each.
        kept: The place, the labels and the number of factors of each form.
        runs_again: It holds nothing for later weights, which take a second run.
    """

    run: torch_api.Program
    outputs: int
    stacks: list[list[int]]
    kept: list[tuple[int, list[Any], int]]
    has_check: bool
    runs_again: bool


def is_small(x: Summed, samples: Any) -> bool:
    """Tell whether the per-sample gradients are best handed over in a stack with others."""
    numbers = hint(samples) * hint(x.value.numel())
    is_explicit = parts.is_traced(x.uses, x.value.shape, samples)
    return is_explicit and numbers > 0 and costs.is_small(numbers, x.value.device)


class Outputs:
    """Collects the outputs of a program while it is traced.

    Args:
        request: What it is to give.
        count: The number of the backward graph's own outputs.
        held: For the places that are held for later weights, whether as explicit gradients.
    """

    def __init__(self, request: Request, count: int, held: dict[int, bool]) -> None:
        self.request, self.held = request, held
        self.gradients: list[Any] = [None] * count
        self.read: dict[int, list[Tensor]] = {}
        self.stacks: dict[Any, dict[int, Tensor]] = {}
        self.kept: list[tuple[int, list[Any], int]] = []
        self.factors: list[Tensor] = []
        self.has_check = False

    def add(self, place: int, x: Any, samples: Any) -> None:
        """Take one output of the backward graph."""
        request = self.request
        if place in request.returned:
            self.gradients[place] = plain(x)
        if place in request.read:
            self._read(place, x.as_sum(samples), samples)
        elif place in request.kept:
            self._keep(place, x.as_sum(samples), samples, place in request.stackable)

    def _read(self, place: int, x: Summed, samples: Any) -> None:
        gives_total, expands = place in self.request.returned, self.held.get(place, False)
        needs = [*self.request.needs, *[Need.TOTAL] * gives_total, *[Need.DENSE] * expands]
        found = self.read[place] = parts.read(x.uses, x.value.shape, samples, needs)
        if expands:
            each = found.pop()
            x = Summed.dense(x.value, lambda: each)
        if gives_total:
            self.gradients[place] = found.pop().to(x.value.dtype)
        if place in self.held:
            self._keep(place, x, samples, expands)

    def _keep(self, place: int, x: Summed, samples: Any, may_stack: bool) -> None:
        if may_stack and is_small(x, samples):
            each = x.explicit(samples)
            kind = tuple(map(hint, x.value.shape)), each.dtype, x.value.device
            self.stacks.setdefault(kind, {})[place] = each
            return
        own = [factor for use in x.uses for factor in use.factors]
        self.kept.append((place, [use.label() for use in x.uses], len(own)))
        self.factors += own

    def finish(self, checks: list[Tensor]) -> list[Any]:
        """List them in the order that `Compiled` describes."""
        request, self.has_check = self.request, bool(checks)
        return [
            *self.gradients,
            *(self.read[place][n] for n in range(len(request.needs)) for place in request.read),
            *(torch.stack(list(stack.values()))[:, None] for stack in self.stacks.values()),
            *self.factors,
            *([torch.stack(checks).all()] if checks else []),
        ]
