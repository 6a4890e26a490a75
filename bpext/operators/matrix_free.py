"""Operators that run the model over all batches for each product."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.jacobian import push_through
from bpext.core.curvature.products import multiplied
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.forms import Form
from bpext.core.forms.statistics import dense
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.slicing import slices
from bpext.errors import BpextError, BpextWarning, FlatLossWarning, UsageError, warn
from bpext.extensions.secondorder.columns import MOST_COLUMNS
from bpext.extensions.secondorder.products import MatrixProduct
from bpext.hessianfree.walking import walking
from bpext.operators.base import CurvatureOperator, split
from bpext.operators.conjugate import conjugate_gradients
from bpext.operators.factored import Factored
from bpext.operators.fitting import FLAT, Options, fit
from bpext.operators.hessian import WholeHessian
from bpext.operators.problem import Batch, Problem
from bpext.operators.walks import FIELD, held_gradients, names_by_id, pieces, run_pass
from bpext.study.batches import progress_bar

Parts = dict[str, Tensor]
#: What conjugate gradients aim at, by the size of the coarsest dtype.
_TOLERANCES = {8: 1e-10, 4: 1e-5, 2: 1e-2}
#: EKFAC's least damping as a preconditioner, in mean eigenvalues. Most of a true curvature's are
#: near zero, a cluster that costs few iterations, and which a finer preconditioner would spread.
_LEAST_DAMPING = 10


class MatrixFree(CurvatureOperator):
    """The kinds "ggn", "hessian" and "fisher"."""

    def __init__(self, kind: str, problem: Problem, ekfac: Factored | None = None) -> None:
        super().__init__(kind, problem.shapes, problem.dtype, problem.device)
        self._problem = problem
        if ekfac is not None:
            self._ekfac = ekfac
        self._is_curved = kind != "ggn"
        if problem.totals is None:  # It notes which function this is, and shows faults early.
            problem.read(lambda batch: None, kind, extends=False)
        self._divisor = problem.divisor()

    def _multiply(self, rows: Tensor) -> Tensor:
        problem, result, samples = self._problem, torch.zeros_like(rows), []
        if problem.ranks.size > 1:
            ends = rows[:, :: max(rows.shape[1] // 1024, 1)].nan_to_num().tolist()
            problem.ranks.require_same("vectors", hash(tuple(map(tuple, ends))))
        given, found = split(rows, self.shapes), split(result, self.shapes)
        given = {name: x.to(problem.parameters[name].device) for name, x in given.items()}

        def work(batch: Batch) -> None:
            if self.kind == "fisher":
                samples.append(_add_fisher(problem, batch, given, found))
            elif batch.factor and self.kind == "hessian":
                _add_hessian(problem, batch, given, found)
            elif batch.factor:
                extension = GaussNewtonProduct(problem, batch, given, found, self._is_curved)
                run_pass(problem, batch, extension)
                self._is_curved = extension.is_curved

        problem.read(work, extends=self.kind != "hessian")
        counts, curved = zip(*problem.ranks.gather((sum(samples), self._is_curved)))
        if not any(curved):
            warn(FlatLossWarning, FLAT)
        by_samples = self.kind == "fisher" and problem.normalizer.averages
        return problem.summed({0: result})[0].div_(sum(counts) if by_samples else self._divisor)

    def _solve(self, rows: Tensor, damping: float, *options: Any) -> Tensor:
        tolerance, most, given = options
        if not (tolerance is None or 0 < tolerance < 1) or most < 1:
            raise ValueError(
                "tolerance must lie between 0 and 1, and max_iterations be positive, not "
                f"{tolerance!r} and {most!r}."
            )
        inverse = self._preconditioner(given)
        least = 0.0 if inverse is None else _LEAST_DAMPING * float(inverse.trace()) / self.shape[0]
        shift = damping if damping and inverse is given else max(damping, least)

        def precondition(x: Tensor) -> Tensor:
            return inverse._solve(x, shift) if inverse and least else x

        def multiply(x: Tensor) -> Tensor:
            advance()
            return self._multiply(x).add_(x, alpha=damping)

        aim = tolerance or _TOLERANCES[self._problem.coarsest.itemsize]
        bar = progress_bar(iter(()), self._problem.progress, "conjugate gradients", "product")
        with bar as advance:
            enough = tolerance or aim**0.5
            return conjugate_gradients(multiply, precondition, rows, aim, enough, most)

    def _preconditioner(self, given: Any) -> Factored | None:
        shapes = list(self.shapes.values())
        if given is None or (isinstance(given, Factored) and list(given.shapes.values()) == shapes):
            return given
        if given != "ekfac":
            raise UsageError(
                'preconditioner must be "ekfac", None, or a diagonal or factored operator for the '
                f"same parameters, not {given!r}."
            )
        return self._ekfac

    @functools.cached_property
    def _ekfac(self) -> Factored | None:
        columns = "empirical" if self.kind == "fisher" else "sampled"
        # It only saves iterations. A fault that matters shows in the products as well.
        with suppress(BpextError), warnings.catch_warnings():
            warnings.simplefilter("ignore", BpextWarning)
            return fit(self._problem, "ekfac", Options(columns))
        return None


def _chunks(ops: Sequence[Operation], given: Parts) -> list[slice]:
    """As many vectors at once as keep the widest activation's within the cost model's budget."""
    first = next(iter(given.values()))
    if len(first) == 1:
        return [slice(0, 1)]
    widest = max((math.prod(x) for op in ops if not op.source for x in op.shapes), default=1)
    budget = 4 * costs.block_numbers(first.device) // max(widest, 1)
    return slices(len(first), min(budget, 4 * MOST_COLUMNS))


def _add(total: Tensor, part: Tensor, factor: float = 1) -> None:
    total.add_(part.to(total.device), alpha=factor)


class GaussNewtonProduct(MatrixProduct):
    """Adds J^T H J v for a batch, with the loss Hessians of GGNMP. No ordinary pass is run."""

    def __init__(
        self, problem: Problem, batch: Batch, given: Parts, found: Parts, is_curved: bool
    ) -> None:
        super().__init__(FIELD)
        self.names, self.factor = names_by_id(problem), batch.factor
        self.given, self.found, self.is_curved = given, found, is_curved

    def start(self, backward: BackwardPass) -> None:
        backward.runs_engine = False
        objective = self.objective(backward)
        terms = [self._loss_term(loss, backward) for loss in objective.losses]
        self.is_curved = self.is_curved or any(
            self.closed_form(loss) or not loss.second_derivative().is_zero()
            for loss in objective.losses
        )
        ops = [op for op in backward.graph.order if op in objective.below and op.leaf is None]
        leaves = {Edge(leaf, 0): self.names[id(leaf.leaf)] for leaf in objective.leaves}
        for op in ops:
            if torch_api.saves_through_hooks(op.node):
                torch_api.make_rereadable(op.node)
        for part in _chunks(ops, self.given):
            starts = {edge: self.given[name][part].to(edge.dtype) for edge, name in leaves.items()}
            pushed = push_through(ops, starts, objective.edges)
            seeds = multiplied(terms, pushed)
            for edge, product in nodes.pull_through(ops, seeds, leaves).items():
                _add(self.found[leaves[edge]][part], product, self.factor)


def _add_hessian(problem: Problem, batch: Batch, given: Parts, found: Parts) -> None:
    with walking([batch.value], list(problem.parameters.values()), detach=True) as jacobian:
        leaves = {edge: name for edge, name in zip(jacobian.inputs, given) if edge}
        second = WholeHessian(jacobian, batch.value)
        for part in _chunks(jacobian.ops, given) if leaves else ():
            vectors = {edge: given[name][part] for edge, name in leaves.items()}
            for edge, product in second.multiply(vectors).items():
                _add(found[leaves[edge]][part], product, batch.factor)


def _add_fisher(problem: Problem, batch: Batch, given: Parts, found: Parts) -> int:
    """Add the sum of g_n (g_n . v). Returns the number of samples."""
    forms, weights = held_gradients(problem, batch)
    with torch.no_grad(), torch_api.without_autocast():
        dots = weights.new_zeros(len(weights), len(next(iter(given.values()))))
        for name, form in forms.items():
            add_dots(dots, form, given[name])
        shares = (dots * weights.square()[:, None]).T
        for name, form in forms.items():
            for part in _combinations(form, shares.to(form.like)):
                _add(found[name], part)
    return len(weights)


def add_dots(total: Tensor, form: Form, vectors: Tensor) -> None:
    """Add the inner products [N, K] of the form's gradients with `vectors` [K, *P]."""
    if form.numel:
        _add(total, form.dots_with(vectors.to(form.like)))


def _combinations(form: Form, shares: Tensor) -> Iterator[Tensor]:
    """Terms that add up to the sums of shares[k, n] * g[n], as [K, *P]."""
    if len(shares) == 1:
        yield form.weighted_sum(shares[0])[None]
        return
    for part, piece in pieces(form):
        explicit = dense(piece).reshape(piece.samples, form.numel)
        yield matmul(shares[:, part], explicit).view(len(shares), *form.shape)
