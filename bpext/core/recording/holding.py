"""Hold what a rule or a hook may read of a call: its arguments, and its output.

| The module | Holds |
|---|---|
| Was asked for, or is a loss | Its arguments with their history, until its node has run |
| Has trainable parameters, or is a custom one without children | Spare ones, without a history |
| Any other | Weak references |

Spare tensors are for a rule that is named after the forward pass. They are let go as soon as a
pass begins that has no such rule. Under autocast they would be wider than what autograd saves, so
there are none. A custom module holds its output too. That of a stock layer is computed again.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording import demand, kept
from bpext.core.recording.kept import Holder, keep
from bpext.core.recording.records import Arguments, CallRecord, is_loss_type, is_stock
from bpext.core.torch_api import version_of

#: The attribute of a module whose hooks are gone by the time of the backward pass.
PASSING = "_bpext_passing"
#: In a checkpoint's notes: the modules that have saved through it, and whether they copy outputs.
_SAVERS = "bpext"
_STOCK_FOLDER = os.path.dirname(nn.modules.__file__)
_RANDOM_LAYERS = (
    *(nn.modules.dropout._DropoutNd, nn.RReLU),
    *(nn.FractionalMaxPool2d, nn.FractionalMaxPool3d),
)

Args = tuple[Any, ...]
Keywords = Mapping[str, Any]


def _kept(args: Args, kwargs: Keywords, holder: Holder) -> dict[int | str, Any]:
    if len(args) == 1 and not kwargs:
        return {0: keep(args[0], holder)}
    return {key: keep(x, holder) for key, x in (*enumerate(args), *kwargs.items())}


def trains(module: nn.Module) -> bool:
    for parameter in module._parameters.values():
        if parameter is not None and parameter.requires_grad:
            return True
    return False


def hold_asked(record: CallRecord, module: nn.Module, args: Args, kwargs: Keywords) -> None:
    holder: Holder = kept.WithHistory
    if (hooks := torch_api.saved_tensor_hooks()) is not None and PASSING not in module.__dict__:
        _join_checkpoint(hooks, module)
        holder = kept.Hooked
    elif is_loss_type(module) and is_stock(type(module)):  # Nothing is written back into these.
        holder = kept.Kept
    record.arguments = Arguments(_kept(args, kwargs, holder), holder is kept.Hooked)


def hold_spare(record: CallRecord, module: nn.Module, args: Args, kwargs: Keywords) -> None:
    """Hold the arguments of a module that has parameters, or is a custom one without children."""
    if torch_api.autocast_is_on() and not demand.hooks:
        return
    holder: Holder = kept.detached
    is_trained = trains(module)
    if not is_trained and (module._modules or is_stock(type(module))):
        return
    if (hooks := torch_api.saved_tensor_hooks()) is not None:
        # A user's hooks are not to see tensors that nobody has asked for.
        if PASSING in module.__dict__ or not _join_checkpoint(hooks, module):
            return
        holder = kept.hooked_detached
    elif not is_trained and all([tensor[1] is None for tensor in record.tensors]):
        return  # The call leaves no node.
    record.model_call.spare[record.number] = Arguments(
        _kept(args, kwargs, holder), hooks is not None
    )


def replace_arguments(record: CallRecord, args: Args, kwargs: Keywords, are_lost: bool) -> None:
    """Hold, in place of a call's first arguments, those that a user's pre-hook has made."""
    with suppress(LookupError):
        holder = kept.detached if record.arguments is None else kept.WithHistory
        arguments = held_by(record)
        lost = dict.fromkeys(arguments.values, kept.LOST)
        arguments.values = lost if are_lost else _kept(args, kwargs, holder)


def hold_output(record: CallRecord, module: nn.Module, output: Tensor) -> None:
    """Hold the first output of a call that holds its arguments, or note how to compute it again."""
    arguments = record.arguments or record.model_call.spare.get(record.number)
    if arguments is None:
        return
    copies = record.arguments is not None and module in demand.outputs
    has_function = _has_function(module)
    if copies or not has_function:
        holder = kept.hooked_detached if arguments.is_hooked else kept.detached
        arguments.output = keep(_copy(output) if copies else output, holder)
    if has_function:
        record.stamp, record.autocast = _stamp_of(module), _autocast(output)


@torch_api.hidden_from_modes  # A selective checkpoint would expect the same operations again.
def _copy(output: Tensor) -> Tensor:
    return output.detach().clone()


def _is_custom(module: nn.Module) -> bool:
    return not is_stock(type(module)) or bool(module._modules) or "forward" in module.__dict__


def _autocast(output: Tensor) -> tuple[str, torch.dtype] | None:
    if torch_api.autocast_is_on() and torch.is_autocast_enabled(kind := output.device.type):
        return kind, torch.get_autocast_dtype(kind)
    return None


def _join_checkpoint(hooks: Any, module: nn.Module) -> bool:
    """Note that a module saves through these hooks. Returns whether they are a checkpoint's."""
    if (notes := torch_api.checkpoint_notes(hooks)[0]) is not None:
        notes.setdefault(_SAVERS, {})[id(module)] = module in demand.outputs
    return notes is not None


