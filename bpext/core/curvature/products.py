"""Products with one tensor's block of a curvature matrix, after the backward pass has ended."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.jacobian import push_through
from bpext.core.curvature.linearity import may_be_curved
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives.hessians import Parts
from bpext.core.graph import functions, kinds, nodes
from bpext.core.graph.operations import Edge, Graph, Operation, upstream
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
        self._diagonals: dict[tuple[Operation, int], Term] = {}
        self._recomputed = torch_api.same_recomputation()
        self._versions = self._own_saved_state(list(filter(torch_api.has_storage, state)))

    def _own_saved_state(self, state: list[Tensor]) -> list[tuple[Tensor, int]]:
        """Return the tensors that must not change, because a checkpoint reads them again."""
        if not state:
            return []
        below = upstream(edge.op for term in self.terms for edge in term.edges)
        ours = set(filter(functions.is_users, below))
        # A Function may overwrite a tensor that other nodes have saved too.
        exposed = [x for op in ours for x in functions.preserve(op, self._used_slots(op))]
        storages, own = ({_address(x) for x in part} for part in (state + exposed, state))
        copies: dict[int, Any] = {}
        recomputes = False

        def copy(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = storage.clone()
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.detach().new_empty(0).set_(copies[storage.data_ptr()], *geometry)

        for op in below:
            wanted = own if op in ours else storages
            recomputes |= torch_api.replace_saved(op.node, functools.partial(_is_in, wanted), copy)
        copies.clear()
        # A selective checkpoint recomputes only once, so what the pass reads has to last.
        for op in self.graph.order:
            if torch_api.saves_through_hooks(op.node):
                torch_api.make_rereadable(op.node)
        return [(tensor, torch_api.version_of(tensor)) for tensor in state] if recomputes else []

    def _used_slots(self, op: Operation) -> set[int]:
        edges = [reader.input(index) for reader, index in self.graph.consumers[op]]
        return {edge.slot for edge in (*edges, *self.graph.roots) if edge.op is op}

    def multiply(self, target: Edge, vectors: Tensor) -> Tensor:
        """The product of `target`'s block with [V, *shape]."""
        if any(torch_api.version_of(tensor) != version for tensor, version in self._versions):
            raise UsageError(
                "The model has changed since the backward pass, and a checkpointed block would be "
                "recomputed with the new values. Take the products before the optimiser's step."
            )
        if not len(vectors):
            return torch.zeros_like(vectors)
        with torch.no_grad(), torch_api.without_autocast(), self._recomputed():
            terms, gradients = self._terms_for(target)
            losses = (edge.op for term in terms for edge in term.edges)
            inside = self.graph.leading_to([target.op]) & upstream(losses)
            ops = [op for op in self.graph.order if op in inside and op is not target.op]
            curved = {} if gradients is None else _curved(ops, inside)
            if gradients is self.gradients and all(map(_is_activation, curved, curved.values())):
                terms, curved = [*terms, *self._activation_terms(ops, curved)], {}
            ends = {edge for term in terms for edge in term.edges}
            pushed = push_through(ops, {target: vectors.to(target.dtype)}, ends)
            found = nodes.pull_through(ops, multiplied(terms, pushed), [target])
            result = found[target] if target in found else torch.zeros_like(vectors)
            if gradients is not None and curved:
                residual = self._residual(target, ops, gradients)
                result = result + residual.multiply({target: vectors})[target]
        return result.to(vectors.dtype)

    def _activation_terms(
        self, ops: list[Operation], curved: dict[Operation, list[int]]
    ) -> list[Term]:
        """An elementwise operation's own curvature is a diagonal, which all blocks share."""
        keys = [(op, index) for op, (index,) in curved.items()]
        if missing := [key for key in keys if key not in self._diagonals]:
            outputs = [Edge(op, 0) for op, _ in missing]
            grads = nodes.pull_through(ops, self.gradients or {}, outputs, nodes.pull)
            for (op, index), output in zip(missing, outputs):
                edge, seed = op.input(index), grads[output] if output in grads else output.zeros()
                second = SecondDerivative([op], {output: seed}, [edge])
                diagonal = second.multiply({edge: edge.zeros(1).add_(1)})[edge]
                self._diagonals[op, index] = Term([edge], functools.partial(_scaled, diagonal))
        return [self._diagonals[key] for key in keys]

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


def _curved(ops: Iterable[Operation], varied: Container[Operation]) -> dict[Operation, list[int]]:
    """The operations that may have a second derivative, with their inputs that vary."""
    inputs = {op: [i for i, x in enumerate(op.inputs) if x and x.op in varied] for op in ops}
    return {op: indices for op, indices in inputs.items() if may_be_curved(op, indices)}


def _is_activation(op: Operation, indices: list[int]) -> bool:
    if op.kind not in kinds.ELEMENTWISE or len(indices) > 1:
        return False
    edge = op.input(indices[0])
    return edge.shape == op.shapes[0] and not edge.dtype.is_complex


def _scaled(diagonal: Tensor, parts: Parts) -> Parts:
    return {edge: diagonal * part for edge, part in parts.items()}


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if torch_api.has_storage(tensor) else None


def _is_in(addresses: Container[int | None], tensor: Tensor) -> bool:
    return (address := _address(tensor)) is not None and address in addresses


def multiplied(terms: Iterable[Any], pushed: Mapping[Edge, Tensor]) -> dict[Edge, Tensor]:
    """The sum of the terms' second derivatives, each times the tangents that have reached it."""
    seeds: dict[Edge, Tensor] = {}
    for term in terms:
        tangents = {edge: pushed[edge] for edge in term.edges if edge in pushed}
        for edge, product in term.multiply(tangents).items() if tangents else ():
            product = product.to(edge.dtype)
            seeds[edge] = seeds[edge] + product if edge in seeds else product
    return seeds
