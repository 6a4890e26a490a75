"""Find the samples in data that cannot be followed, such as what comes back from NumPy.

The model runs on a batch in which each sample has moved one place on, and the first also stays.
No other order commutes with that shift. So data that moves with it has the samples in order.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import CallGraph, Origin
from bpext.core.samples import second_run
from bpext.core.samples.input_views import View
from bpext.core.samples.layout import Layout
from bpext.core.samples.second_run import Evidence, Run, is_same
from bpext.errors import AssumedSamplesWarning, warn


def find(
    graph: CallGraph, origin: Origin, dim: int, ops: tuple[Operation, ...]
) -> list[tuple[Operation, View] | tuple[Edge, Layout]]:
    """The layouts of the data that `ops` read, or of tensors that were computed from that."""
    question = Shifted, dim, *(op.place for op in ops)
    answers, memo = second_run.answers_of(origin), second_run.memo_of(graph, origin, *question)
    if question not in answers:
        answers[question] = [] if memo.is_idle else list(_compare(graph, origin, dim, ops, memo))
    return [
        (graph.operations[place], View(shape, layout))
        if slot is None
        else (Edge(graph.operations[place], slot), layout)
        for place, slot, shape, layout in answers[question]
    ]


class Shifted(Run):
    def take(self, inputs: list[Tensor], batches: list[Tensor]) -> None:
        for x in batches:
            x.detach().copy_(_shifted(x.detach(), self.dim))


def _shifted(x: Tensor, dim: int) -> Tensor:
    return torch.cat([x.narrow(dim, 0, 1), x.narrow(dim, 0, x.shape[dim] - 1)], dim)


def _compare(
    graph: CallGraph, origin: Origin, dim: int, ops: tuple[Operation, ...], memo: second_run.Memo
) -> Iterator[tuple[int, int | None, torch.Size, Layout]]:
    found: dict[Evidence, None] = {}
    for op in ops:
        found |= dict.fromkeys(second_run.evidence(graph, origin, op))
    twins: dict[Run, dict[Evidence, tuple[int | None, bool]]] = {}

    def is_faithful(run: Run) -> bool:
        twins[run] = {one: run.twin(one.op, one.name) for one in found}
        return all(same for _, same in twins[run].values())

    if not found:
        return
    plain = second_run.best_run(memo, lambda: Run(graph, origin, dim), is_faithful)
    shifted, settled = Shifted(graph, origin, dim), set()
    shifted.go(memo.hooks, memo.needed)
    is_constant, assumed = not plain.failure, None
    for one, (number, repeats) in twins.get(plain, {}).items():
        if one.op in settled:
            continue
        before, after = torch_api.saved_tensor(one.op.node, one.name), None
        if number in shifted.nodes and second_run.is_alike(shifted.nodes[number], one.op):
            after = shifted.saved(number, one.name)
        if is_same(after, before):
            continue
        is_constant = False
        if after is None or after.shape != before.shape:
            continue
        layout, is_exact = _layout(before.detach(), after.detach(), plain.samples)
        if layout is None:
            return
        if not (is_exact and repeats):
            assumed = assumed or f"{layout.describe(before.shape)} at {one.op.label}"
        settled |= graph.leading_to([one.op])
        op, slot = one.edge or (one.op, None)
        yield op.place, slot, before.shape, layout
    memo.is_idle = is_constant
    if assumed:
        warn(
            AssumedSamplesWarning,
            f"{type(origin.module).__name__} returns no tensor that shows the samples, and they "
            "cannot be followed from its input: a second run draws other random numbers, or mixes "
            f"the batch outside PyTorch. They are assumed to lie in order along {assumed}. State "
            "them with `bpext.mark_samples(tensor, dim)` in `forward`.",
        )


def _layout(before: Tensor, after: Tensor, samples: int) -> tuple[Layout | None, bool]:
    """The one that explains the change best, and whether it does so exactly."""
    errors: dict[Layout, float] = {}
    is_reordered = False
    for axis, size in enumerate(before.shape):
        for inner in dict.fromkeys([size // samples, 1] if size and not size % samples else []):
            layout = Layout(samples, axis, inner)
            old, new = (
                layout.by_sample(x, axis).movedim(axis, 0).flatten(1) for x in (before, after)
            )
            if is_same(new, _shifted(old, 0)):
                return layout, True
            old, new = (x.cpu().double().nan_to_num(0, 0, 0) for x in (old, new))
            errors[layout] = float((new - _shifted(old, 0)).norm())
            weights = torch.arange(1, old.shape[1] + 1).double().sin()
            equal = torch.isclose((new @ weights)[:, None], old @ weights, 1e-9, 0)
            is_reordered |= bool(equal.any(1).all())
    if is_reordered or not errors:
        return None, False
    # Under much noise all fit alike, and the first is the likeliest.
    return next(x for x, error in errors.items() if error <= 1.2 * min(errors.values())), False
