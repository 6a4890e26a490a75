"""Prepare a model, and undo that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bpext import hooks
from bpext.core import torch_api
from bpext.core.recording import recorder
from bpext.core.recording.holding import PASSING
from bpext.core.recording.records import disabled, is_plain_container, thread
from bpext.core.samples.layout import Groups, Layout, from_ids
from bpext.core.samples.stated import state, state_of_data
from bpext.errors import UnsupportedError

M = TypeVar("M", bound=nn.Module)


class _Unstated(int):
    """A default that can be told from the same number passed on purpose."""


_FIRST_AXIS = _Unstated(0)
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def extend(
    module: M, debug: bool = False, use_converter: bool = False, batch_dim: int = _FIRST_AXIS
) -> M:
    """Prepare a model or a loss in place, so that `backpack` can see its forward calls.

    The module computes what it did before. Extending it again changes nothing, except that a
    `batch_dim` which is passed replaces the earlier one.

    Args:
        module: The model or loss. Its descendants are extended too.
        debug: Print each module that is extended.
        use_converter: Accepted for BackPACK's sake. No model needs converting.
        batch_dim: The axis of the module's outputs along which the samples lie.

    Returns:
        `module` itself.
    """
    root = unwrapped(module, "extend")
    if not isinstance(batch_dim, int) or isinstance(batch_dim, bool):
        raise TypeError(f"batch_dim must be the index of an axis, such as 0, not {batch_dim!r}.")
    if isinstance(root, torch.jit.ScriptModule):
        raise UnsupportedError(
            "A TorchScript module takes no hooks. Extend the model that it was made from, or an "
            "nn.Sequential around it."
        )
    if batch_dim is _FIRST_AXIS and "_bpext_root" in root.__dict__:
        batch_dim = root.__dict__["_bpext_batch_dim"]
    for name, part in root.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            continue
        if debug:
            print(f"[bpext] extending {name or 'the model'} ({type(part).__name__})")
        if part is root or "_bpext_root" not in part.__dict__:
            part.__dict__["_bpext_batch_dim"] = int(batch_dim)
        if not is_plain_container(part):
            part.__dict__["_backpack_extend"] = True
        if not torch_api.has_forward_hooks(part, hooks.before_forward, hooks.after_forward):
            torch_api.remove_forward_hooks(part, hooks.before_forward, hooks.after_forward)
            torch_api.add_forward_hooks(part, hooks.before_forward, hooks.after_forward)
    root.__dict__["_bpext_root"] = True
    recorder.roots.add(root)
    for wrapper in _compile_wrappers(module):
        torch_api.add_forward_hooks(wrapper, hooks.before_forward, hooks.after_forward)
    return module


def unextend(module: M) -> M:
    """Remove all that `extend` added to `module` and its descendants. Results stay."""
    for part in unwrapped(module, "unextend").modules():
        _restore(part, {})
    for wrapper in _compile_wrappers(module):
        torch_api.remove_forward_hooks(wrapper, hooks.before_forward, hooks.after_forward)
    return module


def _compile_wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the wrappers of `torch.compile` that lie around a model."""
    while module is not recorder.innermost(module):
        if torch_api.COMPILED_CHILD in module._modules:
            yield module
        module = next(module.children())


_ATTRIBUTES = ("_bpext_batch_dim", "_bpext_root", "_backpack_extend", PASSING)


def _restore(module: nn.Module, attributes: dict[str, Any]) -> None:
    if not attributes and not isinstance(module, torch.jit.ScriptModule):
        torch_api.remove_forward_hooks(module, hooks.before_forward, hooks.after_forward)
    for name in _ATTRIBUTES:
        module.__dict__.pop(name, None)
    module.__dict__.update(attributes)
    if "_bpext_root" not in attributes:
        recorder.roots.discard(module)


@contextmanager
def temporarily_extended(
    module: nn.Module, batch_dim: int = _FIRST_AXIS, passing: bool = True
) -> Iterator[None]:
    """Extend `module` for a `with` block, and then put it back as it was.

    If the backward pass runs in the block too, `passing=False` spares memory.
    """
    before = [
        (part, {name: part.__dict__[name] for name in _ATTRIBUTES if name in part.__dict__})
        for part in recorder.innermost(module).modules()
    ]
    wrappers = _compile_wrappers(module)
    bare = [x for x in wrappers if hooks.after_forward not in x._forward_hooks.values()]
    try:
        extend(module, batch_dim=batch_dim)
        for part, attributes in before:
            if passing and not attributes:
                part.__dict__[PASSING] = True
        yield
    finally:
        for part, attributes in before:
            _restore(part, attributes)
        for wrapper in bare:
            torch_api.remove_forward_hooks(wrapper, hooks.before_forward, hooks.after_forward)


