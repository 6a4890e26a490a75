"""Read the statistics of many small forms at once: those of biases, norms and thin adapters.

A kernel's launch costs more than its work on such a form. So their explicit gradients wait in a
queue, those of equal shape are stacked, and each statistic takes one call for all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from bpext.core.forms.base import Dense, Form
from bpext.core.forms.statistics import summarize
from bpext.core.kernels import costs
from bpext.core.kernels.moments import squared_norms
from bpext.core.kernels.needs import Need, Summary

K = TypeVar("K")
#: Takes the key that came with a form, a form of the same gradients, and its statistics.
Receiver = Callable[[Any, Form, Summary], None]


def is_small(form: Form) -> bool:
    numbers = form.columns * form.samples * form.numel
    return numbers > 0 and costs.is_small(numbers, form.like.device)


class _InStack(Dense):
    """Form `place` of a stack [L, V, N, *P]. Few statistics look at it, so it is made on demand."""

    stack: Tensor

    def __init__(self, common: dict[str, Any], place: int) -> None:
        self.__dict__.update(common)
        self.place = place

    @functools.cached_property
    def values(self) -> Tensor:  # type: ignore[override]
        return self.stack[self.place]


class Batch:
    """The work that waits, in one pass.

    Args:
        waits: Whether any may. If not, each form is summarised as it comes.

    Attributes:
        room: The share of the queue that is still free.
        sources: What else has to be flushed with it.
    """

    def __init__(self, waits: bool) -> None:
        self.waits = waits
        self.sources: list[Callable[[], None]] = []
        self.room = 1.0
        self._groups: dict[Any, list[tuple[Any, Tensor]]] = {}

    def add(self, key: Any, form: Form, needs: frozenset[Need], receiver: Receiver) -> None:
        if not (self.waits and needs and is_small(form)):
            receiver(key, form, summarize(form, needs) if needs else {})
            return
        values = form.explicit()  # Unlike the form, this holds no activation.
        device = values.device
        group = values.shape, values.dtype, device, needs, receiver
        self._groups.setdefault(group, []).append((key, values))
        self.room -= self.share(values.numel(), device)
        if self.room < 0:
            self.flush()

    @staticmethod
    def share(numbers: int, device: torch.device) -> float:
        """The room that so many numbers take. The queue holds a few of the cost model's blocks."""
        return numbers / (4 * costs.block_numbers(device))

    def flush(self) -> None:
        self.room = 1.0
        for source in self.sources:
            source()
        groups, self._groups = self._groups, {}
        for (*_, needs, receiver), members in groups.items():
            keys, values = zip(*members)
            summarize_stack(keys, torch.stack(values), needs, receiver)

    def clear(self) -> None:
        self._groups.clear()
        self.sources.clear()


def summarize_stack(
    keys: Sequence[Any], stack: Tensor, needs: frozenset[Need], receiver: Receiver
) -> None:
    """Give `receiver` each of the forms [L, V, N, *P], with its key and its statistics."""
    common = vars(Dense(stack[0])) | {"stack": stack}
    del common["values"]
    results = [read_stack(stack, need).unbind() for need in needs]
    for place, (key, *own) in enumerate(zip(keys, *results)):
        receiver(key, _InStack(common, place), dict(zip(needs, own)))


def read_stack(stack: Tensor, need: Need) -> Tensor:
    """A statistic of each of the forms [L, V, N, *P]."""
    if need is Need.DENSE:
        return stack.contiguous()
    if need is Need.SUM_OF_SQUARES:
        return stack.square().sum((1, 2))
    if need is Need.SAMPLE_SQUARES:
        return stack.square().sum(1)
    values = stack[:, 0]
    if need is Need.TOTAL:
        return values.sum(1)
    if need is Need.VARIANCE:
        return (values - values.mean(1, keepdim=True)).square_().mean(1)
    count, samples = values.shape[:2]
    if need is Need.SQUARED_NORMS:
        return squared_norms(values.reshape(count * samples, -1)).view(count, samples)
    rows = values.reshape(count, samples, -1)
    return rows @ rows.mT


def weighted_sums(forms: dict[K, Form], weights: Tensor) -> Iterator[tuple[K, Tensor]]:
    """`weighted_sum` of each form, which is taken out of `forms`, and so freed, as it is done."""
    sums: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}
    for key in list(forms):
        form = forms.pop(key)
        if type(form) is not _InStack:
            yield key, form.weighted_sum(weights)
            continue
        stack = form.stack
        if id(stack) not in sums:
            rows = stack.reshape(stack.shape[0], stack.shape[2], -1)
            sums[id(stack)] = stack, (weights.to(stack) @ rows).view(-1, *form.shape).unbind()
        yield key, sums[id(stack)][1][form.place]
