"""Note where the samples lie in a compiled call of a model, whose hooks cannot record it.

Where an output shows them, a note on its node is enough, and the compiled programs stay PyTorch's
own. Otherwise the graph that Dynamo has traced gets *anchors*: its inputs are followed by the
watch, without data, and the backward graph is told the layout of the last tensors that have one.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor, fx, nn

from bpext.core import torch_api
from bpext.core.recording import compiled_rows
from bpext.core.recording.records import leaves_in
from bpext.core.torch_api import hint, traced_value
from bpext.core.watch import picks, reading
from bpext.core.watch.memory import varying_axes
from bpext.core.watch.tape import Sighting, Tape
from bpext.utils.reachable import reachable

#: The key in a node's metadata of its notes by slot: the call, the axis and the batch size.
#: The axis is `None` for an output that does not show the samples.
OUTPUTS = "bpext_outputs"
_MOST_SHAPES = 1024

Shape = tuple[Any, ...]


@dataclass(eq=False)
class CompiledCall:
    """A call's model, the number of its first node, and how many hooks users had made by then.

    Attributes:
        picks_rows: Its output has as many rows as there are samples, but they were picked.
        is_empty: Its batch has no samples.
    """

    module: weakref.ref[nn.Module]
    start: int
    hook_count: int
    picks_rows: bool = False
    is_empty: bool = False


class _Thread(threading.local):
    #: The module whose hook has opened the outermost compiled call, the call, and its inputs.
    call: tuple[nn.Module, CompiledCall, list[Any]] | None = None
    #: `mark_samples` has spoken during that call.
    has_marks = False


thread = _Thread()


def open_call(module: nn.Module, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Begin a call, unless it is inside another. One that an interrupt has left open is over."""
    watch = compiled_rows.thread.watch
    if watch is None or watch.module is module or not torch_api.inside_compiled_call():
        counts = torch_api.next_sequence_number(), torch_api.users_hook_count()
        call = CompiledCall(weakref.ref(model), *counts)
        inputs, batch_dim = leaves_in((*args, *kwargs.values())), vars(model)["_bpext_batch_dim"]
        thread.call, thread.has_marks = (module, call, inputs), False
        batch = [inputs[number] for number in _batch_among(_shapes(inputs), batch_dim)]
        compiled_rows.RowWatch(module, batch, batch_dim, args, kwargs)


def close_call(module: nn.Module, output: Any) -> None:
    if (watch := compiled_rows.thread.watch) is None or watch.module is not module:
        return
    outputs: list[Any] = [x for x in leaves_in(output) if isinstance(x, Tensor) and x.grad_fn]
    picked = watch.finish(outputs)
    if thread.call is None:
        return
    (_, call, inputs), thread.call = thread.call, None
    batch_dim = vars(call.module())["_bpext_batch_dim"]
    samples, known = _known_axes(_shapes(inputs), _shapes(outputs), batch_dim)
    axes, call.is_empty = list(known), samples == 0
    call.picks_rows = bool(picked) and _drop_picked(axes, picked)
    if thread.has_marks or (len(outputs) > 1 and _may_be_a_state(outputs[0], samples)):
        axes = [None] * len(outputs)
    for x, axis in zip(outputs, axes):
        x.grad_fn.metadata.setdefault(OUTPUTS, {})[x.output_nr] = call, axis, samples
        # A loss in the same region leads past a view of the logits, which PyTorch makes anew.
        base: Any = torch_api.base_of(x)
        if axis == 0 and base is not None and base.grad_fn is not None and _is_folded(x, base):
            notes = base.grad_fn.metadata.setdefault(OUTPUTS, {})
            notes.setdefault(base.output_nr, (call, 0, samples))


def _drop_picked(axes: list[int | None], picked: Container[int]) -> bool:
    """Take the axes from picked outputs, or from all if the first with one is. Tell if it is."""
    first = next((number for number, axis in enumerate(axes) if axis is not None), -1)
    axes[:] = [None if n in picked or first in picked else x for n, x in enumerate(axes)]
    return first in picked


def _may_be_a_state(x: Tensor, samples: int) -> bool:
    """Tell whether `x` may be [layers, N, D]. Dynamo leaves recurrent layers uncompiled."""
    name = type(x.grad_fn).__name__
    return x.shape[:-1] == (samples, samples) and name.startswith(("Stack", "Cudnn", "Miopen"))


def _is_folded(view: Tensor, base: Tensor) -> bool:
    is_reshape = view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()
    return is_reshape and base.ndim > 0 and len(base) % len(view) == 0


def _shapes(values: Sequence[Any]) -> tuple[Shape, ...]:
    """List the shapes, with an empty one for what has no axes to hold samples."""
    return tuple([x.shape if isinstance(x, Tensor) and not x.is_nested else () for x in values])


def _has_axis(shape: Shape, axis: int) -> bool:
    return -len(shape) <= axis < len(shape)


def _batched(inputs: Sequence[Shape], batch_dim: int) -> list[int]:
    """Number the inputs that may hold the samples. A vector beside a batch may hold positions."""
    found = [number for number, shape in enumerate(inputs) if _has_axis(shape, batch_dim)]
    return [number for number in found if len(inputs[number]) > 1] or found


