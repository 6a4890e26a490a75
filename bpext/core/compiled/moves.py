"""Tell on which axis of an operation's outputs the slices of one operand come to lie.

The watch's table answers for all but views and reshapes, which it follows by their memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bpext.core import torch_api
from bpext.core.compiled.gradients import Gradient, NoRule, Sampled
from bpext.core.graph.kinds import names
from bpext.core.torch_api import Operator, hint
from bpext.core.watch import reading, rules
from bpext.core.watch.memory import counting, varying_axes
from bpext.core.watch.rules import Application, Operand

RESHAPES = names("view unsafe_view reshape")
COPIES = names("prims::convert_element_type to_copy clone alias detach lift_fresh_copy")
_KEEP_LEADING_AXES = names("view_as_real view_as_complex conj")


def name_of(operator: Operator) -> str:
    return torch_api.schema_of(operator).name


def arguments_by_name(operator: Operator, args: Any, kwargs: Any) -> dict[str, Any]:
    names = torch_api.schema_of(operator).arguments or map(str, range(len(args)))
    return dict(zip(names, args), **kwargs)


def reshaped(x: Sampled, out: Tensor, samples: Any) -> Sampled | None:
    """Follow a reshape, unless it spreads the samples over several axes."""
    before = math.prod(x.value.shape[: x.axis])
    if x.owners is not None:
        for axis, size in enumerate(out.shape):
            if math.prod(out.shape[:axis]) == before and size == x.value.shape[x.axis]:
                return x.moved(out, axis)
        return None
    before *= x.outer
    for axis, size in enumerate(out.shape):
        if size % (before * samples) == 0:
            return Sampled(out, axis, before)
        if before % size != 0:
            break
        before //= size
    return None


def is_whole(name: str, args: Any, out: Tensor) -> bool:
    """Tell whether a copy, or an access by strides, takes all numbers in their order."""
    if name == "copy":
        return bool(args[1].shape == out.shape)
    base, (sizes, strides, *offset) = args[0], args[1 if name == "as_strided" else 2 :]
    steps = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    is_in_order = all(size == 1 or a == b for size, a, b in zip(sizes, strides, steps))
    covers = math.prod(sizes) == base.numel() and all(not one for one in offset)
    return bool(is_in_order and covers and base.is_contiguous())


def output_axes(
    operator: Operator, args: Any, kwargs: Any, x: Sampled, outputs: Sequence[Any]
) -> list[int | None]:
    """Return for each output the axis that has the slices of `x` in their order, or `None`.

    Raises `rules.Mixed` if a number depends on two slices, and `NoRule` if that is unknown.
    """
    name, rank = name_of(operator), x.value.ndim
    if name in COPIES or (name in _KEEP_LEADING_AXES and x.axis < outputs[0].ndim):
        return [x.axis]
    # Partial rotary embeddings cut off an empty rest, in which the table finds no owner.
    if name.startswith("slice") and 0 in (*_sizes(x.value), *_sizes(outputs[0])):
        return [x.axis if outputs[0].shape[x.axis] == x.value.shape[x.axis] else None]
    if torch_api.schema_of(operator).is_pointwise:
        return [x.axis + out.ndim - rank for out in outputs]
    with torch_api.without_modes():
        ids = counting(_sizes(x.value), x.axis)
        try:
            found = _owners(operator, args, kwargs, x, ids, outputs)
            axes = [_axis_with(ids, owners) for owners in found]
        except reading.FAILURES as error:
            raise NoRule(name) from error
    size = x.value.shape[x.axis]
    pairs = zip([*axes, *[None] * len(outputs)], outputs)
    # The table has seen this step's sizes. Comparing the symbols makes that hold for others.
    return [axis if axis is not None and out.shape[axis] == size else None for axis, out in pairs]


def _sizes(x: Tensor) -> tuple[int, ...]:
    return tuple(map(hint, x.shape))


def _owners(
    operator: Operator, args: Any, kwargs: Any, x: Sampled, ids: Tensor, outputs: Sequence[Any]
) -> Sequence[Tensor | None]:
    def described(value: Any) -> Any:
        if isinstance(value, Gradient) and value is not x:
            value = value.value
        if value is x or isinstance(value, Tensor):
            tensor: Any = x.value if value is x else value
            is_mask = tensor.element_size() == 1
            return Operand(_sizes(tensor), ids if value is x else None, is_mask, _unknown)
        if isinstance(value, (list, tuple)):
            return [described(item) for item in value]
        return hint(value) if isinstance(value, torch.SymInt) else value

    schema = torch_api.schema_of(operator)
    if schema.only_views and schema.name != "as_strided":
        views = operator(ids.expand(_sizes(x.value)), *described(args[1:]), **kwargs)
        found = pytree.tree_leaves(views)
        return [one[tuple(slice(None if step else 1) for step in one.stride())] for one in found]
    if (rule := rules.rule_for(schema)) is None:
        raise LookupError
    given = {k: described(v) for k, v in arguments_by_name(operator, args, kwargs).items()}
    shapes = [_sizes(out) if isinstance(out, Tensor) else () for out in outputs]
    return list(map(reading.fitted, rule(Application(schema.name, given, shapes, 0)), shapes))


def _unknown() -> Tensor:
    raise LookupError("a traced index has no values")


def _axis_with(ids: Tensor, owners: Tensor | None) -> int | None:
    axes = [] if owners is None else varying_axes(owners)
    is_same = owners is not None and len(axes) == 1 and owners.flatten().equal(ids.flatten())
    return axes[0] if is_same else None
