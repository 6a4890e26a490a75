"""Versions, memory and views of tensors, and the operators below autograd."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

_C: Any = torch._C


def is_wrapped(tensor: Tensor) -> bool:
    """Tell whether `tensor` belongs to `torch.func` or to `grad(is_grads_batched=True)`."""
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
    """Return a number that grows whenever the tensor's memory is changed in place."""
    return -1 if tensor.is_inference() else tensor._version


def gradient_stamps(parameters: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Return the `id` and the version of each `.grad`, without a step of Python for each."""
    grads = list(map(operator.attrgetter("grad"), parameters))
    versions = map(getattr, grads, itertools.repeat("_version"), itertools.repeat(0))
    return zip(map(id, grads), versions)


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


def storage_id(tensor: Tensor) -> int | None:
    """Return what all views of one piece of memory have in common, if the tensor has memory."""
    return tensor.untyped_storage()._cdata if _C._has_storage(tensor) else None


#: Inside, operations record no history and their views no base, which halves the cost of a view.
without_bookkeeping: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView


def holds_other_tensors(tensor: Tensor | type) -> bool:
    """Tell whether it is a subclass made of plain tensors, as jagged and distributed ones are."""
    return hasattr(tensor, "__tensor_flatten__")


def each(name: str) -> Callable[..., Any]:
    """Return an operation on lists of tensors, which takes one call and on a GPU few kernels."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of."""
    return tensor._base


def unlinked_alias(tensor: Tensor) -> Tensor:
    """Share memory and history with `tensor` but hold no reference to it, as a view would."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


#: An overload of an operator, as a dispatch mode is given it.
Operator = Any


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A context whose `__torch_dispatch__` sees every operation, below autograd and autocast."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import it.


@contextmanager
def under_modes(function_mode: TorchFunctionMode, mode: DispatchMode) -> Iterator[None]:
    """Enter both, also from a node's hook: the engine drops a thread's modes if the node raises."""
    if not hasattr(_python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
        for one in torch._ops._higher_order_ops.values():  # Torch 2.6 wants a rule for each.
            one.python_key_table[type(mode)] = functools.partial(_dispatch_to_mode, one)
    with _eagerly(), function_mode, mode:
        try:
            yield
        finally:
            if _python_dispatch._get_current_dispatch_mode() is not mode:
                _python_dispatch._push_mode(mode)
                _C._push_on_torch_function_stack(function_mode)


def _dispatch_to_mode(operator: Operator, mode: DispatchMode, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


#: The compiler's stance is one for the process, so threads share the change of it.
_stance = ExitStack()
_stance_holders: list[object] = []
_stance_lock = threading.Lock()


@contextmanager
def _eagerly() -> Iterator[None]:
    """Skip compiled code, which a mode would either miss or have compiled anew."""
    with _stance_lock:
        if not _stance_holders and "torch._dynamo" in sys.modules:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _stance_holders.append(None)
    try:
        yield
    finally:
        with _stance_lock:
            _stance_holders.pop()
            if not _stance_holders:
                _stance.close()


def tensors_in(values: object) -> list[Tensor]:
    """List the tensors in an operator's result, or among its arguments. Pytree takes far longer."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def is_aten(operator: Operator) -> bool:
    return bool(operator.namespace == "aten")


def is_higher_order(operator: Operator) -> bool:
    """Tell whether it takes functions, as flex attention does. Such an operator has no schema."""
    return not hasattr(operator, "_schema")


def is_collective(operator: Operator) -> bool:
    return "c10d" in operator.namespace or operator.namespace in ("_dtensor", "symm_mem")


def written_by(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """List the tensors that a call writes to."""
    if not (names := _written_names(operator)):
        return []
    given = named_arguments(operator, args, kwargs)[1]
    return tensors_in([given.get(name) for name in names])


@functools.cache
def _written_names(operator: Operator) -> list[str]:
    arguments = [] if is_higher_order(operator) else operator._schema.arguments
    undeclared = "running_mean", "running_var"  # BatchNorm's schemas are silent about these.
    return [x.name for x in arguments if x.name in undeclared or _is_written(x)]


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def custom_kernel(operator: Operator, args: Sequence[Any]) -> Callable[..., Any] | None:
    """Return the implementation of a library's operator, to be called without passing a mode."""
    if is_aten(operator) or is_higher_order(operator) or not (tensors := tensors_in(args)):
        return None
    keys = functools.reduce(_C.DispatchKeySet.__or__, map(_C._dispatch_keys, tensors))
    below_modes = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)
    return functools.partial(operator.redispatch, keys & below_modes)


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return an operator's name, the same if it works in place, and what it was given by name."""
    schema = operator._schema
    names = (argument.name for argument in schema.arguments)
    return schema.name.split("::")[-1].rstrip("_"), dict(zip(names, args)) | kwargs


def call_operator(operator: Any, given: dict[str, Any]) -> Any:
    """Call it with `named_arguments`, of which `self` cannot be passed by its name."""
    rest = dict(given)
    return operator(rest.pop(next(iter(given))), **rest)
