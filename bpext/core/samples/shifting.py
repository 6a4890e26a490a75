"""Find the samples in data that cannot be followed, such as what comes back from NumPy.

The model runs on a batch in which each sample has moved one place on, and the first also stays.
No other order commutes with that shift. So data that moves with it has the samples in order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import CallGraph, Origin
from bpext.core.samples import second_run
from bpext.core.samples.input_views import View
from bpext.core.samples.layout import Layout
from bpext.core.samples.second_run import Evidence, Memo, Run, is_same
from bpext.errors import AssumedSamplesWarning, warn


def find(
    graph: CallGraph, origin: Origin, dim: int, ops: tuple[Operation, ...], is_all: bool
) -> list[tuple[Operation, View] | tuple[Edge, Layout]]:
    """The layouts of the data that `ops` read, or of tensors that were computed from that.

    `is_all` says that no samples were found elsewhere. Then the data may also be pure noise, or of
    a model that cannot run again.
    """
    question = Shifted, dim, is_all, *(op.place for op in ops)
    answers, memo = (
        second_run.answers_of(graph, origin),
        second_run.memo_of(graph, origin, *question),
    )
    if question not in answers:
        found = () if memo.is_idle else _compare(graph, origin, dim, ops, is_all, memo)
        answers[question] = list(found)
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
    graph: CallGraph, origin: Origin, dim: int, ops: Iterable[Operation], is_all: bool, memo: Memo
) -> Iterator[tuple[int, int | None, torch.Size, Layout]]:
    found = dict.fromkeys(x for op in ops for x in second_run.evidence(graph, origin, op))
    twins: dict[Run, dict[Evidence, tuple[int | None, bool]]] = {}

    def is_faithful(run: Run) -> bool:
        twins[run] = {one: run.twin(one.op, one.name) for one in found}
        return all(same for _, same in twins[run].values())

    if not found:
        return
    plain = second_run.best_run(memo, lambda: Run(graph, origin, dim), is_faithful)
    shifted, settled, assumed = Shifted(graph, origin, dim), set[Operation](), ""
    shifted.go(memo.hooks, memo.needed)
    pairs = [
        (one, one.op.tensor(one.name).detach(), shifted.saved(number, one.name), repeats)
        for one, (number, repeats) in twins.get(plain, {}).items()
        if number in shifted.nodes and second_run.is_alike(shifted.nodes[number], one.op)
    ]
    if plain.failure:
        pairs = [(one, x := one.op.tensor(one.name).detach(), x, False) for one in found]
    changed = [pair for pair in pairs if not is_same(pair[2], pair[1])]
    memo.is_idle = len(pairs) == len(found) and not (changed or is_all or plain.failure)
    for one, before, after, repeats in changed or (pairs if is_all else ()):
        if one.op in settled or after is None or after.shape != before.shape:
            continue
        layouts, is_exact = _layouts(before, after.detach(), plain.samples, dim)
        if changed and not is_exact and any(_is_reordered(before, after, x) for x in layouts):
            return
        if not layouts:
            continue
        if not (is_exact and repeats and changed):
            assumed = assumed or f"{layouts[0].describe(before.shape)} at {one.op.label}"
        settled |= graph.leading_to([one.op])
        op, slot = one.edge or (one.op, None)
        yield op.place, slot, before.shape, layouts[0]
    if assumed:
        cause = plain.failure or "its data is random, or is mixed outside PyTorch"
        warn(
            AssumedSamplesWarning,
            f"{type(origin.module).__name__} returns no tensor that shows the samples, and they "
            f"cannot be followed from its input: {cause}. "
            f"They are assumed to lie in order along {assumed}. State them with "
            "`bpext.mark_samples(tensor, dim)` in `forward`.",
        )


def _layouts(before: Tensor, after: Tensor, samples: int, dim: int) -> tuple[list[Layout], bool]:
    """All that fit, with the one first that explains the change best; and whether exactly."""
    errors: dict[Layout, float] = {}
    for axis, size in sorted(enumerate(before.shape), key=lambda x: x != (dim, samples)):
        inners = [size // samples, 1] if size and not size % samples else []
        for inner in dict.fromkeys(inners[::-1] if dim else inners):
            layout = Layout(samples, axis, inner)
            expected, found = _shifted(_rows(before, layout), 0), _rows(after, layout)
            if is_same(found, expected):
                return [layout], True
            errors[layout] = float((_plain(found) - _plain(expected)).norm())
    if before.equal(after):
        return list(errors), False
    # Under much noise all fit alike, and the first is the likeliest.
    return sorted(errors, key=lambda x: errors[x] > 2 * min(errors.values())), False


def _is_reordered(before: Tensor, after: Tensor, layout: Layout) -> bool:
    """Whether the same rows are there again, but elsewhere."""
    old, new = (_plain(_rows(x.detach(), layout)) for x in (before, after))
    weights = torch.arange(1, old.shape[1] + 1, device="cpu").double().sin()
    return bool(torch.isclose((new @ weights)[:, None], old @ weights, 1e-9, 0).any(1).all())


def _rows(x: Tensor, layout: Layout) -> Tensor:
    return layout.by_sample(x, layout.axis).movedim(layout.axis, 0).flatten(1)


def _plain(x: Tensor) -> Tensor:
    return x.cpu().double().nan_to_num(0, 0, 0)
