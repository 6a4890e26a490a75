"""Operators that run the model over all batches for each product."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.jacobian import make_rereadable
from bpext.core.curvature.products import gauss_newton_product
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives.hessians import Parts
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.forms import Form
from bpext.core.forms.statistics import dense
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.slicing import slices
from bpext.core.kernels.unit_scale import at_unit_scale
from bpext.errors import BpextError, BpextWarning, UsageError
from bpext.extensions.secondorder.columns import columns_at_once
from bpext.extensions.secondorder.products import GGNMP
from bpext.hessianfree.walking import walking
from bpext.operators.base import CurvatureOperator, Solver, split
from bpext.operators.conjugate import conjugate_gradients
from bpext.operators.factored import Factored
from bpext.operators.fitting import Options, fit
from bpext.operators.problem import Problem
from bpext.operators.walks import FIELD, held_gradients, pieces, require_curvature, run_pass
from bpext.study.batches import progress_bar
from bpext.study.setting import Batch

#: A tensor [K, *shape] for each parameter, by its name.
Vectors = dict[str, Tensor]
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
        if problem.totals is None:  # A first reading notes the loss, and shows faults early.
            problem.read(lambda batch: None, kind, extends=False)
        problem.divisor()  # Raises if every target is masked.

    def _multiply(self, rows: Tensor) -> Tensor:
        is_narrow = any(x is torch.float16 for x in self._problem.dtypes)
        return at_unit_scale(self._product, rows) if is_narrow else self._product(rows)

    def _product(self, rows: Tensor) -> Tensor:
        problem, result, samples = self._problem, torch.zeros_like(rows), 0
        if problem.ranks.size > 1:
            entries = rows[:, :: max(rows.shape[1] // 1024, 1)].nan_to_num().tolist()
            problem.ranks.require_same("vectors", hash(tuple(map(tuple, entries))))
        given, found = split(rows, self.shapes), split(result, self.shapes)
        given = {name: x.to(problem.parameters[name].device) for name, x in given.items()}

        def work(batch: Batch) -> None:
            nonlocal samples
            if self.kind == "fisher":
                samples += _add_fisher(problem, batch, given, found)
            elif batch.factor:
                sums = _BatchProducts(problem, batch, given, found)
                if self.kind == "hessian":
                    sums.add_hessian()
                else:
                    run_pass(problem, batch, sums)

        problem.read(work, extends=self.kind != "hessian")
        divisor = problem.divisor(samples if self.kind == "fisher" else None)
        return problem.summed({0: result})[0].div_(divisor)

    def _solve(self, rows: Tensor, damping: Any, solver: Solver) -> Tensor:
        if isinstance(damping, Mapping):
            raise self._matrix_free("takes one number as its damping")
        tolerance, most, given = solver
        if not (tolerance is None or 0 < tolerance < 1) or most < 1:
            raise ValueError(
                "tolerance must lie between 0 and 1, and max_iterations be positive, not "
                f"{tolerance!r} and {most!r}."
            )
        inverse = self._preconditioner(given)
        least = 0.0 if inverse is None else _LEAST_DAMPING * float(inverse.trace()) / self.shape[0]
        shift = damping if damping and inverse is given else max(damping, least)

        def precondition(x: Tensor) -> Tensor:
            return inverse._solve(x, shift, solver) if inverse and least else x

        def multiply(x: Tensor) -> Tensor:
            next(ticks)
            return self._multiply(x).add_(x, alpha=damping)

        aim = tolerance or _TOLERANCES[self._problem.coarsest.itemsize]
        title = "conjugate gradients"
        with progress_bar(itertools.count(), self._problem.progress, title, "product") as bar:
            ticks = iter(bar)
            enough = tolerance or aim**0.5
            return conjugate_gradients(multiply, precondition, rows, aim, enough, most)

    def _preconditioner(self, given: CurvatureOperator | str | None) -> Factored | None:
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


def _add(total: Tensor, part: Tensor, factor: float = 1) -> None:
    total.add_(part.to(total.device), alpha=factor)


class _BatchProducts(GGNMP):
    """Adds a batch's products with `given` to `found`: as an extension, the Gauss-Newton ones."""

    def __init__(self, problem: Problem, batch: Batch, given: Vectors, found: Vectors) -> None:
        super().__init__(FIELD)
        self.problem, self.batch, self.given, self.found = problem, batch, given, found

    def start(self, backward: BackwardPass) -> None:
        backward.runs_engine = False
        objective = self.objective(backward)
        terms = [self.loss_term(loss, backward) for loss in objective.losses]
        require_curvature(objective)
        ops = backward.graph.ordered(op for op in objective.below if op.leaf is None)
        make_rereadable(ops)
        leaves = [Edge(leaf, 0) for leaf in objective.leaves]
        self._add(functools.partial(gauss_newton_product, ops, terms), ops, leaves)

    def add_hessian(self) -> None:
        value, parameters = self.batch.value, list(self.problem.parameters.values())
        with walking([value], parameters, detach=True) as jacobian:
            seeds = {jacobian.graph.roots[0]: torch.ones_like(value)}
            if leaves := [edge for edge in jacobian.inputs if edge]:
                hessian = SecondDerivative(jacobian.ops, seeds, leaves)
                self._add(hessian.multiply, jacobian.ops, leaves)

    def _add(
        self, multiply: Callable[[Parts], Parts], ops: Sequence[Operation], leaves: list[Edge]
    ) -> None:
        names = {edge: self.problem.names[id(edge.op.leaf)] for edge in leaves}
        count = len(next(iter(self.given.values())))
        activations = (op for op in ops if not op.source)
        at_once = 1 if count == 1 else columns_at_once(activations, (edge.op for edge in leaves))
        for part in slices(count, at_once):
            vectors = {edge: self.given[name][part] for edge, name in names.items()}
            for edge, product in multiply(vectors).items():
                _add(self.found[names[edge]][part], product, self.batch.factor)


def _add_fisher(problem: Problem, batch: Batch, given: Vectors, found: Vectors) -> int:
    """Add the sum of g_n (g_n . v) to `found`, and return the number of samples."""
    forms, weights = held_gradients(problem, batch)
    with torch.no_grad(), torch_api.without_autocast():
        total = weights.new_zeros(len(weights), len(next(iter(given.values()))))
        for name, form in forms.items():
            _add(total, dots(form, given[name]))
        shares = (total * weights.square()[:, None]).T
        for name, form in forms.items():
            for part in _combinations(form, shares.to(form.like)):
                _add(found[name], part)
    return len(weights)


def dots(form: Form, vectors: Tensor) -> Tensor:
    """Return the inner products [N, K] of the form's gradients with `vectors` [K, *P]."""
    return form.dots_with(vectors.to(form.like))


def _combinations(form: Form, shares: Tensor) -> Iterator[Tensor]:
    """Yield terms that add up to the sums of shares[k, n] * g[n], as [K, *P]."""
    if len(shares) == 1:
        yield form.weighted_sum(shares[0])[None]
        return
    for part, piece in pieces(form):
        explicit = dense(piece).reshape(piece.samples, form.numel)
        yield matmul(shares[:, part], explicit).view(len(shares), *form.shape)
