"""The operations of a backward graph that add the samples up, and those on the sums."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bpext.core import torch_api
from bpext.core.compiled import moves
from bpext.core.compiled.gradients import Call, Sampled, Summed, plain
from bpext.core.compiled.parts import CONVOLUTION, DENSE, EXPERTS, PRODUCT, RAGGED, ROWS, Part
from bpext.core.graph.kinds import names
from bpext.core.kernels.precision import widen
from bpext.core.watch.rules import NoRule

#: The elementwise operations that are linear in one gradient. Those of derivatives are so too.
_LINEAR = names("add sub rsub neg mul div where masked_fill copy")
_PERMUTATIONS = names("permute t transpose")


def of_sum(x: Sampled, out: Tensor, dims: Any, samples: Any) -> Summed:
    axes = [dim % x.value.ndim for dim in dims or range(x.value.ndim)]
    return Summed.dense(out, lambda: x.summed(samples, axes).reshape(samples, *out.shape))


def of_product(x: Sampled, left: Any, right: Any, out: Tensor, samples: Any) -> Summed:
    """Serve a matrix product, or a batch of them, that adds up along the samples' axis."""
    is_flipped, other = x is right, plain(left if x is right else right)
    grads, inputs = (x.value, other.mT) if is_flipped else (x.value.mT, other)
    if x.owners is not None and out.ndim == 2:
        return Summed(out, lambda: [Part(RAGGED, [grads, inputs, x.owners], is_flipped)])
    if x.owners is not None:
        raise NoRule

    def factors() -> list[Tensor]:
        return [x.split(one, out.ndim - 2, samples) for one in (grads, inputs)]

    if out.ndim == 2:
        return Summed(out, lambda: [Part(PRODUCT, factors(), is_flipped)])
    formula = "nkbo,nkbi->" + ("nbio" if is_flipped else "nboi")
    return Summed.dense(out, lambda: torch.einsum(formula, *map(widen, factors())))


def of_experts(call: Call, x: Sampled, samples: Any) -> Any:
    """Follow a product in which each run of rows, up to one of the `ends`, has its own weight."""
    args, out = call.args, call.out
    left, right, ends = plain(args[:3])

    def weights(total: Tensor, grads: Tensor, inputs: Tensor, is_flipped: bool) -> Summed:
        factors = [grads, inputs, x.owner_tensor(samples), ends]
        return Summed(total, lambda: [Part(EXPERTS, factors, is_flipped)])

    if call.name.endswith("_backward") and x is args[-1] and not x.axis:
        return x.moved(out[0], 0), weights(out[1], x.value, left, True)
    if isinstance(out, Tensor) and x.value.ndim == 2:
        if right.ndim == 3 and not x.axis:
            return x.moved(out, 0)
        if out.ndim == 3 and x.axis == (x is args[0]):
            grads, inputs = (left.T, right) if x is args[0] else (right, left.T)
            return weights(out, grads, inputs, x is args[1])
    raise NoRule


def of_lookup(x: Sampled, indices: Tensor, out: Tensor, samples: Any) -> Summed:
    """Serve a table whose rows at `indices` got `x`, with the samples on an axis of both."""

    def make() -> list[Part]:
        rows = indices.expand(x.value.shape[: indices.ndim]).long() % out.shape[0]
        if x.owners is not None:  # As for the biases of experts. Nobody's rows go to a first table.
            tables = (x.owners + 1).reshape(-1, *[1] * (rows.ndim - x.axis - 1))
            places, grads = (tables * out.shape[0] + rows).flatten(), widen(x.value)
            each = grads.new_zeros((samples + 1) * out.shape[0], *out.shape[1:])
            each = each.index_add(0, places, grads.flatten(0, rows.ndim - 1))
            return [Part(DENSE, [each.reshape(samples + 1, *out.shape)[1:]])]
        rows = x.split(rows, x.axis, samples).flatten(1)
        grads = x.split(x.value, x.axis, samples).reshape(*rows.shape, -1)
        return [Part(ROWS, [grads, rows], [*map(int, out.shape)])]

    return Summed(out, make)


