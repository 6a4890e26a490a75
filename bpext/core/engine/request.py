"""A call of autograd's engine, and the way to run it without some weight gradients."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Graph, Operation
from bpext.core.recording.calls import Call


class Request(NamedTuple):
    """The arguments that `backward` (which accumulates) or `autograd.grad` gave the engine."""

    roots: tuple[Any, ...]
    grads: tuple[Tensor | None, ...]
    keep_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unreachable: bool
    accumulate: bool

    def run(self) -> Any:
        return torch_api.run_engine(*self[:-1], accumulate_grad=self.accumulate)

    def root_grad(self, index: int, edge: Edge) -> Tensor:
        grad = self.grads[index]
        return edge.zeros() if grad is None else grad.to(edge.dtype).expand(edge.shape)


class _Courier(torch.autograd.Function):
    """Hands finished gradients to their leaves, which can then take them over without a copy."""

    @staticmethod
    def forward(ctx: Any, totals: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.totals = totals
        return leaves[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        totals = tuple(ctx.totals)
        ctx.totals.clear()
        return None, *totals


def _has_users_hook(node: torch_api.Node) -> bool:
    """A node does not list its hooks, but the handle of a new one leads to them all."""
    with node.register_hook(_has_users_hook) as handle:
        hooks = [hook for hook in handle.hooks_dict_ref().values() if hook is not _has_users_hook]
    return any(not isinstance(getattr(hook, "__self__", None), Call) for hook in hooks)


class Withheld:
    """Parameters whose gradient is the sum of per-sample gradients that are computed anyway.

    The engine is told to leave them out, and so skips the products that make their gradients.
    The sums reach them when it has finished, through their ordinary hooks.
    """

    def __init__(self) -> None:
        self.leaves: set[Operation] = set()
        self.totals: dict[Operation, Tensor] = {}
        self._streams: set[torch.Stream] = set()

    def supply(self, leaf: Operation, total: Tensor) -> None:
        self.totals[leaf] = total
        if total.is_cuda:
            self._streams.add(torch.cuda.current_stream(total.device))

    def other_inputs(self, graph: Graph, sinks: Iterable[Operation]) -> tuple[GradientEdge, ...]:
        """Inputs for the engine that make it run every node, except for the withheld leaves.

        A leaf is given back to autograd if a user's hook on a node is to see its gradient.
        """
        readers = {
            op: leaves
            for op in graph.order
            if (leaves := self.leaves.intersection(e.op.rearranged_leaf for e in op.inputs if e))
        }
        for op, leaves in readers.items():
            if _has_users_hook(op.node):
                self.leaves -= leaves
        needed = {op for op in sinks if op not in self.leaves}
        needed.update(op for op in readers if not op.source)
        return tuple(GradientEdge(op.node, 0) for op in needed)

    def deliver_with(self, root: torch_api.Node, cleanup: ExitStack) -> None:
        """Deliver within the pass from `root`, before other callbacks, such as DDP's, look."""
        hook = root.register_prehook(lambda _: torch_api.after_this_pass(self._deliver))
        cleanup.callback(hook.remove)

    def _deliver(self) -> None:
        if not self.totals:
            return
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        leaves, totals = [op.leaf for op in self.totals], list(self.totals.values())
        self.totals.clear()
        with torch.enable_grad():
            root = _Courier.apply(totals, *leaves)
        Request((root,), (root.detach(),), False, False, (), True, True).run()
