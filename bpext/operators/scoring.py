"""Read the training set for influence scores, and keep them all or the best."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.forms import Form, Need, summarize
from bpext.core.forms.statistics import dense
from bpext.core.kernels import memory
from bpext.core.kernels.slicing import slices
from bpext.errors import SolveError, UnsupportedError, UsageError
from bpext.operators.base import CurvatureOperator, Solver, split
from bpext.operators.factored import Factored
from bpext.operators.fitting import Options, fit
from bpext.operators.matrix_free import MatrixFree, dots
from bpext.operators.order import among_all, require_repeated_order, stated_places
from bpext.operators.problem import Problem
from bpext.operators.walks import held_gradients, own_gradients, pieces
from bpext.study.setting import Batch
from bpext.utils.arguments import not_negative, positive_integer

#: The default damping, in mean eigenvalues of EKFAC.
RELATIVE_DAMPING = 0.1
#: How many vectors [P] each method holds for a query.
_COPIES = {"dot": 3, "ekfac": 5, "cg": 12}
#: The queries that are scored in one reading take a quarter of the free memory, and at most this.
_MOST_BYTES = 2**33


class Scoring:
    """The curvature that the scores are taken with, and the readings that give them."""

    def __init__(
        self,
        training: Problem,
        method: str,
        damping: Any,
        curvature: CurvatureOperator | None,
        options: Options,
        solver: Solver,
        top_k: int | None,
    ) -> None:
        if method not in _COPIES:
            raise ValueError(f"method must be one of {tuple(_COPIES)}, not {method!r}.")
        if curvature is not None and not isinstance(curvature, CurvatureOperator):
            raise TypeError(
                f"curvature must be an operator, not {curvature!r}. See `load_operator`."
            )
        if curvature is not None and (method != "ekfac" or options != Options()):
            raise ValueError(
                "With `curvature`, nothing is fitted. Leave out `method` and its options."
            )
        if damping is not None and method != "dot" and not isinstance(damping, Mapping):
            damping = not_negative(damping, "damping must be")
        self.top_k = None if top_k is None else positive_integer(top_k, "top_k must be")
        with training.ranks.together():
            self.places = stated_places(training.batches, training.ranks)
        self.training, self.solver, self.operator = training, solver, curvature
        training.keeps_order = True
        if curvature is not None:
            curvature.require_parameters(training.shapes)
        elif method != "dot":
            curvature = ekfac = fit(training, "ekfac", options)
            self.operator = ekfac if method == "ekfac" else MatrixFree("ggn", training, ekfac)
        self.copies = _COPIES["cg" if isinstance(self.operator, MatrixFree) else method]
        if damping is None and curvature is not None:
            if not isinstance(curvature, Factored):
                raise UsageError(f'A "{curvature.kind}" operator has no default. Pass `damping`.')
            if not (damping := RELATIVE_DAMPING * float(curvature.trace()) / training.size):
                raise SolveError('The curvature is zero. Pass a positive damping, or method="dot".')
        self.damping = damping

    def rows_at_once(self) -> int:
        budget = min(memory.free_bytes(self.training.device) / 4, _MOST_BYTES)
        each = self.copies * self.training.size * self.training.dtype.itemsize
        return max(int(budget / each), 1)

    @torch.no_grad()
    def _solved(self, rows: Tensor) -> Tensor:
        if (operator := self.operator) is None:
            return rows
        given = rows.to(operator.device, operator.dtype)
        return operator._solve(given, self.damping, self.solver).to(rows)

    def against(self, queries: list[Tensor]) -> Any:
        """Return the scores for these parts [q, P] of the queries' gradients. Empty the list."""
        rows = queries[0] if len(queries) == 1 else torch.cat(queries)
        queries.clear()
        self.training.ranks.require_same("queries", count := len(rows))
        rows = self._solved(rows)
        vectors = {name: x.contiguous() for name, x in split(rows, self.training.shapes).items()}
        del rows
        return self._scores(count, lambda name, form: dots(form, vectors[name]), power=1)

    def of_themselves(self) -> Any:
        """Return each training sample's score for itself as the query, in one row."""
        if self.operator is None:
            return self._scores(1, _squared_norms, power=2)
        if not isinstance(self.operator, Factored):
            return self._by_solves()
        inverse = self.operator.inverse_forms(self.damping)
        return self._scores(1, lambda name, form: inverse[name](form).T, power=2, names=inverse)

    def _scores(
        self,
        count: int,
        part: Callable[[str, Form], Tensor],
        power: int,
        names: Collection[str] = (),
    ) -> Any:
        """Read the data once. `part` gives a parameter's part of a batch's scores, [n, count]."""
        problem, kept = self.training, _Kept(self.training, count, self.top_k)

        def work(batch: Batch) -> None:
            def take(name: str, form: Form, weights: Tensor) -> None:
                kept.next(len(weights)).add_(part(name, form).to(weights))

            weights = own_gradients(problem, batch, take, names)
            kept.next(len(weights)).mul_(weights[:, None] ** power)
            kept.keep(len(weights))

        problem.read(work, "influence")
        require_repeated_order(problem)
        return kept.result(self.places)

    def _by_solves(self) -> Any:
        problem, kept = self.training, _Kept(self.training, 1, self.top_k)
        if problem.ranks.size > 1:
            raise UnsupportedError('Ranks would solve for different samples. Use method="ekfac".')

        def work(batch: Batch) -> None:
            forms, weights = held_gradients(problem, batch)
            for part in slices(len(weights), self.rows_at_once()):
                rows = gradient_rows(problem, forms, weights, part)
                kept.next(len(rows))[:, 0] = (rows * self._solved(rows)).sum(1)
                kept.keep(len(rows))

        (outer := copy.copy(problem)).read(work, "influence")
        require_repeated_order(outer)
        return kept.result(self.places)


