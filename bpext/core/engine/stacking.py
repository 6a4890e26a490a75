"""Serve many small operations of one shape in one go, as if they were one with more samples.

The layers of a deep model repeat. Where each is so small that launching its kernels costs more
than running them, their gradients and saved tensors wait, and are laid end to end.
"""

from __future__ import annotations

import math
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

#: Takes a leaf and its uses: forms, and whatever users' rules returned.
Sink = Callable[[Operation, list[Any]], None]
#: Takes leaves that have one use each, and their per-sample gradients [L, V, N, *P].
StackSink = Callable[[list[Operation], Tensor], None]


class _Group(NamedTuple):
    """Operations of one shape. Each takes a `share` of the queue; 0 if they are not small."""

    share: float
    members: list[Any]


class StandIn:
    """An operation whose saved tensors are those that `tensor` gives for each name."""

    def __init__(self, op: Operation, tensor: Callable[[str], Any]) -> None:
        self._op, self.tensor = op, tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


class Stacker:
    """The operations of one walk that wait. `batch` has them served before it is flushed."""

    def __init__(
        self, plan: Plan, layouts: list[Any], batch: Batch, sink: StackSink, single: Sink
    ) -> None:
        self.plan, self.layouts, self.batch = plan, layouts, batch
        self.sink, self.single = sink, single
        self._groups: dict[Any, _Group] = {}
        #: The group, the leaves and the saved tensors of operations that have not run yet.
        self.expected: dict[Operation, tuple[_Group, tuple[Operation, ...], list[Tensor]]] = {}
        #: The gradients of those that have, since room was last counted.
        self.arrived: dict[Operation, Tensor | None] = {}
        batch.sources.append(self.flush)

    def offer(self, op: Operation, step: Any, grad: Tensor | None, copies: bool) -> bool:
        """Take the gradient at `op`'s output, if the operation is small.

        Reading what the node saved must not use it up. With `copies`, no tensor is held as it is.
        """
        if grad is None or grad.is_sparse or not self.expect(op, step, copies):
            return False
        self.arrived[op] = grad if step.stack.owns_gradient and not copies else grad.clone()
        self._admit()
        if self.batch.room < 0:
            self.batch.flush()
        return True

    def expect(self, op: Operation, step: Any, copies: bool = False) -> float:
        """Read ahead for a small operation, whose gradient then only has to be put in `arrived`.

        Returns the room that it is going to take, or 0 if it is not small.
        """
        node, stack = op.node, step.stack
        saved = [read(node) for read in stack.readers]
        # The input's shape, or that of a norm's statistics, which tells its number of groups.
        last = saved[-1] if saved else torch_api.output_metadata(node)[0]
        key = stack.group, last.device, last.shape if saved else None
        group = self._groups.get(key) or self._open(key, op, step, saved)
        if not group.share or (saved and saved[0].layout is not torch.strided):
            return 0
        self.expected[op] = group, stack.leaves, [x.clone() for x in saved] if copies else saved
        return group.share

    def _open(self, key: Any, op: Operation, step: Step, saved: list[Tensor]) -> _Group:
        samples, device = self.layouts[step.layouts][0].samples, key[1]
        sizes = [math.prod(op.shapes[0]), *map(Tensor.numel, saved)]
        sizes += [samples * use.edge.op.leaf.numel() for use in step.uses]
        is_small = min(sizes) > 0 and costs.is_small(max(sizes), device)
        group = self._groups[key] = _Group(Batch.share(sum(sizes), device) if is_small else 0, [])
        return group

    def _admit(self) -> None:
        """Move the operations whose gradients have arrived into their groups."""
        for op in list(self.arrived):
            grad, (group, leaves, saved) = self.arrived.pop(op), self.expected.pop(op)
            if grad is None:
                for leaf in leaves:
                    self.single(leaf, [])
                continue
            group.members.append((op, leaves, grad.to_dense() if grad.is_sparse else grad, *saved))
            self.batch.room -= group.share

    def flush(self) -> None:
        self._admit()
        for group in self._groups.values():
            if not group.members:
                continue
            columns = list(zip(*group.members))
            group.members.clear()
            with torch_api.without_bookkeeping():
                served = list(self._served(*columns))
            for leaves, values in served:
                checked = leaves if len(self.plan.graph.survey.devices) > 1 else leaves[:1]
                if {leaf.leaf.device for leaf in checked} != {values.device}:
                    for leaf, own in zip(leaves, values.split(1)):
                        self.batch.queue([leaf], own.to(leaf.leaf.device), self.sink)
                elif costs.is_small(values.numel(), values.device):
                    self.batch.queue(leaves, values, self.sink)
                else:  # Joining others would cost a copy, and keep it out of the cache.
                    self.sink(leaves, values)

    def _served(
        self, ops: tuple[Operation, ...], leaves: Any, grads: Any, *saved: Any
    ) -> Iterator[tuple[list[Operation], Tensor]]:
        """Yield the leaves and the gradients of each use, from one call of its rule."""
        first: Any = self.plan.steps[ops[0]]
        count, (samples, _, inner, _) = len(ops), self.layouts[first.layouts][0]
        joined = StandIn(ops[0], dict(zip(first.stack.names, map(torch.cat, saved))).__getitem__)
        cotangents = {0: Cotangent(torch.cat(grads)[None], Layout(count * samples, 0, inner))}
        memo: dict[str, Any] = {}
        for use, own in zip(first.uses, zip(*leaves)):
            form = use.bound.form(joined, use.number, cotangents, memo)
            yield list(own), form.explicit().reshape(count, 1, samples, *form.shape)
