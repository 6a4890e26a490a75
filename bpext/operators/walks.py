"""Hand each parameter's form, unless it is empty, to a function: for gradients or columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bpext.context import backpack
from bpext.core.curvature.objective import Objective
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.engine.walk import Walk
from bpext.core.forms import Form, add_uses
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import costs
from bpext.core.kernels.needs import Summary
from bpext.core.kernels.slicing import slices
from bpext.diagnosis.trial import map_tensors
from bpext.errors import SampleLayoutError, UnsupportedError, UsageError
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.firstorder.statistic import GradientStatistic
from bpext.extensions.layer_rules import LayerRules
from bpext.extensions.secondorder.columns import CurvatureStatistic
from bpext.extensions.secondorder.reducers import Reducer
from bpext.operators.problem import Problem
from bpext.study.batches import require_batch
from bpext.study.setting import Batch

#: Takes a parameter's name and form.
Take = Callable[[str, Form], object]
TakeWeighted = Callable[[str, Form, Tensor], object]
#: The attribute that a pass may write. A reading leaves none behind.
FIELD = "_bpext_operator"


def run_pass(
    problem: Problem,
    batch: Batch,
    extension: BackpropExtension,
    names: Collection[str] = (),
    keeps_graph: bool = False,
) -> None:
    # Unlike `backward`, this stirs neither `.grad` nor the hooks of DDP or of an optimiser.
    wanted = [problem.parameters[name] for name in names or problem.parameters]
    with backpack(extension):
        torch.autograd.grad(batch.value, wanted, allow_unused=True, retain_graph=keeps_graph)


def require_curvature(objective: Objective) -> None:
    if all(loss.is_linear for loss in objective.losses):
        raise UnsupportedError(
            "The Gauss-Newton matrix is zero, because the loss is linear in its input, or between "
            "kinks. If the model computes the loss itself, let it return its logits, and pass the "
            'loss as a module. Else use the kind "fisher", or columns="empirical".'
        )


class FactoredCurvature(CurvatureStatistic):
    """An extension that gives `take` the columns of a batch's Gauss-Newton matrix, in blocks."""

    reads_factors = needs_curvature = True
    instead_of_exact = 'the kind "kfac" or "ekfac" with columns="sampled"'

    def __init__(self, problem: Problem, mc_samples: int | None, take: Take) -> None:
        super().__init__(FIELD, mc_samples)
        self.names, self.take = problem.names, take

    def start(self, backward: BackwardPass) -> None:
        super().start(backward)
        if self.needs_curvature:
            require_curvature(self.objective(backward))
        # Only the real gradients show whether one arrives in a slice that no sample owns.
        has_gaps = any(layout.has_gaps() for layout in backward.layouts.frontier.values())
        backward.runs_engine = has_gaps or self.plan(backward).has_users_rules()

    def reducer(self, backward: BackwardPass, plan: Plan, leaf: Operation, columns: int) -> Reducer:
        return _PassOn(self.names[id(leaf.leaf)], self.take)


class _PassOn(Reducer):
    def __init__(self, name: str, take: Take) -> None:
        self.name, self.take = name, take

    def add(self, form: Form, summary: Summary, sign: float) -> None:
        if form.numel:
            self.take(self.name, form)

    def result(self) -> None:
        return None


class _Gradients(GradientStatistic):
    """An extension that gives `take` each parameter's per-sample gradients, and their weights."""

    def __init__(self, problem: Problem, batch: Batch, take: TakeWeighted) -> None:
        super().__init__(FIELD)
        self.problem, self.batch, self.take = problem, batch, take
        self.weights = torch.zeros(0)

    def evaluate(self, gradients: Any) -> None:
        """Do nothing: the usual reader would make small forms explicit, and lose their factors."""

    def start(self, backward: BackwardPass) -> None:
        plan = backward.plan(self.rule_for, LayerRules.of(self))
        sizes = plan.batch_sizes() or sorted({x.samples for x in plan.layouts.frontier.values()})
        if len(sizes) != 1:
            raise SampleLayoutError(
                f"A batch must have one number of samples, but the parameters met {sizes}. State "
                "the samples with `mark_samples`."
            )
        require_batch(self.batch.inputs, int(sizes[0]))
        counts = _counts(self.problem, self.batch, int(sizes[0]), backward).cpu().double()
        weights = (self.batch.factor / counts).where(counts > 0, 0)
        self.weights = weights.to(self.problem.device, self.problem.dtype)

        def sink(leaf: Operation, uses: list[Any]) -> None:
            if uses and leaf.leaf.numel():
                self.take(self.problem.names[id(leaf.leaf)], add_uses(uses), self.weights)

        if self.batch.factor:
            walk = Walk(plan, self, sink)
            walk.keeps_factors = True
            backward.follow(walk)


