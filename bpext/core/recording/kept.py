"""Ways to keep a forward value until the backward pass without lengthening the graph's life."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.torch_api import version_of


class Kept:
    """A tensor that `get` returns, or `None` once it is gone or was changed in place."""

    __slots__ = ()

    def get(self) -> Tensor | None:
        raise NotImplementedError

    def is_intact(self) -> bool:
        """Whether `get` would return the tensor. Unlike `get`, this never replays a checkpoint."""
        return self.get() is not None


class Weak(Kept):
    """Available for as long as something else, usually a node, holds the tensor."""

    __slots__ = ("reference", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.reference, self.version = weakref.ref(tensor), version_of(tensor)

    def get(self) -> Tensor | None:
        tensor = self.reference()
        return tensor if tensor is not None and version_of(tensor) == self.version else None


class Strong(Kept):
    """Holds aliases: the tensor itself may get a later history in place, which closes a cycle."""

    __slots__ = ("alias", "version", "witness")

    def __init__(self, tensor: Tensor) -> None:
        self.witness, self.version = tensor.detach(), version_of(tensor)
        self.alias = torch_api.unlinked_alias(tensor) if tensor.requires_grad else self.witness

    def get(self) -> Tensor | None:
        return self.alias if version_of(self.witness) == self.version else None


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trigger: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return trigger.new_empty(0)


class Hooked(Kept):
    """Saved through the active saved-tensor hooks, so that checkpointing still frees it."""

    __slots__ = ("node", "version", "witness")
    _TRIGGER = torch.empty(0, device="cpu", requires_grad=True)

    def __init__(self, tensor: Tensor) -> None:
        # A hook may keep the very tensor that it is given, so give it an alias, as `Strong` does.
        self.node = _Save.apply(self._TRIGGER, torch_api.unlinked_alias(tensor)).grad_fn
        # Autograd checks no version under hooks. This shares the counter, but not the memory.
        self.witness, self.version = tensor.detach(), version_of(tensor)
        self.witness.data = self.witness.new_empty(0)

    def is_intact(self) -> bool:
        return version_of(self.witness) == self.version

    def get(self) -> Tensor | None:
        return torch_api.function_tensors(self.node)[0] if self.is_intact() else None


class Lost(NamedTuple):
    """Stands for an argument that could refer back to the graph, and so was not kept."""

    type_name: str


_HARMLESS = (type(None), bool, int, float, str, slice, torch.dtype, torch.device, torch.Size)


def is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def keep(value: Any, holder: Callable[[Tensor], Kept]) -> Any:
    """Return a stand-in for an argument, which `restore` turns back."""
    if isinstance(value, Tensor):
        saveable = holder is not Hooked or not value.is_inference()
        return (holder if saveable else Strong)(value) if is_ordinary(value) else Weak(value)
    if isinstance(value, _HARMLESS):
        return value
    if isinstance(value, tuple | list):
        return _rebuild(value, [keep(item, holder) for item in value])
    if type(value) is dict:
        return {key: keep(item, holder) for key, item in value.items()}
    try:
        return weakref.ref(value)
    except TypeError:
        return Lost(type(value).__name__)


def restore(kept: Any) -> Any:
    """Undo `keep`. Raises `LookupError` if some part is gone."""
    if isinstance(kept, Lost):
        raise LookupError(kept.type_name)
    if isinstance(kept, Kept | weakref.ref):
        value = kept.get() if isinstance(kept, Kept) else kept()
        if value is None:
            raise LookupError("freed or changed in place")
        return value
    if isinstance(kept, tuple | list) and not isinstance(kept, torch.Size):
        return _rebuild(kept, [restore(item) for item in kept])
    return {key: restore(item) for key, item in kept.items()} if type(kept) is dict else kept


def _rebuild(original: Any, items: list[Any]) -> Any:
    if hasattr(original, "_make"):
        return original._make(items)
    return items if isinstance(original, list) else tuple(items)
