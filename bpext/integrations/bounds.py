"""Refuse what lets one sample move a clipped sum by more than the clipping norm.

That happens wherever the gradient of a sample depends on which others are in the batch. These
checks find the usual causes. They cannot see a statistic that was taken without a gradient
outside the model, and so are no proof.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _pytree as pytree

from bpext.context import disable
from bpext.core.engine import diagnostics
from bpext.core.engine.plan import Plan
from bpext.core.graph import functions, kinds
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Operation
from bpext.core.recording import kept
from bpext.core.recording.calls import Call, ModelCall
from bpext.core.recording.records import tensors_in
from bpext.core.samples import coupling, lineage
from bpext.core.samples.layout import Layout, reshaped
from bpext.core.torch_api import count_own_hooks, has_saved_tensor, lenders, uses_batch_statistics
from bpext.errors import BpextWarning, PrivacyError, listed, warn
from bpext.utils.generators import fork_rng

#: The layers that `check_layers` has something to say about.
WATCHED = _NormBase, nn.Embedding, nn.EmbeddingBag
#: A divisor may stand before the sum over the samples, with only these between them.
_SCALINGS = kinds.RESHAPES | kinds.COPIES | {"Add", "Sub", "Neg", "Mul", "Div", "Sum"}
#: The share of its largest number by which rounding may change an output in half precision.
_COARSE = 0.05
_OWN_LOSSES = "Give each sample a loss of its own, and take the sum or the mean of these."


def refuse(cause: str, way_out: str) -> NoReturn:
    raise PrivacyError(f"{cause}, so clipping does not bound a sample's influence. {way_out}")


def check_layers(layers: dict[str, Any]) -> None:
    """A frozen layer leaves no trace in the graph, and nor does a write into a buffer."""
    for name, layer in layers.items():
        who = f"'{name}' ({type(layer).__name__})"
        if uses_batch_statistics(layer):
            refuse(f"{who} uses the statistics of the batch", "Use GroupNorm, or call `.eval()`.")
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats:
            refuse(f"{who} records the data's statistics", "Pass track_running_stats=False.")
        if getattr(layer, "max_norm", None) or getattr(layer, "scale_grad_by_freq", False):
            cause = f"{who} changes its rows or their gradients by the tokens of the whole batch"
            refuse(cause, "Drop `max_norm` and `scale_grad_by_freq`.")


def check_graph(plan: Plan) -> None:
    """It reads the plan alone."""
    models, layouts = plan.models, plan.layouts
    if layers := diagnostics.mixing_batch_norms(models, layouts):
        cause = f"BatchNorm {listed(layers)} uses the statistics of the batch"
        refuse(cause, "Use GroupNorm, or call `.eval()`.")
    if layouts.coupled is not None and layouts.coupled.kind in functions.KINDS:
        _refuse_unseen(plan, layouts.coupled)
    if layouts.coupled is not None:
        where = models.locate(layouts.coupled)
        refuse(f"At {where}, the loss of one sample reads other samples", _OWN_LOSSES)
    if names := diagnostics.names_below(plan, (edge.op for edge in layouts.left_out)):
        refuse(
            f"A gradient that belongs to no sample reaches {listed(names)}",
            "For a weight penalty, use the optimiser's `weight_decay`.",
        )
    # Marked losses may all read an output that has the samples, as those of a contrastive loss do.
    mixed = [
        output.edge
        for model_call, outputs in models.model_calls.items()
        for output in outputs.values()
        if output.edge.op in layouts.shared
        and (axis := model_call.axis(output.shape)) is not None
        and output.shape[axis] == model_call.samples != 1
        and not lineage.of_parameters_alone(output.edge.op)
    ]
    for edge in [*layouts.mixed, *mixed][:1]:
        refuse(f"The samples are mixed after {models.locate(edge.op)}", _OWN_LOSSES)


def _stages(plan: Plan) -> dict[Operation, coupling.Stage]:
    graph = plan.graph
    return graph.planned((coupling.stages, plan), lambda: coupling.stages(graph, plan.layouts))


def check_stages(plan: Plan) -> None:
    """It reads the plan alone, which must have several samples."""
    for op, stage in _stages(plan).items():
        if stage.selects:
            refuse(f"The loss applies {plan.models.locate(op)} to the whole batch", _OWN_LOSSES)


def _refuse_unseen(plan: Plan, op: Operation) -> NoReturn:
    refuse(
        f"{plan.models.locate(op)} hides how the loss combines the samples",
        "Let a compiled or fused loss return one tensor, with a loss for each sample.",
    )


def find_pairing(plan: Plan, samples: int) -> str | None:
    """Where the loss gains a second axis as long as the batch. One batch cannot tell why."""
    for op, stage in _stages(plan).items():
        if op not in plan.layouts:
            axes = max(op.input(index).shape.count(samples) for index in stage.varied)
            if op.shapes[0].count(samples) > axes > 0:
                return plan.models.locate(op)
    return None


def check_count(plan: Plan, model_call: ModelCall, samples: int) -> None:
    """What is clipped must be the loader's samples, and not their tokens or time steps."""
    dim = model_call.batch_dim
    if not samples or model_call.record.samples is None or plan.graph.survey.stated:
        return
    calls = [call for call in plan.graph.contents[model_call][1] if call.outermost]
    shapes = [shape for call in calls for _, _, _, shape, *_ in call.record.tensors]
    # A vector may as well hold positions, unless it holds the offsets into another.
    lengths = {shape[dim] for shape in shapes if len(shape) > 1} or {x[0] for x in shapes if x}
    if len(model_call.record.batch_shape) > 1:  # It may be inside a dict.
        lengths.add(model_call.record.samples)
    if samples not in (lengths or {model_call.record.samples}):
        refuse(
            f"{samples} samples would be clipped, but no input of "
            f"{type(model_call.module).__name__} has as many along axis {dim}",
            "Correct `batch_first`, or state the samples with `bpext.mark_samples`.",
        )


