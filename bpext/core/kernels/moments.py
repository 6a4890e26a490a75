"""Running sums over samples, element by element."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bpext.core.kernels import costs
from bpext.core.kernels.precision import wide_like, widen

#: The norm kernel keeps one running sum, which loses digits on a longer row.
_LONGEST_NORM = 4096
#: Python finds the extremes of so many numbers sooner than a kernel is called.
_LONGEST_LIST = 1024
#: Beside a factor up to this size, a square that underflows loses no product above 1e-30.
_USUAL = 1e4


def squared_norms(rows: Tensor) -> Tensor:
    """Return the squared norms of a matrix's rows, in at least float32."""
    count, length = rows.shape
    dtype = wide_like(rows).dtype
    is_short = length <= _LONGEST_NORM or rows.is_cuda  # CUDA adds up in a tree.
    piece = length if is_short else math.gcd(length, _LONGEST_NORM)
    # The norm kernel needs no temporary, but has no derivative at 0.
    if piece < min(length, 64) or rows.stride(1) != 1 or torch.is_grad_enabled():
        return rows.to(dtype).square().sum(1)
    if piece == length:
        return torch.linalg.vector_norm(rows, dim=1, dtype=dtype).square_()
    pieces = rows.view(count, length // piece, piece)
    return torch.linalg.vector_norm(pieces, dim=2, dtype=dtype).square_().sum(1)


def outer_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return the squared norms of the rows' outer products."""
    dtype = torch.promote_types(wide_like(left).dtype, right.dtype)
    if torch.is_grad_enabled():  # A norm has no derivative at 0.
        wide = torch.float64 if costs.has_float64(left.device) else dtype
        return (squared_norms(left.to(wide)) * squared_norms(right.to(wide))).to(dtype)
    first, second = factor_norms(left, right)
    return first.mul_(second).square_().to(dtype)


def factor_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row norms of two matrices of one dtype, in a dtype that holds their squares.

    One's alone may leave float32, although its product with the other does not.
    """
    device = left.device
    if costs.may_look_at_values(device):  # Float64 takes seven times as long.
        first, second = _norms(left), _norms(right)
        if first.numel() <= _LONGEST_LIST:
            extremes = first.tolist() + second.tolist()
        else:
            extremes = [*first.aminmax(), *second.aminmax()]
        if min(extremes) > 1e-15 and sum(extremes) < math.inf:
            return first, second
    dtype = torch.float64 if costs.has_float64(device) else torch.float32
    first, second = (torch.linalg.vector_norm(x, dim=1, dtype=dtype) for x in (left, right))
    return first, second


def _norms(rows: Tensor) -> Tensor:
    if rows.shape[1] > _LONGEST_NORM or rows.stride(1) != 1 or rows.element_size() < 4:
        return squared_norms(rows).sqrt_()
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms


def balanced_squares(
    grads: Tensor, inputs: Tensor, squares: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Square the factors of outer products, although one's squares alone may leave float32.

    So a sample's inputs hand a factor to its gradients, unless both are of a usual size.
    `squares` are the plain ones of `grads`, if they are at hand.
    """
    is_double = inputs.dtype is not torch.float32
    if is_double or costs.may_look_at_values(inputs.device):
        first, second = grads * grads if squares is None else squares, inputs * inputs
        if is_double or (first.max().item() <= _USUAL**2 and second.max().item() <= _USUAL**2):
            return first, second
    largest = inputs.detach().abs().amax(-1, keepdim=True).nan_to_num_(1, 1).clamp_(min=1e-37)
    factor = largest / largest.clamp(1, _USUAL)
    return (grads * factor).square_(), (inputs / factor).square_()


def sum_of_squares(values: Tensor, axes: int | tuple[int, ...] = 0) -> Tensor:
    """Add up the squares along `axes`, in at least float32."""
    if costs.card_of(values.device) is None or torch.is_grad_enabled():
        return widen(values).square().sum(axes)
    return torch.linalg.vector_norm(values, dim=axes, dtype=wide_like(values).dtype).square_()


def norms_of_pieces(tile: Tensor) -> Tensor:
    """Return norms [samples, pieces], for a caller that squares and adds many at once."""
    count = tile.shape[0]
    piece = math.gcd(tile.numel() // count, _LONGEST_NORM)
    if tile.is_cuda:
        piece = tile.numel() // count
    elif piece < 64:
        return tile.reshape(count, -1).square().sum(1, keepdim=True).sqrt_()
    return torch.linalg.vector_norm(tile.reshape(count, -1, piece), dim=2)


class Moments:
    """The sums and sums of squares of the tiles [lanes, ...] that are added to it.

    Each lane has sums of its own until the end. A tile's sample was made by one thread, and this
    way it is read by that thread too, from its cache.

    Args:
        scratch: Memory of a full tile's shape. Only the last tile may be shorter.
        sums: Whether the sum is wanted.
        squares: Whether the sum of squares is wanted.
        centred: Take the squares around the mean, by Welford's method. It needs the other two.
    """

    def __init__(self, scratch: Tensor, sums: bool, squares: bool, centred: bool) -> None:
        self.scratch, self.centred, self.lanes = scratch, centred, len(scratch)
        self.sums = scratch.new_empty(scratch.shape) if sums else None
        self.squares = scratch.new_empty(scratch.shape) if squares else None
        self.seen = 0

    def add(self, tile: Tensor) -> None:
        sums, squares, scratch, count = self.sums, self.squares, self.scratch, tile.shape[0]
        if count > self.lanes:
            for part in tile.split(self.lanes):
                self.add(part)
            return
        if count < self.lanes:
            sums, squares = (x if x is None else x[:count] for x in (sums, squares))
            scratch = scratch[:count]
        turn, self.seen = self.seen // self.lanes + 1, self.seen + count
        if turn == 1:
            self._begin(tile)
        elif self.centred:
            assert sums is not None and squares is not None
            step = torch.sub(tile, sums, out=scratch)
            sums.add_(step, alpha=1 / turn)
            squares.addcmul_(step, step, value=1 - 1 / turn)
        else:
            if sums is not None:
                sums.add_(tile)
            if squares is not None:
                squares.addcmul_(tile, tile)

    def _begin(self, tile: Tensor) -> None:
        if self.sums is not None:
            self.sums.copy_(tile)
        if self.squares is not None:
            if self.centred:
                self.squares.zero_()
            else:
                torch.mul(tile, tile, out=self.squares)

    def merge_into(self, sums: Tensor | None, squares: Tensor | None) -> None:
        """Add the lanes up. With `centred`, `sums` gets the mean."""
        if self.sums is not None:
            assert sums is not None
            _add_lanes(self.sums, sums)
        if self.centred:
            assert sums is not None and self.sums is not None and self.squares is not None
            turns, longer = divmod(self.seen, self.lanes)
            if longer:
                sums.mul_(turns / self.seen).add_(self.sums[:longer].sum(0), alpha=1 / self.seen)
            else:
                sums.div_(self.lanes)
            offsets = self.sums.sub_(sums)
            self.squares.addcmul_(offsets, offsets, value=turns)
            if longer:
                self.squares[:longer].addcmul_(offsets[:longer], offsets[:longer])
        if self.squares is not None:
            assert squares is not None
            _add_lanes(self.squares, squares)


class Reductions:
    """The `Moments` of an accelerator, which has no cache to heed and reduces whole tiles."""

    def __init__(self, sums: bool, squares: bool, centred: bool) -> None:
        self.wanted, self.centred, self.seen = (sums, squares), centred, 0
        self.found: list[Tensor | None] = []

    def add(self, tile: Tensor) -> None:
        count = tile.shape[0]
        if self.centred:
            variance, mean = torch.var_mean(tile, 0, correction=0)
            new: list[Tensor | None] = [mean, variance.mul_(count)]
            if self.seen:  # Chan's update: the means' distance adds to the squares.
                share = count / (self.seen + count)
                step = mean.sub_(self.found[0])  # type: ignore[arg-type]
                variance.addcmul_(step, step, value=self.seen * share)
                step.mul_(share)
        else:
            sums, squares = self.wanted
            new = [tile.sum(0) if sums else None, sum_of_squares(tile) if squares else None]
        for old, more in zip(self.found, new):
            if old is not None and more is not None:
                old.add_(more)
        self.found, self.seen = self.found or new, self.seen + count

    def merge_into(self, sums: Tensor | None, squares: Tensor | None) -> None:
        for out, found in zip((sums, squares), self.found):
            if out is not None and found is not None:
                out.copy_(found)


def _add_lanes(lanes: Tensor, out: Tensor) -> None:
    if len(lanes) == 2:  # A reduction first clears its result, and is slow over so short an axis.
        torch.add(lanes[0], lanes[1], out=out)
    else:
        torch.sum(lanes, 0, out=out)


def subtract_squared_mean(
    mean_squares: Tensor, total: Tensor, count: int, least: float
) -> Tensor | None:
    """Turn the mean squares of `count` samples into their variance, in place.

    Returns a mask of the entries, if any, that have lost their digits: those whose variance is
    less than `least` times their squared mean, and those whose squares have overflowed.
    """
    margin = mean_squares.addcmul_(total, total, value=-(1 + least) / count**2)
    lowest, highest = margin.aminmax()
    sound = lowest.item() >= 0 and highest.item() < math.inf
    lost = None if sound else (margin < 0) | ~margin.isfinite()
    margin.addcmul_(total, total, value=least / count**2)
    return lost
