"""The forward hooks, which record calls in the metadata of autograd's nodes.

The graph itself is not changed.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.recording import compiled_calls, compiled_rows, demand, holding, inner_calls, marks
from bpext.core.recording.inputs import other_readings
from bpext.core.recording.parts import parts_of
from bpext.core.recording.records import (
    CallRecord,
    ModelCallRecord,
    disabled,
    is_loss_type,
    is_stock,
    leaves_in,
    marked_data,
    records_on,
    tensors_in,
    thread,
)
from bpext.core.recording.watching import Watch
from bpext.core.torch_api import (
    COMPILED_CHILD,
    next_sequence_number,
    set_frame_evaluator,
)

Keywords = dict[str, Any]

#: The modules that `extend` was given. A copy joins when it is first called.
roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def before_forward(
    module: nn.Module, args: tuple[Any, ...], kwargs: Keywords | None = None
) -> None:
    """Open the record of a call.

    Quantisation copies the hooks to modules of its own, as hooks without keywords. There they idle.
    """
    if (
        kwargs is None
        or is_compiling()
        or not torch.is_grad_enabled()
        or torch_api.is_jit_tracing()
    ):
        return
    evaluator = set_frame_evaluator(None)  # Or else Dynamo would compile what this calls.
    if evaluator is not None or COMPILED_CHILD in module._modules:
        try:
            if _is_compiled_call(module, evaluator, args, kwargs):
                return
        finally:
            set_frame_evaluator(evaluator)
    if torch_api.inside_func_transform():
        return
    if holding.is_recomputing():
        holding.save_arguments_again(module, args, kwargs)
        return
    record, open_calls = CallRecord(ref(module)), thread.open_calls
    record.frame = sys._getframe(1)
    record.given = args, [*map(id, kwargs.values())]
    inner_calls.drop_interrupted(record.frame.f_back)
    if open_calls:
        model_call = record.model_call = open_calls[-1].model_call
        if model_call.parts is not None and id(module) not in model_call.parts.known:
            model_call.parts.known.clear()
    else:
        model_call = record.model_call = _open_model_call(module, args, kwargs)
        record.outermost, record.held = True, module
    record.number = model_call.calls
    model_call.calls += 1
    open_calls.append(record)
    if "_bpext_root" in module.__dict__:
        roots.add(module)
        record.held = module
    marks.note_tensors(record, args, kwargs)
    _hold_arguments(record, module, args, kwargs)
    record.start = next_sequence_number()


def after_forward(
    module: nn.Module, args: tuple[Any, ...], kwargs: Keywords, output: Any = ...
) -> None:
    """Close the record of a call, and hang it on the nodes of its outputs."""
    if output is ...:
        return
    if is_compiling():
        if is_dynamo_compiling():
            compiled_calls.trace_call(module, args, kwargs, output)
        return
    evaluator = set_frame_evaluator(None)
    is_compiled = evaluator is not None or compiled_calls.thread.call is not None
    if is_compiled or COMPILED_CHILD in module._modules:
        try:
            compiled_calls.close_call(module, output)
        finally:
            set_frame_evaluator(evaluator)
    if is_compiled:
        return
    end, leaves = next_sequence_number(), leaves_in(output)
    outputs = _unpacked(leaves)
    if holding.is_recomputing():
        if outputs and torch.is_grad_enabled():
            holding.save_output_again(module, outputs[0])
        return
    if id(module) not in [id(record.module()) for record in thread.open_calls]:
        return
    record, given = inner_calls.close_innermost()
    while record.module() is not module:
        record, given = inner_calls.close_innermost()
    record.end = end
    _tell_watch(record, module, None if output is None else outputs)
    if output is None:
        return
    if args is not given[0] or [*map(id, kwargs.values())] != given[1]:
        _replace_arguments(record, module, args, kwargs, outputs)
    if outputs:
        holding.hold_output(record, module, outputs[0])
    if torch_api.earlier_hooks_may_alter_output(module, after_forward):
        record.stamp = []
    elif record.arguments is not None and not kwargs:
        record.arguments.settings = holding.settings_of(module)
    if disabled:
        marks.mark_disabled(record, module, outputs)
        return
    marks.mark_outputs(record, outputs)
    if (
        record.held is not None
        and not _is_bare(module)
        and any(map(_is_stored_on_a_module, outputs))
    ):
        record.held = None
    if record.outermost:
        _close_model_call(record, leaves, outputs)


# Pickled models refer to the hooks by these names.
before_forward.__module__ = after_forward.__module__ = "bpext.hooks"
torch_api.never_compile_alone(before_forward)
torch_api.never_compile_alone(after_forward)


def _is_compiled_call(module: nn.Module, evaluator: Any, args: Any, kwargs: Keywords) -> bool:
    """Open a model's compiled call. A wrapper inside an eager model is recorded as usual."""
    model = innermost(module)
    if "_bpext_root" in model.__dict__ and not thread.open_calls:
        roots.add(model)
        compiled_calls.open_call(module, model, args, kwargs)
        return True
    return evaluator is not None or "_bpext_batch_dim" not in module.__dict__


def innermost(module: nn.Module) -> nn.Module:
    """Take a model out of the wrappers of DistributedDataParallel and torch.compile."""
    if isinstance(module, DistributedDataParallel):
        return innermost(module.module)
    compiled = module._modules.get(COMPILED_CHILD)
    return module if compiled is None else innermost(compiled)


def hook_wrapper(wrapper: nn.Module, name: str, child: nn.Module | None) -> None:
    """Give the wrapper of `torch.compile` the hooks of its extended model, as it is being made.

    They run outside Dynamo, which may reuse a graph that it has traced without the model's own.
    """
    if name == COMPILED_CHILD and child is not None and "_bpext_root" in innermost(child).__dict__:
        torch_api.add_forward_hooks(wrapper, before_forward, after_forward)


