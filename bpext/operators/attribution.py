"""Score which training samples lie behind the loss on some queries."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_leaves, tree_map

from bpext.core.curvature.functional import as_module
from bpext.core.curvature.kronecker import LARGEST_FACTOR
from bpext.core.recording.records import is_stock, tensors_in
from bpext.errors import UsageError
from bpext.operators.base import CurvatureOperator, Solver
from bpext.operators.kinds import checked_options
from bpext.operators.order import require_repeated_order, stated_places
from bpext.operators.problem import Problem
from bpext.operators.scoring import Scoring, gradient_rows
from bpext.operators.walks import held_gradients
from bpext.study.hugging_face import logits_of, means_own_loss
from bpext.study.normalizers import Stated
from bpext.study.setting import Batch
from bpext.utils.arguments import positive_integer


@torch.inference_mode(False)
def influence(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor] | None,
    train: Iterable[Any],
    queries: Iterable[Any],
    method: str = "ekfac",
    damping: float | None = None,
    *,
    curvature: CurvatureOperator | None = None,
    query_loss: Callable[[Any, Any], Tensor] | None = None,
    top_k: int | None = None,
    group: distributed.ProcessGroup | None = None,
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
) -> Any:
    """Return g_q^T (G + damping * I)^-1 g_n, as [query samples, training samples].

    Each g is the gradient of the loss on that sample alone, and G the Gauss-Newton matrix of the
    loss over `train`. A positive score says that the training sample helps: more weight on it
    would lower the query's loss. `tolerance` and `max_iterations` are those of
    `CurvatureOperator.solve`, and the other keywords those of `curvature_operator`.

    Args:
        model: The trained model. It need not be extended, and is left as it was.
        loss: As for `accumulate`.
        train: Batches that give the same samples, in the same order, in every reading.
        queries: Batches in the same format, which may be an iterator.
        method: "dot" leaves the inverse out, and ignores `damping`. "ekfac" approximates G. "cg"
            solves with G itself, by conjugate gradients that EKFAC preconditions.
        damping: By default a tenth of G's mean eigenvalue, as EKFAC estimates it.
        curvature: An operator, built or loaded, to use for G. Nothing is fitted then.
        query_loss: A function of (outputs, targets), such as a margin, in place of `loss` for the
            queries. It returns a number for each sample, or else is given one sample at a time.
        top_k: Return the k highest scores of each query and their indices, [Q, k] each. Among
            equal scores, the lower index comes first.
        group: Each of these ranks passes its part of `train` and all the queries, and gets all
            scores: in the order of the ranks, or with a DistributedSampler in that of its data set.
        queries_at_once: How many queries are scored in one reading of `train`. Each takes a few
            times the parameters' memory. The default follows the memory that is free.
    """
    if queries_at_once is not None:
        queries_at_once = positive_integer(queries_at_once, "queries_at_once must be")
    stated_places(queries, None)
    training = Problem(model, loss, train, group, progress, unpack, forward, normalizer, seed)
    query_loss = as_module(query_loss)
    if forward is None:
        means_own_loss(training.model, query_loss)  # It raises for options that cannot hold.
    if is_stock(type(query_loss)) and getattr(query_loss, "reduction", "none") != "none":
        loss, normalizer = query_loss, None
    elif query_loss is not None:
        loss, normalizer = _Summed(query_loss), "sum"
    formats = unpack, forward, normalizer
    asking = Problem(training.model, loss, queries, None, False, *formats, seed, read_once=True)
    options = checked_options(columns, mc_samples, joint_bias, largest_factor)
    solver = Solver(tolerance, max_iterations, "ekfac")
    scoring = Scoring(training, method, damping, curvature, options, solver, top_k)
    at_once = queries_at_once or min(training.ranks.gather(scoring.rows_at_once()))
    waiting: list[Tensor] = []
    results: list[Any] = []

    def collect(batch: Batch) -> None:
        (forms, weights), start = held_gradients(asking, batch), 0
        if isinstance(loss, _Summed) and len(weights) not in loss.shape:
            raise UsageError(
                f"`query_loss` gives values of shape {loss.shape} for {len(weights)} samples. Let "
                "it return a number for each sample."
            )
        while start < len(weights):
            part = slice(start, min(start + at_once - sum(map(len, waiting)), len(weights)))
            waiting.append(gradient_rows(asking, forms, weights, part))
            start = part.stop
            if sum(map(len, waiting)) == at_once:
                results.append(scoring.against(waiting))

    asking.keeps_order = True
    asking.needs_targets &= not isinstance(loss, _Summed)
    asking.read(collect)
    require_repeated_order(asking)
    training.ranks.require_same("queries", asking.order)
    if waiting:
        results.append(scoring.against(waiting))
    if top_k is not None:
        return tuple(map(torch.cat, zip(*results)))
    return results[0] if len(results) == 1 else torch.cat(results)


@torch.inference_mode(False)
def self_influence(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor] | None,
    train: Iterable[Any],
    method: str = "ekfac",
    damping: float | None = None,
    *,
    curvature: CurvatureOperator | None = None,
    top_k: int | None = None,
    group: distributed.ProcessGroup | None = None,
    columns: str = "sampled",
    mc_samples: int = 1,
    joint_bias: bool = True,
    largest_factor: int = LARGEST_FACTOR,
    seed: int = 0,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    progress: bool = True,
    unpack: Callable[[Any], tuple[Any, Any]] | None = None,
    forward: Callable[[nn.Module, Any], Any] | None = None,
    normalizer: Stated = None,
) -> Any:
    """Return g_n^T (G + damping * I)^-1 g_n for each training sample, [N].

    It is high for samples that only they themselves explain, such as mislabelled ones. The
    arguments are those of `influence`, whose diagonal this is. With `top_k` there are k values and
    their indices. "cg" takes a solve for each sample, and so suits small problems in one process.
    """
    training = Problem(model, loss, train, group, progress, unpack, forward, normalizer, seed)
    options = checked_options(columns, mc_samples, joint_bias, largest_factor)
    solver = Solver(tolerance, max_iterations, "ekfac")
    found = Scoring(training, method, damping, curvature, options, solver, top_k).of_themselves()
    return found[0] if top_k is None else (found[0][0], found[1][0])


class _Summed:
    """The sum of a function's values on each sample alone, however it reduces.

    Attributes:
        shape: That of the values which it has added up last. One axis must be the samples'.
    """

    def __init__(self, function: Callable[[Any, Any], Tensor]) -> None:
        self.function = function
        self.shape: list[int] = []

    def __call__(self, outputs: Any, targets: Any) -> Tensor:
        if is_stock(type(self.function)):
            outputs = logits_of(outputs)
        value = self.function(outputs, targets)
        if not isinstance(value, Tensor):
            raise UsageError(f"`query_loss` must return a tensor, not {value!r}.")
        if value.ndim:
            self.shape = list(value.shape)
            return value.sum()
        rows = len(next(x for x in tensors_in(outputs) if x.ndim))
        self.shape = [rows]
        return value if rows == 1 else self._row_by_row(outputs, targets, rows)

    def _row_by_row(self, outputs: Any, targets: Any, rows: int) -> Tensor:
        def has_rows(x: Any) -> bool:
            return isinstance(x, Tensor) and x.shape[:1] == (rows,)

        def alone(row: int) -> Tensor:
            # What cannot be cut is hidden, or each row would count the whole batch.
            cut = tree_map(lambda x: x[row : row + 1] if has_rows(x) else None, (outputs, targets))
            return self.function(*cut)

        are_cut = all(x is None or has_rows(x) for x in tree_leaves(targets))
        if not are_cut or not any(map(has_rows, tree_leaves(outputs))):
            raise UsageError(
                "`query_loss` returns one number for a batch, and cannot be given one sample at a "
                "time, since the outputs or targets are not tensors with a row for each. Let it "
                "return a number for each sample."
            )
        return torch.stack(list(map(alone, range(rows)))).sum()
