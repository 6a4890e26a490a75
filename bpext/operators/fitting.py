"""Estimate the blocks of a diagonal or factored operator from the forms of all batches.

Positions count as further samples ("expand"). EKFAC keeps the factors' eigenvectors, and measures
the curvature along them in a second reading (George et al., 2018).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature import kronecker
from bpext.core.forms import Convolution, Form, Need, Product, Rows, summarize
from bpext.core.forms.statistics import dense
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import add_gram, matmul, mirror
from bpext.core.kernels.moments import sum_of_squares
from bpext.core.kernels.precision import wide_like, widen
from bpext.errors import UsageError
from bpext.extensions.secondorder.kfac import LARGEST_FACTOR, SMALL_BLOCK
from bpext.operators.factored import Block, Factored, Matrix
from bpext.operators.problem import Batch, Problem
from bpext.operators.walks import FactoredCurvature, own_gradients, pieces, run_pass, weighted


class Options(NamedTuple):
    """As for `curvature_operator`."""

    columns: str = "sampled"
    mc_samples: int = 1
    joint_bias: bool = True
    largest_factor: int = LARGEST_FACTOR


def fit(problem: Problem, kind: str, options: Options) -> Factored:
    if kind == "diag_ggn":
        options = Options("exact", largest_factor=0)
    blocks = _Factors(problem, options, kind).blocks()
    corrected = {block.names[0]: block for block, has_factors in blocks if has_factors}
    if kind == "ekfac" and corrected:
        _correct(problem, options, corrected)
    for block, _ in blocks:
        _require_finite(block)
    return Factored(kind, problem.shapes, problem.dtype, problem.device, [b for b, _ in blocks])


def _require_finite(block: Block) -> None:
    if not block.trace().isfinite():
        raise UsageError(
            f"The curvature of '{block.names[0]}' is not finite. Check the batches and the "
            "model's gradients for such values, and use float32 in place of float16."
        )


class _Sums(dict[Any, Tensor]):
    """Running sums. A key is what is summed, and then the names of the parameters it is for."""

    def __init__(self, largest: int = 0) -> None:
        self.largest = largest
        self._waiting: tuple[list[str], Tensor, float] | None = None

    def add(self, key: Any, fresh: Tensor, factor: float = 1) -> None:
        if key in self:
            self[key].add_(fresh, alpha=factor)
        else:
            self[key] = fresh if factor == 1 else fresh * factor

    def add_outer(self, key: Any, rows: Tensor, factor: float) -> None:
        """The outer products of rows [..., D]; only their diagonal if D is too large."""
        rows = kronecker.as_matrix(rows)
        if (width := rows.shape[1]) > self.largest:
            self.add(key, kronecker.outer_sum(rows, 0), factor)
            return
        if key not in self:
            self[key] = wide_like(rows).new_zeros(width, width)
        add_gram(self[key], rows, factor)

    def add_outputs(self, name: str, rows: Tensor, factor: float) -> None:
        """A weight and its bias often have the same rows, which are then multiplied once."""
        rows = kronecker.as_matrix(rows)
        if self._waiting is not None and costs.may_look_at_values(rows.device):
            names, earlier, weight = self._waiting
            alike = weight == factor and name not in names and earlier.dtype is rows.dtype
            if alike and earlier.device == rows.device and torch.equal(earlier, rows):
                names.append(name)
                return
        self.flush()
        self._waiting = [name], rows, factor

    def flush(self) -> None:
        if self._waiting is not None:
            (names, rows, factor), self._waiting = self._waiting, None
            self.add_outer(("outputs", *names), rows, factor)


def _read(
    problem: Problem,
    options: Options,
    title: str,
    take: Callable[[str, Form, float, bool], None],
    names: Collection[str] = (),
) -> float:
    """Call `take(name, form, factor, is_new_batch)`. Returns what to divide by in the end.

    The curvature is the sum of `factor` times the outer products of the forms' columns.
    """
    samples = 0

    def work(batch: Batch) -> None:
        nonlocal samples
        seen: set[str] = set()

        def take_columns(name: str, form: Form) -> None:
            if form.numel:
                take(name, form, batch.factor, name not in seen)
                seen.add(name)

        def take_gradients(name: str, form: Form, weights: Tensor) -> None:
            if form.numel:
                take(name, weighted(form, weights), 1, True)

        if options.columns == "empirical":
            samples += len(own_gradients(problem, batch, take_gradients, names))
        elif batch.factor:
            draws = None if options.columns == "exact" else options.mc_samples
            run_pass(problem, batch, FactoredCurvature(problem, draws, take_columns), names)

    problem.read(work, title)
    return problem.divisor(samples if options.columns == "empirical" else None)


class _Factors:
    """The first reading.

    Attributes:
        biases: For each weight, the vector that its module names like a bias of it.
        seen: The matrices that each parameter has been used as; `None` for a use without factors.
        plain: The parameters that are to get no factors.
    """

    def __init__(self, problem: Problem, options: Options, title: str) -> None:
        self.problem, self.options, self.title = problem, options, title
        shapes = problem.shapes
        guesses = {name: "bias".join(name.rsplit("weight", 1)) for name in shapes}
        self.biases = {
            name: bias
            for name, bias in guesses.items()
            if len(shapes[name]) > 1 and len(shapes.get(bias, ())) == 1
        }
        self.wide = set(self.biases.values())
        self.plain = set(() if options.largest_factor else shapes)
        self.sums = _Sums(options.largest_factor)
        self.seen: dict[str, set[Matrix | None]] = {}

    def take(self, name: str, form: Form, factor: float, is_new_batch: bool) -> None:
        largest, sums = self.options.largest_factor, self.sums
        uses = None if name in self.plain else kronecker.uses_with_factors(form)
        seen = self.seen.setdefault(name, set())
        seen.add((uses and _matrix_of(uses[0])) or None)
        if len(seen) > 1:
            return
        if uses is None:
            if self.options.joint_bias and name in self.wide:
                sums.add(("signed", name), _signed_squares(dense(form)), factor)
            if form.numel <= (largest if name in self.wide else min(SMALL_BLOCK, largest)):
                sums.add_outputs(name, dense(form).reshape(-1, form.numel), factor)
            else:
                sums.add(("outputs", name), _squares(form).flatten(), factor)
            return
        for rows in kronecker.gradient_rows(uses, kronecker.EXPAND):
            sums.add_outputs(name, rows, factor)
        joins = self.options.joint_bias and name in self.biases and not isinstance(form, Rows)
        if joins:
            added = _bias_gradients(form)
            sums.add(("bias", name), sum_of_squares(added.flatten(0, 1)), factor)
            sums.add(("signed", name), _signed_squares(added), factor)
        for use in uses if is_new_batch else ():
            terms = use.samples * use.positions if use.real is None else int(use.real.sum())
            sums.add(("terms", name), form.like.new_full((), terms))
            if isinstance(use, Rows):
                shares = kronecker.input_factor([use], kronecker.EXPAND, largest)[0].values()
                sums.add(("inputs", name), shares, terms)
                continue
            for rows in kronecker.input_rows(use):  # A convolution's groups share one factor.
                sums.add_outer(("inputs", name), rows, 1 / rows.shape[2])
            if joins:
                sums.add(("input sums", name), _input_sum(use))

    def blocks(self) -> list[tuple[Block, bool]]:
        """Each block, and whether it has Kronecker structure."""
        problem = self.problem
        divisor = _read(problem, self.options, self.title, self.take)
        seen: dict[str, set[Matrix | None]] = {name: set() for name in problem.shapes}
        own = [(name, x and tuple(x)) for name, matrices in self.seen.items() for x in matrices]
        for name, fields in itertools.chain(*problem.ranks.gather(own)):
            seen[name].add(fields and Matrix(*fields))
        if mixed := {name for name, matrices in seen.items() if len(matrices) > 1}:
            # Their use differs from batch to batch, so that factors could not be added.
            self.plain, self.sums, self.seen = self.plain | mixed, _Sums(self.sums.largest), {}
            return self.blocks()
        sums = self._means(divisor)
        blocks = {}
        for name, parameter in problem.parameters.items():
            if size := parameter.numel():
                matrix, one = next(iter(seen[name]), None), widen(parameter.new_ones(1))
                outputs = sums["outputs", name] if seen[name] else one.new_zeros(size)
                factors = [outputs.to(one), sums.get(("inputs", name), one).to(one)]
                blocks[name] = Block([name], matrix or Matrix(size), factors), matrix is not None
        for name, bias in self.biases.items():
            joins = ("bias", name) in sums and bias in blocks and not blocks[bias][1]
            if joins and self._is_bias(sums, name, bias):
                _join(blocks[name][0], bias, sums["input sums", name])
                del blocks[bias]
        return list(blocks.values())

    def _means(self, divisor: float) -> dict[tuple[str, str], Tensor]:
        """All ranks' sums, normalised: the outputs' like the loss, the inputs' by their number."""
        with torch.no_grad(), torch_api.without_autocast():
            self.sums.flush()
        sums, found = self.problem.summed(self.sums), {}  # type: ignore[var-annotated]
        for (what, *names), total in sums.items():
            if what == "terms":
                continue
            total /= sums["terms", names[0]].clamp(min=1) if "input" in what else divisor
            if total.ndim == 2:
                mirror(total)
            for key in ((what, name) for name in names):
                found[key] = found[key] + total if key in found else total
        return found

    def _is_bias(self, sums: dict[tuple[str, str], Tensor], name: str, bias: str) -> bool:
        """A name proves nothing: the vector must have had the gradients of the layer's outputs."""
        expected, block = sums["bias", name], sums.get(("outputs", bias))
        if block is None or len(block) != len(expected):
            return False
        error = (expected - (block if block.ndim == 1 else block.diagonal())).norm()
        error += (sums["signed", name] - sums["signed", bias]).norm()
        return bool(error <= torch.finfo(self.problem.coarsest).eps ** 0.5 * expected.norm())


