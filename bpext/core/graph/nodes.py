"""Autograd's nodes as derivative objects: products with one operation's Jacobian."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.forms import Geometry
from bpext.core.forms.base import stack
from bpext.core.graph import functions, fused, kinds
from bpext.core.graph.kinds import PERMUTATIONS, RESHAPES
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.matmul import matmul
from bpext.core.kernels.precision import widen
from bpext.errors import SlowPathWarning, warn

#: Tensors by output slot, or by input index.
Grads = Mapping[int, Tensor]
#: Multiplies a gradient, after any leading axes, by the transposed Jacobian for one input.
InputProduct = Callable[[Operation, Tensor], Tensor]
#: Crosses one operation: from the gradients at its outputs to those of the wanted inputs.
Step = Callable[[Operation, Grads, Collection[int]], Grads]
_ANSWER_EXACTLY = kinds.REARRANGEMENTS.union(
    ["Unbind", "Slice", "Select", "Cat", "Stack", "Expand", "Sum", "Mean", "Mm", "Bmm"]
)
# Up to this size a node's call costs more than its arithmetic, so that vmap pays.
_SMALL = 2**15
_BROADCAST_OVER_COLUMNS = frozenset(["Relu", "Tanh", "Sigmoid", "Exp", "Neg", "Alias", "Clone"])


def geometry_of(op: Operation) -> Geometry:
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    stride, padding, dilation, transposed, output_padding, groups = map(op.option, names)
    spatial = len(op.shapes[0]) - 2
    stride, padding, dilation, output_padding = (
        tuple(values) * (spatial // len(values))
        for values in (stride, padding, dilation, output_padding)
    )
    return Geometry(stride, padding, dilation, transposed, output_padding, groups)


def matmul_factors(op: Operation) -> tuple[int, tuple[str, str], float]:
    """Return a matrix product's left factor's index, both factors' saved names and its scale."""
    if op.kind in ("Mm", "Bmm"):
        return 0, ("self", "mat2"), 1
    return 1, ("mat1", "mat2") if op.kind == "Addmm" else ("batch1", "batch2"), op.option("alpha")


def pull(op: Operation, grads: Grads, wanted: Collection[int]) -> dict[int, Tensor]:
    """Multiply the gradients at `op`'s outputs by its transposed Jacobian."""
    direct = _pull_directly(op, {slot: grad[None] for slot, grad in grads.items()}, wanted)
    if direct is not None:
        return {index: grad[0] for index, grad in direct.items()}
    return _pull_by_node(op, grads, wanted)


def pull_exactly(
    op: Operation, grads: Sequence[Tensor | None], wanted: Iterable[int]
) -> Sequence[Tensor] | Grads:
    """Call a node that `answers_exactly` as autograd would. The results go by input."""
    results = op.node(*grads)
    results = results if type(results) is tuple else (results,)
    for index in wanted:
        if results[index] is None or results[index].layout is not torch.strided:
            return {index: fitted(results[index], op.input(index)) for index in wanted}
    return results


def unreduced(op: Operation, grads: Grads) -> Sequence[Tensor | None]:
    """Return the node's own results, before broadcasting is undone."""
    if torch.is_grad_enabled() and (found := fused.differentiable_backward(op, grads)) is not None:
        return found
    slots = range(len(op.shapes))
    typed = [grads[s].to(Edge(op, s).dtype) if s in grads else None for s in slots]
    if functions.may_be_users(op):
        return functions.rerun(op, typed)
    if op.kind in kinds.NORMS and torch.is_grad_enabled() and _has_bias_alone(op):
        return _norm_with_bias_alone(op, typed)
    if op.kind == "AsStridedScatter":  # It takes its offset from the start of the storage.
        typed = [grad if grad is None else grad.clone() for grad in typed]
    return torch_api.call_node(op.node, typed)


def _pull_by_node(op: Operation, grads: Grads, wanted: Iterable[int]) -> dict[int, Tensor]:
    results = unreduced(op, grads)
    return {index: fitted(results[index], op.input(index)) for index in wanted}


def fitted(grad: Tensor | None, edge: Edge) -> Tensor:
    """Give a node's result the shape and the dtype of its input, as the engine would."""
    if grad is None:
        return edge.zeros()
    grad = grad if grad.layout is torch.strided else grad.to_dense()
    grad = grad if grad.shape == edge.shape else grad.sum_to_size(edge.shape)
    if not grad.ndim:  # A scalar on the CPU may have met tensors on a GPU.
        grad = grad.to(torch_api.output_metadata(edge.op.node)[edge.slot].device)
    return (grad.real if grad.is_complex() and not edge.dtype.is_complex else grad).to(edge.dtype)


