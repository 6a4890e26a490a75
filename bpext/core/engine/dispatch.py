"""Route the engine's calls to a `BackwardPass` while extensions are active."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.request import Request
from bpext.core.graph.operations import Graph
from bpext.core.recording.models import REENTRANT, Models
from bpext.errors import UnsupportedError

if TYPE_CHECKING:
    from bpext.extensions.backprop_extension import BackpropExtension


@dataclass(eq=False)
class Settings:
    """What one `backpack` block asks for, and what has happened in it."""

    extensions: Sequence[BackpropExtension] = ()
    extension_hook: Callable[[nn.Module], None] | None = None
    debug: bool = False
    passes: int = 0
    found_model: bool = False


#: The open blocks, innermost last. They hold for the whole process, and so for every thread.
blocks: list[Settings] = []
_lock = threading.RLock()
_holders = 0
_undo: Callable[[], None] | None = None
_thread = threading.local()


def hold() -> None:
    """Watch the engine until `release` has been called as often."""
    global _holders, _undo
    with _lock:
        _holders += 1
        _undo = _undo or torch_api.intercept_engine(_dispatch)


def release() -> None:
    global _holders, _undo
    with _lock:
        _holders -= 1
        if not _holders and _undo is not None:
            _undo()
            _undo = None


def _dispatch(
    roots: Any,
    grads: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Any,
    allow_unreachable: bool,
    accumulate_grad: bool,
) -> Any:
    request = Request(
        tuple(roots), grads, keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad
    )
    tensors = [x for x in (*request.roots, *inputs) if isinstance(x, Tensor)]
    if torch_api.inside_func_transform() or not all(x.requires_grad for x in tensors):
        return request.run()
    if any(map(torch_api.is_wrapped, [*tensors, *(grad for grad in grads if grad is not None)])):
        if blocks:
            blocks[-1].passes += 1  # It gives no results, which the block reports if none does.
        return request.run()
    if getattr(_thread, "busy", False) or torch_api.inside_backward():
        return _run_nested(request)
    settings = blocks[-1] if blocks else Settings()
    models = Models(Graph(request.roots))
    standing = [origin.standing for origin in models.origins if origin.standing is not None]
    if not (settings.extensions or settings.extension_hook or standing):
        return request.run()
    settings.passes += 1
    settings.found_model |= bool(models.origins)
    models.refuse_unsupported()
    extensions = [*settings.extensions, *([standing[0].extension(standing)] if standing else [])]
    if accumulate_grad:
        # The engine does this itself, but not once its inputs are restated as edges.
        for tensor in inputs:
            if isinstance(tensor, Tensor) and not tensor.is_leaf:
                tensor.retain_grad()
    _thread.busy = True
    try:
        hook, debug = settings.extension_hook, settings.debug
        return BackwardPass(request, models, extensions, hook, debug).run()
    finally:
        _thread.busy = False


def _run_nested(request: Request) -> Any:
    """A hook or a custom function may use autograd, but not to give parameters their gradient."""
    active = request.accumulate and blocks and blocks[-1].extensions
    if active and Models(Graph(request.roots)).origins:
        raise UnsupportedError(REENTRANT)
    return request.run()