def _squares(form: Form) -> Tensor:
    return summarize(form, [Need.SUM_OF_SQUARES])[Need.SUM_OF_SQUARES]


def _signed_squares(gradients: Tensor) -> Tensor:
    """Over [V, N, O]. Unlike squares, they tell a subtracted vector from an added one."""
    gradients = widen(gradients)
    return (gradients * gradients.abs()).sum((0, 1))


def _matrix_of(use: Product | Convolution | Rows) -> Matrix:
    if not isinstance(use, Convolution):
        return Matrix(int(use.grads.shape[3]), int(kronecker.inputs_come_first(use)))
    if not use.geometry.transposed:
        return Matrix(int(use.shape[0]))
    return Matrix(int(use.grads.shape[3]), int(use.geometry.groups), math.prod(use.shape[2:]))


def _bias_gradients(form: Form) -> Tensor:
    """Those of a vector that is added to the layer's outputs, [V, N, O]."""
    uses = kronecker.uses_with_factors(form)
    if uses is None:
        raise UsageError("A weight was used otherwise in a second reading. Pass joint_bias=False.")
    return kronecker.gradient_rows(uses, kronecker.REDUCE)[0].flatten(2).to(form.like.dtype)


def _input_sum(use: Any) -> Tensor:
    total = use.inputs.sum(0, keepdim=True, dtype=use.like.dtype)
    if isinstance(use, Product):
        return total.sum((0, 1))
    return use.patches(total).sum((0, 1)).view(use.geometry.groups, -1).mean(0)


