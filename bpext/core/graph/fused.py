"""Fused kernels spelled out, for what their own backward steps cannot give.

Those steps have no derivative, and show no gates. Each kernel's conventions are read from its
node, so the spelled-out result is compared with the one that the kernel saved. Where the two
differ, or where the kernel drew random numbers, the functions here return `None`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import recurrence
from bpext.core.kernels.precision import widen
from bpext.utils.rounding import agree

_RNN_OPTIONS = "mode", "weight_stride0", "num_layers", "bidirectional", "batch_first", "proj_size"
#: The variants of recurrent layer whose results have agreed. Comparing waits for the device.
_confirmed: set[Hashable] = set()


def differentiable_backward(
    op: Operation, grads: Mapping[int, Tensor]
) -> Sequence[Tensor | None] | None:
    """Return the inputs' gradients with a history, if the operation is one of those here."""
    if op.kind == "WeightNormInterface":
        return _weight_norm(op, widen(grads[0]))
    if op.kind == "EmbeddingBag" and not op.option("scale_grad_by_freq"):
        return _embedding_bag(op, widen(grads[0]))
    if kinds.is_attention(op.kind):
        return _attention_backward(op, grads[0])
    if not can_unroll(op):
        return None
    # Aliases, since one argument may have been computed from another, or be another.
    arguments: list[Any] = [x if x is None else _alias(x) for x in rnn_arguments(op)]
    try:
        outputs = _unroll(op, arguments)
    except RuntimeError:
        return None  # The node raises any fault that is not this code's.
    if not _rnn_agrees(op, lambda: outputs):
        return None
    wanted = [x for x, edge in zip(arguments, op.inputs) if edge is not None]
    slots = [slot for slot in grads if slot < len(outputs)]
    seeds = [grads[slot].to(outputs[slot].dtype) for slot in slots]
    found = iter(torch_api.differentiate([outputs[s] for s in slots], seeds, wanted, True, True))
    return [None if edge is None else next(found) for edge in op.inputs]


def _alias(tensor: Tensor) -> Tensor:
    wide = widen(tensor)
    return wide.view_as(wide) if wide.requires_grad else wide.detach().requires_grad_()


def _agrees(found: Tensor, saved: Tensor) -> bool:
    """Allow what half precision or TF32 explains. Another convention is off by far more."""
    return agree(saved, found, tolerance=max(2**-8, 4 * torch.finfo(saved.dtype).eps))


def _weight_norm(op: Operation, grad: Tensor) -> list[Tensor]:
    """Differentiate a weight norm. The derivative of PyTorch's step leaves out the norm's."""
    direction, length = widen(op.tensor("v")), widen(op.tensor("g"))
    norm = direction.square().sum_to_size(length.shape).sqrt()
    along = (grad * direction).sum_to_size(length.shape) / norm
    return [length / norm * (grad - direction * (along / norm)), along]


# Embedding bags

_BAG_MODES = "sum", "mean", "max"


