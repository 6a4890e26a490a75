"""One walk down the graph, which collects each parameter's uses and hands them over together."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bpext.core.derivatives.carry import carry
from bpext.core.engine.plan import Meeting, Plan, Site
from bpext.core.engine.sites import SiteRun
from bpext.core.forms import Dense, Form, add_uses
from bpext.core.forms.statistics import dense
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import memory
from bpext.core.samples.anchors import refuse_stray_gradient
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.sweep import Entry

if TYPE_CHECKING:
    from bpext.extensions.backprop_extension import BackpropExtension

#: Takes a leaf and its uses: forms, and whatever users' rules returned.
Sink = Callable[[Operation, list[Any]], None]
Grads = Sequence[Tensor | None]


class Walk:
    """Follows a `Plan`, driven by the real backward pass or ahead of it.

    A first-order walk reads the real gradients. Any other starts from seeds, and carries its
    quantity from tensor to tensor in the extension's `saved_quantities`.
    """

    def __init__(self, plan: Plan, extension: BackpropExtension, sink: Sink) -> None:
        self.plan, self.extension, self.sink = plan, extension, sink
        self.store = extension.saved_quantities
        self._waiting = dict(plan.arrivals)
        self._uses: dict[Operation, dict[int, list[Any]]] = {}
        self._site_grads: dict[Site, dict[Operation, Grads]] = {}

    def seed(self, edge: Edge, quantity: Any) -> None:
        """Add `quantity` to what has reached `edge`."""
        if edge.op in self.plan.steps:
            self.store.save_quantity(self.plan.graph.key(edge), quantity, self.accumulate)

    def accumulate(self, existing: Any, other: Any) -> Any:
        return self.extension.accumulate_backpropagated_quantities(existing, other)

    def run_ahead(self) -> None:
        """Walk the whole graph now, without the real gradients."""
        for op in self.plan.graph.order:
            if op in self.plan.steps:
                self.visit(op, [None] * len(op.shapes))

    def visit(self, op: Operation, grads: Grads) -> None:
        """Do the work at `op`, whose real gradients are `grads`."""
        plan = self.plan
        quantities = self.quantities(op, grads)
        for site in plan.sites.get(op, ()):
            self._reach_site(site, op, grads, quantities)
        if op in plan.meetings and op in plan.placement.packed:
            layouts, placed = plan.layouts(op), plan.placement.packed[op]
            cotangents = {
                slot: Cotangent(q[:, None], None)
                if layouts is None
                else Cotangent(q, layouts[slot])
                for slot, q in quantities.items()
                if slot in placed
            }
            for edge, form in _meet(op, plan.meetings[op], cotangents):
                self.arrive(edge, form)
        if op in plan.crossings and quantities:
            for index, quantity in self.cross(op, quantities, grads).items():
                target = op.inputs[index]
                assert target is not None
                self.seed(target, quantity)

    def quantities(self, op: Operation, grads: Grads) -> dict[int, Any]:
        """Take what has reached the outputs of `op`."""
        if not self.plan.propagates:
            return {
                slot: _strided(grad)[None] for slot, grad in enumerate(grads) if grad is not None
            }
        keys = (self.plan.graph.key(Edge(op, slot)) for slot in range(len(grads)))
        found = (self.store.retrieve_quantity(key, True) for key in keys)
        return {slot: quantity for slot, quantity in enumerate(found) if quantity is not None}

    def cross(self, op: Operation, quantities: dict[int, Any], grads: Grads) -> Mapping[int, Any]:
        """Backpropagate the quantities through an operation that no rule covers."""
        return self.extension.backpropagate_operation(op, quantities, self.plan.crossings[op])

    def for_rule(self, site: Site, quantity: Any) -> Any:
        """Put a quantity into the format that the extension's rules take."""
        return quantity

    def from_rule(self, site: Site, quantity: Any) -> Any:
        return quantity

    def _reach_site(
        self, site: Site, op: Operation, grads: Grads, quantities: dict[int, Any]
    ) -> None:
        seen = self._site_grads.setdefault(site, {})
        seen[op] = grads
        if any(output.edge.op not in seen for output in site.outputs.values()):
            return
        del self._site_grads[site]
        by_output = {
            i: seen[output.edge.op][output.edge.slot] for i, output in site.outputs.items()
        }
        SiteRun(self, site).run(by_output, quantities.get(site.output.edge.slot))

    def enter(self, entry: Entry, grad: Tensor | None) -> None:
        """Take a gradient from outside that goes into a shared tensor."""
        refuse_stray_gradient(self.plan.models, entry.edge, entry.layout, grad)
        if grad is None:
            self.arrive(entry.edge, None)
        else:
            self.arrive(entry.edge, Dense(Cotangent(grad[None], entry.layout).unpacked()))

    def arrive(self, edge: Edge, use: Any) -> None:
        """Count one contribution to a shared tensor; `None` if no gradient came."""
        work = [(edge, use)]
        while work:
            (op, slot), use = work.pop()
            if use is not None:
                self._uses.setdefault(op, {}).setdefault(slot, []).append(use)
            self._waiting[op] -= 1
            if self._waiting[op]:
                continue
            uses = self._uses.pop(op, {})
            if op.leaf is not None:
                self.sink(op, uses.get(0, []))
            else:
                forms = {slot: add_uses(parts) for slot, parts in uses.items()}
                work += _pass_shared(op, self.plan.meetings.get(op, []), forms)


