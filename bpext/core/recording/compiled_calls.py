"""Note where the samples lie in a compiled call of a model, whose hooks cannot record it.

Where an output shows them, a note on its node is enough, and the compiled programs stay PyTorch's
own. Otherwise the graph that Dynamo has traced gets *anchors*: its inputs are followed by the
watch, without data, and the backward graph is told the layout of the last tensors that have one.
"""

from __future__ import annotations

import ast
import functools
import sys
import threading
import weakref
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from bpext.core import torch_api
from bpext.core.recording import compiled_rows
from bpext.core.recording.inputs import other_readings
from bpext.core.recording.records import OtherReadings, leaves_in, tensors_in
from bpext.core.torch_api import hint, traced_value
from bpext.core.watch import picks, reading
from bpext.core.watch.memory import varying_axes
from bpext.core.watch.tape import Sighting, Tape
from bpext.utils.reachable import reachable

#: The key in a node's metadata of its notes by slot: the call, the axis and the batch size.
#: The axis is `None` for an output that does not show the samples.
OUTPUTS = "bpext_outputs"
_MOST_SHAPES = 1024

Shape = tuple[int, ...]
#: An axis with the samples in order, and 1 if each has one run there or 0 if many.
Order = tuple[int, int]
#: For some tensors of a graph, their order and the tensors that it takes to be equally long.
Anchors = dict[fx.Node, tuple[Order, Sequence[fx.Node]]]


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
    #: The module whose hook has opened the outermost compiled call, the call, its arguments, and
    #: the tensors in those.
    call: tuple[nn.Module, CompiledCall, tuple[Any, ...], list[Any]] | None = None
    #: `mark_samples` has spoken during that call.
    has_marks = False


thread = _Thread()


