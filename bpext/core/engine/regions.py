"""Serve a compiled region: run a program of our own in place of its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.compiled import parts
from bpext.core.compiled.programs import Compiled, Request
from bpext.core.compiled.region import Given, Region
from bpext.core.engine.plan import Plan, Use
from bpext.core.forms import Form, Need
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import regions
from bpext.errors import SampleLayoutError


class SecondRun(NamedTuple):
    """The arguments of a region's backward pass, which stand for some of its gradients."""

    region: Region
    given: Given
    sizes: tuple[Any, ...]
    arguments: list[Any]
    places: tuple[int, ...]

    def weighted_sums(self, weights: Tensor) -> Sequence[Tensor]:
        """Return for each the sum of weights[n] * g[n], in memory of its own."""
        arguments, request = [*self.arguments, weights], Request(weighted=self.places)
        return self.region.program(self.given, request, self.sizes, arguments).run(arguments)


#: Leaves, and what their weighted sums can be taken of: a stack [L, 1, N, *P], or one's form.
Held = tuple[list[Operation], Tensor | Form | SecondRun]


class Summaries(NamedTuple):
    """A sink for parameters whose results follow from `needs`, and perhaps from weighted sums.

    Attributes:
        take: Gets their leaves, each need's values for all, and the batch size.
        gives_totals: The sink supplies `.grad`.
        hold: Gets what is held for weighted sums, and each leaf's squared norms.
    """

    needs: tuple[Need, ...]
    take: Callable[[list[Operation], Mapping[Need, Sequence[Tensor]], int], None]
    gives_totals: bool = False
    hold: Callable[[list[Held], Mapping[Operation, Tensor]], None] | None = None


class RegionRun:
    """One run of a region's backward pass, which serves some walks.

    Args:
        op: The region.
        walks: Those that read the gradients which enter. All place the samples alike.
        returned: The inputs whose gradients the node is to return.
        wants_totals: Others are awaited, so that the first walk's sink may have to supply them.
    """

    def __init__(
        self, op: Operation, walks: Sequence[Any], returned: Collection[int], wants_totals: bool
    ) -> None:
        self.op, self.walks, walk = op, walks, walks[0]
        plan: Plan = walk.plan
        crossing = plan.layouts.regions[op]
        self.samples, self.region = now(crossing.samples).samples, Region.of(op.node)
        is_alone = len(walks) == 1
        sink: Summaries | None = walk.summaries if is_alone else None
        # What a user's code may write into is not held as it is.
        needs = sink.needs if sink and not (sink.hold and walk.copies) else ()
        weighs = bool(sink and needs and sink.hold)
        if sink and needs and wants_totals and sink.gives_totals and Need.TOTAL not in needs:
            needs = *needs, Need.TOTAL
        options = needs, weighs, is_alone and walk.stack_sink is not None, frozenset(returned)
        key = RegionRun, op, options, *(one.plan for one in walks)
        self.request, self.uses, self.read = plan.graph.planned(
            key, lambda: _request(op, walks, *options)
        )
        shared = plan.graph.planned((regions.shared_places, op), lambda: regions.shared_places(op))
        self.given = regions.given_by(op, dict(now(crossing.outputs)), shared)
        self._results: tuple[Compiled, list[Any], list[Held]] | None = None

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        sizes = torch_api.saved_sizes(self.op.node)
        arguments.append(self.given.samples)
        held: list[Held] = []
        with torch_api.without_autocast():  # A node inherits that of the call of `backward`.
            compiled = self.region.program(self.given, self.request, sizes, arguments)
            if compiled.runs_again:
                again = SecondRun(self.region, self.given, sizes, arguments[:-1], self.request.read)
                held.append((self.read, again))
            outputs = list(compiled.run(arguments))
        if compiled.has_check and not outputs.pop():
            raise SampleLayoutError(
                "In a compiled region, an index has brought the gradients of two samples into one "
                f"row. Compile only the parts around it. {regions.EAGER_STEP}"
            )
        self._results = compiled, outputs[compiled.outputs :], held
        return outputs[: compiled.outputs]

    def hand_over(self) -> None:
        """Give the walks what the program has computed."""
        if self._results is None:
            return
        (compiled, results, held), self._results, walk = self._results, None, self.walks[0]
        results.reverse()  # A factor is freed as soon as its form is.
        given = (results.pop() for _ in range(len(results)))
        found = {need: list(islice(given, len(self.read))) for need in self.request.needs}
        for places in compiled.stacks:
            leaves = [self.uses[place][0][1].edge.op for place in places]
            if self.request.weighs_later:
                held.append((leaves, next(given)))
            else:
                walk.stack_sink(leaves, next(given))
        for place, labels, count in compiled.kept:
            factors = [x.clone() if walk.copies else x for x in islice(given, count)]
            form = parts.form_of(labels, factors, self.samples)
            if place not in self.request.kept:
                held.append(([self.uses[place][0][1].edge.op], form))
                continue
            for number, use in self.uses[place]:
                self.walks[number].arrive(use.edge, form)
        if self.read:
            walk.summaries.take(self.read, found, self.samples)
        if held:
            walk.summaries.hold(held, dict(zip(self.read, found[Need.SQUARED_NORMS])))

    def ahead(self, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Run for gradients of our own, and leave the node as it is. Returns the inputs'."""
        op = self.op
        tangents: list[Tensor | None] = [None] * len(op.shapes)
        for slot in self.region.slots:
            edge, grad = Edge(op, slot), grads[slot]
            tangents[slot] = edge.zeros() if grad is None else grad.to(edge.dtype)
        torch_api.set_program(op.node, self)
        try:
            results = torch_api.call_node(op.node, tangents)
        finally:
            torch_api.set_program(op.node, None)
        self.hand_over()
        return results


def _request(
    op: Operation,
    walks: Sequence[Any],
    needs: tuple[Need, ...],
    weighs_later: bool,
    stacks: bool,
    returned: Collection[int],
) -> tuple[Request, dict[int, list[tuple[int, Use]]], list[Operation]]:
    """Return what to ask, each place's uses with their walks' numbers, and the leaves to read."""
    places, plan = torch_api.gradient_places(op.node), walks[0].plan
    uses: dict[int, list[tuple[int, Use]]] = {}
    for number, walk in enumerate(walks):
        for use in walk.plan.uses.get(op, ()):
            uses.setdefault(places[use.number], []).append((number, use))
    leaves = {place: own[0][1].edge.op for place, own in uses.items()}
    single = [place for place, leaf in leaves.items() if plan.is_used_once(leaf)]
    read = tuple(single) if needs else ()
    request = Request(
        frozenset(places[index] for index in returned),
        needs,
        read,
        frozenset(single if stacks and not needs else ()),
        frozenset(uses).difference(read),
        weighs_later and bool(read),
    )
    return request, uses, [leaves[place] for place in read]
