"""Find the model's own curvature: the part of the Hessian that Gauss-Newton leaves out."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.linearity import curved_pairs
from bpext.core.curvature.objective import Objective
from bpext.core.curvature.second_derivative import (
    SecondDerivative,
    eigenterms,
    is_flat,
)
from bpext.core.derivatives.hessians import Elementwise
from bpext.core.engine import diagnostics
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation, upstream
from bpext.core.kernels.precision import widen
from bpext.core.recording.records import is_plain_container
from bpext.errors import UnsupportedError, listed


def mixing_batch_norms(objective: Objective) -> list[str]:
    backward, layouts = objective.backward, objective.layouts
    find = functools.partial(diagnostics.mixing_batch_norms, backward.models, layouts)
    return backward.planned(mixing_batch_norms, find)


def refuse_batch_statistics(objective: Objective, who: str) -> None:
    if layers := mixing_batch_norms(objective):
        raise UnsupportedError(
            f"{who} needs independent samples, but BatchNorm {listed(layers)} mixes them with the "
            "statistics of the batch. Call `.eval()` on it and let it track running statistics, "
            "or use GGNMP or HMP, which are exact with it."
        )


class Activation(NamedTuple):
    """Operations, the last one first, that act together as one function of `arguments`."""

    ops: list[Operation]
    arguments: list[Edge]


class Residuals:
    """The curved operations below the losses.

    Only the diagonal blocks of the Hessian are wanted, so two inputs of an operation matter
    together only if one parameter reaches both.

    Args:
        objective: The losses.
        who: The extension, for messages.
        instead: The extension to recommend if an operation is in the way.
        skipped: Operations whose curvature a user's rule accounts for.
        serves_entangled: The caller handles `entangled`, so an elementwise operation whose inputs
            do not line up can be left to it.

    Attributes:
        terms: The curvature of the activations, each with respect to its inputs.
        entangled: The parameters with curvature of their own, which `terms` lacks: they pass
            through a curved function before they meet the data, or multiply their own result.
    """

    def __init__(
        self,
        objective: Objective,
        who: str,
        instead: str,
        skipped: Collection[Operation] = (),
        serves_entangled: bool = True,
    ) -> None:
        self.objective, self.graph, self.layouts = objective, objective.graph, objective.layouts
        self.who, self.instead, self.serves_entangled = who, instead, serves_entangled
        self.ops = [op for op in self.graph.order if op in objective.below and op.leaf is None]
        self._position = {op: position for position, op in enumerate(self.ops)}
        # The wanted parameters that each operation was computed from, as bits.
        self._bits = {leaf: 1 << number for number, leaf in enumerate(objective.leaves)}
        for op in reversed(self.ops):
            self._bits[op] = 0
            for index in range(len(op.inputs)):
                self._bits[op] |= self._reaching(op, index)
        self._entangled = 0
        activations = self._activations(set(skipped))
        ends = [activation.ops[0] for activation in activations]
        outputs = [Edge(op, slot) for op in ends for slot in range(len(op.shapes))]
        needed = self.graph.leading_to(ends)
        ops = [op for op in self.ops if op in needed]
        grads = nodes.pull_through(ops, objective.gradients(), outputs, nodes.pull) if ops else {}
        self.terms = [term for one in activations for term in self._terms(one, grads)]
        self.entangled = [leaf for leaf in objective.leaves if self._bits[leaf] & self._entangled]

    def _reaching(self, op: Operation, index: int) -> int:
        edge = op.inputs[index] if index < len(op.inputs) else None
        return 0 if edge is None else self._bits.get(edge.op, 0)

    def _curved_inputs(self, op: Operation) -> list[Edge]:
        """List the per-sample inputs in which `op` is curved. Shared ones entangle parameters."""
        if torch_api.is_opaque(op.node) and is_flat(op, list({e for e in op.inputs if e})):
            return []
        found: dict[Edge, None] = {}
        has_layout = self.layouts.has_layout
        for pair in curved_pairs(op):
            if common := self._reaching(op, pair[0]) & self._reaching(op, pair[1]):
                edges = [edge for index in pair if (edge := op.inputs[index]) is not None]
                if op in has_layout and all(edge.op in has_layout for edge in edges):
                    found.update(dict.fromkeys(edges))
                else:
                    self._entangled |= common
        return list(found)

    def _activations(self, done: set[Operation]) -> list[Activation]:
        modules = self._elementwise_modules()
        found = []
        for op in self.ops:
            if op not in done and (arguments := self._curved_inputs(op)):
                whole = modules.get(op) or (self._fused(op) if len(arguments) > 1 else None)
                found.append(whole or Activation([op], arguments))
                done.update(found[-1].ops)
        return found

    def _is_elementwise(self, op: Operation) -> bool:
        varied = [edge for edge in op.inputs if edge and edge.op in self._bits]
        return op.kind in kinds.ELEMENTWISE and all(
            edge.shape == op.shapes[0] and edge.op in self.layouts.has_layout for edge in varied
        )

    def _closed(self, ops: set[Operation]) -> Activation | None:
        """Return `ops` as an activation, if they have one input and one output that is read."""
        ordered = sorted(ops, key=self._position.__getitem__)
        inputs = {
            e for op in ops for e in op.inputs if e and e.op in self._bits and e.op not in ops
        }
        readers = {consumer for op in ordered[1:] for consumer, _ in self.graph.consumers[op]}
        return Activation(ordered, list(inputs)) if len(inputs) == 1 and readers <= ops else None

    def _elementwise_modules(self) -> dict[Operation, Activation]:
        """Take each module of several elementwise steps as one activation, with one residual."""
        found = {}
        for call in self.graph.calls:
            module = call.module
            if call.model_call and not module._modules and not is_plain_container(module):
                ops = self.graph.region(call) & self._position.keys()
                is_elementwise = len(ops) > 1 and all(map(self._is_elementwise, ops))
                if is_elementwise and (activation := self._closed(ops)):
                    found.update(dict.fromkeys(ops, activation))
        return found

    def _fused(self, last: Operation) -> Activation | None:
        """Take an expression whose branches start at one tensor, like x * sigmoid(x), as one."""
        ops, newest = set(), last
        while self._is_elementwise(newest):
            ops.add(newest)
            inputs = {e.op for op in ops for e in op.inputs if e and e.op in self._position} - ops
            if len(inputs) <= 1:
                return self._closed(ops)
            newest = min(inputs, key=self._position.__getitem__)
        return None

    def _terms(self, activation: Activation, grads: dict[Edge, Tensor]) -> list[Elementwise]:
        op, arguments = activation.ops[0], activation.arguments
        seeds = {edge: grad for edge, grad in grads.items() if edge.op is op}
        if not seeds:
            return []
        real = not any(edge.dtype.is_complex for edge in arguments)
        binary = real and len(activation.ops) == 1 and len(arguments) == 2
        if binary and op.kind == "Mul":
            # a b = ((a + b)^2 - (a - b)^2) / 4, whatever is broadcast.
            half, shapes = widen(seeds[Edge(op, 0)]) / 2, {edge: edge.shape for edge in arguments}
            return [
                Elementwise(half * sign, dict(zip(arguments, (1.0, sign))), shapes)
                for sign in (1.0, -1.0)
            ]
        if binary and op.kind == "Div" and arguments[0].shape != arguments[1].shape:
            return _broadcast_quotient(op, widen(seeds[Edge(op, 0)]), arguments)
        # The kind decides, and not the values, so that a model is not refused only now and then.
        if op.kind not in kinds.LAYERS and "Softmax" not in op.kind:
            terms = SecondDerivative(activation.ops, seeds, arguments).as_elementwise()
            if terms is not None:
                return terms
        elementwise = op.effective_kind in kinds.ELEMENTWISE or torch_api.is_opaque(op.node)
        if self.serves_entangled and elementwise:
            for edge in arguments:
                self._entangled |= self._bits[edge.op]
            return []
        if op.kind in kinds.BATCH_NORMS:
            refuse_batch_statistics(self.objective, self.who)
        backward, below = self.objective.backward, upstream(edge.op for edge in arguments)
        names = [name for leaf, name in backward.wanted.items() if leaf in below]
        raise UnsupportedError(
            f"{self.who} cannot reach {listed(names)}: {backward.models.locate(op)} is in the "
            "way, and is neither piecewise linear nor elementwise. Freeze these parameters, or "
            f"use {self.instead}."
        )


def _broadcast_quotient(op: Operation, grad: Tensor, arguments: list[Edge]) -> list[Elementwise]:
    """Return the terms of a / b, one for each element of the result."""
    if op.option_or("rounding_mode", None) is not None:
        return []
    above, below = widen(op.tensor("self")), widen(op.tensor("other"))
    mixed = -grad / below.square()
    entries = torch.zeros_like(mixed), mixed, mixed, -2 * mixed * above / below
    return eigenterms(torch.stack(entries, -1).unflatten(-1, (2, 2)), arguments)