def unwrapped(module: Any, caller: str) -> nn.Module:
    """Return the module itself, or the one inside `DistributedDataParallel` or `torch.compile`."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{caller} needs an instance of torch.nn.Module first, not {module!r}.")
    # DDP's own nodes start communication, and must never be run a second time.
    return recorder.innermost(module)


def mark_samples(
    tensor: Tensor, dim: int = 0, batch_size: int | None = None, *, groups: Tensor | None = None
) -> Tensor:
    """State where the samples lie in a tensor. That holds whatever the model's outputs suggest.

    Call it on an input, in `forward` or a forward hook, on an output or on a vector of losses.

    Args:
        tensor: A tensor that leads to the loss.
        dim: The axis that holds the samples, or the first one that `groups` covers.
        batch_size: The number of samples, if each owns several consecutive slices of `dim`. With
            `groups` it defaults to the highest id plus one.
        groups: The sample, from 0 to N - 1, of each entry of the axes from `dim` on: [rows] for
            rows, or [rows, T] for tokens. Result n is for all entries with id n.

    Returns:
        `tensor` itself.
    """
    if torch.compiler.is_dynamo_compiling():  # A mark is on a node, so the graph has to end here.
        return torch.compiler.disable(mark_samples)(tensor, dim, batch_size, groups=groups)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"mark_samples: a tensor of shape {list(tensor.shape)} has no axis {dim}.")
    axis, size = dim % tensor.ndim, tensor.shape[dim]
    if not (size or batch_size):  # An empty batch, as Poisson sampling yields.
        return tensor
    if thread.has_given_samples and thread.has_given_samples(tensor):
        return tensor
    if groups is not None:
        layout = _grouped(tensor, axis, batch_size, groups)
    else:
        samples = size if batch_size is None else batch_size
        if samples < 1 or size % samples:
            raise ValueError(
                f"mark_samples: axis {dim} has length {size}, which is no multiple of the batch "
                f"size {samples}. Pass the axis that holds the samples."
            )
        layout = Layout(samples, axis, size // samples)
    if tensor.grad_fn is not None:
        state(tensor, layout)
    elif (torch.is_grad_enabled() or thread.open_calls) and not disabled:
        state_of_data(tensor, layout)
    return tensor


def _grouped(tensor: Tensor, axis: int, samples: int | None, groups: Any) -> Layout | Groups:
    if not isinstance(groups, Tensor) or groups.dtype not in _INTEGERS:
        found = groups.dtype if isinstance(groups, Tensor) else type(groups).__name__
        raise TypeError(f"mark_samples: groups must be a tensor of integer ids, not {found}.")
    if not groups.ndim or not groups.numel() or groups.shape != tensor.shape[axis:][: groups.ndim]:
        raise ValueError(
            f"mark_samples: groups has shape {list(groups.shape)}, but needs an id for each entry "
            f"of the leading axes of {list(tensor.shape[axis:])}, such as [{tensor.shape[axis]}]."
        )
    ids = groups.to("cpu", torch.long)
    lowest, highest = map(int, ids.aminmax())
    samples = highest + 1 if samples is None else samples
    if lowest < 0 or highest >= samples:
        raise ValueError(
            f"mark_samples: the ids in groups must lie between 0 and N - 1 = {samples - 1}, but "
            f"run from {lowest} to {highest}. Give padding the id of any sample, and mask its loss."
        )
    return from_ids(samples, range(axis, axis + ids.ndim), ids)


def memory_cleanup(module: nn.Module) -> None:
    """Delete the tensors `output`, `input0`, `input1`, ... if `module` has them.

    bpext leaves none behind. This serves code that was written for BackPACK.
    """
    for name, value in list(module.__dict__.items()):
        if re.fullmatch(r"output|input\d+", name) and isinstance(value, Tensor):
            del module.__dict__[name]
