"""Products with a Jacobian."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.differentiable import differentiable_pull
from bpext.core.graph import nodes
from bpext.core.graph.operations import Operation
from bpext.hessianfree.walking import (
    Tensors,
    as_tuple,
    by_engine,
    filled,
    is_walkable,
    mended,
    pulled,
    vectors_for,
    walking,
)

#: The mean size of the tensors to differentiate by, above which arithmetic outweighs Python.
_WORTH_A_WALK = 1024


def R_op(
    ys: Tensors, xs: Tensors, vs: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return the derivative of each of `ys` as `xs` move along `vs`."""
    outputs, inputs = as_tuple(ys), as_tuple(xs)
    tangents = vectors_for(inputs, vs)
    if detach and _is_better_pushed(inputs):
        with walking(outputs, inputs, detach) as jacobian:
            if is_walkable(jacobian, inputs):
                pushed = jacobian.push([tangent[None] for tangent in tangents])
                return filled(outputs, (x if x is None else x[0] for x in pushed), detach)
    # The transposed product is linear in its vector, so its derivative is the product we want.
    with mended(outputs, inputs, _transposed if detach else differentiable_pull):
        dummies = [torch.ones_like(y, requires_grad=y.requires_grad) for y in outputs]
        transposed = by_engine(outputs, inputs, dummies, detach=False)
        varying = [x for x in dummies if x.requires_grad]
        pull = by_engine if detach else pulled
        found = iter(pull(transposed, varying, tangents, detach))
    return filled(outputs, (next(found) if y.requires_grad else None for y in outputs), detach)


def _is_better_pushed(inputs: Sequence[Tensor]) -> bool:
    """Choose a walk forwards, which does half the arithmetic, but in Python and past any hook."""
    if torch_api.inside_func_transform():  # `_Transposed` cannot run there.
        return True
    is_large = sum(map(Tensor.numel, inputs)) > _WORTH_A_WALK * len(inputs)
    return is_large and not torch_api.users_hook_count()


class _Transposed(torch.autograd.Function):
    """A node's backward step, with the product by the node's Jacobian for a derivative."""

    @staticmethod
    def forward(
        ctx: Any, op: Operation, slots: list[int], wanted: Collection[int], *grads: Tensor
    ) -> Any:
        ctx.op, ctx.slots, ctx.wanted = op, slots, wanted
        ctx.set_materialize_grads(False)
        found = nodes.pull(op, dict(zip(slots, grads)), wanted)
        return tuple(found[index].clone() for index in wanted)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        known = {
            index: x.to_dense()[None] for index, x in zip(ctx.wanted, tangents) if x is not None
        }
        found: dict[int, Tensor] = {}
        if known:
            device = next(iter(known.values())).device
            torch_api.unrestricted(lambda: found.update(nodes.push_columns(ctx.op, known)), device)
        return None, None, None, *(found[slot][0] if slot in found else None for slot in ctx.slots)


def _transposed(op: Operation, grads: nodes.Grads, wanted: Collection[int]) -> nodes.Grads:
    return dict(zip(wanted, _Transposed.apply(op, list(grads), wanted, *grads.values())))


def jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Multiply `v`, shaped like `x`, by the Jacobian of `f` with respect to `x`."""
    return R_op(f, x, v, retain_graph, detach)
