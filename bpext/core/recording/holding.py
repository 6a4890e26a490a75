"""Hold what a rule or a hook may read of a call: its arguments, and its output.

| The module | Holds |
|---|---|
| Was asked for, or is a loss | Its arguments with their history, until its node has run |
| Has trainable parameters, or is a custom one without children | Spare ones, without a history |
| Any other | Weak references |

Spare tensors are for a rule that is named after the forward pass. They are let go as soon as a
pass begins that has no such rule. Under autocast they would be wider than what autograd saves, so
there are none. A custom module holds its output too. A stock layer's output is computed again by
its function, if the memory and the versions of its tensors are unchanged.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording import demand, kept
from bpext.core.recording.kept import Holder, keep
from bpext.core.recording.records import Arguments, CallRecord, is_loss_type, is_stock
from bpext.core.torch_api import storage_id, version_of

#: The attribute of a module whose hooks are gone by the time of the backward pass.
PASSING = "_bpext_passing"
ASK_IN_TIME = (
    "Run the step again: the module holds its tensors from here on. A rule gets them in the first "
    "step if it is named before the forward pass. So does a hook whose block is open by then, for "
    "modules with trainable parameters"
)
#: The layers whose output depends on no option that a program would change.
_WEIGHT_AND_BIAS = frozenset([nn.Linear, nn.LayerNorm])
_STOCK_FOLDER = os.path.dirname(nn.modules.__file__)
_RANDOM_LAYERS = (
    *(nn.modules.dropout._DropoutNd, nn.RReLU),
    *(nn.FractionalMaxPool2d, nn.FractionalMaxPool3d),
)

Args = tuple[Any, ...]
Keywords = Mapping[str, Any]
Shortcut = Callable[[CallRecord, nn.Module, Tensor, Tensor], None]


def _kept(args: Args, kwargs: Keywords, holder: Holder) -> dict[int | str, Any]:
    if len(args) == 1 and not kwargs:
        return {0: keep(args[0], holder)}
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {key: keep(x, holder) for key, x in named}


def _trains(module: nn.Module) -> bool:
    for parameter in module._parameters.values():
        if parameter is not None and parameter.requires_grad:
            return True
    return False


def hold_asked(record: CallRecord, module: nn.Module, args: Args, kwargs: Keywords) -> None:
    """Hold the arguments of a module that was asked for, or is a loss, with their history."""
    holder: Holder = kept.WithHistory
    if torch_api.saved_tensor_hooks() is not None and PASSING not in module.__dict__:
        _note_in_checkpoint(module, "arguments")
        holder = kept.Hooked
    elif is_loss_type(module) and is_stock(type(module)):  # Nothing is written back into these.
        holder = kept.Kept
    record.arguments = Arguments(_kept(args, kwargs, holder), holder is kept.Hooked)


def hold_spare(record: CallRecord, module: nn.Module, args: Args, kwargs: Keywords) -> None:
    """Hold the arguments of a module that has parameters, or is a custom one without children."""
    if torch_api.autocast_is_on() and not demand.hooks:
        return
    holder: Holder = kept.detached
    is_trained = _trains(module)
    if not is_trained and (module._modules or is_stock(type(module))):
        return
    if (hooks := torch_api.saved_tensor_hooks()) is not None:
        # A user's hooks are not to see tensors that nobody has asked for.
        if PASSING in module.__dict__ or not _note_in_checkpoint(module, "arguments"):
            return
        holder = kept.hooked_detached
    elif not is_trained and all([tensor[1] is None for tensor in record.tensors]):
        return  # The call leaves no node.
    record.model_call.spare[record.number] = Arguments(
        _kept(args, kwargs, holder), hooks is not None
    )


def hold_for_stock(record: CallRecord, module: nn.Module, x: Tensor, output: Tensor) -> None:
    """Do the work of `hold_spare` and `hold_output` for one of the commonest stock layers."""
    weight: Any = module._parameters.get("weight")
    if weight is not None and weight.requires_grad:
        record.model_call.spare[record.number] = x.detach()
        record.stamp = _stamp_of(module, module.training)
        return
    record.first, record.output = ref(x), ref(output)
    if _trains(module):  # Its bias does.
        hold_spare(record, module, (x,), {})
        hold_output(record, module, output)


def hold_for_custom(record: CallRecord, module: nn.Module, x: Tensor, output: Tensor) -> None:
    """Do that for a custom module without children."""
    record.model_call.spare[record.number] = x.detach(), output.detach()


def way_of_holding(module: nn.Module) -> tuple[bool, Shortcut | None]:
    """Return whether a module may hold spare tensors, and a shortcut for that, if it has one.

    A shortcut is for a call with one tensor in and one out, without autocast or saved-tensor
    hooks. It only notes the tensors, and `held_by` does the rest if anyone asks.
    """
    if type(module) in _WEIGHT_AND_BIAS:
        return True, hold_for_stock
    if not (module._modules or is_stock(type(module))):
        return True, hold_for_custom
    return bool(module._parameters), None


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
    is_asked = record.arguments is not None
    copies = is_asked and module in demand.outputs
    # Pruning and `spectral_norm` set a plain `weight` in each call, which no version tells of.
    has_function = _has_function(module) and "weight" not in module.__dict__
    if has_function:
        record.stamp, record.autocast = _stamp_of(module, module.training), _autocast(output)
    if has_function and not copies:
        return
    holder: Holder = kept.detached
    if arguments.is_hooked:
        # To save an output, a checkpoint runs the module to its end, where it would stop early.
        if not is_asked and _may_have_state(module):
            return
        _note_in_checkpoint(module, "copy" if copies else "output")
        holder = kept.hooked_detached
    arguments.output = keep(_copy(output) if copies else output, holder)


def _may_have_state(module: nn.Module) -> bool:
    """Tell whether a module is anything but a layer whose tensors are all trained."""
    trained = [x.requires_grad for x in module._parameters.values() if x is not None]
    return bool(module._buffers or module._modules) or not (trained and all(trained))


@torch_api.hidden_from_modes  # A selective checkpoint would expect the same operations again.
def _copy(output: Tensor) -> Tensor:
    return output.detach().clone()


def _is_custom(module: nn.Module) -> bool:
    return not is_stock(type(module)) or bool(module._modules) or "forward" in module.__dict__


def _autocast(output: Tensor) -> tuple[str, torch.dtype] | None:
    if torch_api.autocast_is_on() and torch.is_autocast_enabled(kind := output.device.type):
        return kind, torch.get_autocast_dtype(kind)
    return None


def _saved_in_checkpoint(module: nn.Module) -> set[str] | None:
    """Return what a module saves in the checkpoint in force; `None` under other hooks."""
    notes = torch_api.checkpoint_notes(torch_api.saved_tensor_hooks())[0]
    if notes is None:
        return None
    key = id(module), torch_api.autocast_is_on()  # A module holds less under autocast.
    saved: set[str] = notes.setdefault("bpext", {}).setdefault(key, set())
    return saved


def _note_in_checkpoint(module: nn.Module, what: str) -> bool:
    """Note what a module saves through the hooks in force. Tell whether they are a checkpoint's."""
    if (saved := _saved_in_checkpoint(module)) is not None:
        saved.add(what)
    return saved is not None


