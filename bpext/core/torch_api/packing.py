"""The hooks that pack saved tensors, and the recomputation of checkpoints."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from bpext.core.torch_api.engine import _Replacement

_C: Any = torch._C


#: From torch 2.10, a saved tensor shows its hooks, and reads can share a checkpoint's
#: recomputation. `_watch_hooks` makes up for both in earlier versions.
_SHOWS_HOOKS = hasattr(_C._autograd.SavedTensor, "unpack_hook")


#: The pack and unpack hooks by which checkpointing or offloading decides what is saved, if any.
saved_tensor_hooks: Callable[[], Any] = (
    functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
    if _SHOWS_HOOKS
    else lambda: _watched.entered[-1]
)


def checkpoint_notes(hooks: Any) -> tuple[dict[str, Any] | None, bool]:
    """Return a dict that a checkpoint shares with its recomputation, and whether this is that."""
    pack = hooks[0]
    if getattr(pack, "__module__", None) != checkpoint.__name__:
        return None, False
    return vars(_frame_of(pack)), "target_frame_ref" in inspect.unwrap(pack).__code__.co_freevars


def _frame_of(pack: Any) -> Any:
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents


class _Packed:
    """What a user's hook has packed. A pass with extensions unpacks it once for all its reads."""

    __slots__ = ("packed", "value")

    def __init__(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> None:
        self.packed, self.value = pack(tensor), None

    @staticmethod
    def unpack(unpack: Callable[[Any], Any], box: Any) -> Any:
        if box.value is not None:
            return box.value
        value = unpack(box.packed)
        if _current_group() is not None and isinstance(value, Tensor):
            # The hook may use this memory again for the next tensor.
            value = box.value = value.detach().clone()
        return value


def _push_hooks(pack: Any, unpack: Any) -> None:
    for watcher in _saving.watchers:
        watcher.saves_through_hooks = True
    _pushing.original(*(_unpacking_once(pack, unpack) if _saving.watchers else (pack, unpack)))


def _unpacking_once(pack: Any, unpack: Any) -> tuple[Any, Any]:
    if not _is_users(pack):
        return pack, unpack
    return functools.partial(_Packed, pack), functools.partial(_Packed.unpack, unpack)


def _is_users(pack: Any) -> bool:
    """Tell a user's hook from a checkpoint's or a compiled one, which torch must recognise."""
    if getattr(pack, "func", None) is _Packed or isinstance(pack, torch.nn.Module):
        return False
    return getattr(pack, "__module__", None) != checkpoint.__name__


class _Saving(threading.local):
    watchers: tuple[Any, ...] = ()


_saving = _Saving()
_pushing = _Replacement(_C._autograd, "_push_saved_tensors_default_hooks", _push_hooks)


def watch_saving(watcher: Any) -> None:
    """Make the saved-tensor hooks that are in force, or come before `unwatch_saving`, rereadable.

    A saved tensor's hooks cannot be replaced later. Any hooks set `watcher.saves_through_hooks`.
    """
    _saving.watchers = (watcher,)
    _pushing.hold(threading.get_ident())
    if (hooks := saved_tensor_hooks()) is not None:
        watcher.saves_through_hooks = True
        if _is_users(hooks[0]):
            _C._autograd._pop_saved_tensors_default_hooks()
            _push_hooks(*hooks)


def unwatch_saving() -> None:
    if _saving.watchers:
        _saving.watchers = ()
        _pushing.release(threading.get_ident())


class _Recomputed:
    """Stands in for a `GraphExecGroup`, and holds each tensor for as long as its node needs it."""

    def __init__(self) -> None:
        self.tensors: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


_Group: Any = checkpoint.GraphExecGroup if _SHOWS_HOOKS else _Recomputed
#: The stand-ins in use. They hold for the whole process, so as to reach the devices' threads.
_groups: list[_Recomputed] = []


def _current_group() -> Any:
    return _C._get_graph_exec_group() if _SHOWS_HOOKS else next(reversed(_groups), None)


def one_recomputation() -> AbstractContextManager[None]:
    """Recompute a checkpointed block once for all reads of a pass, autograd's own included."""
    return _InGroup(_current_group() or _Group())


def same_recomputation() -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which later reads find what this pass has recomputed and kept."""
    return functools.partial(_InGroup, _current_group() or _Group())


def own_recomputation() -> AbstractContextManager[None]:
    """Let nodes be called once each, without using up what was recomputed for anyone else."""
    return _InGroup(_Group()) if _SHOWS_HOOKS else one_recomputation()


class _InGroup:
    def __init__(self, group: Any) -> None:
        self.group = group

    def __enter__(self) -> None:
        if _SHOWS_HOOKS:
            self.before = _C._get_graph_exec_group()
            _C._set_graph_exec_group(self.group)
        else:
            _groups.append(self.group)

    def __exit__(self, *exception: object) -> None:
        if _SHOWS_HOOKS:
            _C._set_graph_exec_group(self.before)
        else:
            _groups.remove(self.group)


# Saved-tensor hooks before torch 2.10


class _Watched(threading.local):
    def __init__(self) -> None:
        self.entered: list[Any] = [None]
        self.peeking = False


class _HookedError(Exception):
    """Ends a read that was only to find out whether it would run a hook."""


_watched: _Watched = _Watched()
#: The unpack hooks that a block or a saved tensor still holds.
_unpackers: weakref.WeakSet[Any] = weakref.WeakSet()


def _watch_hooks() -> None:
    """Send every unpack hook through `_unpack`, which only passes the call on outside a pass."""
    hooks: Any = torch.autograd.graph.saved_tensors_hooks
    leave = hooks.__exit__

    def __enter__(self: Any) -> None:
        pack, unpack = _unpacking_once(self.pack_hook, self.unpack_hook)
        if not isinstance(unpack, torch.fx.GraphModule):  # The compiler inlines those.
            is_checkpoint = isinstance(self, checkpoint._checkpoint_hook)
            frame = _frame_of(pack) if is_checkpoint else None
            _unpackers.add(unpack := functools.partial(_unpack, unpack, frame))
        _C._autograd._push_saved_tensors_default_hooks(pack, unpack)
        _watched.entered.append((pack, unpack))

    def __exit__(self: Any, *exception: object) -> None:
        leave(self, *exception)
        if len(_watched.entered) > 1:  # It may have been entered before bpext was imported.
            _watched.entered.pop()

    hooks.__enter__, hooks.__exit__ = __enter__, __exit__


def _unpack(hook: Callable[[Any], Tensor], frame: Any, packed: Any) -> Tensor:
    if _watched.peeking:
        raise _HookedError
    group = None if frame is None else next(reversed(_groups), None)
    if group is None:
        return hook(packed)
    if packed not in group.tensors:
        key, inputs = object(), frame.input_saver.grad_fn
        arguments = inputs.get_args(inputs.saved_tensors)
        recording = checkpoint._recomputation_hook(weakref.ref(frame), key)  # type: ignore[arg-type]
        with suppress(checkpoint._StopRecomputationError), recording, torch.enable_grad():
            frame.recompute_fn(*arguments)
        frame.check_recomputed_tensors_match(key)
        tensors = frame.recomputed.pop(key, {})
        for holder in filter(None, [reference() for reference in frame.weak_holders]):
            if (handle := holder.handles.pop(key, None)) is not None:
                group.tensors[holder] = tensors[handle]
    return group.tensors[packed]


if not _SHOWS_HOOKS:
    _watch_hooks()
