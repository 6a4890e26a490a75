"""Route the engine's calls to a `BackwardPass` while extensions are active."""

from __future__ import annotations

import gc
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from bpext.core import torch_api
from bpext.core.engine import cache
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.protocols import Extension
from bpext.core.engine.request import Attempt, Request
from bpext.core.engine.shards import Shards, shards_in
from bpext.core.graph import functions
from bpext.core.graph.operations import types_of
from bpext.core.recording import recorder
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.models import REENTRANT, Models
from bpext.core.recording.survey import Survey
from bpext.errors import UnsupportedError, UsageError, listed

Claim = Callable[[Request, Survey], Extension | None]


class Watcher(Protocol):
    """A follower of the passes of one block."""

    def admits(self, request: Request, survey: Survey, is_innermost: bool) -> bool:
        """Tell whether the pass that is about to start gets the block's extensions."""

    def take_group(self, parameters: list[Tensor], samples: int) -> None:
        """Take the results of these sharded parameters, while the pass goes on."""

    def take(self, survey: Survey) -> None:
        """Take the results of an admitted pass that has ended."""


@dataclass(eq=False)
class Settings:
    """What one `backpack` block asks for, and what has happened in it.

    Attributes:
        failures: If this is a list, each pass is an `Attempt`, whose error is put here.
    """

    extensions: Sequence[Extension] = ()
    extension_hook: Callable[[nn.Module], None] | None = None
    debug: bool = False
    watcher: Watcher | None = None
    failures: list[Exception] | None = None
    passes: int = 0
    found_model: bool = False
    thread: threading.Thread = field(default_factory=threading.current_thread)


class _Thread(threading.local):
    claim: Claim | None = None
    #: Whether a pass that starts now is a part of another. With `None`, the engine tells.
    is_nested: bool | None = None


#: The open blocks of all threads, innermost last.
blocks: list[Settings] = []
_lock = threading.RLock()
_holders = 0
_undo: Callable[[], None] | None = None
_thread = _Thread()
_NEEDS_GRADIENT = operator.attrgetter("requires_grad")


def hold() -> None:
    """Watch the engine until `release` has been called as often."""
    global _holders, _undo
    with _lock:
        torch_api.check_contracts()
        _holders += 1
        _undo = _undo or torch_api.intercept_engine(_dispatch)


def release() -> None:
    """Undo one `hold`."""
    global _holders, _undo
    with _lock:
        _holders -= 1
        if not _holders and _undo is not None:
            _undo()
            _undo = None


@contextmanager
def claimed_by(claim: Claim) -> Iterator[None]:
    """Let `claim` add an extension to this thread's pass, whether or not a block is open."""
    hold()
    _thread.claim = claim
    try:
        yield
    finally:
        _thread.claim = None
        release()


