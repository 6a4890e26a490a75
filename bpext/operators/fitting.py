"""Estimate the blocks of a diagonal or factored operator from the forms of all batches.

Positions count as further samples ("expand"), unless no loss term reads them.
EKFAC keeps the factors' eigenvectors, and measures
the curvature along them in a second reading (George et al., 2018).
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature import kronecker
from bpext.core.curvature.kronecker import EXPAND, LARGEST_FACTOR
from bpext.core.forms import Convolution, Dense, Form, Product, Rows
from bpext.core.forms.statistics import dense
from bpext.core.forms.uses import weighted
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.precision import widen
from bpext.errors import UsageError, warn
from bpext.operators.blocks import Block, Matrix
from bpext.operators.eigenbasis import bias_gradients, squares_along
from bpext.operators.factored import Factored
from bpext.operators.problem import Problem
from bpext.operators.reach import ReadPositions
from bpext.operators.walks import FactoredCurvature, own_gradients, run_pass
from bpext.study.setting import Batch

#: In place of a `Matrix`: the parameter has had the gradients of its layer's bias.
_JOINED = Matrix(0)


class Options(NamedTuple):
    """The options of `curvature_operator` for the factored kinds."""

    columns: str = "sampled"
    mc_samples: int = 1
    joint_bias: bool = True
    largest_factor: int = LARGEST_FACTOR


def fit(problem: Problem, kind: str, options: Options) -> Factored:
    if kind == "diag_ggn":
        options = Options("exact", largest_factor=0)
    kronecker.require_room(problem.parameters.values(), options.largest_factor, copies=2)
    blocks, factored = _Factors(problem, options, kind).blocks()
    plain = [x.names[0] for x in blocks if x.names[0] not in factored and x.trace()]
    lost = [name for name in plain if kronecker.is_diagonal_only(problem.shapes[name])]
    if lost and options.largest_factor:
        warn(*kronecker.lost_factors(lost))
    for block in blocks:
        if not block.trace().isfinite():
            raise UsageError(
                f"The curvature of '{block.names[0]}' is not finite. Check the batches and the "
                "model's gradients for such values, and use float32 in place of float16."
            )
    if kind == "ekfac" and factored:
        _correct(problem, options, factored)
    return Factored(kind, problem.shapes, blocks)


def _read(
    problem: Problem,
    options: Options,
    title: str,
    take: Callable[[str, Form, float], None],
    names: Collection[str] = (),
    finish: Callable[[Batch], None] | None = None,
) -> float:
    """Call `take(name, form, factor)`, and `finish` after each batch. Return what to divide by.

    The curvature is the sum of `factor` times the outer products of the forms' columns.
    """
    samples, keeps_graph = 0, finish is not None

    def take_gradients(name: str, form: Form, weights: Tensor) -> None:
        take(name, weighted(form, weights), 1)

    def work(batch: Batch) -> None:
        nonlocal samples
        if options.columns == "empirical":
            samples += len(own_gradients(problem, batch, take_gradients, names, keeps_graph))
        elif batch.factor:
            draws = None if options.columns == "exact" else options.mc_samples
            walk = FactoredCurvature(problem, draws, lambda name, x: take(name, x, batch.factor))
            run_pass(problem, batch, walk, names, keeps_graph)
        if finish is not None:
            finish(batch)

    problem.read(work, title)
    return problem.divisor(samples if options.columns == "empirical" else None)


class _Factors:
    """The first reading.

    A name proves nothing, so a bias joins its weight's block only if it has had the gradients of
    the layer's outputs. Whichever of the two arrives first waits for the other.

    Attributes:
        plain: The parameters that are to get no factors, and to join no block.
        biases: For each weight, the vector that its module names like a bias of it.
        seen: The matrices that each parameter has been used as; `None` for a use without factors.
    """

    def __init__(
        self, problem: Problem, options: Options, title: str, plain: Collection[str] = ()
    ) -> None:
        self.problem, self.options, self.title = problem, options, title
        shapes = problem.shapes
        self.plain = set(plain if options.largest_factor else shapes)
        guesses = {name: "bias".join(name.rsplit("weight", 1)) for name in shapes}
        self.biases = {
            name: bias
            for name, bias in guesses.items()
            if len(shapes[name]) > 1 and len(shapes.get(bias, ())) == 1
        }
        self._vectors = set(self.biases.values())
        self._may_join = self._vectors - self.plain if options.joint_bias else set()
        self.seen: dict[str, set[Matrix | None]] = {name: set() for name in shapes}
        self._sums = {name: kronecker.FactorSums(options.largest_factor) for name in shapes}
        self._positions = ReadPositions(problem)
        self._input_sums: dict[str, kronecker.RunningSum] = defaultdict(kronecker.RunningSum)
        self._waiting: dict[str, dict[str, tuple[Tensor, Any]]] = defaultdict(dict)

    def take(self, name: str, form: Form, factor: float) -> None:
        if name in self._may_join:
            self._offer(name, "found", dense(form), factor)
            return
        uses = None if name in self.plain else kronecker.uses_with_factors(form)
        self.seen[name].add(None if uses is None else _matrix_of(uses[0]))
        if len(self.seen[name]) > 1:
            return
        if uses is None:
            self._sums[name].add_block(form, name in self._vectors, factor)
            return
        self._sums[name].add_outputs(uses, EXPAND, factor)
        self._positions.see(name, uses)
        if self.biases.get(name) in self._may_join and not isinstance(uses[0], Rows):
            size = add_up(torch.linalg.vector_norm(x.grads, dtype=form.like.dtype) for x in uses)
            self._offer(self.biases[name], "expected", bias_gradients(form), size)

    @torch.no_grad()
    def _add_inputs(self, batch: Batch) -> None:
        with torch_api.without_autocast():
            for name, uses in self._positions.inputs(batch).items():
                self._sums[name].add_inputs(uses, EXPAND)
                if self.biases.get(name) in self._may_join and not isinstance(uses[0], Rows):
                    self._input_sums[name].add(add_up(map(_input_sum, uses)))

    def _offer(self, bias: str, role: str, gradients: Tensor, scale: Any) -> None:
        """Take "found" gradients with their factor, or "expected" ones with their terms' norm."""
        if role in self._waiting[bias]:
            self._settle(bias)
        self._waiting[bias][role] = gradients, scale
        if len(self._waiting[bias]) == 2:
            self._settle(bias)

    def _settle(self, bias: str) -> None:
        """Compare a bias's gradients with the expected ones. If they differ, add to its block."""
        waiting, rounding = self._waiting.pop(bias), torch.finfo(self.problem.coarsest).eps ** 0.5
        joins = len(waiting) == 2 and _agree(waiting["found"][0], *waiting["expected"], rounding)
        self.seen[bias].add(_JOINED if joins else None)
        if "found" in waiting and not joins:
            gradients, factor = waiting["found"]
            self._sums[bias].add_block(Dense(gradients), True, factor)

    def blocks(self) -> tuple[list[Block], dict[str, Block]]:
        """Return all blocks, and by their weight's name those with Kronecker structure."""
        problem, seen = self.problem, self.seen
        divisor = _read(problem, self.options, self.title, self.take, (), self._add_inputs)
        with torch.no_grad(), torch_api.without_autocast():
            for bias in list(self._waiting):
                self._settle(bias)
        own = self._totals()
        listing = [(name, x and tuple(x)) for name, matrices in seen.items() for x in matrices]
        for name, fields in itertools.chain(*problem.ranks.gather(listing)):
            seen[name].add(fields and Matrix(*fields))
        if mixed := {name for name, matrices in seen.items() if len(matrices) > 1}:
            # Their use differs from batch to batch, so that factors could not be added.
            return _Factors(problem, self.options, self.title, self.plain | mixed).blocks()
        totals, blocks, factored = problem.summed(own), [], {}
        for name, parameter in problem.parameters.items():
            matrix, size = next(iter(seen[name]), None), parameter.numel()
            if not size or matrix == _JOINED:
                continue
            one = widen(parameter.new_ones(1))
            outputs = totals.get(("outputs", name), one.new_zeros(size)).div_(divisor).to(one)
            blocks.append(block := Block([name], matrix or Matrix(size), [outputs, one]))
            if matrix is not None:
                terms = totals["terms", name].clamp(min=1)
                inputs = totals["inputs", name].div_(terms).to(one)
                if name in self.biases and _JOINED in seen[self.biases[name]]:
                    inputs = _with_ones(inputs, totals["input sums", name] / terms)
                    block.names = [name, self.biases[name]]
                block.factors, factored[name] = [outputs, inputs], block
        return blocks, factored

    def _totals(self) -> dict[tuple[str, str], Tensor]:
        """Collect this rank's sums, by what they are and whose."""
        totals = {("input sums", name): x.total() for name, x in self._input_sums.items()}
        for name, sums in self._sums.items():
            if not sums.outputs.is_empty():
                totals["outputs", name] = sums.outputs.total()
            if not sums.inputs.is_empty():
                totals["inputs", name] = inputs = sums.inputs.total()
                totals["terms", name] = inputs.new_zeros(()) + sums.terms
        return totals


