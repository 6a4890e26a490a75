"""Norms or sums of squares of linear layers that see one row of each sample.

Either takes two sweeps over the layer's rows. Making and reading a form for each parameter would
take three times as long as those, so a walk that needs nothing else goes without.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core.derivatives.linear import is_plain_bias, outer_factor
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan, Step
from bpext.core.forms.product import OUTER
from bpext.core.graph.operations import Operation
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import contract
from bpext.core.kernels.moments import balanced_squares, factor_norms
from bpext.core.kernels.needs import Need

_Results = tuple[Tensor, Tensor | None]
_WIDE = torch.float32, torch.float64
_CPU = torch.device("cpu")


class _Layer(NamedTuple):
    """`saved` names the input. A `flipped` weight is [in, out]."""

    weight: Operation
    bias: Operation | None
    saved: str
    flipped: bool


class AffineShortcut:
    """Writes the value of one need to `savefield`, and supplies the totals that the pass awaits.

    Attributes:
        left_to_autograd: The leaves whose totals share no work with that, and would come no faster.
    """

    def __init__(self, backward: BackwardPass, plan: Plan, need: Need, savefield: str) -> None:
        self.backward, self.read, self.savefield = backward, READERS[need], savefield
        self.layers, unstacked = backward.planned((_Layer, plan), lambda: _layers(plan))
        is_faster = -1 in backward.graph.survey.devices and costs.blas_is_slow(_CPU)
        self.left_to_autograd = frozenset() if is_faster else unstacked

    def __call__(self, op: Operation, grad: Tensor | None) -> bool:
        if op not in self.layers or grad is None:
            return False
        (weight, bias, saved, flipped), backward = self.layers[op], self.backward
        inputs, dtype, survey = op.tensor(saved), grad.dtype, backward.graph.survey
        if survey.dtypes != {dtype} or survey.devices != {grad.get_device()}:
            return False
        if dtype not in _WIDE or inputs.dtype is not dtype:
            return False
        if not (grad.layout is inputs.layout is torch.strided and grad.numel() and inputs.numel()):
            return False
        of_weight, of_bias = self.read(grad, inputs, flipped, bias is not None)
        setattr(weight.leaf, self.savefield, of_weight)
        backward.note(weight, OUTER)
        delivery = backward.delivery
        if bias is not None:
            setattr(bias.leaf, self.savefield, of_bias)
            if bias in delivery.awaited:
                delivery.supply(bias, grad.sum(0))
        if weight in delivery.awaited:
            delivery.supply(weight, _product(grad, inputs, flipped))
        return True


def _product(grad: Tensor, inputs: Tensor, flipped: bool) -> Tensor:
    return contract(inputs, grad) if flipped else contract(grad, inputs)


def _norms(grad: Tensor, inputs: Tensor, flipped: bool, has_bias: bool) -> _Results:
    of_grad, of_inputs = factor_norms(grad, inputs)
    of_weight = of_inputs.mul_(of_grad).mul_(of_inputs)
    of_bias = of_grad.mul_(of_grad) if has_bias else None
    if of_weight.dtype is grad.dtype:
        return of_weight, of_bias
    return of_weight.to(grad.dtype), None if of_bias is None else of_bias.to(grad.dtype)


def _squares(grad: Tensor, inputs: Tensor, flipped: bool, has_bias: bool) -> _Results:
    squares = grad * grad
    of_bias = squares.sum(0) if has_bias else None
    return _product(*balanced_squares(grad, inputs, squares), flipped), of_bias


#: The needs that the shortcut serves. Each function gives the weight's value, and the bias's.
READERS = {Need.SQUARED_NORMS: _norms, Need.SUM_OF_SQUARES: _squares}


def _layers(plan: Plan) -> tuple[dict[Operation, _Layer], frozenset[Operation]]:
    """Also the leaves of those that are never served in a stack, which gives totals for less."""
    layers = {op: layer for op, step in plan.steps.items() if (layer := _layer(plan, op, step))}
    unstacked = [plan.steps[op] for op in layers if not plan.steps[op].stack]
    return layers, frozenset(use.edge.op for step in unstacked for use in step.uses)


def _layer(plan: Plan, op: Operation, step: Step) -> _Layer | None:
    layouts = plan.layout_table[step.layouts]
    if step.calls or not layouts or op.kind not in ("Mm", "Addmm") or not 0 < len(step.uses) < 3:
        return None
    if any(use.edge.op.leaf is None or plan.arrivals[use.edge.op] > 1 for use in step.uses):
        return None
    *biases, weight = step.uses
    factor = outer_factor(weight.bound)
    if factor is None or not layouts[0].is_leading(op.shapes[0]) or not layouts[0].samples:
        return None
    if not all(is_plain_bias(x.bound) and x.edge.shape == op.shapes[0][1:] for x in biases):
        return None
    return _Layer(weight.edge.op, biases[0].edge.op if biases else None, *factor)
