"""Carry layouts from the anchors down to the parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Graph, Operation
from bpext.core.samples import lineage, penalties, regions
from bpext.core.samples.choices import (
    Choices,
    agreed_by_all,
    grouped_choices,
    input_choices,
    preferred,
)
from bpext.core.samples.layout import Groups, Layout
from bpext.core.samples.regions import Crossing


class Anchor(NamedTuple):
    """A tensor whose layout is given, unless the operations after it have a better claim.

    Attributes:
        over_layout: Holds even if later operations found another layout.
        over_shared: Holds even if later operations mix its samples.
    """

    layout: Layout | Groups
    over_layout: bool = True
    over_shared: bool = True


class Entry(NamedTuple):
    """A gradient from outside, such as a loss on an activation, that enters a shared tensor.

    `consumer` is `None` if the tensor is root `number` of the pass.
    """

    consumer: Operation | None
    number: int
    edge: Edge
    layout: Layout | Groups


@dataclass
class Layouts:
    """Where the samples lie in every tensor between the anchors and the parameters.

    It is a part of a plan, so its sizes are symbols. `guards.now` gives those of a step.

    Attributes:
        has_layout: The layouts, by slot, of the operations whose outputs all have one.
        handed: For each of those, the layouts that it alone implies for its inputs.
        shared: The batch sizes that meet at each other operation or leaf, in order.
        mixed: Shared tensors that some operation did see samples in.
        left_out: Tensors that receive a gradient which belongs to no sample.
        frontier: The tensors with a layout that receive a gradient from outside.
        regions: The compiled regions that a program of our own can serve.
        coupled: The operation at which one sample's loss reads another sample, if there is one.
    """

    has_layout: dict[Operation, dict[int, Any]] = field(default_factory=dict)
    handed: dict[Operation, list[Layout | None]] = field(default_factory=dict)
    shared: dict[Operation, list[int]] = field(default_factory=dict)
    mixed: list[Edge] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    left_out: list[Edge] = field(default_factory=list)
    frontier: dict[Edge, Any] = field(default_factory=dict)
    regions: dict[Operation, Crossing] = field(default_factory=dict)
    coupled: Operation | None = None

    def layout(self, edge: Edge | None) -> Layout | None:
        """Return the layout of a tensor whose samples lie along one axis."""
        layout = None if edge is None else self.has_layout.get(edge.op, {}).get(edge.slot)
        return layout if isinstance(layout, Layout) else None

    def batch_size(self, op: Operation) -> int:
        """Return the number of samples that share a tensor, in the current step."""
        return int(self.shared[op][-1])

    def __contains__(self, op: Operation) -> bool:
        return op in self.has_layout or op in self.shared or op in self.regions


class Sweep:
    """One pass down the graph, in which each operation claims layouts for its inputs.

    Args:
        graph: The graph.
        anchors: The tensors whose layout is given.
        owner: Tells the layout of any other tensor that receives a gradient from outside.
        penalty: Operations whose gradients belong to no sample, wherever they arrive.
        has_groups: Owners may lie on several axes. Otherwise such a tensor is shared.
    """

    def __init__(
        self,
        graph: Graph,
        anchors: Mapping[Edge, Anchor],
        owner: Callable[[Edge], Layout | None] = lambda edge: None,
        penalty: Container[Operation] = (),
        has_groups: bool = False,
    ) -> None:
        self.graph, self.anchors, self.owner, self.penalty = graph, anchors, owner, penalty
        self.has_groups = has_groups
        self.layouts = Layouts()
        # What each consumer has claimed for each slot.
        self.claims: dict[Operation, dict[int, list[tuple[Any, ...]]]] = {}
        self.sizes: dict[Operation, set[int]] = {}
        self.outside: dict[Operation, dict[int, list[tuple[Operation | None, int]]]] = {}
        self.contested: set[Edge] = set()
        # Tensors that a gradient penalty reads, and what only they were computed from.
        self.penalised: set[Edge] = set()

    def run(self, scope: Container[Operation], roots: Sequence[Edge] | None = None) -> Layouts:
        """Place the samples in `scope`, for gradients that start at `roots` or the graph's own."""
        for index, root in enumerate(self.graph.roots if roots is None else roots):
            self._from_outside(root, None, index)
        for op in self.graph.order:
            if op in scope:
                self._visit(op)
        return self.layouts

    def _claim(self, edge: Edge, choices: Choices, sizes: set[int]) -> None:
        self.sizes.setdefault(edge.op, set()).update(sizes)
        self.claims.setdefault(edge.op, {}).setdefault(edge.slot, []).append(tuple(choices))

    def _agreed(self, edge: Edge, claimed: list[tuple[Any, ...]]) -> Choices:
        if len(claimed) == 1 or not any(claimed):
            return [*claimed[0]]
        if not (choices := agreed_by_all(tuple(claimed), edge.shape)):
            self.contested.add(edge)
        return choices

    def _from_outside(self, edge: Edge, consumer: Operation | None, index: int) -> None:
        if consumer is not None and consumer in self.penalty:
            if penalties.sends_nothing(self.graph, consumer, index):
                return
            # Whatever else arrives at an output counts for its samples, by their definition.
            if edge not in self.anchors or penalties.differentiates_a_derivative(consumer):
                self.penalised.add(edge)
                return
        self.outside.setdefault(edge.op, {}).setdefault(edge.slot, []).append((consumer, index))

    def _visit(self, op: Operation) -> None:
        layouts, outside = self.layouts, self.outside.pop(op, {})
        claims = {s: self._agreed(Edge(op, s), x) for s, x in self.claims.pop(op, {}).items()}
        slots = range(len(op.shapes)) if self.penalised else ()
        penalised = [Edge(op, slot) for slot in slots if Edge(op, slot) in self.penalised]
        if op.leaf is not None:
            if claims:
                layouts.shared[op] = sorted(self.sizes[op])
            if outside or penalised:
                layouts.left_out.append(Edge(op, 0))
            return
        owned = self._settle(op, claims, outside)
        is_region = regions.is_region(op) and not penalised and op not in self.penalty
        if is_region and self._cross_region(op, claims, outside):
            return
        if not claims:
            for index, edge in enumerate(op.inputs):
                if edge is not None and (outside or op in self.penalty):
                    self._from_outside(edge, op, index)
                elif edge is not None and penalised:
                    self.penalised.add(edge)
            return
        sizes = self.sizes[op]
        if all(claims.values()) and len(sizes) == 1 and not op.source and not penalised:
            handed = self._note_layouts(op, claims, outside, owned)
        else:
            # The real gradient here is of no use: it includes the penalty's, or mixes samples.
            layouts.shared[op] = sorted(sizes)
            layouts.left_out += penalised
            self._note_shared(op, claims, outside, owned)
            handed = [[] for _ in op.inputs]
        for edge, choices in zip(op.inputs, handed):
            if edge is not None:
                self._claim(edge, choices, sizes)

    def _cross_region(
        self, op: Operation, claims: Mapping[int, Choices], outside: Collection[int]
    ) -> bool:
        """Place a compiled region by its own graph, if that can be done."""
        if not all(claims.values()):
            return False
        by_slot = {slot: preferred(op, slot, claim) for slot, claim in claims.items()}
        loose = {slot: regions.LOOSE for slot in outside if slot not in by_slot}
        # An output that nothing reads, such as logits beside their loss, still has an anchor. A
        # later one has to agree with it, since that may be a statistic of the batch.
        for slot in range(len(op.shapes) if loose else min(by_slot, default=0)):
            if (anchor := self.anchors.get(Edge(op, slot))) is not None:
                by_slot.setdefault(slot, anchor.layout)
        if (crossing := regions.cross(op, by_slot | loose)) is None:
            return False
        layouts, sizes = self.layouts, {crossing.samples.samples}
        layouts.regions[op] = crossing
        if placed := crossing.anchored | by_slot:
            layouts.has_layout[op], layouts.handed[op] = placed, [None] * len(op.inputs)
        layouts.frontier |= {Edge(op, slot): placed[slot] for slot in outside if slot in placed}
        if crossing.may_be_coupled:
            layouts.coupled = op
        for index, found in crossing.inputs.items():
            if found == regions.LOOSE:
                self._from_outside(op.input(index), op, index)
            else:
                self._claim(op.input(index), [found] if isinstance(found, Layout) else [], sizes)
        return True

    def _note_layouts(
        self,
        op: Operation,
        claims: Mapping[int, Choices],
        outside: Collection[int],
        owned: Container[int],
    ) -> list[Choices]:
        layouts = self.layouts
        by_slot = {slot: preferred(op, slot, claim) for slot, claim in claims.items()}
        layouts.has_layout[op] = by_slot
        for slot in outside:
            if slot in by_slot and (slot in owned or not by_slot[slot].has_gaps()):
                layouts.frontier[Edge(op, slot)] = by_slot[slot]
            else:
                layouts.left_out.append(Edge(op, slot))
        handed = grouped_choices(op, by_slot) if self.has_groups else None
        if handed is None:
            handed = input_choices(op, by_slot, {} if outside else claims)
        for edge, choices in zip(op.inputs, handed):
            if edge and not choices and _loses_scattered_rows(op, edge, by_slot):
                self.contested.add(edge)
        layouts.handed[op] = [choices[0] if choices else None for choices in handed]
        return handed

    def _settle(
        self, op: Operation, claims: dict[int, Choices], outside: Collection[int]
    ) -> dict[int, Layout | Groups]:
        """Apply anchors to `claims`. Return who owns the slots with a gradient from outside."""
        owned: dict[int, Layout | Groups] = {}
        for slot in {*claims, *outside}:
            edge, claim = Edge(op, slot), claims.get(slot)
            anchor = self.anchors.get(edge)
            if anchor is not None and (claim is None or self._holds(anchor, edge, claim)):
                owned[slot], claims[slot] = anchor.layout, [anchor.layout]
                if not anchor.over_layout and claim == [] and anchor.layout.samples > 1:
                    self.layouts.coupled = op  # A later part has mixed the samples of this one.
                others = self.sizes[op] if len(claims) > 1 else set()
                self.sizes[op] = {anchor.layout.samples} | others
            elif slot in outside and not op.source:
                layout = self.owner(edge) or (anchor and anchor.layout)
                if layout and self.sizes.setdefault(op, {layout.samples}) == {layout.samples}:
                    earlier = [] if claim is None else [tuple(claim)]
                    owned[slot], claims[slot] = layout, self._agreed(edge, [*earlier, (layout,)])
        return owned

    def _holds(self, anchor: Anchor, edge: Edge, claim: Choices) -> bool:
        if anchor.over_layout or claim:
            return anchor.over_layout
        if not anchor.over_shared or self.sizes[edge.op] != {anchor.layout.samples}:
            return False
        has_layout = self.layouts.has_layout
        return edge in self.contested or not lineage.is_broadcast(self.graph, edge.op, has_layout)

    def _note_shared(
        self,
        op: Operation,
        claims: Collection[int],
        outside: Mapping[int, list[tuple[Operation | None, int]]],
        owned: Mapping[int, Layout | Groups],
    ) -> None:
        layouts = self.layouts
        edges = [Edge(op, slot) for slot in claims]
        layouts.mixed += [edge for edge in edges if edge in self.contested]
        for slot, senders in outside.items():
            edge = Edge(op, slot)
            if slot in owned:
                layouts.entries += [Entry(*sender, edge, owned[slot]) for sender in senders]
            else:
                layouts.left_out.append(edge)


def _loses_scattered_rows(op: Operation, edge: Edge, layouts: Mapping[int, Any]) -> bool:
    """Tell whether a shared input is a batch that `op` mixes, and not one that it broadcasts."""
    if next(iter(layouts.values())).owners is None or edge.op.rearranged_leaf:
        return False
    return op.kind in kinds.RESHAPES | {"Bmm"} or kinds.is_attention(op.kind)
