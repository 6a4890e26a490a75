"""Quantities that are read off the per-sample gradients, on any model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.engine.regions import Held, Summaries
from bpext.core.engine.walk import Walk
from bpext.core.forms import Dense, Form, Need, add_uses, summarize
from bpext.core.forms.base import read_stack, sizes_only
from bpext.core.forms.batching import is_small, summaries, unstack
from bpext.core.graph.operations import Operation
from bpext.core.kernels.needs import Summary, by_parameter
from bpext.core.kernels.precision import result_dtype
from bpext.core.torch_api import owner_of
from bpext.extensions.firstorder.base import FirstOrderBackpropExtension
from bpext.extensions.layer_rules import DERIVATIVE_RULES, GRAD_SAMPLERS, LayerRules
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.shortcut import Shortcut
from bpext.utils.constants import constant
from bpext.utils.overriding import defining_class, overrides

_DENSE, _TOTAL = frozenset([Need.DENSE]), frozenset([Need.TOTAL])


class PerSampleGradients:
    """One parameter's per-sample gradients, with all its uses added.

    `gradients[need]` is the statistic that a `Need` names, in at least float32. Other extensions
    may get the same tensor, so do not change it in place.

    Attributes:
        form: Their form, for what no `Need` covers. That of a small parameter is explicit.
        parameter: Whose they are.
        name: Its name in the extended model.
    """

    def __init__(
        self, form: Form, needs: Collection[Need] = (), parameter: Any = None, name: str = ""
    ) -> None:
        self.form, self.parameter, self.name = form, parameter, name
        self._found: Summary = summarize(form, needs) if needs else {}

    def __getitem__(self, need: Need) -> Tensor:
        if need not in self._found:
            self._found |= summarize(self.form, [need])
        return self._found[need]

    def __len__(self) -> int:
        return self.form.samples

    def dense(self) -> Tensor:
        """Return the gradients themselves, [N, *P]."""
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
    #: The result can stand in for `.grad`, and so is in float16 if the parameter is.
    is_gradient = False
    #: It reads the squared norms, and later a weighted sum, so a compiled region need give no more.
    takes_held = False
    #: It also reads `Need.DENSE` of each form that `is_worth_expanding`.
    expands = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Another quantity need not merge like the one that it was derived from.
        if "evaluate" in vars(cls) and "merge_rule" not in vars(cls):
            cls.merge_rule = FirstOrderBackpropExtension.merge_rule  # type: ignore[method-assign]

    def __init__(self, savefield: str, subsampling: Sequence[int] | None = None) -> None:
        super().__init__(savefield, {}, subsampling=subsampling)

    @abstractmethod
    def evaluate(self, gradients: PerSampleGradients) -> Any:
        """Return one parameter's result. A float tensor gets its dtype, or float32 for float16."""

    def get_module_extension(self, module: type[nn.Module]) -> ModuleExtension | None:
        own = self._module_exts.get(module)
        return own or GRAD_SAMPLERS.get(module) or DERIVATIVE_RULES.get(module)

    def serves_compiled_regions(self) -> bool:
        return True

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
        if gradients is not None:
            given = [as_result(self.evaluate(gradients), leaf, self.is_gradient), *given]
        if given:
            result = given[0] if len(given) == 1 else self.merged(backward.wanted[leaf], given)
            backward.publish(self, leaf, result)

    def start(self, backward: BackwardPass) -> None:
        # Statistics without rules of their own see the same forms, and so share a walk.
        replaces_rules = overrides(self, GradientStatistic, "get_module_extension", "__call__")
        key = (GradientStatistic, id(self) if self._module_exts or replaces_rules else None)
        if key not in backward.shared:
            plan = backward.plan(self.rule_for, LayerRules.of(self))
            reader = _Reader(backward)
            backward.expect(plan.leaves)
            backward.shared[key] = plan, reader, (walk := Walk(plan, self, reader.take))
            walk.let_stack(backward.batch, reader.take_stack)
            reader.supplies = backward.follow(walk, gives_totals=True)
        plan, reader, walk = backward.shared[key]
        self.prepare(backward, plan)
        reader.join(self)
        is_alone = len(backward.extensions) == 1 and backward.batch.waits and not backward.debug
        if is_alone and reader.takes_stacks and (need := self.sole_need()) is not None:
            walk.shortcut = Shortcut(backward, plan, self, need)
        if plan.regions:
            walk.summaries = reader.summaries()

    def receive_stack(self, backward: BackwardPass, leaves: list[Operation], stack: Tensor) -> None:
        """Do the work of `receive` for many small parameters, with gradients [L, 1, N, *P].

        A statistic that defines this must keep no tensor of its `needs` but its result.
        """
        raise NotImplementedError

    def receive_held(
        self, backward: BackwardPass, held: list[Held], norms: Mapping[Operation, Tensor]
    ) -> None:
        """Do that for a compiled region, if the statistic `takes_held`. It may empty the list."""
        raise NotImplementedError

    def takes_stacks(self) -> bool:
        """Tell whether `receive_stack` is defined, and still stands for the other methods."""
        home = defining_class(self, "receive_stack")
        if home is GradientStatistic or self.get_subsampling() is not None:
            return False
        return not overrides(self, home, "evaluate", "receive")

    def sole_need(self) -> Need | None:
        """Return the need whose value is the result, if nothing else is read."""
        return None


