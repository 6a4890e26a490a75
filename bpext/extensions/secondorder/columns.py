"""Curvature from the columns of a square root, walked through the graph block by block."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.jacobian import added_by_edge
from bpext.core.curvature.objective import Loss, Objective
from bpext.core.curvature.residuals import mixing_batch_norms
from bpext.core.curvature.work import refuse_hours
from bpext.core.derivatives.hessians import Columns, Given, Hessian, fixed, joined
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.engine.regions import Summaries
from bpext.core.engine.walk import Sink, Walk
from bpext.core.forms import Dense, Form, add_uses, summarize
from bpext.core.forms.base import sizes_only
from bpext.core.forms.batching import is_small, summaries
from bpext.core.forms.statistics import dense
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import costs
from bpext.core.kernels.needs import Need, Summary, by_parameter
from bpext.errors import UnsupportedError, UsageError
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.secondorder.base import CurvatureExtension
from bpext.extensions.secondorder.reducers import Gathering, PerSampleColumns, Reducer
from bpext.extensions.shortcut import Shortcut
from bpext.utils.arguments import positive_integer
from bpext.utils.constants import constant
from bpext.utils.overriding import overrides

#: A block holds this many columns at most, so that memory does not grow with the classes.
MOST_COLUMNS = 64
#: Activations of a block may fill this many of the cost model's blocks.
_BLOCKS_OF_ACTIVATIONS = 4
_OF_COLUMNS = frozenset([Need.SUM_OF_SQUARES, Need.SAMPLE_SQUARES, Need.SQUARED_NORMS, Need.DENSE])


class CurvatureStatistic(CurvatureExtension):
    """A quantity of the Gauss-Newton matrix that is written once, and works for every parameter.

    Its columns are J_n^T s_vn, for those of a square root of the loss's Hessian. A subclass lists
    the summaries of them that it reads in `needs`, and defines `evaluate`.

    Args:
        savefield: The attribute of each parameter that receives the result.
        mc_samples: The number of random columns, or `None` for the exact ones.
        subsampling: The indices of the samples to compute the quantity for.
    """

    needs: Collection[Need] = ()
    #: The result is the value of the only need, so that small layers can be served together.
    is_its_need = False
    #: The result is the same for every square root, so the one with fewest columns is taken.
    any_root = True
    #: What to use where the exact columns are too many.
    instead_of_exact = "a sampled curvature, such as DiagGGNMC or KFAC"
    #: The reducers read the factors of a form, and not only its statistics.
    reads_factors = False

    def __init__(
        self,
        savefield: str,
        mc_samples: int | None = None,
        subsampling: Sequence[int] | None = None,
    ) -> None:
        super().__init__(savefield, subsampling)
        self._mc_samples = None if mc_samples is None else checked_mc_samples(mc_samples)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "evaluate" in vars(cls):  # It is another quantity than the one that it derives from.
            cls.is_its_need = vars(cls).get("is_its_need", False)
            cls.adds_up_losses = vars(cls).get("adds_up_losses", False)
            cls.merge_rule = vars(cls).get("merge_rule", BackpropExtension.merge_rule)  # type: ignore[method-assign]

    def evaluate(self, columns: PerSampleColumns) -> Any:
        """Return one parameter's result. A float tensor gets its dtype, or float32 for float16."""
        raise NotImplementedError(f"{type(self).__name__} must define `evaluate`.")

    def get_num_mc_samples(self) -> int | None:
        return self._mc_samples

    def get_loss_hessian_strategy(self) -> str:
        return "exact" if self._mc_samples is None else "sampling"

    def reducer(self, backward: BackwardPass, plan: Plan, leaf: Operation, columns: int) -> Reducer:
        """Start on a parameter, which is to see `columns` columns in all."""
        return Gathering(self, leaf, backward.wanted[leaf], columns)

    def serves_compiled_regions(self) -> bool:
        return not self.adds_residuals

    def check_memory(self, backward: BackwardPass, plan: Plan, columns: int) -> None:
        """Raise before the first walk if the results cannot fit."""
        if copies := columns * (Need.DENSE in self.needs) + (Need.SAMPLE_SQUARES in self.needs):
            backward.require_memory(self, plan, copies)

    def column_groups(self, objective: Objective, plan: Plan) -> list[Columns]:
        """Make the columns at the losses' inputs: the exact ones, or a draw."""
        hessians, layouts = self.loss_hessians(objective), objective.loss_layouts
        self._require_convex(objective, hessians)
        if self._mc_samples is None:
            compact = self.any_root and not plan.has_users_rules()
            root = joined([root for _, one in hessians for root in one.roots(layouts, compact)])
            if not mixing_batch_norms(objective):
                return [root]
            # Samples that shared a column would meet in the batch's statistics.
            samples = range(max(layout.samples for layout in layouts.values()))
            return [_of_one_sample(root, objective, sample) for sample in samples]
        # Draws are independent and centred, so that several losses can share the columns.
        drawn: list[tuple[Edge, Tensor]] = []
        for loss, hessian in hessians:
            leading = all(layouts[edge].is_leading(edge.shape) for edge in loss.edges)
            rows = self.get_subsampling() if leading else None
            if self._users_rule(loss) is not None:  # It has done the sampling itself.
                group = joined(hessian.roots(layouts, False))
                drawn += group.make(0, group.count).items()
            else:
                drawn += hessian.sample(self._mc_samples, rows).items()
        return [fixed(added_by_edge(drawn))]

    def _require_convex(self, objective: Objective, hessians: list[tuple[Loss, Hessian]]) -> None:
        # Looking waits for an accelerator. Before a draw there, only a weighted loss is looked at,
        # and only in a plan's first step. Any other negative weight makes the draws NaN.
        convex: set[Edge] = objective.backward.planned(CurvatureStatistic, set)
        for loss, hessian in hessians:
            trusted = loss.output.edge in convex or loss.output.edge in objective.graph.roots
            is_free = isinstance(hessian, Given) or costs.may_look_at_values(loss.weight.device)
            if (is_free or not trusted or self._mc_samples is None) and not hessian.is_convex():
                raise UnsupportedError(
                    f"{type(self).__name__} needs a square root of the Hessian of "
                    f"{loss.name}, but that loss is not "
                    "convex, or has a negative weight. Use GGNMP, HMP or DiagHessian, or an "
                    'operator of the kind "ggn" or "hessian", which need none.'
                )
        convex.update([loss.output.edge for loss, _ in hessians])

    def walk(self, plan: Plan, sink: Sink, signs: list[float]) -> Walk:
        return Walk(plan, self, sink)

    def start(self, backward: BackwardPass) -> None:
        plan = self.plan(backward)
        self.check_subsampling(plan)
        ColumnPass(self, backward, plan, self.column_groups(self.objective(backward), plan)).start()


