"""The interface of a form, and the form that simply holds every number."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Set

import torch
from torch import Tensor

from bpext.core.kernels import costs
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.moments import squared_norms, sum_of_squares
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.precision import wide_like, widen
from bpext.core.kernels.slicing import ALL, ranges, slices


def stack(columns: Sequence[Tensor]) -> Tensor:
    """Stack columns, with no copy of a single one."""
    return columns[0][None] if len(columns) == 1 else torch.stack(list(columns))


def methods_of(parts: Iterable[Form]) -> str:
    """Name each algorithm that the parts of a form have last used, once."""
    names = (name for part in parts for name in part.last_method.split(" and "))
    return " and ".join(dict.fromkeys(names))


class Form(ABC):
    """The gradients of one tensor of shape `shape`, for each of `columns` and `samples`.

    Attributes:
        like: Any tensor with the device of the results, and their dtype: at least float32.
        splits_rows: Whether `block` can compute a range of the first axis alone.
        last_method: The name of the algorithm that `summarize` has last used, for `explain`.
    """

    splits_rows = False
    last_method = "explicit gradients"

    def __init__(self, columns: int, samples: int, shape: Sequence[int], like: Tensor) -> None:
        self.columns, self.samples, self.like = columns, samples, like
        self.shape = tuple(shape)
        self.numel = math.prod(shape)

    @abstractmethod
    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        """Return g[column, samples, rows], which the caller must not change.

        `out` is contiguous memory of the result's shape, which a form may use or ignore.
        """

    def explicit(self) -> Tensor:
        """Return all gradients, [V, N, *P], in few calls and for reading only.

        They have never been rounded to half precision, and are differentiable in grad mode.
        """
        return stack([self.block(column, ALL) for column in range(self.columns)])

    def tile_size(self) -> tuple[int, int]:
        """Return how many samples are best made at once, and how many numbers at most."""
        budget = costs.block_numbers(self.like.device)
        return max(budget // self.numel, 1), budget

    def places(self, at_once: int) -> list[tuple[int, slice]]:
        """List each tile's column and samples: every column of one range, then the next range."""
        return [(c, part) for part in ranges(self.samples, at_once) for c in range(self.columns)]

    def tiles(self, at_once: int, rows: slice, outs: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield `block` for each of `places`.

        `outs` has the `out` of each. A form overrides this to prepare its factors only once.
        """
        for (column, samples), out in zip(self.places(at_once), outs):
            yield self.block(column, samples, rows, out)

    @abstractmethod
    def select(self, samples: Tensor) -> Form:
        """Return the form of the samples with these indices."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        """Return the sum of weights[n] * g[n] for the first column, in fresh memory."""

    def sum_as_made(self, weights: Tensor) -> Tensor:
        """Return `weighted_sum`, in half precision and any strides if a kernel makes it so."""
        return self.weighted_sum(weights)

    def dots_with(self, queries: Tensor) -> Tensor:
        """Return [N, Q]: the inner products of g[n] with `queries` [Q, *P] of `like`'s dtype."""
        columns = queries.reshape(len(queries), self.numel).T
        # Each block reads all the queries, so it may be as large as they are.
        return torch.cat([matmul(x, columns) for x in self._flat_blocks(len(queries))])

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        """Return [N, A, B]: left^T g[n] right, for [H, A] and [W, B], and g[n] seen as [H, W].

        H is the size of some leading axes. The entries are 0, 1 and -1, which any dtype holds.
        """
        left, right = left.to(self.like), right.to(self.like)
        matrices = (x.unflatten(1, (len(left), len(right))) for x in self._flat_blocks(1))
        return torch.cat([left.T @ (x @ right) for x in matrices])

    def _flat_blocks(self, least: int) -> Iterator[Tensor]:
        for part in slices(self.samples, max(self.tile_size()[0], least)):
            yield self.block(0, part).reshape(-1, self.numel)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        """Return those of `needs` that this form has a cheaper way to than explicit blocks."""
        return {}

    def is_worth_expanding(self) -> bool:
        """Tell whether a later `weighted_sum` is better taken of the explicit gradients."""
        return False

    def reshaped(self, shape: Sequence[int]) -> Form | None:
        """Return the same numbers in another shape, if the structure survives that."""
        return self if tuple(shape) == self.shape else None

    def permuted(self, order: Sequence[int]) -> Form | None:
        """Return the form with its axes in `order`, if the structure survives that."""
        moved = [axis for axis in order if self.shape[axis] != 1]
        return self.reshaped([self.shape[a] for a in order]) if moved == sorted(moved) else None


class LayerForm(Form):
    """A form that holds a layer's output gradients [V, N, T, ...] and inputs [N, T, ...].

    Attributes:
        real: [N, positions], false where there is only padding. `None` if there is none.
    """

    grads: Tensor
    inputs: Tensor
    positions: int
    real: Tensor | None

    @abstractmethod
    def with_factors(self, grads: Tensor, inputs: Tensor, real: Tensor | None = None) -> LayerForm:
        """Return the form of the same layer for other samples or positions."""

    @abstractmethod
    def layer(self) -> costs.Layer:
        """Return the sizes that the cost model goes by."""

    @abstractmethod
    def method(self, needs: Set[Need]) -> str:
        """Name the algorithm that `summarize` would use for `needs`."""

    def select(self, samples: Tensor) -> LayerForm:
        return self.with_factors(self.grads[:, samples], self.inputs[samples])

    def real_positions(self, positions: int) -> Tensor:
        """Return `real` as a tensor, also if there is no padding."""
        if self.real is not None:
            return self.real
        return self.like.new_ones(self.samples, positions, dtype=torch.bool)


class Dense(Form):
    """A form that is one tensor [V, N, *P]: for biases, norms and whatever has no structure."""

    def __init__(self, values: Tensor) -> None:
        self.values = widen(values)
        columns, samples, *shape = values.shape
        super().__init__(columns, samples, shape, self.values)
        self.splits_rows = bool(self.shape)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        chosen = self.values[column, samples]
        return chosen if rows == ALL else chosen[:, rows]

    def explicit(self) -> Tensor:
        return self.values

    def select(self, samples: Tensor) -> Form:
        return Dense(self.values.index_select(1, samples))

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        values = self.values[0]
        return values.sum(0) if weights is None else torch.tensordot(weights.to(values), values, 1)

    def shortcuts(self, needs: Set[Need]) -> Summary:
        found = {need: read_stack(self.values[None], need)[0] for need in needs}
        if Need.DENSE in needs:  # The values may be autograd's own gradient, or another result.
            found[Need.DENSE] = self.values.clone(memory_format=torch.contiguous_format)
        return found

    def reshaped(self, shape: Sequence[int]) -> Form:
        return Dense(self.values.reshape(self.columns, self.samples, *shape))

    def permuted(self, order: Sequence[int]) -> Form:
        return Dense(self.values.permute(0, 1, *(axis + 2 for axis in order)))


def sizes_only(parameter: Tensor, samples: int) -> Form:
    """Stand in for a form whose statistics have been read elsewhere."""
    return Dense(wide_like(parameter).new_empty(()).expand(1, samples, *parameter.shape))


def read_stack(stack: Tensor, need: Need, overwrite: bool = False) -> Tensor:
    """Return a statistic of L forms [L, V, N, *P] at once. Their last reader may `overwrite`."""
    count, _, samples, *shape = stack.shape
    if need is Need.DENSE:
        return stack
    if need is Need.TOTAL or (need is Need.VARIANCE and not samples):
        return stack.sum((1, 2))
    if need is Need.SUM_OF_SQUARES:
        return stack.square_().sum((1, 2)) if overwrite else sum_of_squares(stack, (1, 2))
    if need is Need.SAMPLE_SQUARES:
        return stack.square().sum(1)
    if need is Need.VARIANCE and stack.is_cuda and stack.numel():
        return stack.var((1, 2), correction=0)  # A CPU's kernel for this is not vectorised.
    if need is Need.VARIANCE:
        mean = stack.mean(2, keepdim=True)
        return (stack.sub_(mean) if overwrite else stack - mean).square_().mean((1, 2))
    if need is Need.SQUARED_NORMS:
        return squared_norms(stack.reshape(count * samples, math.prod(shape))).view(count, samples)
    rows = stack.reshape(count, samples, math.prod(shape))
    return rows @ rows.mT
