"""Serve many small operations of one shape in one go, as if they were one with more samples.

The layers of a deep model repeat. Where each is so small that launching its kernels costs more
than running them, their gradients and saved tensors wait, and are laid end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.engine.plan import Plan, Step
from bpext.core.forms.batching import Batch
from bpext.core.graph.operations import Operation
from bpext.core.kernels import costs
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout

#: Takes leaves that have one use each, and their per-sample gradients [L, V, N, *P].
StackSink = Callable[[list[Operation], Tensor], None]


class _Group(NamedTuple):
    """Operations of one shape. `numbers` is the size of each, or 0 if they are not small."""

    numbers: int
    share: float
    members: list[Any]


class _Joined:
    """Acts as the first of some operations, with the saved tensors of all."""

    def __init__(self, first: Operation, tensors: dict[str, Tensor]) -> None:
        self._first, self.tensor = first, tensors.__getitem__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first, name)


class Stacker:
    """The operations of one walk that wait. `batch` has them served before it is flushed."""

    def __init__(self, plan: Plan, layouts: list[Any], batch: Batch, sink: StackSink) -> None:
        self.plan, self.layouts, self.batch, self.sink = plan, layouts, batch, sink
        self._groups: dict[Any, _Group] = {}
        batch.sources.append(self.flush)

    def offer(self, op: Operation, step: Any, grad: Tensor | None, copies: bool = False) -> bool:
        """Take the gradient at `op`'s output, if the operation is small.

        Reading what the node saved must not use it up. With `copies`, no tensor is held as it is.
        """
        if grad is None or grad.is_sparse:
            return False
        number, _, readers, owns_gradient = step.stack
        node = op.node
        saved = [read(node) for read in readers]
        # The input's shape, or that of a norm's statistics, which tells its number of groups.
        key = number, grad.device, saved[-1].shape if saved else None
        group = self._groups.get(key) or self._open(key, step, grad, saved)
        if not group.numbers or (saved and saved[0].layout is not torch.strided):
            return False
        if copies:
            saved, owns_gradient = [tensor.clone() for tensor in saved], False
        group.members.append((op, grad if owns_gradient else grad.clone(), *saved))
        self.batch.room -= group.share
        if self.batch.room < 0:
            self.batch.flush()
        return True

    def _open(self, key: Any, step: Step, grad: Tensor, saved: list[Tensor]) -> _Group:
        samples, leaves = self.layouts[step.layouts][0].samples, [x.edge.op.leaf for x in step.uses]
        sizes = [x.numel() for x in (grad, *saved)] + [samples * leaf.numel() for leaf in leaves]
        numbers = sum(sizes) if min(sizes) and costs.is_small(max(sizes), grad.device) else 0
        group = self._groups[key] = _Group(numbers, Batch.share(numbers, grad.device), [])
        return group

    def flush(self) -> None:
        for group in self._groups.values():
            columns = list(zip(*group.members))
            group.members.clear()
            with torch_api.without_bookkeeping():
                served = list(self._served(*columns)) if columns else []
            for leaves, values in served:
                if {leaf.leaf.device for leaf in leaves} == {values.device}:
                    self.batch.queue(leaves, values, self.sink)
                    continue
                for leaf, own in zip(leaves, values.split(1)):
                    self.batch.queue([leaf], own.to(leaf.leaf.device), self.sink)

    def _served(
        self, ops: tuple[Operation, ...], grads: Any, *saved: Any
    ) -> Iterator[tuple[list[Operation], Tensor]]:
        steps: list[Any] = [self.plan.steps[op] for op in ops]
        first, count = steps[0], len(ops)
        samples, _, inner, _ = self.layouts[first.layouts][0]
        joined: Any = _Joined(ops[0], dict(zip(first.stack.names, map(torch.cat, saved))))
        cotangents = {
            0: Cotangent(torch.cat(grads).unsqueeze(0), Layout(count * samples, 0, inner))
        }
        memo: dict[str, Any] = {}
        for place, use in enumerate(first.uses):
            form = use.bound.form(joined, use.number, cotangents, memo)
            assert form is not None
            values = form.explicit().reshape(count, 1, samples, *form.shape)
            yield [step.uses[place].edge.op for step in steps], values
