"""Record the calls inside a model without going through their hooks.

PyTorch's way of running hooks costs as much as all the recording. So while an outermost call
lasts, its modules are called through `record_call`, in the way that `Module.compile` reroutes
them. Whatever is out of the ordinary, such as a module with a user's hook, takes the usual way.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any
from weakref import ref

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from bpext.core import torch_api
from bpext.core.recording import demand, holding, marks
from bpext.core.recording.parts import Parts
from bpext.core.recording.records import (
    CallRecord,
    ModelCallRecord,
    disabled,
    tensors_in,
    thread,
)
from bpext.core.torch_api import (
    CALL_ROUTE,
    GLOBAL_HOOKS,
    RemovableHandle,
    autocast_is_on,
    inside_func_transform,
    next_sequence_number,
    version_of,
)

_new = object.__new__
_FIRST_OUTPUT = 0, 0, False


def reroute(
    model_call: ModelCallRecord, parts: Parts, modules: list[Any], states: list[Any]
) -> None:
    """Reroute the parts that have our hooks and no others, and were not extended by themselves."""
    model_call.parts, rerouted = parts, model_call.rerouted
    if parts.identities.isdisjoint(list(demand.arguments.counts)):
        model_call.handles = RemovableHandle.next_id
    if any(GLOBAL_HOOKS):
        return
    if not parts.routes:
        plain = [modules[place] for place in parts.plain]
        parts.routes = [_route_for(not x._modules, *holding.way_of_holding(x)) for x in plain]
    for place, route in zip(parts.plain, parts.routes):
        state = states[place]
        is_ours = "_bpext_batch_dim" in state and "_bpext_root" not in state
        if is_ours and CALL_ROUTE not in state and not _has_other_hooks(state):
            state[CALL_ROUTE] = MethodType(route, modules[place])
            rerouted.append(state)


def _has_other_hooks(state: dict[str, Any]) -> Any:
    forward = len(state["_forward_hooks"]) + len(state["_forward_pre_hooks"])
    return forward != 2 or state["_backward_hooks"] or state["_backward_pre_hooks"]


def _is_special(module: nn.Module) -> Any:
    is_hooked = _has_other_hooks(vars(module)) or any(GLOBAL_HOOKS)
    return module in demand.arguments or is_hooked or disabled


def restore(model_call: ModelCallRecord) -> None:
    """Undo `reroute`."""
    for state in model_call.rerouted:
        route = state.pop(CALL_ROUTE, None)
        if type(route) is not MethodType and route is not None:  # It was compiled meanwhile.
            state[CALL_ROUTE] = route
    model_call.rerouted = []


def drop_interrupted(frame: FrameType | None) -> None:
    """Forget the open calls that have ended, since a KeyboardInterrupt skips the closing hooks."""
    open_calls = thread.open_calls
    while open_calls:
        caller, enclosing = frame, open_calls[-1].frame
        while caller is not None and caller is not enclosing:
            caller = caller.f_back
        if caller is not None:
            return
        record, _ = close_innermost()
        if record.outermost:
            record.model_call.watch.stop()


def close_innermost() -> Any:
    """Close the innermost open call, and return its record and its first arguments."""
    record = thread.open_calls.pop()
    given, record.given, record.frame = record.given, None, None
    if record.outermost:
        restore(record.model_call)
        torch_api.unwatch_saving()
    return record, given


@functools.cache
def _route_for(
    is_leaf: bool, may_hold: bool, shortcut: holding.Shortcut | None
) -> Callable[..., Any]:
    """Make the function through which modules with this way of holding are called."""

    def record_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a rerouted module, and record the call as the two forward hooks would."""
        if is_dynamo_compiling():
            return module._call_impl(*args, **kwargs)
        open_calls = thread.open_calls
        model_call: Any = open_calls[-1].model_call if open_calls else None
        if model_call is None or not model_call.depth:
            drop_interrupted(caller := sys._getframe(1))
            if not open_calls or "_is_replica" in vars(open_calls[0].module()):
                return _called_in(caller, module)._call_impl(*args, **kwargs)
            model_call = open_calls[-1].model_call
        # A hook that was made since the modules were looked at has taken a handle.
        if (model_call.handles != RemovableHandle.next_id or disabled) and _is_special(module):
            return module._call_impl(*args, **kwargs)
        if not is_grad_enabled() or inside_func_transform():
            return module.forward(*args, **kwargs)
        is_hooked = model_call.saves_through_hooks
        if is_hooked and holding.is_recomputing():  # `forward` calls autograd.
            return module._call_impl(*args, **kwargs)
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is Tensor and (node := x.grad_fn) is not None:
            record = _new(CallRecord)  # Each slot is set here or below.
            record.module, record.model_call, record.stamp = ref(module), model_call, None
            record.node, record.slot, record.view_shapes = node, x.output_nr, None
            hold = None if shortcut is None or is_hooked or autocast_is_on() else shortcut
            record.first = ref(x) if is_leaf and hold is None else None
            record.version, record.output, record.made_at = x._version, None, 0
        else:
            record, hold = CallRecord(ref(module), model_call), None
            marks.note_tensors(record, args, kwargs)
        record.number = model_call.calls
        model_call.calls += 1
        if may_hold and hold is None:
            holding.hold_spare(record, module, args, kwargs)
        start = record.start = next_sequence_number()
        model_call.depth += 1
        try:
            output = module.forward(*args, **kwargs)
        finally:
            model_call.depth -= 1
        end = record.end = next_sequence_number()
        if model_call.watch.is_running:
            model_call.watch.after_call(module, tensors_in(output), open_calls[0].frame)
        if type(output) is not Tensor or output.output_nr or output.is_nested:
            outputs = list(tensors_in(output))
            if hold is not None and outputs:
                record.made_at = version_of(outputs[0])
                hold(record, module, x, outputs[0])
            elif may_hold and outputs:
                holding.hold_output(record, module, outputs[0])
            marks.mark_outputs(record, outputs)
            return output
        made: Any = output.grad_fn
        if made is None:
            return output
        if hold is not None:
            hold(record, module, x, output)
        else:
            record.output = ref(output)
            if may_hold:
                holding.hold_output(record, module, output)
        record.made_at = output._version
        if made is record.node:  # The record must not refer to the node that holds it.
            record.model_call = record.node = None
            record.end, record.positional, made.metadata[record] = start, 0, _FIRST_OUTPUT
        elif (base := output._base) is None and start <= made._sequence_nr() < end:
            made.metadata[record] = _FIRST_OUTPUT
        elif base is None or marks.mark_linear_end(record, output, made, base) is None:
            marks.mark_outputs(record, [output])
        return output

    return record_call


def _called_in(caller: FrameType, module: nn.Module) -> nn.Module:
    """Return the module that was really called. DataParallel copies the routes to its replicas."""
    called = caller.f_locals.get("self")
    return called if type(called) is type(module) else module
