"""How the results of separate backward passes become the result of one pass over all samples."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.kernels.precision import result_dtype
from bpext.errors import UnsupportedError


class Part(NamedTuple):
    """One parameter's result for some of the samples, and how many these are."""

    result: Any
    samples: int


class MergeRule(ABC):
    """What `BackpropExtension.merge_rule` returns. No method may change its arguments.

    A subclass defines `merge`. The other methods suit a result that is one tensor.

    Args:
        power: Multiplying the loss by c multiplies the result by c**power. `None` says that there
            is no such law, so that every pass must run with its final factor.

    Attributes:
        obstacle: Why nothing can be merged after all, for a rule that only rescales.
        grows: The result has an entry for each sample, so the parts are merged once, at the end.
    """

    obstacle: str | None = None
    grows = is_gradient = False

    def __init__(self, power: float | None) -> None:
        self.power = power

    def of_gradients(self) -> MergeRule:
        """This rule, for a result that stays in float16 if its parameter is."""
        self.is_gradient = True
        return self

    @abstractmethod
    def merge(self, parts: Sequence[Part]) -> Any:
        """The result of the sum of the parts' losses. A part may itself come from `merge`."""

    def rescale(self, result: Any, factor: float) -> Any:
        """The result for `factor` times the loss, in at least float32."""
        return scaled(result, factor if self.power is None else factor**self.power)

    def absent(self, like: Any, samples: int) -> Any:
        """The result for samples that never reached the parameter. `like` is that of others."""
        return torch.zeros_like(like)

    def finish(self, result: Any, parameter: Tensor) -> Any:
        """The merged result as it is handed out: in the dtype that one pass gives it."""
        dtype = parameter.dtype if self.is_gradient else result_dtype(parameter)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        return result.to(dtype) if is_float else result


class Summed(MergeRule):
    """The rule for a result that is a sum over the samples."""

    def merge(self, parts: Sequence[Part]) -> Tensor:
        return functools.reduce(added, (part.result for part in parts))


class Concatenated(MergeRule):
    """The rule for a result that has one entry for each sample, along `axis`."""

    grows = True

    def __init__(self, power: float | None, axis: int = 0) -> None:
        super().__init__(power)
        self.axis = axis

    def merge(self, parts: Sequence[Part]) -> Tensor:
        return torch.cat([part.result for part in parts], self.axis)

    def absent(self, like: Tensor, samples: int) -> Tensor:
        shape = list(like.shape)
        shape[self.axis] = samples
        return like.new_zeros(()).expand(shape)


class Unmergeable(MergeRule):
    """The rule for a result that follows the loss's factor, but cannot be merged.

    Args:
        power: As for `MergeRule`.
        obstacle: The cause and the way out, for the error message.
    """

    def __init__(self, power: float | None, obstacle: str) -> None:
        super().__init__(power)
        self.obstacle = obstacle

    def merge(self, parts: Sequence[Part]) -> Any:
        raise UnsupportedError(self.obstacle)


def added(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two tensors, either of which may be sparse."""
    # Dense plus sparse works in this order only, and repeated indices would pile up.
    total = second + first if first.is_sparse else first + second
    return total.coalesce() if total.is_sparse else total


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """`factor * tensor` in fresh memory and at least float32. Zero times NaN is zero here."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    if factor == 0:  # The mean over a wholly masked batch is 0/0, and has no weight.
        return torch.zeros_like(tensor)
    return tensor.clone() if factor == 1 else tensor * factor
