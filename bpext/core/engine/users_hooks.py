"""Notice users' gradient hooks, and those whose change does not reach the results.

A hook on a tensor with a sample axis changes the gradient that the forms are made of. One on a
parameter, or on any other tensor that the samples share, changes only their sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from bpext.core import torch_api
from bpext.core.engine.plan import Plan
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.precision import widen
from bpext.core.recording.calls import CallGraph

Grads = Sequence[Tensor | None]
#: For so many copies of a model, which share one graph, the hooks on the leaves are remembered.
_MOST_COPIES = 16


class _LastLook:
    """What a graph's last pass saw. While no hook is made anywhere, nothing has to be looked at."""

    def __init__(self) -> None:
        self.count = 0
        #: By the `id` of all leaves: those with a hook before their node, and with one after it.
        self.on_nodes: dict[tuple[int, ...], tuple[list[Operation], list[Operation]]] = {}
        self.has_older_nodes = False


class UsersHooks:
    """Where a pass may meet hooks. Autograd does not list those of a computed tensor.

    Attributes:
        inside: A hook was made since the forward pass began, so it may be on any tensor.
        on_leaves: Some leaf has a hook of any sort, such as an optimiser's.
        await_gradients: Some leaf or its node may have one.
        hooked_leaves: Those that are known to have one, or whose nodes are.
        editors: The leaves with a hook that can change their gradient.
    """

    def __init__(self, graph: CallGraph) -> None:
        survey, count = graph.survey, torch_api.users_hook_count()
        leaves, last = graph.scan.leaves, graph.planned(_LastLook, _LastLook)
        calls: list[Any] = [*survey.model_calls, *survey.compiled_calls]
        if last.count != count:
            last.count, last.on_nodes = count, {}
            # What was computed before the first call has no count from its own time.
            last.has_older_nodes = all(survey.first_number < call.start for call in calls)
        has_new_hooks = any([call.hook_count != count for call in calls])
        self.inside = has_new_hooks or last.has_older_nodes
        self.on_leaves = torch_api.any_has_gradient_hooks(leaves.values())
        identities = tuple(survey.leaf_places)
        on_nodes = last.on_nodes.get(identities)
        if on_nodes is None:
            ops = [graph.operations[place] for place in leaves]
            prehooked = [op for op in ops if torch_api.prehooks_of(op.node)]
            on_nodes = prehooked, [op for op in ops if torch_api.posthooks_of(op.node)]
            if len(last.on_nodes) == _MOST_COPIES:
                last.on_nodes.clear()
            last.on_nodes[identities] = on_nodes
        prehooked, posthooked = on_nodes
        self.editors, self.hooked_leaves = set(prehooked), {*prehooked, *posthooked}
        if self.on_leaves:
            ops = [graph.operations[place] for place in leaves]
            self.editors.update(op for op in ops if torch_api.has_tensor_hooks(op.leaf))
            self.hooked_leaves.update(op for op in ops if torch_api.has_gradient_hooks(op.leaf))
        self.await_gradients = self.inside or bool(self.hooked_leaves)


class HookWatch:
    """A comparison of what a shared tensor's readers hand it with what the hooks leave.

    Args:
        plan: A plan that reads the real gradients.
        ops: The tensors to watch, if they are shared. Autograd must compute their gradients.
        on_change: Called at once with each tensor whose gradient a hook has changed.
    """

    def __init__(
        self, plan: Plan, ops: Collection[Operation], on_change: Callable[[Operation], None]
    ) -> None:
        self.plan, self.on_change = plan, on_change
        self.handles: list[RemovableHandle] = []
        #: The sum so far, and a bound on its rounding error.
        self._sent: dict[Edge, tuple[Tensor, Tensor]] = {}
        graph = plan.graph
        roots = {root.op for root in graph.roots}
        watched = [op for op in ops if op in plan.layouts.shared and op not in roots]
        readers: dict[Operation, list[int]] = {}
        for op in watched:
            for reader, index in graph.consumers[op]:
                readers.setdefault(reader, []).append(index)
            self.handles.append(op.node.register_prehook(functools.partial(self._at_node, op)))
            if op.leaf is not None:  # `autograd.grad` does not run a leaf's node.
                self.handles.append(op.leaf.register_hook(functools.partial(self._at_leaf, op)))
        for reader, indices in readers.items():
            handle = reader.node.register_hook(functools.partial(self._note, reader, indices))
            torch_api.put_first(handle)
            self.handles.append(handle)

    def _note(self, reader: Operation, indices: list[int], grads: Grads, _: Any) -> None:
        for index in indices:
            if (grad := grads[index]) is not None:
                edge, part = reader.input(index), widen(grad.detach().to_dense())
                share = len(self.plan.graph.consumers[edge.op]) * torch.finfo(grad.dtype).eps
                total, slack = self._sent.get(edge, (0, 0))
                self._sent[edge] = total + part, slack + share * part.abs()

    def _at_leaf(self, op: Operation, grad: Tensor | None) -> None:
        if _differs(grad, self._sent.get(Edge(op, 0))):
            self.on_change(op)

    def _at_node(self, op: Operation, grads: Grads) -> None:
        for slot, grad in enumerate(grads):
            if _differs(grad, self._sent.pop(Edge(op, slot), None)):
                self.on_change(op)


def _differs(grad: Tensor | None, sent: tuple[Tensor, Tensor] | None) -> bool:
    """Tell whether `grad` is further from the sum that was sent than rounding explains."""
    if grad is None or sent is None:
        return False
    (total, slack), found = sent, grad.detach().to_dense()
    is_far = (found - total).abs() > slack + torch.finfo(grad.dtype).tiny
    # A gradient that has overflowed proves nothing, unless a hook has made it finite.
    return bool((found.isfinite() & (is_far | ~total.isfinite())).any())
