"""The exact diagonal of the Hessian: the Gauss-Newton part, plus columns for each activation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from bpext.core.curvature.objective import Objective
from bpext.core.curvature.products import CurvatureGraph, Term
from bpext.core.curvature.residuals import Residuals
from bpext.core.curvature.second_derivative import COLUMNS_AT_ONCE
from bpext.core.derivatives.hessians import Hessian, Parts
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan, RuledCall
from bpext.core.engine.walk import Sink, Walk
from bpext.core.forms import Form, Need
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.needs import Summary
from bpext.errors import RuleError, SlowPathWarning, UnsupportedError, listed
from bpext.extensions.secondorder.columns import ColumnPass, padded_columns
from bpext.extensions.secondorder.diag_ggn import DiagGGN
from bpext.extensions.secondorder.reducers import Reducer


class _SignedWalk(Walk):
    """A walk that gives users' rules `{"matrices": [...], "signs": [...]}`, and takes it back."""

    signs: list[float]

    def accumulate(self, existing: Tensor, other: Tensor) -> Tensor:
        count = max(len(existing), len(other))
        return padded_columns(existing, count) + padded_columns(other, count)

    def quantities(self, op: Operation, grads: Any) -> dict[int, Any]:
        found = super().quantities(op, grads)
        count = max(map(len, found.values()), default=0)
        return {slot: padded_columns(columns, count) for slot, columns in found.items()}

    def for_rule(self, ruled: RuledCall, quantity: Any) -> Any:
        if ruled.rule.gives_forms:
            return quantity
        runs = [(sign, len(list(run))) for sign, run in itertools.groupby(self.signs)]
        matrices = padded_columns(quantity, len(self.signs)).split([count for _, count in runs])
        return {"matrices": list(matrices), "signs": [sign for sign, _ in runs]}

    def from_rule(self, ruled: RuledCall, quantity: Any) -> Any:
        if ruled.rule.gives_forms:
            return quantity
        if not isinstance(quantity, Mapping) or len(quantity["matrices"]) != len(quantity["signs"]):
            raise RuleError(f'{ruled.rule.name} must return {{"matrices": [...], "signs": [...]}}.')
        pairs = zip(quantity["matrices"], quantity["signs"])
        signs = [float(sign) for matrix, sign in pairs for _ in range(len(matrix))]
        if signs[: len(self.signs)] != self.signs:
            raise RuleError(
                f"{ruled.rule.name} must keep the matrices in order, and add its own last."
            )
        self.signs += signs[len(self.signs) :]
        return torch.cat(list(quantity["matrices"]))


class DiagHessian(DiagGGN):
    """Writes `diag_h`, shaped like the parameter. Entries may be negative.

    It costs a backward pass for each class and for each unit of a curved activation.
    """

    adds_residuals, adds_up_losses = True, False
    instead_of_exact = "DiagHessianMC"

    def __init__(self) -> None:
        super().__init__("diag_h")

    def walk(self, plan: Plan, sink: Sink, signs: list[float]) -> Walk:
        walk = _SignedWalk(plan, self, sink)
        walk.signs = signs
        return walk

    def start(self, backward: BackwardPass) -> None:
        objective, plan = self.objective(backward), self.plan(backward)
        calls = [s for s in plan.calls if s.inputs and not s.rule.gives_forms]
        skipped = {op for ruled in calls for op in backward.graph.region(ruled.call)}
        is_summed = self.need is Need.SUM_OF_SQUARES
        instead = "DiagGGNExact or DiagHessianMC" if is_summed else "BatchDiagGGNExact"
        residuals = Residuals(objective, type(self).__name__, instead, skipped)
        hessians = [hessian for _, hessian in self.loss_hessians(objective)]
        groups = [root for one in hessians for root in one.roots(objective.loss_layouts, True)]
        entangled = residuals.entangled
        if entangled:
            backward.warn(
                SlowPathWarning,
                f"{listed(backward.wanted[leaf] for leaf in entangled)} enter the model "
                f"non-linearly or multiply their own result, so {type(self).__name__} takes one "
                f"Hessian product for each of their entries. The results are exact. "
                f"{instead} is faster.",
            )
        for term in residuals.terms:
            layouts = {
                edge: now(objective.layouts.has_layout[edge.op][edge.slot]) for edge in term.shapes
            }
            if term.scale.any():
                groups += term.roots(layouts, True)
        walks = ColumnPass(self, backward, plan, groups)
        for leaf in entangled:
            samples: Iterable[int | None]
            samples = [None] if is_summed else range(objective.layouts.batch_size(leaf))
            rows = [_diagonal_by_products(objective, hessians, leaf, n) for n in samples]
            walks.reducers[leaf] = _Known(rows[0] if is_summed else torch.stack(rows))
        if backward.request.create_graph and (residuals.terms or entangled):
            backward.at_end(lambda: _refuse_derivatives(self.savefield, plan.leaves))
        walks.start()


def _diagonal_by_products(
    objective: Objective, hessians: list[Hessian], leaf: Operation, sample: int | None
) -> Tensor:
    """Take a parameter's diagonal with one product for each entry, for one sample or for all."""

    def selected(parts: Parts) -> Parts:
        return parts if sample is None else objective.only(sample, parts)

    def multiply(hessian: Hessian, vectors: Parts) -> Parts:
        return selected(hessian.multiply(vectors))

    terms = [Term(hessian.keys, functools.partial(multiply, hessian)) for hessian in hessians]
    columns = selected({edge: grad[None] for edge, grad in objective.gradients().items()})
    curvature = CurvatureGraph(objective.graph, terms, {e: x[0] for e, x in columns.items()})
    like, pieces = leaf.leaf, []
    for places in torch.arange(like.numel(), device=like.device).split(COLUMNS_AT_ONCE):
        units = torch.nn.functional.one_hot(places, like.numel()).to(like.dtype)
        rows = curvature.multiply(Edge(leaf, 0), units.view(-1, *like.shape))
        pieces.append((rows.reshape(units.shape) * units).sum(1))
    return torch.cat(pieces).view(like.shape)


class _Known(Reducer):
    def __init__(self, value: Tensor) -> None:
        self.value = value

    def add(self, form: Form, summary: Summary, sign: float) -> None:
        """Ignore the columns, which hold only a part of this parameter's curvature."""

    def result(self) -> Tensor:
        return self.value


def _refuse_derivatives(savefield: str, leaves: Iterable[Operation]) -> None:
    """Let a backward pass through these results raise, since their history is incomplete."""
    for parameter in (leaf.leaf for leaf in leaves):
        if (result := vars(parameter).get(savefield)) is not None:
            setattr(parameter, savefield, _Underivable.apply(savefield, result.detach(), parameter))


class _Underivable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, parameter: Tensor) -> Tensor:
        ctx.name = name
        return result.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise UnsupportedError(
            f"`{ctx.name}` cannot be differentiated for this model or loss, which takes third "
            "derivatives. Detach it, or differentiate `hessian_vector_product` with detach=False."
        )


class BatchDiagHessian(DiagHessian):
    """Writes `diag_h_batch`, [N, *P]: the diagonal of each sample's Hessian."""

    needs = (Need.SAMPLE_SQUARES,)

    def __init__(self) -> None:
        DiagGGN.__init__(self, "diag_h_batch")