class NeedStatistic(GradientStatistic):
    """A statistic whose result is the value of one `need`.

    Attributes:
        stacks: If this is a list, it gets small parameters and their results [L, ...] together.
    """

    need: Need
    stacks: list[tuple[list[Tensor], Tensor]] | None = None

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients.dense() if self.need is Need.DENSE else gradients[self.need]

    def sole_need(self) -> Need | None:
        return self.need if set(self.needs) == {self.need} else None

    def receive_stack(self, backward: BackwardPass, leaves: list[Operation], stack: Tensor) -> None:
        is_last_reader = len(self.needs) == 1 and len(backward.extensions) == 1
        results = read_stack(stack, self.need, overwrite=is_last_reader)
        if self.stacks is not None:
            self.stacks.append(([leaf.leaf for leaf in leaves], results))
            return
        results = results[:, 0] if self.need is Need.DENSE else results
        for leaf, result in zip(leaves, unstack(results)):
            setattr(leaf.leaf, self.savefield, result)


def as_result(value: Any, leaf: Operation, is_gradient: bool = True) -> Any:
    """Cast a float tensor to the dtype that the parameter's results have."""
    if not isinstance(value, Tensor) or value.dtype is leaf.leaf.dtype:
        return value
    parameter = owner_of(leaf.leaf)  # FSDP may compute with a narrower copy.
    dtype = parameter.dtype if is_gradient else result_dtype(parameter)
    return value.to(dtype) if value.is_floating_point() else value


#: A statistic and its `subsampling`.
_Member = tuple[GradientStatistic, list[int] | None]


