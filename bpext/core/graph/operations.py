"""Autograd's graph as operations and edges. The structure outlives a step; the nodes do not."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.guards import Guards

T = TypeVar("T")
#: The inputs that decide the shape and the dtype of an operation's outputs.
_SIZES_FROM: dict[str, tuple[int, ...]] = {
    "Addmm": (1, 2),
    **dict.fromkeys(["Add", "Mm", "Mul"], (0, 1)),
    **dict.fromkeys([*kinds.PERMUTATIONS, "Alias", "Clone", "NativeLayerNorm", "Unbind"], (0,)),
    **dict.fromkeys(["Gelu", "Neg", "Relu", "Rsqrt", "Silu", "Tanh"], (0,)),
}
_PRODUCTS = "Mm", "Addmm"


class Operation:
    """An autograd node, described as the forward operation that it differentiates.

    Attributes:
        place: The node's index in a `Scan`.
        kind: The node's class name without "Backward".
        inputs: The edge of each input, or `None` where no gradient flows.
        node: That of the current step.
        leaf: The tensor of the current step, if the node stands for a leaf such as a parameter.
        source: The leaf's operation, if this only rearranges a leaf's numbers.
        read_slots: The outputs that are roots, or inputs of other operations.
        sized_by: The tensors that may decide the shape and the dtype of its outputs.
        sequence: What the spans of calls know it by: its rank in the order in which the nodes
            were made, if one thread made them all.
    """

    __slots__ = (
        *("_shapes", "_symbols", "guards", "inputs", "kind"),
        *("leaf", "node", "place", "read_slots", "sequence", "sized_by", "source"),
    )

    def __init__(self, place: int, node: torch_api.Node, guards: Guards) -> None:
        self.place, self.node, self.guards = place, node, guards
        self.kind = kinds.kind_of(node)
        self.inputs: list[Edge | None] = []
        self.leaf: Any = node.variable if self.kind == "AccumulateGrad" else None
        self.source: Operation | None = None
        self.sized_by: Sequence[Edge] = ()
        self.read_slots: set[int] = set()
        self.sequence = 0
        self._shapes: list[tuple[int, ...]] | None = None
        self._symbols: list[tuple[int, ...]] | None = None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each output. While a plan is made, the sizes are symbols."""
        if self.guards.recording:
            return self._find_symbols() if self._symbols is None else self._symbols
        if self._shapes is None:
            self._shapes = [tuple(meta.shape) for meta in torch_api.output_metadata(self.node)]
        return self._shapes

    def _find_symbols(self) -> list[tuple[int, ...]]:
        waiting = [self]  # A residual stream is a chain that would exhaust the stack.
        while self._symbols is None:
            edges = (op := waiting[-1]).sized_by
            if unknown := [edge.op for edge in edges if edge.op._symbols is None]:
                waiting.append(unknown[0])
            else:
                op._symbols = op._derived_shapes() or op.guards.shapes(op.place, op.node)
                waiting.pop()
        return self._symbols

    def _derived_shapes(self) -> list[tuple[int, ...]] | None:
        """Derive the outputs' shapes from the inputs', if they follow. That spares them a guard."""
        if not self.sized_by:
            return None
        first, last = self.sized_by[0], self.sized_by[-1]
        if self.kind in kinds.PERMUTATIONS:
            return [tuple([first.shape[axis] for axis in self.permutation])]
        if self.kind == "Unbind":
            sizes = list(first.shape)
            count = sizes.pop(self.option("dim"))
            return [tuple(sizes)] * count
        if self.kind in _PRODUCTS:
            return [(first.shape[0], last.shape[1])]
        # Sizes are compared by identity: `==` would tie the plan to those that differ.
        if self.kind == "View":
            fits = first.shape and first.shape[-1] is last.shape[0] and last.shape[0] != 0
            return [(math.prod(first.shape[:-1]), last.shape[0])] if fits else None
        is_same = [*map(id, first.shape)] == [*map(id, last.shape)]
        return [first.shape] if first is last or (is_same and first.dtype is last.dtype) else None

    @property
    def rearranged_leaf(self) -> Operation | None:
        """The leaf's operation, if this is that leaf or only rearranges its numbers."""
        return self if self.leaf is not None else self.source

    @property
    def label(self) -> str:
        """A name for messages."""
        return kinds.without_suffix(self.node.name().split("::")[-1])

    @property
    def effective_kind(self) -> str:
        """The kind, also of an operation that ran in place on a view."""
        if self.kind != "CopySlices":
            return self.kind
        return self.guards.read(self.place, self.node, _wrapped_kind)

    def input(self, index: int) -> Edge:
        """Return an input that is known to need a gradient."""
        edge = self.inputs[index]
        assert edge is not None
        return edge

    def input_shape(self, index: int) -> tuple[int, ...] | None:
        edge = self.inputs[index]
        return None if edge is None else edge.shape

    def option(self, name: str) -> Any:
        reader = torch_api.option_reader(name)
        return torch_api.signed(self.guards.read(self.place, self.node, reader))

    def option_or(self, name: str, default: Any) -> Any:
        """Return an option that only some variants of the operation have."""
        return self.option(name) if torch_api.has_saved(self.node, name) else default

    @property
    def is_plain_sum(self) -> bool:
        return self.kind == "Add" and self.option_or("alpha", 1) == 1

    @property
    def uses_batch_statistics(self) -> bool:
        """For the kinds of BatchNorm."""
        return bool(self.option_or("training", self.kind == "BatchNormWithUpdate"))

    @property
    def permutation(self) -> list[int]:
        """For each output axis of a transposition, the input axis that it was."""
        order = list(range(len(self.input(0).shape)))
        if self.kind == "T" or not order:
            return order[::-1]
        if self.kind == "Permute":
            return [dim % len(order) for dim in self.option("dims")]
        first, second = self.option("dim0"), self.option("dim1")
        order[first], order[second] = order[second], order[first]
        return order

    def tensor(self, name: str) -> Any:
        """Return a saved tensor. A plan reads one through `observe`, or else serves one step."""
        if self.guards.recording:
            self.guards.reusable = False
        return torch_api.saved_tensor(self.node, name)

    def observe(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Call `function(self, *arguments)`, which depends on values, in this and each step."""
        return self.guards.observe(function, self, *arguments)


def _note_deciding_inputs(op: Operation) -> None:
    wanted = _SIZES_FROM[op.kind]
    edges = [edge for index, edge in enumerate(op.inputs) if edge and index in wanted]
    if len(edges) == len(wanted):
        op.sized_by = edges
        rows, weight = edges[0].op, edges[-1]
        is_data = rows.kind == "View" and not rows.source
        if op.kind in _PRODUCTS and is_data and weight.op.rearranged_leaf:
            # The product has run, so the view is a matrix of the weight's width.
            rows.sized_by = rows.input(0), weight


def _wrapped_kind(node: torch_api.Node) -> str:
    return kinds.kind_of(torch_api.wrapped_node(node))


class Edge(NamedTuple):
    """A tensor of the forward pass: output number `slot` of an operation."""

    op: Operation
    slot: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.op.shapes[self.slot]

    def zeros(self, *leading: int) -> Tensor:
        meta = torch_api.output_metadata(self.op.node)[self.slot]
        return torch.zeros((*leading, *meta.shape), dtype=meta.dtype, device=meta.device)

    @property
    def dtype(self) -> torch.dtype:
        if self.op.guards.recording:
            _ = self.op.shapes  # Their guard covers the dtype.
        dtype: torch.dtype = torch_api.output_metadata(self.op.node)[self.slot].dtype
        return dtype


class Scan:
    """The nodes below some roots, from one walk.

    Attributes:
        places: The index of each node.
        leaves: The tensor of each node that stands for one, by that index.
        key: Equal for two steps if their nodes have the same types and wiring.
    """

    def __init__(self, roots: Sequence[Tensor | GradientEdge]) -> None:
        nodes: list[Any] = []
        places: dict[Any, int] = {None: -1}
        ends = []
        for node, slot in map(node_and_slot, roots):
            if node not in places:
                places[node] = len(nodes)
                nodes.append(node)
            ends.append((places[node], slot))
        self.nodes, self.places, self.roots = nodes, places, tuple(ends)
        self.leaves: dict[int, Tensor] = {}
        wiring: list[int | None] = []
        note, leaf_type = wiring.append, torch_api.LeafNode
        for node in nodes:
            if type(node) is leaf_type:
                self.leaves[places[node]] = node.variable
                continue
            for following, slot in node.next_functions:
                place = places.get(following)
                if place is None:
                    place = places[following] = len(nodes)
                    nodes.append(following)
                note(place)
                if slot:
                    note(-1 - slot)
            note(None)
        self.key = self.roots, tuple(wiring), types_of(nodes)


def types_of(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Return the values' classes for a key, which must not keep alive what a class refers to."""
    return tuple(map(weakref.ref, map(type, values)))


class Graph:
    """The structure of a scan, which other steps' nodes can be bound to.

    Args:
        scan: The nodes.
        earlier: Graphs of the same key, which these nodes do not fit.

    Attributes:
        operations: All of them, by their place.
        order: The same, each before those that made its inputs.
        consumers: For each operation, the (operation, input index) pairs that read it.
    """

    def __init__(self, scan: Scan, earlier: Sequence[Graph] = ()) -> None:
        self.guards: Guards = Guards([graph.guards for graph in earlier])
        self.scan = scan
        ops = [Operation(place, node, self.guards) for place, node in enumerate(scan.nodes)]
        self.operations = ops
        self.consumers: dict[Operation, list[tuple[Operation, int]]] = {op: [] for op in ops}
        self.roots = [Edge(ops[place], slot) for place, slot in scan.roots]
        for op in [op for op in ops if op.kind != kinds.SHARD_MARKER]:
            op.inputs = [self.edge(node, slot) for node, slot in op.node.next_functions]
            for index, edge in enumerate(op.inputs):
                if edge is not None:
                    self.consumers[edge.op].append((op, index))
                    edge.op.read_slots.add(edge.slot)
        for root in self.roots:
            root.op.read_slots.add(root.slot)
        self.order = self._sorted()
        self._ranks = {op: rank for rank, op in enumerate(self.order)}
        for op in reversed(self.order):
            if op.kind in kinds.REARRANGEMENTS and op.inputs[0] is not None:
                op.source = op.inputs[0].op.rearranged_leaf
            if op.kind in _SIZES_FROM:
                _note_deciding_inputs(op)

    def _sorted(self) -> list[Operation]:
        waiting = {op: len(consumers) for op, consumers in self.consumers.items()}
        ready = [op for op, count in waiting.items() if not count]
        order = []
        while ready:
            op = ready.pop()
            order.append(op)
            for edge in op.inputs:
                if edge is not None:
                    waiting[edge.op] -= 1
                    if not waiting[edge.op]:
                        ready.append(edge.op)
        return order

    def bind(self, scan: Any) -> None:
        """Describe the nodes of a scan with the same key."""
        self.scan, ops = scan, self.operations
        for op, node in zip(ops, scan.nodes):
            op.node = node
        for place, leaf in scan.leaves.items():
            ops[place].leaf = leaf

    def unbind(self) -> None:
        del self.scan
        for op in self.operations:
            op.node = op.leaf = op._shapes = None

    def edge(self, node: torch_api.Node, slot: int) -> Edge | None:
        place = self.scan.places.get(node, -1)
        if place >= 0 and self.operations[place].kind == kinds.SHARD_MARKER:
            return self.edge(*node.next_functions[slot])
        return None if place < 0 else Edge(self.operations[place], slot)

    def ordered(self, ops: Iterable[Operation]) -> list[Operation]:
        return sorted(ops, key=self._ranks.__getitem__)

    def leading_to(
        self, targets: Iterable[Operation], within: Container[Operation] | None = None
    ) -> set[Operation]:
        """Return the targets and every operation computed from one, by way of `within`."""
        found = set(targets)
        unseen = list(found)
        while unseen:
            for consumer, _ in self.consumers[unseen.pop()]:
                if consumer not in found and (within is None or consumer in within):
                    found.add(consumer)
                    unseen.append(consumer)
        return found


def upstream(starts: Iterable[Operation], stop: Container[Operation] = ()) -> set[Operation]:
    """Return the starts and every operation that one was computed from, short of `stop`."""
    found = set(starts)
    unseen = list(found)
    while unseen:
        for edge in unseen.pop().inputs:
            if edge is not None and edge.op not in found and edge.op not in stop:
                found.add(edge.op)
                unseen.append(edge.op)
    return found


def node_and_slot(target: Tensor | GradientEdge) -> tuple[torch_api.Node, int]:
    """Return the node that takes the gradient, if one is needed, and the slot there."""
    if not isinstance(target, Tensor):
        return target.node, target.output_nr
    if target.grad_fn is None and target.requires_grad:
        return torch.autograd.graph.get_gradient_edge(target)[:2]
    return target.grad_fn, target.output_nr