def of_convolution(x: Sampled, args: Sequence[Any], outputs: Sequence[Any], samples: Any) -> Any:
    """Serve the three results of `convolution_backward`."""
    if x is not args[0] or x.axis or x.owners is not None:
        raise NoRule
    spatial = x.value.ndim - 2
    # One number may stand for all axes.
    options = [
        [*map(int, v)] * (spatial // len(v)) if isinstance(v, list) else v for v in args[4:10]
    ]

    def kernel() -> list[Part]:
        factors = [x.split(one, 0, samples) for one in (x.value, args[1])]
        return [Part(CONVOLUTION, factors, [[*map(int, args[2].shape)], *options])]

    bias = Summed.dense(outputs[2], lambda: x.summed(samples, [0, *range(2, x.value.ndim)]))
    bias.is_bias = True
    return x.moved(outputs[0], 0), Summed(outputs[1], kernel), bias


def after(call: Call, sums: list[Summed], samples: Any) -> Any:
    """Follow sums through an operation. A use keeps its structure wherever it has a view."""
    name, args, out, first = call.name, call.args, call.out, sums[0]
    if name in moves.COPIES:
        return Summed(out, lambda: first.uses, first.is_bias)
    if name in moves.RESHAPES or name in ("squeeze", "unsqueeze"):
        return Summed(
            out, lambda: [x.viewed("reshaped", out.shape) for x in first.uses], first.is_bias
        )
    if name in _PERMUTATIONS:
        order = _order(name, args[1:], out.ndim)
        return Summed(out, lambda: [x.viewed("permuted", order) for x in first.uses])
    if name == "add" and not call.kwargs and all(x.value.shape == out.shape for x in sums):
        # Whatever else is added to a gradient is that of an output which nothing has read: zero.
        return Summed(out, lambda: [use for x in sums for use in x.uses])
    is_elementwise = call.schema.is_pointwise
    is_product = name in ("mul", "div", "mm", "bmm")
    is_curved = is_elementwise and name not in _LINEAR and not name.endswith("_backward")
    if is_curved or (is_product and len(sums) > 1) or (name == "div" and first is not args[0]):
        raise NoRule
    if name == "slice":
        return Summed(out, lambda: _sliced(call, samples))

    @functools.cache
    def results() -> list[Tensor]:
        given = [x.explicit(samples).to(x.value.dtype) for x in sums]
        return pytree.tree_leaves(_for_each_sample(call, given))

    outputs, structure = pytree.tree_flatten(out)
    found = [Summed.dense(y, lambda n=n: results()[n]) for n, y in enumerate(outputs)]  # type: ignore[misc]
    return pytree.tree_unflatten(found, structure)


def _order(name: str, args: Sequence[Any], rank: int) -> list[int]:
    if name == "permute":
        return [axis % rank for axis in args[0]]
    order = list(range(rank))
    if name == "t" or not rank:
        return order[::-1]
    order[args[0]], order[args[1]] = order[args[1]], order[args[0]]
    return order


def _sliced(call: Call, samples: Any) -> list[Part]:
    """Slice a product in its factor, as Inductor does to one that it has padded."""
    x, (axis, *bounds) = call.args[0], call.args[1:] or [0]
    axis %= x.value.ndim
    use, *others = x.uses
    if others or use.kind != PRODUCT or use.views:
        return [Part(DENSE, [call.operator(x.explicit(samples), axis + 1, *bounds)])]
    factors, side = list(use.factors), axis ^ use.options
    factors[side] = call.operator(factors[side], 2, *bounds)
    return [use._replace(factors=factors)]


def _for_each_sample(call: Call, given: list[Tensor]) -> Any:
    """Apply a linear operation to the samples' own gradients, which stand for the sums."""
    operator, args, kwargs = call.operator, call.args, call.kwargs
    if call.name == "slice_scatter":  # vmap would fix all sizes.
        base, part = args[:2]
        base = given[0] if isinstance(base, Summed) else base.expand(given[0].shape[0], *base.shape)
        part = given[-1] if isinstance(part, Summed) else part.expand(base.shape[0], *part.shape)
        return operator(base, part, (*args, 0)[2] % (base.ndim - 1) + 1, *args[3:])

    def for_one(own: list[Tensor]) -> Any:
        left = list(own)
        one_args, one_kwargs = pytree.tree_map_only(Summed, lambda _: left.pop(0), (args, kwargs))
        return operator(*one_args, **one_kwargs)

    try:
        with torch_api.quiet_vmap():
            return torch.vmap(for_one)(given)
    except (RuntimeError, ValueError) as error:
        raise NoRule(call.name) from error