def bag_entries(op: Operation, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return each index's bag among `count` sums or means, whether it is real, and its share."""
    indices = op.tensor("indices")
    places = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(op.tensor("offsets").long().contiguous(), places, right=True) - 1
    real = (indices != op.option("padding_idx")) & (bags < count)
    bags, shares = bags.clamp(max=count - 1), real.to(dtype)
    if _BAG_MODES[op.option("mode")] == "mean":
        shares = shares / shares.new_zeros(count).index_add_(0, bags, shares).clamp(min=1)[bags]
    return bags, real, shares


def _bag_maxima(op: Operation) -> tuple[Tensor, Tensor]:
    """Return the row that each maximum was taken from, and whether its bag has any."""
    filled = op.tensor("result2")[: op.shapes[0][0], None] > 0
    return op.tensor("result3").clamp(min=0).long(), filled


def push_embedding_bag(op: Operation, tangent: Tensor) -> Tensor:
    """Multiply a tangent of the table by an embedding bag's Jacobian."""
    mode, padding = _BAG_MODES[op.option("mode")], op.option("padding_idx")
    if mode == "max":
        rows, filled = _bag_maxima(op)
        return tangent.gather(0, rows) * filled
    offsets = op.tensor("offsets")
    return F.embedding_bag(
        op.tensor("indices"),
        tangent,
        offsets,
        mode=mode,
        per_sample_weights=op.tensor("per_sample_weights"),
        include_last_offset=len(offsets) > op.shapes[0][0],
        padding_idx=None if padding < 0 else padding,
    )


def _embedding_bag(op: Operation, grad: Tensor) -> list[Tensor]:
    table = grad.new_zeros(op.input_shape(0) or op.tensor("weight").shape)
    if _BAG_MODES[op.option("mode")] == "max":
        rows, filled = _bag_maxima(op)
        return [table.scatter_add(0, rows, grad * filled)]
    indices, weights = op.tensor("indices").long(), op.tensor("per_sample_weights")
    bags, _, shares = bag_entries(op, len(grad), grad.dtype)
    rows = grad[bags] * shares[:, None]
    found = [table.index_add(0, indices, rows if weights is None else rows * weights[:, None])]
    return found + [(rows * op.tensor("weight")[indices]).sum(1) for edge in op.inputs[1:] if edge]


# Attention


def _attention(op: Operation) -> tuple[Tensor, Tensor, Tensor, Tensor, float] | None:
    """Recompute the query, the key and value for each of its heads, the weights and the scale."""
    if op.option_or("dropout_p", 0) or not torch_api.has_saved_tensor(op.node, "output"):
        return None
    query, key, value = (widen(op.tensor(name)) for name in ("query", "key", "value"))
    scale = op.option("scale")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = query @ key.mT * scale
    for name in ("attn_mask", "attn_bias"):
        if torch_api.has_saved_tensor(op.node, name) and (bias := op.tensor(name)) is not None:
            scores = scores + bias
    if op.option("is_causal"):
        rows, columns = scores.shape[-2:]
        # CUDA's flash kernel alone lines the last query up with the last key.
        shift = columns - rows if op.kind == "ScaledDotProductFlashAttention" else 0
        future = scores.new_ones(rows, columns, dtype=torch.bool).triu(1 + shift)
        scores = scores.masked_fill(future, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if not _agrees(weights.detach() @ value.detach(), op.tensor("output")):
        return None
    return query, key, value, weights, scale


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    copies = query.shape[-3] // shared.shape[-3]
    return shared if copies == 1 else shared.repeat_interleave(copies, -3)


def push_attention(op: Operation, tangents: Mapping[int, Tensor]) -> Tensor | None:
    """Multiply columns for the query, the key and the value by an attention's Jacobian."""
    if max(tangents) > 2 or (found := _attention(op)) is None:
        return None
    query, key, value, weights, scale = found
    moved = {index: _for_each_head(widen(x), query) for index, x in tangents.items()}
    scores = [moved[0] @ key.mT] if 0 in moved else []
    if 1 in moved:
        scores.append(query @ moved[1].mT)
    parts = [weights @ moved[2]] if 2 in moved else []
    if scores:
        changes = sum(scores[1:], scores[0]) * weights
        changes = torch.addcmul(changes, weights, changes.sum(-1, keepdim=True), value=-1)
        parts.append(changes @ value * scale)
    return sum(parts[1:], parts[0]).to(Edge(op, 0).dtype)


def _attention_backward(op: Operation, grad: Tensor) -> list[Tensor | None] | None:
    if (found := _attention(op)) is None:
        return None
    query, key, value, weights, scale = found
    grad, heads = grad.to(query.dtype), [op.tensor(name).shape[-3] for name in ("key", "value")]
    grad_weights = grad @ value.mT
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    shared = grad_scores.mT @ query * scale, weights.mT @ grad
    summed = [x.unflatten(-3, (count, -1)).sum(-3) for x, count in zip(shared, heads)]
    return [grad_scores @ key * scale, *summed, grad_scores][: len(op.inputs)]


# The recurrent layers of cuDNN, whose inputs are the data, the weights and two states


def can_unroll(op: Operation) -> bool:
    """Tell whether it is cuDNN's layer, without packed sequences or its private dropout masks."""
    if op.kind != "CudnnRnn" or op.option("batch_sizes") or op.option("mode") > recurrence.GRU:
        return False
    layers, directions = op.option("num_layers"), 2 if op.option("bidirectional") else 1
    count = layers * directions * op.option("weight_stride0")
    return len(op.inputs) == count + 3 and not (layers > 1 and op.option("dropout"))


def rnn_arguments(op: Operation) -> list[Any]:
    return [op.tensor("input"), *op.tensor("weight"), op.tensor("hx"), op.tensor("cx")]


def rnn_factors(op: Operation, grads: Mapping[int, Tensor]) -> list[recurrence.Factors] | None:
    """Return each weight's factors for gradients [V, *shape] at the outputs."""
    arguments = [x if x is None else widen(x.detach()) for x in rnn_arguments(op)]
    output, grads = widen(op.tensor("result0").detach()), {s: widen(x) for s, x in grads.items()}
    batch_first = op.option("batch_first")
    try:
        if not _rnn_agrees(op, lambda: _unroll(op, arguments)):
            return None
    except RuntimeError:
        return None
    data, layers = _layers_of(op, arguments)
    inputs = [data]
    for directions in layers[:-1]:  # The node has saved only the last layer's output.
        inputs.append(torch.cat([one.run(inputs[-1])[0] for one in directions], -1))
    outputs = [*inputs[1:], output.transpose(0, 1) if batch_first else output]
    arriving = grads.get(0)
    arriving = arriving.transpose(1, 2) if arriving is not None and batch_first else arriving
    found: list[list[recurrence.Factors]] = []
    for layer, directions in reversed(list(enumerate(layers))):
        count, onward = len(directions), []
        for side, one in reversed(list(enumerate(directions))):
            own = None if arriving is None else arriving.chunk(count, -1)[side]
            finals = [grads[s][:, layer * count + side] if s in grads else None for s in (1, 2)]
            states = outputs[layer].chunk(count, -1)[side]
            found.append(factors := one.factors(inputs[layer], states, own, *finals))
            if layer:
                onward.append(factors[0].grads @ one.weights[0])
        arriving = functools.reduce(torch.add, onward) if onward else None
    return [pair for factors in reversed(found) for pair in factors]


def _rnn_agrees(op: Operation, unroll: Callable[[], list[Tensor]]) -> bool:
    is_long = min(op.tensor("input").shape[:2]) > 1  # One step or sample agrees in several ways.
    variant = *map(op.option, _RNN_OPTIONS), Edge(op, 0).dtype, is_long
    if variant not in _confirmed and _agrees(unroll()[0], op.tensor("result0")):
        _confirmed.add(variant)
    return variant in _confirmed


def _layers_of(
    op: Operation, arguments: Sequence[Any]
) -> tuple[Tensor, list[list[recurrence.Direction]]]:
    """Return the input with its steps first, and the directions of each layer."""
    mode, stride, layers, bidirectional, batch_first, projects = map(op.option, _RNN_OPTIONS)
    data, *weights, hidden, cell = arguments
    gates = op.option("hidden_size") * {recurrence.LSTM: 4, recurrence.GRU: 3}.get(mode, 1)
    # Autocast hands each weight over as one column.
    biases = stride - 3 if projects else stride - 2
    shapes = [(gates, -1)] * 2 + [(gates,)] * biases + [(projects, -1)]
    weights = [weight.reshape(shapes[number % stride]) for number, weight in enumerate(weights)]
    count, directions = 2 if bidirectional else 1, []
    for number in range(layers * count):
        own = weights[number * stride : (number + 1) * stride]
        state = hidden[number], None if cell is None else cell[number]
        parts = own[:2], own[2 : 2 + biases], own[-1] if projects else None
        directions.append(recurrence.Direction(mode, *parts, *state, bool(number % count)))
    by_layer = [directions[first : first + count] for first in range(0, len(directions), count)]
    return data.transpose(0, 1) if batch_first else data, by_layer


def _unroll(op: Operation, arguments: Sequence[Any]) -> list[Tensor]:
    """Compute the output and the final states step by step."""
    data, layers = _layers_of(op, arguments)
    finals = []
    for directions in layers:
        runs = [one.run(data) for one in directions]
        data = torch.cat([steps for steps, *_ in runs], -1)
        finals += [states for _, *states in runs]
    last = [torch.stack(states) for states in zip(*finals) if states[0] is not None]
    return [data.transpose(0, 1) if op.option("batch_first") else data, *last]