def is_recomputing() -> bool:
    """Tell whether a checkpoint is recomputing its block. That needs no record."""
    hooks = torch_api.saved_tensor_hooks()
    return hooks is not None and torch_api.checkpoint_notes(hooks)[1]


def save_arguments_again(module: nn.Module, args: Args, kwargs: Keywords) -> None:
    """Save the arguments in a checkpoint's recomputation, if its forward pass has saved them."""
    if _saved_in_checkpoint(module):
        _kept(args, kwargs, kept.Hooked)


def save_output_again(module: nn.Module, output: Tensor) -> None:
    """Save the output in a checkpoint's recomputation, if its forward pass has saved it."""
    saved = _saved_in_checkpoint(module) or ()
    if "copy" in saved or "output" in saved:
        keep(_copy(output) if "copy" in saved else output, kept.Hooked)


def _stamp_of(module: nn.Module, training: bool) -> list[Any]:
    """Return a layer's mode and options, and its tensors' memory and versions.

    `vector_to_parameters` gives a parameter other memory, and leaves its version as it was.
    """
    if type(module) in _WEIGHT_AND_BIAS:
        stamp: list[Any] = [training]
        for x in module._parameters.values():
            if x is not None:
                stamp += id(x), storage_id(x), x._version
        return stamp
    tensors: list[Tensor | None] = [*module._parameters.values()]
    if not (training and "running_mean" in module._buffers):  # Training writes, and reads none.
        tensors += module._buffers.values()
    versions = [(id(x), storage_id(x), version_of(x)) for x in tensors if x is not None]
    return [training, *_options_of(module), *versions]


