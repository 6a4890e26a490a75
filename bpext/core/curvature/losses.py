"""Find the losses in a graph, and make sure that they cover the objective."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from bpext.core.curvature.implicit import MOVE_NUMBERS, back_through_moves, formulas
from bpext.core.curvature.linearity import curved_inputs
from bpext.core.curvature.second_derivative import is_flat
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.recording.calls import Call, Output
from bpext.core.recording.records import is_loss_type, is_plain_container, is_stock
from bpext.core.samples import lineage
from bpext.errors import (
    OutsideGradientWarning,
    UncoveredLossWarning,
    UnsupportedError,
    UsageError,
    listed,
)


@dataclass(eq=False)
class PlannedLoss:
    """One output of a call of an extended loss, or a term without a module, and so without `call`.

    A loss that is linear in the result of a log-softmax has no Hessian there. It begins at the
    logits instead, which makes NLLLoss and KLDivLoss a cross-entropy.

    Attributes:
        inputs: Where it begins, for each argument that depends on a wanted parameter.
        prediction: The first of those arguments, with its sample axis.
        ops: Its operations, in backward order.
        is_plain: It is the call's only output that counts, and begins at the very arguments.
        is_linear: It is linear in its inputs, at least between kinks.
        log_softmax: Its only curved operation, if that is a log-softmax of its only input.
    """

    call: Call | None
    name: str
    output: Output
    inputs: dict[int | str, Edge]
    prediction: Edge
    ops: list[Operation]
    is_plain: bool
    is_linear: bool
    log_softmax: Operation | None

    @property
    def edges(self) -> list[Edge]:
        return list(dict.fromkeys(self.inputs.values()))

    def is_flat_likelihood(self) -> bool:
        """Tell whether the loss is linear in log-probabilities that no log-softmax has made."""
        if not self.is_linear:
            return False
        ops = [edge.op for edge in self.edges]
        for op in ops:
            if op.kind in MOVE_NUMBERS:
                ops += [edge.op for edge in op.inputs[:1] if edge]
        is_logarithm = any(op.kind in ("LogSoftmax", "LogSigmoid", "Log") for op in ops)
        module = self.call and self.call.module
        return is_logarithm or isinstance(module, nn.NLLLoss | nn.KLDivLoss)


class Losses:
    """The terms of the objective. They are a part of a plan.

    Attributes:
        between: The operations that weigh and add the terms, in backward order.
        edges: The terms' inputs.
        below: The operations that those were computed from.
        leaves: The wanted parameters among these.
        warning: The class and the message of a warning about the gradients that the terms miss.
    """

    def __init__(self, backward: BackwardPass, who: str) -> None:
        self.models, self.graph, self.who = backward.models, backward.graph, who
        self.wanted, self.scope = backward.wanted, backward.scope
        calls = self._loss_calls()
        ends = self._ends(calls)
        implicit = list(self._implicit_terms(backward, calls, ends))
        if not calls and not implicit:
            raise no_loss(who)
        ends |= {term.output.edge.op for term in implicit}
        around = upstream((root.op for root in self.graph.roots if root.op not in ends), stop=ends)
        if (curved := self._first_curved(around, ends)) is not None:
            names = listed([*(type(x.module).__name__ for x in calls), *(x.name for x in implicit)])
            raise UnsupportedError(
                f"{who} needs a weighted sum of losses, but {curved.label} is "
                f"applied to {names}. Put the whole loss into one module, and extend that."
            )
        self.between = self.graph.ordered(self.graph.leading_to(ends) & around)
        self.terms = [term for call in calls for term in self._terms(call)] + implicit
        self.edges = list(dict.fromkeys(edge for term in self.terms for edge in term.edges))
        self.below = upstream(edge.op for edge in self.edges) & self.scope
        self.leaves = [leaf for leaf in self.wanted if leaf in self.below]
        self._refuse_rescaled_lookups()
        self.warning = self._check_coverage(backward, around)

    def _implicit_terms(
        self, backward: BackwardPass, calls: list[Call], ends: set[Operation]
    ) -> Iterator[PlannedLoss]:
        scoring = {call.model_call for call in calls if call.outermost}
        weights = [x for x in self.graph.calls if isinstance(x.module, ParametrizationList)]
        scoring.update(call.model_call for call in weights if call.outermost)
        outputs = (x for one, x in self.models.model_calls.items() if one not in scoring)
        predictions = {out.edge for own in outputs for out in own.values() if out.shape}
        predictions = {x for x in predictions if not lineage.of_parameters_alone(x.op)}
        survey = self.graph.survey
        if survey.compiled_models:
            noted = [key for key, x in survey.stated.items() if type(x) is tuple]
            predictions.update(Edge(self.graph.operations[place], slot) for place, slot in noted)
            # Folded rows have no note of their samples, but an anchor in the region.
            for op, crossing in backward.layouts.regions.items():
                predictions.update(Edge(op, slot) for slot in crossing.anchored)
        for output, inputs, ops in formulas(self.graph, self.scope, predictions, ends):
            op, ways = output.op, [_with_axes(edge) if ops else [edge] for edge in inputs]
            inputs = [way[-1] for way in ways]
            ops = self.graph.ordered({*ops, *(edge.op for way in ways for edge in way[:-1])})
            yield PlannedLoss(
                None,
                f"the term that ends at {op.label}" if ops else "a term",
                Output(output),
                dict(enumerate(inputs)),
                prediction=inputs[0],
                ops=ops,
                is_plain=False,
                is_linear=not ops,
                log_softmax=op if ops == [op] and op.kind == "LogSoftmax" else None,
            )

    def _outputs(self, call: Call) -> list[Output]:
        """List the outputs that are used outside the call, unlike parts reported beside a total."""
        graph = self.graph
        outputs = list({output.edge: output for output in graph.calls[call].values()}.values())
        if len(outputs) == 1:
            return outputs

        def is_used(edge: Edge) -> bool:
            readers = (reader for reader, _ in graph.consumers[edge.op])
            return edge in graph.roots or not all(map(call.spans, readers))

        return [output for output in outputs if call.spans(output.edge.op) and is_used(output.edge)]

    def _ends(self, calls: Collection[Call]) -> set[Operation]:
        return {output.edge.op for call in calls for output in self._outputs(call)}

    @functools.cached_property
    def _model_outputs(self) -> set[Operation]:
        learnable = {call.model_call for call in self.graph.calls if self._is_learnable_loss(call)}
        model_calls = self.models.model_calls
        return {
            out.edge.op
            for one in model_calls.keys() - learnable
            for out in model_calls[one].values()
        }

    def _is_learnable_loss(self, call: Call) -> bool:
        """Tell whether a call has parameters, such as a temperature, yet only scores a model."""
        model_calls, module = self.models.model_calls, call.module
        if not call.outermost or call.model_call is None or call.model_call not in model_calls:
            return False
        if not is_loss_type(module):
            scalar = not any(output.shape for output in self._outputs(call))
            if (
                module._modules
                or is_stock(type(module))
                or not (scalar and call.model_call.declared)
            ):
                return False
        earlier = upstream(self._ends([call]))
        others = (model_calls[one].values() for one in model_calls if one is not call.model_call)
        return any(output.edge.op in earlier for outputs in others for output in outputs)

    def _arguments(self, call: Call) -> dict[int | str, Edge]:
        """Find the tensors that a call reads, also predictions inside a list or a dictionary."""
        graph = self.graph
        edges = {argument.key: argument.edge for argument in graph.arguments(call)}
        if not is_stock(type(call.module)):
            region = {op for op in graph.region(call) if call.spans(op)}
            predicted = graph.leading_to(self._model_outputs) - region
            for edge in [edge for op in graph.ordered(region) for edge in op.inputs]:
                if edge and edge.op in predicted and edge not in edges.values():
                    edges[f"nested {len(edges)}"] = edge
        return {key: edge for key, edge in edges.items() if edge and edge.op in self.scope}

    def _is_candidate(self, call: Call) -> bool:
        module = call.module
        if call.model_call is None:
            return False
        if is_loss_type(module) and not any(call.spans(x.edge.op) for x in self._outputs(call)):
            return False  # It only hands on a loss that the model has computed.
        if not is_loss_type(module):
            if is_stock(type(module)) or is_plain_container(module):
                return False
            outputs = self._outputs(call)
            may_be_unreduced = call.outermost and call.model_call.declared and len(outputs) == 1
            if not outputs or (any(output.shape for output in outputs) and not may_be_unreduced):
                return False
            has_weights = next(module.parameters(), None) is not None
            if has_weights and not call.outermost and call.observe(_has_several_outputs):
                return False  # A frozen model that returns its logits too, as in prompt tuning.
            trains = any(map(self.graph.leaf_of, module.parameters()))
            if trains and not self._is_learnable_loss(call):
                return False
        return bool(self._arguments(call))

    def _loss_calls(self) -> list[Call]:
        candidates = [call for call in self.graph.calls if self._is_candidate(call)]
        chosen: list[Call] = []
        for call in candidates:
            if not any(_contains(outer, call) for outer in chosen):
                inner = [other for other in candidates if _contains(call, other)]
                if not (inner and self._only_adds_up(call, inner)):
                    chosen.append(call)
        # A module that feeds a loss, or a model, is a part of what is being differentiated.
        feeding = upstream(edge.op for call in chosen for edge in self._arguments(call).values())
        later = upstream(self._model_outputs)
        return [
            call
            for call in chosen
            if (ends := self._ends([call])).isdisjoint(feeding)
            and not (call.outermost and ends & later)
        ]

    def _only_adds_up(self, outer: Call, inner: list[Call]) -> bool:
        """Tell whether `outer` is a linear combination of the losses inside it, and no more."""
        ends = self._ends(inner)
        around = upstream(self._ends([outer]) - ends, stop=ends)
        if any(_with_axes(edge)[-1].op in around for edge in self._arguments(outer).values()):
            return False
        return self._first_curved(around, ends) is None

    def _curved(
        self, ops: Collection[Operation], sources: Iterable[Operation]
    ) -> dict[Operation, list[int]]:
        """Find those of `ops` whose kind may be curved as `sources` vary."""
        return curved_inputs(self.graph.ordered(ops), self.graph.leading_to(sources, ops))

    def _first_curved(self, ops: set[Operation], sources: set[Operation]) -> Operation | None:
        for op, varied in self._curved(ops, sources).items():
            if not op.observe(is_flat, tuple(dict.fromkeys(map(op.input, varied)))):
                return op
        return None

    def _way_to_input(self, argument: Edge, region: set[Operation]) -> list[Edge]:
        """List the tensors from a loss's argument back to the one where its term begins."""
        way = _with_axes(argument)
        further = [*way[:-1], *back_through_moves(way[-1])]
        op, after = further[-1].op, region | {edge.op for edge in further[:-1]}
        if op.kind == "LogSoftmax" and not self._curved(after, [op]):
            return [*further, op.input(0)]
        return way

    def _terms(self, call: Call) -> Iterator[PlannedLoss]:
        graph, outputs = self.graph, self._outputs(call)
        region, arguments = graph.region(call), self._arguments(call)
        ways = {key: self._way_to_input(edge, region) for key, edge in arguments.items()}
        inside = region | {edge.op for way in ways.values() for edge in way[:-1]}
        shapes = {argument.key: argument.shape for argument in graph.arguments(call)}
        is_plain = len(outputs) == 1 and all(
            len(way) == 1 and shapes.get(key) == way[0].shape for key, way in ways.items()
        )
        for output in outputs:
            inputs = {key: way[-1] for key, way in ways.items()}
            ops = inside & graph.leading_to((edge.op for edge in inputs.values()), inside)
            if len(outputs) > 1:
                ops &= upstream([output.edge.op])
                read = {edge for op in ops for edge in op.inputs}
                inputs = {key: edge for key, edge in inputs.items() if edge in read}
            if not inputs:
                continue
            first = next(iter(inputs))
            curved = list(self._curved(ops, (edge.op for edge in inputs.values())))
            taken_in = [edge.op for edge in ways[first][-2:-1]]
            is_cross_entropy = len(inputs) == 1 and len(curved) == 1 and curved == taken_in
            yield PlannedLoss(
                call,
                self.models.describe(call.module),
                output,
                inputs,
                prediction=_with_axes(arguments[first])[-1],
                ops=graph.ordered(ops),
                is_plain=is_plain,
                is_linear=not curved,
                log_softmax=curved[0] if is_cross_entropy else None,
            )

    def _refuse_rescaled_lookups(self) -> None:
        for op in self.below:
            if op.kind.startswith("Embedding") and op.option_or("scale_grad_by_freq", False):
                raise UnsupportedError(
                    f"{self.who} needs derivatives, but {self.models.locate(op)} has "
                    "scale_grad_by_freq=True, which backpropagates something else. Turn that off, "
                    "or freeze the table."
                )

    def _check_coverage(
        self, backward: BackwardPass, around: set[Operation]
    ) -> tuple[type[Warning], str] | None:
        """Raise if a parameter has curvature that the terms miss, other than a weight penalty's."""
        inside = {op for term in self.terms for op in term.ops}
        known = inside | {edge.op for edge in self.edges}

        def read_beside_inputs(ops: set[Operation]) -> set[Operation]:
            return upstream(e.op for op in ops for e in op.inputs if e and e.op not in known)

        bypass = around | read_beside_inputs(inside)
        missed = {leaf: name for leaf, name in self.wanted.items() if leaf in bypass}
        if not missed:
            return None
        modules = [term.call.module for term in self.terms if term.call]
        own = {id(parameter) for module in modules for parameter in module.parameters()}
        of_model = [leaf for leaf in missed if leaf in self.below or id(leaf.leaf) not in own]
        if not of_model:
            return UncoveredLossWarning, (
                f"The loss's own parameters ({listed(missed.values())}) get `.grad`, but no "
                "curvature. To get it, apply them in the model, ahead of the loss."
            )
        calls = [call for call in self.graph.calls if call.model_call in self.models.model_calls]
        weights = self._ends([x for x in calls if isinstance(x.module, ParametrizationList)])
        activations = self._ends(calls).union(backward.layouts.has_layout) - upstream(weights)
        penalised = upstream(activations & bypass)
        if names := [missed[leaf] for leaf in of_model if leaf in penalised]:
            raise UnsupportedError(
                f"{self.who} cannot tell where a term of the objective begins. One, such as a "
                f"penalty on hidden layers, reaches {listed(names)} around the losses. Compute it "
                "in a module and extend that, or backpropagate it outside the `backpack` block."
            )
        # A weight penalty is only added to a loss, and so passes through nothing curved there.
        scoring = read_beside_inputs(upstream(curved_inputs(inside, self.scope)) & inside)
        if names := [missed[leaf] for leaf in of_model if leaf in scoring]:
            raise UnsupportedError(
                f"{self.who} cannot reach {listed(names)} inside the loss, which combines it with "
                "the predictions. Apply it in the model, ahead of the loss, or freeze it."
            )
        return OutsideGradientWarning, (
            f"A gradient from outside the model, such as that of a weight penalty, reaches "
            f"{listed(missed.values())}. It is in `.grad`, but the results leave it out."
        )


def no_loss(who: str) -> UsageError:
    return UsageError(
        f"{who} needs the Hessian of the loss, but the backward pass goes through no extended "
        "loss, and through none that is curved in the model's outputs. Compute it with a function "
        "of torch.nn.functional, or an extended module. One with trainable layers counts as a "
        "model, unless its class derives from `torch.nn.modules.loss._Loss`. If the forward pass "
        "calls autograd itself, run it before the `backpack` block. A loss inside compiled code "
        "is hidden, so compute it outside."
    )


def _with_axes(edge: Edge) -> list[Edge]:
    """List the tensors from a scalar, which has no axis for samples, to the one it came from."""
    way = [edge]
    while not edge.shape and edge.op.kind in kinds.RESHAPES | {"Select", "Unbind"}:
        way.append(edge := edge.op.input(0))
    return way


def _has_several_outputs(call: Call) -> bool:
    return bool(call.record.output_count > 1)


def _contains(outer: Call, inner: Call) -> bool:
    if inner.module is outer.module or not (outer.start <= inner.start and inner.end <= outer.end):
        return False
    return any(module is inner.module for module in outer.module.modules())
