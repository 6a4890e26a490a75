"""What autograd's nodes show of their operations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

_C: Any = torch._C

Node = Any
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
#: Gives the `shape`, `dtype` and `device` of each output of a node's forward operation.
output_metadata: Callable[[Node], Sequence[Any]] = operator.attrgetter("_input_metadata")
#: Gives the `autograd.Function` behind the node of a Python function.
function_of: Callable[[Node], type] = operator.attrgetter("_forward_cls")


def sequence_number(node: Node) -> int:
    """Return the node's place among those that its thread has created."""
    return int(node._sequence_nr())


def set_sequence_number(node: Node, number: int) -> None:
    """Change when the node runs. Of those that are ready, the engine takes the highest first."""
    node._set_sequence_nr(number)


def makes_nested(node: Node) -> bool:
    return any(getattr(meta, "is_nested_tensor", False) for meta in output_metadata(node))


def sequence_numbers(nodes: Iterable[Node]) -> list[int]:
    return [node._sequence_nr() for node in nodes]


def outputs_of(nodes: Iterable[Node]) -> tuple[list[int], list[Sequence[int]], list[torch.dtype]]:
    """Return each node's number of outputs, their shapes, and but for leaves their dtypes."""
    counts, shapes, dtypes = [], [], []
    for node in nodes:
        if type(node) is LeafNode:  # The tensor tells in a tenth of the time.
            counts.append(1)
            shapes.append(node.variable.shape)
            continue
        outputs = node._input_metadata
        counts.append(len(outputs))
        for output in outputs:
            shapes.append(output.shape)
            dtypes.append(output.dtype)
    return counts, shapes, dtypes


#: The type of the nodes that stand for leaves.
LeafNode: Any = _C._functions.AccumulateGrad
#: Those with which a Linear ends, on an input of more than two axes.
ViewNode, AddmmNode = _C._functions.ViewBackward0, _C._functions.AddmmBackward0


def is_python_function(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def is_compiled(node: Node) -> bool:
    """Tell whether a Python function's node stands for a region that torch.compile has fused."""
    function = function_of(node)
    is_by_aot = function.__module__.startswith("torch._functorch._aot_autograd")
    return is_by_aot and function.__name__ == "CompiledFunction"


def wrapped_node(node: Node) -> Node | None:
    """Return the operation that a `CopySlices` node ran in place on a view."""
    return getattr(node, "_wrapped_node", None)


def is_opaque(node: Node) -> bool:
    """Tell whether a `CopySlices` node hides its operation, as it does before torch 2.14."""
    return type(node).__name__ == "CopySlices" and wrapped_node(node) is None


def clears_saved_tensors(node: Node) -> bool:
    """Tell whether a Python function's node forgets its saved tensors when they are first read."""
    return bool(getattr(function_of(node), "clear_saved_tensors_on_access", False))


@functools.cache
def option_reader(name: str) -> Callable[[Node], Any]:
    """Return a reader of what a node saved. Pass an option, such as a stride, through `signed`."""
    return operator.attrgetter(f"_saved_{name}")


def has_saved(node: Node, name: str) -> bool:
    """Tell whether nodes of this type save an option or a tensor of that name."""
    return hasattr(type(node), f"_saved_{name}")


def has_saved_tensor(node: Node, name: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{name}")


def signed(value: Any) -> Any:
    """Restore the negative integers among a node's options, which come back unsigned.

    They pass through C's `unsigned long`, which has 32 bits on Windows. There the open end of a
    slice looks like -1, so no rule may read a slice's end.
    """
    if isinstance(value, tuple):
        return tuple(map(signed, value))
    if type(value) is int and 2**32 - 2**30 <= value < 2**32:
        return value - 2**32
    return value - 2**64 if type(value) is int and value >= 2**63 else value