def _squared_norms(name: str, form: Form) -> Tensor:
    return summarize(form, [Need.SQUARED_NORMS])[Need.SQUARED_NORMS][:, None]


class _Kept:
    """The scores so far, or the best of them.

    They share one buffer, since a small tensor for each batch would keep the heap from shrinking.
    """

    def __init__(self, problem: Problem, count: int, top_k: int | None) -> None:
        self.ranks, self.top_k, self.filled, self.seen = problem.ranks, top_k, 0, 0
        self.values = torch.zeros(0, count, dtype=problem.dtype, device=problem.device)
        self.indices = self.values.long()

    def next(self, samples: int) -> Tensor:
        """Return the place of the next samples' scores, which start at zero."""
        if (stop := self.filled + samples) > len(self.values):
            self.values = F.pad(self.values, (0, 0, 0, samples + self.filled // 2))
        return self.values[self.filled : stop]

    def keep(self, samples: int) -> None:
        self.filled, self.seen = self.filled + samples, self.seen + samples
        if self.top_k is not None:
            new = torch.arange(self.seen - samples, self.seen, device=self.values.device)
            indices = torch.cat([self.indices, new[:, None].expand(-1, self.values.shape[1])])
            self.values, self.indices = _best(self.values[: self.filled], indices, self.top_k)
            self.filled = len(self.values)

    def result(self, stated: Tensor | None) -> Any:
        """Return all ranks' scores [count, N], or the best with their indices [count, k]."""
        values, indices = self.values[: self.filled], self.indices
        if self.ranks.size > 1:
            own = torch.arange(self.seen)[:, None] if self.top_k is None else indices
            own = among_all(own.cpu(), self.seen, stated, self.ranks)
            values, indices = map(torch.cat, zip(*self.ranks.gather((values.cpu(), own))))
            indices, order = indices.sort(0)
            values = values.take_along_dim(order, 0)
        if self.top_k is None:
            return values.T.contiguous().to(self.values.device)
        if len(values) < self.top_k:
            raise UsageError(
                f"top_k is {self.top_k}, but there are only {len(values)} training samples."
            )
        best = _best(values, indices, self.top_k)
        return tuple(x.T.contiguous().to(self.values.device) for x in best)


def _best(values: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Keep the k highest rows of each column. Equal values keep their order, unlike in `topk`."""
    chosen = values.argsort(dim=0, descending=True, stable=True)[:k]
    return values.gather(0, chosen), indices.gather(0, chosen)


@torch.no_grad()
def gradient_rows(
    problem: Problem, forms: dict[str, Form], weights: Tensor, chosen: slice
) -> Tensor:
    """Return the gradients of the loss on each of the chosen samples alone, [n, P]."""
    rows = weights.new_zeros(chosen.stop - chosen.start, problem.size)
    places = split(rows, problem.shapes)
    with torch_api.without_autocast():
        for name, form in forms.items():
            if len(rows) < form.samples:
                form = form.select(torch.arange(chosen.start, chosen.stop, device=form.like.device))
            for part, piece in pieces(form):
                places[name][part] = dense(piece)[0]
    return rows.mul_(weights[chosen, None])