def pull_columns(op: Operation, grads: Grads, wanted: Collection[int]) -> dict[int, Tensor]:
    """Multiply gradients with a leading axis of columns by the transposed Jacobian."""
    direct = _pull_directly(op, grads, wanted)
    if direct is not None:
        return direct
    first = next(iter(grads.values()))
    count = len(first)
    if count > 1 and len(wanted) == 1 and (own := _pull_to_parameter(op, first, *wanted)):
        return own
    if op.kind in _BROADCAST_OVER_COLUMNS:
        (result,) = unreduced(op, grads)
        return {0: op.input(0).zeros(count) if result is None else result}
    if _is_worth_batching(op, first):
        torch_api.unpack_ahead(op.node)
        try:
            with torch_api.quiet_vmap():
                return dict(torch.vmap(lambda one: _pull_by_node(op, one, wanted))(dict(grads)))
        except RuntimeError:
            pass  # Not every backward formula can be batched. The loop raises real faults again.
    columns = [
        _pull_by_node(op, {slot: grad[column] for slot, grad in grads.items()}, wanted)
        for column in range(count)
    ]
    if count == 1:
        return {index: grad[None] for index, grad in columns[0].items()}
    return {index: torch.stack([column[index] for column in columns]) for index in wanted}


def _pull_to_parameter(op: Operation, grad: Tensor, index: int) -> dict[int, Tensor] | None:
    """Pull columns to a layer's weight or bias alone. The node would serve all its inputs."""
    if op.kind not in ("Mm", "Addmm", "Convolution"):
        return None
    count, edge = len(grad), op.input(index)
    if grad.dtype != edge.dtype or grad.is_complex():
        return None
    if op.kind != "Convolution":
        left, names, scale = matmul_factors(op)
        if index < left:
            aligned = (count, *[1] * (2 - len(edge.shape)), *edge.shape)
            return {0: grad.sum_to_size(aligned).reshape(count, *edge.shape) * op.option("beta")}
        product = (grad.mT @ op.tensor(names[0]).to_dense()).mT
        return {index: product if scale == 1 else product * scale}
    if index == 2:
        return {2: grad.sum([1, *range(3, grad.ndim)])}
    if (geometry := geometry_of(op)).groups > 1 or geometry.transposed:
        return None
    # The columns are further output channels.
    channels, shape = grad.transpose(0, 1).flatten(1, 2), (count * edge.shape[0], *edge.shape[1:])
    found = geometry.weight_gradient(channels, op.tensor("input"), shape)
    return {1: found.unflatten(0, (count, edge.shape[0]))}


def _is_worth_batching(op: Operation, columns: Tensor) -> bool:
    """Tell whether vmap pays and can be trusted. Over `cdist` it is wrong, without an error."""
    if len(columns) <= 4 or columns[0].numel() > _SMALL or functions.may_be_users(op):
        return False
    kind = op.kind
    common = kind in kinds.MATMULS or kind in kinds.NORMS or "Softmax" in kind
    return common or kinds.is_light(kind) or kind in ("WeightNormInterface", "Convolution")


def _pull_directly(
    op: Operation, grads: Grads, wanted: Collection[int]
) -> dict[int, Tensor] | None:
    """Handle all columns at once, and skip the weight gradient that a node would compute."""
    grad = grads.get(0)
    if grad is None or grad.is_complex():
        return None
    count = len(grad)
    if op.kind in RESHAPES:
        return {0: grad.reshape(count, *op.input(0).shape)}
    if op.kind in PERMUTATIONS:
        order = op.permutation
        return {0: grad.permute(0, *(order.index(axis) + 1 for axis in range(len(order))))}
    if op.is_plain_sum and all(op.input(index).shape == op.shapes[0] for index in wanted):
        return {index: grad.to(op.input(index).dtype) for index in wanted}
    through = layer_input_product(op, wanted)
    return None if through is None else {index: through(op, grad) for index in wanted}


def layer_input_product(op: Operation, wanted: Collection[int]) -> InputProduct | None:
    """Return the product for a layer's data input, whose node would make the weight's as well."""
    if op.kind == "Convolution" and list(wanted) == [0]:
        return through_convolution
    if op.kind in ("Mm", "Addmm") and list(wanted) == [matmul_factors(op)[0]]:
        return None if Edge(op, 0).dtype.is_complex else through_matmul
    return None