nn.modules.module.register_module_module_registration_hook(hook_wrapper)
torch_api.count_own_hooks(1)


def _unpacked(leaves: list[Any]) -> list[Tensor]:
    return [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]


def _open_model_call(module: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> ModelCallRecord:
    compiled_calls.thread.call = None  # Inside a wrapper, the model runs eagerly after all.
    # The inputs are described for finding the samples, which such a loss has no part in.
    is_bare_loss = is_loss_type(module) and _is_bare(module)
    arguments = *args, *kwargs.values()
    leaves = [] if is_bare_loss else leaves_in(arguments)
    inputs = _unpacked(leaves)
    model_call = ModelCallRecord(module, inputs, next_sequence_number())
    if leaves and isinstance(leaves[0], PackedSequence):
        model_call.samples, model_call.batch_shape = int(leaves[0].batch_sizes[0]), torch.Size()
    elif leaves and (model_call.samples == 1 or leaves[0] is not arguments[0]):
        axis, samples = model_call.batch_dim, model_call.samples
        model_call.others = other_readings(arguments, inputs, axis, samples)
    if thread.on_model_call is not None:
        thread.on_model_call(model_call)
    if not is_bare_loss or torch_api.saved_tensor_hooks() is not None:
        torch_api.watch_saving(model_call)
    if is_bare_loss:
        model_call.watch = _NO_WATCH
        return model_call
    if module._modules and holding.PASSING not in module.__dict__:
        inner_calls.reroute(model_call, *parts_of(module))
    are_given = thread.has_given_samples and any(map(thread.has_given_samples, inputs))
    is_traced = type(model_call.samples) is torch.SymInt
    shape = torch.Size() if disabled or are_given or is_traced else model_call.batch_shape
    model_call.watch = Watch(module, inputs, shape, model_call.batch_dim, args, kwargs)
    if model_call.watch.is_running:
        compiled_rows.see_graphs()
    if (marked_data or thread.has_marked_data) and leaves and not disabled:
        _take_marks(model_call, module, inputs)
    return model_call


def _is_bare(module: nn.Module) -> bool:
    """Tell whether a module is one of torch's own, without parameters or children."""
    return is_stock(type(module)) and not (module._parameters or module._modules)


#: Follows nothing, and so can serve all calls of such losses.
_NO_WATCH = Watch(nn.Identity(), [], (), 0, (), {})


def _take_marks(model_call: ModelCallRecord, model: nn.Module, inputs: list[Tensor]) -> None:
    """Hand the watch what `mark_samples` has said of the inputs, before the call."""
    if any(parameter.requires_grad for parameter in model.parameters()):
        model_call.unmet_mark, thread.has_marked_data = thread.has_marked_data, False
        for x in inputs:
            if x in marked_data:
                model_call.watch.mark(x, *marked_data[x])


def _tell_watch(record: CallRecord, module: nn.Module, outputs: list[Tensor] | None) -> None:
    """Pass on that a call has ended. Without outputs, it has failed."""
    watch: Watch = record.model_call.watch
    if not watch.is_running:
        return
    if not record.outermost:
        watch.after_call(module, outputs or (), thread.open_calls[0].frame)
    elif outputs is None:
        watch.stop()
    else:
        watch.finish(outputs)


def _hold_arguments(
    record: CallRecord, module: nn.Module, args: tuple[Any, ...], kwargs: Keywords
) -> None:
    if disabled:
        return
    if is_loss_type(module) or module in demand.arguments:
        holding.hold_asked(record, module, args, kwargs)
    else:
        holding.hold_spare(record, module, args, kwargs)


def _replace_arguments(
    record: CallRecord,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Keywords,
    outputs: list[Tensor],
) -> None:
    """Record the arguments that a later pre-hook has made. Its operations are not the call's."""
    nodes = [x.grad_fn for x in tensors_in((args, kwargs)) if x.grad_fn is not None]
    # If they were changed in place, or passed through, they no longer show what `forward` got.
    are_lost = any(x.grad_fn in nodes for x in outputs)
    record.others = ()
    holding.replace_arguments(record, args, kwargs, are_lost)
    if not are_lost:
        marks.note_tensors(record, args, kwargs)
        made = map(torch_api.sequence_number, filter(record.spans, nodes))
        record.start = max(made, default=record.start - 1) + 1


def _close_model_call(record: CallRecord, leaves: list[Any], outputs: list[Tensor]) -> None:
    model_call: ModelCallRecord = record.model_call
    model_call.end = record.end
    model_call.output_shapes = [
        _NO_SHAPE if x.grad_fn is None or x.is_nested else x.shape for x in outputs
    ]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, PackedSequence):
            sizes, indices = leaf.batch_sizes.tolist(), leaf.sorted_indices
            order = list(range(sizes[0])) if indices is None else indices.tolist()
            model_call.packed_rows[index] = tuple(
                sample for size in sizes for sample in order[:size]
            )


def _is_stored_on_a_module(output: Tensor) -> bool:
    """Tell whether holding the model would close a cycle, which no collector sees in the nodes."""
    makers = () if output.grad_fn is None else records_on(output.grad_fn)
    return any(_stores_activations(maker.module()) for maker, _ in makers)


_NO_SHAPE = torch.Size()
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def _stores_activations(module: nn.Module | None) -> bool:
    """Tell whether an attribute holds a part of the graph, itself or as its latest item."""
    if module is None or is_stock(type(module)):
        return False
    for name in module.__dict__.keys() - _MODULE_ATTRIBUTES:
        value = module.__dict__[name]
        if type(value) in (list, tuple, dict) and value:
            value = next(reversed(value.values() if type(value) is dict else value))
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return True
    return False
