"""One backward pass with extensions. It owns all their state, and ends it, errors or not."""

from __future__ import annotations

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.engine import diagnostics
from bpext.core.engine.module_hook import ModuleHook
from bpext.core.engine.plan import Plan
from bpext.core.engine.request import Request, Withheld
from bpext.core.engine.walk import Sink, Walk
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, node_and_slot, upstream
from bpext.core.kernels import memory
from bpext.core.recording.calls import Call
from bpext.core.recording.models import Models
from bpext.core.samples.anchors import place_samples, refuse_stray_gradient
from bpext.core.samples.layout import Layout
from bpext.core.samples.sweep import Entry, Placement
from bpext.errors import warn

if TYPE_CHECKING:
    from bpext.extensions.backprop_extension import BackpropExtension


class BackwardPass:
    """What an extension's `start` is given.

    Attributes:
        wanted: The leaves of the parameters that are to get results, with their names.
        withheld: The gradients that a walk computes in autograd's stead.
        retained: Calls whose arguments a result goes on reading after the pass.
        shared: Work that several extensions share, under keys of their choosing.
    """

    def __init__(
        self,
        request: Request,
        models: Models,
        extensions: Sequence[BackpropExtension],
        extension_hook: Callable[[nn.Module], None] | None,
        debug: bool,
    ) -> None:
        self.request, self.models, self.graph = request, models, models.graph
        self.extensions, self.debug = extensions, debug
        self._extension_hook = extension_hook
        self.shared: dict[Any, Any] = {}
        self.withheld = Withheld()
        self.retained: set[Call] = set()
        self.record = diagnostics.new_record(request.accumulate)
        self._plans: list[Plan] = []
        self._walks: list[Walk] = []
        self._fusing: Plan | None = None
        self._endings: list[Callable[[], None]] = []
        self._unsettled: Counter[Operation] = Counter()
        self._warnings: dict[type[Warning], str] = {}
        self._keep_graph = request.keep_graph
        self._module_hook: ModuleHook | None = None
        self._lock = threading.RLock()  # Autograd has one thread for each device.
        self._extra_inputs: list[Operation] = []
        targets = [self.graph.by_node.get(node_and_slot(x)[0]) for x in request.inputs]
        self._targets = {op for op in targets if op is not None}
        self.wanted = self._choose_parameters()

    def _choose_parameters(self) -> dict[Operation, str]:
        names = self.models.names
        if not self.request.inputs:
            return names
        asked = {leaf: name for leaf, name in names.items() if leaf in self._targets}
        if asked or self.request.accumulate:
            return asked
        # `autograd.grad(loss, x)` serves the parameters that it passes on its way, as in BackPACK.
        passed = self.graph.leading_to(
            consumer for target in self._targets for consumer, _ in self.graph.consumers[target]
        )
        bypassed = [op for op in self.graph.order if op not in passed and not op.rearranged_leaf]
        on_data = [op for op in bypassed if op.kind in kinds.LAYERS or op in self._targets]
        missed = upstream(on_data)
        self._extra_inputs = [leaf for leaf in names if leaf not in missed]
        return {leaf: names[leaf] for leaf in self._extra_inputs}

    # For extensions

    @functools.cached_property
    def scope(self) -> set[Operation]:
        """The operations that lead to a wanted parameter."""
        return self.graph.leading_to(self.wanted)

    @functools.cached_property
    def placement(self) -> Placement:
        """Where the samples lie, according to the models' outputs."""
        return place_samples(self.graph, self.models, self.scope)

    def plan(
        self,
        rule_for: Callable[[Call], Any],
        placement: Placement | None = None,
        propagates: bool = False,
        generic: bool = True,
    ) -> Plan:
        """Make a plan, and check it. Its warnings are given before the pass starts.

        A quantity is seeded where a `placement` of its own begins, or else made by a loss's rule.
        """
        from_losses, placement = propagates and placement is None, placement or self.placement
        plan = Plan(self.models, placement, self.wanted, rule_for, propagates, generic, from_losses)
        diagnostics.check_batch_sizes(plan)
        for category, message in diagnostics.warnings_for(plan):
            self.warn(category, message)
        self.record.uses.update(diagnostics.uses_of(plan))
        self._plans.append(plan)
        return plan

    def follow(self, walk: Walk, gives_totals: bool = False) -> None:
        """Let the real pass drive `walk`. With `gives_totals` it can supply `.grad` as well."""
        self._walks.append(walk)
        if gives_totals and self._fusing is None:
            self._fusing = walk.plan

    def expect(self, leaves: Iterable[Operation]) -> None:
        """Announce results, each of which `settle` will declare final."""
        self._unsettled.update(leaves)

    def settle(self, leaf: Operation) -> None:
        self._unsettled[leaf] -= 1
        if not self._unsettled[leaf] and self._module_hook is not None:
            self._module_hook.done(leaf)

    def publish(self, extension: BackpropExtension, leaf: Operation, result: Any) -> None:
        if self.debug:
            print(f"[bpext] {type(extension).__name__} has finished '{self.wanted[leaf]}'")
        setattr(leaf.leaf, extension.savefield, result)

    def publisher(self, extension: BackpropExtension, plan: Plan) -> Sink:
        """The sink for a walk whose rules return finished results."""

        def finish(leaf: Operation, uses: list[Any]) -> None:
            if uses:
                self.publish(extension, leaf, extension.merged(self.wanted[leaf], uses))
            self.settle(leaf)

        self.expect(plan.leaves)
        return finish

    def require_memory(self, extension: BackpropExtension, plan: Plan, copies: int) -> None:
        """Refuse now if `copies` tensors for each sample and parameter cannot fit."""
        chosen = extension.get_subsampling()
        sizes: dict[torch.device, list[int]] = {}
        for leaf in plan.leaves:
            assert leaf.leaf is not None
            samples = max(plan.placement.shared[leaf]) if chosen is None else len(chosen)
            sizes.setdefault(leaf.leaf.device, []).append(copies * samples * leaf.leaf.nbytes)
        largest = max(plan.leaves, key=lambda leaf: math.prod(leaf.shapes[0]), default=None)
        for device, parts in sizes.items():
            assert largest is not None
            what = f"`{extension.savefield}`, most of all for '{self.wanted[largest]}',"
            # A hook can delete each result before the next is made.
            memory.require(max(parts) if self._extension_hook else sum(parts), device, what)

    def note(self, leaf: Operation, text: str) -> None:
        """Add a remark about a parameter to what `explain` shows."""
        self.record.notes.setdefault(id(leaf.leaf), []).append(text)

    def warn(self, category: type[Warning], message: str) -> None:
        self._warnings.setdefault(category, message)

    def at_end(self, action: Callable[[], None]) -> None:
        self._endings.append(action)

    def keep_graph(self) -> None:
        """Ask that autograd frees nothing, because a result goes on using the graph."""
        self._keep_graph = True

    # Running

    def run(self) -> Any:
        """Run the engine with the extensions, and return what it returns."""
        self._remove_results()
        with ExitStack() as cleanup:
            cleanup.enter_context(memory.recycling())
            cleanup.callback(self._release)
            cleanup.enter_context(torch_api.one_recomputation(fresh=True))
            try:
                return self._run(cleanup)
            except BaseException:
                self._remove_results()
                raise

    def _run(self, cleanup: ExitStack) -> Any:
        request = self.request
        with self._own_work():
            for extension in self.extensions if self.wanted else ():
                extension.start(self)
        self._give_warnings()
        self._choose_withheld()
        self._install_hooks(cleanup)
        results = self._run_engine(cleanup)
        with self._own_work():
            for action in self._endings:
                action()
            if self._module_hook is not None:
                self._module_hook.finish()
        self._give_warnings()
        for root in self.models.roots:
            diagnostics.records[root] = self.record
        return results[: len(request.inputs)] if self._extra_inputs else results

    def _own_work(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(torch.set_grad_enabled(self.request.create_graph))
        stack.enter_context(torch_api.without_autocast())
        return stack

    def _give_warnings(self) -> None:
        for category, message in self._warnings.items():
            if message:
                self._warnings[category] = ""
                warn(category, message)

    def _choose_withheld(self) -> None:
        if self._fusing is None or not self.request.accumulate or self.request.create_graph:
            return
        native = set().union(*(plan.needs_autograd() for plan in self._plans))
        # Half precision is summed differently by autograd, and `.grad` must not change.
        full = (torch.float32, torch.float64)
        self.withheld.leaves = {
            leaf
            for leaf in self._fusing.leaves
            if leaf not in native and Edge(leaf, 0).dtype in full
        }

    def _install_hooks(self, cleanup: ExitStack) -> None:
        steps = set().union(*(walk.plan.steps for walk in self._walks))
        if self._extension_hook is not None:
            executed = self.graph.leading_to(self._targets or self.graph.order)
            self._module_hook = ModuleHook(
                self._extension_hook, self.models, executed, self._unsettled
            )
            steps |= self._module_hook.steps
        pinned = [
            s.call for walk in self._walks for s in walk.plan.all_sites() if len(s.outputs) > 1
        ]
        for call in [
            *pinned,
            *(self._module_hook.first_calls.values() if self._module_hook else ()),
        ]:
            call.pinned = True
        for edge, layout in self.placement.frontier.items() if self._plans else ():
            if layout.has_gaps():
                guard = functools.partial(self._guard, edge, layout)
                cleanup.callback(edge.op.node.register_prehook(guard).remove)
        for op in steps:
            cleanup.callback(op.node.register_prehook(functools.partial(self._reach, op)).remove)
        for walk in self._walks:
            for entry in walk.plan.entries:
                if entry.consumer is None:
                    with self._own_work():
                        walk.enter(entry, self.request.root_grad(entry.number, entry.edge))
                else:
                    hook = functools.partial(self._enter, walk, entry)
                    cleanup.callback(entry.consumer.node.register_hook(hook).remove)

    def _guard(self, edge: Edge, layout: Layout, grads: Sequence[Tensor | None]) -> None:
        refuse_stray_gradient(self.models, edge, layout, grads[edge.slot])

    def _reach(self, op: Operation, grads: Sequence[Tensor | None]) -> None:
        with self._lock, torch_api.without_autocast():
            for walk in self._walks:
                if op in walk.plan.steps:
                    walk.visit(op, grads)
            if self._module_hook is not None:
                self._module_hook.done(op)
                self._module_hook.fire()

    def _enter(self, walk: Walk, entry: Entry, grads: Sequence[Tensor | None], _: Any) -> None:
        with self._lock, torch_api.without_autocast():
            walk.enter(entry, grads[entry.number])

    def _run_engine(self, cleanup: ExitStack) -> Any:
        request, graph = self.request, self.graph
        extra = tuple(leaf.leaf for leaf in self._extra_inputs)
        request = request._replace(keep_graph=self._keep_graph, inputs=(*request.inputs, *extra))
        if self.withheld.leaves:
            sinks = self._targets or [op for op in graph.order if not any(op.inputs)]
            request = request._replace(inputs=self.withheld.other_inputs(graph, sinks))
            self.withheld.deliver_with(graph.roots[0].op.node, cleanup)
        return request.run()

    def _remove_results(self) -> None:
        for extension in self.extensions:
            extension.discard(self.models.parameters)

    def _release(self) -> None:
        for extension in self.extensions:
            extension.saved_quantities.clear()
        for call in self.graph.calls:
            kept_for_us = call.pinned or (self._keep_graph and not self.request.inputs)
            call.pinned = False
            if kept_for_us and not self.request.keep_graph and call not in self.retained:
                call.release()
        # Walks and closures refer back to this object. No tensor may wait for the cycle collector.
        for holder in (self._walks, self._plans, self._endings, self.shared, self.withheld.totals):
            holder.clear()
        self._module_hook = self._fusing = None
