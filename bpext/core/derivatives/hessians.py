"""Hessians with respect to a few tensors, in forms that can give a square root column by column.

Terms that are independent, such as two positions of one sample, need separate columns. Terms of
different samples can share one. So a term's column is its rank among those of its sample.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.kernels import costs
from bpext.core.samples.layout import NOBODY, Layout
from bpext.utils.subsampling import spread, subsample

#: A tensor for each of a Hessian's arguments, by the argument's key.
Parts = Mapping[Any, Tensor]


class Columns(NamedTuple):
    """A square root: `count` columns s of a matrix that is `sign` times the sum of s s^T.

    `make(start, stop)` gives some of them, as [V, *shape] for each argument.
    """

    count: int  # type: ignore[assignment]
    make: Callable[[int, int], Parts]
    sign: float = 1.0


def fixed(parts: Parts, sign: float = 1.0) -> Columns:
    count = len(next(iter(parts.values())))
    return Columns(count, lambda a, b: {key: part[a:b] for key, part in parts.items()}, sign)


def joined(groups: Sequence[Columns]) -> Columns:
    """Put the groups' columns one after another. Each is zero at the others' arguments."""
    if len(groups) == 1:
        return groups[0]
    total = sum(group.count for group in groups)

    def make(start: int, stop: int) -> Parts:
        found: dict[Any, Tensor] = {}
        offset = 0
        for group in groups:
            first, last = (min(max(end - offset, 0), group.count) for end in (start, stop))
            before = min(max(offset - start, 0), stop - start)
            for key, part in group.make(first, last).items():
                pads = [0, 0] * (part.ndim - 1) + [before, stop - start - before - len(part)]
                padded = torch.nn.functional.pad(part, pads)
                found[key] = found[key] + padded if key in found else padded
            offset += group.count
        return found

    return Columns(total, make)


def ranks(layout: Layout, active: Tensor) -> tuple[Tensor, int]:
    """Number each sample's active terms from 0, and the others -1; also count the most."""
    if layout.samples == 1:
        owners = torch.zeros_like(active, dtype=torch.long)
    else:
        owners = layout.owner_tensor(active.shape, active.device)
    owners = torch.where(active, owners, NOBODY).flatten()
    ordered, order = owners.sort(stable=True)
    places = torch.arange(len(owners), device=owners.device) - torch.searchsorted(ordered, ordered)
    found = torch.empty_like(places).scatter_(0, order, places).masked_fill_(owners == NOBODY, -1)
    return found.view(active.shape), max(int(found.max()) + 1 if len(found) else 0, 1)


def safe_sqrt(values: Tensor) -> Tensor:
    """Take the root of the positive part, with a finite derivative at zero."""
    positive = ~(values <= 0)
    return values.where(positive, 1).sqrt().where(positive, 0)


def _root_or_nan(values: Tensor) -> Tensor:
    """Take the root with a finite derivative at zero, and give NaN for a negative value."""
    if not values.requires_grad:
        return values.sqrt()
    nonzero = values != 0
    return values.where(nonzero, 1).sqrt().where(nonzero, 0)


class Hessian(ABC):
    """A symmetric matrix over the numbers of some tensors, block-diagonal by sample."""

    #: What the arguments are known by.
    keys: list[Any]

    @abstractmethod
    def multiply(self, vectors: Parts) -> Parts:
        """Multiply by [V, *shape] for each argument; missing arguments are zero."""

    @abstractmethod
    def roots(self, layouts: Mapping[Any, Layout], compact: bool) -> list[Columns]:
        """Return square roots of the positive part and, if there is one, the negative part.

        With `compact` any root will do, and columns that are known to vanish are dropped.
        """

    @abstractmethod
    def sample(self, draws: int, rows: Sequence[int] | None = None) -> Parts:
        """Draw columns whose outer products add up to the matrix in expectation.

        With `rows`, only those samples of a batch-first tensor are drawn for.
        """

    @abstractmethod
    def is_convex(self) -> bool: ...


def _draw(make: Callable[[Tensor], Tensor], like: Tensor, rows: Sequence[int] | None) -> Tensor:
    if rows is None:
        return make(like)
    return spread(make(subsample(like, 0, rows)), 1, rows, len(like))


