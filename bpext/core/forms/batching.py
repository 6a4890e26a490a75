"""Read the statistics of many small forms at once: those of biases, norms and thin adapters.

A kernel's launch costs more than its work on such a form. So their explicit gradients wait in a
queue, those of equal shape are stacked, and each statistic takes one call for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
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


class Batch:
    """The forms that wait, in one pass.

    Args:
        waits: Whether any may. If not, each is summarised as it comes.

    Attributes:
        numbers: How many the queue holds.
    """

    def __init__(self, waits: bool) -> None:
        self.waits, self.numbers = waits, 0
        self._groups: dict[Any, list[tuple[Any, Dense]]] = {}

    def add(self, key: Any, form: Form, needs: frozenset[Need], receiver: Receiver) -> None:
        if not (self.waits and needs and is_small(form)):
            receiver(key, form, summarize(form, needs) if needs else {})
            return
        # The explicit form holds no activation.
        explicit = form if type(form) is Dense else Dense(form.explicit())
        values = explicit.values
        group = values.shape, values.dtype, values.device, needs, receiver
        self._groups.setdefault(group, []).append((key, explicit))
        self.numbers += values.numel()
        if self.numbers > 4 * costs.block_numbers(values.device):
            self.flush()

    def flush(self) -> None:
        groups, self._groups, self.numbers = self._groups, {}, 0
        for (*_, needs, receiver), members in groups.items():
            stacked = torch.stack([form.values for _, form in members])
            results = [_read(stacked, need).unbind() for need in needs]
            for (key, form), *own in zip(members, *results):
                receiver(key, form, dict(zip(needs, own)))

    def clear(self) -> None:
        self._groups.clear()


def _read(stacked: Tensor, need: Need) -> Tensor:
    """A statistic of each of the forms [L, V, N, *P]."""
    if need is Need.DENSE:
        return stacked.contiguous()
    if need is Need.SUM_OF_SQUARES:
        return stacked.square().sum((1, 2))
    if need is Need.SAMPLE_SQUARES:
        return stacked.square().sum(1)
    values = stacked[:, 0]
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
    groups: dict[Any, dict[K, Tensor]] = {}
    for key in list(forms):
        form = forms.pop(key)
        if type(form) is Dense and is_small(form):
            values = form.values
            groups.setdefault((values.shape, values.dtype, values.device), {})[key] = values
        else:
            yield key, form.weighted_sum(weights)
    for ((_, samples, *shape), *_), members in groups.items():
        stacked = torch.cat(list(members.values())).reshape(len(members), samples, -1)
        yield from zip(members, (weights.to(stacked) @ stacked).view(-1, *shape).unbind())
