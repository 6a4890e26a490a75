"""One walk down the graph, which collects each parameter's uses and hands them over together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.derivatives import contractions
from bpext.core.derivatives.carry import carry
from bpext.core.derivatives.families import OutputLayouts
from bpext.core.engine.address import Address
from bpext.core.engine.diagnostics import RAN_FOR_EACH_SAMPLE
from bpext.core.engine.plan import Plan, RuledCall, Step, Use
from bpext.core.engine.protocols import Extension
from bpext.core.engine.regions import RegionRun, Summaries
from bpext.core.engine.ruled_calls import RuleRun
from bpext.core.engine.stacking import Sink, Stacker, StackSink, StandIn
from bpext.core.forms import Dense, Form, add_uses
from bpext.core.forms.batching import Batch
from bpext.core.forms.statistics import dense
from bpext.core.forms.uses import Lone, side_by_side
from bpext.core.graph import nodes
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import memory
from bpext.core.samples.cotangent import Cotangent, separated
from bpext.core.samples.placing import refuse_stray_gradient
from bpext.core.samples.sweep import Entry

Grads = Sequence[Tensor | None]


class Shortcut(Protocol):
    """A way to serve the operations in `ways` without forms. `extensions.shortcut` has it."""

    ways: dict[Operation, Any]
    left_to_autograd: frozenset[Operation]

    def serve(self, op: Operation, grad: Tensor | None) -> bool: ...


class Walk:
    """The work of a `Plan` in one step, driven by the real backward pass or ahead of it.

    A first-order walk reads the real gradients. Any other starts from seeds, and carries its
    quantity from tensor to tensor in the extension's `saved_quantities`.

    Attributes:
        keeps_factors: The sink reads the factors of a form, and not only its statistics.
        copies: Users' code runs in the pass, and may write into a gradient or a saved tensor that
            a form still holds.
        summaries: Where a compiled region may hand statistics, and `stack_sink` small gradients.
    """

    keeps_factors = copies = False
    shortcut: Shortcut | None = None
    summaries: Summaries | None = None
    stack_sink: StackSink | None = None

    def __init__(self, plan: Plan, extension: Extension, sink: Sink) -> None:
        self.plan, self.extension, self.sink = plan, extension, sink
        self.store = extension.saved_quantities
        self._waiting = dict(plan.arrivals)
        self._uses: dict[Operation, dict[int, list[Any]]] = {}
        self._call_grads: dict[RuledCall, dict[Operation, Grads]] = {}
        self.stacker: Stacker | None = None

    @cached_property
    def _layouts(self) -> list[OutputLayouts]:
        return now(self.plan.layout_table)

    def let_stack(self, batch: Batch, sink: StackSink) -> None:
        """Let small operations wait in `batch`. Their parameters then go to this sink."""
        self.stack_sink = sink if batch.waits else None
        if batch.waits and self.plan.has_stacks:
            self.stacker = Stacker(self.plan, self._layouts, batch, sink, self.sink)

    def seed(self, edge: Edge, quantity: Any) -> None:
        """Add `quantity` to what has reached `edge`."""
        if edge.op in self.plan.steps:
            self.store.save_quantity(Address(self.plan.graph, edge), quantity, self.accumulate)

    def accumulate(self, existing: Any, other: Any) -> Any:
        return self.extension.accumulate_backpropagated_quantities(existing, other)

    def run_ahead(self) -> None:
        """Walk the whole graph now, without the real gradients."""
        for op, step in self.plan.steps.items():
            self.visit(op, [None] * len(step.outputs))

    def run_one_column(self, seeds: Mapping[Edge, Tensor]) -> None:
        """Run ahead for one column and no ruled call, with no axis of columns on the way.

        Most nodes can then be called just as autograd calls them.
        """
        save, take = self.store.save_quantity, self.store.retrieve_quantity
        for edge, seed in seeds.items():
            self.seed(edge, seed)
        with torch_api.own_recomputation():
            for op, step in self.plan.steps.items():
                grads = [take(key, True) for key in step.outputs]
                if op in self.plan.layouts.regions:
                    for index, pulled in self._through_region(op, step, grads).items():
                        save(Address(self.plan.graph, op.input(index)), pulled, torch.add)
                    continue
                if step.uses and not self._serves_without_forms(op, step, grads[0]):
                    self._serve(op, step, _as_columns(grads))
                if step.crossing is None or all([grad is None for grad in grads]):
                    continue
                wanted, targets, product, exact = step.crossing
                if product is not None:
                    save(targets[0], product(op, grads[0]), torch.add)
                    continue
                if exact:
                    results = nodes.pull_exactly(op, grads, wanted)
                else:
                    given = {slot: grad for slot, grad in enumerate(grads) if grad is not None}
                    results = nodes.pull(op, given, wanted)
                for index, target in zip(wanted, targets):
                    save(target, results[index], torch.add)

    def _through_region(self, op: Operation, step: Step, grads: Grads) -> dict[int, Tensor]:
        """Serve a compiled region for one column, and return that column at its inputs."""
        if all(grad is None for grad in grads):
            for use in step.uses:
                self.arrive(use.edge, None)
            return {}
        wanted = step.crossing.wanted if step.crossing else []
        results = RegionRun(op, [self], wanted, False).ahead(grads)
        return {index: nodes.fitted(results[index], op.input(index)) for index in wanted}

    def visit(self, op: Operation, grads: Grads) -> None:
        """Do the work at `op`, whose real gradients are `grads`."""
        step = self.plan.steps[op]
        if self._serves_without_forms(op, step, grads[0]):
            return
        if self.copies and (step.calls or (step.uses and not self.plan.propagates)):
            grads = list(map(_copy, grads))
        quantities = self.quantities(op, grads) if self.plan.propagates else _as_columns(grads)
        for ruled in step.calls:
            self._reach_call(ruled, op, grads, quantities)
        if op in self.plan.layouts.regions:
            # The real pass runs a region's program by itself. Any other walk has one column.
            if self.plan.propagates:
                column = [quantities[x][0] if x in quantities else None for x in range(len(grads))]
                for index, pulled in self._through_region(op, step, column).items():
                    self.seed(op.input(index), pulled[None])
            return
        if step.uses:
            self._serve(op, step, quantities)
        if step.crossing and quantities:
            for index, quantity in self.cross(op, quantities, grads).items():
                self.seed(op.input(index), quantity)

    def _serves_without_forms(self, op: Operation, step: Step, grad: Tensor | None) -> bool:
        """Leave the uses at `op` to the stacker or the shortcut, if either takes them."""
        stacker, shortcut = self.stacker, self.shortcut
        if step.stack and stacker and stacker.offer(op, step, grad, self.copies):
            return True
        return shortcut is not None and op in shortcut.ways and shortcut.serve(op, grad)

    def _serve(self, op: Operation, step: Step, quantities: dict[int, Any]) -> None:
        layouts = self._layouts[step.layouts]
        cotangents = {
            slot: Cotangent(one, layouts[slot]) if layouts else Cotangent(one[:, None], None)
            for slot, one in quantities.items()
            if slot in (layouts or self.plan.layouts.has_layout[op])
        }
        for use, form in zip(step.uses, _forms(self._reading(op), step.uses, cotangents)):
            self.arrive(use.edge, Lone(form, *step.owner) if step.owner and form else form)

    def capture_at(self, op: Operation, grads: Grads) -> contractions.Capture | None:
        """Return what takes all the forms at a Function from its real run, if anything can."""
        step = self.plan.steps[op]
        if self.plan.propagates or step.calls or any(use.bound or use.layout for use in step.uses):
            return None
        outputs = self._layouts[step.layouts] or {}
        given = {slot: layout for slot, layout in outputs.items() if grads[slot] is not None}
        wanted = [use.number for use in step.uses]
        return contractions.capture_for(op, given, wanted) if given else None

    def _reading(self, op: Operation) -> Any:
        """Return `op`, with copies of its saved tensors if users' code may write into them."""
        return StandIn(op, lambda name: _copy(op.tensor(name))) if self.copies else op

    def quantities(self, op: Operation, grads: Grads) -> dict[int, Any]:
        """Take what has reached the outputs of `op`."""
        found = (self.store.retrieve_quantity(key, True) for key in self.plan.steps[op].outputs)
        return {slot: quantity for slot, quantity in enumerate(found) if quantity is not None}

    def cross(self, op: Operation, quantities: dict[int, Any], grads: Grads) -> Mapping[int, Any]:
        """Backpropagate the quantities through an operation that no call's rule covers."""
        wanted, _, product, _ = self.plan.crossings[op]
        if product is not None:
            return {wanted[0]: product(op, quantities[0])}
        return self.extension.backpropagate_operation(op, quantities, wanted)

    def for_rule(self, ruled: RuledCall, quantity: Any) -> Any:
        """Put a quantity into the format that the extension's rules take."""
        return quantity

    def from_rule(self, ruled: RuledCall, quantity: Any) -> Any:
        """Undo `for_rule`."""
        return quantity

    def _reach_call(
        self, ruled: RuledCall, op: Operation, grads: Grads, quantities: dict[int, Any]
    ) -> None:
        seen = self._call_grads.setdefault(ruled, {})
        seen[op] = grads
        if any(output.edge.op not in seen for output in ruled.outputs.values()):
            return
        del self._call_grads[ruled]
        by_output = {i: seen[out.edge.op][out.edge.slot] for i, out in ruled.outputs.items()}
        RuleRun(self, ruled).run(by_output, quantities.get(ruled.output.edge.slot))

    def enter(self, entry: Entry, grad: Tensor | None) -> None:
        """Take a gradient from outside that goes into a shared tensor."""
        layout = now(entry.layout)
        if not layout.samples:
            self.arrive(entry.edge, Dense(entry.edge.zeros(1, 0)))
            return
        refuse_stray_gradient(self.plan.models, entry.edge, layout, grad)
        form = None if grad is None else Dense(separated(grad[None], layout))
        self.arrive(entry.edge, form)

    def arrive(self, edge: Edge, use: Any) -> None:
        """Count one contribution to a shared tensor; `None` if no gradient came."""
        op = edge.op
        if op.leaf is not None and self.plan.arrivals[op] == 1 and type(use) is not Lone:
            self.sink(op, [] if use is None else [_beside(op.leaf, use)])
            return
        work = [(edge, use)]
        while work:
            (op, slot), use = work.pop()
            if use is not None:
                self._uses.setdefault(op, {}).setdefault(slot, []).append(use)
            self._waiting[op] -= 1
            if self._waiting[op]:
                continue
            arrived = self._uses.pop(op, {}).items()
            uses = {slot: side_by_side(parts, self.keeps_factors) for slot, parts in arrived}
            if op.leaf is not None:
                self.sink(op, [_beside(op.leaf, use) for use in uses.get(0, ())])
            else:
                forms = {slot: add_uses(parts) for slot, parts in uses.items()}
                onward = self.plan.uses.get(op, [])
                passed = _pass_shared(self._reading(op), onward, forms)
                work += zip([use.edge for use in onward], passed)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _as_columns(grads: Grads) -> dict[int, Tensor]:
    return {
        slot: (grad if grad.layout is torch.strided else grad.to_dense()).unsqueeze(0)
        for slot, grad in enumerate(grads)
        if grad is not None
    }


