"""How the results of separate backward passes become the result of one pass over all samples."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.forms.batching import unstack
from bpext.core.kernels.precision import result_dtype
from bpext.errors import RuleError, UnsupportedError
from bpext.utils.overriding import defining_class, overrides

#: Takes one rank's tensors, and returns their sums over all ranks.
AddUp = Callable[[list[Tensor]], list[Tensor]]


class Part(NamedTuple):
    """One parameter's result for some of the samples, and how many these are."""

    result: Any
    samples: int


class MergeRule(ABC):
    """The way in which an extension's results are merged. No method may change its arguments.

    A subclass defines `merge`. The other methods suit tensors and numbers, also in lists, tuples
    and dicts.

    Args:
        power: Multiplying the loss by c multiplies the result by c**power. `None` says that there
            is no such law, so that every pass must run with its final factor.

    Attributes:
        obstacle: Why nothing can be merged after all, for a rule that only rescales.
        grows: The result has an entry for each sample, so the parts are merged once, at the end.
        options: Those of the extension that all ranks must agree on.
    """

    obstacle: str | None = None
    options: Any = None
    grows = is_gradient = False

    def __init__(self, power: float | None) -> None:
        self.power = power

    def of_gradients(self) -> MergeRule:
        """Mark this rule as one for a result that stays in float16 if its parameter is."""
        self.is_gradient = True
        return self

    def made_with(self, options: Any) -> MergeRule:
        """Mark this rule as one for results that fit together only under the same `options`."""
        self.options = options
        return self

    @abstractmethod
    def merge(self, parts: Sequence[Part]) -> Any:
        """Return the result of the sum of the parts' losses. A part may come from `merge`."""

    def rescale(self, result: Any, factor: float) -> Any:
        """Return the result for `factor` times the loss, in at least float32."""
        by = factor if self.power is None else factor**self.power
        return self._each(result, by, "rescale")

    def absent(self, like: Any, samples: int) -> Any:
        """Return the result for samples that missed the parameter. `like` is that of others."""
        return self._each(like, 0, "absent")

    def finish(self, result: Any, parameter: Tensor) -> Any:
        """Return the merged result as it is handed out: in the dtype of one pass's."""
        dtype = parameter.dtype if self.is_gradient else result_dtype(parameter)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        return result.to(dtype) if is_float and result.dtype is not dtype else result

    def _each(self, value: Any, factor: float, method: str) -> Any:
        if isinstance(value, Tensor):
            return scaled(value, factor)
        if type(value) in (list, tuple):
            return type(value)(self._each(item, factor, method) for item in value)
        if type(value) is dict:
            return {key: self._each(item, factor, method) for key, item in value.items()}
        if factor == 1 or value is None:
            return value
        if type(value) in (int, float):
            return value * factor if factor else type(value)()
        raise RuleError(
            f"A result holds a {type(value).__name__}, which cannot be multiplied by {factor:g}. "
            f"Define `{method}` in its merge rule, a subclass of {type(self).__name__}."
        )


class BulkRule(MergeRule):
    """A rule with shortcuts for `merge`, on many parameters' dense float tensors at once."""

    def has_shortcuts(self) -> bool:
        """Tell whether the shortcuts stand for `merge`, which a subclass may have replaced."""
        return not overrides(self, defining_class(self, "over_ranks"), "merge")

    def merge_each(self, earlier: Part, later: Part, in_place: bool) -> Sequence[Any]:
        """Merge two lists of results, if the rule does not grow.

        With `in_place`, the earlier ones may be overwritten, and the notes on the later ones.
        """
        raise NotImplementedError

    def unstacked(self, stack: Tensor) -> Sequence[Tensor]:
        """Take apart the results [L, ...] of L parameters, which have merged like one."""
        return unstack(stack)

    @abstractmethod
    def over_ranks(
        self, own: list[Tensor], counts: Sequence[int], rank: int, add_up: AddUp
    ) -> list[Tensor]:
        """Merge this rank's results with the others'. `counts` has each rank's samples."""


class Summed(BulkRule):
    """The rule for a result that is a sum over the samples."""

    def merge(self, parts: Sequence[Part]) -> Any:
        return functools.reduce(added, (part.result for part in parts))

    def merge_each(self, earlier: Part, later: Part, in_place: bool) -> Sequence[Any]:
        add = torch_api.each("add_" if in_place else "add")
        return add(earlier.result, later.result) or earlier.result

    def over_ranks(
        self, own: list[Tensor], counts: Sequence[int], rank: int, add_up: AddUp
    ) -> list[Tensor]:
        return add_up(own)


class Concatenated(BulkRule):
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

    def over_ranks(
        self, own: list[Tensor], counts: Sequence[int], rank: int, add_up: AddUp
    ) -> list[Tensor]:
        # Unlike gathering, adding up rows that are zero elsewhere takes shards of any size.
        around = sum(counts[:rank]), sum(counts[rank + 1 :])
        blanks = ([self.absent(result, count) for count in around] for result in own)
        return add_up([torch.cat([a, x, b], self.axis) for x, (a, b) in zip(own, blanks)])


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


_KIND = operator.attrgetter("layout", "dtype")
_WIDE = {(torch.strided, torch.float32), (torch.strided, torch.float64)}


def are_wide(results: Iterable[Any]) -> bool:
    """Tell whether all are dense tensors in at least float32, with no Python step for each."""
    results = list(results)
    return set(map(type, results)) <= {Tensor} and set(map(_KIND, results)) <= _WIDE


def added(first: Any, second: Any) -> Any:
    """Add two results. Tensors may be sparse, and in lists, tuples or dicts."""
    if type(first) is dict:
        return {key: added(item, second[key]) for key, item in first.items()}
    if type(first) in (list, tuple):
        return type(first)(added(a, b) for a, b in zip(first, second, strict=True))
    if not isinstance(first, Tensor):
        return first + second
    # Dense plus sparse works in this order only, and repeated indices would pile up.
    total = second + first if first.is_sparse else first + second
    return total.coalesce() if total.is_sparse else total


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Return `factor * tensor` in fresh memory and at least float32. Zero times NaN is zero."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    if factor == 0:  # The mean over a wholly masked batch is 0/0, and has no weight.
        return torch.zeros_like(tensor)
    return tensor.clone() if factor == 1 else tensor * factor