def _strided(grad: Tensor) -> Tensor:
    return grad if grad.layout is torch.strided else grad.to_dense()


def _pass_shared(
    op: Operation, meetings: list[Meeting], forms: dict[int, Form]
) -> list[tuple[Edge, Form | None]]:
    if forms and meetings and (carried := carry(op, forms)) is not None:
        return [(meetings[0].edge, carried)]
    return _meet(op, meetings, {slot: Cotangent(dense(form), None) for slot, form in forms.items()})


def _meet(
    op: Operation, meetings: list[Meeting], cotangents: dict[int, Cotangent]
) -> list[tuple[Edge, Form | None]]:
    """The form of each shared input: by its rule, or else from the node itself."""
    if not cotangents:
        return [(meeting.edge, None) for meeting in meetings]
    forms: dict[int, Form] = {}
    memo: dict[str, Any] = {}
    for meeting in meetings:
        if meeting.rule and (form := meeting.rule.form(op, meeting.number, cotangents, memo)):
            forms[meeting.number] = form
    if split := {m.number: m.layout for m in meetings if m.layout and m.number not in forms}:
        grads = {slot: cotangent.tensor for slot, cotangent in cotangents.items()}
        for index, grad in nodes.pull_columns(op, grads, split).items():
            forms[index] = Dense(Cotangent(grad, split[index]).unpacked())
    if rest := [meeting.number for meeting in meetings if meeting.number not in forms]:
        forms |= _sample_by_sample(op, cotangents, rest)
    return [(meeting.edge, forms[meeting.number]) for meeting in meetings]


def _sample_by_sample(
    op: Operation, cotangents: dict[int, Cotangent], wanted: list[int]
) -> dict[int, Form]:
    first = next(iter(cotangents.values()))
    size = len(first.tensor), first.samples
    for index in wanted:
        edge = op.inputs[index]
        assert edge is not None
        needed = size[0] * size[1] * math.prod(edge.shape) * first.tensor.element_size()
        memory.require(needed, first.tensor.device, f"Running {op.label} for each sample")
    if first.layout is None:
        grads = {slot: cotangent.tensor.flatten(0, 1) for slot, cotangent in cotangents.items()}
        pulled = nodes.pull_columns(op, grads, wanted)
        return {index: Dense(grad.unflatten(0, size)) for index, grad in pulled.items()}
    rows = [
        nodes.pull_columns(op, {slot: c.only(sample) for slot, c in cotangents.items()}, wanted)
        for sample in range(first.samples)
    ]
    return {index: Dense(torch.stack([row[index] for row in rows], 1)) for index in wanted}
