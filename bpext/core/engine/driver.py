"""Attach a pass's walks to autograd's nodes, and run the engine."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.derivatives import contractions
from bpext.core.engine.delivery import Delivery, Withheld, is_visible
from bpext.core.engine.module_hook import ModuleHook
from bpext.core.engine.plan import Plan
from bpext.core.engine.regions import RegionRun
from bpext.core.engine.request import Attempt, Request
from bpext.core.engine.streams import StreamLock
from bpext.core.engine.users_hooks import HookWatch, UsersHooks
from bpext.core.engine.walk import Grads, Walk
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
    """

    def __init__(
        self,
        request: Request,
        graph: CallGraph,
        walks: Sequence[Walk],
        batch: Batch,
        module_hook: ModuleHook | None,
        hooks: UsersHooks,
        delivery: Delivery,
    ) -> None:
        self.graph, self.walks, self.batch, self.module_hook = graph, walks, batch, module_hook
        self.delivery, self.hooks = delivery, hooks
        for walk in walks:
            walk.copies = walk.plan.has_functions or hooks.inside or hooks.on_leaves
        self._keeps_graph = request.keep_graph
        self._late: set[Operation] = set()
        #: Where the work calls nodes for gradients that the running pass was told to skip.
        self._calling: set[Operation] = set()
        self._handles: list[Any] = []
        self._notes: list[dict[int, Any]] = []
        self._on_cuda = graph.survey.devices != {-1} and any(
            leaf.is_cuda for leaf in graph.scan.leaves.values()
        )
        # Autograd has one thread for each device.
        self._lock: Any = StreamLock() if self._on_cuda else threading.RLock()
        if request.autocast is not None:
            self._lock = _WithoutAutocast(self._lock)
        self._attempt = request.attempt
        if request.attempt is not None:
            self._lock = _Forgiving(self._lock, request.attempt, self.detach)
        self._wrapped: list[Any] = []
        self._runs: dict[Operation, RegionRun] = {}
        self._first_order = [walk for walk in walks if not walk.plan.propagates]
        self._regions = dict.fromkeys(op for walk in self._first_order for op in walk.plan.regions)
        for op in () if self._attempt else self._regions:  # These come before those that deliver.
            self._handles.append(op.node.register_hook(functools.partial(self._after_region, op)))

    def detach(self) -> None:
        torch_api.remove_hooks(self._handles)
        self._handles.clear()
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
                self._handles.append(edge.op.node.register_prehook(hook))

    def watch(
        self, plan: Plan, on_change: Callable[[Operation], None], at_leaves: bool
    ) -> HookWatch:
        """Find out whether a user's hook changes a gradient that the samples of `plan` share."""
        ops = self.graph.order if self.hooks.inside else self.hooks.editors
        watch = HookWatch(plan, [op for op in ops if at_leaves or op.leaf is None], on_change)
        self._handles += watch.handles
        return watch

    def withhold(
        self, supplier: Walk, plans: Sequence[Plan], targets: Collection[Operation]
    ) -> tuple[Delivery, tuple[GradientEdge, ...]]:
        """Spare autograd the gradients that `supplier` gives. Also returns the engine's inputs."""
        left = supplier.shortcut.left_to_autograd if supplier.shortcut else frozenset()

        def make() -> tuple[Withheld, list[Any]]:
            native = left.union(*(plan.needs_autograd() for plan in plans))
            leaves = [leaf for leaf in supplier.plan.leaves if leaf not in native]
            withheld = Withheld(self.graph, leaves, targets)
            return withheld, [
                (op, x, *_waiting(op, self.walks)) for op, x in withheld.readers.items()
            ]

        key = Withheld, supplier.plan, left, *plans, *[walk.plan for walk in self.walks]
        withheld, readers = self.graph.planned(key, make)
        if not withheld.routes:
            return self.delivery, ()
        watched = self.hooks.editors & withheld.routes.keys() if self.hooks.editors else None
        if watched:  # A hook may write into a gradient that autograd hands to other nodes too.
            withheld = Withheld(self.graph, withheld.routes.keys() - watched, targets)
        return self._attach(withheld, readers)

    def divert(
        self, leaves: Collection[Operation], plans: Sequence[Plan], targets: Collection[Operation]
    ) -> tuple[Delivery, tuple[GradientEdge, ...]]:
        """Keep autograd's gradient from these leaves, however they are used."""
        graph, hooked = self.graph, self.hooks.inside

        def make() -> tuple[Withheld, list[Any], set[Operation]]:
            visited: set[Any] = {root.op for root in graph.roots}
            calling: set[Any] = set()
            for plan in plans:
                shared = plan.layouts.shared
                if hooked:
                    visited.update(op for op in shared if not op.source or is_visible(graph, op))
                native = graph.leading_to(plan.needs_autograd(), shared)
                calling.update(op for x in native for op, _ in graph.consumers[x])
            for walk in self.walks:
                entries = walk.plan.entries
                visited.update(walk.plan.steps, *((x.consumer, x.edge.op) for x in entries))
                calling.update(op for op, step in walk.plan.steps.items() if step.calls)
            visited = {op for op in visited if op is not None and op.leaf is None}
            withheld = Withheld(graph, leaves, targets, visited)
            readers = [
                (op, own, *((False, None) if op in calling else _waiting(op, self.walks)))
                for op, own in withheld.readers.items()
            ]
            return withheld, readers, calling

        key = Driver.divert, hooked, *plans, *(x.plan for x in self.walks)
        withheld, readers, self._calling = graph.planned(key, make)
        return self._attach(withheld, readers)

    def _attach(
        self, withheld: Withheld, readers: list[Any]
    ) -> tuple[Delivery, tuple[GradientEdge, ...]]:
        self.delivery = Delivery(withheld, self.hooks.await_gradients)
        self._hook_readers(readers, len(withheld.routes) == len(self.graph.scan.leaves))
        if not withheld.routes:
            return self.delivery, ()
        # This comes before other callbacks, such as DDP's, look at the gradients.
        queue = functools.partial(torch_api.after_this_pass, self._deliver)
        for root in self.graph.roots:  # The engine skips those that lead to none of its inputs.
            self._handles.append(root.op.node.register_prehook(lambda _: queue()))
        return self.delivery, tuple([GradientEdge(op.node, 0) for op in withheld.inputs])

    def _hook_readers(self, readers: list[Any], withholds_all: bool) -> None:
        """Hook the operations that read withheld leaves, which come in the order of the pass."""
        walk, may_wait = self.walks[0], self.module_hook is None and not self.hooks.inside
        # The tables of notes' hooks would pile up on a graph that is kept.
        stacker = None if walk.copies or self.walks[1:] or self._keeps_graph else walk.stacker
        after, bucket = self._after, self.delivery.most_leaves
        note: Any = stacker and stacker.arrived.__setitem__
        if note and self._on_cuda:
            note = functools.partial(self._in_stream_order, note)
        noted: list[Operation] = []
        nodes: list[Any] = []
        room = _UNCOUNTED_ROOM
        for op, leaves, can_wait, reads in readers:
            node, step = op.node, walk.plan.steps.get(op)
            stack = step and step.stack
            # A checkpoint gives each saved tensor out once, unless we get to it first.
            late = can_wait and may_wait and not torch_api.saves_through_hooks(node, reads)
            if late:
                self._late.add(op)
            noted += leaves
            # Unless its leaf is withheld, `.grad` may take over a gradient that is passed on.
            stays = late and stack and (withholds_all or stack.owns_gradient)
            fits = stays and room > 0 and len(noted) <= bucket
            if fits and stacker and (share := stacker.expect(op, step)):
                nodes.append(node)
                self._notes.append({0: functools.partial(note, op)})
                room -= share
                continue
            self._handles.append(node.register_hook(functools.partial(after, op, noted, late)))
            noted, room = [], _UNCOUNTED_ROOM if stack else room
        if nodes:
            torch_api.hook_outputs(nodes, self._notes)

    def run(self, request: Request) -> Any:
        steps = set().union(*(walk.plan.steps for walk in self.walks))
        if self.module_hook is not None:
            steps |= self.module_hook.steps
        for op in steps - self._late - self._calling:
            before = self._before_function if op.kind == "Function" else self._before
            self._handles.append(op.node.register_prehook(functools.partial(before, op)))
        for op in steps & self._calling:
            hook = _unrestricted(op, functools.partial(self._before, op))
            self._handles.append(op.node.register_prehook(hook))
        for op in self._regions:  # After `_before`, in which a curvature runs its own program.
            hook = functools.partial(self._before_region, op)
            self._handles.append(op.node.register_prehook(hook))
        self._hold_arguments()
        with self._lock:
            for walk in self.walks:
                for entry in walk.plan.entries:
                    if entry.consumer is None:
                        walk.enter(entry, request.root_grad(entry.number, entry.edge))
                    else:
                        hook = functools.partial(self._enter, walk, entry)
                        if entry.consumer in self._calling:
                            hook = _unrestricted(entry.consumer, hook)
                        self._handles.append(entry.consumer.node.register_hook(hook))
        results = self._run_attempt(request) if request.attempt else request.run()
        with self._lock:
            self.batch.flush()
        if request.attempt and request.attempt.failure is not None:
            raise request.attempt.failure
        return results

    def _run_attempt(self, request: Request) -> Any:
        attempt: Any = request.attempt
        attempt.is_running = True
        attempt.results = request.run()
        attempt.is_running = False
        return attempt.results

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
        with self._lock:
            if capture := self._capture_for(op, grads):
                self._wrapped.append(op.node)
                torch_api.wrap_backward(op.node, functools.partial(self._captured, capture, grads))
                return
        self._before(op, grads)

    def _capture_for(self, op: Operation, grads: Grads) -> contractions.Capture | None:
        """Return what takes the forms of a Function's weights from its real run, if that can be."""
        walks = [walk for walk in self.walks if op in walk.plan.steps]
        if len(walks) != 1 or walks[0].plan.propagates or self.module_hook or self.hooks.inside:
            return None
        step, outputs = walks[0].plan.steps[op], walks[0].layouts_at(op)
        if (
            step.calls
            or not step.uses
            or not outputs
            or any(x.bound or x.layout for x in step.uses)
        ):
            return None
        given = {slot: layout for slot, layout in outputs.items() if grads[slot] is not None}
        return contractions.capture_for(op, given, [x.number for x in step.uses]) if given else None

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
        if wants_all or self.delivery.is_full():
            self._deliver(wants_all)

    def _before_region(self, op: Operation, grads: Grads) -> None:
        """Have the node run our program. It omits the gradients that the walks are to supply."""
        walks = [walk for walk in self._first_order if op in walk.plan.steps]
        if self._attempt is not None:
            with self._lock:
                given = {slot: grad for slot, grad in enumerate(grads) if grad is not None}
                RegionRun(op, walks, [], False).ahead(given)
            return
        awaited = self.delivery.awaited
        edges = [(index, edge.op.rearranged_leaf) for index, edge in enumerate(op.inputs) if edge]
        returned = [index for index, leaf in edges if leaf not in awaited]
        wants_totals = len(returned) < len(edges)
        with self._lock:
            self._runs[op] = RegionRun(op, walks, returned, wants_totals)
        torch_api.set_program(op.node, self._runs[op])

    def _after_region(self, op: Operation, *_: Any) -> None:
        with self._lock:
            self._runs[op].hand_over()

    def _in_stream_order(self, note: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            note(*arguments)

    def _enter(self, walk: Walk, entry: Entry, grads: Sequence[Tensor | None], _: Any) -> None:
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


def _waiting(op: Operation, walks: Sequence[Walk]) -> tuple[bool, tuple[str, ...] | None]:
    """Tell whether the work at `op` only reads its gradient and saved tensors, and which."""
    steps = [walk.plan.steps[op] for walk in walks if op in walk.plan.steps]
    bounds = [use.bound for step in steps for use in step.uses]
    is_region = any(op in walk.plan.layouts.regions for walk in walks)
    if is_region or any(step.calls or step.crossing for step in steps):
        return False, None
    if not all(bound and bound.replaces_autograd for bound in bounds):
        return False, None
    rows = [bound.rows for bound in bounds if bound]
    return True, None if None in rows else tuple(name for names in rows for name in names or ())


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
