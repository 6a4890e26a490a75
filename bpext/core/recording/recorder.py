"""The forward hooks, which record calls in the metadata of autograd's nodes.

The graph itself is not changed, and most calls keep no tensor alive.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.loss import _Loss
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.recording import inner_calls, kept, marks
from bpext.core.recording.demand import asked, keeping_outputs, repeatable, trusted
from bpext.core.recording.excerpts import copy_of, excerpt, has_excerpt
from bpext.core.recording.parts import parts_of
from bpext.core.recording.probation import Probation
from bpext.core.recording.records import (
    CallRecord,
    OriginRecord,
    Tree,
    disabled,
    is_plain_container,
    is_stock,
    leaves_in,
    records_on,
    tensors_in,
    thread,
)
from bpext.core.recording.replay import Replay, generators
from bpext.core.torch_api import next_sequence_number

Keywords = dict[str, Any]
Holder = Callable[[Tensor], kept.Kept]

#: The modules that `extend` was given. A copy joins when it is first called.
roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: The attribute of a module whose hooks are gone by the time of the backward pass.
PASSING = "_bpext_passing"
#: In a checkpoint's notes, the modules that have saved their arguments through it.
_SAVERS = "bpext"

_RANDOM_LAYERS = (nn.modules.dropout._DropoutNd, nn.RReLU, nn.RNNBase, nn.MultiheadAttention)


def before_forward(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> None:
    """Open the record of a call."""
    if is_compiling() or not torch.is_grad_enabled() or torch_api.is_jit_tracing():
        return
    if torch_api.inside_func_transform() or _is_recomputation(module, args, kwargs):
        return
    record, open_calls = CallRecord(ref(module)), thread.open_calls
    record.frame = sys._getframe(1)
    record.given = args, [*map(id, kwargs.values())]
    inner_calls.drop_interrupted(record.frame.f_back)
    if open_calls:
        origin = record.origin = open_calls[-1].origin
        record.number = origin.calls
        origin.calls += 1
        if origin.parts is not None and id(module) not in origin.parts.known:
            origin.parts.known.clear()
    else:
        origin = record.origin = _origin(module, args, kwargs)
        record.outermost = True
        torch_api.watch_saving(origin)
    marks.note_tensors(record, module, args, kwargs)
    is_own = record.outermost or "_bpext_root" in module.__dict__ or isinstance(module, _Loss)
    if is_own or origin.keeps_all or _is_asked(module):
        _keep_arguments(record, module, args, kwargs)
        if origin.probation is not None and not (is_own or _is_asked(module)):
            origin.probation.records.append(record)
    record.start = next_sequence_number()
    open_calls.append(record)


def after_forward(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords, output: Any) -> None:
    """Close the record of a call, and hang it on the nodes of its outputs."""
    if is_compiling() or id(module) not in [id(record.module()) for record in thread.open_calls]:
        return
    end, probation = next_sequence_number(), thread.open_calls[0].origin.probation
    record, given = inner_calls.close_innermost()
    while record.module() is not module:
        record, given = inner_calls.close_innermost()
    record.end = end
    if record.outermost:
        torch_api.unwatch_saving()
    if output is None:
        return
    leaves = leaves_in(output)
    outputs = _unpacked(leaves)
    if args is not given[0] or [*map(id, kwargs.values())] != given[1]:
        _replace_arguments(record, module, args, kwargs, outputs)
    if record.arguments is not None:
        _note_settings(record, module, kwargs)
    if disabled:
        marks.mark_disabled(record, module, outputs)
        return
    marks.mark_outputs(record, outputs)
    if record.held is not None:
        _close_own_model(record, module, leaves, outputs, probation)
    if record.arguments is not None and outputs and _may_differ_later(module):
        _note_output(record, outputs[0])


# Pickled models refer to the hooks by these names.
before_forward.__module__ = after_forward.__module__ = "bpext.hooks"


def _unpacked(leaves: list[Any]) -> list[Tensor]:
    return [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]


def _is_asked(module: nn.Module) -> bool:
    return id(module) in asked or id(type(module)) in asked


def _is_recomputation(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> bool:
    """A checkpoint's second run needs no record, but must save what the first one saved."""
    hooks = torch_api.saved_tensor_hooks()
    notes, recomputing = (None, False) if hooks is None else torch_api.checkpoint_notes(hooks)
    if recomputing and notes is not None and id(module) in notes.get(_SAVERS, ()):
        kept.Arguments(module, args, kwargs, kept.Hooked)
    return recomputing


