"""Matrix-free products with each parameter's block of a curvature matrix."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from bpext.core.curvature.objective import Loss, Objective
from bpext.core.curvature.products import CurvatureGraph, Term
from bpext.core.curvature.residuals import Residuals
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import RuledCall
from bpext.core.engine.walk import Walk
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.binding import Binding, bound
from bpext.core.recording.calls import Call
from bpext.core.recording.holding import arguments_of
from bpext.errors import UnsupportedError, UsageError
from bpext.extensions.curvature import MODIFICATIONS
from bpext.extensions.secondorder.base import CurvatureExtension

Multiply = Callable[[Tensor], Tensor]


class BlockProduct:
    """A function that multiplies [V, *shape], or one tensor of `shape`, by a curvature block."""

    def __init__(
        self, multiply: Multiply | None = None, shape: tuple[int, ...] = (), name: str = ""
    ) -> None:
        self._multiply, self._shape, self._name = multiply, shape, name

    def __call__(self, vectors: Tensor) -> Tensor:
        if self._multiply is None:
            raise UsageError("A matrix product cannot be stored. Run the backward pass again.")
        if tuple(vectors.shape) == self._shape:
            return self._multiply(vectors[None])[0]
        if tuple(vectors.shape[1:]) != self._shape:
            raise UsageError(
                f"The product of {self._name} takes the shape {list(self._shape)}, with or without "
                f"a leading axis of vectors, but got {list(vectors.shape)}."
            )
        return self._multiply(vectors)

    def __reduce__(self) -> tuple[type[BlockProduct], tuple[()]]:
        """Pickle an empty product: a graph cannot be stored, but the model must be."""
        return BlockProduct, ()


def _block(curvature: CurvatureGraph, edge: Edge, name: str) -> BlockProduct:
    return BlockProduct(functools.partial(curvature.multiply, edge), edge.shape, name)


def _rebound(call: Call, multiply: Multiply) -> Multiply:
    """Let a rule's function read `module.input0` when it is called, long after the pass."""
    record = call.record
    with suppress(LookupError):
        arguments_of(record)

    def product(vectors: Tensor) -> Tensor:
        with bound(Binding(record)):
            return multiply(vectors)

    return product


class _RuleWalk(Walk):
    """A walk over the modules with a user's rule, which gives each the product at its output."""

    curvature: CurvatureGraph

    def quantities(self, op: Operation, grads: Any) -> dict[int, Any]:
        edges = [ruled.output.edge for ruled in self.plan.steps[op].calls]
        return {edge.slot: _block(self.curvature, edge, "a module's output") for edge in edges}

    def cross(self, op: Operation, quantities: dict[int, Any], grads: Any) -> Mapping[int, Any]:
        return {}

    def from_rule(self, ruled: RuledCall, quantity: Any) -> Any:
        return _rebound(ruled.call, quantity)

    def seed(self, edge: Edge, quantity: Any) -> None:
        self.curvature.cuts[edge] = Term([edge], lambda parts: {edge: quantity(parts[edge])})


