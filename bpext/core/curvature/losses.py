"""Find the extended losses in a graph, and the samples in their inputs. This is planned once."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bpext.core.curvature.linearity import may_be_curved
from bpext.core.curvature.second_derivative import is_flat
from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import Call, Output
from bpext.core.recording.models import Models
from bpext.core.recording.records import is_loss_type, is_plain_container, is_stock
from bpext.core.samples.following import follow
from bpext.core.samples.layout import Layout
from bpext.core.samples.sweep import Anchor, Placement, sweep
from bpext.errors import (
    OutsideGradientWarning,
    SampleLayoutError,
    UncoveredLossWarning,
    UnsupportedError,
    UsageError,
    listed,
)


@dataclass(eq=False)
class Term:
    """One output of a call of an extended loss.

    Attributes:
        inputs: Its arguments that depend on a wanted parameter, by their key.
        ops: Its operations, in backward order.
        whole: The call has no other output that counts.
        is_direct: `inputs` are the very tensors that the module was called with.
    """

    call: Call
    output: Output
    inputs: dict[int | str, Edge]
    ops: list[Operation]
    whole: bool
    is_direct: bool

    @property
    def edges(self) -> list[Edge]:
        return list(dict.fromkeys(self.inputs.values()))


class Losses:
    """The terms of the objective.

    Attributes:
        between: The operations that weigh and add them, in backward order.
        edges: Their inputs.
        below: What those were computed from, and `leaves` the wanted parameters in that.
    """

    def __init__(
        self, models: Models, wanted: Mapping[Operation, str], scope: set[Operation], who: str
    ) -> None:
        self.models, self.graph, self.wanted, self.scope = models, models.graph, wanted, scope
        self.who = who
        calls = self._loss_calls()
        if not calls:
            raise UsageError(
                f"{who} needs the Hessian of the loss, but the backward pass goes through no "
                "extended loss. Compute it with a module, as in "
                "`loss_fn = extend(nn.CrossEntropyLoss())`, and not with torch.nn.functional. A "
                "module with trainable layers counts as a model, unless its class derives "
                "from `torch.nn.modules.loss._Loss`. If the forward pass calls autograd itself, "
                "run it before the `backpack` block."
            )
        self.terms = self._terms(calls)
        self.edges = list(dict.fromkeys(edge for term in self.terms for edge in term.edges))
        self.below = upstream(edge.op for edge in self.edges) & scope
        self.leaves = [leaf for leaf in wanted if leaf in self.below]
        self._refuse_rescaled_lookups()
        self.warning = self._bypass_warning()

    def _outputs(self, call: Call) -> list[Output]:
        """Those that are used outside the call, unlike the parts that it reports beside a total."""
        graph = self.graph
        outputs = list({output.edge: output for output in graph.calls[call].values()}.values())
        if len(outputs) == 1:
            return outputs
        return [
            output
            for output in outputs
            if call.spans(output.edge.op)
            and (
                output.edge in graph.roots
                or any(not call.spans(op) for op, _ in graph.consumers[output.edge.op])
            )
        ]

    def _ends(self, calls: Collection[Call]) -> set[Operation]:
        return {output.edge.op for call in calls for output in self._outputs(call)}

    @functools.cached_property
    def _model_outputs(self) -> set[Operation]:
        learnable = {call.origin for call in self.graph.calls if self._is_learnable_loss(call)}
        origins = self.models.origins
        return {out.edge.op for one in origins.keys() - learnable for out in origins[one].values()}

    def _is_learnable_loss(self, call: Call) -> bool:
        """Whether a call has parameters, such as a temperature, and yet only scores a model."""
        origins, module = self.models.origins, call.module
        if not call.outermost or call.origin is None or call.origin not in origins:
            return False
        if not is_loss_type(module):
            scalar = not any(output.shape for output in self._outputs(call))
            if module._modules or is_stock(type(module)) or not (scalar and call.origin.declared):
                return False
        earlier = upstream(self._ends([call]))
        others = (origins[one].values() for one in origins if one is not call.origin)
        return any(output.edge.op in earlier for outputs in others for output in outputs)

    def _arguments(self, call: Call) -> dict[int | str, Edge]:
        """The tensors that a call reads, also predictions inside a list or a dictionary."""
        graph = self.graph
        edges = {argument.key: argument.edge for argument in graph.arguments(call)}
        if not is_stock(type(call.module)):
            region = {op for op in graph.region(call) if call.spans(op)}
            predicted = graph.leading_to(self._model_outputs) - region
            for edge in [edge for op in graph.ordered(region) for edge in op.inputs]:
                if edge and edge.op in predicted and edge not in edges.values():
                    edges[f"nested {len(edges)}"] = edge
        return {key: edge for key, edge in edges.items() if edge and edge.op in self.scope}

    def _inputs(self, call: Call) -> dict[int | str, Edge]:
        return {key: _with_axes(edge)[-1] for key, edge in self._arguments(call).items()}

    def _is_candidate(self, call: Call) -> bool:
        module = call.module
        if call.origin is None or not (is_loss_type(module) or not is_stock(type(module))):
            return False
        if not is_loss_type(module):
            outputs = self._outputs(call)
            may_be_unreduced = call.outermost and call.origin.declared and len(outputs) == 1
            if is_plain_container(module) or not outputs:
                return False
            if not may_be_unreduced and any(output.shape for output in outputs):
                return False
            trains = any(map(self.graph.leaf_of, module.parameters()))
            if trains and not self._is_learnable_loss(call):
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
        later = upstream(self._model_outputs)
        return [
            call
            for call in chosen
            if (ends := self._ends([call])).isdisjoint(feeding)
            and not (call.outermost and ends & later)
        ]

    def _only_adds_up(self, outer: Call, inner: list[Call]) -> bool:
        """Whether `outer` is a linear combination of the losses inside it, and nothing more."""
        ends = self._ends(inner)
        around = upstream(self._ends([outer]) - ends, stop=ends)
        if any(edge.op in around for edge in self._inputs(outer).values()):
            return False
        return self._first_curved(around, ends) is None

    def _first_curved(self, ops: Collection[Operation], ends: set[Operation]) -> Operation | None:
        dependent = self.graph.leading_to(ends)
        for op in self.graph.order:
            varied = [i for i, edge in enumerate(op.inputs) if edge and edge.op in dependent]
            if op in ops and may_be_curved(op, varied):
                edges = {edge for edge in op.inputs if edge and edge.op in dependent}
                if not op.observe(is_flat, tuple(edges)):
                    return op
        return None

    def _terms(self, calls: list[Call]) -> list[Term]:
        graph = self.graph
        found = [(call, output) for call in calls for output in self._outputs(call)]
        ends = {output.edge.op for _, output in found}
        self._around = upstream((root.op for root in graph.roots if root.op not in ends), stop=ends)
        if (curved := self._first_curved(self._around, ends)) is not None:
            names = listed(type(call.module).__name__ for call in calls)
            raise UnsupportedError(
                f"{self.who} needs a weighted sum of extended losses, but {curved.label} is "
                f"applied to {names}. Put the whole loss into one module, and extend that."
            )
        self.between = graph.ordered(graph.leading_to(ends) & self._around)
        terms = []
        for call, output in found:
            inputs, edge = self._inputs(call), output.edge
            picks = {e.op for one in self._arguments(call).values() for e in _with_axes(one)[:-1]}
            inside = graph.region(call) | picks
            ops = inside & graph.leading_to((e.op for e in inputs.values()), inside)
            if not (whole := len(self._outputs(call)) == 1):
                ops &= upstream([edge.op])
                read = {source for op in ops for source in op.inputs}
                inputs = {key: source for key, source in inputs.items() if source in read}
            shapes = {argument.key: argument.shape for argument in graph.arguments(call)}
            is_direct = all(shapes.get(key) == source.shape for key, source in inputs.items())
            if inputs:
                terms.append(Term(call, output, inputs, graph.ordered(ops), whole, is_direct))
        return terms

    def _refuse_rescaled_lookups(self) -> None:
        for op in self.below:
            if op.kind.startswith("Embedding") and op.option_or("scale_grad_by_freq", False):
                raise UnsupportedError(
                    f"{self.who} needs derivatives, but {self.models.locate(op)} has "
                    "scale_grad_by_freq=True, which backpropagates something else. Turn that off, "
                    "or freeze the table."
                )

    def _bypass_warning(self) -> tuple[type[Warning], str] | None:
        inside = {op for loss in self.terms for op in loss.ops}
        arguments = {edge.op for edge in self.edges}
        hidden = [e.op for op in inside for e in op.inputs if e and e.op not in inside | arguments]
        bypass = self._around | upstream(hidden)
        names = [name for leaf, name in self.wanted.items() if leaf in bypass]
        if not names:
            return None
        own = {id(parameter) for loss in self.terms for parameter in loss.call.module.parameters()}
        if all(id(leaf.leaf) in own for leaf in self.wanted if leaf in bypass):
            return UncoveredLossWarning, (
                f"The loss's own parameters ({listed(names)}) get `.grad`, but no curvature. To "
                "get it, apply them in the model, ahead of the loss."
            )
        calls = [call for call in self.graph.calls if call.origin in self.models.origins]
        if any(out.edge.op in bypass for call in calls for out in self.graph.calls[call].values()):
            return UncoveredLossWarning, (
                f"Part of the objective, such as a penalty on the outputs, reaches {listed(names)} "
                "around the extended losses. It is in `.grad`, but the curvature leaves it out. To "
                "include it, compute it in a module and extend that."
            )
        return OutsideGradientWarning, (
            f"A gradient from outside the model, such as that of a weight penalty, reaches "
            f"{listed(names)}. It is in `.grad`, but the results leave it out."
        )

    def layouts(self, outputs: Placement) -> dict[Edge, Layout]:
        """The samples in the losses' inputs: each row belongs to the sample that it came from."""
        found = {edge: layout for edge in self.edges if (layout := outputs.layout(edge))}
        if len(found) == len(self.edges):
            return found
        if not all(isinstance(layout, Layout) for layout in outputs.frontier.values()):
            raise SampleLayoutError(
                f"{self.who} needs the samples along one axis of the loss's input. Flatten that "
                "input to rows, and give `mark_samples` one id for each row."
            )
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

    def placement(self, layouts: Mapping[Edge, Layout]) -> Placement:
        """Where the samples lie, according to the losses' inputs."""
        anchors = {edge: Anchor(layout, False, False) for edge, layout in layouts.items()}
        placement = sweep(self.graph, self.below, anchors, roots=self.edges)
        for edge in self.edges:
            if placement.layout(edge) is None:
                raise SampleLayoutError(
                    f"{self.who} cannot add losses that disagree about the samples in the output "
                    f"of {edge.op.label}. Give each loss its own backward pass."
                )
        return placement


def _with_axes(edge: Edge) -> list[Edge]:
    """The way from a scalar, which has no axis for samples, to the tensor it was picked from."""
    way = [edge]
    while not edge.shape and (edge.op.kind in RESHAPES or edge.op.kind in ("Select", "Unbind")):
        assert edge.op.inputs[0] is not None
        way.append(edge := edge.op.inputs[0])
    return way


def _contains(outer: Call, inner: Call) -> bool:
    if outer is inner or not (outer.start <= inner.start and inner.end <= outer.end):
        return False
    return inner.module is not outer.module and any(
        m is inner.module for m in outer.module.modules()
    )
