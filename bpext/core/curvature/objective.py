"""Read what `backward` was called on as a weighted sum of extended losses."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from bpext.core.calls import Call
from bpext.core.curvature.linearity import may_be_curved
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives import nodes
from bpext.core.graph import Edge, Operation, Output, upstream
from bpext.core.recording import is_loss_type, is_plain_container, is_stock
from bpext.core.samples.layout import Layout
from bpext.core.samples.ownership import follow
from bpext.core.samples.sweep import Anchor, Placement, sweep
from bpext.errors import (
    OutsideGradientWarning,
    SampleLayoutError,
    UncoveredLossWarning,
    UnsupportedError,
    UsageError,
    listed,
)

if TYPE_CHECKING:
    from bpext.core.backward_pass import BackwardPass


@dataclass(eq=False)
class Loss:
    """One call of an extended loss.

    Attributes:
        inputs: Its arguments that depend on a wanted parameter, by their key.
        ops: Its operations, in backward order.
        weight: The gradient at its output.
    """

    call: Call
    output: Output
    inputs: dict[int | str, Edge]
    ops: list[Operation]
    weight: Tensor

    @property
    def edges(self) -> list[Edge]:
        return list(dict.fromkeys(self.inputs.values()))

    def second_derivative(self) -> SecondDerivative:
        return SecondDerivative(self.ops, {self.output.edge: self.weight}, self.edges)


class Objective:
    """The extended losses of a pass, their weights, and the samples in their inputs."""

    def __init__(self, backward: BackwardPass, who: str) -> None:
        self.backward, self.graph, self.who = backward, backward.graph, who
        calls = self._loss_calls()
        if not calls:
            raise UsageError(
                f"{who} needs the Hessian of the loss, but the backward pass goes through no "
                "extended loss. Compute it with a module, as in "
                "`loss_fn = extend(nn.CrossEntropyLoss())`, and not with torch.nn.functional."
            )
        self.losses = self._weigh(calls)
        self.edges = list(dict.fromkeys(edge for loss in self.losses for edge in loss.edges))
        self.below = upstream(edge.op for edge in self.edges) & backward.scope
        self.leaves = [leaf for leaf in backward.wanted if leaf in self.below]
        self._warn_of_bypass()

    @classmethod
    def of(cls, backward: BackwardPass, who: str) -> Objective:
        if cls not in backward.shared:
            backward.shared[cls] = cls(backward, who)
        objective: Objective = backward.shared[cls]
        return objective

    def _output(self, call: Call) -> Output:
        outputs = self.graph.calls[call]
        return outputs[min(outputs)]

    def _inputs(self, call: Call) -> dict[int | str, Edge]:
        edges = {arg.key: self.graph.edge(arg.node, arg.slot) for arg in call.arguments}
        return {key: edge for key, edge in edges.items() if edge and edge.op in self.backward.scope}

    def _is_candidate(self, call: Call) -> bool:
        module = call.module
        if call.origin is None or not (is_loss_type(module) or not is_stock(type(module))):
            return False
        if not is_loss_type(module):
            if is_plain_container(module) or len(self.graph.calls[call]) > 1:
                return False
            if not (call.outermost and call.origin.declared) and self._output(call).shape:
                return False
            if any(id(parameter) in self.graph.leaves for parameter in module.parameters()):
                return False
        return bool(self._inputs(call))

    def _loss_calls(self) -> list[Call]:
        candidates = [call for call in self.graph.calls if self._is_candidate(call)]
        chosen: list[Call] = []
        for call in candidates:
            if not any(_contains(outer, call) for outer in chosen):
                inner = [other for other in candidates if _contains(call, other)]
                if not (inner and self._only_adds_up(call, inner)):
                    chosen.append(call)
        # A module that feeds a loss, or a model, is a part of what is being differentiated.
        feeding = upstream(edge.op for call in chosen for edge in self._inputs(call).values())
        later = upstream(
            out.edge.op for outs in self.backward.models.origins.values() for out in outs.values()
        )
        return [
            call
            for call in chosen
            if self._output(call).edge.op not in feeding
            and not (call.outermost and self._output(call).edge.op in later)
        ]

    def _only_adds_up(self, outer: Call, inner: list[Call]) -> bool:
        """Whether `outer` is a linear combination of the losses inside it, and nothing more."""
        ends = {self._output(call).edge.op for call in inner}
        start = self._output(outer).edge.op
        around = set() if start in ends else upstream([start], stop=ends)
        if any(edge.op in around for edge in self._inputs(outer).values()):
            return False
        return self._first_curved(around, ends) is None

    def _first_curved(self, ops: Collection[Operation], ends: set[Operation]) -> Operation | None:
        dependent = self.graph.leading_to(ends)
        for op in self.graph.order:
            varied = [i for i, edge in enumerate(op.inputs) if edge and edge.op in dependent]
            if op in ops and may_be_curved(op, varied):
                seeds = {
                    Edge(op, slot): Edge(op, slot).zeros() + 1 for slot in range(len(op.shapes))
                }
                edges = {edge for edge in op.inputs if edge and edge.op in dependent}
                if SecondDerivative([op], seeds, list(edges)).as_elementwise() != []:
                    return op
        return None

    def _weigh(self, calls: list[Call]) -> list[Loss]:
        graph, request = self.graph, self.backward.request
        outputs = [self._output(call).edge for call in calls]
        ends = {edge.op for edge in outputs}
        self._around = upstream((root.op for root in graph.roots if root.op not in ends), stop=ends)
        if (curved := self._first_curved(self._around, ends)) is not None:
            names = listed(type(call.module).__name__ for call in calls)
            raise UnsupportedError(
                f"{self.who} needs a weighted sum of extended losses, but {curved.label} is "
                f"applied to {names}. Put the whole loss into one module, and extend that."
            )
        seeds: dict[Edge, Tensor] = {}
        for index, root in enumerate(graph.roots):
            seeds[root] = seeds.get(root, 0) + request.root_grad(index, root)
        between = graph.leading_to(ends) & self._around
        weights = nodes.pull_through(self._ordered(between), seeds, outputs, nodes.pull)
        losses = []
        for call, edge in zip(calls, outputs):
            inputs = self._inputs(call)
            ops = graph.region(call) & graph.leading_to(e.op for e in inputs.values())
            weight = weights[edge] if edge in weights else edge.zeros()
            losses.append(Loss(call, self._output(call), inputs, self._ordered(ops), weight))
        return losses

    def _ordered(self, ops: Collection[Operation]) -> list[Operation]:
        return [op for op in self.graph.order if op in ops]

    def _warn_of_bypass(self) -> None:
        backward = self.backward
        inside = {op for loss in self.losses for op in loss.ops}
        arguments = {edge.op for edge in self.edges}
        hidden = [e.op for op in inside for e in op.inputs if e and e.op not in inside | arguments]
        bypass = self._around | upstream(hidden)
        names = [name for leaf, name in backward.wanted.items() if leaf in bypass]
        if not names:
            return
        calls = [call for call in self.graph.calls if call.origin in backward.models.origins]
        if any(self._output(call).edge.op in bypass for call in calls):
            backward.warn(
                UncoveredLossWarning,
                f"Part of the objective, such as a penalty on the outputs, reaches {listed(names)} "
                "around the extended losses. It is in `.grad`, but the curvature leaves it out. To "
                "include it, compute it in a module and extend that.",
            )
        else:
            backward.warn(
                OutsideGradientWarning,
                f"A gradient from outside the model, such as that of a weight penalty, reaches "
                f"{listed(names)}. It is in `.grad`, but the results leave it out.",
            )

    def gradients(self) -> dict[Edge, Tensor]:
        """The gradient of the weighted losses at their inputs."""
        found: dict[Edge, Tensor] = {}
        for loss in self.losses:
            seeds = {loss.output.edge: loss.weight}
            for edge, grad in nodes.pull_through(loss.ops, seeds, loss.edges, nodes.pull).items():
                found[edge] = found.get(edge, 0) + grad
        return found

    @functools.cached_property
    def layouts(self) -> dict[Edge, Layout]:
        """The samples in the losses' inputs: each row belongs to the sample that it came from."""
        outputs = self.backward.placement
        found = {edge: layout for edge in self.edges if (layout := outputs.layout(edge))}
        if len(found) == len(self.edges):
            return found
        ops = [op for op in reversed(self.graph.order) if op in self.below and op not in outputs]
        owned = follow([op for op in ops if not op.rearranged_leaf], outputs.frontier)
        sizes = {layout.samples for layout in outputs.frontier.values()}
        for edge in self.edges:
            if edge in owned:
                found.setdefault(edge, owned[edge])
            elif edge.shape[:1] and {edge.shape[0]} == sizes and not edge.op.rearranged_leaf:
                found.setdefault(edge, Layout(edge.shape[0], 0))
            elif edge not in found:
                raise SampleLayoutError(
                    f"{self.who} cannot tell the samples in the loss's input of shape "
                    f"{list(edge.shape)}, which comes from {edge.op.label}. Give the loss one row "
                    "for each sample, or move that step into an extended loss module."
                )
        return found

    @functools.cached_property
    def placement(self) -> Placement:
        """Where the samples lie, according to the losses' inputs."""
        anchors = {edge: Anchor(layout, False, False) for edge, layout in self.layouts.items()}
        from_losses = copy.copy(self.graph)
        from_losses.roots = self.edges
        placement = sweep(from_losses, self.below, anchors)
        for edge in self.edges:
            if placement.layout(edge) is None:
                raise SampleLayoutError(
                    f"{self.who} cannot add losses that disagree about the samples in the output "
                    f"of {edge.op.label}. Give each loss its own backward pass."
                )
        return placement


def _contains(outer: Call, inner: Call) -> bool:
    if outer is inner or not (outer.start <= inner.start and inner.end <= outer.end):
        return False
    return inner.module is not outer.module and any(
        m is inner.module for m in outer.module.modules()
    )
