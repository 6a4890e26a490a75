"""Record forward calls in the metadata of autograd's nodes. The graph itself is not changed.

`enter` and `leave` run for every call of every module, so their common path does little.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.recording import kept
from bpext.core.recording.demand import asked
from bpext.core.recording.records import (
    DISABLED,
    MARKS,
    CallRecord,
    Footprint,
    OriginRecord,
    is_plain_container,
    is_stock,
    leaves_in,
    tensors_in,
)
from bpext.core.recording.replay import Replay, thread
from bpext.core.torch_api import next_sequence_number, saved_tensor_hooks

Keywords = dict[str, Any]
Holder = Callable[[Tensor], kept.Kept]

#: The modules that `extend` was given. A copy joins when it is first called.
roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: One entry for each `disable` block that is open, in any thread.
disabled: list[object] = []
#: The attribute of a module whose hooks are gone by the time of the backward pass.
PASSING = "_bpext_passing"

_PLAIN_TENSORS = (Tensor, nn.Parameter)
_RANDOM_LAYERS = (nn.modules.dropout._DropoutNd, nn.RReLU, nn.RNNBase, nn.MultiheadAttention)
# From `enter` to the frame that ran the enclosing module's hooks, if no helper lies between.
_USUAL_DEPTH = 6


def enter(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords, frame: FrameType) -> None:
    """Open the record of a call. `frame` is the one that runs the module's hooks."""
    hooks, notes = saved_tensor_hooks(), None
    if hooks is not None:
        notes, recomputing = torch_api.checkpoint_notes(hooks)
        if recomputing:
            # A checkpoint must save the same tensors as in its first run.
            if notes is not None and id(module) in notes.get(MARKS, ()):
                kept.Arguments(module, args, kwargs, kept.Hooked)
            return
    open_calls = thread.open_calls
    if open_calls:
        try:
            is_inside = sys._getframe(_USUAL_DEPTH) is open_calls[-1][2]
        except ValueError:
            is_inside = False
        if not is_inside:
            _drop_interrupted(open_calls, frame)
    if open_calls:
        origin = open_calls[-1][0].origin
        record = CallRecord(module, origin, origin.calls)
        origin.calls += 1
    else:
        origin = _origin(module, args, kwargs)
        record = CallRecord(module, origin, -1)
        record.outermost = True
    _note_tensors(record, module, args, kwargs)
    if (
        not open_calls
        or origin.keeps_all
        or "_bpext_root" in module.__dict__
        or isinstance(module, _Loss)
        or (asked and (id(module) in asked or id(type(module)) in asked))
    ):
        _keep_arguments(record, module, args, kwargs, _holder(record, module, hooks, notes))
    record.start = next_sequence_number()
    open_calls.append((record, module, frame, args, [*map(id, kwargs.values())] if kwargs else []))


def _drop_interrupted(open_calls: list[Any], frame: FrameType) -> None:
    """A KeyboardInterrupt skips the closing hook, so check that the enclosing call still runs."""
    while open_calls:
        caller, enclosing = frame.f_back, open_calls[-1][2]
        while caller is not None and caller is not enclosing:
            caller = caller.f_back
        if caller is not None:
            return
        open_calls.pop()


