"""Fast rules for the operations at which parameters meet data, wherever they are called from.

A rule turns the cotangents at an operation's outputs into the form of a shared input's per-sample
gradients. Operations without one are run once for each sample, so rules add speed only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.derivatives import embedding, normalization, recurrent
from bpext.core.forms import Convolution, Dense, Form, Product, Rows
from bpext.core.forms.base import widen
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Operation
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout, from_owners, reshaped
from bpext.core.samples.transfer import is_bilinear_layer, uses_batch_statistics

Cotangents = Mapping[int, Cotangent]


class Rule(NamedTuple):
    """A way to one input's form.

    Attributes:
        form: Takes the operation, the input's index, the cotangents, and a dict that the rules
            for the inputs of one operation share.
        replaces_autograd: The form's total is the input's gradient, and costs no more.
    """

    name: str
    form: Callable[[Operation, int, Cotangents, dict[str, Any]], Form | None]
    replaces_autograd: bool = False


def find_rule(op: Operation, index: int, layouts: Mapping[int, Layout] | None) -> Rule | None:
    """The rule for input `index`, given the outputs' layouts, or `None` if they are shared."""
    layout = None if layouts is None else layouts.get(0)
    axis = None if layout is None else layout.axis
    kind, on_rows = op.kind, layouts is None or axis == 0
    if kind == "MkldnnRnnLayer" and layouts and 1 <= index <= 4:
        by_sample = all(x.axis == len(op.shapes[slot]) - 2 for slot, x in layouts.items())
        return _LSTM if by_sample and recurrent.is_plain_lstm(op) else None
    if layouts is not None and list(layouts) != [0]:
        return None
    if kind in ("Mm", "Addmm", "Bmm", "Baddbmm"):
        left, from_end = nodes.matmul_factors(op)[0], len(op.shapes[0]) - (axis or 0)
        if index < left:
            return _MATMUL_BIAS
        return _MATMUL if layouts is None or from_end == 1 + index - left else None
    if kind == "Mv" and on_rows and index == 1:
        return _MATRIX_VECTOR
    if kind == "Convolution" and on_rows and index:
        return _CONVOLUTION if index == 1 else _CHANNEL_BIAS
    if kind in kinds.NORMS and index and _keeps_samples_apart(op, layout):
        return _NORM
    if kind == "Embedding" and axis != len(op.shapes[0]) - 1:
        return _SPARSE_EMBEDDING if op.option("sparse") else _EMBEDDING
    if kind == "EmbeddingBag" and axis == 0 and index == 0:
        return _BAG if op.option("mode") < 2 and not op.option("scale_grad_by_freq") else None
    if kind in ("Index", "IndexSelect") and _row_indices(op, axis) is not None:
        return _LOOKUP
    if kind == "Trilinear" and on_rows and index == 1 and is_bilinear_layer(op):
        return _BILINEAR
    if layout is not None and (kind in kinds.ELEMENTWISE or kind in ("Expand", "Repeat")):
        return _BROADCAST
    return None


def _shape(op: Operation, index: int) -> tuple[int, ...]:
    return op.input_shape(index) or ()


