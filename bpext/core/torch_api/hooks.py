"""The hooks on leaves and nodes, and how many of all hooks are users'."""

from __future__ import annotations

import operator
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from bpext.core.torch_api.nodes import Node


def has_gradient_hooks(leaf: Any) -> bool:
    """Tell whether the leaf has hooks of its own. Those on its node, such as DDP's, do not show."""
    return bool(leaf._post_accumulate_grad_hooks or leaf._backward_hooks)


_GRADIENT_HOOKS = operator.attrgetter("_post_accumulate_grad_hooks", "_backward_hooks")


def any_has_gradient_hooks(leaves: Iterable[Tensor]) -> bool:
    return any(map(any, map(_GRADIENT_HOOKS, leaves)))


def has_tensor_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks)


_own_hooks = 0
_own_hooks_lock = threading.Lock()


def users_hook_count() -> int:
    """Count the hooks of any sort that others have made in this process. Each takes a handle."""
    return RemovableHandle.next_id - _own_hooks


def count_own_hooks(count: int) -> None:
    global _own_hooks
    with _own_hooks_lock:
        _own_hooks += count


@contextmanager
def as_own_hooks() -> Iterator[None]:
    """Count the hooks that are made inside as ours, since they change no gradient."""
    before = users_hook_count()
    try:
        yield
    finally:
        count_own_hooks(users_hook_count() - before)


def remove_hooks(handles: Collection[Any]) -> None:
    """Remove our own hooks on nodes. Their `remove` would look through further tables in vain."""
    count_own_hooks(len(handles))
    for handle in handles:
        if (hooks := handle.hooks_dict_ref()) is not None:
            hooks.pop(handle.id, None)


def hook_outputs(nodes: Iterable[Node], tables: Iterable[dict[int, Any]]) -> None:
    """Give each node's first output a table of gradient hooks, which can only be emptied.

    Without a handle, that takes half as long.
    """
    carrier: Any = torch.empty(0, device="cpu")
    for node, table in zip(nodes, tables):
        carrier._backward_hooks = table
        node._register_hook_dict(carrier)


def put_first(handle: Any) -> None:
    """Let a node's hook run before the others of its sort."""
    hooks = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)


def prehooks_of(node: Node) -> dict[int, Any]:
    return _hooks_beside(node.register_prehook(print))


def posthooks_of(node: Node) -> dict[int, Any]:
    """Return the hooks after the node. Those written in C++, such as DDP's, do not show."""
    return _hooks_beside(node.register_hook(print))


def _hooks_beside(handle: Any) -> dict[int, Any]:
    """Remove a node's hook, and return the others of its sort, to which only a handle leads."""
    hooks: dict[int, Any] = handle.hooks_dict_ref()
    remove_hooks([handle])
    return hooks
