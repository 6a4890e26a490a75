"""Call one node outside the engine."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from bpext.core.torch_api.draws import _rewinding_draws
from bpext.core.torch_api.engine import _ENGINE
from bpext.core.torch_api.hooks import prehooks_of
from bpext.core.torch_api.modes import DispatchMode
from bpext.core.torch_api.nodes import (
    Node,
    function_of,
    is_compiled,
    is_opaque,
    is_python_function,
    output_metadata,
)
from bpext.core.torch_api.packing import own_recomputation
from bpext.core.torch_api.saved import make_rereadable

_C: Any = torch._C


def despite_donation(nodes: Iterable[Node]) -> AbstractContextManager[Any]:
    """Let a compiled backward that overwrites what it saved run where the graph is kept.

    It would refuse to. `graph/functions.py` puts back what it has overwritten.
    """
    if not any(map(is_compiled, filter(is_python_function, nodes))):
        return nullcontext()
    config: Any = sys.modules["torch._functorch.config"]
    patch: AbstractContextManager[Any] = config.patch(donated_buffer=False)
    return patch


def call_node(node: Node, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run one node without hooks and without freeing what it saved.

    The results match `node.next_functions`. The engine, not the node, undoes broadcasting and
    type promotion, so a result may be larger than its input or have another dtype.
    """
    make_rereadable(node)
    if not is_python_function(node):
        with own_recomputation() if is_opaque(node) else nullcontext():
            results = node(*grads)
        return list(results) if isinstance(results, tuple) else [results]
    # DDP's marker is an identity that also starts communication, which must happen only once.
    is_marker = function_of(node).__name__ == "_DDPSink"
    with (
        _shadowed(node, maybe_clear_saved_tensors=lambda: None),
        despite_donation([node]),
        _rewinding_draws(function_of(node)) if is_compiled(node) else nullcontext(),
    ):
        returned = (None, *grads) if is_marker else node.apply(*grads)
    by_argument = returned if isinstance(returned, tuple) else (returned,)
    needed = (grad for grad, needs in zip(by_argument, node.needs_input_grad) if needs)
    return [None if target is None else next(needed) for target, _ in node.next_functions]


@contextmanager
def _shadowed(node: Node, **methods: Any) -> Iterator[None]:
    node.__dict__.update(methods)
    try:
        yield
    finally:
        for name in methods:
            node.__dict__.pop(name, None)


def wrap_backward(node: Any, wrapper: Callable[[Callable[[], Any]], Any] | None) -> None:
    """Let the engine's next call of a Python function's node go through `wrapper`, or no longer."""

    def wrapped(name: str, *grads: Any) -> Any:
        wrap_backward(node, None)
        return wrapper and wrapper(functools.partial(getattr(node, name), *grads))

    for name in "apply", "apply_boxed":
        vars(node).pop(name, None)
        if wrapper is not None:
            vars(node)[name] = functools.partial(wrapped, name)


class _Seen(Exception):
    """Ends the run of a node early, with what it has shown."""


def missing_gradients(node: Node, slot: int, may_ask: bool) -> list[Callable[[], Tensor] | None]:
    """Return for each output of a Python function what makes its argument if no gradient arrives.

    An output that is no tensor, or not differentiable, shows as a scalar. Only the engine knows
    more, and asking it runs the outputs' tensor hooks, with zeros for `slot`.
    """

    def zeros(like: Any) -> Callable[[], Tensor]:
        return functools.partial(torch.zeros, like.shape, dtype=like.dtype, device=like.device)

    def stop(*grads: Any) -> None:
        raise _Seen(*grads)

    found: list[Any] = list(map(zeros, output_metadata(node)))
    if not _materializes_gradients(node):
        return [None] * len(found)
    if not may_ask:
        return found
    hooks = prehooks_of(node)
    kept, root = dict(hooks), torch.autograd.graph.GradientEdge(node, slot)
    hooks.clear()
    try:
        with _shadowed(node, apply=stop, apply_boxed=lambda grads: stop(*grads)):
            _ENGINE.run_backward((root,), (found[slot](),), True, False, (), True, True)
    except _Seen as given:
        found = [None if grad is None else zeros(grad) for grad in given.args]
    finally:
        hooks.update(kept)
    return found


def _materializes_gradients(node: Node) -> bool:
    """Tell what `set_materialize_grads` was given. The flag has no getter, but is in the object."""
    start, size = id(node) + object.__basicsize__, _C._FunctionBase.__basicsize__
    before = ctypes.string_at(start, size - object.__basicsize__)
    node.materialize_grads = True
    was_set = ctypes.string_at(start, len(before)) == before
    node.materialize_grads = was_set
    return was_set


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Hide the notice that vmap loops over an operation, which is our choice, not the user's."""
    _C._functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _C._functorch._set_vmap_fallback_warning_enabled(True)


class _UntilView(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.new_empty_strided.default:
            return torch.empty_strided(*args[1:3], device="meta")
        if func is torch.ops.aten.copy_.default:
            return args[0]
        is_view = func is torch.ops.aten.as_strided.default
        raise _Seen((args[0].stride(), *map(tuple, args[1:3]), args[3]) if is_view else None)


def written_view(node: Node) -> Any:
    """Return the base's strides and the view's shape, strides and offset for a `CopySlices`.

    The node does not show them. It first takes that view of its gradient, here one without data.
    """
    try:
        grad = torch.empty(output_metadata(node)[0].shape, device="meta")
        with torch.no_grad(), _UntilView():
            node(grad)
    except _Seen as taken:
        return taken.args[0]
    return None