def through_convolution(op: Operation, grad: Tensor) -> Tensor:
    weight, shape = op.tensor("weight"), op.input(0).shape
    rows = grad.flatten(0, -len(shape)).to(weight.dtype)
    pulled = geometry_of(op).input_gradient(rows, (len(rows), *shape[1:]), weight)
    return pulled.reshape(*grad.shape[: -len(shape)], *shape)


def through_matmul(op: Operation, grad: Tensor) -> Tensor:
    right = op.tensor("mat2")
    right = right if right.layout is torch.strided else right.to_dense()
    pulled = matmul(grad if grad.dtype is right.dtype else grad.to(right.dtype), right.t())
    return pulled if op.kind == "Mm" or (scale := op.option("alpha")) == 1 else pulled * scale


def answers_exactly(op: Operation, wanted: Iterable[int]) -> bool:
    """Tell whether the node's results have their inputs' shapes and dtypes, as they come."""
    kind, output = op.kind, Edge(op, 0)
    edges = [op.input(index) for index in wanted]
    if output.dtype.is_complex or any(edge.dtype != output.dtype for edge in edges):
        return kind == "ToCopy" and edges[0].dtype.is_floating_point
    if kind in kinds.ELEMENTWISE or kind in kinds.NORMS:
        return all(edge.shape == output.shape for edge in edges)
    exact = kind in _ANSWER_EXACTLY or "Softmax" in kind
    return exact or kinds.is_attention(kind) or kinds.spatial_axes(kind) > 0


def pull_through(
    ops: Iterable[Operation],
    seeds: Mapping[Edge, Tensor],
    targets: Collection[Edge],
    step: Step = pull_columns,
) -> dict[Edge, Tensor]:
    """Backpropagate `seeds` through `ops`, which are in backward order, without firing hooks.

    Returns the gradient at each of `targets` that is reached.
    """
    ops = list(ops)
    inside = set(ops) | {edge.op for edge in targets}
    arriving: dict[Operation, dict[int, Tensor]] = {}
    for edge, seed in seeds.items():
        arriving.setdefault(edge.op, {})[edge.slot] = seed
    kept = {edge.op for edge in targets}
    for op in ops:
        grads = arriving.get(op) if op in kept else arriving.pop(op, None)
        wanted = [i for i, edge in enumerate(op.inputs) if edge is not None and edge.op in inside]
        if not grads or not wanted:
            continue
        for index, grad in step(op, grads, wanted).items():
            edge = op.input(index)
            sums = arriving.setdefault(edge.op, {})
            sums[edge.slot] = sums[edge.slot] + grad if edge.slot in sums else grad
    return {e: arriving[e.op][e.slot] for e in targets if e.slot in arriving.get(e.op, ())}


def push(op: Operation, tangents: Grads, thorough: bool = True) -> dict[int, Tensor]:
    """Multiply tangents at `op`'s inputs by its Jacobian.

    The transposed product is linear in the cotangent, so its derivative is this product. Where
    PyTorch has no such derivative, `thorough` asks for one transposed product per output number;
    without it nothing is returned.
    """
    if op.kind == "EmbeddingBag" and list(tangents) == [0]:
        return {0: fused.push_embedding_bag(op, tangents[0])}
    if functions.is_users(op):
        functions.require_linear(op)
    # There may be no second derivative. The products below raise any other fault again.
    with suppress(RuntimeError):
        if (pushed := _by_transposing(op, tangents, pull)) is not None:
            return pushed
    return {s: _push_by_rows(op, s, tangents) for s in _pushed_slots(op)} if thorough else {}


def push_columns(op: Operation, tangents: Grads) -> dict[int, Tensor]:
    """Multiply tangents with a leading axis of columns by the Jacobian."""
    first = next(iter(tangents.values()))
    if (direct := _push_directly(op, tangents)) is not None:
        return {0: direct}
    if _is_worth_batching(op, first):
        with suppress(RuntimeError):  # As in `pull_columns`.
            if (pushed := _by_transposing(op, tangents, pull_columns, len(first))) is not None:
                return pushed
    each = [push(op, {i: x[n] for i, x in tangents.items()}) for n in range(len(first))]
    return {slot: torch.stack([column[slot] for column in each]) for slot in each[0]}


