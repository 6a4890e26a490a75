"""Decide, once for a graph's structure, what serves each use of each parameter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.compiled.region import BIAS, LOOSE
from bpext.core.derivatives.families import Bound, OutputLayouts, past_copies
from bpext.core.engine.address import Address
from bpext.core.engine.protocols import OperationRules, Traits
from bpext.core.graph import functions, kinds, nodes
from bpext.core.graph.operations import Edge, Graph, Operation, upstream
from bpext.core.recording.binding import argument_keys
from bpext.core.recording.calls import Call, Output
from bpext.core.recording.kept import is_ordinary
from bpext.core.recording.models import Models
from bpext.core.samples.layout import Layout, reshaped
from bpext.core.samples.sweep import Layouts
from bpext.errors import SampleLayoutError, UnsupportedError

# Their rules keep a structure that is lost if one sample is served by itself.
_SERVED_AS_BATCH = ("MkldnnRnnLayer", "CudnnRnn", "EmbeddingBag")
_MAKE_GRADIENTS = (
    kinds.NORMS
    | kinds.SPLITS
    | {"Addmm", "Convolution", "Gelu", "Mm", "Mul", "Pow", "Relu", "Silu", "Tanh", "Unbind"}
)


@dataclass(eq=False)
class RuledCall:
    """A module call for which a `ModuleExtension` is run, with `module.input0` and the like.

    Attributes:
        layout: That of the first output that is reached, in the shape that the module returned.
        leaves: The parameters that the rule computes.
        inputs: The key and the edge of the arguments that the rule backpropagates to.
    """

    call: Call
    rule: Traits
    outputs: dict[int, Output]
    layout: Layout | None
    leaves: list[Operation] = field(default_factory=list)
    inputs: list[tuple[int | str, Edge]] = field(default_factory=list)

    @property
    def output(self) -> Output:
        return self.outputs[min(self.outputs)]


class Use(NamedTuple):
    """An input of an operation that is shared, and so needs a gradient for each sample.

    Without a rule, it is split by `layout` if there is one, or else found by running the
    operation once for each sample.

    Attributes:
        number: The index of the input.
        edge: Where its form goes: the input, or the parameter that this is a copy of.
        rule: The name of the rule that is `bound`.
    """

    number: int
    edge: Edge
    bound: Bound | None = None
    rule: str = ""
    layout: Layout | None = None


class Crossing(NamedTuple):
    """The way of a quantity through an operation to some of its inputs.

    Attributes:
        product: The layer's own way to its one input, if it has one.
        exact: The node's results can be passed on as they are.
    """

    wanted: list[int]
    targets: list[Address]
    product: nodes.InputProduct | None
    exact: bool


class Stack(NamedTuple):
    """An operation's part in a group of equal ones.

    Attributes:
        names: Those of the saved tensors that their rules read, and `readers` what reads each.
        owns_gradient: The tensor that arrives as its gradient goes nowhere else.
        leaves: That of each use.
    """

    group: int
    names: tuple[str, ...]
    readers: list[Callable[[Any], Tensor]]
    owns_gradient: bool
    leaves: tuple[Operation, ...]


class Step(NamedTuple):
    """The work at one operation.

    Attributes:
        layouts: The place of its outputs' layouts in the plan's table.
        owner: The sample that they all belong to, and the batch size, if it is served by itself.
        outputs: Where the quantities for its outputs are saved.
        stack: How it can be served together with others.
    """

    calls: list[RuledCall]
    uses: list[Use]
    layouts: int
    owner: tuple[int, int] | None
    crossing: Crossing | None
    outputs: list[Address]
    stack: Stack | None = None


class Plan:
    """The work of one walk. It holds no tensor, node or module, and its sizes are symbols.

    Args:
        models: The models, with their graph.
        layouts: Where the samples lie.
        wanted: The leaves of the parameters that are to get results.
        rule_for: Gives the `ModuleExtension` to run for a call, if there is one.
        operations: The rules for all other uses, where autograd serves what they do not. With
            `None`, those uses are not served.
        propagates: The walk carries its own quantity, and not the real gradient.
        from_losses: The rules of loss modules make the first quantity, in place of seeds.

    Attributes:
        arrivals: How many contributions each shared operation and each leaf waits for.
        steps: In the order of the graph.
    """

    def __init__(
        self,
        models: Models,
        layouts: Layouts,
        wanted: Collection[Operation],
        rule_for: Callable[[Call], Any],
        operations: OperationRules | None,
        propagates: bool,
        from_losses: bool = False,
    ) -> None:
        self.models, self.graph, self.layouts = models, models.graph, layouts
        self.wanted, self.propagates, self.from_losses = wanted, propagates, from_losses
        self.generic = operations is not None
        self.uses: dict[Operation, list[Use]] = {}
        self.crossings: dict[Operation, Crossing] = {}
        self.arrivals: Counter[Operation] = Counter()
        self._served: set[tuple[Operation, Operation]] = set()
        self._crossed: set[tuple[Operation, Edge]] = set()
        self.calls = [
            ruled
            for call, outputs in self.graph.calls.items()
            if call.model_call is not None
            and (rule := rule_for(call)) is not None
            and (ruled := self._ruled(call, rule, outputs)) is not None
        ]
        self._schedule(operations)
        self.leaves = [leaf for leaf in self.arrivals if leaf.leaf is not None]
        sizes = {layouts.shared[leaf][-1]: leaf for leaf in self.leaves if leaf in layouts}
        #: A leaf for each batch size.
        self.representatives = list(sizes.values())
        self.layout_table: list[OutputLayouts] = []
        self.steps = self._steps()
        self._number_stacks()
        self.has_stacks = any(step.stack for step in self.steps.values())
        unknown = [op for op in self.graph.order if op not in layouts.regions]
        self.has_functions = any(map(functions.is_users, unknown))
        #: The compiled regions that a program of our own serves.
        self.regions = [op for op in layouts.regions if op in self.steps]

    def _ruled(self, call: Call, rule: Any, outputs: dict[int, Output]) -> RuledCall | None:
        graph, output = self.graph, outputs[min(outputs)]
        layout = self.layouts.layout(output.edge)
        if layout is not None and output.shape != output.edge.shape:
            layout = reshaped(layout, output.edge.shape, output.shape)
        if layout is not None and layout.samples == 1 and not layout.is_plain(output.shape):
            layout = _lone_sample(call, output.shape, layout, rule)
        ruled, arguments = RuledCall(call, Traits.of(rule), outputs, layout), graph.arguments(call)
        if rule.optional and not self._suits_stock_rule(ruled, rule):
            return None
        region = graph.ordered(graph.region(call))
        reads = [(op, e.op.rearranged_leaf) for op in region for e in op.inputs if e is not None]
        owned = set(map(graph.leaf_of, rule.parameters_of(call.module))) - {None}
        if any(one.edge and one.edge.op.rearranged_leaf in owned for one in arguments):
            return None  # As the module's input, a parameter has a use that its rule does not know.
        uses = [(op, leaf) for op, leaf in reads if leaf and leaf in owned and not op.source]
        uses = [use for use in uses if use[1] in self.wanted and use not in self._served]
        ruled.leaves = list(dict.fromkeys(leaf for _, leaf in uses))
        if ruled.leaves and not rule.optional and not self._suits_users_rule(ruled):
            return None
        self._served.update(uses)
        # A derivative object knows the Jacobian of the first input alone.
        is_one_sided = rule.gives_forms and any(x.edge for x in arguments[1:])
        if self.propagates and rule.propagates and not is_one_sided:
            keys = call.observe(_propagated_keys)
            for key, edge, *_ in arguments:
                if edge is None or key not in keys or edge.op.rearranged_leaf:
                    continue
                shared = edge.op in self.layouts.shared
                if not shared and (output.edge.op, edge) not in self._crossed:
                    ruled.inputs.append((key, edge))
            self._crossed.update((op, edge) for op in region for _, edge in ruled.inputs)
        return ruled

    def _suits_stock_rule(self, ruled: RuledCall, rule: Any) -> bool:
        """Tell whether the call is the ordinary, batch-first one that a built-in rule describes."""
        call, arguments = ruled.call, self.graph.arguments(ruled.call)
        if not (rule.params and arguments and call.module._parameters):
            return False
        if ruled.layout is None or not ruled.layout.is_leading(ruled.output.shape):
            return False
        has_batch = rule.derivatives.has_batch_axis(call.module, arguments[0].shape)
        return bool(has_batch) and call.stock and call.observe(_is_as_it_was)

    def _suits_users_rule(self, ruled: RuledCall) -> bool:
        """Raise unless the rule can be given the samples on axis 0, or autograd can step in."""
        layout, output = ruled.layout, ruled.output
        if ruled.rule.gives_forms:
            return layout is not None and list(ruled.outputs) == [0]
        if output.edge.op not in self.layouts:
            return False
        who = f"{ruled.rule.name}, the rule for {self.models.describe(ruled.call.module)},"
        if layout is None or not layout.is_plain(output.shape):
            found = "no sample axis" if layout is None else f"a {layout.describe(output.shape)}"
            raise SampleLayoutError(
                f"{who} needs one row for each sample, but the module's output has {found}. "
                "Use `register_grad_sampler` or `register_derivatives`, which serve any layout."
            )
        ops = {output.edge.op for output in ruled.outputs.values()}
        if len(ruled.outputs) > 1 and (self.propagates or _one_feeds_another(self.graph, ops)):
            raise UnsupportedError(
                f"{who} cannot be told the gradients of the module's several outputs apart. "
                "Remove the rule, so that autograd serves the module."
            )
        return True

    def _schedule(self, operations: OperationRules | None) -> None:
        layouts, live = self.layouts, self._live()
        for ruled in self.calls:
            ruled.inputs = [pair for pair in ruled.inputs if self._leads_on(pair[1], live)]
            self.arrivals.update(ruled.leaves)
        self.calls = [ruled for ruled in self.calls if ruled.leaves or ruled.inputs]
        self.entries = [e for e in layouts.entries if e.edge.op in live and self.generic]
        self.arrivals.update(entry.edge.op for entry in self.entries)
        for op in self.graph.order:
            inputs = live.get(op, ())
            if (crossing := layouts.regions.get(op)) is not None:
                inputs = [(i, e) for i, e in inputs if crossing.inputs.get(i, LOOSE) != LOOSE]
            onward = [index for index, edge in inputs if edge.op not in layouts.shared]
            # A user's extension starts at the losses, which lie above all that is placed.
            inside = op in layouts.has_layout or (self.from_losses and op not in layouts.shared)
            if onward and self.propagates and inside:
                self.crossings[op] = self._crossing(op, onward, operations)
            is_placed = op in layouts.has_layout or crossing is not None
            if operations is not None and (is_placed or op in self.arrivals):
                for index, edge in inputs:
                    if edge.op in layouts.shared:
                        use = self._use(op, index, operations)
                        self.uses.setdefault(op, []).append(use)
                        self.arrivals[use.edge.op] += 1

    def _leads_on(self, edge: Edge, live: Container[Operation]) -> bool:
        """Tell whether a rule backpropagates to `edge`. Without autograd's help it always does."""
        return edge.op in live or (not self.generic and edge.op in self.layouts)

    def _live(self) -> dict[Operation, list[tuple[int, Edge]]]:
        """Find the operations that reach something wanted, with the inputs that lead there."""
        shared = self.layouts.shared
        at: dict[Operation, list[RuledCall]] = {}
        for ruled in self.calls:
            at.setdefault(ruled.output.edge.op, []).append(ruled)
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
            serves = op in at and any(
                ruled.leaves or any(self._leads_on(edge, live) for _, edge in ruled.inputs)
                for ruled in at[op]
            )
            if inputs or serves or (self.generic and op in self.wanted and op in shared):
                live[op] = inputs
        return live

    def _use(self, op: Operation, index: int, operations: OperationRules) -> Use:
        if op.source:
            return Use(index, op.input(index))
        if (crossing := self.layouts.regions.get(op)) is not None:
            edge, _ = past_copies(op.input(index))
            by_program = Bound(_by_program, True, is_bias=crossing.inputs[index] == BIAS)
            return Use(index, edge, by_program, "a compiled program")
        layouts = self.output_layouts(op)
        derivatives = operations.derivatives_for(op, layouts)
        bound = None if derivatives is None else derivatives.bind(op, index, layouts)
        edge, _ = past_copies((bound and bound.edge) or op.input(index))
        handed = None if layouts is None else self.layouts.handed[op][index]
        return Use(index, edge, bound, type(derivatives).__name__ if bound else "", handed)

    def _crossing(
        self, op: Operation, wanted: list[int], operations: OperationRules | None
    ) -> Crossing:
        targets = [Address(self.graph, op.input(index)) for index in wanted]
        if operations is None:
            return Crossing(wanted, targets, None, False)
        derivatives = operations.derivatives_for(op, self.output_layouts(op))
        product = None if derivatives is None else derivatives.bind_input(op, wanted)
        return Crossing(wanted, targets, product, nodes.answers_exactly(op, wanted))

    def _owner(self, op: Operation) -> tuple[int, int] | None:
        """Return the one sample that `op` serves in a loop over the batch, and the batch size."""
        layouts = list(self.layouts.has_layout.get(op, {}).values())
        if not layouts or layouts[0].owners is None or op.kind in _SERVED_AS_BATCH:
            return None
        owner, *others = {layout.lone_owner() for layout in layouts}
        return None if others or owner is None else (owner, int(layouts[0].samples))

    def output_layouts(self, op: Operation) -> OutputLayouts:
        """Return the layouts of `op`'s outputs. A batch of one is shared, which suits all rules."""
        layouts = self.layouts.has_layout.get(op)
        if layouts is None or next(iter(layouts.values())).samples == 1 or self._owner(op):
            return None
        return layouts

    def _steps(self) -> dict[Operation, Step]:
        calls: dict[Operation, list[RuledCall]] = {}
        for ruled in self.calls:
            for op in {output.edge.op for output in ruled.outputs.values()}:
                calls.setdefault(op, []).append(ruled)
        places: dict[Any, int] = {}
        steps = {}
        for op in self.graph.order:
            crossing = self.layouts.regions.get(op)
            uses = self.uses.get(op, []) if op in self.layouts.has_layout or crossing else []
            is_checked = crossing and crossing.has_checks and not self.propagates
            if not (uses or op in calls or op in self.crossings or is_checked):
                continue
            layouts = self.output_layouts(op) if uses else None
            # To compare scattered owners would tie the plan to them.
            key = layouts and tuple((s, *x[:-1], id(x.owners)) for s, x in layouts.items())
            place = places.setdefault(key, len(places))
            if place == len(self.layout_table):
                self.layout_table.append(layouts)
            slots = range(len(op.shapes)) if self.propagates else ()
            outputs = [Address(self.graph, Edge(op, slot)) for slot in slots]
            owner = self._owner(op) if uses else None
            steps[op] = Step(calls.get(op, []), uses, place, owner, self.crossings.get(op), outputs)
        return steps

    def _number_stacks(self) -> None:
        alike: dict[Any, list[Operation]] = {}
        for op, step in self.steps.items():
            if (key := self._stack_key(op, step)) is not None:
                alike.setdefault(key, []).append(op)
        groups = [(key[0], ops) for key, ops in alike.items() if len(ops) > 1]
        for number, (names, ops) in enumerate(groups):
            readers = list(map(torch_api.option_reader, names))
            for op in ops:
                leaves = tuple(use.edge.op for use in self.steps[op].uses)
                stack = Stack(number, names, readers, _owns_gradient(self.graph, op), leaves)
                self.steps[op] = self.steps[op]._replace(stack=stack)

    def _stack_key(self, op: Operation, step: Step) -> tuple[Any, ...] | None:
        """Return a key for the operations that differ in their values and parameters alone."""
        layouts = self.layout_table[step.layouts]
        if step.calls or not layouts or list(layouts) != [0] or layouts[0].owners is not None:
            return None
        samples, axis, inner, _ = layouts[0]
        shape = op.shapes[0]
        if axis or samples * inner != shape[0]:
            return None
        names: dict[str, None] = {}
        uses = []
        for number, edge, bound, *_ in step.uses:
            if not bound or bound.rows is None or not self.is_used_once(edge.op):
                return None
            if self.layouts.handed[op][number] is not None:
                return None  # It has a row for each of the output's, and is not broadcast.
            names |= dict.fromkeys(bound.rows)
            uses.append((number, bound.form, edge.shape, edge.dtype))
        return tuple(names), op.kind, step.layouts, shape, Edge(op, 0).dtype, *uses

    def is_used_once(self, op: Operation) -> bool:
        """Tell whether `op` is a leaf that waits for one contribution alone."""
        return op.leaf is not None and self.arrivals[op] == 1

    def batch_sizes(self) -> list[int]:
        """List the numbers of samples that the parameters meet in this step, in order."""
        return sorted(set(map(self.layouts.batch_size, self.representatives)))

    def unserved_leaves(self) -> list[Operation]:
        """List the wanted parameters with a use inside the model that no call's rule serves."""
        used = {
            edge.op.rearranged_leaf
            for op in (*self.layouts.has_layout, *self.layouts.shared)
            for edge in op.inputs
            if edge and not op.source and (op, edge.op.rearranged_leaf) not in self._served
        }
        return [leaf for leaf in self.wanted if leaf in used]

    def has_users_rules(self) -> bool:
        return any(not ruled.rule.optional for ruled in self.calls)

    def needs_autograd(self) -> set[Operation]:
        """Find the leaves whose gradient autograd must compute, since no form's total equals it."""
        found = {e.op for e in self.layouts.left_out} | {entry.edge.op for entry in self.entries}
        for op, uses in self.uses.items():
            for use in uses:
                is_replaced = use.bound and use.bound.replaces_autograd
                is_placed = op in self.layouts.has_layout or op in self.layouts.regions
                if not op.source and not (is_replaced and is_placed):
                    found.add(use.edge.op)
        found.update(leaf for ruled in self.calls for leaf in ruled.leaves)
        return {op for op in upstream(found) if op.leaf is not None}


