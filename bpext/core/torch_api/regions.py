"""Compiled regions: the graph of their backward pass, and tracing and compiling another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher

from bpext.core.torch_api.draws import _generator_states, _take_states, _taking_states
from bpext.core.torch_api.nodes import Node, function_of, output_metadata
from bpext.core.torch_api.saved import function_tensors

#: Takes the arguments of a backward graph in a list, which it may empty, and returns its outputs.
Program = Callable[[list[Any]], Sequence[Any]]
_PROGRAM = "_bpext_program"
_WITH_TANGENT = "non_alias", "unsafe_view_alias", "custom_function_view"


def backward_graph(function: Any) -> fx.GraphModule | None:
    """Return the ATen operations of a region's backward pass, if PyTorch has kept them plainly."""
    info = getattr(function, "_lazy_backward_info", None)
    if info is None or function.maybe_subclass_metadata is not None:
        return None
    if function.metadata.num_backward_tokens or function.metadata.is_rng_op_functionalized:
        return None
    graph: fx.GraphModule = info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()
    return _taking_states(function, graph)


def tangent_slots(function: Any) -> list[int]:
    """List the outputs whose gradients are the last arguments of the backward graph."""
    meta = function.metadata
    changed = [meta.input_info[index] for index in meta.mutated_inp_runtime_indices]
    has_tangent = [info.mutates_data and info.requires_grad for info in changed]
    for info in meta.output_info:
        is_own = info.output_type.name in _WITH_TANGENT and issubclass(info.raw_type, Tensor)
        has_tangent.append(
            is_own and getattr(info, "requires_grad_for_backward", info.requires_grad)
        )
    has_tangent += [True] * meta.num_intermediate_bases
    return [slot for slot, has in enumerate(has_tangent) if has]


def gradient_places(node: Node) -> dict[int, int]:
    """Map each of `next_functions` that takes a gradient to that output of the backward graph."""
    indices = [index for index, (target, _) in enumerate(node.next_functions) if target is not None]
    return dict(zip(indices, [place for place, needs in enumerate(node.needs_input_grad) if needs]))


def saved_sizes(node: Node) -> tuple[Any, ...]:
    """Return the sizes that a region has left open. They decide all its shapes."""
    return tuple(node.symints)


def backward_arguments(node: Node, slots: Sequence[int]) -> list[Any]:
    """Return what the backward graph will be given, with empty tensors for the gradients."""
    saved = *function_tensors(node), *getattr(node, "_tensors_no_vc_check", ())
    outputs = [output_metadata(node)[slot] for slot in slots]
    tangents = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in outputs]
    states = _generator_states(function_of(node))
    return [*states, *node.symints, *saved, *getattr(node, "opaque_objects", ()), *tangents]


def _inductors_forward(function: Any) -> Any:
    """Find what Inductor has made of the forward pass, under PyTorch's wrappers."""
    home, level = sys.modules.get("torch._inductor.output_code"), [function.compiled_fw]
    for _ in range(6):
        for one in level:
            if home is not None and isinstance(one, home.CompiledFxGraph):
                return one
        cells = [cell for one in level for cell in getattr(one, "__closure__", None) or ()]
        inner = [getattr(one, "compiled_fn", None) for one in level]
        level = [x for x in (*inner, *(cell.cell_contents for cell in cells)) if callable(x)]
    return None


def is_by_inductor(function: Any) -> bool:
    return _inductors_forward(function) is not None


def uses_cuda_graphs(function: Any) -> bool:
    compiled = _inductors_forward(function)
    if compiled is None or "cuda" not in compiled.device_types:
        return False
    return bool(compiled.fx_kwargs.get("cudagraphs"))


def set_program(node: Any, program: Program | None) -> None:
    """Let this node alone run `program` in place of its compiled backward pass, or no longer."""
    function: Any = function_of(node)
    if program is None:
        vars(node).pop(_PROGRAM, None)
        return
    if _PROGRAM not in vars(function):
        original = function._backward_impl

        def backward(context: Any, arguments: list[Any]) -> Any:
            if (own := vars(context).get(_PROGRAM)) is None:
                return original(context, arguments)
            context.maybe_clear_saved_tensors()
            _take_states(function, arguments)
            return own(arguments)

        function._backward_impl = staticmethod(backward)
        setattr(function, _PROGRAM, None)
    vars(node)[_PROGRAM] = program


