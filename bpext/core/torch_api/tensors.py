"""Versions, memory and views of tensors, and the operators below autograd."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

_C: Any = torch._C


def is_wrapped(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to `torch.func` or to `autograd.grad(is_grads_batched=True)`."""
    functorch = _C._functorch
    return bool(
        functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_freed(tensor: Any) -> bool:
    has_numbers = isinstance(tensor, Tensor) and tensor.numel() and _C._has_storage(tensor)
    return bool(has_numbers) and not tensor.untyped_storage().nbytes()


without_modes: Callable[[], Any] = _python_dispatch._disable_current_modes
count_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor's memory is changed in place."""
    return -1 if tensor.is_inference() else tensor._version


def gradient_stamps(parameters: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The `id` and the version of each `.grad`, without a step of Python for each."""
    grads = list(map(operator.attrgetter("grad"), parameters))
    versions = map(getattr, grads, itertools.repeat("_version"), itertools.repeat(0))
    return zip(map(id, grads), versions)


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))
    except TypeError:  # Torch 2.6 takes one tensor.
        _C._autograd._unsafe_set_version_counter(tensor, version)


def has_storage(tensor: Tensor) -> bool:
    """Whether the numbers lie in memory of its own, unlike a wrapper's or forward mode's zeros."""
    if tensor.layout is not torch.strided or tensor.is_nested or not _C._has_storage(tensor):
        return False
    return not tensor._is_zerotensor() and tensor.data_ptr() != 0


#: Inside, operations record no history and their views no base, which halves the cost of a view.
without_bookkeeping: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView


def holds_other_tensors(tensor: Tensor) -> bool:
    """Whether it is a subclass made of plain tensors, as jagged and distributed ones are."""
    return hasattr(tensor, "__tensor_flatten__")


def pieces(stack: Tensor) -> Sequence[Tensor]:
    """`unbind` for results: each has a version counter of its own, and is no view of a base."""
    with without_bookkeeping():
        return stack.unbind()


def each(name: str) -> Callable[..., Any]:
    """An operation on lists of tensors, in one call and on a GPU in few kernels."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def unlinked_alias(tensor: Tensor) -> Tensor:
    """Share memory and history with `tensor` but hold no reference to it, as a view would."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


#: A context whose `__torch_dispatch__` sees every operation, below autograd and autocast.
DispatchMode = _python_dispatch.TorchDispatchMode


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """An operator's name, the same if it works in place, and what it was given by name."""
    schema = operator._schema
    names = (argument.name for argument in schema.arguments)
    return schema.name.split("::")[-1].rstrip("_"), dict(zip(names, args)) | kwargs


def call_operator(operator: Any, given: dict[str, Any]) -> Any:
    """Call it with `named_arguments`, of which `self` cannot be passed by its name."""
    rest = dict(given)
    return operator(rest.pop(next(iter(given))), **rest)
