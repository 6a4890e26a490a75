"""Score which training samples lie behind the loss on some queries."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data

from bpext.core import torch_api
from bpext.core.curvature.kronecker import LARGEST_FACTOR
from bpext.core.forms import Form
from bpext.core.forms.statistics import dense
from bpext.core.kernels import memory
from bpext.errors import SolveError, UsageError
from bpext.operators.base import Solver, split
from bpext.operators.fitting import fit
from bpext.operators.kinds import checked_options
from bpext.operators.matrix_free import MatrixFree, add_dots
from bpext.operators.problem import SHUFFLED, Batch, Problem
from bpext.operators.walks import held_gradients, own_gradients, pieces
from bpext.study.normalizers import Stated
from bpext.utils.arguments import not_negative, positive_integer

#: The default damping, in mean eigenvalues of EKFAC.
RELATIVE_DAMPING = 0.1
#: How many vectors [P] each method holds for a query.
_COPIES = {"dot": 3, "ekfac": 5, "cg": 12}
#: The queries that are scored in one reading take a quarter of the free memory, and at most this.
_MOST_BYTES = 2**33
_SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


@torch.inference_mode(False)
def influence(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor],
    train: Iterable[Any],
    queries: Iterable[Any],
    method: str = "ekfac",
    damping: float | None = None,
    *,
    columns: str = "sampled",
    mc_samples: int = 1,
    joint_bias: bool = True,
    largest_factor: int = LARGEST_FACTOR,
    seed: int = 0,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    queries_at_once: int | None = None,
    progress: bool = True,
    unpack: Callable[[Any], tuple[Any, Any]] | None = None,
    forward: Callable[[nn.Module, Any], Any] | None = None,
    normalizer: Stated = None,
) -> Tensor:
    """Return g_q^T (G + damping * I)^-1 g_n, as [query samples, training samples].

    Each g is the gradient of the loss on that sample alone, and G the Gauss-Newton matrix of the
    loss over `train`. A positive score says that the training sample helps: more weight on it
    would lower the query's loss. `tolerance` and `max_iterations` are those of
    `CurvatureOperator.solve`, and the other keywords those of `curvature_operator`.

    Args:
        model: The trained model. It need not be extended, and is left as it was.
        loss: As for `accumulate`.
        train: Batches that give the same samples, in the same order, in every reading.
        queries: Batches in the same format, which are read once.
        method: "dot" leaves the inverse out, and ignores `damping`. "ekfac" approximates G. "cg"
            solves with G itself, by conjugate gradients that EKFAC preconditions.
        damping: By default a tenth of G's mean eigenvalue, as EKFAC estimates it.
        queries_at_once: How many queries are scored in one reading of `train`. Each takes a few
            times the parameters' memory. The default follows the memory that is free.
    """
    if method not in _COPIES:
        raise ValueError(f"method must be one of {tuple(_COPIES)}, not {method!r}.")
    if queries_at_once is not None:
        queries_at_once = positive_integer(queries_at_once, "queries_at_once must be")
    is_damped = damping is not None and method != "dot"
    damping = not_negative(damping, "damping must be") if is_damped else None
    options = checked_options(columns, mc_samples, joint_bias, largest_factor)
    if any(map(_shuffles, (train, queries))):
        raise UsageError(SHUFFLED)
    formats = unpack, forward, normalizer
    training = Problem(model, loss, train, None, progress, *formats, seed)
    asking = Problem(model, loss, queries, None, False, *formats, seed, read_once=True)
    training.keeps_order = True
    size = sum(parameter.numel() for parameter in training.parameters.values())
    if method != "dot":
        ekfac = fit(training, "ekfac", options)
        damping = RELATIVE_DAMPING * float(ekfac.trace()) / size if damping is None else damping
        if not damping and not ekfac.trace():
            raise SolveError('The curvature is zero. Pass a positive damping, or method="dot".')
        operator = ekfac if method == "ekfac" else MatrixFree("ggn", training, ekfac)
    budget = min(memory.free_bytes(training.device) / 4, _MOST_BYTES)
    at_once = queries_at_once or max(
        int(budget / (_COPIES[method] * size * training.dtype.itemsize)), 1
    )
    waiting: list[Tensor] = []
    scores: list[Tensor] = []

    def score() -> None:
        rows = waiting[0] if len(waiting) == 1 else torch.cat(waiting)
        waiting.clear()
        if damping is not None:
            with torch.no_grad():
                rows = operator._solve(rows, damping, Solver(tolerance, max_iterations, "ekfac"))
        vectors = {name: x.contiguous() for name, x in split(rows, training.shapes).items()}
        del rows
        scores.append(_dots(training, vectors))

    def collect(batch: Batch) -> None:
        (forms, weights), start = held_gradients(asking, batch), 0
        while start < len(weights):
            part = range(len(weights))[start : start + at_once - sum(map(len, waiting))]
            waiting.append(_rows(asking, forms, weights, part, size))
            start = part.stop
            if sum(map(len, waiting)) == at_once:
                score()

    asking.read(collect)
    if waiting:
        score()
    return scores[0] if len(scores) == 1 else torch.cat(scores)


def _shuffles(batches: Any) -> bool:
    sampler = getattr(batches, "sampler", None)
    inner = (
        getattr(x, "sampler", None) for x in (sampler, getattr(batches, "batch_sampler", None))
    )
    return any(isinstance(one, _SHUFFLING) for one in (sampler, *inner))


@torch.no_grad()
def _rows(
    problem: Problem, forms: dict[str, Form], weights: Tensor, chosen: range, size: int
) -> Tensor:
    """Return the gradients of the loss on each of the chosen samples alone, [len(chosen), P]."""
    rows = weights.new_zeros(len(chosen), size)
    places = split(rows, problem.shapes)
    with torch_api.without_autocast():
        for name, form in forms.items():
            if len(chosen) < form.samples:
                form = form.select(torch.arange(chosen.start, chosen.stop, device=form.like.device))
            for part, piece in pieces(form):
                places[name][part] = dense(piece)[0]
    return rows.mul_(weights[chosen.start : chosen.stop, None])


def _dots(problem: Problem, vectors: dict[str, Tensor]) -> Tensor:
    """Return the inner products [K, N] of K vectors with every sample's own gradient."""
    count = len(next(iter(vectors.values())))
    # One buffer, since a small tensor for each batch would keep the heap from shrinking.
    found, filled = torch.zeros(0, count, dtype=problem.dtype, device=problem.device), 0

    def place(samples: int) -> Tensor:
        nonlocal found
        if filled + samples > len(found):
            found = torch.cat([found, found.new_zeros(samples + filled // 2, count)])
        return found[filled : filled + samples]

    def take(name: str, form: Form, weights: Tensor) -> None:
        add_dots(place(len(weights)), form, vectors[name])

    def work(batch: Batch) -> None:
        nonlocal filled
        weights = own_gradients(problem, batch, take)
        place(len(weights)).mul_(weights[:, None])
        filled += len(weights)

    problem.read(work, "influence")
    return found[:filled].T.contiguous()