def is_recomputing() -> bool:
    """Tell whether a checkpoint is running its block again. That needs no record."""
    hooks = torch_api.saved_tensor_hooks()
    return hooks is not None and torch_api.checkpoint_notes(hooks)[1]


def _savers() -> dict[int, bool]:
    notes = torch_api.checkpoint_notes(torch_api.saved_tensor_hooks())[0] or {}
    savers: dict[int, bool] = notes.get(_SAVERS, {})
    return savers


def save_arguments_again(module: nn.Module, args: Args, kwargs: Keywords) -> None:
    """Save in a checkpoint's second run what was held in its first, as the checkpoint expects."""
    if id(module) in _savers():
        _kept(args, kwargs, kept.Hooked)


def save_output_again(module: nn.Module, output: Tensor) -> None:
    copies = _savers().get(id(module))
    if copies or (copies is not None and not _has_function(module)):
        keep(_copy(output) if copies else output, kept.Hooked)


def _stamp_of(module: nn.Module) -> list[Any]:
    """Return what tells, as autograd's own test does, that a layer's tensors are unchanged."""
    tensors = *module._parameters.values(), *module._buffers.values()
    return [module.training, *[(id(x), version_of(x)) for x in tensors if x is not None]]


def is_unchanged(record: CallRecord) -> bool:
    """Tell whether a stock layer would compute now what it computed in this call."""
    module = record.module()
    if record.stamp is None:
        return not (module._parameters or module._buffers)
    is_freed = any(map(torch_api.is_freed, module._parameters.values()))
    return bool(record.stamp) and record.stamp[1:] == _stamp_of(module)[1:] and not is_freed


def settings_of(module: nn.Module) -> list[Any] | None:
    """Return the options and tensors that a stock layer computes with; `None` for any other."""
    if _is_custom(module) or not has_stock_methods(module):
        return None
    state = module.__dict__
    options = [state.get(name) for name in getattr(type(module), "__constants__", ())]
    if not module.training:  # Running statistics are read then, and updated in place otherwise.
        options += [version_of(x) for x in module._buffers.values() if x is not None]
    tensors = [*module._parameters.values(), *module._buffers.values(), *options]
    return [id(x) if isinstance(x, Tensor) else tuple(x) if type(x) is list else x for x in tensors]


def has_stock_methods(module: nn.Module) -> bool:
    """Tell whether nobody has replaced a stock layer's methods, on the module or on its class."""
    for name in ("forward", "_conv_forward"):
        if (method := getattr(module, name, None)) is not None:
            if not (inspect.ismethod(method) and inspect.isfunction(method.__func__)):
                return False
            if not inspect.getfile(method).startswith(_STOCK_FOLDER):
                return False
    return True


def held_by(record: CallRecord) -> Arguments:
    """Return what a call holds. Raises `LookupError` if that is nothing."""
    spare = record.model_call.spare if record.model_call is not None else {}
    if (arguments := record.arguments or spare.get(record.number)) is None:
        raise LookupError("no rule or hook had asked for it before the forward pass")
    return arguments


def has_intact_output(record: CallRecord) -> bool:
    with suppress(LookupError):
        output = held_by(record).output
        return output is not None and output.is_intact()
    return False


def arguments_of(record: CallRecord) -> Arguments:
    """`held_by`, for a rule. The call keeps them past its model's, and its module is asked for."""
    if record.arguments is None:
        demand.arguments.add(module := record.module())
        record.arguments, record.borrowed = held_by(record), True
        if record.stamp == _stamp_of(module):
            record.arguments.settings = settings_of(module)
    return record.arguments


def _has_function(module: nn.Module) -> bool:
    """Tell whether a module is a stock layer that draws nothing, and writes to no weight."""
    state = module.__dict__
    draws = isinstance(module, _RANDOM_LAYERS) or state.get("dropout")
    return not (draws or _is_custom(module) or state.get("max_norm"))


def is_repeatable(module: nn.Module) -> bool:
    return _has_function(module) and has_stock_methods(module)


def by_its_function(
    module: nn.Module, values: Mapping[int | str, Any], record: CallRecord | None = None
) -> Any:
    """Compute what a repeatable layer returns, in the mode of a call. The layer is left alone."""
    twin = copy.copy(module)
    twin._buffers = {name: x if x is None else x.clone() for name, x in module._buffers.items()}
    if record is not None and record.stamp:
        twin.training = record.stamp[0]
    if getattr(module, "inplace", False):
        vars(twin)["inplace"] = False
    args = [value for key, value in values.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in values.items() if isinstance(key, str)}
    with torch.autocast(*record.autocast) if record and record.autocast else nullcontext():
        return twin.forward(*args, **kwargs)
