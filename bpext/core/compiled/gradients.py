"""What is known of a tensor in a backward graph. That graph is linear in the gradients that enter
it, so only those, and what is computed from them, need to be known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bpext.core.compiled import parts
from bpext.core.compiled.parts import DENSE, Part
from bpext.core.kernels.precision import widen
from bpext.core.torch_api import Operator, Schema


class Call(NamedTuple):
    """An operation that gradients go into. `out` is its result, as autograd computes that."""

    operator: Operator
    schema: Schema
    args: Any
    kwargs: dict[str, Any]
    out: Any

    @property
    def name(self) -> str:
        return self.schema.name


@dataclass(eq=False)
class Gradient:
    """A tensor that is computed from the gradients. `value` is what autograd computes."""

    value: Any


@dataclass(eq=False)
class Sampled(Gradient):
    """Each slice along `axis` belongs to one sample.

    Attributes:
        outer: How often all samples recur along the axis, each with a run of slices.
        owners: The sample of each slice or -1, if an index has moved them. It overrules `outer`.
    """

    axis: int
    outer: Any = 1
    owners: Tensor | None = None

    def moved(self, value: Tensor, axis: int) -> Sampled:
        return Sampled(value, axis, self.outer, self.owners)

    def owner_tensor(self, samples: Any) -> Tensor:
        if self.owners is not None:
            return self.owners
        size = self.value.shape[self.axis]
        run = size // (self.outer * samples)
        return torch.arange(size, device=self.value.device) // run % samples

    def split(self, x: Tensor, axis: int, samples: Any) -> Tensor:
        """Arrange `x`, whose `axis` runs with ours, as [N, K, *other axes]. There are no owners."""
        x = x.movedim(axis, 0)
        x = x.reshape(self.outer, samples, x.shape[0] // (self.outer * samples), *x.shape[1:])
        return x.transpose(0, 1).flatten(1, 2)

    def summed(self, samples: Any, axes: list[int]) -> Tensor:
        """Add up each sample's slices, and these other axes, to [N, *the rest]."""
        others = [axis + (axis < self.axis) for axis in axes if axis != self.axis]
        x = widen(self.value)
        if self.owners is None:
            return self.split(x, self.axis, samples).sum([1, *(axis + 1 for axis in others)])
        x = x.movedim(self.axis, 0)
        x = x.sum(others) if others else x
        return x.new_zeros(samples + 1, *x.shape[1:]).index_add(0, self.owners + 1, x)[1:]

    def as_sum(self, samples: Any) -> Summed:
        """Take the tensor for a shared one, of which each sample reaches only its own slices."""

        def make() -> Tensor:
            rank = self.value.ndim
            owners = self.owner_tensor(samples).reshape(-1, *[1] * (rank - self.axis - 1))
            numbers = torch.arange(samples, device=owners.device).reshape(-1, *[1] * rank)
            return torch.where(owners == numbers, self.value, 0)

        return Summed.dense(self.value, make)


@dataclass(eq=False)
class Summed(Gradient):
    """The sum over the samples of a shared tensor's gradients.

    Attributes:
        make: Gives its uses. Few sums reach a parameter, so they are made on demand.
        is_bias: It is the plain sum of the gradient at a linear layer or a convolution.
    """

    make: Callable[[], list[Part]]
    is_bias: bool = False

    @staticmethod
    def dense(value: Tensor, make: Callable[[], Tensor]) -> Summed:
        """Return the sum of the explicit gradients [N, *P] that `make` gives."""
        return Summed(value, lambda: [Part(DENSE, [make()])])

    def as_sum(self, samples: Any) -> Summed:
        return self

    @functools.cached_property
    def uses(self) -> list[Part]:
        return self.make()

    def explicit(self, samples: Any) -> Tensor:
        return parts.explicit(self.uses, self.value.shape, samples)


@dataclass(eq=False)
class Loose(Gradient):
    """A gradient from a loss that has met no anchor yet, so that its samples are not stated.

    Attributes:
        fitting: The layouts under which nothing has mixed samples so far; `None` for all. Each
            has the layouts that it takes for granted at the sources.
        source: Stands for the gradient from which this one was computed number by number. All
            such have one layout, which the terms of a loss on pairs of samples contradict.
    """

    fitting: dict[tuple[int, Any], dict[object, Any]] | None = None
    source: object = field(default_factory=object)


@dataclass(eq=False)
class Lost(Gradient):
    """A gradient that could not be followed. That matters only if a wanted one depends on it."""

    cause: Exception


def plain(tree: Any) -> Any:
    """Replace each `Gradient` among an operation's arguments by its tensor."""
    return pytree.tree_map_only(Gradient, lambda x: x.value, tree)
