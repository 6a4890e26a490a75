"""Read what `backward` was called on as a weighted sum of extended losses."""

from __future__ import annotations

import functools

from torch import Tensor

from bpext.core.curvature.losses import Losses, Term
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.graph import nodes
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge
from bpext.core.samples.layout import Layout
from bpext.core.samples.sweep import Placement


class Loss(Term):
    """A term, with the gradient at its output in this pass."""

    def __init__(self, term: Term, weight: Tensor) -> None:
        vars(self).update(vars(term))
        self.weight = weight

    def second_derivative(self) -> SecondDerivative:
        return SecondDerivative(self.ops, {self.output.edge: self.weight}, self.edges)


class Objective:
    """The extended losses of a pass, their weights, and the samples in their inputs."""

    def __init__(self, backward: BackwardPass, who: str) -> None:
        self.backward, self.graph = backward, backward.graph
        found = self._found = backward.planned(
            Losses, lambda: Losses(backward.models, backward.wanted, backward.scope, who)
        )
        self.edges, self.below, self.leaves = found.edges, found.below, found.leaves
        if found.warning is not None:
            backward.warn(*found.warning)
        seeds: dict[Edge, Tensor] = {}
        for index, root in enumerate(self.graph.roots):
            seed = backward.request.root_grad(index, root)
            seeds[root] = seeds[root] + seed if root in seeds else seed
        ends = [term.output.edge for term in found.terms]
        weights = nodes.pull_through(found.between, seeds, ends, nodes.pull)
        self.losses = [
            Loss(term, weights[edge] if edge in weights else edge.zeros())
            for term, edge in zip(found.terms, ends)
        ]

    @classmethod
    def of(cls, backward: BackwardPass, who: str) -> Objective:
        if cls not in backward.shared:
            backward.shared[cls] = cls(backward, who)
        objective: Objective = backward.shared[cls]
        return objective

    def gradients(self) -> dict[Edge, Tensor]:
        """The gradient of the weighted losses at their inputs."""
        found: dict[Edge, Tensor] = {}
        for loss in self.losses:
            seeds = {loss.output.edge: loss.weight}
            for edge, grad in nodes.pull_through(loss.ops, seeds, loss.edges, nodes.pull).items():
                found[edge] = found.get(edge, 0) + grad
        return found

    def _planned_layouts(self) -> dict[Edge, Layout]:
        backward = self.backward
        return backward.planned(Layout, lambda: self._found.layouts(backward.placement))

    @functools.cached_property
    def layouts(self) -> dict[Edge, Layout]:
        """The samples in the losses' inputs, in this step."""
        return now(self._planned_layouts())

    @property
    def placement(self) -> Placement:
        """Where the samples lie, according to the losses' inputs."""
        return self.backward.planned(
            Objective, lambda: self._found.placement(self._planned_layouts())
        )
