"""Versions, memory and views of tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
#: Gives the tensor that one is a view of.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def is_wrapped(tensor: Tensor) -> bool:
    """Tell whether `tensor` belongs to `torch.func` or to `grad(is_grads_batched=True)`."""
    functorch = _C._functorch
    return bool(
        functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_fake(tensor: object) -> bool:
    """Tell whether `tensor` is one of the stand-ins without data on which the compiler traces."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_freed(tensor: Any) -> bool:
    has_numbers = isinstance(tensor, Tensor) and tensor.numel() and _C._has_storage(tensor)
    return bool(has_numbers) and not tensor.untyped_storage().nbytes()


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor's memory is changed in place."""
    return -1 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))
    except TypeError:  # Torch 2.6 takes one tensor.
        _C._autograd._unsafe_set_version_counter(tensor, version)


def has_storage(tensor: Tensor) -> bool:
    """Tell whether the numbers lie in memory of its own, unlike a wrapper's or symbolic zeros."""
    if tensor.layout is not torch.strided or tensor.is_nested or not _C._has_storage(tensor):
        return False
    return not tensor._is_zerotensor() and tensor.data_ptr() != 0


def has_memory(x: Tensor) -> bool:
    """Tell whether it has strides and a storage, even if that is empty or only stands in."""
    return x.layout is torch.strided and not x.is_nested and _C._has_storage(x)


def storage_id(tensor: Tensor) -> int | None:
    """Return what all views of one piece of memory have in common, if the tensor has memory."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else None


#: Inside, operations record no history and their views no base, which halves the cost of a view.
without_bookkeeping: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView


def holds_other_tensors(tensor: Tensor | type) -> bool:
    """Tell whether it is a subclass made of plain tensors, as jagged and distributed ones are."""
    return hasattr(tensor, "__tensor_flatten__")


def each(name: str) -> Callable[..., Any]:
    """Return an operation on lists of tensors, which takes one call and on a GPU few kernels."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def unlinked_alias(tensor: Tensor) -> Tensor:
    """Share memory and history with `tensor` but hold no reference to it, as a view would."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