def _origin(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> OriginRecord:
    # The inputs are described for finding the samples, which such a loss has no part in.
    is_bare = isinstance(module, _Loss) and is_stock(type(module)) and not module._parameters
    leaves = [] if is_bare and not module._modules else leaves_in((*args, *kwargs.values()))
    origin = OriginRecord(module, _unpacked(leaves), next_sequence_number())
    if leaves and isinstance(leaves[0], PackedSequence):
        origin.samples = int(leaves[0].batch_sizes[0])
        origin.footprints, origin.input_edges = [], []
    if thread.on_origin is not None:
        thread.on_origin(origin)
    return origin


def _holder(record: CallRecord, module: nn.Module) -> Holder:
    origin = record.origin
    assert origin is not None
    if origin.collected is not None:
        origin.collected[record.number] = record
        return kept.Strong
    if origin.keeps_all and not _is_asked(module):
        # Holding the input of every activation would cost a third more memory.
        passive = is_stock(type(module)) or is_plain_container(module)
        if passive and not (marks.trains(module) or isinstance(module, _Loss)):
            return kept.Weak
    hooks = torch_api.saved_tensor_hooks()
    if hooks is None or PASSING in module.__dict__:
        return kept.Itself if isinstance(module, _Loss) and is_stock(type(module)) else kept.Strong
    if (notes := torch_api.checkpoint_notes(hooks)[0]) is not None:
        notes.setdefault(_SAVERS, set()).add(id(module))
    return kept.Hooked


def _keep_arguments(
    record: CallRecord, module: nn.Module, args: tuple[Any, ...], kwargs: Keywords
) -> None:
    arguments = record.arguments = kept.Arguments(module, args, kwargs, _holder(record, module))
    if "_bpext_root" in module.__dict__:
        roots.add(module)
        record.held = module
    first = args[0] if args and isinstance(args[0], Tensor) else None
    if first is None:
        first = next(itertools.chain(tensors_in((args, kwargs)), module.parameters()), None)
    if first is not None:
        draws = module._modules or not is_stock(type(module)) or isinstance(module, _RANDOM_LAYERS)
        arguments.note_state(first.device, bool(draws))
    if record.outermost and record.origin is not None:
        record.held = module
        if not module._modules or PASSING in module.__dict__ or not arguments.is_self_contained():
            record.origin.keeps_all = True
        else:
            found = parts_of(module)
            record.origin.replay = Replay(*found, arguments)
            if module not in trusted:
                record.origin.keeps_all, record.origin.probation = True, Probation(Tree([module]))
            record.origin.refers = module not in repeatable
            inner_calls.reroute(record.origin, *found)


def _replace_arguments(
    record: CallRecord,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Keywords,
    outputs: list[Tensor],
) -> None:
    """Record the arguments that a later pre-hook has made. Its operations are not the call's."""
    nodes = [x.grad_fn for x in tensors_in((args, kwargs)) if x.grad_fn is not None]
    record.others, arguments = (), record.arguments
    if any(x.grad_fn in nodes for x in outputs):
        # They were changed in place, or passed through, and no longer show what `forward` got.
        if arguments is not None:
            arguments.values = dict.fromkeys(arguments.values, kept.Lost("replaced by a hook"))
        return
    marks.note_tensors(record, module, args, kwargs)
    if arguments is not None:
        arguments.values = kept.Arguments(module, args, kwargs, kept.Strong).values
    made = map(torch_api.sequence_number, filter(record.spans, nodes))
    record.start = max(made, default=record.start - 1) + 1


def _note_settings(record: CallRecord, module: nn.Module, kwargs: Keywords) -> None:
    has_rule = is_stock(type(module)) and (module._parameters or isinstance(module, _Loss))
    if not has_rule or kwargs or torch_api.earlier_hooks_may_alter_output(module, after_forward):
        return
    for name in ("forward", "_conv_forward"):  # A method may be replaced, here or on the class.
        method = getattr(type(module), name, None)
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if name in module.__dict__ or (method and not home.startswith("torch.nn.modules.")):
            return
    assert record.arguments is not None
    record.arguments.settings = kept.settings_of(module)


def _may_differ_later(module: nn.Module) -> bool:
    """Any module's options can be changed, but that is checked only of one that is read."""
    if not is_stock(type(module)) or _is_asked(module):
        return True
    holds = module._parameters or module._modules or module._buffers
    return bool(holds) and not isinstance(module, _Loss)


def _note_output(record: CallRecord, output: Tensor) -> None:
    """Prepare for an `output` that is read when the tensor is gone."""
    arguments, origin = record.arguments, record.origin
    assert arguments is not None and origin is not None
    if not has_excerpt(output):
        return
    if record.outermost and origin.replay is not None and output.grad_fn is not None:
        arguments.excerpt = origin.replay.excerpts
    else:
        arguments.excerpt = excerpt(output)
    if origin.collected is not None or (keeping_outputs and origin.module() in keeping_outputs):
        arguments.output = copy_of(output)


def _close_own_model(
    record: CallRecord, module: nn.Module, leaves: list[Any], outputs: list[Tensor], probation: Any
) -> None:
    """Finish the record of an outermost call, or of a module that was extended by itself."""
    shapes = []
    for x in outputs:
        node: Any = x.grad_fn
        shapes.append(_NO_SHAPE if node is None or x.is_nested else x.shape)
        for maker, _ in () if node is None else records_on(node):
            # The collector cannot see a cycle through autograd's nodes, so this one would not end.
            if _stores_activations(maker.module()):
                record.held = None
    origin = record.origin
    if not record.outermost or origin is None:
        return
    origin.body_start, origin.end = record.start, record.end
    if record.arguments is not None:
        origin.arguments = ref(record.arguments)
    origin.output_shapes = shapes
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, PackedSequence):
            sizes, indices = leaf.batch_sizes.tolist(), leaf.sorted_indices
            order = list(range(sizes[0])) if indices is None else indices.tolist()
            origin.packed[index] = tuple(sample for size in sizes for sample in order[:size])
    if origin.replay is not None:
        origin.replay.note_outputs(outputs)
    if probation is not None and probation.is_passed(module):
        trusted.add(module)
        repeatable.add(module)
        generators[module] = []
        for inner in probation.records:
            inner.arguments = None


_NO_SHAPE = torch.Size()
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def _stores_activations(module: nn.Module | None) -> bool:
    """Whether an attribute holds a part of the graph, itself or as its latest item."""
    if module is None or is_stock(type(module)):
        return False
    for name in module.__dict__.keys() - _MODULE_ATTRIBUTES:
        value = module.__dict__[name]
        if type(value) in (list, tuple, dict) and value:
            value = next(reversed(value.values() if type(value) is dict else value))
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return True
    return False