def _beside(parameter: Tensor, use: Any) -> Any:
    """Move a form to its parameter, which may be used on another device than its own."""
    if isinstance(use, Form) and use.like.device != parameter.device:
        return Dense(dense(use).to(parameter.device))
    return use


def _pass_shared(op: Operation, uses: list[Use], forms: dict[int, Form]) -> Sequence[Form | None]:
    if forms and uses and (carried := carry(op, forms)) is not None:
        return [carried]
    return _forms(op, uses, {slot: Cotangent(dense(form), None) for slot, form in forms.items()})


def _forms(op: Operation, uses: list[Use], cotangents: dict[int, Cotangent]) -> list[Form | None]:
    """Make the form of each shared input: by its rule, or else from the node itself."""
    if not cotangents:
        return [None] * len(uses)
    memo: dict[str, Any] = {}
    forms = [use.bound and use.bound.form(op, use.number, cotangents, memo) for use in uses]
    if None not in forms:
        return forms
    missing = [use for use, form in zip(uses, forms) if form is None]
    found: dict[int, Form] = {}
    if split := {use.number: now(use.layout) for use in missing if use.layout}:
        grads = {slot: cotangent.tensor for slot, cotangent in cotangents.items()}
        for index, grad in nodes.pull_columns(op, grads, split).items():
            found[index] = Dense(Cotangent(grad, split[index]).unpacked())
    if rest := [use.number for use in missing if use.number not in found]:
        found |= contractions.forms_of(op, cotangents, rest)
    if rest := [use.number for use in missing if use.number not in found]:
        op.node.metadata[RAN_FOR_EACH_SAMPLE] = True
        found |= _sample_by_sample(op, cotangents, rest)
    return [form or found[use.number] for use, form in zip(uses, forms)]


def _sample_by_sample(
    op: Operation, cotangents: dict[int, Cotangent], wanted: list[int]
) -> dict[int, Form]:
    first = next(iter(cotangents.values()))
    size = len(first.tensor), first.samples
    for index in wanted:
        needed = math.prod((*size, *op.input(index).shape)) * first.tensor.element_size()
        memory.require(needed, first.tensor.device, f"Running {op.label} for each sample")
    if first.layout is None:
        grads = {slot: cotangent.tensor.flatten(0, 1) for slot, cotangent in cotangents.items()}
        pulled = nodes.pull_columns(op, grads, wanted)
        # A node may pass on autograd's own gradient, which can change while the form waits.
        own = {index: x.clone() if size[1] == 1 else x for index, x in pulled.items()}
        return {index: Dense(grad.unflatten(0, size)) for index, grad in own.items()}

    def run() -> dict[int, Tensor]:
        rows = [
            nodes.pull_columns(op, {slot: c.only(sample) for slot, c in cotangents.items()}, wanted)
            for sample in range(first.samples)
        ]
        return {index: torch.stack([row[index] for row in rows], 1) for index in wanted}

    return {index: Dense(values) for index, values in nodes.despite_nans(op, run).items()}
