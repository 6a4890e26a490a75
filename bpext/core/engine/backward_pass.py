"""One backward pass with extensions. It owns all their state, and ends it, errors or not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from bpext.core import torch_api
from bpext.core.engine import diagnostics, withholding
from bpext.core.engine.delivery import Delivery, Replacements, Routes
from bpext.core.engine.driver import Driver
from bpext.core.engine.module_hook import ModuleHook
from bpext.core.engine.plan import Plan
from bpext.core.engine.protocols import Extension, OperationRules, Traits
from bpext.core.engine.report import Report
from bpext.core.engine.request import Request
from bpext.core.engine.scope import Scope
from bpext.core.engine.shards import ShardedDelivery, Shards
from bpext.core.engine.users_hooks import HookWatch, UsersHooks
from bpext.core.engine.walk import Sink, Walk
from bpext.core.engine.withholding import Withheld
from bpext.core.forms.batching import Batch
from bpext.core.graph import functions
from bpext.core.graph.operations import Operation, node_and_slot
from bpext.core.kernels import memory
from bpext.core.recording.calls import Call
from bpext.core.recording.models import Models
from bpext.core.recording.records import CallRecord
from bpext.core.samples import empty
from bpext.core.samples.placing import place_samples
from bpext.core.samples.sweep import Layouts
from bpext.errors import (
    BpextError,
    GradientHookWarning,
    SampleLayoutError,
    SlowPathWarning,
    UnsupportedError,
    UsageError,
    listed,
    warn,
)

T = TypeVar("T")
_NO_DELIVERY = Delivery({})


class BackwardPass:
    """One run of autograd's engine with extensions. An extension's `start` is given it.

    Attributes:
        wanted: The leaves of the parameters that are to get results, with their names.
        compiled_leaves: Those of them that a compiled region uses.
        scope: The operations that lead to one.
        batch: Summarises forms, and lets small ones wait for each other.
        delivery: Takes the gradients that a walk computes in autograd's stead.
        retained: Calls whose arguments a result goes on reading after the pass.
        shared: Work that several extensions share, under keys of their choosing.
        shards: FSDP's groups, if the graph passes through any.
        runs_engine: A caller that wants no gradient lets its extension clear this. The walks, which
            must not read the real gradients, are then run ahead, and the gradients are `None`.
        lost_term_error: The class of the error for a term that `replace_grad` cannot serve.
        changed_by_hooks: The tensors without a sample axis whose gradient a hook has changed.
        returned: What `autograd.grad` returns, once the engine has run.
    """

    runs_engine = True
    lost_term_error: type[BpextError] = UnsupportedError

    def __init__(
        self,
        request: Request,
        models: Models,
        extensions: Sequence[Extension],
        extension_hook: Callable[[nn.Module], None] | None,
        debug: bool,
        shards: Shards | None = None,
    ) -> None:
        self.request, self.models, self.graph = request, models, models.graph
        self.extensions, self.extension_hook, self.debug = extensions, extension_hook, debug
        self.shards = shards
        self.shared: dict[Any, Any] = {}
        self.hooks = hooks = UsersHooks(self.graph)
        # A hook sees each result at once, and a differentiable one must not be a view of others.
        is_watched = extension_hook is not None or hooks.inside or hooks.on_leaves
        self.batch = Batch(waits=not (is_watched or request.create_graph or shards))
        self.delivery = _NO_DELIVERY
        self.retained: set[CallRecord] = set()
        self.report = Report([extension.savefield for extension in extensions])
        self.changed_by_hooks: list[Operation] = []
        self.returned: Sequence[torch.Tensor | None] = ()
        self._plans: list[Plan] = []
        self._walks: list[Walk] = []
        self._supplier: Walk | None = None
        self._endings: list[Callable[[], object]] = []
        self._unsettled: Counter[Operation] = Counter()
        self._warnings: dict[type[Warning], str] = {}
        self._warned: set[type[Warning]] = set()
        self._replacers = [extension for extension in extensions if extension.replace_grad]
        self._module_hook: ModuleHook | None = None
        self._driver: Driver | None = None
        edges = [self.graph.edge(*node_and_slot(x)) for x in request.inputs]
        targets = tuple(edge.op for edge in edges if edge) if edges else None
        self._scope = self.graph.planned(
            (Scope, targets, request.accumulate), lambda: Scope(models, targets, request.accumulate)
        )
        self.wanted, self.scope = self._scope.wanted, self._scope.operations
        self.compiled_leaves = self._scope.compiled_leaves

    # For extensions

    def planned(self, key: Hashable, make: Callable[[], T]) -> T:
        """Do work once that depends on the graph's structure and the request alone."""
        return self.graph.planned((self._scope, key), make)

    @property
    def layouts(self) -> Layouts:
        """Where the samples lie, according to the models' outputs."""
        return self.planned(Layouts, self._place)

    def _place(self) -> Layouts:
        if self._scope.is_empty:
            return empty.for_forms(self.models, self.wanted)
        return place_samples(self.graph, self.models, self.scope)

    def plan(
        self,
        rule_for: Callable[[Call], Any],
        operations: OperationRules | None,
        propagates: bool = False,
        layouts: Layouts | None = None,
        serves: Callable[[Call], bool] = lambda call: True,
        checked: bool = True,
        sizes_may_differ: bool = False,
    ) -> Plan:
        """Find or make a plan. Its warnings are given before the pass starts.

        Args:
            rule_for: Gives the rule for the class of a call's module.
            operations: As for `Plan`.
            propagates: As for `Plan`. The quantity is seeded where a `layouts` of its own
                begins, or else made by a loss's rule.
            layouts: By default that of the pass.
            serves: Which calls may have a rule. It must follow from the layouts.
            checked: Whether the samples must be independent, and of one number for a parameter.
            sizes_may_differ: Lifts the second demand.
        """

        def ruling(call: Call) -> Any:
            replaced = operations is not None and operations.replace_rule_for(call)
            return None if replaced else rule_for(call)

        def make() -> tuple[Plan, diagnostics.Findings]:
            placed = layouts or self.layouts
            if operations is None and self._scope.is_empty:
                placed = empty.for_rules(self.wanted, self.scope)
            plan = Plan(
                self.models,
                placed,
                self.wanted,
                lambda call: ruling(call) if serves(call) else None,
                operations,
                propagates,
                from_losses=propagates and layouts is None,
            )
            if not checked:
                return plan, diagnostics.Findings({}, {})
            return plan, diagnostics.examine(plan, sizes_may_differ)

        rules = map(ruling, self.graph.one_of_each_type)
        traits = tuple([None if rule is None else Traits.of(rule) for rule in rules])
        bound = None if operations is None else operations.key
        key = traits, bound, propagates, id(layouts), checked, sizes_may_differ
        plan, findings = self.planned(key, make)
        for category, message in findings.warnings.items():
            self.warn(category, message)
        if findings.functions:
            self.at_end(lambda: self._warn_of_functions(plan, findings.functions))
        self.report.planned_uses.append(findings.uses)
        self.report.batch_sizes.update(plan.batch_sizes())
        self.report.is_coupled |= plan.layouts.coupled is not None
        if checked:
            self._plans.append(plan)
        return plan

    def _warn_of_functions(self, plan: Plan, ops: Sequence[Operation]) -> None:
        if slow := [op for op in ops if diagnostics.RAN_FOR_EACH_SAMPLE in op.node.metadata]:
            self.warn(SlowPathWarning, diagnostics.slow_path_message(plan, slow))

    def follow(self, walk: Walk, gives_totals: bool = False) -> bool:
        """Let the real pass drive `walk`. Returns whether it is the one to supply `.grad`.

        That is the first one that `gives_totals`, unless an extension replaces the gradient.
        """
        self._walks.append(walk)
        supplies = gives_totals and self._supplier is None
        if supplies:
            self._supplier = walk
        return supplies and not self._replacers

    def expect(self, leaves: Collection[Operation]) -> None:
        """Announce results, each of which `settle` will declare final."""
        if self.extension_hook is not None:
            self._unsettled.update(leaves)
        if self.shards is not None:
            self.shards.expect(leaves)

    def settle(self, leaf: Operation) -> None:
        """Declare one of the results that were announced for a parameter final."""
        if self.extension_hook is not None:
            self._unsettled[leaf] -= 1
            if not self._unsettled[leaf] and self._module_hook is not None:
                self._module_hook.done(leaf)
        if self.shards is not None:
            self.shards.settle(leaf)

    def publish(self, extension: Extension, leaf: Operation, result: Any) -> None:
        """Put an extension's result on a parameter."""
        if self.debug:
            print(f"[bpext] {type(extension).__name__} has finished '{self.wanted[leaf]}'")
        setattr(leaf.leaf, extension.savefield, result)

    def publisher(self, extension: Extension, plan: Plan) -> Sink:
        """Make the sink for a walk whose rules return finished results."""

        def finish(leaf: Operation, uses: list[Any]) -> None:
            if uses:
                self.publish(extension, leaf, extension.merged(self.wanted[leaf], uses))
            self.settle(leaf)

        self.expect(plan.leaves)
        return finish

    def require_memory(self, extension: Extension, plan: Plan, copies: int) -> None:
        """Refuse now if `copies` tensors for each sample and parameter cannot fit."""
        chosen = extension.get_subsampling()
        sizes: dict[torch.device, list[int]] = {}
        for leaf in plan.leaves:
            samples = plan.layouts.batch_size(leaf) if chosen is None else len(chosen)
            sizes.setdefault(leaf.leaf.device, []).append(copies * samples * leaf.leaf.nbytes)
        for device, parts in sizes.items():
            largest = max(plan.leaves, key=lambda leaf: math.prod(leaf.leaf.shape))
            what = f"`{extension.savefield}`, most of all for '{self.wanted[largest]}',"
            # A hook can delete each result before the next is made.
            memory.require(max(parts) if self.extension_hook else sum(parts), device, what)

    def note(self, leaf: Operation, text: str) -> None:
        """Add a remark about a parameter to what `explain` shows."""
        self.report.notes.setdefault(id(leaf.leaf), []).append(text)

    def warn(self, category: type[Warning], message: str, replaces: bool = False) -> None:
        """Queue a warning. A pass gives the first of each category, unless one `replaces` it."""
        if replaces or category not in self._warnings:
            self._warnings[category] = message

    def at_end(self, action: Callable[[], object]) -> None:
        """Call `action` once the engine has returned without an error."""
        self._endings.append(action)

    def keep_graph(self) -> None:
        """Ask that nothing of the graph is freed, because a result goes on using it."""
        self.graph.outlives_pass = True

    # Running

    def run(self) -> Any:
        """Run the engine with the extensions, and return what it returns."""
        idle = memory.start_recycling()
        try:
            return self._run()
        except BaseException as error:
            for extension in self.extensions:
                extension.discard(self.models.parameters)
            memory.explain(error, "The backward pass with extensions")
            raise
        finally:
            self._release()
            memory.give_up(idle)

    def _run(self) -> Any:
        request, hooks = self.request, self.hooks
        if hooks.inside:
            functions.note_hooks(self.graph.scan.nodes)
        if self.wanted:
            self._start_extensions()
        if self._replacers and self._supplier is not None:
            self._check_replacement()
            self.report.replaced_grad = True
        self._give_warnings()
        if not self.runs_engine:
            for walk in self._walks:
                walk.run_ahead()
            self.batch.flush()
            return (None,) * len(request.inputs)
        if self.extension_hook is not None:
            executed = self.graph.leading_to(self._scope.targets or self.graph.order)
            self._module_hook = ModuleHook(
                self.extension_hook, self.models, executed, self._unsettled
            )
        results = self.returned = self._drive()
        for action in self._endings:
            action()
        if self._module_hook is not None:
            self._module_hook.finish()
        self._give_warnings()
        self.report.file(self.graph)
        return results[: len(request.inputs)] if self._scope.extra_inputs else results

    def _start_extensions(self) -> None:
        for extension in self.extensions:
            name = type(extension).__name__
            is_curvature = extension.expects_backpropagation_quantities()
            if is_curvature and self._scope.is_empty:
                raise SampleLayoutError(f"{name} got an empty batch. Skip it, or fill it.")
            if is_curvature and self.shards is not None:
                raise UnsupportedError(
                    f"{name} is not first-order: it reads weights that `fully_shard` has freed. "
                    "Use it on a model that is whole on each rank, as under DDP."
                )
            if self.compiled_leaves:
                extension.check_compiled_parts(self)
            extension.start(self)

    def _drive(self) -> Any:
        """Run the engine, for what the caller wants of it and the walks need."""
        request, graph, hooks, withheld = self.request, self.graph, self.hooks, self._withheld()
        edges = tuple([GradientEdge(op.node, 0) for op in withheld.inputs])
        inputs = edges or (*request.inputs, *(leaf.leaf for leaf in self._scope.extra_inputs))
        keeps_more = graph.outlives_pass and not request.keep_graph
        request = request._replace(keep_graph=request.keep_graph or keeps_more, inputs=inputs)
        delivery = self.delivery = self._delivery_for(withheld.routes)
        driver = self._driver = Driver(
            request, graph, self._walks, self.batch, self._module_hook, hooks, withheld, delivery
        )
        if hooks.inside or hooks.editors:
            driver.handles += self._watch_hooks()
        if self._plans:
            driver.guard(self.models, self.layouts)
        if self.shards is not None:
            self.shards.begin([walk.plan for walk in self._walks])
        with torch_api.despite_donation(graph.scan.nodes) if keeps_more else nullcontext():
            results = driver.run()
        return delivery.put_into(results, inputs) if isinstance(delivery, Replacements) else results

    def _delivery_for(self, routes: Routes) -> Delivery:
        if self.report.replaced_grad and not self.request.accumulate:
            return Replacements(dict.fromkeys(self.wanted, ()))
        if self.shards is not None:
            return ShardedDelivery(routes, self.shards)
        return Delivery(routes, self.hooks)

    def _withheld(self) -> Withheld:
        """Find the gradients that autograd is to leave out, since others reach `.grad`."""
        request, supplier, hooked = self.request, self._supplier, self.hooks.inside
        if supplier is None or not request.accumulate:
            return Withheld({})
        plans, targets = tuple([walk.plan for walk in self._walks]), self._scope.targets
        if self._replacers:
            return self.planned(
                (Withheld, plans, hooked),
                lambda: withholding.replaced(self.wanted, plans, hooked, targets),
            )
        # A hook on a node, or on a view of a weight, is to see the gradient that autograd makes.
        if hooked or request.create_graph or request.attempt is not None:
            return Withheld({})
        # One on a leaf may write into a gradient that autograd hands to other nodes too.
        kept = frozenset(self.hooks.editors)
        if supplier.shortcut is not None:
            kept |= supplier.shortcut.left_to_autograd
        return self.planned(
            (Withheld, plans, supplier.plan, kept),
            lambda: withholding.supplied(supplier.plan, plans, kept, targets),
        )

    def _watch_hooks(self) -> list[RemovableHandle]:
        """Report a hook whose change the results miss: an error if `.grad` would miss it too."""
        plan = next((plan for plan in self._plans if not plan.propagates), None)
        if plan is None:
            return []
        changed, replaces = self.changed_by_hooks, self.report.replaced_grad

        def message(consequence: str) -> str:
            names = listed(diagnostics.names_below(plan, changed))
            return (
                f"A hook has changed the gradient of {names}, or of a tensor on the way that has "
                f"no sample axis. {consequence} Hook an activation, or put the change into an "
                "autograd Function, to have it count."
            )

        def note_change(op: Operation) -> None:
            changed.append(op)
            if replaces:
                raise self.lost_term_error(message("`replace_grad` would drop the change."))

        def finish() -> None:
            if changed:
                self.warn(GradientHookWarning, message("The results leave the change out."))

        self.at_end(finish)
        ops = self.scope if self.hooks.inside else self.scope & self.hooks.editors
        if replaces:  # The hooks of a leaf act on what replaces its gradient.
            ops = {op for op in ops if op.leaf is None}
        return HookWatch(plan, ops, note_change).handles

    def _check_replacement(self) -> None:
        """Raise if `replace_grad` cannot serve, or would drop a term or leave one unclipped."""
        if len(self._replacers) > 1:
            raise UsageError("Two extensions have `replace_grad` set. Give each its own pass.")
        if self.request.accumulate and self.request.create_graph:
            raise UnsupportedError(
                "`replace_grad` cannot leave a differentiable `.grad`. Drop create_graph=True, or "
                "call `torch.autograd.grad`, which returns the sums."
            )
        for plan in self._plans:
            if plan.propagates or not plan.layouts.left_out:
                continue
            if names := diagnostics.names_below(plan, [x.op for x in plan.layouts.left_out]):
                raise self.lost_term_error(
                    "A gradient that belongs to no sample, such as that of a weight penalty, "
                    f"reaches {listed(names)}, and `replace_grad` would drop it from `.grad`. "
                    "Backpropagate that term outside the block, or use the optimiser's "
                    "`weight_decay`."
                )
        leaves, asked = self.graph.scan.leaves, self._scope.targets
        if len(leaves) == len(self.models.names):
            return
        for place, leaf in leaves.items():
            op = self.graph.operations[place]
            is_stranger = isinstance(leaf, nn.Parameter) and op not in self.models.names
            if is_stranger and (op in asked or not self.request.inputs):
                raise self.lost_term_error(
                    f"A parameter of shape {list(leaf.shape)} belongs to no extended model, so its "
                    "gradient cannot be clipped and replaced. Make it a part of the model, freeze "
                    "it, or leave it out with `backward(inputs=...)`."
                )

    def _give_warnings(self) -> None:
        for category, message in self._warnings.items():
            if category not in self._warned:
                self._warned.add(category)
                warn(category, message)

    def _release(self) -> None:
        if self._driver is not None:
            self._driver.detach()
        for extension in self.extensions:
            extension.saved_quantities.clear()
        request, outlives = self.request, self.graph.outlives_pass
        for record in self.graph.survey.records:
            if record.arguments is None and not (record.pinned or record.outermost):
                continue
            # A partial pass may leave the graph of the call for another one to go through.
            done = record.pinned or record.borrowed or (outlives and not request.inputs)
            record.pinned = False
            if done and not request.keep_graph and record not in self.retained:
                record.release()
        # Walks and closures refer back to this object. No tensor may wait for the cycle collector.
        for holder in (self._walks, self._plans, self._endings, self.shared, self.batch):
            holder.clear()
        self._module_hook = self._driver = self._supplier = None
        self.delivery, self.returned = _NO_DELIVERY, ()
