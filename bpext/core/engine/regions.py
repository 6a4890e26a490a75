"""Serve a compiled region: run a program of our own in place of its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.compiled import parts
from bpext.core.compiled.region import Compiled, Region, Request
from bpext.core.engine.plan import Plan, Use
from bpext.core.forms import Need
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import regions
from bpext.errors import SampleLayoutError


class Summaries(NamedTuple):
    """A sink for parameters whose results follow from `needs` alone, without their forms.

    `take` gets their leaves, each need's values for all of them, and the batch size.
    """

    needs: tuple[Need, ...]
    take: Callable[[list[Operation], Mapping[Need, Sequence[Tensor]], int], None]


class RegionRun:
    """One run of a region's backward pass, which serves some walks.

    Args:
        op: The region.
        walks: Those that read the gradients which enter. All place the samples alike.
        returned: The inputs whose gradients the node is to return.
        wants_totals: The first walk's sink supplies `.grad` for the other inputs.
    """

    def __init__(
        self, op: Operation, walks: Sequence[Any], returned: Collection[int], wants_totals: bool
    ) -> None:
        self.op, self.walks, walk = op, walks, walks[0]
        plan: Plan = walk.plan
        crossing = plan.layouts.regions[op]
        self.samples, self.region = now(crossing.samples).samples, Region.of(op.node)
        is_alone = len(walks) == 1
        needs = walk.summaries.needs if is_alone and walk.summaries else ()
        if needs and wants_totals and Need.TOTAL not in needs:
            needs = *needs, Need.TOTAL
        stacks = is_alone and walk.stack_sink is not None
        key = RegionRun, op, needs, stacks, frozenset(returned), *(one.plan for one in walks)
        self.request, self.uses, self.read = plan.graph.planned(
            key, lambda: _request(op, walks, needs, stacks, returned)
        )
        shared = plan.graph.planned((regions.shared_places, op), lambda: regions.shared_places(op))
        self.given = regions.given_by(op, dict(now(crossing.outputs)), shared)
        self._results: tuple[Compiled, list[Any]] | None = None

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        sizes = torch_api.saved_sizes(self.op.node)
        compiled = self.region.program(self.given, self.request, sizes, arguments)
        arguments.append(self.given.samples)
        outputs = list(compiled.run(arguments))
        if compiled.has_check and not outputs.pop():
            raise SampleLayoutError(
                "In a compiled region, an index has brought the gradients of two samples into one "
                f"row. Compile only the parts around it. {regions.EAGER_STEP}"
            )
        self._results = compiled, outputs[compiled.outputs :]
        return outputs[: compiled.outputs]

    def hand_over(self) -> None:
        """Give the walks what the program has computed."""
        if self._results is None:
            return
        (compiled, results), self._results, walk = self._results, None, self.walks[0]
        results.reverse()  # A factor is freed as soon as its form is.
        given = (results.pop() for _ in range(len(results)))
        if self.read:
            found = {need: list(islice(given, len(self.read))) for need in self.request.needs}
            walk.summaries.take(self.read, found, self.samples)
        for places in compiled.stacks:
            walk.stack_sink([self.uses[place][0][1].edge.op for place in places], next(given))
        for place, labels, count in compiled.kept:
            form = parts.form_of(labels, list(islice(given, count)), self.samples)
            for number, use in self.uses[place]:
                self.walks[number].arrive(use.edge, form)

    def ahead(self, grads: Mapping[int, Tensor]) -> Sequence[Tensor | None]:
        """Run for gradients of our own, and leave the node as it is. Returns the inputs'."""
        op, slots = self.op, self.region.slots
        tangents: list[Tensor | None] = [None] * len(op.shapes)
        for slot in slots:
            edge = Edge(op, slot)
            tangents[slot] = grads[slot].to(edge.dtype) if slot in grads else edge.zeros()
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
    )
    return request, uses, [leaves[place] for place in read]