def _push_directly(op: Operation, tangents: Grads) -> Tensor | None:
    output = Edge(op, 0)
    if output.dtype.is_complex or any(x.dtype != output.dtype for x in tangents.values()):
        return None
    count, shape = len(next(iter(tangents.values()))), output.shape
    if op.kind in RESHAPES:
        return tangents[0].reshape(count, *shape)
    if op.kind in PERMUTATIONS:
        return tangents[0].permute(0, *(axis + 1 for axis in op.permutation))
    if op.kind in ("MaxPool2DWithIndices", "MaxPool3DWithIndices"):
        spatial = kinds.spatial_axes(op.kind)
        places = op.tensor("result1").flatten(-spatial)
        picked = tangents[0].flatten(-spatial).gather(-1, places.expand(count, *places.shape))
        return picked.reshape(count, *shape)
    if kinds.is_attention(op.kind):
        return fused.push_attention(op, tangents)
    if op.kind == "Embedding" and not op.option("scale_grad_by_freq"):
        rows = op.tensor("indices")
        return tangents[0][:, rows].masked_fill((rows == op.option("padding_idx"))[..., None], 0)
    if op.kind in kinds.ELEMENTWISE - {"ToCopy"} and all(
        x.shape[1:] == shape for x in tangents.values()
    ):  # A diagonal Jacobian is its own transpose.
        parts = [pull_columns(op, {0: x}, [index])[index] for index, x in tangents.items()]
    elif op.kind in ("Mm", "Addmm"):
        parts = [_through_factor(op, index, x) for index, x in tangents.items()]
    elif op.kind == "NativeLayerNorm":
        parts = [_through_layer_norm(op, index, x) for index, x in tangents.items()]
    elif op.kind == "Convolution":
        parts = [_through_convolution_input(op, index, x) for index, x in tangents.items()]
    else:
        return None
    return functools.reduce(torch.add, parts).expand(count, *shape)


def _through_factor(op: Operation, index: int, tangent: Tensor) -> Tensor:
    left, names, scale = matmul_factors(op)
    if index < left:
        aligned = tangent.reshape(len(tangent), *[1] * (3 - tangent.ndim), *tangent.shape[1:])
        return aligned * op.option("beta")
    other = op.tensor(names[1] if index == left else names[0]).to_dense()
    product = tangent @ other if index == left else (tangent.mT @ other.t()).mT
    return product if scale == 1 else product * scale


def _through_layer_norm(op: Operation, index: int, tangent: Tensor) -> Tensor:
    inputs, mean, scale, weight = map(op.tensor, ("input", "result1", "result2", "weight"))
    if index:
        aligned = tangent[(slice(None), *[None] * (inputs.ndim + 1 - tangent.ndim))]
        return aligned if index == 2 else aligned * ((inputs - mean) * scale).to(tangent.dtype)
    # Without its weight, the Jacobian is symmetric.
    ones = None if weight is None else torch.ones_like(weight)
    rest = inputs, op.option("normalized_shape"), mean, scale, ones, None, (True, False, False)
    columns = stack([torch.ops.aten.native_layer_norm_backward(x, *rest)[0] for x in tangent])
    return columns if weight is None else (columns * weight).to(tangent.dtype)


def _through_convolution_input(op: Operation, index: int, tangent: Tensor) -> Tensor:
    count, shape, geometry = len(tangent), op.shapes[0], geometry_of(op)
    if index == 2:
        return tangent.reshape(count, 1, shape[1], *[1] * (len(shape) - 2))
    if index == 0:
        rows = geometry.output(tangent.flatten(0, 1), op.tensor("weight"))
        return rows.unflatten(0, (count, shape[0]))
    inputs = op.tensor("input")
    if geometry.groups > 1 or geometry.transposed:
        return torch.stack([geometry.output(inputs, x) for x in tangent])
    channels = geometry.output(inputs, tangent.flatten(0, 1))
    return channels.unflatten(1, (count, shape[1])).transpose(0, 1)


def _by_transposing(
    op: Operation, tangents: Grads, step: Step, *columns: int
) -> dict[int, Tensor] | None:
    """Differentiate the transposed product `step`. `None` if a user's backward forbids that."""
    slots = _pushed_slots(op)
    with torch.enable_grad():
        # Not zeros, at which some formulas, such as that of logcumsumexp, have no derivative.
        dummies = [Edge(op, slot).zeros(*columns).add_(1).requires_grad_() for slot in slots]
        pulled = step(op, dict(zip(slots, dummies)), list(tangents))
        linear = [index for index in tangents if pulled[index].requires_grad]
        seeds = [tangents[index].to(pulled[index].dtype) for index in linear]
    is_users = functions.is_users(op)
    if is_users and len(linear) < len(tangents):
        return None
    found = torch_api.differentiate([pulled[i] for i in linear], seeds, dummies, keep_graph=True)
    pushed = {slot: result for slot, result in zip(slots, found) if result is not None}
    if is_users and (len(pushed) < len(slots) or not _is_transpose(op, tangents, pushed)):
        return None
    return pushed