def check_reduction(plan: Plan, samples: int, mean: bool) -> list[float]:
    """The loss must be the sum or the `mean` of the samples' own, times a constant.

    Returns the other numbers that it was divided by, with 0 for what may count the samples.
    """
    stages, seen, divisors = _stages(plan), set(), []
    pooled = {op for op, stage in stages.items() if stage.is_pooled}
    unseen = [(root.op, root.op, False, 1.0) for root in plan.graph.roots if root.op in pooled]
    while unseen:
        op, total, is_divided, multiplier = state = unseen.pop()
        if state in seen:
            continue
        seen.add(state)
        varied, is_linear, *_ = stages[op]
        below = [op.input(index).op for index in varied]
        count, factor = _count(op), _factor(op, varied[0])
        if op in pooled:
            total, has_totals = op, not pooled.isdisjoint(below)
            adds_up = op.option_or("reduction", 0) or op.kind in kinds.MATMULS
            if not is_linear and (has_totals or not adds_up):
                refuse(f"The loss applies {plan.models.locate(op)} to the whole batch", _OWN_LOSSES)
            if has_totals and (factor is None or op.kind in kinds.MATMULS):
                cause = f"{plan.models.locate(op)} weights totals of the batch"
                way_out = "Apply fixed weights before the samples are added up."
                refuse(f"{cause}, as in balancing experts", way_out)
        scalings = [x for x in below if x.kind in _SCALINGS and x in stages and stages[x].is_linear]
        onward = [x for x in below if x in pooled or (is_linear and x in scalings)]
        factor = 1 if factor is None else factor
        if op.kind == "Div" and factor:
            divisors.append(0 if mean and _divides(samples, 1 / factor) else 1 / factor)
        elif op.kind == "Mul" and not mean:  # Any other factor may follow a schedule.
            divisors.append(samples * math.isclose(factor * samples, 1, rel_tol=1e-6))
        multiplier *= factor if factor > 1 else 1
        is_divided |= _divides(samples, count) or _divides(samples, 1 / (factor or 1))
        if not mean and count > 1 and not _divides(min(count, samples), multiplier, count):
            cause = f'loss_reduction is "sum", but {plan.models.locate(op)} takes a mean'
            refuse(cause, 'Pass loss_reduction="mean", or use a loss with reduction="sum".')
        if mean and not is_divided and len(onward) < len(varied):
            refuse(
                f'loss_reduction is "mean", but {plan.models.locate(total)} is not divided by the '
                f"number of samples, {samples}. It is a sum, or its divisor depends on the others' "
                "labels or padding",
                f'Pass loss_reduction="sum" for a sum. {_OWN_LOSSES}',
            )
        unseen += [(one, total, is_divided, multiplier) for one in onward]
    return divisors


def _divides(divisor: float, number: float, other: float = 0) -> bool:
    """Whether `number` is a whole multiple of `divisor`, or equals `other`."""
    ratio = number / divisor
    is_whole = 0.5 < ratio < math.inf and abs(ratio - round(ratio)) < 1e-6 * ratio
    return is_whole or math.isclose(number, other, rel_tol=1e-6)