def _agree(found: Tensor, expected: Tensor, terms: Tensor, rounding: float) -> bool:
    """Compare two sums. They may be only the rounding of their terms, as for a bias of keys."""
    if found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= rounding * expected.norm().maximum(terms))


def _matrix_of(use: Product | Convolution | Rows) -> Matrix:
    if not isinstance(use, Convolution):
        return Matrix(int(use.grads.shape[3]), int(kronecker.inputs_come_first(use)))
    if not use.geometry.transposed:
        return Matrix(int(use.shape[0]))
    return Matrix(int(use.grads.shape[3]), int(use.geometry.groups), math.prod(use.shape[2:]))


def _input_sum(use: Any) -> Tensor:
    if isinstance(use, Convolution) and use.real is not None:
        parts = kronecker.input_rows(use)
        return add_up(x.sum((0, 1), dtype=use.like.dtype).mean(0) for x in parts)
    total = use.inputs.sum(0, keepdim=True, dtype=use.like.dtype)
    if isinstance(use, Product):
        return total.sum((0, 1))
    return use.patches(total).sum((0, 1)).view(use.geometry.groups, -1).mean(0)


def _with_ones(inputs: Tensor, mean: Tensor) -> Tensor:
    """Widen an input factor for a bias, which is the weight of an input that is always 1."""
    if inputs.ndim == 1:
        return F.pad(inputs, (0, 1), value=1)
    inputs = F.pad(inputs, (0, 1, 0, 1))
    inputs[-1] = inputs[:, -1] = F.pad(mean.to(inputs), (0, 1), value=1)
    return inputs


def _correct(problem: Problem, options: Options, blocks: dict[str, Block]) -> None:
    """Replace the blocks' eigenvalues by the curvature along their eigenvectors."""
    sums = {name: block.eigenvalues().zero_() for name, block in blocks.items()}
    for block in blocks.values():
        block.factors = None

    def take(name: str, form: Form, factor: float) -> None:
        sums[name].add_(squares_along(blocks[name], form), alpha=factor)

    divisor = _read(problem, options, "ekfac eigenvalues", take, blocks)
    for name, total in problem.summed(sums).items():
        blocks[name].values = total.to(sums[name]).div_(divisor)