def _origin(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> OriginRecord:
    leaves = leaves_in((*args, *kwargs.values()))
    origin = OriginRecord(module, list(tensors_in(leaves)), next_sequence_number())
    if leaves and isinstance(leaves[0], PackedSequence):
        origin.samples = int(leaves[0].batch_sizes[0])
        origin.footprints, origin.input_edges = [], []
    if thread.on_origin is not None:
        thread.on_origin(origin)
    return origin


def _note_tensors(
    record: CallRecord, module: nn.Module, args: tuple[Any, ...], kwargs: Keywords
) -> None:
    record.positional = len(args)
    named: Any = enumerate(args)
    if kwargs:
        named, record.keywords = (*named, *kwargs.items()), tuple(kwargs)
    for key, x in named:
        if type(x) in _PLAIN_TENSORS and not x.is_nested:
            node = x.grad_fn
            if node is not None:
                record.tensors.append((key, node, x.output_nr, x.shape, weakref.ref(x), x._version))
                continue
            if not record.tensors and module._parameters:
                _note_view_of_input(record, module, x)
            leaf = x if x.requires_grad else None
            record.tensors.append((key, leaf, 0, x.shape, weakref.ref(x), torch_api.version_of(x)))


def _note_view_of_input(record: CallRecord, module: nn.Module, x: Tensor) -> None:
    if record.origin is not None and is_stock(type(module)) and kept.is_ordinary(x):
        for footprint in record.origin.footprints:
            if footprint.storage() is x.untyped_storage() and _trains(module):
                record.reads_input = footprint, Footprint.of(x)


def _trains(module: nn.Module) -> bool:
    return any(p is not None and p.requires_grad for p in module._parameters.values())


def _holder(record: CallRecord, module: nn.Module, hooks: Any, notes: Any) -> Holder:
    origin = record.origin
    assert origin is not None
    if origin.collected is not None:
        origin.collected.append(record)
        return kept.Strong
    if origin.keeps_all and not (id(module) in asked or id(type(module)) in asked):
        # Holding the input of every activation would cost a third more memory.
        passive = is_stock(type(module)) or is_plain_container(module)
        if passive and not (_trains(module) or isinstance(module, _Loss)):
            return kept.Weak
    if hooks is None or PASSING in module.__dict__:
        return kept.Strong
    if notes is not None:
        notes.setdefault(MARKS, set()).add(id(module))
    return kept.Hooked


def _keep_arguments(
    record: CallRecord, module: nn.Module, args: tuple[Any, ...], kwargs: Keywords, holder: Holder
) -> None:
    arguments = record.arguments = kept.Arguments(module, args, kwargs, holder)
    if "_bpext_root" in module.__dict__:
        roots.add(module)
        record.held = module
    first = next(tensors_in((*args, *kwargs.values())), None)
    first = next(module.parameters(), None) if first is None else first
    if first is not None:
        draws = module._modules or not is_stock(type(module)) or isinstance(module, _RANDOM_LAYERS)
        arguments.note_state(first.device, bool(draws))
    if record.outermost and record.origin is not None:
        record.held = module
        if not module._modules or PASSING in module.__dict__ or not arguments.is_self_contained():
            record.origin.keeps_all = True
        else:
            record.origin.replay = Replay(module, arguments)


def leave(
    module: nn.Module, args: tuple[Any, ...], kwargs: Keywords, output: Any, hook: Any
) -> None:
    """Close the record of a call, and hang it on the nodes of its outputs. `hook` calls this."""
    end, open_calls = next_sequence_number(), thread.open_calls
    if not open_calls or open_calls[-1][1] is not module:
        if not any(entry[1] is module for entry in open_calls):
            return
        while open_calls[-1][1] is not module:
            open_calls.pop()
    record, _, _, given, keywords = open_calls.pop()
    record.end = end
    if output is None:
        return
    if type(output) is Tensor:
        leaves = outputs = [output]
    else:
        leaves = leaves_in(output)
        outputs = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]
        record.output_count = len(outputs)
    if args is not given or ((kwargs or keywords) and [*map(id, kwargs.values())] != keywords):
        _replace_arguments(record, module, args, kwargs, outputs)
    if record.arguments is not None:
        _note_settings(record, module, kwargs, hook)
    if disabled:
        _mark_disabled(record, module, outputs)
        return
    for index, tensor in enumerate(outputs):
        node = tensor.grad_fn
        if node is not None and not tensor.is_nested:
            _mark(record, module, index, tensor, node)
    if record.held is not None:
        _close_own_model(record, module, leaves, outputs)


def _replace_arguments(
    record: CallRecord,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Keywords,
    outputs: list[Tensor],
) -> None:
    """Record the arguments that a later pre-hook has made. Its operations are not the call's."""
    nodes = [x.grad_fn for x in tensors_in((args, kwargs)) if x.grad_fn is not None]
    record.tensors, arguments = [], record.arguments
    if any(x.grad_fn in nodes for x in outputs):
        # They were changed in place, or passed through, and no longer show what `forward` got.
        if arguments is not None:
            arguments.values = dict.fromkeys(arguments.values, kept.Lost("replaced by a hook"))
        return
    _note_tensors(record, module, args, kwargs)
    if arguments is not None:
        arguments.values = kept.Arguments(module, args, kwargs, kept.Strong).values
    made = map(torch_api.sequence_number, filter(record.spans, nodes))
    record.start = max(made, default=record.start - 1) + 1


