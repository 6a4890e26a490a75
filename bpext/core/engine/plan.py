"""Decide, before a walk starts, what serves each use of each parameter."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bpext.core.derivatives.operations import Rule, find_rule
from bpext.core.graph.operations import Edge, Graph, Operation, Output, upstream
from bpext.core.recording.binding import argument_keys
from bpext.core.recording.calls import Argument, Call
from bpext.core.recording.kept import Hooked, Strong, is_ordinary
from bpext.core.recording.models import Models
from bpext.core.samples.layout import Layout, reshaped
from bpext.core.samples.sweep import Placement
from bpext.errors import SampleLayoutError, UnsupportedError


@dataclass(eq=False)
class Site:
    """A module call that a `ModuleExtension` serves.

    Attributes:
        layout: That of the first output that is reached, in the shape that the module returned.
        leaves: The parameters that the rule computes, by their `id`.
        inputs: The arguments that the rule backpropagates to.
    """

    call: Call
    rule: Any
    outputs: dict[int, Output]
    layout: Layout | None
    leaves: dict[int, Operation]
    inputs: list[tuple[Argument, Edge]] = field(default_factory=list)

    @functools.cached_property
    def output(self) -> Output:
        return self.outputs[min(self.outputs)]


class Meeting(NamedTuple):
    """An input of an operation that is shared, and so needs a gradient for each sample.

    Without a rule, it is split by `layout` if there is one, or else found by running the
    operation once for each sample.
    """

    number: int
    edge: Edge
    rule: Rule | None
    layout: Layout | None


class Plan:
    """The work of one walk.

    Args:
        models: The models, with their graph.
        placement: Where the samples lie.
        wanted: The leaves of the parameters that are to get results.
        rule_for: Gives the `ModuleExtension` for a call, if there is one.
        propagates: The walk carries its own quantity, and not the real gradient.
        generic: Uses that no `ModuleExtension` serves are served through autograd.
        from_losses: The rules of loss modules make the first quantity, in place of seeds.

    Attributes:
        crossings: The inputs to which each operation must pass the quantity on.
        arrivals: How many contributions each shared operation and each leaf waits for.
    """

    def __init__(
        self,
        models: Models,
        placement: Placement,
        wanted: Collection[Operation],
        rule_for: Callable[[Call], Any],
        propagates: bool,
        generic: bool = True,
        from_losses: bool = False,
    ) -> None:
        self.from_losses = from_losses
        self.models, self.graph, self.placement = models, models.graph, placement
        self.wanted, self.propagates, self.generic = wanted, propagates, generic
        self.sites: dict[Operation, list[Site]] = {}
        self.meetings: dict[Operation, list[Meeting]] = {}
        self.crossings: dict[Operation, list[int]] = {}
        self.arrivals: Counter[Operation] = Counter()
        self._served: set[tuple[Operation, Operation]] = set()
        self._crossed: set[tuple[Operation, Edge]] = set()
        sites = [
            site
            for call, outputs in self.graph.calls.items()
            if call.origin is not None
            and (rule := rule_for(call)) is not None
            and (site := self._site(call, rule, outputs)) is not None
        ]
        self._schedule(sites)
        self.leaves = [leaf for leaf in self.arrivals if leaf.leaf is not None]
        self.steps = {
            op
            for op in (*self.sites, *self.meetings, *self.crossings)
            if op in self.sites or op not in placement.shared
        }

    def _site(self, call: Call, rule: Any, outputs: dict[int, Output]) -> Site | None:
        module, graph = call.module, self.graph
        output = outputs[min(outputs)]
        layout = self.placement.layout(output.edge)
        if layout is not None and output.shape != output.edge.shape:
            layout = reshaped(layout, output.edge.shape, output.shape)
        site = Site(call, rule, outputs, layout, {})
        if rule.optional and not self._suits_stock_rule(site):
            return None
        region = graph.region(call)
        reads = [(op, e.op.rearranged_leaf) for op in region for e in op.inputs if e is not None]
        owned = {id(parameter) for parameter in rule.parameters_of(module)}
        fed = (graph.edge(argument.node, argument.slot) for argument in call.arguments)
        if any(
            edge and (leaf := edge.op.rearranged_leaf) and id(leaf.leaf) in owned for edge in fed
        ):
            return None  # As the module's input, a parameter has a use that its rule does not know.
        uses = [
            (op, leaf)
            for op, leaf in reads
            if leaf in self.wanted and leaf is not None and id(leaf.leaf) in owned and not op.source
        ]
        uses = [use for use in uses if use not in self._served]
        site.leaves = {id(leaf.leaf): leaf for _, leaf in uses}
        if site.leaves and not rule.optional and not self._suits_users_rule(site):
            return None
        self._served.update(uses)
        if self.propagates and rule.propagates:
            keys = argument_keys(call)
            keys = [key for key in keys if isinstance(key, int)] or keys[:1]
            for argument in call.arguments:
                edge = graph.edge(argument.node, argument.slot)
                if edge is None or argument.key not in keys or edge.op.rearranged_leaf:
                    continue
                if (
                    edge.op not in self.placement.shared
                    and (output.edge.op, edge) not in self._crossed
                ):
                    site.inputs.append((argument, edge))
            self._crossed.update((op, edge) for op in region for _, edge in site.inputs)
        return site

    def _suits_stock_rule(self, site: Site) -> bool:
        """Whether the call is the ordinary, batch-first one that a built-in rule describes."""
        call, module, output = site.call, site.call.module, site.output
        if not call.stock or call.args is None or call.autocast or not call.arguments:
            return False
        if site.layout is None or not site.layout.is_leading(output.shape):
            return False
        parameters = [p for p in module._parameters.values() if p is not None]
        if not parameters or not all(map(is_ordinary, parameters)):
            return False
        if module.training != call.training or not isinstance(call.args[0], Strong | Hooked):
            return False
        if isinstance(call.args[0], Strong) and call.args[0].get() is None:
            return False
        return bool(site.rule.derivatives.has_batch_axis(module, call.arguments[0].shape))

    def _suits_users_rule(self, site: Site) -> bool:
        """Raise unless the rule can be given the samples on axis 0, or autograd can step in."""
        models, layout, output = self.models, site.layout, site.output
        who = f"{site.rule.name}, the rule for {models.describe(site.call.module)},"
        if site.rule.gives_forms:
            return layout is not None and list(site.outputs) == [0]
        if output.edge.op not in self.placement:
            return False
        if layout is None or not layout.is_plain(output.shape):
            found = "no sample axis" if layout is None else f"a {layout.describe(output.shape)}"
            raise SampleLayoutError(
                f"{who} needs one row for each sample, but the module's output has {found}. "
                "Use `register_grad_sampler` or `register_derivatives`, which serve any layout."
            )
        ops = {output.edge.op for output in site.outputs.values()}
        if len(site.outputs) > 1 and (self.propagates or _one_feeds_another(self.graph, ops)):
            raise UnsupportedError(
                f"{who} cannot be told the gradients of the module's several outputs apart. "
                "Remove the rule, so that autograd serves the module."
            )
        return True

    def _schedule(self, sites: list[Site]) -> None:
        placement, live = self.placement, self._live(sites)
        for site in sites:
            site.inputs = [pair for pair in site.inputs if self._leads_on(pair[1], live)]
            if site.leaves or site.inputs:
                for op in {output.edge.op for output in site.outputs.values()}:
                    self.sites.setdefault(op, []).append(site)
                self.arrivals.update(site.leaves.values())
        self.entries = [e for e in placement.entries if e.edge.op in live and self.generic]
        self.arrivals.update(entry.edge.op for entry in self.entries)
        for op in self.graph.order:
            inputs = live.get(op, ())
            onward = [index for index, edge in inputs if edge.op not in placement.shared]
            # A user's extension starts at the losses, which lie above all that is placed.
            inside = op in placement.packed or (self.from_losses and op not in placement.shared)
            if onward and self.propagates and inside:
                self.crossings[op] = onward
            if self.generic and (op in placement.packed or op in self.arrivals):
                for index, edge in inputs:
                    if edge.op in placement.shared:
                        self.meetings.setdefault(op, []).append(self._meeting(op, index, edge))
                        self.arrivals[edge.op] += 1

    def _leads_on(self, edge: Edge, live: Container[Operation]) -> bool:
        """Without autograd's help, a rule backpropagates to whatever needs a gradient."""
        return edge.op in live or (not self.generic and edge.op in self.placement)

    def _live(self, sites: list[Site]) -> dict[Operation, list[tuple[int, Edge]]]:
        """The operations from which something wanted is reached, with the inputs that lead on."""
        shared = self.placement.shared
        at: dict[Operation, list[Site]] = {}
        for site in sites:
            at.setdefault(site.output.edge.op, []).append(site)
        live: dict[Operation, list[tuple[int, Edge]]] = {}
        for op in reversed(self.graph.order):
            inputs = [
                (index, edge)
                for index, edge in enumerate(op.inputs)
                if edge is not None
                and edge.op in live
                and (op, edge.op.rearranged_leaf) not in self._served
                and (op, edge) not in self._crossed
                and (op not in shared or edge.op in shared)
            ]
            serves = any(
                site.leaves or any(self._leads_on(edge, live) for _, edge in site.inputs)
                for site in at.get(op, ())
            )
            if inputs or serves or (self.generic and op in self.wanted and op in shared):
                live[op] = inputs
        return live

    def _meeting(self, op: Operation, index: int, edge: Edge) -> Meeting:
        layouts = self.layouts(op)
        if op.source:
            return Meeting(index, edge, None, None)
        handed = None if layouts is None else self.placement.handed[op][index]
        return Meeting(index, edge, find_rule(op, index, layouts), handed)

    def layouts(self, op: Operation) -> dict[int, Layout] | None:
        """The layouts of `op`'s outputs. A batch of one counts as shared: all rules suit that."""
        layouts = self.placement.packed.get(op)
        return None if layouts is None or next(iter(layouts.values())).samples == 1 else layouts

    def all_sites(self) -> list[Site]:
        return list(dict.fromkeys(site for sites in self.sites.values() for site in sites))

    def unserved_leaves(self) -> list[Operation]:
        """The wanted parameters with a use inside the model that no `ModuleExtension` serves."""
        used = {
            edge.op.rearranged_leaf
            for op in (*self.placement.packed, *self.placement.shared)
            for edge in op.inputs
            if edge and not op.source and (op, edge.op.rearranged_leaf) not in self._served
        }
        return [leaf for leaf in self.wanted if leaf in used]

    def has_users_rules(self) -> bool:
        return any(not site.rule.optional for site in self.all_sites())

    def needs_autograd(self) -> set[Operation]:
        """The leaves whose gradient autograd has to compute, because no form's total equals it."""
        found = {e.op for e in self.placement.left_out} | {entry.edge.op for entry in self.entries}
        for op, meetings in self.meetings.items():
            for meeting in meetings:
                if op.source:
                    # A cast rounds the gradient, and a copy may have been given a hook.
                    exact = op.kind not in ("ToCopy", "Clone", "Alias")
                else:
                    replaces = meeting.rule is not None and meeting.rule.replaces_autograd
                    exact = replaces and op in self.placement.packed
                if not exact:
                    found.add(meeting.edge.op)
        for site in self.all_sites():
            if not site.rule.optional or getattr(site.call.module, "sparse", False):
                found.update(site.leaves.values())
        return {op for op in upstream(found) if op.leaf is not None}


def _one_feeds_another(graph: Graph, ops: set[Operation]) -> bool:
    return any(len(ops & graph.leading_to([op])) > 1 for op in ops)
