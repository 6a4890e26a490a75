"""Read Kronecker factors off a form.

A weight that is shared over T positions has two approximations (Eschenhagen et al., 2023,
"Kronecker-Factored Approximate Curvature for Modern Neural Network Architectures"). "expand"
treats the positions as further samples; "reduce" averages the inputs, and adds up the gradients,
over the positions first. BackPACK's convolutions add up the gradients, and sum the inputs' outer
products over the positions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bpext.core.forms import Convolution, Form, Product, Rows, Sum
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import add_up, gram
from bpext.core.kernels.moments import sum_of_squares
from bpext.core.kernels.slicing import slices

EXPAND, REDUCE, SUMMED = "expand", "reduce", "summed"


_MEAN = "_bpext_mean_of"


def as_mean(factor: Tensor, count: float | Tensor, approximation: str = EXPAND) -> Tensor:
    """Note that `factor` is a mean of `count` terms, which merging batches needs to know.

    The other factors are sums. The note is on the tensor, so that a result stays a plain list.
    """
    factor.__dict__[_MEAN] = count, approximation
    return factor


def mean_of(factor: Tensor) -> tuple[float, str] | None:
    """The count and the approximation that `as_mean` noted. Reading may wait for the device."""
    noted = factor.__dict__.get(_MEAN)
    return None if noted is None else (float(noted[0]), noted[1])


def sparse_diagonal(values: Tensor) -> Tensor:
    places = torch.arange(len(values), device=values.device).expand(2, -1)
    size = (len(values), len(values))
    return torch.sparse_coo_tensor(places, values, size, check_invariants=False, is_coalesced=True)


def as_matrix(rows: Tensor) -> Tensor:
    """The rows [..., D] in the order of their memory, which needs no copy."""
    leading = sorted(range(rows.ndim - 1), key=rows.stride, reverse=True)
    return rows.permute(*leading, -1).flatten(0, -2)


def outer_sum(rows: Tensor, largest: int) -> Tensor:
    """The sum of the outer products of the rows [..., D]; its diagonal if D exceeds `largest`."""
    rows = as_matrix(rows)
    if rows.shape[1] <= largest:
        return gram(rows)
    parts = slices(max(rows.shape[0], 1), 4 * costs.block_numbers(rows.device) // rows.shape[1])
    return add_up(sum_of_squares(rows[part]) for part in parts)


def as_factor(sums: Tensor) -> Tensor:
    return sparse_diagonal(sums) if sums.ndim == 1 else sums


def uses_with_factors(form: Form) -> Sequence[Product | Convolution | Rows] | None:
    """The uses of a parameter, if they share one Kronecker structure."""
    if isinstance(form, Product | Convolution | Rows):
        return [form]
    if isinstance(form, Sum):
        parts = [part for part in form.parts if isinstance(part, Convolution)]
        kinds = {(part.geometry.transposed, part.geometry.groups) for part in parts}
        return parts if len(parts) == len(form.parts) and len(kinds) == 1 else None
    return None


def default_approximation(uses: Sequence[Form]) -> str:
    """BackPACK's scaling where BackPACK has one."""
    first = uses[0]
    plain = isinstance(first, Convolution) and len(uses) == 1 and first.geometry.groups == 1
    return SUMMED if plain and first.grads.shape[2] == 1 else EXPAND  # type: ignore[attr-defined]


def inputs_come_first(use: Form) -> bool:
    return isinstance(use, Rows) or (isinstance(use, Product) and use.flipped)


def gradient_rows(uses: Sequence[Product | Convolution | Rows], approximation: str) -> list[Tensor]:
    """The rows whose outer products add up to the output factor."""
    grads = [use.grads_by_position() if isinstance(use, Convolution) else use.grads for use in uses]
    if approximation == EXPAND:
        return grads
    if len(grads) == 1 and grads[0].shape[2] == 1:
        return grads
    sums = [part.sum(2, dtype=uses[0].like.dtype) for part in grads]
    return [sum(sums[1:], sums[0])]


def input_factor(
    uses: Sequence[Product | Convolution | Rows], approximation: str, largest: int
) -> tuple[Tensor, float | Tensor]:
    """The input factor, and the number of terms that it is the mean of.

    Where that number depends on values, it stays on the device.
    """
    first = uses[0]
    if isinstance(first, Rows):
        return _lookup_factor(first, approximation)
    layers = [use for use in uses if not isinstance(use, Rows)]
    count = first.samples
    groups = first.geometry.groups if isinstance(first, Convolution) else 1
    filled = sum(use.positions if use.real is None else use.real.sum(1) for use in layers)
    terms: float | Tensor = count
    if approximation == REDUCE:
        dtype = first.like.dtype
        totals = [torch.cat([x.sum(1, dtype=dtype) for x in input_rows(use)]) for use in layers]
        lengths = filled.view(-1, 1, 1) if isinstance(filled, Tensor) else filled
        sums = outer_sum(sum(totals[1:], totals[0]) / _at_least_one(lengths), largest)
    else:
        sums = add_up(outer_sum(block, largest) for use in layers for block in input_rows(use))
        if approximation == EXPAND:
            terms = filled.expand(count).sum() if isinstance(filled, Tensor) else filled * count
    return as_factor(sums.div_(_at_least_one(terms) * groups)), terms


def _at_least_one(count: float | Tensor) -> float | Tensor:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def input_rows(use: Product | Convolution) -> Iterator[Tensor]:
    """The inputs as [samples, T, groups, I], a few samples at a time."""
    if isinstance(use, Product):
        yield use.inputs[:, :, None]
        return
    width = use.inputs.shape[2] * use.numel // (use.shape[0] * use.shape[1])
    budget = max(4 * costs.block_numbers(use.like.device), width * width)
    for part in slices(use.samples, budget // max(use.positions * width, 1)):
        yield use.patches(use.inputs[part], innermost="samples").unflatten(
            2, (use.geometry.groups, -1)
        )


def _lookup_factor(use: Rows, approximation: str) -> tuple[Tensor, float | Tensor]:
    """An embedding's inputs are one-hot, so that their outer products are counts."""
    size, present = use.shape[0], use.real_positions(use.positions)
    real = present.to(use.like.dtype)
    if approximation == EXPAND or use.positions == 1:
        terms = present.sum()
        counts = real.new_zeros(size).index_add_(0, use.indices.flatten(), real.flatten())
        return sparse_diagonal(counts / _at_least_one(terms)), terms
    shares = real / real.sum(1, keepdim=True).clamp(min=1)
    pairs = torch.stack(torch.broadcast_tensors(use.indices[:, :, None], use.indices[:, None]))
    values = (shares[:, :, None] * shares[:, None]).flatten() / use.samples
    factor = torch.sparse_coo_tensor(pairs.flatten(1), values, (size, size), check_invariants=False)
    # Merging equal entries has to read how many are left.
    return factor.coalesce() if costs.may_look_at_values(real.device) else factor, use.samples