def _options_of(module: nn.Module) -> Iterator[Any]:
    return map(module.__dict__.get, getattr(type(module), "__constants__", ()))


def is_unchanged(record: CallRecord) -> bool:
    """Tell whether a stock layer is known to have the options and tensors of this call."""
    module = record.module()
    if any(isinstance(value, Tensor) for value in vars(module).values()):
        return False
    if record.stamp is None:
        return not (module._parameters or module._buffers)
    if not record.stamp or any(map(torch_api.is_freed, module._parameters.values())):
        return False
    return record.stamp == _stamp_of(module, record.stamp[0])


def settings_of(module: nn.Module) -> list[Any] | None:
    """Return the options and tensors that a stock layer computes with; `None` for any other."""
    if _is_custom(module) or not _has_stock_methods(module):
        return None
    options = list(_options_of(module))
    if not module.training:  # Running statistics are read then, and updated in place otherwise.
        options += [version_of(x) for x in module._buffers.values() if x is not None]
    tensors = [*module._parameters.values(), *module._buffers.values(), *options]
    return [id(x) if isinstance(x, Tensor) else tuple(x) if type(x) is list else x for x in tensors]


def _has_stock_methods(module: nn.Module) -> bool:
    """Tell whether nobody has replaced a stock layer's methods, on the module or on its class."""
    for name in ("forward", "_conv_forward"):
        if name in module.__dict__:
            return False
        if (method := getattr(type(module), name, None)) is not None:
            if type(method) is not FunctionType:
                return False
            if not method.__code__.co_filename.startswith(_STOCK_FOLDER):
                return False
    return True


def held_by(record: CallRecord) -> Arguments:
    """Return what a call holds. Raises `LookupError` if that is nothing."""
    spare = record.model_call.spare if record.model_call is not None else {}
    if (arguments := record.arguments or spare.get(record.number)) is None:
        raise LookupError(f"nothing had asked for it before the forward pass. {ASK_IN_TIME}")
    if not isinstance(arguments, Arguments):
        x, output = arguments if isinstance(arguments, tuple) else (arguments, None)
        arguments = spare[record.number] = Arguments({0: kept.Kept(x, record.version)}, False)
        arguments.output = None if output is None else kept.Kept(output, record.made_at)
    return arguments


def has_intact_output(record: CallRecord) -> bool:
    """Tell whether a call holds its output, and nothing has changed that in place."""
    with suppress(LookupError):
        output = held_by(record).output
        return output is not None and output.is_intact()
    return False


def arguments_of(record: CallRecord) -> Arguments:
    """Return what a call holds, keep that past its model's call, and ask for its module."""
    if record.arguments is None:
        demand.arguments.add(module := record.module())
        record.arguments, record.borrowed = held_by(record), True
        if record.stamp == _stamp_of(module, module.training):
            record.arguments.settings = settings_of(module)
    return record.arguments


def _has_function(module: nn.Module) -> bool:
    """Tell whether a module is a stock layer that draws no random numbers."""
    draws = isinstance(module, _RANDOM_LAYERS) or module.__dict__.get("dropout")
    return not (draws or _is_custom(module))


def is_repeatable(module: nn.Module) -> bool:
    """Tell whether `by_its_function` serves a module, and so runs no code of a user's."""
    return _has_function(module) and _has_stock_methods(module)


def stand_in(module: nn.Module, kind: type[nn.Module], **attributes: Any) -> nn.Module:
    """Copy a module as the stock class `kind`, so that calls write to neither it nor its input."""
    layer = object.__new__(kind)
    state = vars(layer)
    state.update(vars(module), inplace=False, max_norm=None, **attributes)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            state[name] = attributes.get(name, buffer).clone()
    return layer


def by_its_function(
    module: nn.Module,
    values: Mapping[int | str, Any],
    record: CallRecord | None,
    **attributes: Any,
) -> Any:
    """Compute what a repeatable layer returns in the modes of a call, with other `attributes`."""
    training = record.stamp[0] if record and record.stamp else module.training
    layer = stand_in(module, type(module), training=training, **attributes)
    args = [value for key, value in values.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in values.items() if isinstance(key, str)}
    with torch.autocast(*record.autocast) if record and record.autocast else nullcontext():
        return layer.forward(*args, **kwargs)
