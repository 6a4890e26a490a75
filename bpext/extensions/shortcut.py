"""Publish one statistic without forms, at the operations whose rules offer a way to it."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core.derivatives.families import DirectStatistic
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.graph.operations import Operation
from bpext.core.kernels import costs
from bpext.core.kernels.needs import Need
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.layer_rules import LayerRules

#: For each operation, its way to the statistic and the leaves of its uses.
_Ways = dict[Operation, tuple[DirectStatistic, list[Operation]]]
_CPU = torch.device("cpu")


class Shortcut:
    """The writer of one need's values, for a walk that reads nothing else.

    Attributes:
        ways: It is empty if no operation can go without forms.
        left_to_autograd: The leaves whose totals share no work with that, and would come no faster.
    """

    def __init__(
        self, backward: BackwardPass, plan: Plan, extension: BackpropExtension, need: Need
    ) -> None:
        self.backward, self.savefield = backward, extension.savefield
        key = Shortcut, plan, need
        self.ways, unstacked = backward.planned(key, lambda: _ways(plan, extension, need))
        is_faster = -1 in backward.graph.survey.devices and costs.blas_is_slow(_CPU)
        self.left_to_autograd = frozenset() if is_faster else unstacked

    def serve(self, op: Operation, grad: Tensor | None) -> bool:
        """Do all the work for the uses at `op`, which is one of `ways`, or return `False`."""
        (direct, leaves), backward = self.ways[op], self.backward
        survey, delivery = backward.graph.survey, backward.delivery
        if grad is None or survey.dtypes != {grad.dtype} or survey.devices != {grad.get_device()}:
            return False
        results = direct.read(op, grad, [leaf in delivery.awaited for leaf in leaves])
        if results is None:
            return False
        backward.note(leaves[-1], direct.method)
        for leaf, (value, total) in zip(leaves, results):
            setattr(leaf.leaf, self.savefield, value)
            if total is not None:
                delivery.supply(leaf, total)
        return True


def _ways(
    plan: Plan, extension: BackpropExtension, need: Need
) -> tuple[_Ways, frozenset[Operation]]:
    """Also return the leaves that are never served in a stack, which gives totals for less."""
    rules, ways, unstacked = LayerRules.of(extension), {}, []
    for op, step in plan.steps.items():
        leaves, layouts = [use.edge.op for use in step.uses], plan.layout_table[step.layouts]
        if step.calls or not layouts or not all(map(plan.is_used_once, leaves)):
            continue
        derivatives = rules.derivatives_for(op, layouts)
        bounds = {use.number: use.bound for use in step.uses}
        if derivatives and (direct := derivatives.bind_statistic(op, bounds, layouts, need)):
            ways[op] = direct, leaves
            if not step.stack:
                unstacked += leaves
    return ways, frozenset(unstacked)