def own_gradients(
    problem: Problem,
    batch: Batch,
    take: TakeWeighted,
    names: Collection[str] = (),
    keeps_graph: bool = False,
) -> Tensor:
    """Give `take` the samples' parts of a batch's gradient, with weights [N]; and return those.

    The weights turn each part into the gradient of the loss on that sample alone.
    """
    run_pass(problem, batch, extension := _Gradients(problem, batch, take), names, keeps_graph)
    return extension.weights


def held_gradients(problem: Problem, batch: Batch) -> tuple[dict[str, Form], Tensor]:
    """Return all the forms of `own_gradients` at once, with their weights."""
    forms: dict[str, Form] = {}
    return forms, own_gradients(problem, batch, lambda name, form, _: forms.update({name: form}))


def _counts(problem: Problem, batch: Batch, samples: int, backward: BackwardPass) -> Tensor:
    """Return what the loss would divide by on each sample alone."""
    normalizer, loss, targets = problem.normalizer, problem.criterion, batch.targets
    normalizer.check_samples(batch.count, samples)
    if not normalizer.averages or normalizer.stated == "samples":
        return torch.ones(samples)
    if samples == 1 or not batch.count:
        return torch.full([samples], batch.count, dtype=torch.float64, device="cpu")
    if normalizer.stated is not None:
        return _stated_counts(problem, batch, samples, backward)
    if (mean := batch.mean) is not None:
        owners = _owners(backward, backward.graph.edge(*mean.node.next_functions[0]))
        kept = mean.counts != 0
        return torch.bincount(
            owners[tuple(map(slice, kept.shape))][kept], mean.counts[kept], samples
        )
    owners = _owners(backward)
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not targets.is_floating_point():
        labels = targets.cpu().long().flatten()
        kept = labels != loss.ignore_index
        mass = None if loss.weight is None else loss.weight.detach().cpu().double()[labels[kept]]
        return torch.bincount(owners.select(1, 0).flatten()[kept], mass, samples)
    # Every element counts alike, so one of each stretch that a sample owns stands for the rest.
    distinct = owners[tuple(slice(None if step else 1) for step in owners.stride())].flatten()
    return torch.bincount(distinct, None, samples).double() * batch.count / len(distinct)


def _owners(backward: BackwardPass, edge: Edge | None = None) -> Tensor:
    """Return the sample of each number in a tensor: by default, the loss's first argument."""
    objective = Objective.of(backward, "A sample's own mean loss")
    edge = edge or objective.losses[0].prediction
    layout = now(objective.planned_layouts(edge))[edge]
    return layout.owner_tensor(edge.shape, torch.device("cpu")).expand(edge.shape)


def _stated_counts(problem: Problem, batch: Batch, samples: int, backward: BackwardPass) -> Tensor:
    """Ask the user's normaliser about each sample, cut out of the inputs and the targets."""
    axis = problem.normalizer.batch_dim

    def count(sample: int, rows: Tensor | None) -> float:
        def cut(tensor: Tensor) -> Tensor:
            if rows is not None and tensor.shape[:1] == rows.shape:
                return tensor[rows == sample]
            is_batched = -tensor.ndim <= axis < tensor.ndim and tensor.shape[axis] == samples
            return tensor.narrow(axis, sample, 1) if is_batched else tensor

        return problem.normalizer(*map_tensors(cut, (batch.inputs, batch.targets)))

    for is_folded in (False, True):
        owners = _owners(backward) if is_folded else None
        rows = None if owners is None else owners.as_strided(owners.shape[:1], owners.stride()[:1])
        counts = [count(sample, rows) for sample in range(samples)]
        if abs(sum(counts) - batch.count) <= 1e-5 * batch.count:
            return torch.tensor(counts, dtype=torch.float64, device="cpu")
    raise UsageError(
        f"`normalizer` gives {batch.count:g} for a batch, but {sum(counts):g} in all for its "
        f"{samples} samples one by one, so the loss of a sample alone is unknown. Let it count in "
        "tensors that have the samples along their first axis, or pass batches of one sample."
    )


def pieces(form: Form) -> Iterator[tuple[slice, Form]]:
    """Yield as many samples at a time as fill a few of the cost model's blocks when explicit."""
    device = form.like.device
    at_once = 4 * costs.block_numbers(device) // max(form.columns * form.numel, 1)
    parts = slices(form.samples, at_once)
    for part in parts:
        chosen = torch.arange(part.start, part.stop, device=device)
        yield part, form if len(parts) == 1 else form.select(chosen)
