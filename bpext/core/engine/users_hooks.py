"""Notice users' gradient hooks, and warn of one whose change does not reach the results.

A hook on a tensor with a sample axis changes the gradient that the forms are made of. One on a
parameter, or on any other tensor that the samples share, changes only their sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.engine.diagnostics import names_below
from bpext.core.engine.plan import Plan
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.precision import widen
from bpext.core.recording.calls import CallGraph
from bpext.errors import GradientHookWarning, listed

Grads = Sequence[Tensor | None]
_MOST_COPIES = 16


class _LastLook:
    """What a graph's last pass saw. While no hook is made anywhere, nothing has to be looked at."""

    def __init__(self) -> None:
        self.count = 0
        #: By the `id` of all leaves, since copies of a model share a graph: those with a hook
        #: before their node, and whether any has one after it.
        self.on_nodes: dict[tuple[int, ...], tuple[list[Operation], bool]] = {}
        self.has_older_nodes = False


class UsersHooks:
    """Where a pass may meet hooks. Autograd does not list those of a computed tensor.

    Attributes:
        inside: A hook was made since the forward pass began, so it may be on any tensor.
        on_leaves: Some leaf has a hook of any sort, such as an optimiser's.
        await_gradients: Some leaf or its node has one.
        editors: The leaves with a hook that can change their gradient.
    """

    def __init__(self, graph: CallGraph) -> None:
        survey, count = graph.survey, torch_api.users_hook_count()
        leaves, last = graph.scan.leaves, graph.planned(_LastLook, _LastLook)
        self.inside = any([origin.hook_count != count for origin in survey.origins])
        if last.count != count:
            last.count, last.on_nodes = count, {}
            # What was computed before the first call has no count from its own time.
            first = survey.first_number
            last.has_older_nodes = any(first < origin.start for origin in survey.origins[:1])
        self.inside |= last.has_older_nodes
        self.on_leaves = torch_api.any_has_gradient_hooks(leaves.values())
        if (seen := last.on_nodes.get(identities := tuple(survey.leaf_places))) is None:
            ops = list(map(graph.operations.__getitem__, leaves))
            prehooked = [op for op in ops if torch_api.has_prehooks(op.node)]
            seen = prehooked, any(torch_api.has_posthooks(op.node) for op in ops)
            last.on_nodes = dict([*last.on_nodes.items(), (identities, seen)][-_MOST_COPIES:])
        self.editors = set(seen[0])
        self.await_gradients = self.on_leaves or any(seen)
        for place, leaf in leaves.items() if self.on_leaves else ():
            if torch_api.has_tensor_hooks(leaf):
                self.editors.add(graph.operations[place])


class HookWatch:
    """Compares what a shared tensor's readers hand it with what is left after the hooks.

    Args:
        plan: A plan that reads the real gradients.
        ops: The tensors to watch, if they are shared. Autograd must compute their gradients.
        warn: Takes a category and a message.
    """

    def __init__(
        self, plan: Plan, ops: Collection[Operation], warn: Callable[[type[Warning], str], None]
    ) -> None:
        self.plan, self.warn = plan, warn
        self.handles: list[Any] = []
        self._changed: list[Operation] = []
        #: The sum so far, and a bound on its rounding error.
        self._sent: dict[Edge, tuple[Tensor, Tensor]] = {}
        graph = plan.graph
        roots = {root.op for root in graph.roots}
        watched = [op for op in ops if op in plan.placement.shared and op not in roots]
        readers: dict[Operation, list[int]] = {}
        for op in watched:
            for reader, index in graph.consumers[op]:
                readers.setdefault(reader, []).append(index)
            compare = functools.partial(self._compare, op)
            self.handles.append(op.node.register_prehook(functools.partial(compare, True)))
            if op.leaf is not None:  # `autograd.grad` does not run a leaf's node.
                hook = functools.partial(lambda compare, grad: compare(False, [grad]), compare)
                self.handles.append(op.leaf.register_hook(hook))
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

    def _compare(self, op: Operation, is_last: bool, grads: Grads) -> None:
        for slot, grad in enumerate(grads):
            sent = (self._sent.pop if is_last else self._sent.get)(Edge(op, slot), None)
            if sent is not None and grad is not None:
                (total, slack), found = sent, grad.detach().to_dense()
                slack = slack + torch.finfo(grad.dtype).tiny
                mended = total.isfinite().logical_not() & found.isfinite()
                if (((found - total).abs() > slack) & found.isfinite() | mended).any():
                    self._changed.append(op)

    def finish(self) -> None:
        self._sent.clear()
        if names := names_below(self.plan, self._changed):
            self.warn(
                GradientHookWarning,
                f"A hook has changed the gradient of {listed(names)}, or of a tensor on the way "
                "that has no sample axis. The results leave the change out, and so does `.grad` "
                "with `replace_grad`. Hook an activation, or put the change into an autograd "
                "Function, to have it count.",
            )
