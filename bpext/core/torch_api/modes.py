"""Dispatch modes, which see the operators below autograd and autocast."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from bpext.core.torch_api.engine import _never_compiled, _Replacement
from bpext.core.torch_api.operators import Operator

_C: Any = torch._C
P = ParamSpec("P")
T = TypeVar("T")
#: How many frames lie between Inductor's entry point and an operator that its code calls, at most.
_INDUCTOR_DEPTH = 12
#: What Dynamo has compiled also serves a call under an `Observer`.
MODES_PASS_GUARDS = hasattr(_python_dispatch.TorchDispatchMode, "ignore_compile_internals")


without_modes: Callable[[], Any] = _python_dispatch._disable_current_modes


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode that also takes higher-order operators, and does not import Dynamo."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(_python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
            for one in torch._ops._higher_order_ops.values():  # Torch 2.6 wants a rule for each.
                one.python_key_table[type(self)] = functools.partial(_dispatch_to_mode, one)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _dispatch_to_mode(operator: Operator, mode: DispatchMode, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


class Observer(DispatchMode):
    """Hands each operator to `observe`, which has to run it.

    It can begin and end at any point of a forward pass, in which compiled parts stay compiled.
    """

    def __init__(self, observe: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.observe, self._stance = observe, ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.observe(func, args, kwargs or {})

    def start(self, stays_compiled: bool = False) -> None:
        """Put the mode under all others, whose blocks may then end before it does.

        Entering it would make Dynamo skip frames for good.
        """
        if "torch._dynamo" in sys.modules:
            hidden = _never_compiled(Observer.__torch_dispatch__)
            vars(self)["__torch_dispatch__"] = MethodType(hidden, self)
        # Torch 2.6 would compile a block again in each call under the mode, up to its limit.
        if not (MODES_PASS_GUARDS or stays_compiled or inside_compiled_call()):
            self._stance.enter_context(eagerly())
        _inference_guards.hold(id(self))
        self._guards = _guards_made
        others = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        for mode in self, *reversed(others):
            _C._push_on_torch_dispatch_stack(mode)

    def is_on(self) -> bool:
        return self in _python_dispatch._get_current_dispatch_mode_stack()

    def can_stop(self, outer: FrameType | None) -> bool:
        """Tell whether the mode may end here, while the frame that started it still runs.

        A compiled function and `inference_mode` put the dispatcher's keys back when they end. The
        key for modes, with none left on the stack, would make every later operator fail.
        """
        return not inside_compiled_call(outer) and self._guards == _guards_made

    def stop(self) -> bool:
        """Take the mode out from under any others. Returns false while someone has hidden it."""
        if not self.is_on():
            return False
        later = []
        while (mode := _C._pop_torch_dispatch_stack(None)) is not self:
            later.append(mode)
        for mode in reversed(later):
            _C._push_on_torch_dispatch_stack(mode)
        vars(self).pop("__torch_dispatch__", None)
        _inference_guards.release(id(self))
        self._stance.close()
        return True


def inside_compiled_call(outer: FrameType | None = None) -> bool:
    """Tell whether a function of torch.compile's has been entered since the frame `outer`."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    frame: FrameType | None = sys._getframe(1)
    while dynamo is not None and frame is not None and frame is not outer:
        if frame.f_code.co_filename == dynamo.__file__:
            return True
        frame = frame.f_back
    return False


class FunctionObserver(TorchFunctionMode):
    """Hands each call of torch's Python interface to `observe`, which has to run it."""

    def __init__(self, observe: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.observe(func, args, kwargs or {})

    def switch(self, on: bool) -> None:
        """Put the mode under all others but a default device's, which has to be the lowest."""
        stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
        stack = [mode for mode in reversed(stack) if mode is not self]
        if on:
            stack.insert(sum(isinstance(mode, DeviceContext) for mode in stack[:1]), self)
        for mode in stack:
            _C._push_on_torch_function_stack(mode)


_guards_made = 0


def _counted_guard(enabled: bool) -> Any:
    """Count `inference_mode(False)`. Under any other, no module's call is recorded."""
    global _guards_made
    _guards_made += not enabled
    return _inference_guards.original(enabled)


_inference_guards = _Replacement(_C, "_InferenceMode", _counted_guard)


def hidden_from_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate work of our own, which no dispatch mode is to see or to change."""

    @functools.wraps(function)
    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        with without_modes():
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


@contextmanager
def under_modes(function_mode: TorchFunctionMode, mode: DispatchMode) -> Iterator[None]:
    """Enter both, also from a node's hook: the engine drops a thread's modes if the node raises."""
    with eagerly(), function_mode, mode:
        try:
            yield
        finally:
            if _python_dispatch._get_current_dispatch_mode() is not mode:
                _python_dispatch._push_mode(mode)
                _C._push_on_torch_function_stack(function_mode)


#: The compiler's stance is one for the process, so threads share the change of it.
_stance = ExitStack()
_stance_holders: list[object] = []
_stance_lock = threading.Lock()


@contextmanager
def eagerly() -> Iterator[None]:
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
