"""Base classes of the extensions that backpropagate curvature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.curvature.losses import no_loss
from bpext.core.curvature.objective import Loss, Objective
from bpext.core.curvature.residuals import refuse_batch_statistics
from bpext.core.derivatives import losses
from bpext.core.derivatives.basederivatives import BaseLossDerivatives
from bpext.core.derivatives.hessians import Categorical, Columns, Elementwise, Given, Hessian, fixed
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.graph.operations import Edge
from bpext.core.kernels.precision import widen
from bpext.core.recording.binding import Binding, argument_keys, bound
from bpext.core.recording.calls import Call
from bpext.core.samples.layout import Layout
from bpext.errors import RuleError, SampleLayoutError, UnsupportedError
from bpext.extensions.backprop_extension import COLUMNS, BackpropExtension
from bpext.extensions.layer_rules import DERIVATIVE_RULES, DerivativeRule, LayerRules
from bpext.extensions.module_extension import ModuleExtension
from bpext.utils.subsampling import spread

LOSS_RULES: dict[type[nn.Module], ModuleExtension] = {
    nn.MSELoss: DerivativeRule(losses.MSELossDerivatives(), optional=True),
    nn.CrossEntropyLoss: DerivativeRule(losses.CrossEntropyLossDerivatives(), optional=True),
    nn.BCEWithLogitsLoss: DerivativeRule(losses.BCEWithLogitsLossDerivatives(), optional=True),
}


class SecondOrderBackpropExtension(BackpropExtension):
    """An extension whose rules pass a quantity on, from the loss towards the input."""

    def expects_backpropagation_quantities(self) -> bool:
        return True


class CurvatureExtension(SecondOrderBackpropExtension):
    """A built-in curvature: it knows stock layers and losses, and leaves the rest to autograd."""

    quantity_layout: str | None = COLUMNS
    #: Whether the model's own curvature is added to the Gauss-Newton matrix.
    adds_residuals = False
    #: Whether the result keeps its meaning where BatchNorm mixes the samples.
    allows_batch_statistics = False
    #: Whether it is the sum of the losses' results, so that each may have a batch of its own size.
    adds_up_losses = False

    def __init__(self, savefield: str, subsampling: Sequence[int] | None = None) -> None:
        super().__init__(savefield, {}, subsampling=subsampling)

    def get_module_extension(self, module: type[nn.Module]) -> ModuleExtension | None:
        own = self._module_exts.get(module)
        return own or DERIVATIVE_RULES.get(module) or LOSS_RULES.get(module)

    def accumulate_backpropagated_quantities(self, existing: Any, other: Any) -> Any:
        return existing + other

    def objective(self, backward: BackwardPass) -> Objective:
        """Return the pass's losses. Refuse a likelihood whose curvature all lies in the model."""
        objective = Objective.of(backward, type(self).__name__)
        for loss in objective.losses:
            if loss.is_flat_likelihood() and not (self.adds_residuals or self._loss_rule(loss)):
                raise UnsupportedError(
                    f"{type(self).__name__} would be zero: {loss.name} is "
                    "linear in its input, which does not come straight from a log-softmax. Use "
                    "`log_softmax`, give the logits to CrossEntropyLoss or BCEWithLogitsLoss, or "
                    "take the logarithm inside an extended loss module."
                )
        if not self.adds_residuals and all(x.is_linear and not x.call for x in objective.losses):
            raise no_loss(type(self).__name__)
        return objective

    def _loss_rule(self, loss: Loss) -> ModuleExtension | None:
        return None if loss.call is None else self.rule_for(loss.call)

    def plan(self, backward: BackwardPass, generic: bool = True) -> Plan:
        """Plan a walk that starts at the losses' inputs."""
        objective = self.objective(backward)
        loss_calls = {loss.call for loss in objective.losses}

        def serves(call: Call) -> bool:
            reached = next(iter(backward.graph.calls[call].values())).edge.op in objective.below
            return reached and call not in loss_calls

        operations = LayerRules.of(self) if generic else None
        apart = objective.has_one_size_for_each_loss
        mixes = self.adds_up_losses and backward.planned(
            Objective.has_one_size_for_each_loss, apart
        )
        plan = backward.plan(
            self.rule_for, operations, True, objective.layouts, serves, True, mixes
        )
        if not self.allows_batch_statistics:
            refuse_batch_statistics(objective, type(self).__name__)
        return plan

    def _users_rule(self, loss: Loss) -> ModuleExtension | None:
        """Return the rule for the loss, if it backpropagates a quantity of its own."""
        rule = self._loss_rule(loss)
        return rule if rule is not None and not rule.gives_forms and rule.propagates else None

    def rule_result(self, loss: Loss) -> Any:
        """Run a user's rule for the loss, if there is one, without the loss's weight."""
        if (rule := self._users_rule(loss)) is None or loss.call is None:
            return None
        _require_plain(loss, rule)
        with bound(Binding(loss.call.record)):
            arguments = self, loss.call.module, *_unit_gradients(loss, loss.call)
            rule.check_hyperparameters_module_extension(*arguments)
            return rule.backpropagate(*arguments, None)

    def closed_form(self, loss: Loss) -> Hessian | None:
        """Return the loss's Hessian, by the edges of its inputs, if a formula gives it."""
        call = loss.call
        derivatives = getattr(self._loss_rule(loss), "derivatives", None)
        if call is None or not isinstance(derivatives, losses.ClosedFormLoss) or not loss.is_plain:
            return loss.cross_entropy_hessian()
        stock = call.stock
        if len(loss.edges) < len(loss.inputs) or not (stock or call.record.keywords):
            return None
        keys = argument_keys(call.record)
        varied = {keys.index(key): edge for key, edge in loss.inputs.items()}
        with bound(Binding(call.record)):
            found = derivatives.hessian(call.module, loss.weight.reshape(loss.output.shape), varied)
        # A call with keywords keeps no record of the module's options, which may have changed.
        return found if found and (stock or loss.second_derivative().equals(found)) else None

    def loss_hessians(self, objective: Objective) -> list[tuple[Loss, Hessian]]:
        return [
            (loss, one) for loss in objective.losses for one in self.hessians_of(objective, loss)
        ]

    def hessians_of(self, objective: Objective, loss: Loss) -> Sequence[Hessian]:
        """Return a loss's Hessian as a sum of forms that have square roots."""
        layouts = {edge: objective.loss_layouts[edge] for edge in loss.edges}
        if (stated := self._stated_columns(loss)) is not None:
            return [Given(stated, layouts)]
        closed = self.closed_form(loss)
        if closed is None:
            return self._by_autograd(objective.backward, loss, layouts)
        layout = layouts[loss.edges[0]]
        on_classes = isinstance(closed, Categorical) and layout.axis == closed.class_axis
        present = set().union(*(one.present() for one in layouts.values()))
        if len(present) > 1 and (on_classes or len(set(layouts.values())) > 1):
            raise SampleLayoutError(
                f"{loss.name} couples different samples: they lie along its "
                "class axis, or differ between its inputs. Correct the input's axes or `batch_dim`."
            )
        return [closed]

    def _by_autograd(
        self, backward: BackwardPass, loss: Loss, layouts: Mapping[Edge, Layout]
    ) -> Sequence[Hessian]:
        second = loss.second_derivative()
        terms = second.as_elementwise() if loss.ops else []
        if terms == []:
            edge = loss.edges[0]
            return [Elementwise(widen(edge.zeros()), {edge: 1.0}, {edge: edge.shape})]
        if terms is not None and len(set(layouts.values())) == 1:
            return terms
        name = loss.name
        blocks = second.as_blocks(layouts, name)
        if blocks is None:
            raise UnsupportedError(
                f"{type(self).__name__} needs a loss that is a sum over the samples, but {name} "
                "couples them. Use GGNMP or HMP, which allow that."
            )
        return [blocks]

    def _stated_columns(self, loss: Loss) -> list[Columns] | None:
        """Take columns from a user's rule or derivative object for the loss, if there is one."""
        rule, found = self._loss_rule(loss), self.rule_result(loss)
        derivatives = getattr(rule, "derivatives", None)
        is_stock = found is None and isinstance(derivatives, losses.ClosedFormLoss)
        if rule is None or (call := loss.call) is None or is_stock:
            return None
        if found is None and isinstance(derivatives, BaseLossDerivatives):
            _require_plain(loss, rule)
            with bound(Binding(call.record)):
                found = derivatives.sqrt_hessian(call.module, *_unit_gradients(loss, call))
        if found is None:
            return None
        edge, weight = loss.edges[0], loss.weight.reshape(())
        found = found if isinstance(found, Mapping) else {"matrices": [found], "signs": [1.0]}
        groups = []
        for matrix, sign in zip(found["matrices"], found["signs"]):
            if not rule.gives_forms and (chosen := self.get_subsampling()) is not None:
                matrix = spread(matrix, 1, chosen, edge.shape[0])
            if not isinstance(matrix, Tensor) or matrix.shape[1:] != edge.shape:
                raise RuleError(
                    f"{rule.name} must return columns of shape [V, *{list(edge.shape)}]."
                )
            groups.append(
                fixed({edge: matrix * weight.abs().sqrt()}, -sign if weight < 0 else sign)
            )
        return groups


def _unit_gradients(loss: Loss, call: Call) -> tuple[tuple[None, ...], tuple[Tensor]]:
    """Make `g_inp` and `g_out` for a loss's rule. The real weight is applied afterwards."""
    return (None,) * len(call.record.tensors), (torch.ones_like(loss.weight),)


def _require_plain(loss: Loss, rule: ModuleExtension) -> None:
    if loss.weight.numel() != 1 or len(loss.edges) != 1 or not loss.is_plain:
        raise UnsupportedError(
            f"{rule.name} can serve a scalar loss of one prediction only, and none that is linear "
            "in a log-softmax. Reduce the loss and detach its target, or remove the rule, so that "
            "autograd gives the Hessian."
        )
