"""A snapshot of the autograd graph of one backward pass."""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.recording.calls import DISABLED, MARKS, STATED, Call, Mark, edge_of

RESHAPES = frozenset(["View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"])
PERMUTATIONS = frozenset(["T", "Transpose", "Permute"])
SPLITS = frozenset(["Split", "SplitWithSizes", "UnsafeSplit", "UnsafeSplitWithSizes"])
COPIES = frozenset(["Alias", "Clone", "ToCopy"])
REARRANGEMENTS = RESHAPES | PERMUTATIONS | SPLITS | COPIES


@functools.cache
def kind_of(node_type: type) -> str:
    if issubclass(node_type, torch.autograd.function.BackwardCFunction):
        return "Function"  # Its name is the user's choice, and says nothing of what it does.
    return re.sub(r"Backwards?\d*$", "", node_type.__name__)


class Operation:
    """An autograd node, described as the forward operation that it differentiates.

    Attributes:
        kind: The node's class name without "Backward".
        inputs: The edge of each input, or `None` where no gradient flows.
        leaf: The tensor, if this node stands for a leaf such as a parameter.
        source: The leaf's operation, if this only rearranges a leaf's numbers.
    """

    __slots__ = ("_shapes", "inputs", "kind", "leaf", "node", "source", "transfers")

    def __init__(self, node: torch_api.Node) -> None:
        self.node = node
        self.kind = kind_of(type(node))  # type: ignore[arg-type]
        self.inputs: list[Edge | None] = []
        self.leaf: Tensor | None = node.variable if self.kind == "AccumulateGrad" else None
        self.source: Operation | None = None
        self.transfers: dict[Any, Any] = {}
        self._shapes: list[tuple[int, ...]] | None = None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each output."""
        if self._shapes is None:
            self._shapes = [tuple(meta.shape) for meta in torch_api.output_metadata(self.node)]
        return self._shapes

    @property
    def rearranged_leaf(self) -> Operation | None:
        """The leaf's operation, if this is that leaf or only rearranges its numbers."""
        return self if self.leaf is not None else self.source

    @property
    def sequence(self) -> int:
        return torch_api.sequence_number(self.node)

    @property
    def label(self) -> str:
        """A name for messages."""
        return re.sub(r"Backwards?\d*$", "", self.node.name().split("::")[-1])

    def input_shape(self, index: int) -> tuple[int, ...] | None:
        edge = self.inputs[index]
        return None if edge is None else edge.shape

    def option(self, name: str) -> Any:
        return torch_api.saved_value(self.node, name)

    def option_or(self, name: str, default: Any) -> Any:
        """An option that only some variants of the operation have."""
        return self.option(name) if torch_api.has_saved(self.node, name) else default

    @property
    def is_plain_sum(self) -> bool:
        return self.kind == "Add" and self.option_or("alpha", 1) == 1

    def tensor(self, name: str) -> Any:
        return torch_api.saved_tensor(self.node, name)