def _of_one_sample(root: Columns, objective: Objective, sample: int) -> Columns:
    return root._replace(make=lambda start, stop: objective.only(sample, root.make(start, stop)))


def checked_mc_samples(mc_samples: object) -> int:
    return positive_integer(mc_samples, "mc_samples must be")


def columns_at_once(ops: Iterable[Operation], leaves: Iterable[Operation]) -> int:
    """Count the columns that keep the widest activation within the cost model's budget."""
    widest = max((math.prod(shape) for op in ops for shape in op.shapes), default=1)
    device = next((leaf.leaf.device for leaf in leaves if leaf.leaf is not None), None)
    budget = _BLOCKS_OF_ACTIVATIONS * costs.block_numbers(device or torch.device("cpu"))
    return max(1, min(MOST_COLUMNS, budget // max(widest, 1)))


class ColumnPass:
    """The walks of one extension in one pass, one for each block of columns.

    The last block accompanies the real pass, and the others are walked ahead. A user's rule is
    promised one call, with all columns and the real gradients, so with one there is a single block.

    Attributes:
        reducers: Those of the parameters that a column has reached, and any that were put in ahead.
        signs: The sign of each column in the current walk. A user's rule may add to them.
        is_last: The current walk is the last, and so finishes the results.
    """

    def __init__(
        self,
        extension: CurvatureStatistic,
        backward: BackwardPass,
        plan: Plan,
        groups: list[Columns],
    ) -> None:
        self.extension, self.backward, self.plan, self.groups = extension, backward, plan, groups
        self.needs = frozenset(extension.needs)
        if not (self.needs or extension.reads_factors) or not self.needs <= _OF_COLUMNS:
            names = ", ".join(sorted(need.name for need in _OF_COLUMNS))
            raise UsageError(f"`needs` of {type(extension).__name__} must list some of {names}.")
        if Need.SQUARED_NORMS in self.needs and plan.has_users_rules():
            # A form gives the norms of one column only, so they are read off the squares.
            self.needs = self.needs - {Need.SQUARED_NORMS} | {Need.SAMPLE_SQUARES}
        self.count = sum(group.count for group in groups)
        extension.check_memory(backward, plan, self.count)
        if self.count > MOST_COLUMNS:
            refuse_hours(plan, self.count, extension.instead_of_exact)
        self.reducers: dict[Operation, Reducer] = {}
        self.signs: list[float] = []
        self.is_last = True

    def start(self) -> None:
        self.backward.expect(self.plan.leaves)
        if self.plan.has_users_rules():
            if self.plan.regions and self.count > 1:
                raise UnsupportedError(
                    "A rule of yours gets all columns at once, but a compiled region takes one at "
                    'a time. Run this step under `torch.compiler.set_stance("force_eager")`.'
                )
            self.backward.follow(self._seeded(self.groups, 0, self.count))
        elif len(self.groups) == self.count == 1 and self._may_run_ahead():
            self._run_one_column()
        else:
            self._run_blocks()

    def _run_blocks(self) -> None:
        is_single = self.plan.regions or Need.SQUARED_NORMS in self.needs
        step = 1 if is_single else columns_at_once(self.plan.steps, self.plan.leaves)
        *ahead, last = [
            ([group], start, min(start + step, group.count))
            for group in self.groups
            for start in range(0, group.count, step)
        ]
        self.is_last = False
        for block in ahead:
            self._seeded(*block).run_ahead()
            self.backward.batch.flush()
        self.is_last = True
        self.backward.follow(self._seeded(*last))

    def _run_one_column(self) -> None:
        backward, extension, (group,) = self.backward, self.extension, self.groups
        walk = self._walk(self.groups)
        if extension.get_subsampling() is None and self.needs:
            walk.let_stack(backward.batch, self._take_stack)
            is_plain = extension.is_its_need and group.sign > 0 and not self.reducers
            if is_plain and not backward.debug and self.needs == {need := Need.SUM_OF_SQUARES}:
                walk.shortcut = Shortcut(backward, self.plan, extension, need)
        walk.run_one_column({edge: x[0].to(edge.dtype) for edge, x in group.make(0, 1).items()})
        backward.batch.flush()

    def _may_run_ahead(self) -> bool:
        """Tell whether the walk may come first. Checkpoints and hooks need the real pass."""
        backward = self.backward
        if self.plan.calls or backward.extension_hook or backward.request.create_graph:
            return False
        if overrides(self.extension, BackpropExtension, "backpropagate_operation"):
            return False
        if any([call.saves_through_hooks for call in backward.graph.survey.model_calls]):
            return False
        return not any([torch_api.saves_through_hooks(op.node) for op in self.plan.uses])

    def _walk(self, groups: list[Columns]) -> Walk:
        self.signs = []
        for group in groups:
            self.signs += [group.sign] * group.count
        walk = self.extension.walk(self.plan, self._take, self.signs)
        walk.keeps_factors = self.extension.reads_factors
        if self.plan.regions and self.needs and self.extension.get_subsampling() is None:
            needs = tuple(need for need in Need if need in self.needs)
            walk.summaries = Summaries(needs, self._take_summaries)
        return walk

    def _seeded(self, groups: list[Columns], start: int, stop: int) -> Walk:
        walk = self._walk(groups)
        for edge, part in joined(groups).make(start, stop).items():
            walk.seed(edge, part.to(edge.dtype))
        return walk

    def _take(self, leaf: Operation, uses: list[Any]) -> None:
        forms = [use for use in uses if isinstance(use, Form)]
        results = [use for use in uses if not isinstance(use, Form)]
        if forms:
            form = forms[0] if len(forms) == 1 else add_uses(_equally_wide(forms))
            if (chosen := self.extension.get_subsampling()) is not None:
                form = form.select(constant(chosen, form.like.device) % form.samples)
            batch = self.backward.batch
            if batch.waits and self.needs and not self.plan.calls and is_small(form):
                batch.queue([leaf], form.explicit().unsqueeze(0), self._take_stack)
                return
            for sign, part in _by_sign(form, self.signs[: form.columns]).items():
                if summary := summarize(part, self.needs) if self.needs else {}:
                    self.backward.note(leaf, part.last_method)
                self._reducer(leaf).add(part, summary, sign)
        self._finish(leaf, results)

    def _take_stack(self, leaves: list[Operation], stack: Tensor) -> None:
        self._take_all(leaves, Dense(stack[0]), summaries(stack, self.needs))

    def _take_summaries(
        self, leaves: list[Operation], found: Mapping[Need, Sequence[Tensor]], samples: int
    ) -> None:
        self._take_all(leaves, sizes_only(leaves[0].leaf, samples), by_parameter(found))

    def _take_all(self, leaves: list[Operation], like: Form, found: list[Summary]) -> None:
        """Take statistics that are at hand. A reducer then reads nothing but sizes off the form."""
        for leaf, summary in zip(leaves, found):
            self._reducer(leaf).add(like, summary, self.signs[0])
            self._finish(leaf, [])

    def _reducer(self, leaf: Operation) -> Reducer:
        if leaf not in self.reducers:
            self.reducers[leaf] = self.extension.reducer(self.backward, self.plan, leaf, self.count)
        return self.reducers[leaf]

    def _finish(self, leaf: Operation, results: list[Any]) -> None:
        """In the last walk, publish the reducer's result with those of users' rules."""
        if not self.is_last:
            return
        backward = self.backward
        if leaf in self.reducers:
            results = [self.reducers.pop(leaf).result(), *results]
        if results:
            result = self.extension.merged(backward.wanted[leaf], results)
            backward.publish(self.extension, leaf, result)
        backward.settle(leaf)


def _by_sign(form: Form, signs: list[float]) -> dict[float, Form]:
    """Split a form's columns by their signs."""
    if len(set(signs)) == 1:
        return {signs[0]: form}
    values = dense(form)
    return {sign: Dense(values[[one == sign for one in signs]]) for sign in set(signs)}


def padded_columns(columns: Tensor, count: int) -> Tensor:
    """Add zero columns up to `count`."""
    missing = count - len(columns)
    if not missing:
        return columns
    return torch.cat([columns, columns.new_zeros(missing, *columns.shape[1:])])


def _equally_wide(forms: list[Form]) -> list[Form]:
    """Pad the forms with zeros: the uses behind a user's rule may have columns that it added."""
    count = max(form.columns for form in forms)
    return [f if f.columns == count else Dense(padded_columns(dense(f), count)) for f in forms]
