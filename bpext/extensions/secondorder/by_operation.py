"""A user's quantity that crosses any graph, by one rule for each family of operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.curvature.objective import Objective
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.errors import RuleError, UnsupportedError
from bpext.extensions.backprop_extension import COLUMNS, ENTRIES
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.operation_view import LossView, OperationView, family_of, only_moves
from bpext.extensions.secondorder.base import CurvatureExtension


class OperationExtension(CurvatureExtension):
    """A quantity that is backpropagated from the losses to the parameters, operation by operation.

    A subclass sets `quantity_layout`, and defines `at_loss` and the rules that it needs of
    `elementwise`, `linear` and `other`. Each rule gets an `OperationView` and the quantity at the
    output, and returns that at one input. Sums, reshapes, copies and lookups need none, and where
    branches meet, their quantities are added. Columns cross by J^T unless there is a rule.

    Args:
        savefield: The attribute of each parameter that receives the result.
    """

    quantity_layout: str | None = ENTRIES

    def __init__(self, savefield: str) -> None:
        super().__init__(savefield)

    def at_loss(self, loss: LossView) -> Tensor:
        """Return the quantity at the input of one term of the objective."""
        raise NotImplementedError(f"{type(self).__name__} must define `at_loss`.")

    def elementwise(self, op: OperationView, quantity: Tensor) -> Tensor:
        """Cross an activation, a scaling, or a product of two tensors."""
        return self.other(op, quantity)

    def linear(self, op: OperationView, quantity: Tensor) -> Tensor:
        """Cross a matrix product, a convolution or a mean, towards either factor."""
        return self.other(op, quantity)

    def other(self, op: OperationView, quantity: Tensor) -> Tensor:
        """Cross anything else, such as a norm layer, a softmax or attention."""
        if self.quantity_layout == COLUMNS:
            return op.pull(quantity)
        raise UnsupportedError(
            f"{type(self).__name__} has no rule for {op.name}. Define `other`, or freeze the "
            "parameters before that operation."
        )

    def at_parameter(self, parameter: Tensor, quantity: Tensor) -> Any:
        """Turn what has reached a parameter, through all its uses, into its result."""
        return quantity

    def set_module_extension(
        self, module: type[nn.Module], extension: ModuleExtension, overwrite: bool = False
    ) -> None:
        raise UnsupportedError(
            f"{type(self).__name__} sees operations, and would run no module's rule. Tell them "
            "apart by `op.name` and `op.parameter`, or derive from BackpropExtension."
        )

    def start(self, backward: BackwardPass) -> None:
        objective = self.objective(backward)
        ops = backward.graph.ordered(op for op in objective.below if op.leaf is None)
        arrived: dict[Operation, dict[int, Tensor]] = {}

        def arrive(edge: Edge, quantity: Any, rule: str) -> None:
            self._check(quantity, edge, rule)
            own = arrived.setdefault(edge.op, {})
            is_first = edge.slot not in own
            merge = self.accumulate_backpropagated_quantities
            own[edge.slot] = quantity if is_first else merge(own[edge.slot], quantity)

        with torch_api.own_recomputation():
            for loss in objective.losses:
                hessians = self.hessians_of(objective, loss)
                for edge in loss.edges:
                    view = LossView(edge, hessians, objective.loss_layouts)
                    arrive(edge, self.at_loss(view), "at_loss")
            gradient_at = _gradients(objective, ops)
            for op in ops:
                wanted = [i for i, x in enumerate(op.inputs) if x and x.op in objective.below]
                if quantities := arrived.pop(op, None):
                    for index, found in self._cross(op, quantities, wanted, gradient_at).items():
                        arrive(op.input(index), found, family_of(op))
        for leaf in objective.leaves:
            if leaf in arrived:
                backward.publish(self, leaf, self.at_parameter(leaf.leaf, arrived.pop(leaf)[0]))

    def _cross(
        self,
        op: Operation,
        quantities: dict[int, Tensor],
        wanted: list[int],
        gradient_at: Callable[[Edge], Tensor],
    ) -> Mapping[int, Any]:
        if only_moves(op) or (list(quantities) != [0] and self.quantity_layout == COLUMNS):
            return self.backpropagate_operation(op, quantities, wanted)
        if list(quantities) != [0]:
            raise UnsupportedError(
                f"{type(self).__name__} cannot cross {op.label}, which has several outputs. Use an "
                "unfused version of it, or freeze the parameters before it."
            )
        rule = getattr(self, family_of(op))
        return {i: rule(OperationView(op, i, gradient_at), quantities[0]) for i in wanted}

    def _check(self, quantity: Any, edge: Edge, rule: str) -> None:
        leading = self.quantity_layout == COLUMNS
        is_tensor = isinstance(quantity, Tensor)
        if not is_tensor or quantity.ndim < leading or quantity.shape[leading:] != edge.shape:
            found = list(quantity.shape) if is_tensor else type(quantity).__name__
            raise RuleError(
                f"{type(self).__name__}.{rule} returned {found}, where a tensor "
                f"[{'V, ' * leading}*{list(edge.shape)}] is right: one shaped like the input."
            )


def _gradients(objective: Objective, ops: list[Operation]) -> Callable[[Edge], Tensor]:
    """Return what looks up the losses' gradients. They are computed when the first is asked for."""

    @functools.cache
    def everywhere() -> dict[Edge, Tensor]:
        outputs = [Edge(op, 0) for op in ops if not only_moves(op)]
        return nodes.pull_through(ops, objective.gradients(), outputs, nodes.pull)

    return lambda edge: found if (found := everywhere().get(edge)) is not None else edge.zeros()
