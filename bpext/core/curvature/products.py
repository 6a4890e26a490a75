"""Products with one tensor's block of a curvature matrix, after the backward pass has ended."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives.hessians import Parts
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Graph, Operation, upstream
from bpext.core.recording.kept import is_ordinary
from bpext.errors import UsageError


class Term(NamedTuple):
    """A matrix M over some tensors. It adds J^T M J to the block of whatever they depend on."""

    edges: Sequence[Edge]
    multiply: Callable[[Parts], Parts]


class CurvatureGraph:
    """Owns a graph, and multiplies by sums of J^T M J on it.

    Args:
        graph: It must not be freed by the pass.
        terms: The Hessians of the losses, and any others.
        gradients: Those at the losses' inputs, to add the model's own curvature; or `None`.
        state: The model's parameters and buffers. The graph is given copies of those that it has
            saved, so that an optimiser's step does not change the products.
    """

    def __init__(
        self,
        graph: Graph,
        terms: Sequence[Term],
        gradients: dict[Edge, Tensor] | None,
        state: Iterable[Tensor] = (),
    ) -> None:
        self.graph, self.terms, self.gradients = graph, list(terms), gradients
        #: Users' rules that state the curvature at a tensor, with the gradient there.
        self.cuts: dict[Edge, Term] = {}
        self._second: tuple[Edge, SecondDerivative] | None = None
        self._versions = self._own_saved_state([tensor for tensor in state if is_ordinary(tensor)])

    def _own_saved_state(self, state: list[Tensor]) -> list[tuple[Tensor, int]]:
        """Return the tensors that must not change, because a checkpoint reads them again."""
        if not state:
            return []
        storages = {_address(tensor) for tensor in state}
        copies: dict[int, Any] = {}
        recomputes = False

        def copy(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = storage.clone()
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.detach().new_empty(0).set_(copies[storage.data_ptr()], *geometry)

        for op in upstream(edge.op for term in self.terms for edge in term.edges):
            recomputes |= torch_api.replace_saved(op.node, lambda x: _address(x) in storages, copy)
        copies.clear()
        return [(tensor, torch_api.version_of(tensor)) for tensor in state] if recomputes else []

    def multiply(self, target: Edge, vectors: Tensor) -> Tensor:
        """The product of `target`'s block with [V, *shape]."""
        if any(torch_api.version_of(tensor) != version for tensor, version in self._versions):
            raise UsageError(
                "The model has changed since the backward pass, and a checkpointed block would be "
                "recomputed with the new values. Take the products before the optimiser's step."
            )
        with torch.no_grad(), torch_api.without_autocast(), torch_api.one_recomputation():
            terms, gradients = self._terms_for(target)
            ends = [edge for term in terms for edge in term.edges]
            inside = self.graph.leading_to([target.op]) & upstream(edge.op for edge in ends)
            ops = [op for op in self.graph.order if op in inside and op is not target.op]
            pushed = [_push_through(ops, target, vector, ends) for vector in vectors]
            seeds: dict[Edge, Tensor] = {}
            for term in terms:
                reached = [edge for edge in term.edges if pushed and edge in pushed[0]]
                tangents = {edge: torch.stack([one[edge] for one in pushed]) for edge in reached}
                for edge, product in term.multiply(tangents).items() if tangents else ():
                    seeds[edge] = seeds.get(edge, 0) + product.to(edge.dtype)
            found = nodes.pull_through(ops, seeds, [target])
            result = found[target] if target in found else torch.zeros_like(vectors)
            if gradients is not None and len(vectors):
                result = (
                    result
                    + self._residual(target, ops, gradients).multiply({target: vectors})[target]
                )
        return result.to(vectors.dtype)

    def _residual(
        self, target: Edge, ops: list[Operation], gradients: dict[Edge, Tensor]
    ) -> SecondDerivative:
        # Solvers multiply by one block many times, so the last gradient's graph is kept.
        if self._second is None or self._second[0] != target:
            self._second = None
            self._second = target, SecondDerivative(ops, gradients, [target])
        return self._second[1]

    def _terms_for(self, target: Edge) -> tuple[list[Term], dict[Edge, Tensor] | None]:
        """A user's rule stands for all that follows it, if every path goes through it."""
        above = self.graph.leading_to([target.op])
        for cut in reversed([cut for cut in self.cuts if cut.op in above]):
            before = upstream([cut.op])
            ops = (before & above) - {cut.op}
            if all(reader in before for op in ops for reader, _ in self.graph.consumers[op]):
                earlier = [
                    term for term in self.terms if all(edge.op in ops for edge in term.edges)
                ]
                return [self.cuts[cut], *earlier], self._gradient_at(cut)
        return self.terms, self.gradients

    def _gradient_at(self, edge: Edge) -> dict[Edge, Tensor] | None:
        if self.gradients is None:
            return None
        above = self.graph.leading_to([edge.op]) - {edge.op}
        ops = [op for op in self.graph.order if op in above]
        return nodes.pull_through(ops, self.gradients, [edge], nodes.pull)


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if is_ordinary(tensor) else None


def _push_through(
    ops: Sequence[Operation], start: Edge, tangent: Tensor, ends: Sequence[Edge]
) -> dict[Edge, Tensor]:
    """Carry a tangent forwards through `ops`, which are in backward order."""
    tangents = {start: tangent.to(start.dtype)}
    last_reader = {edge: op for op in reversed(ops) for edge in op.inputs}
    for op in reversed(ops):
        known = {i: tangents[edge] for i, edge in enumerate(op.inputs) if edge in tangents}
        for slot, pushed in nodes.push(op, known).items() if known else ():
            tangents[Edge(op, slot)] = pushed
        for edge in op.inputs:
            if edge is not None and last_reader[edge] is op and edge not in ends:
                tangents.pop(edge, None)
    return {edge: tangents[edge] for edge in ends if edge in tangents}