def _by_program(*_: Any) -> None:
    """Stand for the rule of a compiled region's input. `regions.py` makes its form."""


def _lone_sample(call: Call, shape: tuple[int, ...], layout: Layout, rule: Any) -> Layout | None:
    """Find the true axis of a batch of one for a user's rule. The sweep puts it on axis 0.

    Without one that is certain, autograd serves in place of a rule that could take folded rows.
    """
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    if rule.optional or not ones or call.model_call is None:
        return layout
    if (stated := call.model_call.axis(shape)) in ones and stated < len(shape) - 1:
        return Layout(1, stated)
    if ones[0] == len(shape) - 1:
        return layout
    return None if rule.gives_forms else Layout(1, ones[0])


def _owns_gradient(graph: Graph, op: Operation) -> bool:
    """Tell whether the gradient was freshly computed, and reaches `op` by views alone."""
    if op.kind == "Addmm" and op.inputs[0] and not op.inputs[0].op.rearranged_leaf:
        return False
    if op.kind in kinds.ELEMENTWISE_LINEAR or op.kind == "Expand":  # They too pass it on as it is.
        return False
    while readers := graph.consumers[op]:
        if len(readers) > 1 or readers[0][0].kind not in kinds.RESHAPES | kinds.PERMUTATIONS:
            break
        op = readers[0][0]
    # Only the first input of an Addmm may be handed the gradient as it is.
    fresh = [x.kind in _MAKE_GRADIENTS and (x.kind, index) != ("Addmm", 0) for x, index in readers]
    return bool(fresh) and all(fresh)


def _propagated_keys(call: Call) -> list[int | str]:
    keys = argument_keys(call.record)
    return [key for key in keys if isinstance(key, int)] or keys[:1]


def _is_as_it_was(call: Call) -> bool:
    """Tell whether a stock call ran without autocast, and its mode and input are unchanged."""
    arguments, module = call.record.arguments, call.module
    parameters = [p for p in module._parameters.values() if p is not None]
    if not parameters or not all(map(is_ordinary, parameters)) or call.record.autocast:
        return False
    given = arguments.values.get(0)
    is_intact = hasattr(given, "is_intact") and given.is_intact()
    return is_intact and call.record.stamp[:1] == [module.training]


def _one_feeds_another(graph: Graph, ops: set[Operation]) -> bool:
    return any(len(ops & graph.leading_to([op])) > 1 for op in ops)
