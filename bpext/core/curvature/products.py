"""Multiply by a sum of matrices J^T M J, such as the Gauss-Newton matrix, on a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.jacobian import added_by_edge, make_rereadable, push_through
from bpext.core.curvature.linearity import curved_inputs
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives.hessians import Parts
from bpext.core.graph import functions, kinds, nodes
from bpext.core.graph.operations import Edge, Graph, Operation, upstream
from bpext.core.kernels.unit_scale import at_unit_scale
from bpext.errors import UsageError


class Term(NamedTuple):
    """A matrix M over some tensors. It adds J^T M J to the block of whatever they depend on."""

    edges: Sequence[Edge]
    multiply: Callable[[Parts], Parts]


def gauss_newton_product(
    ops: Sequence[Operation], terms: Sequence[Term], vectors: Parts
) -> dict[Edge, Tensor]:
    """Multiply columns [V, *shape] at some edges by the sum of the terms' J^T M J.

    `ops` lie between those edges and the terms, in backward order. A zero product is left out.
    """
    starts = {edge: vector.to(edge.dtype) for edge, vector in vectors.items()}
    pushed = push_through(ops, starts, {edge for term in terms for edge in term.edges})
    products: list[tuple[Edge, Tensor]] = []
    for term in terms:
        if tangents := {edge: pushed[edge] for edge in term.edges if edge in pushed}:
            products += term.multiply(tangents).items()
    return nodes.pull_through(ops, added_by_edge(products), starts)


class CurvatureGraph:
    """A graph that outlives its backward pass, for products with one tensor's curvature block.

    Args:
        graph: A graph that the pass does not free.
        terms: The Hessians of the losses, and any others.
        gradients: The gradients at the losses' inputs, to add the model's own curvature; or `None`.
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
        self._versions = self._copy_saved_state(list(filter(torch_api.has_storage, state)))

    def _copy_saved_state(self, state: list[Tensor]) -> list[tuple[Tensor, int]]:
        """Give the nodes copies of `state`. Return the versions that a checkpoint still needs."""
        if not state:
            return []
        below = upstream(edge.op for term in self.terms for edge in term.edges)
        custom = set(filter(functions.is_users, below))
        # A Function may overwrite a tensor that other nodes have saved too.
        exposed = [x for op in custom for x in functions.preserve(op, self._used_slots(op))]
        of_state = set(map(_address, state))
        endangered = of_state | set(map(_address, exposed))
        copies: dict[int, torch.UntypedStorage] = {}
        recomputes = False

        def copy(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = storage.clone()
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.detach().new_empty(0).set_(copies[storage.data_ptr()], *geometry)

        for op in below:
            is_wanted = functools.partial(_is_in, of_state if op in custom else endangered)
            recomputes |= torch_api.replace_saved(op.node, is_wanted, copy)
        copies.clear()
        make_rereadable(self.graph.order)
        return [(tensor, torch_api.version_of(tensor)) for tensor in state] if recomputes else []

    def _used_slots(self, op: Operation) -> set[int]:
        edges = [reader.input(index) for reader, index in self.graph.consumers[op]]
        return {edge.slot for edge in (*edges, *self.graph.roots) if edge.op is op}

    def multiply(self, target: Edge, vectors: Tensor) -> Tensor:
        """Multiply columns [V, *shape] by the block of `target`."""
        if any(torch_api.version_of(tensor) != version for tensor, version in self._versions):
            raise UsageError(
                "The model has changed since the backward pass, and a checkpointed block would be "
                "recomputed with the new values. Take the products before the optimiser's step."
            )
        if not len(vectors):
            return torch.zeros_like(vectors)
        if torch.float16 in (target.dtype, *(x.dtype for term in self.terms for x in term.edges)):
            return at_unit_scale(functools.partial(self._multiply, target), vectors)
        return self._multiply(target, vectors)

    def _multiply(self, target: Edge, vectors: Tensor) -> Tensor:
        with torch.no_grad(), torch_api.without_autocast(), self._recomputed():
            terms, gradients = self._terms_for(target)
            losses = (edge.op for term in terms for edge in term.edges)
            inside = self.graph.leading_to([target.op]) & upstream(losses)
            ops = self.graph.ordered(inside - {target.op})
            curved = {} if gradients is None else curved_inputs(ops, inside)
            if gradients is self.gradients and all(map(_is_activation, curved, curved.values())):
                terms, curved = [*terms, *self._activation_terms(ops, curved)], {}
            found = gauss_newton_product(ops, terms, {target: vectors})
            result = found[target] if target in found else torch.zeros_like(vectors)
            if gradients is not None and curved:
                residual = self._residual(target, ops, gradients)
                result = result + residual.multiply({target: vectors})[target]
        return result.to(vectors.dtype)

    def _activation_terms(
        self, ops: list[Operation], curved: dict[Operation, list[int]]
    ) -> list[Term]:
        """Return each activation's own curvature: a diagonal, which all blocks share."""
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
        """Choose terms and gradients. A rule on every path stands for all that follows it."""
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
        ops = self.graph.ordered(self.graph.leading_to([edge.op]) - {edge.op})
        return nodes.pull_through(ops, self.gradients, [edge], nodes.pull)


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