@functools.lru_cache(maxsize=_MOST_SHAPES)
def _batch_among(inputs: tuple[Shape, ...], batch_dim: int) -> list[int]:
    """Number those of them that have the first length above 1."""
    found = [number for number in _batched(inputs, batch_dim) if inputs[number][batch_dim] > 1]
    return [n for n in found if inputs[n][batch_dim] == inputs[found[0]][batch_dim]]


def _axes_of(
    inputs: Sequence[Shape], outputs: Sequence[Shape], batch_dim: int
) -> tuple[Any, list[Any]]:
    """Return the batch size, and the samples' axis in each output that shows them."""
    batched = [inputs[number] for number in _batched(inputs, batch_dim)]
    given = [shape[batch_dim] for shape in batched]
    returned = [shape[batch_dim] for shape in outputs if _has_axis(shape, batch_dim)]
    # A length of one may be that of a condition for all samples, or of a batch that is folded.
    if given and hint(given[0]) == 1 and 1 not in map(hint, returned):
        lengths = set(map(hint, returned)).difference(accumulate(map(hint, batched[0]), mul))
        given = [n for n in given if hint(n) in lengths] or given
    samples = next(iter(given or returned), None)
    ranks = set(map(len, inputs))
    axes: list[int | None] = []
    for shape in outputs:
        fits = _has_axis(shape, batch_dim) and hint(shape[batch_dim]) == hint(samples) > 0
        # The last axis of folded logits may be as long as the batch by chance.
        fits = fits and not (batch_dim == len(shape) - 1 > 0 and len(shape) not in ranks)
        # A later one could be a state [layers, N, D], with as many layers as there are samples.
        is_first = all(axis is None for axis in axes)
        is_clear = fits and (is_first or [*map(hint, shape)].count(hint(samples)) == 1)
        axes.append(batch_dim % len(shape) if is_clear else None)
    return samples, axes


_known_axes = functools.lru_cache(maxsize=_MOST_SHAPES)(_axes_of)


# While Dynamo traces