def _pushed_slots(op: Operation) -> list[int]:
    dtypes = [meta.dtype for meta in torch_api.output_metadata(op.node)]
    slots = [slot for slot, x in enumerate(dtypes) if x.is_floating_point or x.is_complex]
    if op.kind == "Function":  # An output that is `None` looks like a number.
        return [slot for slot in slots if slot in op.read_slots]
    if op.kind == "ConvolutionBackward" and len(op.shapes[1]) != op.tensor("weight").ndim:
        slots = [slot for slot in slots if slot != 1]  # oneDNN has made it unasked, in 4 axes.
    if op.kind.endswith("Backward") and len(slots) > 1:  # It has left out unwanted gradients.
        return [slot for slot in slots if op.shapes[slot]] or slots
    return slots[:1] if op.kind in kinds.NORMS or op.kind == "EmbeddingBag" else slots


def _is_transpose(op: Operation, tangents: Grads, pushed: Grads) -> bool:
    """Check a pushed tangent, since a user's backward may do some work unseen by autograd."""
    weights = {slot: x.detach().conj() for slot, x in pushed.items()}
    with torch.no_grad():
        pulled = pull(op, weights, list(tangents))
        left = [widen(x) * weights[slot] for slot, x in pushed.items()]
        right = [widen(pulled[index]) * x for index, x in tangents.items()]
        if any(x.is_complex() for x in (*left, *right)):
            return True
        left_sum, right_sum = (sum(x.nansum() for x in side) for side in (left, right))
        size = sum(x.abs().nansum() for x in (*left, *right))
    precision = max(torch.finfo(x.dtype).eps for x in (*weights.values(), *pulled.values()))
    return not abs(left_sum - right_sum) > precision**0.5 * size


def _push_by_rows(op: Operation, slot: int, tangents: Grads) -> Tensor:
    unit = Edge(op, slot).zeros()
    result = torch.zeros_like(unit)
    if unit.numel() > 1024:
        warn(
            SlowPathWarning,
            f"PyTorch cannot differentiate the backward of {op.label}, so a product with its "
            f"Jacobian runs it {unit.numel()} times. The result is exact. Use an unfused version.",
        )
    with torch.no_grad():
        for place in range(unit.numel()):
            unit.view(-1)[place] = 1
            row = pull(op, {slot: unit}, list(tangents))
            result.view(-1)[place] = sum((row[i] * tangents[i]).sum() for i in tangents)
            unit.view(-1)[place] = 0
    return result


def _has_bias_alone(op: Operation) -> bool:
    """Tell whether a norm's bias needs a gradient, and its weight none."""
    return len(op.inputs) == 3 and op.inputs[1] is None and op.inputs[2] is not None


def _norm_with_bias_alone(op: Operation, grads: Sequence[Any]) -> list[Tensor | None]:
    """Run a norm's backward step. Without a weight, torch's own has no derivative for the bias."""
    grad, shape = grads[0], op.input(2).shape
    if op.kind not in kinds.LAYER_NORMS:
        grad = grad.movedim(1, -1)
    return [torch_api.call_node(op.node, grads)[0], None, grad.sum_to_size(shape)]


def despite_nans(op: Operation, run: Callable[[], dict[int, Tensor]]) -> dict[int, Tensor]:
    """Call `run` on masked gradients, so that a zero times another sample's NaN stays zero.

    A number that comes out the same whatever stands in for the saved NaNs does not depend on them.
    """
    found = run()
    if torch.is_grad_enabled() or all(bool(x.isfinite().all()) for x in found.values()):
        return found
    saved = [x.data for x in torch_api.all_saved(op.node) if torch_api.has_storage(x)]
    # An expanded tensor cannot be written to.
    saved = [x[tuple(slice(None if step else 1) for step in x.stride())] for x in saved]
    spoiled = [(x, bad, x[bad]) for x in saved if (bad := ~x.isfinite()).any()]
    if not spoiled:
        return found
    trials = []
    try:
        for value in 0.25, 0.75:
            for tensor, bad, _ in spoiled:
                tensor[bad] = value
            trials.append(run())
    finally:
        for tensor, bad, original in spoiled:
            tensor[bad] = original
    first, second = trials
    return {i: x.where(x.isfinite() | (first[i] != second[i]), first[i]) for i, x in found.items()}
