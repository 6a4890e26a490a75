"""The fused recurrent layers: the CPU's float32 LSTM, cuDNN's layers and CUDA's cells.

The others are chains of ordinary matmuls.
"""

from __future__ import annotations

import torch
from torch import nn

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
from bpext.core.kernels.precision import widen
from bpext.core.kernels.recurrence import LSTM, Direction, Factors
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout


class LSTMDerivatives(OperationDerivatives):
    layers = (nn.LSTM,)
    kinds = ("MkldnnRnnLayer",)

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not layouts or not 1 <= index <= 4:
            return None
        by_sample = all(
            type(x) is Layout and x.axis == len(op.shapes[slot]) - 2 for slot, x in layouts.items()
        )
        is_plain = op.option("mode") == LSTM and not op.option("batch_sizes")
        return Bound(_lstm_form, True) if by_sample and is_plain else None


def _lstm_form(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
    """Return the form of the input weight (1), the hidden weight (2) or a bias (3, 4)."""
    if not memo:
        names = "input", "result0", "hx_", "cx_", "weight0", "weight1", "weight2", "weight3"
        inputs, outputs, hidden, cell, *weights = (widen(op.tensor(name)) for name in names)
        first = hidden.view(outputs.shape[1:]), cell.view(outputs.shape[1:])
        biases = weights[2:] if op.option("has_biases") else []
        layer = Direction(LSTM, weights[:2], biases, None, *first, op.option("reverse"))
        grads = [widen(cotangents[s].tensor) if s in cotangents else None for s in range(3)]
        grads[1:] = [x if x is None else x.reshape(len(x), *outputs.shape[1:]) for x in grads[1:]]
        memo["factors"] = layer.factors(inputs, outputs, *grads)
    return _form_of(memo["factors"][index - 1], cotangents, memo)


def _form_of(factors: Factors, cotangents: Cotangents, memo: Memo) -> Form:
    (grads, operand), layout = factors, next(iter(cotangents.values())).layout
    cotangent = Cotangent(grads, layout.on_axis(1))
    if id(grads) not in memo:  # Most weights of a direction share their gradients.
        memo[id(grads)] = cotangent.by_sample(1).flatten(2, 3)
    if operand is None:
        return Dense(memo[id(grads)].sum(2))
    rows = cotangent.matching(operand, 1).flatten(1, 2)
    return Product(memo[id(grads)], rows, real=cotangent.real(len(operand)))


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
    if memo["factors"] is None:
        return None
    return _form_of(memo["factors"][index - 1], cotangents, memo).reshaped(op.input(index).shape)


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
