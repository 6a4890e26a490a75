"""What else happened in the pass that wrote `batch_l2`, for the summaries that combine results."""

from __future__ import annotations

import heapq
import weakref
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

if TYPE_CHECKING:
    from bpext.core.engine.backward_pass import BackwardPass

# Uncleared gradients show in any parameter, so a few small ones are enough to look at.
_WITNESSES = 3


class Circumstances(NamedTuple):
    """The state of one pass.

    Attributes:
        number: That of its record.
        fields: The attributes that the pass wrote. Any others are left from an older pass.
        uncleared: Flags, one of which is true if `.grad` held something before the pass. They
            stay tensors, because reading one would wait for the device in every step.
    """

    number: int
    fields: frozenset[str]
    uncleared: list[Tensor]


_noted: weakref.WeakKeyDictionary[nn.Module, Circumstances] = weakref.WeakKeyDictionary()


def note(backward: BackwardPass) -> None:
    grads = [p.grad for p in backward.models.parameters if p.requires_grad and p.grad is not None]
    dense = [grad for grad in grads if not grad.is_sparse and backward.request.accumulate]
    uncleared = [grad.any() for grad in heapq.nsmallest(_WITNESSES, dense, key=Tensor.numel)]
    fields = frozenset(extension.savefield for extension in backward.extensions)
    for root in backward.models.roots:
        _noted[root] = Circumstances(backward.record.number, fields, uncleared)


def of(model: nn.Module) -> Circumstances:
    found = (_noted[module] for module in model.modules() if module in _noted)
    return next(found, Circumstances(-1, frozenset(), []))