class Edge(NamedTuple):
    """A tensor of the forward pass: output number `slot` of an operation."""

    op: Operation
    slot: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.op.shapes[self.slot]

    def zeros(self, *leading: int) -> Tensor:
        meta = torch_api.output_metadata(self.op.node)[self.slot]
        return torch.zeros((*leading, *self.shape), dtype=meta.dtype, device=meta.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = torch_api.output_metadata(self.op.node)[self.slot].dtype
        return dtype


class Output(NamedTuple):
    """An output of a call. `shape` differs from the edge's if the output was a reshaped view."""

    edge: Edge
    shape: tuple[int, ...]
    address: int


class Address(NamedTuple):
    """A tensor's identity in `SavedQuantities`.

    Views and in-place successors share a `data_ptr`, and a freed address is used again, so
    `which` tells them apart. Tensors inside a module have no known address, and get 0.
    """

    data_ptr: int
    which: Hashable


class Graph:
    """All nodes below some roots.

    Attributes:
        order: Every operation, each before those that made its inputs.
        consumers: For each operation, the (operation, input index) pairs that read it.
        calls: The recorded calls that the graph passes through, outer before inner and earlier
            before later, each with the outputs that it reaches by their index.
    """

    def __init__(self, roots: Sequence[Tensor | GradientEdge]) -> None:
        self.by_node: dict[torch_api.Node, Operation] = {}
        self.consumers: dict[Operation, list[tuple[Operation, int]]] = {}
        self.roots: list[Edge] = []
        unseen: list[Operation] = []
        for root in roots:
            node, slot = node_and_slot(root)
            self.roots.append(Edge(self._operation(node, unseen), slot))
        while unseen:
            op = unseen.pop()
            for index, (node, slot) in enumerate(op.node.next_functions):
                if node is None:
                    op.inputs.append(None)
                    continue
                producer = self._operation(node, unseen)
                op.inputs.append(Edge(producer, slot))
                self.consumers[producer].append((op, index))
        self.order = self._sorted()
        self.leaves = {id(op.leaf): op for op in self.order if op.leaf is not None}
        for op in reversed(self.order):
            if op.kind in REARRANGEMENTS and op.inputs[0] is not None:
                op.source = op.inputs[0].op.rearranged_leaf
        self._read_metadata()

    def _operation(self, node: torch_api.Node, unseen: list[Operation]) -> Operation:
        op = self.by_node.get(node)
        if op is None:
            op = self.by_node[node] = Operation(node)
            self.consumers[op] = []
            unseen.append(op)
        return op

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

    def _read_metadata(self) -> None:
        calls: dict[Call, dict[int, Output]] = {}
        self.stated: dict[Edge, Any] = {}
        self.disabled: list[str] = []
        for op in self.order:
            if op.leaf is not None or not (metadata := op.node.metadata):
                continue
            marks: list[Mark] = metadata.get(MARKS, [])
            for mark in marks:
                if mark.call.alive and (not mark.base or self._view_was_cut(op)):
                    output = Output(Edge(op, mark.slot), tuple(mark.shape), mark.address)
                    calls.setdefault(mark.call, {})[mark.index] = output
            for slot, layout in metadata.get(STATED, {}).items():
                self.stated[Edge(op, slot)] = layout
            if DISABLED in metadata:
                self.disabled.append(metadata[DISABLED])
        self.calls = {call: calls[call] for call in sorted(calls, key=_outer_and_earlier_first)}

    def _view_was_cut(self, base: Operation) -> bool:
        """Whether a view's gradient can reach its base other than through the view's node."""
        return any(consumer.kind not in RESHAPES for consumer, _ in self.consumers[base])

    def edge(self, node: torch_api.Node, slot: int) -> Edge | None:
        op = self.by_node.get(node)
        return None if op is None else Edge(op, slot)

    @functools.cached_property
    def _addresses(self) -> dict[Edge, int]:
        return {
            out.edge: out.address for outputs in self.calls.values() for out in outputs.values()
        }

    def key(self, edge: Edge) -> Address:
        return Address(self._addresses.get(edge, 0), edge)

    def leading_to(self, targets: Iterable[Operation]) -> set[Operation]:
        """The targets, and every operation that was computed from one."""
        found = set(targets)
        unseen = list(found)
        while unseen:
            for consumer, _ in self.consumers[unseen.pop()]:
                if consumer not in found:
                    found.add(consumer)
                    unseen.append(consumer)
        return found

    def region(self, call: Call) -> set[Operation]:
        """The operations inside a call that its reached outputs were computed from."""
        found = {output.edge.op for output in self.calls[call].values()}
        unseen = list(found)
        while unseen:
            for edge in unseen.pop().inputs:
                if edge is not None and edge.op not in found and call.spans(edge.op.sequence):
                    found.add(edge.op)
                    unseen.append(edge.op)
        return found

    def enclosing_call(self, op: Operation) -> Call | None:
        """The innermost call that ran `op`."""
        return next((call for call in reversed(self.calls) if call.spans(op.sequence)), None)


def upstream(starts: Iterable[Operation], stop: Container[Operation] = ()) -> set[Operation]:
    """The starts, and every operation that one was computed from, short of those in `stop`."""
    found = set(starts)
    unseen = list(found)
    while unseen:
        for edge in unseen.pop().inputs:
            if edge is not None and edge.op not in found and edge.op not in stop:
                found.add(edge.op)
                unseen.append(edge.op)
    return found


def node_and_slot(target: Tensor | GradientEdge) -> tuple[torch_api.Node, int]:
    return edge_of(target) if isinstance(target, Tensor) else (target.node, target.output_nr)


def _outer_and_earlier_first(call: Call) -> tuple[int, int, bool]:
    return call.start, -call.end, not call.module._modules