def _note_settings(record: CallRecord, module: nn.Module, kwargs: Keywords, hook: Any) -> None:
    has_rule = is_stock(type(module)) and (module._parameters or isinstance(module, _Loss))
    if not has_rule or kwargs or torch_api.earlier_hooks_may_alter_output(module, hook):
        return
    for name in ("forward", "_conv_forward"):  # A method may be replaced, here or on the class.
        method = getattr(type(module), name, None)
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if name in module.__dict__ or (method and not home.startswith("torch.nn.modules.")):
            return
    assert record.arguments is not None
    record.arguments.settings = kept.settings_of(module)


def _mark(record: CallRecord, module: nn.Module, index: int, tensor: Tensor, node: Any) -> None:
    if not index:
        record.output = weakref.ref(tensor), tensor._version
    if not record.start <= torch_api.sequence_number(node) < record.end:
        # The tensor was passed through. The full record refers to its node, and would keep it
        # alive for ever.
        bare = CallRecord(module, None, -1)
        bare.start = bare.end = record.start
        node.metadata.setdefault(MARKS, []).append((bare, index, tensor.output_nr, False))
        return
    node.metadata.setdefault(MARKS, []).append((record, index, tensor.output_nr, False))
    base = torch_api.base_of(tensor)
    if base is not None and (below := base.grad_fn) is not None and record.spans(below):
        if tensor.numel() == base.numel() and tensor.is_contiguous() and base.is_contiguous():
            node = below
            node.metadata.setdefault(MARKS, []).append((record, index, base.output_nr, True))
            record.view_shapes = {**record.view_shapes, index: tensor.shape}
    if record.arguments is not None:
        node.register_hook(record.release_with_graph)


def _close_own_model(
    record: CallRecord, module: nn.Module, leaves: list[Any], outputs: list[Tensor]
) -> None:
    """Finish the record of an outermost call, or of a module that was extended by itself."""
    nodes: list[Any] = [x.grad_fn for x in outputs if x.grad_fn is not None]
    makers = {mark[0].module() for node in nodes for mark in node.metadata.get(MARKS, ())}
    if any(_stores_activations(maker) for maker in makers if maker is not None):
        # The collector cannot see a cycle through autograd's nodes, so this one would never end.
        record.held = None
    origin = record.origin
    if not record.outermost or origin is None:
        return
    origin.end = record.end
    flat = [x.grad_fn is None or x.is_nested for x in outputs]
    origin.output_shapes = [_NO_SHAPE if skip else x.shape for x, skip in zip(outputs, flat)]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, PackedSequence):
            sizes, indices = leaf.batch_sizes.tolist(), leaf.sorted_indices
            order = list(range(sizes[0])) if indices is None else indices.tolist()
            origin.packed[index] = tuple(sample for size in sizes for sample in order[:size])
    if origin.replay is not None:
        origin.replay.note_outputs(outputs)


_NO_SHAPE = torch.Size()
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def _stores_activations(module: nn.Module) -> bool:
    """Whether an attribute holds a part of the graph, itself or as its latest item."""
    for name in () if is_stock(type(module)) else module.__dict__.keys() - _MODULE_ATTRIBUTES:
        value = module.__dict__[name]
        if type(value) in (list, tuple, dict) and value:
            value = next(reversed(value.values() if type(value) is dict else value))
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return True
    return False


def _mark_disabled(record: CallRecord, module: nn.Module, outputs: list[Tensor]) -> None:
    if record.outermost and any(p.requires_grad for p in module.parameters()):
        for tensor in outputs:
            for part in (tensor, torch_api.base_of(tensor)):
                node: Any = None if part is None else part.grad_fn
                if node is not None and record.spans(node):
                    node.metadata[DISABLED] = type(module).__name__
