"""Read Kronecker factors off a form.

A weight that is shared over T positions has two approximations (Eschenhagen et al., 2023,
"Kronecker-Factored Approximate Curvature for Modern Neural Network Architectures"). "expand"
treats the positions as further samples; "reduce" averages the inputs, and adds up the gradients,
over the positions first. BackPACK's convolutions add up the gradients, and sum the inputs' outer
products over the positions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from bpext.core.forms import Convolution, Form, Need, Product, Rows, Sum, summarize
from bpext.core.forms.ragged import Ragged, padded
from bpext.core.forms.statistics import dense
from bpext.core.kernels import costs, memory
from bpext.core.kernels.matmul import add_gram, add_up, gram, mirror
from bpext.core.kernels.moments import sum_of_squares
from bpext.core.kernels.precision import widen
from bpext.core.kernels.slicing import slices
from bpext.errors import DiagonalWarning, listed

EXPAND, REDUCE, SUMMED = "expand", "reduce", "summed"
#: A parameter with no Kronecker structure gets its exact block up to this many entries.
SMALL_BLOCK = 1024
#: A factor with a longer side, such as that of a vocabulary, is replaced by its diagonal.
LARGEST_FACTOR = 16384
_MEAN = "_bpext_mean_of"

Uses = Sequence[Product | Convolution | Rows]


def as_mean(factor: Tensor, count: float | Tensor, approximation: str = EXPAND) -> Tensor:
    """Note that `factor` is a mean of `count` terms, which merging batches needs to know.

    The other factors are sums. The note is on the tensor, so that a result stays a plain list.
    """
    factor.__dict__[_MEAN] = count, approximation
    return factor


def mean_of(factor: Tensor) -> tuple[float, str] | None:
    """Read the count and the approximation that `as_mean` noted. It may wait for the device."""
    noted = factor.__dict__.get(_MEAN)
    return None if noted is None else (float(noted[0]), noted[1])


def as_factor(sums: Tensor) -> Tensor:
    """Return a matrix as it is, and a diagonal as a sparse matrix."""
    if sums.ndim == 2:
        return sums
    places, size = torch.arange(len(sums), device=sums.device).expand(2, -1), (len(sums), len(sums))
    return torch.sparse_coo_tensor(places, sums, size, check_invariants=False, is_coalesced=True)


def as_matrix(rows: Tensor) -> Tensor:
    """Flatten the rows [..., D] in the order of their memory, which needs no copy."""
    leading = sorted(range(rows.ndim - 1), key=rows.stride, reverse=True)
    return rows.permute(*leading, -1).flatten(0, -2)


def outer_sum(rows: Tensor, largest: int) -> Tensor:
    """Add up the outer products of the rows [..., D]; their diagonals if D exceeds `largest`."""
    rows = as_matrix(rows)
    if rows.shape[1] <= largest:
        return gram(rows)
    parts = slices(max(rows.shape[0], 1), 4 * costs.block_numbers(rows.device) // rows.shape[1])
    return add_up(sum_of_squares(rows[part]) for part in parts)


def sum_of_squared_gradients(form: Form) -> Tensor:
    return summarize(form, [Need.SUM_OF_SQUARES])[Need.SUM_OF_SQUARES]


def uses_with_factors(form: Form, approximation: str | None = EXPAND) -> Uses | None:
    """Return the uses of a parameter, if they share one Kronecker structure."""
    if isinstance(form, Ragged) and len(form.uses) == 1:  # Padding could take quadratic memory.
        (rows, runs), owners = form.uses[0], form.uses[0][1].owners
        if runs.gaps:
            kept, owners = runs.owned.to(form.like.device), owners[runs.owned]
            rows = rows.with_factors(rows.grads[:, :, kept], rows.inputs[:, kept])
        if approximation != REDUCE and not isinstance(rows, Convolution):
            return uses_with_factors(rows)
        if isinstance(rows, Product):
            return [_pooled(rows, owners.to(form.like.device), form.samples)]
    form = padded(form)
    if isinstance(form, Product | Convolution | Rows):
        return [form]
    if isinstance(form, Sum):
        parts = [part for part in form.parts if isinstance(part, Convolution)]
        kinds = {(part.geometry.transposed, part.geometry.groups) for part in parts}
        return parts if len(parts) == len(form.parts) and len(kinds) == 1 else None
    return None


def _pooled(rows: Product, owners: Tensor, samples: int) -> Product:
    """Give each sample one position, with the sum of its gradients and the mean of its inputs."""
    grads, inputs = widen(rows.grads[:, 0]), widen(rows.inputs[0])
    sums = grads.new_zeros(len(grads), samples, grads.shape[2]).index_add(1, owners, grads)
    counts = inputs.new_zeros(samples).index_add(0, owners, inputs.new_ones(len(owners)))
    means = inputs.new_zeros(samples, inputs.shape[1]).index_add(0, owners, inputs)
    return rows.with_factors(sums[:, :, None], (means / counts.clamp(min=1)[:, None])[:, None])


def lost_factors(names: Sequence[str]) -> tuple[type[Warning], str]:
    """Return the warning for matrices that get a diagonal."""
    return DiagonalWarning, (
        f"{listed(names)} has no Kronecker factors, and gets the exact diagonal of its block. That "
        "befalls a weight that is tied across kinds of layer, masked entry by entry, computed from "
        "others, or served by a rule of yours. Untie it, remove the rule, or freeze it."
    )


def is_diagonal_only(shape: Sequence[int]) -> bool:
    """Tell whether a parameter without factors is a matrix, and too large for an exact block."""
    return math.prod(shape) > SMALL_BLOCK and sum(size > 1 for size in shape) > 1


def require_room(parameters: Iterable[Tensor], largest: int, copies: int = 1) -> None:
    """Raise if the factors of these weights cannot fit."""
    sizes: dict[torch.device, int] = {}
    for p in parameters:
        sides = [len(p), p.numel() // max(len(p), 1)] if p.ndim else []
        numbers = sum(side * side for side in sides if side <= largest) if p.ndim > 1 else 0
        sizes[p.device] = sizes.get(p.device, 0) + copies * numbers * max(p.element_size(), 4)
    for device, size in sizes.items():
        way_out = "Pass a smaller `largest_factor`, which makes wider factors diagonal."
        memory.require(size, device, "The Kronecker factorisation", way_out)


def default_approximation(uses: Sequence[Form]) -> str:
    """Choose BackPACK's scaling where BackPACK has one."""
    use = uses[0]
    is_plain = isinstance(use, Convolution) and use.geometry.groups == use.grads.shape[2] == 1
    return SUMMED if is_plain and len(uses) == 1 else EXPAND


