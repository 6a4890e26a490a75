"""The norms of linear layers that see one row of each sample, when nothing else is asked for.

They take two sweeps over the layer's rows. Making and reading a form for each parameter would
take three times as long as those.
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
from bpext.core.kernels.matmul import contract
from bpext.core.kernels.moments import factor_norms


class _Layer(NamedTuple):
    """`saved` names the input. A `flipped` weight is [in, out]."""

    weight: Operation
    bias: Operation | None
    saved: str
    flipped: bool


class AffineNorms:
    """A walk's shortcut. It writes `savefield`, and supplies the gradients that the pass awaits."""

    def __init__(self, backward: BackwardPass, plan: Plan, savefield: str) -> None:
        self.backward, self.savefield = backward, savefield
        self.layers = backward.planned(
            (_Layer, plan),
            lambda: {op: x for op, step in plan.steps.items() if (x := _layer(plan, op, step))},
        )

    def __call__(self, op: Operation, grad: Tensor | None) -> bool:
        if op not in self.layers or grad is None:
            return False
        weight, bias, saved, flipped = self.layers[op]
        inputs, dtype, delivery = op.tensor(saved), grad.dtype, self.backward.delivery
        for tensor in (inputs, weight.leaf, grad if bias is None else bias.leaf):
            if tensor.dtype is not dtype or tensor.device != grad.device:
                return False
        if dtype not in _WIDE or not grad.layout is inputs.layout is torch.strided:
            return False
        of_grad, of_inputs = factor_norms(grad, inputs)
        setattr(weight.leaf, self.savefield, of_inputs.mul_(of_grad).mul_(of_inputs).to(dtype))
        self.backward.note(weight, OUTER)
        if bias is not None:
            setattr(bias.leaf, self.savefield, of_grad.mul_(of_grad).to(dtype))
            if bias in delivery.awaited:
                delivery.supply(bias, grad.sum(0))
        if weight in delivery.awaited:
            delivery.supply(weight, contract(inputs, grad) if flipped else contract(grad, inputs))
        return True


_WIDE = torch.float32, torch.float64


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