def trace_call(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Stand in for the hooks. A model's call leaves a trace in the graph, for `_add_anchors`."""
    if _edits_graph() and getattr(module, "_bpext_root", False):
        inputs, outputs = _tensors_in([args, kwargs]), _tensors_in(output)
        if inputs and outputs and torch.is_grad_enabled():
            torch.ops.bpext.model_call(inputs, outputs, module._bpext_batch_dim)


def _tensors_in(value: Any) -> list[Tensor]:
    """List tensors in a way that Dynamo can always trace."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [x for item in value for x in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


@torch_api.at_trace_time
def _edits_graph() -> bool:
    compiled_rows.see_graphs()
    return torch_api.edit_traced_graph(_add_anchors)


def _add_anchors(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    graph: Any = module.graph
    calls = [node for node in graph.nodes if node.target is torch.ops.bpext.model_call]
    described: list[Any] = [(*node.args, False) for node in calls]
    for node in calls:
        graph.erase_node(node)
    if thread.call is not None:  # The hooks around this call note its outputs.
        _, noted, tensors = thread.call
        places = {id(x): node for x, node in zip(examples, graph.find_nodes(op="placeholder"))}
        inputs = [places[id(x)] for x in tensors if id(x) in places]
        ends = list(graph.nodes)[-1].all_input_nodes
        batch_dim = vars(noted.module())["_bpext_batch_dim"]
        described = [(inputs, ends, batch_dim, True)] if inputs else []
    for call in described:
        _anchor_call(module, examples, *call)
    module.recompile()


def _anchor_call(
    module: fx.GraphModule,
    examples: Sequence[Any],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    batch_dim: int,
    is_noted: bool,
) -> None:
    outputs = list(filter(_needs_gradient, outputs))
    given = _shapes([*map(traced_value, inputs)])
    samples, axes = _axes_of(given, _shapes([*map(traced_value, outputs)]), batch_dim)
    batched = [x for x, y in zip(inputs, given) if _has_axis(y, batch_dim)]
    if not outputs or not batched or not _has_parameters(outputs, inputs):
        return
    is_shown = any(axis is not None for axis in axes)
    if is_shown and is_noted:
        return
    lengths = {hint(traced_value(x).shape[batch_dim]) for x in batched}
    batched = [x for x in batched if hint(traced_value(x).shape[batch_dim]) == hint(samples)]
    batched.sort(key=lambda x: traced_value(x).ndim < 2)
    layouts: dict[fx.Node, tuple[int, int]] = {}
    if hint(samples) > 1:
        # An idle step must never fail for this. Without anchors, a block says what is missing.
        with suppress(Exception):
            layouts, picked = _followed(module, examples, batched, outputs, batch_dim)
            _drop_picked(axes, picked)
    if is_shown:
        layouts = {x: (axis, 1) for x, axis in zip(outputs, axes) if axis is not None}
    elif hint(samples) == 1 and lengths == {1}:
        layouts = dict.fromkeys(outputs, (0, 1))
    # A model that moves the batch, from time-major inputs perhaps, leaves two readings.
    elif any(x in outputs and axis not in (0, batch_dim) for x, (axis, _) in layouts.items()):
        return
    graph, order = module.graph, {node: place for place, node in enumerate(module.graph.nodes)}
    for node, (axis, inner) in layouts.items():
        last = max(node, batched[0], graph.find_nodes(op="placeholder")[-1], key=order.__getitem__)
        with graph.inserting_after(last):
            graph.call_function(
                torch.ops.bpext.anchor.default, (node, batched[0], batch_dim, axis, inner)
            )


def _has_parameters(outputs: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> bool:
    """Tell a model from a loss, all of whose gradients go to its inputs."""
    earlier = reachable(outputs, lambda x: [] if x in inputs else x.all_input_nodes)
    return any(_needs_gradient(x) for x in earlier.difference(inputs) if not x.all_input_nodes)


def _needs_gradient(node: fx.Node) -> bool:
    return getattr(traced_value(node), "requires_grad", False)


def _followed(
    module: fx.GraphModule,
    examples: Sequence[Any],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    batch_dim: int,
) -> tuple[dict[fx.Node, tuple[int, int]], set[int]]:
    """Find the last tensors before the outputs that have the inputs' slices in their order.

    Also returns the numbers of the outputs whose rows were picked or folded.
    """
    sightings: dict[fx.Node, Sighting] = {}
    interpreter = compiled_rows.Rehearsal(module, garbage_collect_values=False)
    *nodes, _ = module.graph.nodes
    start = max(map(nodes.index, inputs)) + 1
    with torch_api.without_data(examples) as twins, torch.enable_grad():
        interpreter.args_iter = iter(twins)
        for node in nodes[:start]:
            interpreter.env[node] = interpreter.run_node(node)
        first, *_ = batch = [interpreter.env[node] for node in inputs]
        samples = first.shape[batch_dim]
        tape = Tape(
            [x for x in batch if x.shape[batch_dim] == samples and x.ndim >= min(first.ndim, 2)]
        )
        with torch_api.Observer(tape.observe):
            for node in nodes[start:]:
                x = interpreter.env[node] = interpreter.run_node(node)
                if isinstance(x, Tensor) and x.requires_grad:
                    sightings[node] = tape.sighting(x)
    if interpreter.has_failed:
        return {}, set()
    ends = [tape.sighting(interpreter.env[node]) for node in outputs]
    with torch_api.without_modes():
        readings = reading.of_inputs(tape, list(sightings.values()), tape.inputs, batch_dim)
        regular = {x: _in_order(one.owners, samples) for x, one in zip(sightings, readings)}
    reached = reachable(outputs, lambda x: [] if regular.get(x) else x.all_input_nodes)
    found = {node: layout for node, layout in regular.items() if layout and node in reached}
    return found, picks.picked(tape, ends, batch_dim)


def _in_order(owners: Tensor | None, samples: int) -> tuple[int, int] | None:
    """Return the axis with the samples in order, and 1 if each has one run there or 0 if many."""
    axes = [] if owners is None else varying_axes(owners)
    if owners is None or len(axes) != 1 or owners.numel() % samples:
        return None
    places, run = torch.arange(owners.numel(), device="cpu"), owners.numel() // samples
    for is_in_runs, expected in (1, places // run), (0, places % samples):
        if owners.flatten().long().equal(expected + 1):
            return axes[0], is_in_runs
    return None


# The operators. `anchor` changes no value of the forward pass, and `anchored` no gradient.


def _anchor(x: Tensor, batch: Tensor, batch_dim: int, axis: int, is_in_runs: int) -> None:
    if x.requires_grad:
        if "torch._inductor" in sys.modules:
            _let_inductor_skip_anchors()
        samples = batch.shape[batch_dim]
        outer = 1 if is_in_runs else x.shape[axis] // samples
        x.register_hook(lambda grad: _anchored(grad, axis, outer, samples))


def _anchored(grad: Tensor | None, *layout: Any) -> Tensor | None:
    return None if grad is None else torch.ops.bpext.anchored(grad, *layout)


def _copy(grad: Tensor, *layout: Any) -> Tensor:
    return grad.clone()


@functools.cache
def _let_inductor_skip_anchors() -> None:
    torch_api.lower_to_identity(torch.ops.bpext.anchored.default)


_library = torch.library.Library("bpext", "FRAGMENT")
_library.define("model_call(Tensor[] inputs, Tensor[] outputs, int batch_dim) -> ()")
_library.define("anchor(Tensor x, Tensor batch, int batch_dim, int axis, int is_in_runs) -> ()")
_library.define("anchored(Tensor grad, int axis, SymInt outer, SymInt samples) -> Tensor")
_library.impl("model_call", lambda *_: None, "CompositeImplicitAutograd")
_library.impl("anchor", _anchor, "CompositeImplicitAutograd")
_library.impl("anchored", _copy, "CompositeExplicitAutograd")
fx.node.has_side_effect(torch.ops.bpext.anchor.default)
