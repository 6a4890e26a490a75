"""Take `.grad` from the products that make the statistics, and deliver it as it becomes ready.

The sums reach the parameters in buckets, through their ordinary nodes wherever those have work.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.engine.request import assigning
from bpext.core.engine.users_hooks import UsersHooks
from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation, node_and_slot

#: A bucket is full at this many bytes of gradient.
BUCKET_BYTES = 2**22
#: An accelerator's are larger, as DDP's are, so that their casts take fewer launches.
ACCELERATOR_BUCKET_BYTES = 2**25
#: Among several ranks it is also full at this share of the parameters, however small they are.
BUCKETS_AMONG_RANKS = 8
#: For each leaf, the views and casts of it that its total is passed through.
Routes = Mapping[Operation, Sequence[Operation]]


def _cast(totals: list[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Give each tensor its dtype, in one launch."""
    cast = [x if x.dtype is dtype else torch.empty_like(x, dtype=dtype) for x, dtype in totals]
    if pairs := [(new, old) for new, (old, _) in zip(cast, totals) if new is not old]:
        torch_api.each("copy_")(*zip(*pairs))
    return cast


def _with_strides_of(leaf: Tensor, total: Tensor) -> Tensor:
    """Restate those of axes of length 1. Autograd ignores them in a 1 x 1 kernel, but DDP warns."""
    are_contiguous = total.is_contiguous() and leaf.is_contiguous()
    return total.as_strided(total.shape, leaf.stride()) if are_contiguous else total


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

    Args:
        routes: Those of the leaves that are to get a total.
        hooks: The users' hooks, which may be waiting for a leaf's gradient.

    Attributes:
        awaited: The leaves whose totals are still to be supplied, with their routes.
        fill: The share of the bucket that the totals at hand take.
    """

    def __init__(self, routes: Routes, hooks: UsersHooks | None = None) -> None:
        self.awaited = dict(routes)
        self._leaves: list[Tensor] = []
        self._totals: list[Tensor] = []
        self._routed: list[tuple[GradientEdge, Tensor, torch.dtype]] = []
        self.fill, self._count = 0.0, 0
        among_ranks = distributed.is_available() and distributed.is_initialized()
        self.most_leaves = len(routes) / (BUCKETS_AMONG_RANKS if among_ranks else 1)
        has_hooks = hooks is not None and hooks.await_gradients
        self._is_unwatched = not (has_hooks or among_ranks or torch.is_anomaly_enabled())
        # An optimiser in backward frees each gradient at once, and must not wait.
        self._hooked = set() if hooks is None else hooks.hooked_leaves
        self._last: list[tuple[Tensor, Tensor]] = []

    def wants_all(self, leaves: list[Operation]) -> bool:
        """Note that a node has used these leaves, and tell whether no total may wait any longer."""
        self._count += len(leaves)
        if self._count > self.most_leaves or not self._hooked.isdisjoint(leaves):
            self._count = 0
            return True
        return False

    def supply(self, leaf: Operation, total: Tensor) -> None:
        """Take a total that nothing else refers to."""
        self.supply_all([leaf], [total])

    def supply_all(self, leaves: list[Operation], totals: Sequence[Tensor]) -> None:
        """Take those that are awaited of these totals, in a pass whose work may wait."""
        for leaf, total in zip(leaves, totals):
            if leaf not in self.awaited:
                continue
            self.fill += total.nbytes / (BUCKET_BYTES if total.is_cpu else ACCELERATOR_BUCKET_BYTES)
            if route := self.awaited.pop(leaf):
                self._send_along(route, total)
                continue
            if total.ndim > 3 and total.stride() != leaf.leaf.stride():
                total = _with_strides_of(leaf.leaf, total)
            if torch_api.base_of(total) is not None:  # No `.grad` is a view.
                total = total.detach()
            if leaf in self._hooked:
                self._last.append((leaf.leaf, total))
            else:
                self._leaves.append(leaf.leaf)
                self._totals.append(total)

    def _send_along(self, route: Sequence[Operation], total: Tensor) -> None:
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

    def take(self) -> tuple[list[Any], list[Tensor]]:
        """Empty the bucket, into the roots and gradients of a pass that accumulates it."""
        roots: list[Any] = [edge for edge, *_ in self._routed]
        grads = _cast([(total, dtype) for _, total, dtype in self._routed])
        if self._is_unwatched:
            self._assign()
        with torch.enable_grad():
            handing = [_HandOver.apply(self._totals, *self._leaves)] if self._leaves else []
            # A hook may read the gradients of later layers, so its leaf comes after theirs.
            for number, (leaf, total) in enumerate(reversed(self._last)):
                handing.append(_HandOver.apply([total], leaf))
                torch_api.set_sequence_number(handing[-1].grad_fn, number)
        roots += handing
        grads += [x.detach() for x in handing]
        self._leaves, self._totals, self._routed, self._last = [], [], [], []
        self.fill = 0.0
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
