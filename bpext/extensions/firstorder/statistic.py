"""Quantities that are read off the per-sample gradients, on any model."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bpext.core.engine.plan import Plan
from bpext.core.engine.walk import Walk
from bpext.core.forms import Form, Need, add_uses, summarize
from bpext.core.forms.base import Summary
from bpext.core.graph.operations import Operation
from bpext.extensions.firstorder.base import FirstOrderBackpropExtension
from bpext.extensions.layer_rules import DERIVATIVE_RULES, GRAD_SAMPLERS
from bpext.extensions.module_extension import ModuleExtension

if TYPE_CHECKING:
    from bpext.core.engine.backward_pass import BackwardPass


class PerSampleGradients:
    """One parameter's per-sample gradients, with all its uses added.

    `gradients[need]` is the statistic that a `Need` names, in at least float32. Other extensions
    may get the same tensor, so do not change it in place.

    Attributes:
        form: The structured form, for what no `Need` covers.
    """

    def __init__(self, form: Form, needs: Collection[Need] = ()) -> None:
        self.form = form
        self._found: Summary = summarize(form, needs) if needs else {}

    def __getitem__(self, need: Need) -> Tensor:
        if need not in self._found:
            self._found |= summarize(self.form, [need])
        return self._found[need]

    def __len__(self) -> int:
        return self.form.samples

    def dense(self) -> Tensor:
        """The gradients themselves, [N, *P]."""
        return self[Need.DENSE][0]


class GradientStatistic(FirstOrderBackpropExtension):
    """A first-order quantity that is written once, and works for every parameter of any model.

    A subclass defines `evaluate`. What it lists in `needs` is computed in one pass that all active
    statistics share. To be merged over batches, it defines `merge_rule` in the same class.

    Args:
        savefield: The attribute of each parameter that receives the result.
        subsampling: The indices of the samples that `evaluate` is to see.
    """

    needs: Collection[Need] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Another quantity need not merge like the one that it was derived from.
        if "evaluate" in vars(cls) and "merge_rule" not in vars(cls):
            cls.merge_rule = FirstOrderBackpropExtension.merge_rule  # type: ignore[method-assign]

    def __init__(self, savefield: str, subsampling: Sequence[int] | None = None) -> None:
        super().__init__(savefield, {}, subsampling=subsampling)

    @abstractmethod
    def evaluate(self, gradients: PerSampleGradients) -> Any:
        """Return one parameter's result. A floating-point tensor is cast to its dtype."""

    def needs_of(self, form: Form) -> Collection[Need]:
        """`needs`, for a statistic that chooses by the parameter."""
        return self.needs

    def get_module_extension(self, module: type[nn.Module]) -> ModuleExtension | None:
        own = super().get_module_extension(module)
        return own or GRAD_SAMPLERS.get(module) or DERIVATIVE_RULES.get(module)

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        """Check the plan, or set up state, before the pass starts."""
        self.check_subsampling(plan)

    def receive(
        self,
        backward: BackwardPass,
        leaf: Operation,
        gradients: PerSampleGradients | None,
        given: list[Any],
    ) -> None:
        """Publish a parameter's result, from its gradients and what users' rules have returned."""
        results = (
            given if gradients is None else [as_result(self.evaluate(gradients), leaf), *given]
        )
        if results:
            backward.publish(self, leaf, self.merged(backward.wanted[leaf], results))

    def start(self, backward: BackwardPass) -> None:
        # Statistics without rules of their own see the same forms, and so share a walk.
        key = (GradientStatistic, id(self) if self._module_exts else None)
        if key not in backward.shared:
            members: list[GradientStatistic] = []
            plan = backward.plan(self.rule_for)
            backward.shared[key] = plan, members
            backward.expect(plan.leaves)
            walk = Walk(plan, self, functools.partial(_finish, backward, members))
            backward.follow(walk, gives_totals=True)
        plan, members = backward.shared[key]
        members.append(self)
        self.prepare(backward, plan)


def as_result(value: Any, leaf: Operation) -> Any:
    assert leaf.leaf is not None
    differs = isinstance(value, Tensor) and value.dtype is not leaf.leaf.dtype
    return value.to(leaf.leaf.dtype) if differs and value.is_floating_point() else value


def _finish(
    backward: BackwardPass, members: list[GradientStatistic], leaf: Operation, uses: list[Any]
) -> None:
    forms = [use for use in uses if isinstance(use, Form)]
    given = [use for use in uses if not isinstance(use, Form)]
    whole = None
    if forms:
        form = add_uses(forms)
        needs = {
            need for one in members if one.get_subsampling() is None for need in one.needs_of(form)
        }
        supplies = leaf in backward.withheld.leaves and leaf not in backward.withheld.totals
        whole = PerSampleGradients(form, needs | {Need.TOTAL} if supplies else needs)
    for member in members:
        gradients, indices = whole, member.get_subsampling()
        if whole is not None and indices is not None:
            chosen = torch.tensor(indices, device=whole.form.like.device) % len(whole)
            gradients = PerSampleGradients(whole.form.select(chosen), member.needs)
        member.receive(backward, leaf, gradients, given)
    if whole is not None and supplies:
        backward.withheld.supply(leaf, whole[Need.TOTAL])
    backward.settle(leaf)
