"""What the surroundings of a node in a backward graph tell about it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import fx

from bpext.core.compiled import moves
from bpext.core.graph.kinds import names
from bpext.core.torch_api import schema_of

_VIEWS = moves.RESHAPES | moves.COPIES | names("permute t transpose")
_LAYERS = names("mm bmm convolution_backward grouped_mm")


def name_of(node: Any) -> str:
    is_operator = isinstance(node, fx.Node) and hasattr(node.target, "_schema")
    return schema_of(node.target).name if is_operator else ""


def batch_norm_terms(graph: fx.Graph) -> set[fx.Node]:
    """Find the two subtractions of batch statistics in BatchNorm's derivative.

    PyTorch spells it `(grad - projection) - mean`, and the mean is a sum over all but axis 1.
    """
    found = set()
    for outer in graph.nodes:
        if name_of(outer) != "sub" or name_of(inner := outer.args[0]) != "sub":
            continue
        mean = outer.args[1]
        while name_of(mean) in ("unsqueeze", "mul", *moves.RESHAPES):
            mean = mean.args[0]
        is_sum = name_of(mean) == "sum" and len(mean.args) == 2 and mean.args[0] is inner.args[0]
        if is_sum and list(mean.args[1]) == [0, *range(2, len(mean.args[1]) + 1)]:
            found |= {outer, inner}
    return found


def is_table(node: fx.Node, activations: Collection[Any]) -> bool:
    """Tell whether a gradient is that of a parameter's table, and not of a batch that was indexed.

    Either reading gives exact results or an error. `activations` are the graph's other outputs.
    """
    seen, unseen = {node}, [node]
    while unseen:
        node = unseen.pop()
        name = name_of(node)
        if node in activations or name in _LAYERS or name.endswith("_backward"):
            return False
        later = node.users.keys() - seen
        seen |= later
        unseen += later
    return True


def is_parameter(node: fx.Node, activations: Collection[Any]) -> bool:
    """Tell whether a gradient leaves the graph as a parameter's, through views and casts alone."""
    return node not in activations and all(
        user.op == "output" or (name_of(user) in _VIEWS and is_parameter(user, activations))
        for user in node.users
    )


def is_at_a_layer(node: fx.Node) -> bool:
    """Tell whether a gradient, or a view of it, goes into the product for a layer's weight."""
    return any(
        name_of(user) in ("mm", "convolution_backward")
        or (name_of(user) in _VIEWS and is_at_a_layer(user))
        for user in node.users
    )