class Symbolic:
    """Stand-ins without data for a backward graph's arguments, and the guards on their sizes.

    Args:
        graph: It tells which sizes may change. One from the disk cache does not, so any may.
        arguments: Those of one step. More may follow the graph's own.
    """

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
        from torch._dynamo.source import ConstantSource
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes as shapes

        self._env = shapes.ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        known = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        is_dynamic = any(type(x) is int for x in arguments[: len(known)])
        kinds = {True: shapes.DimDynamic.DUCK, False: shapes.DimDynamic.STATIC}
        self.values: list[Any] = []
        for number, x in enumerate(arguments):
            source = ConstantSource(f"input{number}")
            traced = known[number] if number < len(known) else None
            if isinstance(x, Tensor):
                varies = [is_dynamic] * x.ndim
                # An attention kernel may save statistics of another rank than was traced.
                if isinstance(traced, Tensor) and traced.ndim == x.ndim:
                    varies = [type(size) is not int for size in traced.shape]
                context: Any = shapes.StatelessSymbolicContext([kinds[one] for one in varies])
                # A new tensor, since a view would bring its base along.
                x = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                x = self._mode.from_tensor(x, source=source, symbolic_context=context)
            elif type(x) is int and x > 1 and is_dynamic:
                symbol = self._env.create_symbol(x, source, shapes.DimDynamic.DUCK)
                x = self._env.create_symintnode(symbol, hint=x)
            self.values.append(x)
        self._guards: str | None = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Span the operations on the stand-ins."""
        with torch.no_grad(), self._mode, enable_python_dispatcher():
            yield

    def without_guards(self) -> Any:
        return self._env.suppress_guards()

    def trace(self, function: Callable[..., Any], decompositions: Any) -> fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        with self.computing():
            graph: fx.GraphModule = make_fx(function, decompositions)(*self.values)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph

    def compile(self, function: Callable[..., Any], by_inductor: bool) -> Program:
        if not by_inductor:
            graph = self.trace(function, {})
            return lambda arguments: graph.forward(*_taken_from(arguments))
        from torch._dynamo.utils import get_metrics_context
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.virtualized import V

        graph, context = self.trace(function, select_decomp_table()), torch._guards.TracingContext
        with (
            V.set_fake_mode(self._mode),
            torch._guards.tracing(context(self._mode)),
            get_metrics_context(),
        ):
            program: Any = compile_fx_inner(graph, self.values, is_backward=True)
        return program

    def fits(self, arguments: Sequence[Any]) -> bool:
        """Tell whether all that was computed on the stand-ins holds for these arguments too."""
        sized = [n for n, x in enumerate(self.values) if isinstance(x, (Tensor, torch.SymInt))]
        if self._guards is None:
            values = [self.values[n] for n in sized]
            self._guards = self._env.produce_guards_expression(values, ignore_static=False) or ""
        pairs = zip(self.values, arguments)
        if any(type(old) in (int, float) and old != new for old, new in pairs):
            return False
        given = [arguments[n] for n in sized]
        return not self._guards or bool(self._env.evaluate_guards_expression(self._guards, given))

    def value_of(self, size: Any, arguments: Sequence[Any]) -> int:
        """Return what a size that was computed on the stand-ins is for arguments that fit."""
        if isinstance(size, int):
            return size
        symbols = {}
        for old, new in zip(self.values, arguments):
            for one, value in (
                zip(old.shape, new.shape) if isinstance(old, Tensor) else [(old, new)]
            ):
                if isinstance(one, torch.SymInt):
                    symbols[one.node._expr] = value
        return int(size.node.expr.xreplace(symbols))


def _taken_from(arguments: list[Any]) -> list[Any]:
    taken = arguments[:]
    arguments.clear()
    return taken


def decompositions(operators: Sequence[Any]) -> dict[Any, Any]:
    """Return PyTorch's own ways of writing these operators in simpler ones."""
    from torch._decomp import get_decompositions

    return dict(get_decompositions(operators))


def lower_to_identity(operator: Any) -> None:
    """Let Inductor make no code for an operator that returns a copy of its first argument."""
    from torch._inductor.lowering import register_lowering

    register_lowering(operator, type_promotion_kind=None)(lambda x, *_: x)
