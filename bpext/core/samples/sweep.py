"""Carry layouts from the anchors down to the parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bpext.core.graph import Edge, Graph, Operation
from bpext.core.samples import probe, transfer
from bpext.core.samples.layout import NOBODY, Layout, completed, merge, whole


class Anchor(NamedTuple):
    """A tensor whose layout is given, unless the operations after it have a better claim.

    Attributes:
        over_packed: Holds even if later operations found another layout.
        over_shared: Holds even if later operations mix its samples.
    """

    layout: Layout
    over_packed: bool = True
    over_shared: bool = True


class Entry(NamedTuple):
    """A gradient from outside, such as a loss on an activation, that enters a shared tensor.

    `consumer` is `None` if the tensor is root `number` of the pass.
    """

    consumer: Operation | None
    number: int
    edge: Edge
    layout: Layout


@dataclass
class Placement:
    """Where the samples lie in every tensor between the anchors and the parameters.

    Attributes:
        packed: The layouts, by slot, of the operations whose outputs all have one.
        handed: For each of those, the layouts that it alone implies for its inputs.
        shared: The batch sizes that meet at each of the other operations, leaves included.
        mixed: Shared tensors that some operation did see samples in.
        left_out: Tensors that receive a gradient which belongs to no sample.
        frontier: The packed tensors that receive a gradient from outside.
    """

    packed: dict[Operation, dict[int, Layout]] = field(default_factory=dict)
    handed: dict[Operation, list[Layout | None]] = field(default_factory=dict)
    shared: dict[Operation, set[int]] = field(default_factory=dict)
    mixed: list[Edge] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    left_out: list[Edge] = field(default_factory=list)
    frontier: dict[Edge, Layout] = field(default_factory=dict)

    def layout(self, edge: Edge | None) -> Layout | None:
        layouts = None if edge is None else self.packed.get(edge.op)
        return None if edge is None or layouts is None else layouts.get(edge.slot)

    def __contains__(self, op: Operation) -> bool:
        return op in self.packed or op in self.shared


def input_layouts(op: Operation, outputs: Mapping[int, Layout]) -> list[Layout | None]:
    """The layouts that `op` implies for its inputs: by rule if there is one, else measured."""
    key = tuple(outputs.items())
    if key not in op.transfers:
        op.transfers[key] = _input_layouts(op, outputs)
    found: list[Layout | None] = op.transfers[key]
    return found


def _input_layouts(op: Operation, outputs: Mapping[int, Layout]) -> list[Layout | None]:
    first = next(iter(outputs.values()))
    if first.samples == 1:
        return [_all_of(edge, 1, 0) for edge in op.inputs]
    by_slot = [transfer.by_rule(op, slot, layout) for slot, layout in outputs.items()]
    known = [layouts for layouts in by_slot if layouts is not None]
    found = known[0] if len(known) == len(by_slot) else probe.input_layouts(op, outputs)
    for other in known[1:] if len(known) == len(by_slot) else ():
        found = [a and b and e and merge(a, b, e.shape) for a, b, e in zip(found, other, op.inputs)]
    if first.owners is not None:
        # Whatever an operation does inside one sample, it cannot mix it with another.
        present = set().union(*(layout.present() for layout in outputs.values()))
        if len(present) <= 1:
            owner = max(present, default=NOBODY)
            found = [x or _all_of(edge, first.samples, owner) for x, edge in zip(found, op.inputs)]
    return found


def _all_of(edge: Edge | None, samples: int, owner: int) -> Layout | None:
    return None if edge is None or edge.op.rearranged_leaf else whole(samples, owner, edge.shape)


class _Sweep:
    def __init__(
        self, anchors: Mapping[Edge, Anchor], owner: Callable[[Edge], Layout | None]
    ) -> None:
        self.anchors, self.owner = anchors, owner
        self.placement = Placement()
        # What the consumers visited so far say about each slot. `None` means shared.
        self.claims: dict[Operation, dict[int, Layout | None]] = {}
        self.sizes: dict[Operation, set[int]] = {}
        self.outside: dict[Operation, dict[int, list[tuple[Operation | None, int]]]] = {}
        self.contested: set[Edge] = set()

    def claim(self, edge: Edge, layout: Layout | None, sizes: set[int]) -> None:
        claims = self.claims.setdefault(edge.op, {})
        self.sizes.setdefault(edge.op, set()).update(sizes)
        if edge.slot in claims:
            earlier = claims[edge.slot]
            merged = earlier and layout and merge(earlier, layout, edge.shape)
            if merged is None and (earlier or layout):
                self.contested.add(edge)
            layout = merged
        claims[edge.slot] = layout

    def from_outside(self, edge: Edge, consumer: Operation | None, index: int) -> None:
        self.outside.setdefault(edge.op, {}).setdefault(edge.slot, []).append((consumer, index))

    def visit(self, op: Operation) -> None:
        placement, outside = self.placement, self.outside.pop(op, {})
        if op.leaf is not None:
            if op in self.claims:
                placement.shared[op] = self.sizes[op]
            if outside:
                placement.left_out.append(Edge(op, 0))
            return
        owned = self._settle(op, outside)
        claims = self.claims.pop(op, None)
        if claims is None:
            for index, edge in enumerate(op.inputs):
                if edge is not None:
                    self.from_outside(edge, op, index)
            return
        sizes = self.sizes[op]
        layouts = {slot: completed(layout) for slot, layout in claims.items() if layout}
        if len(layouts) == len(claims) and len(sizes) == 1 and not op.source:
            placement.packed[op] = layouts
            handed = placement.handed[op] = input_layouts(op, layouts)
            for slot in outside:
                if slot in layouts and (
                    slot in owned or NOBODY not in (layouts[slot].owners or ())
                ):
                    placement.frontier[Edge(op, slot)] = layouts[slot]
                else:
                    placement.left_out.append(Edge(op, slot))
        else:
            placement.shared[op] = sizes
            handed = [None] * len(op.inputs)
            self._note_shared(op, claims, outside, owned)
        for edge, layout in zip(op.inputs, handed):
            if edge is not None:
                self.claim(edge, layout, sizes)

    def _settle(self, op: Operation, outside: Collection[int]) -> dict[int, Layout]:
        """Apply anchors, and return who owns the slots that get a gradient from outside."""
        owned = {}
        for slot in {*self.claims.get(op, ()), *outside}:
            edge, claims = Edge(op, slot), self.claims.get(op, {})
            anchor = self.anchors.get(edge)
            if anchor is not None and self._holds(anchor, edge):
                self.claims.setdefault(op, {})[slot] = owned[slot] = anchor.layout
                others = self.sizes[op] if len(claims) > 1 else set()
                self.sizes[op] = {anchor.layout.samples} | others
            elif slot in outside and not op.source:
                layout = self.owner(edge) or (anchor and anchor.layout)
                if layout and self.sizes.get(op, {layout.samples}) == {layout.samples}:
                    owned[slot] = layout
                    self.claim(edge, layout, {layout.samples})
        return owned

    def _holds(self, anchor: Anchor, edge: Edge) -> bool:
        claims = self.claims.get(edge.op, {})
        if edge.slot not in claims:
            return True
        if anchor.over_packed or claims[edge.slot] is not None:
            return anchor.over_packed
        return anchor.over_shared and self.sizes[edge.op] == {anchor.layout.samples}

    def _note_shared(
        self,
        op: Operation,
        claims: Collection[int],
        outside: Mapping[int, list[tuple[Operation | None, int]]],
        owned: Mapping[int, Layout],
    ) -> None:
        placement = self.placement
        edges = [Edge(op, slot) for slot in claims]
        placement.mixed += [edge for edge in edges if edge in self.contested]
        for slot, senders in outside.items():
            edge = Edge(op, slot)
            if slot in owned:
                placement.entries += [Entry(*sender, edge, owned[slot]) for sender in senders]
            else:
                placement.left_out.append(edge)


def sweep(
    graph: Graph,
    scope: Container[Operation],
    anchors: Mapping[Edge, Anchor],
    owner: Callable[[Edge], Layout | None] = lambda edge: None,
) -> Placement:
    """Place the samples in the operations of `scope`.

    Args:
        graph: The graph.
        scope: The operations that lead to a parameter of interest.
        anchors: The tensors whose layout is given.
        owner: Tells the layout of any other tensor that receives a gradient from outside.
    """
    state = _Sweep(anchors, owner)
    for index, root in enumerate(graph.roots):
        state.from_outside(root, None, index)
    for op in graph.order:
        if op in scope:
            state.visit(op)
    return state.placement
