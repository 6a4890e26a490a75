"""Autograd's engine: its entry point, the running pass, and the modes around it."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from bpext.core.torch_api.hooks import count_own_hooks
from bpext.errors import UnsupportedError

_C: Any = torch._C
_ENGINE: Any = torch.autograd.Variable._execution_engine

Engine = Callable[..., Any]
pass_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
inside_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast
is_jit_tracing: Callable[[], bool] = _C._is_tracing
run_engine: Engine = torch.autograd.graph._engine_run_backward
#: Has a callback run once the running backward pass has executed its last node.
after_this_pass: Callable[[Callable[[], None]], None] = _ENGINE.queue_callback
_never_compiled: Callable[[Engine], Engine] = functools.cache(torch.compiler.disable)


def autocast_state() -> Callable[[], Any] | None:
    """Return a context that brings autocast back inside `without_autocast`, if it is on."""
    if not autocast_is_on():
        return None
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return functools.partial(_C._ForceDispatchKeyGuard, *keys)


def intercept_engine(replacement: Engine) -> Callable[[], None]:
    """Send `backward` and `autograd.grad` of every thread to `replacement`; return the undo.

    No hook is told a pass's roots or can skip a weight gradient. Both are plain at this entry.
    """
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward
    if "torch._dynamo" in sys.modules:
        replacement = _never_compiled(replacement)
    autograd._engine_run_backward = replacement
    return functools.partial(setattr, autograd, "_engine_run_backward", original)


def version_error(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"bpext cannot work with torch {torch.__version__}, in which {cause}. Upgrade bpext, or "
        "install an older torch."
    )


def check_contracts() -> None:
    """Raise if this torch no longer does something undocumented as bpext expects."""
    if inside_func_transform() or torch.compiler.is_compiling():
        return
    if broken := _try_contracts(Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        raise version_error(broken)


@functools.cache
def _try_contracts(method: Any, backward: Any, grad: Any) -> str | None:
    seen = []

    def note(*args: Any, **kwargs: Any) -> tuple[Tensor]:
        seen.append(len(args) + len(kwargs))
        return (x,)

    with torch.inference_mode(False), _C.DisableTorchFunction(), _disable_current_modes():
        x = torch.zeros(2, 3, device="cpu", requires_grad=True)
        loss = (rows := x.sum(-1)).sum()
        undo = intercept_engine(note)
        try:
            method(loss, retain_graph=True), backward(loss, retain_graph=True), grad(loss, x)
        except (AttributeError, TypeError):
            seen.clear()
        finally:
            undo()
    if seen != [7] * 3:  # Three calls, each with the arguments that `dispatch.py` expects.
        return "`backward` does not go through `torch.autograd._engine_run_backward`"
    # A missing option would be taken for another variant of an operation.
    needed = "_saved_dim", "_input_metadata", "_sequence_nr"
    lost = [name for name in needed if not hasattr(rows.grad_fn, name)]
    return f"autograd's nodes have no `{lost[0]}`" if lost else None


def differentiate(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    inputs: Sequence[Tensor],
    keep_graph: bool,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """Run `autograd.grad` past any block. An input that is not reached gets `None`."""
    if not outputs:
        return [None] * len(inputs)
    arguments = tuple(outputs), tuple(seeds), keep_graph, create_graph, tuple(inputs), True
    found: Sequence[Tensor | None] = run_engine(*arguments, accumulate_grad=False)
    return found


def inside_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def accumulating_threads() -> int:
    """Count the threads that are inside `backward`, if there are several threads at all."""
    frames = list(sys._current_frames().values())
    count = sum(map(_is_in_backward, frames)) if len(frames) > 1 else 0
    frames.clear()  # This very frame is among them.
    return count


def _is_in_backward(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _BACKWARD:
        frame = frame.f_back
    return frame is not None


_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__


class _DeferringEngine(threading.local):
    """Stands in for the engine, and keeps the callbacks that a thread queues during a delivery."""

    callbacks: list[Callable[[], None]] | None = None

    def queue_callback(self, callback: Callable[[], None]) -> None:
        (_ENGINE.queue_callback if self.callbacks is None else self.callbacks.append)(callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(_ENGINE, name)


class _Replacement:
    """Replaces an attribute for as long as some holder, in any thread, needs that."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value, self.original = owner, name, value, getattr(owner, name)
        self.holders: set[int] = set()
        self.lock = threading.Lock()

    def hold(self, holder: int) -> None:
        with self.lock:
            self.holders.add(holder)
            setattr(self.owner, self.name, self.value)

    def release(self, holder: int) -> None:
        with self.lock:
            self.holders.discard(holder)
            if not self.holders:
                setattr(self.owner, self.name, self.original)


_DEFERRING = _DeferringEngine()
_deferral = _Replacement(torch.autograd.Variable, "_execution_engine", _DEFERRING)


def accumulate_within_pass(roots: Sequence[Any], grads: Sequence[Tensor]) -> None:
    """Backpropagate from a hook, as a part of the running pass.

    A parameter's hook may queue a callback for the end of the pass, which is not the end of this.
    """
    callbacks: list[Callable[[], None]] = []
    before, _DEFERRING.callbacks = _DEFERRING.callbacks, callbacks
    _deferral.hold(id(callbacks))
    try:
        _ENGINE.run_backward(tuple(roots), tuple(grads), False, False, (), True, True)
    finally:
        _DEFERRING.callbacks = before
        _deferral.release(id(callbacks))
    for callback in callbacks:
        after_this_pass(callback)


def unrestricted(action: Callable[[], None], device: torch.device) -> None:
    """Run `action` from a hook, so that the nodes which it calls compute all their gradients.

    A node skips those that the running pass does not need, and so this starts a pass of its own.
    """
    with torch.enable_grad():
        root: Any = torch.empty((), device=device, requires_grad=True).clone()
    root.grad_fn.register_prehook(lambda _: action())
    count_own_hooks(1)
    accumulate_within_pass([root], [root.detach()])