def _join(block: Block, bias: str, mean: Tensor) -> None:
    """A bias is the weight of an input that is always 1."""
    assert block.factors is not None
    outputs, inputs = block.factors
    border = F.pad(mean.to(inputs), (0, 1), value=1)
    if inputs.ndim == 1:
        inputs = F.pad(inputs, (0, 1), value=1)
    else:
        inputs = F.pad(inputs, (0, 1, 0, 1))
        inputs[-1], inputs[:, -1] = border, border
    block.names, block.factors = [*block.names, bias], [outputs, inputs]


def _correct(problem: Problem, options: Options, blocks: dict[str, Block]) -> None:
    sums = _Sums()
    for name, block in blocks.items():
        if block.trace().isfinite():
            sums[name], block.factors = block.eigenvalues().zero_(), None
    if len(sums) < len(blocks):
        return  # The caller names the block.

    def take(name: str, form: Form, factor: float, _: bool) -> None:
        sums.add(name, _squares_along(blocks[name], form), factor)

    divisor = _read(problem, options, "ekfac eigenvalues", take, blocks)
    for name, total in problem.summed(sums).items():
        blocks[name].values = total.to(sums[name]).div_(divisor)


def _squares_along(block: Block, form: Form) -> Tensor:
    """The sum of the squares of the form's gradients in the block's eigenbasis, [O, I]."""
    has_bias, shape = len(block.names) > 1, block.eigenvalues().shape
    left, right = (basis if basis is None else basis.to(form.like) for basis in block.bases)
    sides = [len(basis) for basis in block.bases if basis is not None]

    def turned(factor: Tensor, basis: Tensor | None) -> Tensor:
        return widen(factor) if basis is None else matmul(widen(factor), basis)

    if isinstance(form, Rows):
        table = _squares(Rows(turned(form.grads, left), form.indices, form.shape))
        return block.matrix.of(table[None])[0]
    is_convolution = isinstance(form, Convolution) and form.geometry.groups == 1
    # Turn the factors at each position, or else each explicit gradient.
    if (is_convolution or isinstance(form, Product)) and (
        form.positions * sum(side**2 for side in sides) <= shape.numel() * sum(sides)  # type: ignore[attr-defined]
    ):
        layer: Any = form
        grads = layer.grads_by_position() if is_convolution else layer.grads
        inputs = layer.patches(layer.inputs) if is_convolution else layer.inputs
        inputs = F.pad(inputs, (0, 1), value=1) if has_bias else inputs
        return _squares(Product(turned(grads, left), turned(inputs, right)))

    def explicit(piece: Form) -> Tensor:
        matrices = block.matrix.of(dense(piece).flatten(0, 1))
        if has_bias:
            matrices = torch.cat([matrices, _bias_gradients(piece).flatten(0, 1)[..., None]], 2)
        return block.rotated(matrices.to(block.eigenvalues())).square().sum(0)

    return functools.reduce(torch.add, (explicit(piece) for _, piece in pieces(form)))
