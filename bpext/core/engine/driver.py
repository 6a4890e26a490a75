"""Attach a pass's walks to autograd's nodes, and run the engine."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from bpext.core import torch_api
from bpext.core.derivatives import contractions
from bpext.core.engine.delivery import Delivery
from bpext.core.engine.module_hook import ModuleHook
from bpext.core.engine.regions import RegionRun
from bpext.core.engine.request import Attempt, Request
from bpext.core.engine.streams import StreamLock
from bpext.core.engine.users_hooks import UsersHooks
from bpext.core.engine.walk import Grads, Walk
from bpext.core.engine.withholding import Withheld
from bpext.core.forms.batching import Batch
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.models import Models
from bpext.core.samples.layout import Layout
from bpext.core.samples.placing import refuse_stray_gradient
from bpext.core.samples.sweep import Entry, Layouts

#: The share of the batch's queue that noted operations may fill before a hook counts them.
_UNCOUNTED_ROOM = 0.25


class Driver:
    """Lets the real backward pass drive the walks.

    Most work is done before a node runs. A node whose weight gradient is withheld gets a hook for
    afterwards, when the weight may be updated, and if nothing else is to do there, only that one.
    Most small operations just have their gradient noted, which takes half as long.

    Attributes:
        handles: Those of the pass's hooks, which `detach` removes.
    """

    def __init__(
        self,
        request: Request,
        graph: CallGraph,
        walks: Sequence[Walk],
        batch: Batch,
        module_hook: ModuleHook | None,
        hooks: UsersHooks,
        withheld: Withheld,
        delivery: Delivery,
    ) -> None:
        self.request, self.graph, self.walks, self.batch = request, graph, walks, batch
        self.module_hook, self.hooks = module_hook, hooks
        self.withheld, self.delivery = withheld, delivery
        for walk in walks:
            walk.copies = walk.plan.has_functions or hooks.inside or hooks.on_leaves
        self.handles: list[RemovableHandle] = []
        self._notes: list[dict[int, Any]] = []
        self._wrapped: list[torch_api.Node] = []
        self._runs: dict[Operation, RegionRun] = {}
        self._on_cuda = graph.survey.devices != {-1} and any(
            leaf.is_cuda for leaf in graph.scan.leaves.values()
        )
        # Autograd has one thread for each device.
        self._lock: Any = StreamLock() if self._on_cuda else threading.RLock()
        if request.autocast is not None:
            self._lock = _WithoutAutocast(self._lock)
        if request.attempt is not None:
            self._lock = _Forgiving(self._lock, request.attempt, self.detach)

    def detach(self) -> None:
        torch_api.remove_hooks(self.handles)
        self.handles.clear()
        while self._wrapped:
            torch_api.wrap_backward(self._wrapped.pop(), None)
        while self._runs:
            torch_api.set_program(self._runs.popitem()[0].node, None)
        while self._notes:
            self._notes.pop().clear()

    def guard(self, models: Models, layouts: Layouts) -> None:
        """Refuse a gradient that arrives in slices which no sample owns."""

        def check(edge: Edge, layout: Layout, grads: Grads) -> None:
            with self._lock:
                refuse_stray_gradient(models, edge, layout, grads[edge.slot])

        for edge, layout in layouts.frontier.items():
            if layout.has_gaps():
                hook = functools.partial(check, edge, now(layout))
                self.handles.append(edge.op.node.register_prehook(hook))

    def run(self) -> Any:
        """Hook the nodes, and run the engine. Hooks of one node run in the order of these steps."""
        request, walks = self.request, self.walks
        regions = {op for walk in walks if not walk.plan.propagates for op in walk.plan.regions}
        for op in regions:
            self.handles.append(op.node.register_hook(functools.partial(self._after_region, op)))
        late = self._hook_delivery() if self.withheld.routes else set()
        steps = set().union(*(walk.plan.steps for walk in walks))
        if self.module_hook is not None:
            steps |= self.module_hook.steps
        for op in steps - late:
            hook = functools.partial(self._before, op)
            if op in self.withheld.calling:
                hook = _unrestricted(op, hook)
            elif op.kind == "Function":
                hook = functools.partial(self._before_function, op)
            self.handles.append(op.node.register_prehook(hook))
        for op in regions:  # After `_before`, in which a curvature runs its own program.
            hook = functools.partial(self._before_region, op)
            self.handles.append(op.node.register_prehook(hook))
        self._hold_arguments()
        with self._lock:
            for walk in walks:
                for entry in walk.plan.entries:
                    self._hook_entry(walk, entry)
        results = request.attempt.run(request) if request.attempt else request.run()
        with self._lock:
            self.batch.flush()
        if request.attempt and request.attempt.failure is not None:
            raise request.attempt.failure
        return results

    def _hook_delivery(self) -> set[Operation]:
        """Hook the readers of withheld leaves, and return those whose work can come afterwards."""
        # This comes before other callbacks, such as DDP's, look at the gradients.
        queue = functools.partial(torch_api.after_this_pass, self._deliver)
        for root in self.graph.roots:  # The engine skips those that lead to none of its inputs.
            self.handles.append(root.op.node.register_prehook(lambda _: queue()))
        if self.hooks.inside:  # `.grad` is left alone for as long as a hook can fail the pass.
            return set()
        walk, may_wait = self.walks[0], self.module_hook is None
        # The tables of notes' hooks would pile up on a graph that is kept.
        stacker = None if walk.copies or self.walks[1:] or self.request.keep_graph else walk.stacker
        withholds_all = len(self.withheld.routes) == len(self.graph.scan.leaves)
        after, bucket = self._after, self.delivery.most_leaves
        note: Any = stacker and stacker.arrived.__setitem__
        if note and self._on_cuda:
            note = functools.partial(self._in_stream_order, note)
        late: set[Operation] = set()
        noted: list[Operation] = []
        nodes: list[torch_api.Node] = []
        room = _UNCOUNTED_ROOM
        for op, leaves, can_wait, reads in self.withheld.readers:
            node, step = op.node, walk.plan.steps.get(op)
            stack = step and step.stack
            # A checkpoint gives each saved tensor out once, unless we get to it first.
            is_late = can_wait and may_wait and not torch_api.saves_through_hooks(node, reads)
            if is_late:
                late.add(op)
            noted += leaves
            # Unless its leaf is withheld, `.grad` may take over a gradient that is passed on.
            stays = is_late and stack and (withholds_all or stack.owns_gradient)
            fits = stays and room > 0 and len(noted) <= bucket
            if fits and stacker and (share := stacker.expect(op, step)):
                nodes.append(node)
                self._notes.append({0: functools.partial(note, op)})
                room -= share
                continue
            self.handles.append(node.register_hook(functools.partial(after, op, noted, is_late)))
            noted, room = [], _UNCOUNTED_ROOM if stack else room
        if nodes:
            torch_api.hook_outputs(nodes, self._notes)
        # The hook of a leaf that autograd serves itself may read the later layers' gradients too.
        for leaf in self.hooks.hooked_leaves.difference(self.withheld.routes):
            for reader, _ in self.graph.consumers[leaf]:
                self.handles.append(reader.node.register_hook(lambda *_: self._deliver()))
        return late

    def _hook_entry(self, walk: Walk, entry: Entry) -> None:
        if entry.consumer is None:
            walk.enter(entry, self.request.root_grad(entry.number, entry.edge))
            return
        hook = functools.partial(self._enter, walk, entry)
        if entry.consumer in self.withheld.calling:
            hook = _unrestricted(entry.consumer, hook)
        self.handles.append(entry.consumer.node.register_hook(hook))

    def _hold_arguments(self) -> None:
        """Keep what rules and the module hook may read, beyond the nodes that would release it."""
        ruled = [one for walk in self.walks for one in walk.plan.calls]
        hooked = list(self.module_hook.first_calls.values()) if self.module_hook else []
        if not ruled and not hooked:
            return
        outermost = [call for call in self.graph.calls if call.outermost]  # They hold spare ones.
        for call in (*hooked, *outermost, *(one.call for one in ruled if len(one.outputs) > 1)):
            call.record.pinned = True

    def _before_function(self, op: Operation, grads: Grads) -> None:
        """Take the forms of a Function's weights from its real run, if that can be."""
        walks = [walk for walk in self.walks if op in walk.plan.steps]
        if len(walks) == 1 and not (self.module_hook or self.hooks.inside):
            with self._lock:
                if capture := walks[0].capture_at(op, grads):
                    self._wrapped.append(op.node)
                    wrapper = functools.partial(self._captured, capture, grads)
                    torch_api.wrap_backward(op.node, wrapper)
                    return
        self._before(op, grads)

    def _captured(self, capture: contractions.Capture, grads: Grads, run: Callable[[], Any]) -> Any:
        with capture:
            results = run()
        notes = capture.op.node.metadata
        notes[contractions.CAPTURED] = capture
        try:
            self._before(capture.op, grads)
        finally:
            del notes[contractions.CAPTURED]
        return results

    def _before(self, op: Operation, grads: Grads) -> None:
        with self._lock:
            for walk in self.walks:
                if (step := walk.plan.steps.get(op)) is not None:
                    if step.stack:
                        torch_api.make_rereadable(op.node)
                    walk.visit(op, grads)
            if self.module_hook is not None:
                self.module_hook.done(op)
                self.module_hook.fire()

    def _after(
        self, op: Operation, leaves: list[Operation], late: bool, _: Any, grads: Grads
    ) -> None:
        with self._lock:
            for walk in self.walks:
                if late and op in walk.plan.steps:
                    walk.visit(op, grads)
            wants_all = self.delivery.wants_all(leaves)
        if wants_all or self.delivery.fill >= 1:
            self._deliver(wants_all)

    def _before_region(self, op: Operation, grads: Grads) -> None:
        """Have the node run our program. It omits the gradients that the walks are to supply."""
        walks = [walk for walk in self.walks if op in walk.plan.steps and not walk.plan.propagates]
        if self.request.attempt is not None:
            with self._lock:
                RegionRun(op, walks, [], False).ahead(grads)
            return
        edges = [(index, edge.op.rearranged_leaf) for index, edge in enumerate(op.inputs) if edge]
        returned = [index for index, leaf in edges if leaf not in self.withheld.routes]
        wants_totals = len(returned) < len(edges)
        with self._lock:
            self._runs[op] = RegionRun(op, walks, returned, wants_totals)
        torch_api.set_program(op.node, self._runs[op])

    def _after_region(self, op: Operation, *_: Any) -> None:
        if op in self._runs:
            with self._lock:
                self._runs[op].hand_over()

    def _in_stream_order(self, note: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            note(*arguments)

    def _enter(self, walk: Walk, entry: Entry, grads: Grads, _: Any) -> None:
        with self._lock:
            walk.enter(entry, grads[entry.number])

    def _deliver(self, everything: bool = True) -> None:
        with self._lock, torch.no_grad():
            if everything:
                self.batch.flush()
            roots, grads = self.delivery.take()
        if roots:  # Without the lock, which the thread of a leaf's device may be waiting for.
            torch_api.accumulate_within_pass(roots, grads)


def _unrestricted(op: Operation, hook: Any) -> Any:
    device = torch_api.output_metadata(op.node)[0].device
    return lambda *grads: torch_api.unrestricted(functools.partial(hook, *grads), device)


class _WithoutAutocast:
    """A lock for a pass that was started under autocast, which its hooks inherit."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._held = lock, []  # type: ignore[var-annotated]

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._lock)
            stack.enter_context(torch_api.without_autocast())
            self._held.append(stack.pop_all())

    def __exit__(self, *exception: object) -> None:
        self._held.pop().close()


class _Forgiving:
    """A lock that keeps an error in the work under it from the engine, and ends that work."""

    def __init__(self, lock: Any, attempt: Attempt, stop: Callable[[], None]) -> None:
        self._lock, self._attempt, self._stop = lock, attempt, weakref.WeakMethod(stop)

    def __enter__(self) -> None:
        self._lock.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._lock.__exit__(None, None, None)
        if not isinstance(error, Exception):
            return False
        self._attempt.failure = self._attempt.failure or error
        if stop := self._stop():
            stop()
        return True