class MatrixProduct(CurvatureExtension):
    """Base class of the extensions that write a function, which stays usable after the pass.

    The function holds the graph, and copies of the parameters in it, until it is deleted or
    replaced. It multiplies by that one parameter's diagonal block.
    """

    #: Whether the model's own curvature is added, by differentiating twice.
    whole_hessian = False

    def further_terms(self, objective: Objective) -> list[Term]:
        return []

    def loss_term(self, loss: Loss, backward: BackwardPass) -> Term:
        """Return the product with a loss's Hessian: by a user's rule, a formula or autograd."""
        edge, stated = loss.edges[0], self.rule_result(loss)
        if stated is not None and loss.call is not None:
            backward.retained.add(loss.call.record)
            multiply, weight = _rebound(loss.call, stated), loss.weight.reshape(())
            return Term([edge], lambda parts: {edge: multiply(parts[edge]) * weight})
        if (closed := self.closed_form(loss)) is not None:
            return Term(loss.edges, closed.multiply)
        return Term(loss.edges, loss.second_derivative().multiply)

    def start(self, backward: BackwardPass) -> None:
        objective, models = self.objective(backward), backward.models
        terms = [self.loss_term(loss, backward) for loss in objective.losses]
        state = [x for root in models.roots for x in (*root.parameters(), *root.buffers())]
        gradients = objective.gradients() if self.whole_hessian else None
        curvature = CurvatureGraph(
            backward.graph, terms + self.further_terms(objective), gradients, state
        )
        backward.keep_graph()
        served = self._follow_rules(backward, curvature) if self._module_exts else []
        for leaf in objective.leaves:
            if leaf not in served:
                block = _block(curvature, Edge(leaf, 0), f"'{backward.wanted[leaf]}'")
                backward.publish(self, leaf, block)
        for module in models.module_names:
            if module._parameters:
                _discard_with(module, self.savefield)

    def _follow_rules(self, backward: BackwardPass, curvature: CurvatureGraph) -> list[Operation]:
        objective = self.objective(backward)
        loss_calls = {loss.call for loss in objective.losses}
        plan = backward.plan(
            lambda call: self._module_exts.get(type(call.module)),
            operations=None,
            propagates=True,
            layouts=objective.layouts,
            serves=lambda call: call not in loss_calls,
            checked=False,
        )
        calls = {leaf: ruled for ruled in plan.calls for leaf in ruled.leaves}
        unserved = plan.unserved_leaves()
        unfit = [f"'{backward.wanted[x]}'" for x in calls if plan.arrivals[x] > 1 or x in unserved]
        for ruled in plan.calls:
            layout, output = ruled.layout, ruled.output
            if (layout and layout.axis) or output.shape != output.edge.shape:
                unfit.append(backward.models.describe(ruled.call.module))
        if unfit:
            raise UnsupportedError(
                f"A rule of {type(self).__name__} can serve one batch-first use only, and not "
                f"{unfit[0]}. Remove the rule, so that autograd serves the module."
            )

        def publish(leaf: Operation, uses: list[Any]) -> None:
            for multiply in uses:
                product = _rebound(calls[leaf].call, multiply)
                block = BlockProduct(product, leaf.shapes[0], backward.wanted[leaf])
                backward.publish(self, leaf, block)
            backward.settle(leaf)

        walk = _RuleWalk(plan, self, publish)
        walk.curvature = curvature
        backward.retained.update(ruled.call.record for ruled in plan.calls)
        backward.expect(plan.leaves)
        backward.follow(walk)
        return plan.leaves


_watched: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _discard_with(owner: nn.Module, savefield: str) -> None:
    """Delete products with their module. Their graphs close a cycle that no collector sees."""
    if savefield not in _watched.setdefault(owner, set()):
        _watched[owner].add(savefield)
        parameters = list(map(weakref.ref, owner.parameters(recurse=False)))
        weakref.finalize(owner, _discard, parameters, savefield)


def _discard(parameters: list[weakref.ref[nn.Parameter]], savefield: str) -> None:
    for reference in parameters:
        if (parameter := reference()) is not None:
            parameter.__dict__.pop(savefield, None)


class GGNMP(MatrixProduct):
    """Writes `ggnmp`, the product with the parameter's block of the Gauss-Newton matrix."""

    def __init__(self, savefield: str = "ggnmp") -> None:
        super().__init__(savefield)


class HMP(MatrixProduct):
    """Writes `hmp`, the product with the parameter's block of the Hessian."""

    adds_residuals = whole_hessian = True

    def __init__(self, savefield: str = "hmp") -> None:
        super().__init__(savefield)


class PCHMP(MatrixProduct):
    """Writes `pchmp`, the product with the parameter's block of the positive-curvature Hessian.

    Args:
        savefield: The attribute of each parameter that receives the result.
        modify: What happens to the negative curvature of an activation: "clip" drops it, and
            "abs" flips its sign.
    """

    adds_residuals = True

    def __init__(self, savefield: str = "pchmp", modify: str = "clip") -> None:
        if modify not in ("clip", "abs"):
            raise _UnknownModification(f'modify must be "clip" or "abs", not {modify!r}.')
        super().__init__(savefield)
        self.modify = modify

    def get_modification(self) -> str:
        return self.modify

    def further_terms(self, objective: Objective) -> list[Term]:
        change = MODIFICATIONS[f"pch-{self.modify}"]
        terms = Residuals(objective, "PCHMP", "GGNMP or HMP", serves_entangled=False).terms
        return [Term(term.keys, term.modified(change).multiply) for term in terms]


class _UnknownModification(ValueError, KeyError):
    """A wrong `modify`, for which BackPACK raises a `KeyError`."""