def _count(op: Operation) -> float:
    """What a mean divides by, and 1 for any other operation."""
    if op.kind != "Mean" and op.option_or("reduction", 0) != 1:
        return 1
    if op.kind.startswith("NllLoss"):
        if op.tensor("weight") is None:  # Its own count is rounded to the loss's dtype.
            return int((op.tensor("target") != op.option("ignore_index")).sum())
        return float(op.tensor("total_weight"))
    given = next(edge for edge in op.inputs if edge)
    return math.prod(given.shape) / math.prod(op.shapes[0])


def _factor(op: Operation, varied: int) -> float | None:
    """What a constant multiplies by; `None` if that is not one number."""
    if op.kind not in ("Mul", "Div"):
        return 1
    name = "self" if varied else "other"
    other = torch.as_tensor(op.tensor(name) if has_saved_tensor(op.node, name) else op.option(name))
    if other.numel() != 1:
        return None
    return abs(float(other if op.kind == "Mul" else 1 / other.double()))


def _witnesses(
    plan: Plan, model_call: ModelCall, samples: int
) -> list[tuple[Call, int, Layout | None]]:
    """The outputs of calls that the samples share, and the last that shows them apart."""
    graph, shared = plan.graph, []
    apart: list[tuple[Call, int, Layout | None]] = []
    for call in sorted(graph.contents[model_call][1], key=lambda call: (call.end, call.outermost)):
        for index, output in graph.calls[call].items():
            layout = now(plan.layouts.layout(output.edge))
            if layout is not None and output.shape != output.edge.shape:
                layout = reshaped(layout, output.edge.shape, output.shape)
            if layout is not None and layout.owners is None and layout.samples == samples:
                apart = [*(x for x in apart if x[0] is call), (call, index, layout)]
            elif output.edge.op in plan.layouts.shared:
                shared.append((call, index, None))
    return [*shared, *apart]


class TriedCall:
    """The arguments of a call of the model, and its autocast, for a trial."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = _copied((args, kwargs))
        kind = next(model.parameters()).device.type
        self.is_mixed = torch.is_autocast_enabled(kind)
        self.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), self.is_mixed)


def _copied(value: Any) -> Any:
    """Copy an argument, which a run may change, as a model changes its cache."""
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad).clone()
    if isinstance(value, (tuple, list, dict)) and not pytree.tree_structure(value).is_leaf():
        return pytree.tree_map(_copied, value)
    if callable(value) or not (isinstance(value, dict) or hasattr(value, "__dict__")):
        return value
    twin = copy.copy(value)
    parts = twin if isinstance(twin, dict) else vars(twin)
    parts.update({key: _copied(item) for key, item in parts.items()})
    return twin


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Put back the attributes and buffers of a model's parts, and the random streams."""
    with ExitStack() as stack:
        for lender in lenders[-1:]:
            stack.enter_context(lender.second_run())
        stack.enter_context(fork_rng(parameter.device for parameter in model.parameters()))
        stack.enter_context(disable())
        for part in model.modules():
            stack.callback(vars(part).update, dict(vars(part)))
            part._buffers = {k: x if x is None else x.clone() for k, x in part._buffers.items()}
        yield


class _Outcome(NamedTuple):
    """Of one run: the witnesses, with the samples first if they have any, and buffers' changes."""

    apart: list[Tensor]
    shared: list[Tensor]
    writes: dict[str, Tensor]


