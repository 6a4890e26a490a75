"""What the operators that a dispatch mode sees declare about themselves."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C
#: An overload of an operator, as a dispatch mode is given it.
Operator = Any


class Schema(NamedTuple):
    """What an operator declares.

    Attributes:
        name: The same for the variant that works in place. Only ATen's have no namespace.
        arguments: Their names, in order.
        written: The names of those that it writes to.
        only_views: It touches no numbers.
        numbers: The names of the arguments for which a Python number is a value, and no size.
        takes_shape: It reads only the shape of its operand, as `zeros_like` does.
    """

    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    only_views: bool = False
    is_pointwise: bool = False
    numbers: frozenset[str] = frozenset()
    takes_shape: bool = False

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, or by number if none are declared."""
        return dict(zip(self.arguments or map(str, range(len(args))), args), **kwargs)


@functools.cache
def schema_of(operator: Operator) -> Schema:
    if not isinstance(operator, torch._ops.OpOverload):
        return Schema(operator.name())
    declared = operator._schema
    name = declared.name.removeprefix("aten::")
    name = name.strip("_").removeprefix("i") if name.startswith("__i") else name.strip("_")
    return Schema(
        name,
        tuple(one.name for one in declared.arguments),
        tuple(x.name for x in declared.arguments if x.alias_info and x.alias_info.is_write),
        operator.is_view or torch.Tag.inplace_view in operator.tags or name in _UNDECLARED_VIEWS,
        torch.Tag.pointwise in operator.tags,
        frozenset(x.name for x in declared.arguments if _NUMBER.fullmatch(str(x.type))),
        name.endswith("_like") or name.startswith("new_"),
    )


_NUMBER = re.compile(r"(Optional\[)?(Tensor|number|float)\]?")
_UNDECLARED_VIEWS = "unsafe_view", "unsafe_split", "unsafe_split_with_sizes"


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
    """List the tensors that a call writes to. BatchNorm's schemas are silent on its statistics."""
    schema = schema_of(operator)
    given = schema.named(args, kwargs)
    return tensors_in([given.get(x) for x in (*schema.written, "running_mean", "running_var")])


def custom_kernel(operator: Operator, args: Sequence[Any]) -> Callable[..., Any] | None:
    """Return the implementation of a library's operator, to be called without passing a mode."""
    if is_aten(operator) or is_higher_order(operator) or not (tensors := tensors_in(args)):
        return None
    keys = functools.reduce(_C.DispatchKeySet.__or__, map(_C._dispatch_keys, tensors))
    below_modes = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)
    return functools.partial(operator.redispatch, keys & below_modes)
