"""Keep a value of the forward pass without lengthening the graph's life."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bpext.core import torch_api
from bpext.core.torch_api import version_of


class Kept:
    """Keeps a tensor, which is lost if it is changed in place."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor, version: int | None = None) -> None:
        self.tensor, self.version = tensor, version_of(tensor) if version is None else version

    def is_intact(self) -> bool:
        return version_of(self.tensor) == self.version

    def get(self) -> Tensor:
        return self.tensor


def detached(tensor: Tensor) -> Kept:
    """Keep a tensor without its history."""
    return Kept(tensor.detach())


class WithHistory(Kept):
    """Holds an alias: the tensor itself may get a later history in place, which closes a cycle."""

    __slots__ = ("alias",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.detach())
        self.alias = torch_api.unlinked_alias(tensor) if tensor.requires_grad else self.tensor

    def get(self) -> Tensor:
        return self.alias


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trigger: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return trigger.new_empty(0)


class Hooked(Kept):
    """Saves a tensor through the saved-tensor hooks, so that checkpointing still frees it."""

    __slots__ = ("output",)
    _TRIGGER = torch.empty(0, device="cpu", requires_grad=True)

    def __init__(self, tensor: Tensor) -> None:
        # Autograd checks no version under hooks. This shares the counter, but not the memory.
        super().__init__(tensor.detach())
        self.tensor.data = self.tensor.new_empty(0)
        # A hook may keep the very tensor that it is given, so give it an alias.
        alias = tensor.clone() if tensor.is_inference() else torch_api.unlinked_alias(tensor)
        # The output is kept, since a Function's node need not outlive it.
        self.output = _Save.apply(self._TRIGGER, alias)

    def get(self) -> Tensor:
        return torch_api.function_tensors(self.output.grad_fn)[0]


def hooked_detached(tensor: Tensor) -> Kept:
    """Save a tensor through the saved-tensor hooks, without its history."""
    return Hooked(tensor.detach())


#: Makes what stands in for a tensor.
Holder = Callable[[Tensor], Kept]
_HARMLESS = (type(None), str, slice, range, torch.dtype, torch.device, torch.Size, Number)
#: Stands for a value that could not be kept.
LOST = object()


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor is dense, and of no special subclass."""
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def keep(value: Any, holder: Holder) -> Any:
    """Return a stand-in for an argument. Any other object could refer back to the graph."""
    if isinstance(value, Tensor):
        if is_ordinary(value):
            return holder(value)
        return Kept(value if value.grad_fn is None else value.detach())
    if isinstance(value, _HARMLESS):
        return value
    if isinstance(value, (tuple, list)) or type(value) is dict:
        leaves, structure = pytree.tree_flatten(value, lambda x: isinstance(x, torch.Size))
        if not structure.is_leaf():
            return structure, [keep(leaf, holder) for leaf in leaves]
    with suppress(TypeError):
        return weakref.ref(value)
    return LOST


def restore(kept: Any) -> Any:
    """Undo `keep`. Raises `LookupError` if some part is gone."""
    if isinstance(kept, Kept):
        if not kept.is_intact():
            raise LookupError(
                "it was changed in place. Turn `inplace` off, or pass the module a copy"
            )
        return kept.get()
    if type(kept) is tuple:
        return pytree.tree_unflatten(list(map(restore, kept[1])), kept[0])
    if kept is LOST or (type(kept) is weakref.ref and kept() is None):
        raise LookupError("it is an object that nothing holds. Keep it until the backward pass")
    return kept() if type(kept) is weakref.ref else kept