def as_outermost(action: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Run passes of our own, with extensions, from within a Function's `backward`."""
    results = []

    def run() -> None:
        was_nested, _thread.is_nested = _thread.is_nested, False
        try:
            results.append(action())
        finally:
            _thread.is_nested = was_nested

    torch_api.unrestricted(run, device)
    return results[0]


def _block() -> tuple[Settings, bool]:
    """Find the block that holds for this thread, and tell whether it is another thread's."""
    thread, opened = threading.current_thread(), blocks[::-1]
    for block in opened:
        if block.thread is thread:
            return block, False
    return opened[0] if opened else Settings(), True


def _dispatch(
    roots: Any,
    grads: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Any,
    allow_unreachable: bool,
    accumulate_grad: bool,
) -> Any:
    """Stand in for the entry point of autograd's engine."""
    settings, borrowed = _block()
    keep_graph = keep_graph or functions.thread.rerunning
    options = keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad
    request = Request(tuple(roots), grads, *options, torch_api.autocast_state())
    tensors = [x for x in (*request.roots, *inputs) if isinstance(x, Tensor)]
    if torch_api.inside_func_transform() or not all(map(_NEEDS_GRADIENT, tensors)):
        return request.run()
    if any(map(torch_api.is_wrapped, tensors + [grad for grad in grads if grad is not None])):
        if not borrowed:
            settings.passes += 1  # It gives no results, which the block reports if none does.
        return request.run()
    if _thread.is_nested or (_thread.is_nested is None and torch_api.inside_backward()):
        return _run_nested(request, settings)
    # A pass makes thousands of objects and no cycle. Collections would promote them, which brings
    # on the full ones that take longer than a step.
    collects = gc.isenabled()
    gc.disable()
    try:
        run = _run_outermost if settings.failures is None else _attempt
        results = run(request, settings, borrowed)
    finally:
        if collects:
            gc.enable()
    return request.run() if results is NotImplemented else results


def _attempt(request: Request, settings: Settings, borrowed: bool) -> Any:
    attempt, failures = Attempt(), settings.failures
    assert failures is not None
    try:
        return _run_outermost(request._replace(attempt=attempt), settings, borrowed)
    except Exception as error:
        if attempt.is_running:
            raise
        failures.append(attempt.failure or error)
        return attempt.results


def _run_outermost(request: Request, settings: Settings, borrowed: bool) -> Any:
    """Run a pass with its extensions, or return `NotImplemented` if it gets none."""
    survey = Survey(request.roots)
    shards = shards_in(survey)
    if borrowed and not (survey.disabled or _trains_a_model(survey)):
        return NotImplemented
    for block in blocks[:]:
        if block.watcher and (block is settings or block.thread is settings.thread):
            is_innermost = block is settings
            if not block.watcher.admits(request, survey, is_innermost) and is_innermost:
                settings = Settings()
    orders = [model_call.order for model_call in survey.model_calls if model_call.order is not None]
    extensions = list(settings.extensions)
    if orders:
        extensions.append(orders[0].extension(orders))
    if _thread.claim and (claimed := _thread.claim(request, survey)):
        extensions.append(claimed)
    if not (extensions or settings.extension_hook):
        return NotImplemented
    settings.passes += 1
    if shards and settings.watcher:
        shards.on_results = settings.watcher.take_group
    if request.accumulate:
        # The engine does this itself, but not once its inputs are restated as edges.
        for tensor in request.inputs:
            if isinstance(tensor, Tensor) and not tensor.is_leaf:
                tensor.retain_grad()
    shared = {id(one) for one in extensions if one.expects_backpropagation_quantities()}
    was_nested, _thread.is_nested = _thread.is_nested, True
    try:
        with (
            torch.set_grad_enabled(request.create_graph),
            torch_api.without_autocast(),
            torch_api.one_recomputation(),
            _alone_with(shared) if shared else _AS_IT_IS,
            shards.lending() if shards else _AS_IT_IS,
        ):
            results = _run_pass(request, survey, settings, extensions, shards)
            if settings.watcher is not None:
                settings.watcher.take(survey)
            return results
    finally:
        _thread.is_nested = was_nested


_in_use: set[int] = set()
_free = threading.Condition()
_AS_IT_IS = nullcontext()


@contextmanager
def _alone_with(needed: set[int]) -> Iterator[None]:
    """Wait for these extensions, which keep a pass's quantities and so serve one at a time."""
    with _free:
        _free.wait_for(lambda: _in_use.isdisjoint(needed))
        _in_use.update(needed)
    try:
        yield
    finally:
        with _free:
            _in_use.difference_update(needed)
            _free.notify_all()


def _run_pass(
    request: Request,
    survey: Survey,
    settings: Settings,
    extensions: Sequence[Extension],
    shards: Shards | None,
) -> Any:
    key = survey.make_key(), types_of(extensions)
    if shards is not None:
        survey.parameters = shards.owners(survey.parameters)
    unrecorded = _unrecorded(survey) if survey.disabled or not survey.parameters else []
    for extension in extensions:
        extension.discard([*survey.parameters, *unrecorded])
    if survey.disabled:
        raise UsageError(
            f"The forward pass of {listed(survey.disabled)} ran under `disable()`, so nothing was "
            "recorded for the extensions. Run it outside `disable()`, or call `backward` outside "
            "the `backpack` block."
        )
    with cache.graph_for(survey, key) as graph:
        models = graph.planned(Models, lambda: _supported_models(graph))
        settings.found_model |= bool(models.model_calls or survey.compiled_models)
        return BackwardPass(
            request, models, extensions, settings.extension_hook, settings.debug, shards
        ).run()


def _unrecorded(survey: Survey) -> list[Tensor]:
    """List the tensors that may hold an earlier step's results, if no recorded call tells."""
    custom = filter(torch_api.is_python_function, survey.scan.nodes)
    # A reentrant checkpoint hides even the leaves.
    hides = CheckpointFunction in map(torch_api.function_of, custom)
    hidden = [p for root in list(recorder.roots) for p in root.parameters()] if hides else []
    return [*survey.scan.leaves.values(), *hidden]


def _supported_models(graph: CallGraph) -> Models:
    models = Models(graph)
    models.refuse_unsupported()
    return models


def _called_parameters(survey: Survey) -> Iterator[Tensor]:
    called = [*(model_call.module() for model_call in survey.model_calls), *survey.compiled_models]
    return (p for module in called if module is not None for p in module.parameters())


def _trains_a_model(survey: Survey) -> bool:
    return any(id(p) in survey.leaf_places for p in _called_parameters(survey))


def _run_nested(request: Request, settings: Settings) -> Any:
    """Run a pass that a hook or a Function has started. It must not write parameters' `.grad`."""
    if request.accumulate and settings.extensions and not settings.failures:
        survey = Survey(request.roots)
        if _trains_a_model(survey):
            for extension in settings.extensions:
                extension.discard(_called_parameters(survey))
            error = UnsupportedError(f"{REENTRANT} A Function that does so {functions.FILLS_GRAD}")
            if settings.failures is None:
                raise error
            settings.failures.append(error)
    return request.run()
