"""Run a `ModuleExtension` for one call, with the samples on axis 0 as its contract says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from bpext.core.engine.address import Address
from bpext.core.engine.plan import RuledCall
from bpext.core.forms import Dense, Form
from bpext.core.forms.batching import is_small
from bpext.core.forms.statistics import dense
from bpext.core.graph import nodes
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge
from bpext.core.recording.binding import Binding, bound
from bpext.core.recording.records import is_loss_type
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout
from bpext.errors import RuleError
from bpext.utils.subsampling import spread, subsample


def map_columns(quantity: Any, shape: Sequence[int], change: Callable[[Tensor], Tensor]) -> Any:
    """Change each tensor [V, *shape] in a quantity, and leave everything else alone."""
    if isinstance(quantity, Tensor):
        return change(quantity) if tuple(quantity.shape[1:]) == tuple(shape) else quantity
    if type(quantity) in (list, tuple):
        return type(quantity)(map_columns(item, shape, change) for item in quantity)
    if type(quantity) is dict:
        return {key: map_columns(item, shape, change) for key, item in quantity.items()}
    return quantity


class RuleRun:
    """Runs a rule once, and translates between the graph's tensors and those that it sees."""

    def __init__(self, walk: Any, ruled: RuledCall) -> None:
        self.walk, self.ruled = walk, ruled
        self.layout = now(ruled.layout)
        self.leaves = {id(leaf.leaf): leaf for leaf in ruled.leaves}
        self.axis = 0 if self.layout is None else self.layout.axis
        # Forms are cut down afterwards, so their rules always see the whole batch.
        self.subsampling = None if ruled.rule.gives_forms else walk.extension.get_subsampling()
        self.delivered: set[int] = set()

    def run(self, grads: dict[int, Tensor | None], quantity: Any) -> None:
        """Run the rule if anything has reached the call, and count each of its parameters' uses."""
        plan = self.walk.plan
        if plan.propagates:
            is_reached = quantity is not None or plan.from_losses
        else:
            is_reached = any(grad is not None for grad in grads.values())
        if is_reached:
            self._call_rule(grads, quantity)
        for identity, leaf in self.leaves.items():
            if identity not in self.delivered:
                self.walk.arrive(Edge(leaf, 0), None)

    def _call_rule(self, grads: dict[int, Tensor | None], quantity: Any) -> None:
        walk, ruled, call, graph = self.walk, self.ruled, self.ruled.call, self.walk.plan.graph
        binding = Binding(call.record, (graph, call))
        binding.wants = lambda parameter: id(parameter) in self.leaves
        binding.deliver, binding.arrange = self._deliver, self._arrange
        binding.pull = self._pull_to_first_input
        binding.output_key = Address(graph, ruled.output.edge, "output")
        binding.input_keys = [Address(graph, edge, ("input", key)) for key, edge in ruled.inputs]
        places = {one.key: place for place, one in enumerate(graph.arguments(call))}
        binding.input_places = [places[key] for key, _ in ruled.inputs], len(places)
        if 0 in ruled.outputs:
            shape, axis = ruled.output.shape, self.axis
            binding.output_shape = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
        if walk.plan.propagates and quantity is None:
            binding.starts = is_loss_type(call.module) or not ruled.leaves
        elif walk.plan.propagates:
            given = self._mapped(quantity, ruled.output.edge.shape, self._columns_for_rule)
            given = walk.for_rule(ruled, given)
            walk.store.save_quantity(binding.output_key, given, walk.accumulate)
        with bound(binding):
            walk.extension(call.module, self._input_grads(grads), self._output_grads(grads))
        walk.store.retrieve_quantity(binding.output_key, True)
        for address, (key, edge) in zip(binding.input_keys, ruled.inputs):
            if (result := walk.store.retrieve_quantity(address, True)) is not None:
                walk.seed(edge, self._from_rule(result, key, edge))

    def _mapped(
        self, quantity: Any, shape: Sequence[int], change: Callable[[Tensor], Tensor]
    ) -> Any:
        if self.walk.extension.quantity_layout == "entries" and isinstance(quantity, Tensor):
            return map_columns(quantity[None], shape, change)[0]
        return map_columns(quantity, shape, change)

    def _deliver(self, parameter: Tensor, result: Any) -> None:
        ruled, leaf = self.ruled, self.leaves[id(parameter)]
        layout, shape = self.layout, ruled.output.shape
        if isinstance(result, Form) and layout is not None:
            if (result.samples, result.shape) != (shape[self.axis], tuple(parameter.shape)):
                raise RuleError(
                    f"{ruled.rule.name} returned shape {[result.samples, *result.shape]} for "
                    f"'{self.walk.plan.models.names[leaf]}', where "
                    f"{[shape[self.axis], *parameter.shape]} is right: a gradient for each sample."
                )
            if not layout.is_plain(shape):  # The rule took each row for a sample.
                result = Dense(Cotangent(dense(result), layout.on_axis(0)).by_sample().sum(2))
            elif type(result) is Dense and is_small(result):
                result = Dense(result.values.clone())  # It may be autograd's gradient itself.
        self.delivered.add(id(parameter))
        self.walk.arrive(Edge(leaf, 0), result)

    def _layout_of(self, key: int | str) -> Layout | None:
        plan = self.walk.plan
        edges = (one.edge for one in plan.graph.arguments(self.ruled.call) if one.key == key)
        layout: Layout | None = now(plan.layouts.layout(next(edges, None)))
        return layout

    def _axis_of(self, key: int | str | None, shape: Sequence[int]) -> int:
        """Return the axis that holds the samples of an argument, or of the output."""
        if key is None or self.ruled.rule.optional:
            return self.axis
        if (layout := self._layout_of(key)) is not None and layout.samples > 1:
            return layout.axis
        along = slice(self.axis, self.axis + 1)
        return self.axis if tuple(shape[along]) == self.ruled.output.shape[along] else 0

    def _arrange(self, key: int | str | None, value: Any) -> Any:
        axis = self._axis_of(key, value.shape) if isinstance(value, Tensor) else 0
        if self.walk.copies and self.ruled.rule.gives_forms and isinstance(value, Tensor):
            value = value.clone()
        return value.movedim(axis, 0) if axis else value

    def _columns_for_rule(self, columns: Tensor) -> Tensor:
        columns = columns.reshape(len(columns), *self.ruled.output.shape)
        columns = columns.movedim(self.axis + 1, 1) if self.axis else columns
        return subsample(columns, 1, self.subsampling) if columns.ndim > 1 else columns

    def _from_rule(self, quantity: Any, key: int | str, edge: Edge) -> Any:
        axis, shape = self._axis_of(key, edge.shape), list(edge.shape)
        if axis or (shape and self.subsampling is not None):
            size = shape.pop(axis)
            rows = size if self.subsampling is None else len(self.subsampling)
            quantity = self._mapped(
                quantity,
                [rows, *shape],
                lambda columns: spread(columns, 1, self.subsampling, size).movedim(1, axis + 1),
            )
        quantity = self.walk.from_rule(self.ruled, quantity)
        is_tensor = isinstance(quantity, Tensor)
        if self.walk.plan.generic and not (is_tensor and quantity.shape[1:] == edge.shape):
            found = list(quantity.shape) if is_tensor else type(quantity).__name__
            raise RuleError(
                f"{self.ruled.rule.name}.backpropagate returned {found}, where a tensor "
                f"[V, *{list(edge.shape)}] is right: columns shaped like the module's input."
            )
        return quantity

    def _output_grads(self, grads: dict[int, Tensor | None]) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * self.ruled.call.record.output_count
        for index, grad in grads.items():
            output = self.ruled.outputs[index]
            if grad is not None:
                grad = grad if grad.shape == output.shape else grad.reshape(output.shape)
                layout = self.walk.plan.layouts.layout(output.edge)
                axis = self.axis if output is self.ruled.output or not layout else layout.axis
                found[index] = grad.movedim(axis, 0) if axis else grad
        return tuple(found)

    def _input_grads(self, grads: dict[int, Tensor | None]) -> tuple[Tensor | None, ...]:
        """Compute the real gradients at the positional inputs, ahead of autograd."""
        ruled = self.ruled
        arguments = self.walk.plan.graph.arguments(ruled.call)
        arguments = [one for one in arguments if isinstance(one.key, int)] or arguments
        grad = grads[min(grads)]
        is_read = ruled.rule.reads_input_grads and not ruled.rule.optional
        if not is_read or len(grads) > 1 or grad is None:
            return (None,) * len(arguments)
        edges = [argument.edge for argument in arguments]
        found = self._pull(grad, [edge for edge in edges if edge is not None], nodes.pull)
        return tuple(
            self._arrange(argument.key, found.get(edge) if edge else None)
            for argument, edge in zip(arguments, edges)
        )

    def _pull(self, seed: Tensor, targets: list[Edge], step: nodes.Step) -> dict[Edge, Tensor]:
        """Backpropagate from the call's output through its own nodes."""
        graph = self.walk.plan.graph
        region = graph.region(self.ruled.call)
        ops = graph.ordered(region & graph.leading_to((edge.op for edge in targets), region))
        return nodes.pull_through(ops, {self.ruled.output.edge: seed}, targets, step)

    def _pull_to_first_input(self, columns: Tensor) -> Tensor | None:
        """Multiply [V, N, *out] by the transposed Jacobian, if that input needs a gradient."""
        first = next(iter(self.walk.plan.graph.arguments(self.ruled.call)), None)
        if first is None or first.edge is None:
            return None
        seed = columns.movedim(1, self.axis + 1).reshape(-1, *self.ruled.output.edge.shape)
        found = self._pull(seed, [first.edge], nodes.pull_columns).get(first.edge)
        pulled = first.edge.zeros(len(columns)) if found is None else found
        return pulled.movedim(self._axis_of(first.key, first.shape) + 1, 1)