class Elementwise(Hessian):
    """A term for each element: `scale` times the outer product of the `directions` there.

    Args:
        scale: The second derivative along the direction.
        directions: For each argument, a number or a tensor that broadcasts to `scale`.
        shapes: The arguments' shapes, which broadcast to that of `scale`.
    """

    def __init__(
        self,
        scale: Tensor,
        directions: Mapping[Any, Tensor | float],
        shapes: Mapping[Any, Sequence[int]],
    ) -> None:
        self.scale, self.directions, self.shapes = scale, directions, shapes
        self.keys = list(directions)

    def _spread(self, columns: Tensor) -> Parts:
        found = {}
        for key, direction in self.directions.items():
            shape = self.shapes[key]
            aligned = (len(columns), *[1] * (self.scale.ndim - len(shape)), *shape)
            found[key] = (columns * direction).sum_to_size(aligned).reshape(len(columns), *shape)
        return found

    def multiply(self, vectors: Parts) -> Parts:
        along = [
            vector.reshape(
                len(vector), *[1] * (self.scale.ndim + 1 - vector.ndim), *vector.shape[1:]
            )
            * self.directions[key]
            for key, vector in vectors.items()
        ]
        return self._spread(sum(along[1:], along[0]) * self.scale)

    def modified(self, change: Callable[[Tensor], Tensor]) -> Elementwise:
        return Elementwise(change(self.scale), self.directions, self.shapes)

    def roots(self, layouts: Mapping[Any, Layout], compact: bool) -> list[Columns]:
        widest = max(self.shapes, key=lambda key: len(self.shapes[key]))
        layout = layouts[widest]
        layout = layout.on_axis(layout.axis + self.scale.ndim - len(self.shapes[widest]))
        signs = [1.0] if self.is_convex() else [1.0, -1.0]
        return [self._root(layout, compact, sign) for sign in signs]

    def _root(self, layout: Layout, compact: bool, sign: float) -> Columns:
        root = safe_sqrt(self.scale * sign)
        active = root != 0 if compact else torch.ones_like(root, dtype=torch.bool)
        rank, count = ranks(layout, active)

        def make(start: int, stop: int) -> Parts:
            chosen = torch.arange(start, stop, device=rank.device).view(-1, *[1] * rank.ndim)
            return self._spread(root.where(rank == chosen, 0))

        return Columns(count, make, sign)

    def sample(self, draws: int, rows: Sequence[int] | None = None) -> Parts:
        noise = _draw(lambda x: x.new_empty(draws, *x.shape).normal_(), self.scale.detach(), rows)
        return self._spread(noise * _root_or_nan(self.scale / draws))

    def is_convex(self) -> bool:
        return not bool((self.scale < 0).any())


class Bernoulli(Elementwise):
    """The Hessian `weights` times p (1 - p), which is sampled by drawing labels."""

    def __init__(self, key: Hashable, logits: Tensor, weights: Tensor) -> None:
        self.probabilities, self.weights = logits.sigmoid(), weights
        scale = weights * self.probabilities * (-logits).sigmoid()
        super().__init__(scale, {key: 1.0}, {key: logits.shape})

    def sample(self, draws: int, rows: Sequence[int] | None = None) -> Parts:
        def labels(chances: Tensor) -> Tensor:
            chances = chances.expand(draws, *chances.shape).contiguous()
            return torch.binomial(torch.ones_like(chances), chances)

        drawn = _draw(labels, self.probabilities.detach(), rows)
        return self._spread((self.probabilities - drawn) * _root_or_nan(self.weights / draws))


