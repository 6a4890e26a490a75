"""Find a public tensor that gives the examples different numbers by their place in the batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bpext.core.torch_api import Schema, has_memory
from bpext.core.watch import rules
from bpext.core.watch.memory import unexpanded
from bpext.privacy.knowledge import Owners, is_random
from bpext.privacy.ownership import rule_for


def depends_on_place(
    schema: Schema,
    tensors: Sequence[Tensor],
    public: Sequence[int],
    output: Tensor,
    owners: Owners,
    join_axis: int,
) -> bool:
    """Tell whether one of the `public` among an operation's tensors differs between examples."""
    rule = rule_for(schema)
    for number in public:
        x = tensors[number]
        for axis in owners.axes:
            own = axis - output.ndim + x.ndim
            if rule is rules.product:  # The other axes of a factor are those of the weights.
                is_aligned = number < len(tensors) - 2 or axis < output.ndim - 2
            elif rule is rules.join:
                is_aligned = axis != join_axis % output.ndim
                own = own if axis > join_axis % output.ndim else axis
            elif rule is rules.by_rows_of_two:
                is_aligned, own = number < 2, axis
            else:
                is_aligned = rule in (rules.pointwise, rules.attention) or schema.name == "copy"
            if is_aligned and own >= 0 and x.shape[own] > 1 and _differs(x, own, owners):
                return True
    return False


def _differs(x: Tensor, axis: int, owners: Owners) -> bool:
    if not has_memory(x) or not x.stride(axis) or is_random(x) or is_constant(x, axis):
        return not has_memory(x)
    examples = len(owners.present)
    if len(owners.axes) > 1 or owners.shares[0] or not owners.is_even(examples):
        return True
    # Heads or tokens may be folded into the batch, with the same pattern for each example.
    order = owners.ids.flatten().argsort(stable=True).to(x.device)
    return not is_constant(
        x.detach().index_select(axis, order).unflatten(axis, (examples, -1)), axis
    )


def is_constant(x: Tensor, axis: int) -> bool:
    x = unexpanded(x.detach())
    first = x.narrow(axis, 0, 1).expand_as(x)
    if torch.equal(x, first) or not x.is_floating_point():
        return torch.equal(x, first)
    # A kernel may round equal rows differently, as for a class token that went through a layer.
    rounding = 16 * torch.finfo(x.dtype).eps
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(x, first, 0, rounding * scale, equal_nan=True)
