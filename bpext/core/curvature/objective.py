"""Read what `backward` was called on as a weighted sum of extended losses, with their samples."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from bpext.core.curvature.jacobian import added_by_edge
from bpext.core.curvature.losses import Losses, PlannedLoss
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives.hessians import Categorical, Parts
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.graph import kinds, nodes
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, upstream
from bpext.core.kernels.precision import widen
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.following import follow
from bpext.core.samples.layout import Layout
from bpext.core.samples.sweep import Anchor, Layouts, Sweep
from bpext.errors import SampleLayoutError


class Loss(PlannedLoss):
    """A term of the objective in one pass. Its `weight` is the gradient at its output."""

    def __init__(self, planned: PlannedLoss, weight: Tensor) -> None:
        super().__init__(**vars(planned))
        self.weight = weight

    def gradients(self, edges: Sequence[Edge]) -> dict[Edge, Tensor]:
        return nodes.pull_through(self.ops, {self.output.edge: self.weight}, edges, nodes.pull)

    def second_derivative(self) -> SecondDerivative:
        return SecondDerivative(self.ops, {self.output.edge: self.weight}, self.edges)

    def cross_entropy_hessian(self) -> Categorical | None:
        """Return the Hessian in the logits, if the loss is a weighted sum of their log-softmax."""
        if (op := self.log_softmax) is None:
            return None
        (slopes,) = self.gradients([Edge(op, 0)]).values()
        axis = op.option("dim") % slopes.ndim
        logits = widen(op.tensor("result")).movedim(axis, min(slopes.ndim - 1, 1))
        hessian = Categorical(op.input(0), logits, -widen(slopes).sum(axis))
        hessian.class_axis = axis
        return hessian


class Objective:
    """The extended losses of a pass, their weights, and the samples in their inputs."""

    def __init__(self, backward: BackwardPass, who: str) -> None:
        self.backward, self.graph, self.who = backward, backward.graph, who
        found = backward.planned(Losses, lambda: Losses(backward, who))
        self.edges, self.below, self.leaves = found.edges, found.below, found.leaves
        if found.warning is not None:
            backward.warn(*found.warning)
        roots, root_grad = enumerate(self.graph.roots), backward.request.root_grad
        seeds = added_by_edge((root, root_grad(index, root)) for index, root in roots)
        ends = [term.output.edge for term in found.terms]
        weights = nodes.pull_through(found.between, seeds, ends, nodes.pull)
        self.losses = [
            Loss(term, weights[edge] if edge in weights else edge.zeros())
            for term, edge in zip(found.terms, ends)
        ]

    @classmethod
    def of(cls, backward: BackwardPass, who: str) -> Objective:
        """Return the objective that all extensions of a pass share."""
        if cls not in backward.shared:
            backward.shared[cls] = cls(backward, who)
        objective: Objective = backward.shared[cls]
        return objective

    def gradients(self) -> dict[Edge, Tensor]:
        """Return the gradient of the weighted losses at their inputs."""
        return added_by_edge(x for loss in self.losses for x in loss.gradients(loss.edges).items())

    def only(self, sample: int, columns: Parts) -> Parts:
        """Zero all other samples in columns [V, *shape] at the losses' inputs."""
        layouts = self.loss_layouts
        return {edge: Cotangent(part, layouts[edge]).only(sample) for edge, part in columns.items()}

    @functools.cached_property
    def loss_layouts(self) -> dict[Edge, Layout]:
        """The samples in the losses' inputs, in this step."""
        return now(self.planned_layouts(*self.edges))

    @property
    def layouts(self) -> Layouts:
        """Where the samples lie, according to the losses' inputs."""
        return self.backward.planned(Objective, self._place)

    def planned_layouts(self, *edges: Edge) -> dict[Edge, Layout]:
        """Find the samples in tensors that a loss reads: a row's is the one that it came from."""
        return self.backward.planned((Layout, edges), lambda: self._follow_outputs(edges))

    def _follow_outputs(self, edges: Sequence[Edge]) -> dict[Edge, Layout]:
        outputs = self.backward.layouts
        found = {edge: layout for edge in edges if (layout := outputs.layout(edge))}
        if not (remaining := [edge for edge in edges if edge not in found]):
            return found
        if not all(isinstance(layout, Layout) for layout in outputs.frontier.values()):
            raise SampleLayoutError(
                f"{self.who} needs the samples along one axis of the loss's input. Flatten that "
                "input to rows, and give `mark_samples` one id for each row."
            )
        earlier = self.graph.ordered(upstream(edge.op for edge in edges) & self.backward.scope)
        ops = [op for op in reversed(earlier) if op not in outputs and not op.rearranged_leaf]
        owned = follow(ops, outputs.frontier)
        # Rows that no sample owns get no columns, so only constants may be joined to the samples.
        joins = [op for op in ops if op.kind in kinds.MOVEMENTS and Edge(op, 0) in owned]
        strays = any(e and e not in owned and e.op in earlier for op in joins for e in op.inputs)
        sizes = {layout.samples for layout in outputs.frontier.values()}
        for edge in remaining:
            # A derivative of the model, as in a physics-informed loss, passes none of its outputs.
            calls = {self.graph.model_call_of(op) for op in upstream([edge.op]) if op.leaf is None}
            own = {x.samples for x in calls if x in self.backward.models.model_calls}
            has_one_row_each = edge.shape[:1] and {edge.shape[0]} in (sizes, own)
            if edge in owned and not (strays and owned[edge].has_gaps()):
                found[edge] = owned[edge]
            elif edge not in owned and has_one_row_each and not edge.op.rearranged_leaf:
                found[edge] = Layout(edge.shape[0], 0)
            else:
                raise SampleLayoutError(
                    f"{self.who} cannot tell the samples in the loss's input of shape "
                    f"{list(edge.shape)}, which comes from {edge.op.label}. Give the loss one row "
                    "for each sample, or move that step into an extended loss module."
                )
        return found

    def has_one_size_for_each_loss(self) -> bool:
        """Tell whether no column of the square root can meet batches of two sizes."""

        def sizes(loss: Loss) -> set[int]:
            layouts = map(self.layouts.has_layout.get, upstream(edge.op for edge in loss.edges))
            return {one.samples for by_slot in layouts for one in (by_slot or {}).values()}

        return len(self.losses) > 1 and all(len(sizes(loss)) == 1 for loss in self.losses)

    def _place(self) -> Layouts:
        by_slot = self.planned_layouts(*self.edges)
        anchors = {edge: Anchor(layout, False, False) for edge, layout in by_slot.items()}
        layouts = Sweep(self.graph, anchors).run(self.below, self.edges)
        for edge in self.edges:
            if layouts.layout(edge) is None:
                raise SampleLayoutError(
                    f"{self.who} cannot add losses that disagree about the samples in the output "
                    f"of {edge.op.label}. Give each loss its own backward pass."
                )
        return layouts