def inputs_come_first(use: Form) -> bool:
    return isinstance(use, Rows) or (isinstance(use, Product) and use.flipped)


def gradient_rows(uses: Uses, approximation: str) -> list[Tensor]:
    """Return the rows whose outer products add up to the output factor."""
    grads = [use.grads_by_position() if isinstance(use, Convolution) else use.grads for use in uses]
    if approximation == EXPAND or (len(grads) == 1 and grads[0].shape[2] == 1):
        return grads
    sums = [part.sum(2, dtype=uses[0].like.dtype) for part in grads]
    return [sum(sums[1:], sums[0])]


def add_to(total: Tensor | None, fresh: Tensor, weight: float = 1) -> Tensor:
    """Add a term to a running sum, in place unless in grad mode. A first term becomes the sum."""
    if total is None:
        return fresh if weight == 1 else fresh * weight
    if torch.is_grad_enabled():
        return total.add(fresh, alpha=weight)
    return total.add_(fresh, alpha=weight)


class RunningSum:
    """A sum of outer products, or its diagonal if it would be wider than `largest`."""

    def __init__(self, largest: int = 0) -> None:
        self.largest = largest
        self._total: Tensor | None = None
        self._lacks_lower_half = False

    def add(self, fresh: Tensor, weight: float = 1) -> None:
        """Add a finished term, whose memory the sum may take over."""
        self._total = add_to(self._total, fresh, weight)

    def add_rows(self, rows: Tensor, weight: float = 1) -> None:
        """Add the outer products of the rows [..., D]."""
        if self._total is None or self._total.ndim == 1 or torch.is_grad_enabled():
            self.add(outer_sum(rows, self.largest), weight)
        else:
            add_gram(self._total, as_matrix(rows), weight)
            self._lacks_lower_half = True

    def is_empty(self) -> bool:
        return self._total is None

    def total(self) -> Tensor:
        assert self._total is not None
        if self._lacks_lower_half:
            mirror(self._total)
        return self._total


