"""The fused recurrent layers: the CPU's float32 LSTM, cuDNN's layers and CUDA's cells.

The others are chains of ordinary matmuls.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Memo,
    OperationDerivatives,
    OutputLayouts,
)
from bpext.core.forms import Dense, Form, Product
from bpext.core.graph import fused, kinds, nodes
from bpext.core.graph.operations import Operation
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.precision import widen
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout

_LSTM_MODE = 2


class LSTMDerivatives(OperationDerivatives):
    layers = (nn.LSTM,)
    kinds = ("MkldnnRnnLayer",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not layouts or not 1 <= index <= 4:
            return None
        by_sample = all(
            type(x) is Layout and x.axis == len(op.shapes[slot]) - 2 for slot, x in layouts.items()
        )
        is_plain = op.option("mode") == _LSTM_MODE and not op.option("batch_sizes")
        return Bound(_lstm_form) if by_sample and is_plain else None


def _lstm_form(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    """Return the form of the input weight (1), the hidden weight (2) or a bias (3, 4)."""
    if not memo:
        layout = next(iter(cotangents.values())).layout
        assert layout is not None
        grads = {slot: widen(cotangent.tensor) for slot, cotangent in cotangents.items()}
        gates, inputs, hidden = _gate_gradients(op, grads)
        cotangent = Cotangent(gates, layout.on_axis(1))
        memo["gates"] = cotangent.by_sample(1).flatten(2, 3)
        memo["real"] = cotangent.real(len(inputs))
        memo["operands"] = [cotangent.matching(x, 1).flatten(1, 2) for x in (inputs, hidden)]
    if index > 2:
        return Dense(memo["gates"].sum(2))
    return Product(memo["gates"], memo["operands"][index - 1], real=memo["real"])


def _gate_gradients(op: Operation, grads: Mapping[int, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients [V, T, B, 4H] at the gates, the inputs and the previous states.

    The kernel keeps its gates private. All hidden states are known, though, so that two large
    matmuls restore the gates and only the cheap recursions run step by step.
    """
    names = "input", "result0", "hx_", "cx_", "weight0", "weight1"
    inputs, outputs, first_hidden, first_cell, w_input, w_hidden = (
        widen(op.tensor(n)) for n in names
    )
    steps, batch, width = outputs.shape
    first_hidden, first_cell = first_hidden.view(1, batch, width), first_cell.view(batch, width)
    reverse = op.option("reverse")
    hidden = torch.cat([outputs[1:], first_hidden] if reverse else [first_hidden, outputs[:-1]])
    gates = matmul(inputs, w_input.T) + matmul(hidden, w_hidden.T)
    if op.option("has_biases"):
        gates = gates + (op.tensor("weight2") + op.tensor("weight3"))
    enter, forget, update, leave = gates.view(steps, batch, 4, width).unbind(2)
    enter, forget, update, leave = enter.sigmoid(), forget.sigmoid(), update.tanh(), leave.sigmoid()
    order = list(range(steps))[::-1] if reverse else list(range(steps))
    added, before, cell = enter * update, [first_cell] * steps, first_cell
    for step in order:
        before[step], cell = cell, torch.addcmul(added[step], forget[step], cell)
    kept = forget * torch.stack(before)
    squashed = (kept + added).tanh()
    cell_from_hidden = leave * (1 - squashed.square())
    slopes = [added * (1 - enter), kept * (1 - forget), enter - added * update]
    slope = torch.stack([*slopes, squashed * leave * (1 - leave)], 2)

    columns = len(next(iter(grads.values())))
    zeros = outputs.new_zeros(columns, batch, width)
    d_hidden, d_cell = (grads[s].reshape(zeros.shape) if s in grads else zeros for s in (1, 2))
    d_gates = [zeros] * steps
    for step in reversed(order):
        d_hidden = d_hidden + grads[0][:, step] if 0 in grads else d_hidden
        d_cell = torch.addcmul(d_cell, d_hidden, cell_from_hidden[step])
        arriving = torch.stack([d_cell, d_cell, d_cell, d_hidden], 2)
        d_gates[step] = (arriving * slope[step]).flatten(2)
        d_hidden, d_cell = matmul(d_gates[step], w_hidden), d_cell * forget[step]
    return torch.stack(d_gates, 1), inputs, hidden


class CudnnRNNDerivatives(OperationDerivatives):
    layers = (nn.RNNBase,)
    kinds = ("CudnnRnn",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not layouts or not 0 < index < len(op.inputs) - 2 or not fused.can_unroll(op):
            return None
        axes = 0 if op.option("batch_first") else 1, 1, 1
        if any(type(x) is not Layout for x in layouts.values()):
            return None
        (first, *others) = (x.on_axis(1) for x in layouts.values())
        by_sample = all(x.axis == axes[slot] for slot, x in layouts.items())
        return Bound(_cudnn_form) if by_sample and all(x == first for x in others) else None


def _cudnn_form(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    if torch.is_grad_enabled():
        return None  # The factors have no history, and the node's own gradients do.
    if "factors" not in memo:
        memo["factors"] = fused.rnn_factors(op, {s: x.tensor for s, x in cotangents.items()})
    (tensor, layout), factors = next(iter(cotangents.values())), memo["factors"]
    if factors is None or layout is None:
        return None
    grads, operand = factors[index - 1]
    cotangent = Cotangent(grads.unflatten(1, (len(tensor), -1)).movedim(1, 0), layout.on_axis(1))
    gates = cotangent.by_sample(1).flatten(2, 3)
    shape = op.input(index).shape
    if operand is None:
        return Dense(gates.sum(2)).reshaped(shape)
    operand = cotangent.matching(operand, 1).flatten(1, 2)
    return Product(gates, operand, shape=shape, real=cotangent.real(len(grads)))


class CellDerivatives(OperationDerivatives):
    """The derivatives of a fused cell's biases. Its weights are those of ordinary products."""

    layers = (nn.RNNCellBase,)
    kinds = kinds.FUSED_CELLS

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not layouts or index < 3 or op.inputs[index - 3] is None:
            return None
        first, *others = layouts.values()
        by_sample = first.axis == 0 and all(x == first for x in others)
        return Bound(_cell_bias, is_bias=True) if by_sample else None


def _cell_bias(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    """Give a bias the gradient of the product that it is added to."""
    if not memo:
        columns = zip(*(cotangent.tensor for cotangent in cotangents.values()))
        memo["results"] = [nodes.unreduced(op, dict(zip(cotangents, one))) for one in columns]
    grads = [results[index - 3] for results in memo["results"]]
    if any(grad is None for grad in grads):
        return None
    layout = next(iter(cotangents.values())).layout
    return Dense(Cotangent(torch.stack(grads), layout).summed_to(op.input(index).shape))
