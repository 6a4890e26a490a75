"""Tell on which axis of an operation's outputs the slices of one operand come to lie.

The watch's table answers for all but views and reshapes, which it follows by their memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.compiled.gradients import Call, Sampled, plain
from bpext.core.graph.kinds import names
from bpext.core.torch_api import hint
from bpext.core.watch.memory import counting, unexpanded, varying_axes
from bpext.core.watch.rules import Application, Operand, Outputs, rule_for

RESHAPES = names("view unsafe_view reshape")
COPIES = names("prims::convert_element_type to_copy clone alias detach lift_fresh_copy")
_KEEP_LEADING_AXES = names("view_as_real view_as_complex conj")


def is_reshape(call: Call) -> bool:
    """Tell whether a view, a copy or an access by strides takes all numbers in their order."""
    args = plain(call.args)
    if call.name == "copy":
        return bool(args[1].shape == call.out.shape)
    if call.name not in ("as_strided", "as_strided_scatter"):
        return call.name in RESHAPES
    base, (sizes, strides, *offset) = args[0], args[1 if call.name == "as_strided" else 2 :]
    steps = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    is_in_order = all(size == 1 or a == b for size, a, b in zip(sizes, strides, steps))
    covers = math.prod(sizes) == base.numel() and all(not one for one in offset)
    return bool(is_in_order and covers and base.is_contiguous())


def output_axes(call: Call, x: Sampled, outputs: Sequence[Any]) -> list[int | None]:
    """Return for each output the axis that has the slices of `x` in their order, or `None`.

    Raises `Mixed` if a number depends on two slices, and `NoRule` if that is unknown.
    """
    if call.name in COPIES or (call.name in _KEEP_LEADING_AXES and x.axis < outputs[0].ndim):
        return [x.axis]
    # Partial rotary embeddings cut off an empty rest, in which the table finds no owner.
    if call.name.startswith("slice") and 0 in (*_sizes(x.value), *_sizes(outputs[0])):
        return [x.axis if outputs[0].shape[x.axis] == x.value.shape[x.axis] else None]
    if call.schema.is_pointwise:
        return [x.axis + out.ndim - x.value.ndim for out in outputs]
    with torch_api.without_modes():
        ids = counting(_sizes(x.value), x.axis)
        axes = [_axis_with(ids, owners) for owners in _owners(call, x, ids, outputs)]
    size = x.value.shape[x.axis]
    pairs = zip([*axes, *[None] * len(outputs)], outputs)
    # The table has seen this step's sizes. Comparing the symbols makes that hold for others.
    return [axis if axis is not None and out.shape[axis] == size else None for axis, out in pairs]


def _sizes(x: Tensor) -> tuple[int, ...]:
    return tuple(map(hint, x.shape))


def _owners(call: Call, x: Sampled, ids: Tensor, outputs: Sequence[Any]) -> Outputs:
    def described(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [described(item) for item in value]
        if isinstance(tensor := plain(value), Tensor):
            return Operand(_sizes(tensor), ids if value is x else None, tensor.element_size() == 1)
        return hint(value) if isinstance(value, torch.SymInt) else value

    def by_viewing(_: Application) -> Outputs:
        views = call.operator(ids.expand(_sizes(x.value)), *described(call.args[1:]), **call.kwargs)
        return list(map(unexpanded, torch_api.tensors_in(views)))

    is_view = call.schema.only_views and call.name != "as_strided"
    given = {k: described(v) for k, v in call.schema.named(call.args, call.kwargs).items()}
    shapes = [_sizes(out) if isinstance(out, Tensor) else () for out in outputs]
    rule = by_viewing if is_view else rule_for(call.schema)
    return Application(call.name, given, shapes, 0).owners(rule)


def _axis_with(ids: Tensor, owners: Tensor | None) -> int | None:
    axes = [] if owners is None else varying_axes(owners)
    is_same = owners is not None and len(axes) == 1 and owners.flatten().equal(ids.flatten())
    return axes[0] if is_same else None
