"""Take `.grad` from the products that make the statistics, and deliver it as it becomes ready.

The engine is told to leave these parameters out, and so skips the products for their gradients.
The sums reach them in buckets, through their ordinary nodes wherever those have work to do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.engine.request import assigning
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation, node_and_slot
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.records import is_stock

#: A bucket is full at this many bytes of gradient.
BUCKET_BYTES = 2**22
#: An accelerator's are larger, as DDP's are, so that their casts take fewer launches.
ACCELERATOR_BUCKET_BYTES = 2**25
#: Among several ranks it is also full at this share of the parameters, however small they are.
BUCKETS_AMONG_RANKS = 8


class Withheld:
    """The gradients that autograd is spared, as a part of a plan.

    Args:
        graph: The graph.
        leaves: Those whose gradient is the total of forms that are made anyway.
        targets: What the pass was asked for, if not for everything.
        visited: If the leaves are to get something else than their gradient, the operations that
            have to run all the same. Every leaf is then withheld, whatever lies on its way.

    Attributes:
        routes: For each withheld leaf, the views and casts of it that the total is passed through.
        readers: The operations that would have made the gradients, each with its leaves.
        inputs: What makes the engine run every other node.
    """

    def __init__(
        self,
        graph: CallGraph,
        leaves: Iterable[Operation],
        targets: Collection[Operation],
        visited: Collection[Operation] = (),
    ) -> None:
        routes = {leaf: [] if visited else _route(graph, leaf) for leaf in leaves}
        self.routes = {leaf: route for leaf, route in routes.items() if route is not None}
        self.readers: dict[Operation, list[Operation]] = {}
        for op in graph.order:
            read = [edge.op.rearranged_leaf for edge in op.inputs if edge and not op.source]
            own = [leaf for leaf in read if leaf is not None and leaf in self.routes]
            if op in visited or (own and not visited):
                self.readers[op] = own
        sinks = targets or [op for op in graph.order if not any(op.inputs)]
        needed = [*(op for op in sinks if op not in self.routes), *self.readers]
        needed += [op for op in graph.order if op.kind == kinds.SHARD_MARKER]
        implied = graph.leading_to(reader for op in needed for reader, _ in graph.consumers[op])
        self.inputs = [op for op in needed if op not in implied]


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
        if any(is_visible(graph, view) for view in views):
            return None
        unseen += views
    while chain and not _changes_range(chain[-1]) and not is_visible(graph, chain[-1]):
        chain.pop()
    return chain


def _changes_range(op: Operation) -> bool:
    """Tell whether `op` is a cast, other than one that only rounds float32 to bfloat16."""
    if op.kind != "ToCopy":
        return False
    return (op.input(0).dtype, Edge(op, 0).dtype) != (torch.float32, torch.bfloat16)


def is_visible(graph: CallGraph, op: Operation) -> bool:
    """Tell whether the result of `op` may have passed through a user's code."""
    call = graph.enclosing_call(op)
    if call is None or not is_stock(type(call.module)):
        return True
    return bool(call.module._modules) and (op.kind in kinds.COPIES or not call.module._parameters)


