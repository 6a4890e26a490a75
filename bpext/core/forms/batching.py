"""Read the statistics of many small forms at once: those of biases, norms and thin adapters.

A kernel's launch costs more than its work on such a form. So their explicit gradients wait in a
queue, those of equal shape are stacked, and each statistic takes one call for all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.forms.base import Form, read_stack
from bpext.core.kernels import costs
from bpext.core.kernels.needs import Need, Summary

K = TypeVar("K")


def is_small(form: Form) -> bool:
    numbers = form.columns * form.samples * form.numel
    return numbers > 0 and costs.is_small(numbers, form.like.device)


class Batch:
    """The work that waits, in one pass.

    Args:
        waits: Whether any may. If not, each form is summarised as it comes.

    Attributes:
        room: The share of the queue that is still free.
        sources: What adds to the queue when that is flushed.
    """

    def __init__(self, waits: bool) -> None:
        self.waits = waits
        self.sources: list[Callable[[], None]] = []
        self.room = 1.0
        self._groups: dict[Any, tuple[list[Any], list[Tensor]]] = {}

    def queue(
        self, keys: list[K], stack: Tensor, receiver: Callable[[list[K], Tensor], None]
    ) -> None:
        """Let the gradients [L, V, N, *P] of L forms wait for others with the same receiver.

        A receiver gets a stack that is its own.
        """
        device = stack.device
        kind = stack.shape[1:], stack.dtype, device, receiver
        waiting_keys, stacks = self._groups.setdefault(kind, ([], []))
        waiting_keys.extend(keys)
        stacks.append(stack)
        self.room -= self.share(stack.numel(), device)
        if self.room < 0:
            self.flush()

    @staticmethod
    def share(numbers: int, device: torch.device) -> float:
        """Return the room that so many numbers take. The queue holds a few blocks."""
        return numbers / (4 * costs.block_numbers(device))

    def flush(self) -> None:
        self.room = math.inf
        for source in self.sources:
            source()
        groups, self._groups, self.room = self._groups, {}, 1.0
        for (*_, receiver), (keys, stacks) in groups.items():
            receiver(keys, torch.cat(stacks))

    def clear(self) -> None:
        self._groups.clear()
        self.sources.clear()


def unstack(stack: Tensor) -> Sequence[Tensor]:
    """Copy each of the results [L, ...] into memory of its own.

    A view would keep all the others alive, and `torch.save` would write them with it.
    """
    if stack.is_cpu:
        return torch.unbind_copy(stack)  # type: ignore[func-returns-value, return-value]
    # `unbind_copy` would launch a kernel for each.
    copies: Sequence[Tensor] = torch_api.each("mul")(stack.contiguous().unbind(), 1)
    return copies


def copied(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Copy tensors into contiguous memory of these dtypes, in one launch for each kind of copy."""
    if not tensors or tensors[0].is_cpu:
        layout = torch.contiguous_format
        return [x.to(dtype, copy=True, memory_format=layout) for x, dtype in zip(tensors, dtypes)]
    copies = [x.new_empty(x.shape, dtype=dtype) for x, dtype in zip(tensors, dtypes)]
    alike: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for new, old in zip(copies, tensors):
        # One that is not contiguous would send the whole list down the slow path.
        kind = old.device, old.dtype, new.dtype, old.is_contiguous()
        alike.setdefault(kind, []).append((new, old))
    for pairs in alike.values():
        torch_api.each("copy_")(*zip(*pairs))
    return copies


def summaries(stack: Tensor, needs: Collection[Need]) -> list[Summary]:
    """Return the statistics of each of the forms [L, V, N, *P]. `needs` may be empty."""
    found: list[Summary] = [{} for _ in range(len(stack))]
    for need in needs:
        for summary, value in zip(found, unstack(read_stack(stack, need))):
            summary[need] = value
    return found


def weighted_sums(stack: Tensor, weights: Tensor) -> Tensor:
    """Return the `weighted_sum` of each of the forms [L, 1, N, *P]."""
    count, _, samples, *shape = stack.shape
    return (weights.to(stack) @ stack.reshape(count, samples, -1)).view(count, *shape)
