"""Read and replace the tensors that a node saved, leaving them readable for the node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils import checkpoint
from torch.utils.weak import WeakTensorKeyDictionary

from bpext.core.torch_api.nodes import Node, is_opaque, is_python_function, wrapped_node
from bpext.core.torch_api.packing import _SHOWS_HOOKS, _HookedError, _Packed, _unpackers, _watched
from bpext.core.torch_api.tensors import is_freed
from bpext.errors import UnsupportedError
from bpext.utils.rounding import repeats

#: What fetches sharded weights for the running pass, before a node or a module reads them.
lenders: list[Any] = []
#: The sharded parameter that each unsharded one stands for.
owners: Any = WeakTensorKeyDictionary()


def saved_tensor(node: Node, name: str, for_values: bool = True) -> Any:
    """Return a tensor that the node saved, leaving it readable for the node itself.

    Unless it is `for_values`, FSDP is not made to fetch it, and it may be `None`.
    """
    if lenders and may_read_freed_memory(node, name):
        if not for_values and _SHOWS_HOOKS:
            return None
        lenders[-1].lend()
    if _SHOWS_HOOKS:
        slot = getattr(node, "_raw_saved_" + name)
        if type(slot) is tuple or slot.unpack_hook is not None:
            make_rereadable(node)
    saved = getattr(node, "_saved_" + name)
    if lenders and lenders[-1].is_running and isinstance(saved, Tensor):
        # A form may outlast its group's turn.
        return saved.clone() if (saved if saved._base is None else saved._base) in owners else saved
    return saved


def function_tensors(node: Node) -> tuple[Tensor, ...]:
    """Return what a Python function passed to `save_for_backward`, leaving it readable."""
    make_rereadable(node)
    return tuple(node.saved_tensors)


def saves_through_hooks(node: Node, names: Sequence[str] | None = None) -> bool:
    """Tell whether reading the saved tensors, or these, runs a checkpoint's or a user's code."""
    if not _SHOWS_HOOKS:
        return bool(_unpackers) and _peek(node)[1]
    if names is not None:
        return bool(names) and _unpack_hook_reader(names[0])(node) is not None
    node = wrapped_node(node) or node
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        slot = getattr(node, name)
        if type(slot) is tuple:
            return any(one.unpack_hook is not None for one in saved_slots(node))
        if slot.unpack_hook is not None:
            return True
    return False


@functools.cache  # A name that is put together anew misses Python's cache of attributes.
def _unpack_hook_reader(name: str) -> Callable[[Node], Any]:
    return operator.attrgetter(f"_raw_saved_{name}.unpack_hook")


@functools.lru_cache(maxsize=512)
def _slot_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_slots(node: Node) -> list[Any]:
    """Return the node's `SavedTensor` objects."""
    node = wrapped_node(node) or node
    slots: list[Any] = []
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        slots.extend(found if isinstance(found, tuple) else [found])
    return [slot for slot in slots if slot is not None]


def replace_saved(
    node: Node, chosen: Callable[[Tensor], bool], copy: Callable[[Tensor], Tensor]
) -> bool:
    """Give the node copies of the `chosen` saved tensors. Tells whether hooks keep some from us."""
    if not _SHOWS_HOOKS:
        plain, hooked = _peek(node, strict=True)
        for slot, tensor in plain:
            if chosen(tensor):
                slot.register_hooks(copy, _unchanged)
        return hooked
    hooked, node = False, wrapped_node(node) or node
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        for slot in filter(None, found if isinstance(found, tuple) else [found]):
            if slot.unpack_hook is not None:
                hooked |= slot.unpack_hook is not _unchanged
            elif slot.data is not None and chosen(slot.data):
                _read(node, name)  # Raises if it was changed since the forward pass.
                slot.register_hooks(copy, _unchanged)
    return hooked


def _read(node: Node, slot_name: str) -> Any:
    return node.saved_tensors if is_python_function(node) else getattr(node, slot_name[4:])


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class _LastingHandles(dict[Any, Any]):
    """Checkpointing drops a recomputed tensor once it is read; this keeps it for its node."""

    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


def make_rereadable(node: Node) -> None:
    """Let what the node saved be read before the node itself does."""
    if lenders and may_read_freed_memory(node):
        lenders[-1].lend()
    if not _SHOWS_HOOKS:
        return
    for slot in saved_slots(node):
        if slot.unpack_hook not in (None, _unchanged):
            holder = slot.data
            if isinstance(holder, checkpoint._Holder):
                if type(holder.handles) is dict:
                    holder.handles = _LastingHandles(holder.handles)
            elif type(holder) is not _Packed:
                _require_rereadable(node, slot)


def _require_rereadable(node: Node, slot: Any) -> None:
    first = slot.unpack_hook(slot.data).detach().clone()
    with suppress(Exception):  # A store that has given the tensor away may raise anything.
        if repeats(first, slot.unpack_hook(slot.data)):
            return
    raise UnsupportedError(
        f"A tensor that {node.name()} has saved must be read twice, but its unpack hook gives it "
        "out only once. Set such hooks with `saved_tensors_hooks`, around the call of the extended "
        "model or inside it."
    )


def unpack_ahead(node: Node) -> None:
    """Run a checkpoint's or a user's code now, ahead of a transform that it could not bear."""
    if saves_through_hooks(node):
        all_saved(node)


def all_saved(node: Node) -> list[Tensor]:
    """Return every tensor that the node saved, leaving them readable."""
    make_rereadable(node)
    node = wrapped_node(node) or node
    found = [_read(node, name) for name in _slot_names(type(node))]  # type: ignore[arg-type]
    groups = (one if isinstance(one, tuple) else [one] for one in found)
    return [tensor for group in groups for tensor in group if tensor is not None]


def _peek(node: Node, strict: bool = False) -> tuple[list[tuple[Any, Tensor]], bool]:
    """Return the slots that no hook serves with their tensors, and whether there are others."""
    plain: list[tuple[Any, Tensor]] = []
    hooked, _watched.peeking = False, True
    try:
        for name in _slot_names(type(node)):  # type: ignore[arg-type]
            try:
                slots = getattr(node, name)
                found = _read(node, name)
            except _HookedError:
                hooked = True
            except RuntimeError:  # It was freed, or changed in place.
                if strict:
                    raise
            else:
                plain += zip(slots, found) if type(slots) is tuple else [(slots, found)]
    finally:
        _watched.peeking = False
    return [(slot, tensor) for slot, tensor in plain if tensor is not None], hooked


def may_read_freed_memory(node: Node, name: str | None = None) -> bool:
    """Tell whether reading what the node saved, or this one of it, must wait for the weights."""
    if not lenders[-1].can_lend:
        return False
    if is_python_function(node) or not _SHOWS_HOOKS or is_opaque(node):
        return True
    own = saved_slots(node) if name is None else getattr(node, "_raw_saved_" + name)
    slots = filter(None, own if isinstance(own, list | tuple) else [own])
    return any(slot.unpack_hook is not None or is_freed(slot.data) for slot in slots)