class Categorical(Hessian):
    """The Hessian `weights` (diag(p) - p p^T) at each position of logits [R, C, *T] or [C]."""

    def __init__(self, key: Hashable, logits: Tensor, weights: Tensor) -> None:
        self.key, self.class_axis = key, min(logits.ndim - 1, 1)
        self.keys = [key]
        self.probabilities = logits.movedim(self.class_axis, -1).softmax(-1)
        self.weights = weights.expand(self.probabilities.shape[:-1])

    def _as_logits(self, columns: Tensor) -> Parts:
        return {self.key: columns.movedim(-1, self.class_axis + 1).contiguous()}

    def multiply(self, vectors: Parts) -> Parts:
        scaled = vectors[self.key].movedim(self.class_axis + 1, -1) * self.probabilities
        centred = scaled - self.probabilities * scaled.sum(-1, keepdim=True)
        return self._as_logits(centred * self.weights[..., None])

    def roots(self, layouts: Mapping[Any, Layout], compact: bool) -> list[Columns]:
        layout = layouts[self.key]
        if layout.axis == self.class_axis:  # One sample owns all the classes, and so all positions.
            layout = Layout(1, 0)
        layout = layout.on_axis(layout.axis - (layout.axis > self.class_axis))
        signs = [1.0] if self.is_convex() else [1.0, -1.0]
        return [self._root(layout, compact, sign) for sign in signs]

    def _root(self, layout: Layout, compact: bool, sign: float) -> Columns:
        scale, base = safe_sqrt(self.weights * sign), self.probabilities
        active = scale != 0 if compact else torch.ones_like(scale, dtype=torch.bool)
        rank, positions = ranks(layout, active)
        classes = base.shape[-1]
        if compact and classes > 1:
            # The matrix has rank C - 1. A Householder reflection makes the last column zero.
            last = safe_sqrt(base[..., -1:])
            base = torch.cat([base[..., :-1], base[..., -1:] + last], -1) / (1 + last)
            classes -= 1

        def make(start: int, stop: int) -> Parts:
            numbers = torch.arange(start, stop, device=rank.device)
            label, position = numbers // positions, numbers % positions
            chances = self.probabilities.index_select(-1, label).movedim(-1, 0)
            here = rank == position.view(-1, *[1] * rank.ndim)
            sizes = (safe_sqrt(chances) * scale).where(here, 0)[..., None]
            places = label.view(-1, *[1] * base.ndim).expand(sizes.shape)
            return self._as_logits((-sizes * base).scatter_add_(-1, places, sizes))

        return Columns(classes * positions, make, sign)

    def sample(self, draws: int, rows: Sequence[int] | None = None) -> Parts:
        def labels(chances: Tensor) -> Tensor:
            if not costs.may_look_at_values(chances.device):  # As `multinomial` would, to check.
                clocks = chances.new_empty(draws, *chances.shape).exponential_()
                return torch.div(chances, clocks, out=clocks).argmax(-1, keepdim=True)
            flat = torch.multinomial(chances.reshape(-1, chances.shape[-1]), draws, True)
            return flat.T.reshape(draws, *chances.shape[:-1], 1)

        drawn = _draw(labels, self.probabilities.detach(), rows)
        sizes = _root_or_nan(self.weights / draws)[..., None].expand(drawn.shape)
        return self._as_logits((self.probabilities * sizes).scatter_add_(-1, drawn, -sizes))

    def is_convex(self) -> bool:
        return not bool((self.weights < 0).any())


class Given(Hessian):
    """A matrix that is known by explicit columns, each shared by all samples."""

    def __init__(self, groups: Sequence[Columns], layouts: Mapping[Any, Layout]) -> None:
        self.groups, self.layouts = list(groups), layouts
        self.keys = list(layouts)

    def _by_element(self, key: Any, per_sample: Tensor, like: Tensor) -> Tensor:
        """Give each element of [V, *shape] the entry [..., V, N] of its sample."""
        owners = self.layouts[key].owner_tensor(like.shape[1:], like.device)
        aligned = (*per_sample.shape[:-1], *[1] * (like.ndim - 1 - owners.ndim), *owners.shape)
        return per_sample[..., owners.flatten()].view(aligned)

    def multiply(self, vectors: Parts) -> Parts:
        found: dict[Any, Tensor] = {}
        for group in self.groups:
            columns = group.make(0, group.count)
            sums = []
            for key, vector in vectors.items():
                layout, products = self.layouts[key], vector[:, None] * columns[key]
                split = layout.by_sample(products, layout.axis + 2).movedim(layout.axis + 2, 2)
                sums.append(split.flatten(3).sum(3))
            dots = sum(sums[1:], sums[0]) * group.sign
            for key, part in columns.items():
                found[key] = found.get(key, 0) + (self._by_element(key, dots, part) * part).sum(1)
        return found

    def roots(self, layouts: Mapping[Any, Layout], compact: bool) -> list[Columns]:
        return self.groups

    def sample(self, draws: int, rows: Sequence[int] | None = None) -> Parts:
        group = joined(self.groups)
        columns = group.make(0, group.count)
        samples = next(iter(self.layouts.values())).samples
        noise = next(iter(columns.values())).new_empty(draws, group.count, samples).normal_()
        noise = noise / math.sqrt(draws)
        return {key: (self._by_element(key, noise, s) * s).sum(1) for key, s in columns.items()}

    def is_convex(self) -> bool:
        return all(group.sign > 0 for group in self.groups)
