"""Route the engine's calls to a `BackwardPass` while extensions are active."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.engine import cache
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.protocols import Extension
from bpext.core.engine.request import Request
from bpext.core.graph.operations import types_of
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.models import REENTRANT, Models
from bpext.core.recording.survey import Survey
from bpext.errors import UnsupportedError, UsageError, listed


@dataclass(eq=False)
class Settings:
    """What one `backpack` block asks for, and what has happened in it."""

    extensions: Sequence[Extension] = ()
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
    options = keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad
    request = Request(tuple(roots), grads, *options, torch_api.autocast_state())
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
    survey = Survey(request.roots)
    orders = [origin.order for origin in survey.origins if origin.order is not None]
    if not (settings.extensions or settings.extension_hook or orders):
        return request.run()
    settings.passes += 1
    extensions = [*settings.extensions, *([orders[0].extension(orders)] if orders else [])]
    if accumulate_grad:
        # The engine does this itself, but not once its inputs are restated as edges.
        for tensor in inputs:
            if isinstance(tensor, Tensor) and not tensor.is_leaf:
                tensor.retain_grad()
    # A pass makes thousands of objects and no cycle. Collections would promote them, which brings
    # on the full ones that take longer than a step.
    _thread.busy, collects = True, gc.isenabled()
    gc.disable()
    try:
        with (
            torch.set_grad_enabled(create_graph),
            torch_api.without_autocast(),
            torch_api.one_recomputation(fresh=True),
        ):
            return _run_pass(request, survey, settings, extensions)
    finally:
        _thread.busy = False
        if collects:
            gc.enable()


def _run_pass(
    request: Request, survey: Survey, settings: Settings, extensions: Sequence[Extension]
) -> Any:
    key = survey.make_key(), types_of(extensions)
    for extension in extensions:
        extension.discard(survey.parameters)
    if survey.disabled:
        raise UsageError(
            f"The forward pass of {listed(survey.disabled)} ran under `disable()`, so nothing was "
            "recorded for the extensions. Run it outside `disable()`, or call `backward` outside "
            "the `backpack` block."
        )
    with cache.graph_for(survey, key) as graph:
        models = graph.planned(Models, lambda: _supported_models(graph))
        settings.found_model |= bool(models.origins)
        return BackwardPass(
            request, models, extensions, settings.extension_hook, settings.debug
        ).run()


def _supported_models(graph: CallGraph) -> Models:
    models = Models(graph)
    models.refuse_unsupported()
    return models


def _run_nested(request: Request) -> Any:
    """A hook or a custom function may use autograd, but not to give parameters their gradient."""
    if request.accumulate and blocks and blocks[-1].extensions:
        survey = Survey(request.roots)
        called = (origin.module() for origin in survey.origins)
        if any(
            id(p) in survey.leaf_places
            for module in called
            if module is not None
            for p in module.parameters()
        ):
            raise UnsupportedError(REENTRANT)
    return request.run()
