"""Dynamo: the wrapper of `torch.compile`, the frames that it evaluates, and the graphs it makes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from bpext.core.torch_api.hooks import as_own_hooks
from bpext.core.torch_api.modes import MODES_PASS_GUARDS, Observer, without_modes
from bpext.core.torch_api.operators import schema_of
from bpext.core.torch_api.tensors import is_fake

_FRAMES: Any = torch._C._dynamo.eval_frame
#: The name under which the wrapper of `torch.compile` holds its module.
COMPILED_CHILD = "_orig_mod"
#: Replaces what evaluates frames, which is `None` outside compiled calls, and returns the earlier.
#: It makes no frame to compile. The getter of torch 2.6 drops a reference, and so crashes.
set_frame_evaluator: Callable[[Any], Any] = _FRAMES.set_eval_frame

GraphEdit = Callable[[fx.GraphModule, Sequence[Any]], None]


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Let a function run as it is where it would be a graph of its own. It is still inlined."""
    if hasattr(_FRAMES, "skip_code"):
        _FRAMES.skip_code(function.__code__)
    else:
        strategy = _FRAMES._FrameExecStrategy(
            _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT
        )
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)


def at_trace_time(function: Callable[[], bool]) -> Callable[[], bool]:
    """Have Dynamo call a function while it traces. The public decorator would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def edit_traced_graph(edit: GraphEdit) -> bool:
    """Let `edit` see the graph that is being traced, before its backend does, unless for export."""
    output = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().output
    backend = output.compiler_fn
    if output.export or backend is None:
        return False
    if not isinstance(backend, _EditingBackend):
        output.compiler_fn = _EditingBackend(backend, edit)
    return True


class _EditingBackend:
    def __init__(self, backend: Any, edit: GraphEdit) -> None:
        self._backend, self._edit = backend, edit

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self._edit(graph, inputs)
        return self._backend(graph, inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


@functools.cache
def wrap_compiled_graphs(wrap: Callable[[fx.GraphModule, Any], Callable[..., Any]]) -> None:
    """From now on, let Dynamo call what `wrap` makes of each new graph and its program."""
    owner = sys.modules["torch._dynamo.output_graph"].OutputGraph
    original = owner.call_user_compiler

    def call_user_compiler(output: Any, graph: fx.GraphModule, *inputs: Any) -> Any:
        # Tracing hooks its own nodes. As a user's, they would ask for another program.
        with as_own_hooks():
            return wrap(graph, original(output, graph, *inputs))

    owner.call_user_compiler = call_user_compiler


@contextmanager
def undoing_duplicates() -> Iterator[None]:
    """Span a compiled call under a mode, in which torch 2.6 compiles a block anew for each use.

    It would then be at its limit, and run the block eagerly for any new size.
    """
    dynamo: Any = sys.modules["torch._dynamo"]
    if MODES_PASS_GUARDS:
        yield
        return
    before = dynamo.convert_frame.FRAME_COMPILE_COUNTER.copy()
    yield
    if any(count > 1 for count in (dynamo.convert_frame.FRAME_COMPILE_COUNTER - before).values()):
        dynamo.reset_code_caches()


def traced_value(node: Any) -> Any:
    """Return the fake tensor or the symbol that a node of Dynamo's graph stands for."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def hint(size: Any) -> int:
    """Return the value that a size has now, and add no guard. One that data decides counts as 0."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_sized_by_data(value: Any) -> bool:
    """Tell whether a traced tensor has a size that only the running program knows."""
    sizes = value.shape if isinstance(value, Tensor) else ()
    return any(not isinstance(size, int) and size.node.hint is None for size in sizes)


@contextmanager
def without_data(values: Sequence[Any]) -> Iterator[list[Any]]:
    """Give tensors of the same present sizes, on which operations compute only shapes.

    Indices that are made of nothing but numbers keep their values.
    """
    from torch._subclasses import FakeTensorMode

    def twin(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return hint(x) if isinstance(x, torch.SymInt) else x
        shape, strides = ([*map(hint, sizes)] for sizes in (x.shape, x.stride()))
        made = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
        return made.requires_grad_(x.requires_grad and isinstance(x, nn.Parameter))

    constants: list[Tensor] = []

    def keep_constants(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema, result = schema_of(operator), operator(*args, **kwargs)
        is_constant = bool(args) and any(args[0] is x for x in constants)
        is_made = schema.name in ("arange", "lift_fresh") and not is_fake(args[0])
        is_passed = is_constant and (schema.only_views or schema.name == "to_copy")
        with without_modes():
            if (is_made or is_passed) and getattr(result, "dtype", None) is torch.long:
                constants.append(result := operator(*args, **kwargs))
            elif is_constant and schema.written:
                args[0].fill_(2**62)  # Its values are lost, and so point nowhere.
        return result

    with torch._guards.tracing(None), FakeTensorMode(allow_non_fake_inputs=True):
        twins = [twin(x) for x in values]
        with Observer(keep_constants):
            yield twins