def _cast(totals: list[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Give each tensor its dtype, in one launch."""
    cast = [x if x.dtype is dtype else torch.empty_like(x, dtype=dtype) for x, dtype in totals]
    if pairs := [(new, old) for new, (old, _) in zip(cast, totals) if new is not old]:
        torch_api.each("copy_")(*zip(*pairs))
    return cast


class _HandOver(torch.autograd.Function):
    """A node that hands finished gradients to their leaves, which take them without a copy."""

    @staticmethod
    def forward(ctx: Any, totals: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.totals = totals
        return leaves[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        totals = tuple(ctx.totals)
        ctx.totals.clear()
        return None, *totals


class Delivery:
    """The totals of one pass, on their way to `.grad`.

    Attributes:
        awaited: The leaves whose totals are still to be supplied, with their routes.
    """

    most_leaves = 0.0
    _is_unwatched = False
    _hooked: Set[Operation] = frozenset()

    def __init__(self, withheld: Withheld | None = None, has_hooks: bool = False) -> None:
        self.awaited = dict(withheld.routes) if withheld else {}
        self._leaves: list[Tensor] = []
        self._totals: list[Tensor] = []
        self._routed: list[tuple[GradientEdge, Tensor, torch.dtype]] = []
        self._fill, self._count = 0.0, 0
        if withheld is None:
            return
        among_ranks = distributed.is_available() and distributed.is_initialized()
        self.most_leaves = len(self.awaited) / (BUCKETS_AMONG_RANKS if among_ranks else 1)
        self._is_unwatched = not (has_hooks or among_ranks or torch.is_anomaly_enabled())
        if has_hooks:  # An optimiser in backward frees each gradient at once, and must not wait.
            self._hooked = {op for op in self.awaited if torch_api.has_gradient_hooks(op.leaf)}

    def wants_all(self, leaves: list[Operation]) -> bool:
        """Note that a node has used these leaves, and tell whether no total may wait any longer."""
        self._count += len(leaves)
        if self._count > self.most_leaves or (self._hooked and not self._hooked.isdisjoint(leaves)):
            self._count = 0
            return True
        return False

    def is_full(self) -> bool:
        """Tell whether to deliver the totals at hand. Small ones may go on waiting for others."""
        return self._fill >= 1

    def _count_bytes(self, count: int, like: Tensor) -> None:
        self._fill += count / (BUCKET_BYTES if like.is_cpu else ACCELERATOR_BUCKET_BYTES)

    def supply(self, leaf: Operation, total: Tensor) -> None:
        """Take a total that nothing else refers to."""
        route = self.awaited.pop(leaf)
        self._count_bytes(total.nbytes, total)
        if not route:
            self._leaves.append(leaf.leaf)
            self._totals.append(total.detach())  # No `.grad` is a view.
            return
        dtype = total.dtype  # The last cast is left to `take`, which makes many at once.
        for op in route:
            if op.kind == "T":
                total = total.t()
            elif op.kind in kinds.PERMUTATIONS:
                total = total.permute(op.permutation)
            elif op.kind in kinds.RESHAPES:
                total = total.reshape(op.shapes[0])
            elif op.kind == "ToCopy":
                output = torch_api.output_metadata(op.node)[0]
                total, dtype = total.to(output.device, dtype), output.dtype
        self._routed.append((GradientEdge(route[-1].node, 0), total, dtype))

    def supply_all(self, leaves: list[Operation], totals: Sequence[Tensor]) -> None:
        """Take those that are awaited of these totals, in a pass whose work may wait."""
        if not totals or list(map(self.awaited.get, leaves)).count([]) < len(leaves):
            for leaf, total in zip(leaves, totals):
                if leaf in self.awaited:
                    self.supply(leaf, total)
            return
        self._count_bytes(sum([total.nbytes for total in totals]), totals[0])
        self._totals += [total if total._base is None else total.detach() for total in totals]
        for leaf in leaves:
            self._leaves.append(leaf.leaf)
            del self.awaited[leaf]

    def take(self) -> tuple[list[Any], list[Tensor]]:
        """Empty the bucket, into the roots and gradients of a pass that accumulates it."""
        roots: list[Any] = [edge for edge, *_ in self._routed]
        grads = _cast([(total, dtype) for _, total, dtype in self._routed])
        if self._is_unwatched:
            self._assign()
        if self._leaves:
            with torch.enable_grad():
                roots.append(_HandOver.apply(self._totals, *self._leaves))
            grads.append(roots[-1].detach())
        self._leaves, self._totals, self._routed = [], [], []
        self._fill = 0.0
        return roots, grads

    def _assign(self) -> None:
        """Set each `.grad` that is empty, as its node would, which no hook is watching."""
        with assigning:
            if torch_api.accumulating_threads() > 1:  # Only the node has a lock that they heed.
                return
            pairs = zip(self._leaves, self._totals)
            self._leaves, self._totals = [], []
            for leaf, total in pairs:
                is_alike = leaf.dtype is total.dtype and leaf.is_contiguous()
                try:
                    if is_alike and total.is_contiguous() and leaf.grad is None:
                        leaf.grad = total
                        continue
                except RuntimeError:  # The leaf wants another dtype of its gradient.
                    pass
                self._leaves.append(leaf)
                self._totals.append(total)


class Replacements(Delivery):
    """The totals that `autograd.grad` returns for some leaves, in place of their gradients."""

    def __init__(self, leaves: Iterable[Operation]) -> None:
        super().__init__()
        self.awaited = {leaf: [] for leaf in leaves}

    def supply(self, leaf: Operation, total: Tensor) -> None:
        """Take a total with its history, for `create_graph`."""
        del self.awaited[leaf]
        self._leaves.append(leaf.leaf)
        self._totals.append(total)

    def put_into(self, results: Sequence[Tensor | None], inputs: Sequence[Any]) -> tuple[Any, ...]:
        totals = {id(leaf.leaf): torch.zeros_like(leaf.leaf) for leaf in self.awaited}
        for leaf, total in zip(self._leaves, self._totals):
            totals[id(leaf)] = total.to(leaf.dtype)
        leaves = [getattr(node_and_slot(target)[0], "variable", None) for target in inputs]
        return tuple(map(totals.get, map(id, leaves), results))
