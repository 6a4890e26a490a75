"""A dispatch mode that can begin and end at any point of a user's forward pass."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.utils import _python_dispatch

from bpext.core.torch_api.engine import _Replacement

_C: Any = torch._C
P = ParamSpec("P")
T = TypeVar("T")
#: How many frames lie between Inductor's entry point and an operator that its code calls, at most.
_INDUCTOR_DEPTH = 12


class Observer(_python_dispatch.TorchDispatchMode):
    """Hands each operator below autograd to `observe`, which has to run it.

    It leaves torch.compile as it is: compiled parts are still compiled, and Dynamo is not imported.
    """

    supports_higher_order_operators = True

    def __init__(self, observe: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.observe = observe

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.observe(func, args, kwargs or {})

    def start(self) -> None:
        """Put the mode on the stack. Entering it would make Dynamo skip frames for good."""
        if "torch._dynamo" in sys.modules:
            vars(self)["__torch_dispatch__"] = MethodType(_hidden_from_dynamo(), self)
        if not hasattr(_python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
            for operator in torch._ops._higher_order_ops.values():
                operator.python_key_table[Observer] = functools.partial(_pass_on, operator)
        _inference_guards.hold(id(self))
        self._guards = _guards_made
        _C._push_on_torch_dispatch_stack(self)

    def can_stop(self, outer: FrameType | None) -> bool:
        """Tell whether the mode may end here, while the frame that started it still runs.

        A compiled function and `inference_mode` put the dispatcher's keys back when they end. The
        key for modes, with none left on the stack, would make every later operator fail.
        """
        dynamo = sys.modules.get("torch._dynamo.eval_frame")
        frame: FrameType | None = sys._getframe(1)
        while dynamo is not None and frame is not None and frame is not outer:
            if frame.f_code.co_filename == dynamo.__file__:
                return False
            frame = frame.f_back
        return self._guards == _guards_made

    def stop(self) -> bool:
        """Take the mode out from under any others. Returns false while someone has hidden it."""
        if self not in _python_dispatch._get_current_dispatch_mode_stack():
            return False
        later = []
        while (mode := _C._pop_torch_dispatch_stack(None)) is not self:
            later.append(mode)
        for mode in reversed(later):
            _C._push_on_torch_dispatch_stack(mode)
        vars(self).pop("__torch_dispatch__", None)
        _inference_guards.release(id(self))
        return True


_guards_made = 0


def _counted_guard(enabled: bool) -> Any:
    """Count `inference_mode(False)`. Under any other, no module's call is recorded."""
    global _guards_made
    _guards_made += not enabled
    return _inference_guards.original(enabled)


_inference_guards = _Replacement(_C, "_InferenceMode", _counted_guard)


@functools.cache
def _hidden_from_dynamo() -> Callable[..., Any]:
    disabled: Callable[..., Any] = torch.compiler.disable(Observer.__torch_dispatch__)
    return disabled


def _pass_on(operator: Any, mode: Observer, *args: Any, **kwargs: Any) -> Any:
    return mode.observe(operator, args, kwargs)


def hidden_from_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate work of our own, which no dispatch mode is to see or to change."""

    @functools.wraps(function)
    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        with _python_dispatch._disable_current_modes():
            return function(*args, **kwargs)

    return hidden


def inside_inductor() -> bool:
    """Tell whether Inductor's code is the caller. Its kernels write past the dispatcher."""
    if (home := sys.modules.get("torch._inductor.output_code")) is None:
        return False
    entry = home.CompiledFxGraph.__call__.__code__
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_INDUCTOR_DEPTH):
        if frame is None or frame.f_code is entry:
            return frame is not None
        frame = frame.f_back
    return False


class Schema(NamedTuple):
    """What an operator declares.

    Attributes:
        name: The same for the variant that works in place. Only ATen's have no namespace.
        arguments: Their names, in order.
        written: The names of those that it writes to.
        only_views: It touches no numbers.
    """

    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    only_views: bool = False
    is_pointwise: bool = False


@functools.cache
def schema_of(operator: Any) -> Schema:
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
    )


_UNDECLARED_VIEWS = "unsafe_view", "unsafe_split", "unsafe_split_with_sizes"

#: Whether `untyped_storage` works on a tensor, even if that storage is empty or only stands in.
has_any_storage: Callable[[torch.Tensor], bool] = _C._has_storage