class FactorSums:
    """The sums behind one parameter's factors, over blocks of columns or over batches.

    Attributes:
        outputs: The output factor, or the whole block of a parameter without factors.
        inputs: The input factor times `terms`. A sparse one, of a single batch, is the mean itself.
        terms: The number that the input factor is a mean of. If values decide it, it stays on the
            device.
    """

    def __init__(self, largest: int, outputs: RunningSum | None = None) -> None:
        self.outputs, self.inputs = outputs or RunningSum(largest), RunningSum(largest)
        self.terms: float | Tensor = 0

    def add_block(self, form: Form, is_bias: bool, weight: float = 1) -> None:
        """Add a form without factors: exactly for a bias or a small one, or else its diagonal."""
        if form.numel <= self.outputs.largest and (is_bias or form.numel <= SMALL_BLOCK):
            rows = dense(form).reshape(form.columns * form.samples, form.numel)
            self.outputs.add_rows(rows, weight)
        else:
            self.outputs.add(sum_of_squared_gradients(form).flatten(), weight)

    def add_outputs(self, uses: Uses, approximation: str, weight: float = 1) -> None:
        for rows in gradient_rows(uses, approximation):
            self.outputs.add_rows(rows, weight)

    def add_inputs(self, uses: Uses, approximation: str) -> None:
        """Add a batch's inputs, which all its blocks of columns share."""
        first = uses[0]
        if isinstance(first, Rows):
            counts, terms = _lookup_counts(first, approximation)
            self.inputs.add(counts)
            self.terms += terms
            return
        layers = [use for use in uses if not isinstance(use, Rows)]
        share = 1 / first.geometry.groups if isinstance(first, Convolution) else 1
        filled = sum(use.positions if use.real is None else use.real.sum(1) for use in layers)
        if approximation == REDUCE:
            dtype = first.like.dtype
            sums = [torch.cat([x.sum(1, dtype=dtype) for x in input_rows(use)]) for use in layers]
            lengths = filled.view(-1, 1, 1) if isinstance(filled, Tensor) else filled
            self.inputs.add_rows(sum(sums[1:], sums[0]) / _at_least_one(lengths), share)
        else:
            for rows in itertools.chain.from_iterable(map(input_rows, layers)):
                self.inputs.add_rows(rows, share)
        if approximation != EXPAND:
            self.terms += first.samples
        elif isinstance(filled, Tensor):
            self.terms += filled.expand(first.samples).sum()
        else:
            self.terms += filled * first.samples

    def input_factor(self) -> Tensor:
        """Turn the inputs' sum into their mean, in place."""
        total = self.inputs.total()
        return total if total.is_sparse else as_factor(total.div_(_at_least_one(self.terms)))


def input_factor(uses: Uses, approximation: str, largest: int) -> tuple[Tensor, float | Tensor]:
    """Return one batch's input factor, and the number of terms that it is the mean of."""
    sums = FactorSums(largest)
    sums.add_inputs(uses, approximation)
    return sums.input_factor(), sums.terms


def _at_least_one(count: float | Tensor) -> float | Tensor:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def input_rows(use: Product | Convolution) -> Iterator[Tensor]:
    """Yield the inputs as [samples, T, groups, I], a few samples at a time."""
    if isinstance(use, Product):
        yield use.inputs[:, :, None]
        return
    width = use.inputs.shape[2] * use.numel // (use.shape[0] * use.shape[1])
    budget = max(4 * costs.block_numbers(use.like.device), width * width)
    for part in slices(use.samples, budget // max(use.positions * width, 1)):
        patches = use.patches(use.inputs[part], innermost="samples")
        patches = patches if use.real is None else patches * use.real[part, :, None]
        yield patches.unflatten(2, (use.geometry.groups, -1))


def _lookup_counts(use: Rows, approximation: str) -> tuple[Tensor, float | Tensor]:
    """Add up the outer products of an embedding's one-hot inputs, and count the terms."""
    size, present = use.shape[0], use.real_positions(use.positions)
    real = present.to(use.like.dtype)
    if approximation == EXPAND or use.positions == 1:
        counts = real.new_zeros(size).index_add_(0, use.indices.flatten(), real.flatten())
        return counts, present.sum()
    shares = real / real.sum(1, keepdim=True).clamp(min=1)
    pairs = torch.stack(torch.broadcast_tensors(use.indices[:, :, None], use.indices[:, None]))
    values = (shares[:, :, None] * shares[:, None]).flatten() / use.samples
    factor = torch.sparse_coo_tensor(pairs.flatten(1), values, (size, size), check_invariants=False)
    # Merging equal entries has to read how many are left.
    return factor.coalesce() if costs.may_look_at_values(real.device) else factor, use.samples