def _matmul(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form | None:
    left, names, scale = nodes.matmul_factors(op)
    cotangent = cotangents[0]
    if scale != 1:
        cotangent = Cotangent(widen(cotangent.tensor) * scale, cotangent.layout)
    is_right = index > left
    other = op.tensor(names[0] if is_right else names[1])
    if other.is_complex():
        return None
    other = other if other.layout is torch.strided else other.to_dense()
    axis = other.ndim - (2 if is_right else 1)
    grads, inputs = cotangent.by_sample(axis), cotangent.matching(other, axis)
    if other.ndim == 2:
        return Product(grads, inputs, is_right, real=cotangent.real())
    if len(other) == 1:
        return Product(
            grads[:, :, :, 0], inputs[:, :, 0], is_right, _shape(op, index), cotangent.real()
        )
    values = torch.einsum("vntbo,ntbi->vnboi", grads, inputs.to(grads.dtype))
    return Dense(values.mT if is_right else values)


def _matmul_bias(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    values, scale = cotangents[0].summed_to(_shape(op, index)), op.option("beta")
    return Dense(values if scale == 1 else values * scale)


def _matrix_vector(
    op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]
) -> Form | None:
    cotangent, matrix = cotangents[0], op.tensor("self")
    if matrix.is_complex() or matrix.layout is not torch.strided:
        return None
    grads = widen(cotangent.by_sample())
    return Dense(torch.einsum("vnt,nti->vni", grads, cotangent.matching(matrix).to(grads.dtype)))


def _convolution(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    cotangent = cotangents[0]
    inputs = cotangent.matching(op.tensor("input"))
    real = cotangent.real(math.prod(cotangent.shape[2:]))
    return Convolution(
        cotangent.by_sample(), inputs, _shape(op, index), nodes.geometry_of(op), real
    )


def _channel_bias(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    return normalization.per_channel(cotangents[0])


def _keeps_samples_apart(op: Operation, layout: Layout | None) -> bool:
    if layout is None:
        return True
    if op.kind in kinds.LAYER_NORMS:
        return layout.axis < len(op.shapes[0]) - len(op.option("normalized_shape"))
    return layout.axis == 0 if op.kind == "NativeGroupNorm" else True


def _norm(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    cotangent = cotangents[0]
    if index == 1:
        cotangent = cotangent.times(_normalized(op))
    if op.kind in kinds.LAYER_NORMS:
        return Dense(cotangent.summed_to(_shape(op, index)))
    return normalization.per_channel(cotangent)


def _normalized(op: Operation) -> Tensor:
    """The layer's output before its weight and bias, from the statistics that the node saved."""
    inputs = op.tensor("input")
    if op.kind == "FusedRmsNorm":
        return normalization.standardized(inputs, None, op.tensor("result1"))
    if op.kind not in kinds.BATCH_NORMS:
        mean, rstd = op.tensor("result1"), op.tensor("result2")
        return normalization.standardized(inputs, mean, rstd)
    eps = op.option_or("eps", op.option_or("epsilon", None))
    if uses_batch_statistics(op):
        return normalization.by_batch(inputs, None, None, eps)
    return normalization.by_batch(inputs, op.tensor("running_mean"), op.tensor("running_var"), eps)


def _embedding(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    options = op.option("padding_idx"), op.option("scale_grad_by_freq")
    return embedding.lookup_form(cotangents[0], op.tensor("indices"), _shape(op, index), *options)


def _row_indices(op: Operation, axis: int | None) -> Tensor | None:
    """The indices of `table[indices]`, if that is what the operation does."""
    if op.kind == "IndexSelect":
        found = [op.tensor("index")] if op.option("dim") == 0 else []
    else:
        found = op.tensor("indices")
    if len(found) != 1 or found[0].dtype not in (torch.int64, torch.int32):
        return None
    indices: Tensor = found[0]
    return indices if indices.ndim > (axis or 0) else None


def _lookup(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    shape, indices = _shape(op, index), _row_indices(op, None)
    assert indices is not None
    return embedding.lookup_form(
        cotangents[0], indices.to(cotangents[0].tensor.device) % shape[0], shape
    )


def _bag(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    (grads, layout), indices = cotangents[0], op.tensor("indices")
    assert layout is not None
    count, offsets = grads.shape[1], op.tensor("offsets").long()
    places = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    real = (indices != op.option("padding_idx")) & (bags < count)
    weights = real.to(grads.dtype)
    bags = bags.clamp(max=count - 1)
    if op.option("mode") == 1:
        weights = weights / weights.new_zeros(count).index_add(0, bags, weights).clamp(min=1)[bags]
    if (given := op.tensor("per_sample_weights")) is not None:
        weights = weights * given
    owners = layout.owner_tensor([count], bags.device)[bags].tolist()
    spread = Cotangent(grads[:, bags] * weights[:, None], from_owners(layout.samples, 0, owners))
    return Rows(
        spread.by_sample(), spread.matching(indices), _shape(op, index), spread.matching(real)
    )


def _bilinear(op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]) -> Form:
    cotangent = cotangents[0]
    pairs = (op.tensor("i1")[:, :, None] * op.tensor("i3")[:, None]).flatten(1)
    return Product(
        cotangent.by_sample(),
        cotangent.matching(pairs),
        shape=_shape(op, index),
        real=cotangent.real(),
    )


def _broadcast(
    op: Operation, index: int, cotangents: Cotangents, memo: dict[str, Any]
) -> Form | None:
    """An elementwise node returns a gradient of its output's shape, which is summed by sample."""
    cotangent, shape = cotangents[0], _shape(op, index)
    assert cotangent.layout is not None
    if cotangent.tensor.is_complex():
        return None
    if op.kind == "Repeat":
        return _repeat(cotangent, shape)
    if op.kind == "Mul" and len(op.inputs) == 2:
        other = op.tensor("self" if index else "other")
        return Dense(cotangent.times(other).summed_to(shape))
    if op.kind == "Expand" or op.is_plain_sum:
        return Dense(cotangent.summed_to(shape))
    columns = [nodes.unreduced(op, {0: column})[index] for column in cotangent.tensor]
    full = [column for column in columns if column is not None and column.shape == op.shapes[0]]
    if len(full) < len(columns):
        return None
    return Dense(Cotangent(torch.stack(full), cotangent.layout).summed_to(shape))


def _repeat(cotangent: Cotangent, shape: tuple[int, ...]) -> Form | None:
    assert cotangent.layout is not None
    full = cotangent.shape
    aligned = (1,) * (len(full) - len(shape)) + shape
    tiled = [n for size, own in zip(full, aligned) for n in (size // max(own, 1), own)]
    layout = reshaped(cotangent.layout, full, tiled)
    if layout is None or not math.prod(full):
        return None
    split = Cotangent(cotangent.tensor.reshape(-1, *tiled), layout)
    return Dense(split.summed_to([n for own in aligned for n in (1, own)])).reshaped(shape)


_MATMUL = Rule("matmul", _matmul, True)
_MATMUL_BIAS = Rule("bias", _matmul_bias, True)
_MATRIX_VECTOR = Rule("matmul", _matrix_vector)
_CONVOLUTION = Rule("convolution", _convolution, True)
_CHANNEL_BIAS = Rule("bias", _channel_bias, True)
_NORM = Rule("normalisation", _norm, True)
_EMBEDDING = Rule("lookup", _embedding, True)
_SPARSE_EMBEDDING = Rule("lookup", _embedding)
_LOOKUP = Rule("lookup", _lookup)
_BAG = Rule("lookup", _bag)
_BILINEAR = Rule("bilinear", _bilinear)
_BROADCAST = Rule("broadcast", _broadcast)
_LSTM = Rule("fused LSTM", recurrent.lstm_form)