class _Reader:
    """The reader of all that some statistics need of each parameter's form, and of `.grad`."""

    def __init__(self, backward: BackwardPass) -> None:
        self.backward = backward
        self.supplies = False
        self.members: list[_Member] = []
        self.needs: frozenset[Need] = frozenset()
        self.expands = False
        self.takes_stacks = True

    def join(self, member: GradientStatistic) -> None:
        self.members.append((member, member.get_subsampling()))
        self.takes_stacks = self.takes_stacks and member.takes_stacks()
        if member.get_subsampling() is None:
            self.needs |= frozenset(member.needs)
            self.expands |= member.expands

    def take(self, leaf: Operation, uses: list[Any]) -> None:
        if len(uses) == 1 and isinstance(uses[0], Form):
            form, given = uses[0], []
        else:
            forms = [use for use in uses if isinstance(use, Form)]
            given = [use for use in uses if not isinstance(use, Form)]
            if not forms:
                self._finish(leaf, given, None, {})
                return
            form = add_uses(forms)
        batch = self.backward.batch
        if batch.waits and not given and is_small(form):
            # Unlike the form, the explicit gradients hold no activation.
            batch.queue([leaf], form.explicit().unsqueeze(0), self.take_stack)
            return
        needs = self.needs | _DENSE if self.expands and form.is_worth_expanding() else self.needs
        supplies = self.supplies and leaf in self.backward.delivery.awaited
        everything = needs | _TOTAL if supplies else needs
        summary = summarize(form, everything) if everything else {}
        if summary:
            self.backward.note(leaf, form.last_method)
        self._finish(leaf, given, form, summary)

    def take_stack(self, leaves: list[Operation], stack: Tensor) -> None:
        backward = self.backward
        supplies = self.supplies and bool(backward.delivery.awaited)
        checked = leaves if len(backward.graph.survey.dtypes) > 1 else leaves[:1]
        is_rounded = {x.leaf.dtype for x in checked} != {stack.dtype}
        if not self.takes_stacks or backward.debug or is_rounded:
            found = summaries(stack, self.needs | _TOTAL if supplies else self.needs)
            for leaf, values, summary in zip(leaves, stack.unbind(), found):
                self._finish(leaf, [], Dense(values), summary)
            return
        if supplies:
            backward.delivery.supply_all(leaves, unstack(read_stack(stack, Need.TOTAL)))
        for member, _ in self.members:
            member.receive_stack(backward, leaves, stack)

    def summaries(self) -> Summaries | None:
        """Return the sink for what a compiled program can read, if that serves all members."""
        members = [member for member, _ in self.members]
        weighing = [x for x in members if x.takes_held and self.backward.batch.waits]
        is_read = all(isinstance(x, NeedStatistic) or x in weighing for x in members)
        if not (is_read and self.takes_stacks):
            return None
        needs = tuple(need for need in Need if any(need in x.needs for x in members))
        return Summaries(
            needs, self._take_summaries, self.supplies, self._hold if weighing else None
        )

    def _take_summaries(
        self, leaves: list[Operation], found: Mapping[Need, Sequence[Tensor]], samples: int
    ) -> None:
        backward = self.backward
        reading = [(x, indices) for x, indices in self.members if not x.takes_held]
        need = reading[0][0].sole_need() if len(reading) == 1 else None
        is_plain = backward.batch.waits and not backward.debug
        if is_plain and need and backward.graph.survey.dtypes == {found[need][0].dtype}:
            for leaf, result in zip(leaves, found[need]):
                setattr(leaf.leaf, reading[0][0].savefield, result)
            reading = []
        if reading:
            for leaf, summary in zip(leaves, by_parameter(found)):
                self._finish(leaf, [], sizes_only(leaf.leaf, samples), summary, reading)
        elif self.supplies:
            backward.delivery.supply_all(leaves, found.get(Need.TOTAL, ()))

    def _hold(self, held: list[Held], norms: Mapping[Operation, Tensor]) -> None:
        *others, last = [member for member, _ in self.members if member.takes_held]
        for member in others:
            member.receive_held(self.backward, held[:], norms)
        last.receive_held(self.backward, held, norms)

    def _finish(
        self,
        leaf: Operation,
        given: list[Any],
        form: Form | None,
        summary: Summary,
        members: Sequence[_Member] = (),
    ) -> None:
        backward, whole, is_lent = self.backward, None, False
        if form is not None:
            if self.supplies and leaf in backward.delivery.awaited:
                # `.grad` takes the tensor over, and later passes add to it.
                if Need.TOTAL not in self.needs:
                    backward.delivery.supply(leaf, summary.pop(Need.TOTAL))
                elif self.takes_stacks:  # Then no statistic keeps it.
                    is_lent = True
                else:
                    backward.delivery.supply(leaf, summary[Need.TOTAL].clone())
            whole = PerSampleGradients(form, (), leaf.leaf, backward.wanted[leaf])
            whole._found = summary
        for member, indices in members or self.members:
            gradients = whole
            if form is not None and indices is not None:
                chosen = form.select(constant(indices, form.like.device) % form.samples)
                name = backward.wanted[leaf]
                gradients = PerSampleGradients(chosen, member.needs, leaf.leaf, name)
            member.receive(backward, leaf, gradients, given)
        if is_lent:
            backward.delivery.supply(leaf, summary.pop(Need.TOTAL))
        backward.settle(leaf)