class _Trial:
    """Runs a model again on variants of its batch. That shows mixing which has no nodes."""

    def __init__(self, plan: Plan, model_call: ModelCall, samples: int, call: TriedCall) -> None:
        self.module, self.dim, self.samples = (
            model_call.module,
            model_call.record.batch_dim,
            samples,
        )
        self.call, self.witnesses = call, _witnesses(plan, model_call, samples)
        self.differentiates = False
        try:
            self.plain = self.run()
        except RuntimeError:  # It may take a derivative in `forward`.
            self.differentiates = True
            self.plain = self.run()

    def run(self, rows: list[int] | None = None, times: int = 1) -> _Outcome:
        """On these rows of the batch. The witnesses are those of the last time."""
        module, dim = self.module, self.dim
        found: dict[nn.Module, list[Any]] = {call.module: [] for call, *_ in self.witnesses}

        def note(part: nn.Module, args: Any, output: Any) -> None:
            found[part].append([x.detach().clone() for x in tensors_in(output)])

        with _leaving_no_trace(module), self.call.autocast, ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.differentiates))
            for part in found:
                stack.enter_context(part.register_forward_hook(note, prepend=True))
            count_own_hooks(len(found))
            for part in module.modules():  # Experts would draw other masks for other rows.
                part.training &= not isinstance(part, nn.modules.dropout._DropoutNd)
            args, kwargs = _copied((self.call.args, self.call.kwargs))
            values = dict(enumerate(args)) | kwargs
            inputs = list(dict.fromkeys(tensors_in(values)))
            batches = [x for x in inputs if x.ndim > dim and x.shape[dim] == self.samples]
            # With as many positions as samples, a mask looks like a batch.
            is_clear = all(x.shape.count(self.samples) < 2 for x in inputs)
            if rows and len(rows) < self.samples:
                shapes = [tuple(x.shape) for x in inputs]
                shapes += [(len(x),) for x in values.values() if isinstance(x, list | tuple)]
                if sum(shape.count(self.samples) for shape in shapes) != len(batches):
                    raise LookupError("another axis or a list may hold the samples too")
            for x in batches[: None if is_clear else 1] if rows else ():
                x.data = x.detach().index_select(dim, torch.tensor(rows, device=x.device))
            before = {name: x.clone() for name, x in _saved_buffers(module).items()}
            for _ in range(times):
                found.update({part: [] for part in found})
                output = module.forward(*_copied(args), **_copied(kwargs))
                found[module] = [[x.detach() for x in tensors_in(output)]]
            writes = {
                name: x.double() - old.nan_to_num(0, 0, 0) if old.shape == x.shape else x
                for name, x in _saved_buffers(module).items()
                if not torch.equal(old := before.get(name, x.new_zeros(0)), x)
            }
        outcome, count = _Outcome([], [], writes), len(rows) if rows else self.samples
        for call, index, layout in self.witnesses:
            for y in [found[call.module][0][index]] if len(found[call.module]) == 1 else ():
                if layout is None:
                    outcome.shared.append(y)
                else:
                    y = layout._replace(samples=count).by_sample(y, layout.axis)
                    outcome.apart.append(y.movedim(layout.axis, 0))
        return outcome

    def agree(self, first: Tensor, second: Tensor, tolerance: float = 1e-3) -> bool:
        tolerance = _COARSE if self.call.is_mixed or first.element_size() < 4 else tolerance
        allowed = tolerance * float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
        return first.shape != second.shape or torch.allclose(first, second, 0, allowed, True)

    def is_alike(self, other: _Outcome, rows: Any = ...) -> bool:
        pairs = [(a[rows], b[rows]) for a, b in zip(self.plain.apart, other.apart)]
        return all(self.agree(*pair) for pair in [*pairs, *zip(self.plain.shared, other.shared)])

    def finding(self) -> tuple[str, str] | None:
        """A cause and a way out."""
        name, everyone = type(self.module).__name__, range(self.samples)
        # No shift or reversal of the batch maps this part to itself.
        some = everyone[: 2 * self.samples // 3 : 2]
        for rest in [*some], [n for n in everyone if n not in some]:  # Either may hold a maximum.
            changed = self.run([n if n in rest else rest[0] for n in everyone])
            if not self.is_alike(changed, rest):
                if not self.is_alike(self.run()):
                    raise LookupError("two runs on the same batch differ")
                return (
                    f"What {name} computes for one sample changes with the other samples",
                    "Look for a statistic of the batch in `forward`, or for a wrong `batch_first`.",
                )
            first, second = self.plain.writes, changed.writes
            for key in first | second:
                if not (key in first and key in second and self.agree(first[key], second[key])):
                    return f"The buffer '{key}' records the data", "Turn its update off."
        with suppress(Exception):  # Not every argument can be cut.
            pairs = zip(self.plain.apart, self.run([*everyone[1:]]).apart)
            # Another batch size may choose other kernels, and gives each row other random numbers.
            if not all(self.agree(a[1:], b, _COARSE) for a, b in pairs) and all(
                map(torch.equal, self.plain.apart, self.run(times=2).apart)
            ):
                return (
                    f"What {name} computes for a sample depends on its place or the batch's size",
                    "Look for a positional encoding along the wrong axis, or for `len(x)`.",
                )
        return None


def check_by_trial(plan: Plan, model_call: ModelCall, samples: int, call: TriedCall | None) -> bool:
    """With some samples replaced or removed, neither the rest nor the buffers may notice.

    Returns whether this batch allowed the trial.
    """
    if call is None or samples < 3:
        return False
    try:
        finding = _Trial(plan, model_call, samples, call).finding()
    except Exception as error:  # A model may raise anything on a second run.
        name = type(model_call.module).__name__
        warn(BpextWarning, f"Whether {name} mixes its samples could not be tried: {error!r}.")
        return True
    if finding:
        refuse(*finding)
    return True


def _saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A checkpoint publishes these without noise."""
    buffers = {name: x for name, x in module.named_buffers() if kept.is_ordinary(x)}
    saved = buffers and module.state_dict(keep_vars=True)
    return {name: x.detach() for name, x in buffers.items() if name in saved}
