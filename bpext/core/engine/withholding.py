"""Plan which gradients autograd leaves out, and which nodes it has to run all the same.

The engine is not asked for these parameters, and so skips the products for their gradients.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence, Set
from typing import NamedTuple

import torch

from bpext.core.engine.delivery import Routes
from bpext.core.engine.plan import Plan
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.records import is_stock


class Reader(NamedTuple):
    """An operation that would have made the gradients of some `leaves`.

    Attributes:
        can_wait: The walks' work there only reads its gradient and saved tensors.
        reads: The names of those tensors, if they are known.
    """

    op: Operation
    leaves: list[Operation]
    can_wait: bool = False
    reads: tuple[str, ...] | None = None


class Withheld(NamedTuple):
    """The gradients that autograd is spared.

    Attributes:
        readers: The operations that have to run although no leaf needs them, in the pass's order.
        inputs: What makes the engine run those, and every other node.
        calling: Where the walks call nodes for gradients that the engine was told to skip.
    """

    routes: Routes
    readers: Sequence[Reader] = ()
    inputs: Sequence[Operation] = ()
    calling: Set[Operation] = frozenset()


def supplied(
    supplier: Plan, plans: Sequence[Plan], kept: Set[Operation], targets: Collection[Operation]
) -> Withheld:
    """Withhold each gradient that is the total of the forms which `supplier` makes anyway.

    Args:
        supplier: The plan of the walk that supplies the totals.
        plans: Those of all walks.
        kept: The leaves that are left to autograd in any case.
        targets: What the pass was asked for, if not for everything.
    """
    graph, native = supplier.graph, set(kept).union(*map(Plan.needs_autograd, plans))
    leaves = [leaf for leaf in supplier.leaves if leaf not in native]
    routes = {leaf: route for leaf in leaves if (route := _route(graph, leaf)) is not None}
    readers = [_reader(op, own, plans) for op in graph.order if (own := _leaves_read(op, routes))]
    return Withheld(routes, readers, _inputs(graph, routes, readers, targets))


def replaced(
    leaves: Iterable[Operation], plans: Sequence[Plan], hooked: bool, targets: Collection[Operation]
) -> Withheld:
    """Withhold the gradients of `leaves`, however they are used, since they are to get others.

    With `hooked`, each shared operation that may have a user's hook runs too.
    """
    graph, routes = plans[0].graph, dict.fromkeys(leaves, ())
    visited: set[Operation | None] = {root.op for root in graph.roots}
    calling: set[Operation] = set()
    for plan in plans:
        shared = plan.layouts.shared
        if hooked:
            visited.update(op for op in shared if not op.source or _is_visible(graph, op))
        visited.update(plan.steps, *((entry.consumer, entry.edge.op) for entry in plan.entries))
        native = graph.leading_to(plan.needs_autograd(), shared)
        calling.update(op for one in native for op, _ in graph.consumers[one])
        calling.update(op for op, step in plan.steps.items() if step.calls)
    readers = []
    for op in graph.order:
        if op in visited and op.leaf is None:
            own = _leaves_read(op, routes)
            readers.append(Reader(op, own) if op in calling else _reader(op, own, plans))
    return Withheld(routes, readers, _inputs(graph, routes, readers, targets), calling)


def _leaves_read(op: Operation, among: Container[Operation]) -> list[Operation]:
    read = [edge.op.rearranged_leaf for edge in op.inputs if edge and not op.source]
    return [leaf for leaf in read if leaf is not None and leaf in among]


def _reader(op: Operation, leaves: list[Operation], plans: Sequence[Plan]) -> Reader:
    steps = [plan.steps[op] for plan in plans if op in plan.steps]
    bounds = [use.bound for step in steps for use in step.uses]
    is_region = any(op in plan.layouts.regions for plan in plans)
    if is_region or any(step.calls or step.crossing for step in steps):
        return Reader(op, leaves)
    if not all(bound and bound.replaces_autograd for bound in bounds):
        return Reader(op, leaves)
    rows = [bound.rows for bound in bounds if bound]
    reads = None if None in rows else tuple(name for names in rows for name in names or ())
    return Reader(op, leaves, True, reads)


def _inputs(
    graph: CallGraph, routes: Routes, readers: Sequence[Reader], targets: Collection[Operation]
) -> list[Operation]:
    sinks = targets or [op for op in graph.order if not any(op.inputs)]
    needed = [op for op in sinks if op not in routes] + [reader.op for reader in readers]
    needed += [op for op in graph.order if op.kind == kinds.SHARD_MARKER]
    implied = graph.leading_to(reader for op in needed for reader, _ in graph.consumers[op])
    return [op for op in needed if op not in implied]


def _route(graph: CallGraph, leaf: Operation) -> list[Operation] | None:
    """Start the total's way at the last tensor that a user could have hooked, or at a cast.

    A cast to float16 then lets it overflow, as a GradScaler expects. Returns `None` if a view
    that could have a hook, or retain its gradient, carries only a part of the gradient.
    """
    chain, op = [], leaf
    while len(readers := graph.consumers[op]) == 1:
        if readers[0][0].source is None or readers[0][0].kind in kinds.SPLITS:
            break
        chain.append(op := readers[0][0])
    unseen = [op]
    while unseen:
        views = [reader for reader, _ in graph.consumers[unseen.pop()] if reader.source]
        if any(_is_visible(graph, view) for view in views):
            return None
        unseen += views
    while chain and not _changes_range(chain[-1]) and not _is_visible(graph, chain[-1]):
        chain.pop()
    return chain


def _changes_range(op: Operation) -> bool:
    """Tell whether `op` is a cast, other than one that only rounds float32 to bfloat16."""
    if op.kind != "ToCopy":
        return False
    return (op.input(0).dtype, Edge(op, 0).dtype) != (torch.float32, torch.bfloat16)


def _is_visible(graph: CallGraph, op: Operation) -> bool:
    """Tell whether the result of `op` may have passed through a user's code."""
    call = graph.enclosing_call(op)
    if call is None or not is_stock(type(call.module)):
        return True
    return bool(call.module._modules) and (op.kind in kinds.COPIES or not call.module._parameters)