def open_call(module: nn.Module, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Begin a call, unless it is inside another. One that an interrupt has left open is over."""
    watch = compiled_rows.thread.watch
    if watch is None or watch.module is module or not torch_api.inside_compiled_call():
        counts = torch_api.next_sequence_number(), torch_api.users_hook_count()
        call = CompiledCall(weakref.ref(model), *counts)
        arguments = *args, *kwargs.values()
        inputs, batch_dim = leaves_in(arguments), vars(model)["_bpext_batch_dim"]
        thread.call, thread.has_marks = (module, call, arguments, inputs), False
        batch = [inputs[number] for number in _batch_among(_shapes(inputs), batch_dim)]
        compiled_rows.RowWatch(module, batch, batch_dim, args, kwargs)


def close_call(module: nn.Module, output: Any) -> None:
    if (watch := compiled_rows.thread.watch) is None or watch.module is not module:
        return
    outputs: list[Any] = [x for x in leaves_in(output) if isinstance(x, Tensor) and x.grad_fn]
    picked, learned = watch.finish(outputs)
    if thread.call is None:
        return
    (_, call, arguments, inputs), thread.call = thread.call, None
    batch_dim = vars(call.module())["_bpext_batch_dim"]
    given, returned = _shapes(inputs), _shapes(outputs, learned)
    samples, known = _known_axes(given, returned, batch_dim)
    # Only a tensor inside a list, or one of length 1, can be read in another way.
    is_hidden = inputs and known.count(None) == len(known) and any(returned)
    if is_hidden and (samples == 1 or inputs[0] is not arguments[0]):
        others = _other_readings(arguments, batch_dim, samples)
        samples, known = _known_axes(given, returned, batch_dim, others)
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


def _other_readings(arguments: Sequence[Any], batch_dim: int, samples: int) -> OtherReadings:
    return other_readings(arguments, list(tensors_in(arguments)), batch_dim, samples)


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


def _shapes(values: Sequence[Any], learned: Container[int] = ()) -> tuple[Shape, ...]:
    """List the shapes, with an empty one for what has no axes to hold samples."""
    shapes = [x.shape if isinstance(x, Tensor) and not x.is_nested else () for x in values]
    return tuple([() if n in learned else x for n, x in enumerate(shapes)] if learned else shapes)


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


def _batch_size(
    inputs: Sequence[Shape], outputs: Sequence[Shape], batch_dim: int, others: OtherReadings | None
) -> int | None:
    """Return the first input's length, unless no output has it and one fits another reading."""
    given = [shape[batch_dim] for shape in inputs if _has_axis(shape, batch_dim)]
    outputs = [shape for shape in outputs if _has_axis(shape, batch_dim)]
    returned = [shape[batch_dim] for shape in outputs]
    if not given or given[0] in returned:
        return next(iter(given or returned), None)
    lengths = [inputs[number][batch_dim] for number in _batched(inputs, batch_dim)]
    if given[0] != 1:
        rivals = lengths[:1]
    else:  # It may be a condition for all samples, or a batch of one that is folded.
        rivals = [n for n in lengths if others and n not in others.folded_lengths]
    # A vector may hold a loss for each view of one batch.
    has_rows = others and any(len(x) > 1 and x[batch_dim] == others.items for x in outputs)
    if others and (others.has_samples_for_items or (has_rows and given[0] > 1)):
        rivals = [others.items]
    return next((n for n in rivals if n and n in returned), given[0])


@functools.lru_cache(maxsize=_MOST_SHAPES)
def _known_axes(
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
    batch_dim: int,
    others: OtherReadings | None = None,
) -> tuple[Any, list[Any]]:
    """Return the batch size, and the samples' axis in each output that shows them."""
    samples = _batch_size(inputs, outputs, batch_dim, others)
    ranks = set(map(len, inputs))
    axes: list[int | None] = []
    for shape in outputs:
        fits = _has_axis(shape, batch_dim) and 0 < shape[batch_dim] == samples
        # The last axis of folded logits may be as long as the batch by chance.
        fits = fits and not (batch_dim == len(shape) - 1 > 0 and len(shape) not in ranks)
        # A later one could be a state [layers, N, D], with as many layers as there are samples.
        is_first = all(axis is None for axis in axes)
        is_clear = fits and (is_first or shape.count(samples) == 1)
        axes.append(batch_dim % len(shape) if is_clear else None)
    return samples, axes


# While Dynamo traces


def trace_call(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Stand in for the hooks. A model's call leaves a trace in the graph, for `_add_anchors`."""
    if _edits_graph() and getattr(module, "_bpext_root", False):
        inputs, outputs = _tensors_in([args, kwargs]), _tensors_in(output)
        if inputs and outputs and torch.is_grad_enabled():
            outline = _outline([*args, *kwargs.values()])
            torch.ops.bpext.model_call(inputs, outputs, module._bpext_batch_dim, outline)


def _tensors_in(value: Any) -> list[Tensor]:
    """List tensors in a way that Dynamo can always trace."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [x for item in value for x in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _outline(value: Any) -> str:
    """Write the nesting of a value as a literal, with `True` for each of `_tensors_in`."""
    if isinstance(value, dict):
        items = "".join([f"{n}:" + _outline(x) + "," for n, x in enumerate(value.values())])
        return "{" + items + "}"
    if isinstance(value, (list, tuple)):
        items = "".join([_outline(item) + "," for item in value])
        return "[" + items + "]" if isinstance(value, list) else "(" + items + ")"
    return "True" if isinstance(value, Tensor) else "None"


@torch_api.at_trace_time
def _edits_graph() -> bool:
    compiled_rows.see_graphs()
    return torch_api.edit_traced_graph(_add_anchors)


def _add_anchors(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    graph: Any = module.graph
    calls = [node for node in graph.nodes if node.target is torch.ops.bpext.model_call]
    described: list[Any] = [_traced_call(*node.args) for node in calls]
    for node in calls:
        graph.erase_node(node)
    if thread.call is not None:  # The hooks around this call note its outputs.
        _, noted, arguments, tensors = thread.call
        places = {id(x): node for x, node in zip(examples, graph.find_nodes(op="placeholder"))}
        inputs = [places[id(x)] for x in tensors if id(x) in places]
        ends = list(graph.nodes)[-1].all_input_nodes
        batch_dim = vars(noted.module())["_bpext_batch_dim"]
        described = [(inputs, ends, batch_dim, arguments, True)] if inputs else []
    for inputs, outputs, batch_dim, *more in described:
        anchors = _anchors_of(module, examples, inputs, outputs, batch_dim, *more)
        place = {node: number for number, node in enumerate(graph.nodes)}.__getitem__
        for node, (order, batch) in anchors.items():
            last = max(node, *batch, graph.find_nodes(op="placeholder")[-1], key=place)
            with graph.inserting_after(last):
                anchor = torch.ops.bpext.anchor.default
                graph.call_function(anchor, (node, batch, batch_dim, *order))
    module.recompile()


def _traced_call(inputs: Any, outputs: Any, batch_dim: int, outline: str) -> tuple[Any, ...]:
    """Describe a call, with arguments that have its present sizes but no data."""
    twins = (torch.empty(_shape(x), dtype=traced_value(x).dtype, device="meta") for x in inputs)
    with torch_api.without_modes():
        arguments = pytree.tree_map_only(bool, lambda _: next(twins), ast.literal_eval(outline))
    return inputs, outputs, batch_dim, arguments, False


def _shape(node: fx.Node) -> Shape:
    return tuple(map(hint, _shapes([traced_value(node)])[0]))


def _anchors_of(
    module: fx.GraphModule,
    examples: Sequence[Any],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    batch_dim: int,
    arguments: Sequence[Any],
    is_noted: bool,
) -> Anchors:
    """Decide by the present sizes. Lengths that agree now may differ in the graph's later calls."""
    outputs = list(filter(_needs_gradient, outputs))
    lengths = {x: _shape(x)[batch_dim] for x in inputs if _has_axis(_shape(x), batch_dim)}
    if not outputs or not lengths or not _has_parameters(outputs, inputs):
        return {}
    first = next(iter(lengths))
    others = _other_readings(arguments, batch_dim, lengths[first])
    learned = [x for x in outputs if lengths[first] > 1 and compiled_rows.is_learned(x, inputs)]
    returned = tuple([() if x in learned else _shape(x) for x in outputs])
    samples, known = _known_axes(tuple(map(_shape, inputs)), returned, batch_dim, others)
    axes, is_shown = list(known), any(axis is not None for axis in known)
    if is_shown and is_noted:
        return {}
    batched = [x for x in lengths if lengths[x] == samples]
    batched.sort(key=lambda x: len(_shape(x)) < 2)
    found: Anchors = {}
    if samples > 1 and batched:
        # An idle step must never fail for this. Without anchors, a block says what is missing.
        with suppress(Exception):
            found, picked = _followed(module, examples, batched, outputs, batch_dim)
            _drop_picked(axes, picked)
    if is_shown:
        shown = {x: axis for x, axis in zip(outputs, axes) if axis is not None}
        batch = [*batched, *shown][:1]
        return {x: ((axis, 1), [*batch, x]) for x, axis in shown.items()}
    if others.has_samples_for_items:
        return {}
    if set(lengths.values()) == {1}:
        return dict.fromkeys(outputs, ((0, 1), batched))
    # A model that moves the batch, from time-major inputs perhaps, leaves two readings.
    if any(x in outputs and axis not in (0, batch_dim) for x, ((axis, _), _) in found.items()):
        return {}
    rivals = [first]
    if len(_shape(first)) == 1:
        rivals += filter(_could_be_a_batch, lengths)
    if others.items == samples:  # Labels may be those of the items, and fit the slices by chance.
        rivals += batched
    return {x: (order, [*batch, *rivals]) for x, (order, batch) in found.items()}


def _could_be_a_batch(node: fx.Node) -> bool:
    """Tell data from labels, which may be folded."""
    shape = _shape(node)
    return traced_value(node).is_floating_point() or (len(shape) > 1 and shape[-1] > 1)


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
) -> tuple[Anchors, set[int]]:
    """Find the last tensors before the outputs that have the inputs' slices in their order.

    Inputs of another shape than the first count only where it does not reach, since they may be as
    long by chance. Also returns the numbers of the outputs whose rows were picked or folded.
    """
    inputs = [x for x in inputs if len(_shape(x)) >= min(len(_shape(inputs[0])), 2)]
    kinds = {x: (_shape(x), isinstance(traced_value(x).shape[batch_dim], int)) for x in inputs}
    alike = [x for x in inputs if kinds[x] == kinds[inputs[0]]]
    sightings: dict[fx.Node, Sighting] = {}
    interpreter = compiled_rows.Rehearsal(module, garbage_collect_values=False)
    *nodes, _ = module.graph.nodes
    start = max(map(nodes.index, inputs)) + 1
    with torch_api.without_data(examples) as twins, torch.enable_grad():
        interpreter.args_iter = iter(twins)
        for node in nodes[:start]:
            interpreter.env[node] = interpreter.run_node(node)
        tape = Tape([interpreter.env[node] for node in inputs])
        with torch_api.Observer(tape.observe):
            for node in nodes[start:]:
                x = interpreter.env[node] = interpreter.run_node(node)
                if isinstance(x, Tensor) and x.requires_grad:
                    sightings[node] = tape.sighting(x)
    if interpreter.has_failed:
        return {}, set()
    ends = [tape.sighting(interpreter.env[node]) for node in outputs]
    samples = _shape(inputs[0])[batch_dim]
    regular: Anchors = {}
    with torch_api.without_modes():
        for batch in [inputs] if alike == inputs else [inputs, alike]:
            places = [tape.place_of(interpreter.env[node]) for node in batch]
            readings = reading.of_inputs(tape, list(sightings.values()), places, batch_dim)
            for node, one in zip(sightings, readings):
                if order := _in_order(one.owners, samples):
                    regular[node] = order, batch
    reached = reachable(outputs, lambda x: [] if x in regular else x.all_input_nodes)
    found = {node: layout for node, layout in regular.items() if node in reached}
    return found, picks.picked(tape, ends, batch_dim)


def _in_order(owners: Tensor | None, samples: int) -> Order | None:
    axes = [] if owners is None else varying_axes(owners)
    if owners is None or len(axes) != 1 or owners.numel() % samples:
        return None
    places, run = torch.arange(owners.numel(), device="cpu"), owners.numel() // samples
    for is_in_runs, expected in (1, places // run), (0, places % samples):
        if owners.flatten().long().equal(expected + 1):
            return axes[0], is_in_runs
    return None


# The operators. `anchor` changes no value of the forward pass, and `anchored` no gradient.


def _anchor(x: Tensor, batch: list[Tensor], batch_dim: int, axis: int, is_in_runs: int) -> None:
    if x.requires_grad:
        if "torch._inductor" in sys.modules:
            _let_inductor_skip_anchors()
        samples, *lengths = (one.shape[batch_dim] for one in batch)
        outer = 1 if is_in_runs else x.shape[axis] // samples
        x.register_hook(lambda grad: _anchored(grad, axis, outer, samples, lengths))


def _anchored(grad: Tensor | None, *layout: Any) -> Tensor | None:
    return None if grad is None else torch.ops.bpext.anchored(grad, *layout)


def _copy(grad: Tensor, *layout: Any) -> Tensor:
    return grad.clone()


@functools.cache
def _let_inductor_skip_anchors() -> None:
    torch_api.lower_to_identity(torch.ops.bpext.anchored.default)


_library = torch.library.Library("bpext", "FRAGMENT")
_library.define("model_call(Tensor[] inputs, Tensor[] outputs, int batch_dim, str outline) -> ()")
_library.define("anchor(Tensor x, Tensor[] batch, int batch_dim, int axis, int is_in_runs) -> ()")
_library.define(
    "anchored(Tensor grad, int axis, SymInt outer, SymInt samples, SymInt[] lengths) -> Tensor"
)
_library.impl("model_call", lambda *_: None, "CompositeImplicitAutograd")
_library.impl("anchor", _anchor, "CompositeImplicitAutograd")
_library.impl("anchored", _copy, "CompositeExplicitAutograd")
fx.node.has_side_effect(torch.ops.bpext.anchor.default)
