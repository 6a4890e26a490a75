"""Ways to keep a forward value until the backward pass without lengthening the graph's life."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.torch_api import version_of
from bpext.utils.constants import is_capturing


class Kept:
    """A tensor that `get` returns, or `None` once it is gone or was changed in place."""

    __slots__ = ()

    def get(self) -> Tensor | None:
        raise NotImplementedError

    def is_intact(self) -> bool:
        """Whether `get` would return the tensor. Unlike `get`, this never replays a checkpoint."""
        return self.get() is not None


class Weak(Kept):
    """Available for as long as something else, usually a node, holds the tensor."""

    __slots__ = ("reference", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.reference, self.version = weakref.ref(tensor), version_of(tensor)

    def get(self) -> Tensor | None:
        tensor = self.reference()
        return tensor if tensor is not None and version_of(tensor) == self.version else None


class Strong(Kept):
    """Holds aliases: the tensor itself may get a later history in place, which closes a cycle."""

    __slots__ = ("alias", "version", "witness")

    def __init__(self, tensor: Tensor) -> None:
        self.witness, self.version = tensor.detach(), version_of(tensor)
        self.alias = torch_api.unlinked_alias(tensor) if tensor.requires_grad else self.witness

    def get(self) -> Tensor | None:
        return self.alias if version_of(self.witness) == self.version else None


class Itself(Kept):
    """For an argument of a loss, from which nothing is written back into the tensor."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, version_of(tensor)

    def get(self) -> Tensor | None:
        return self.tensor if version_of(self.tensor) == self.version else None


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trigger: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return trigger.new_empty(0)


class Hooked(Kept):
    """Saved through the active saved-tensor hooks, so that checkpointing still frees it."""

    __slots__ = ("output", "version", "witness")
    _TRIGGER = torch.empty(0, device="cpu", requires_grad=True)

    def __init__(self, tensor: Tensor) -> None:
        # A hook may keep the very tensor that it is given, so give it an alias, as `Strong` does.
        # The output is kept, since a Function's node need not outlive it.
        self.output = _Save.apply(self._TRIGGER, torch_api.unlinked_alias(tensor))
        # Autograd checks no version under hooks. This shares the counter, but not the memory.
        self.witness, self.version = tensor.detach(), version_of(tensor)
        self.witness.data = self.witness.new_empty(0)

    def is_intact(self) -> bool:
        return version_of(self.witness) == self.version

    def get(self) -> Tensor | None:
        return torch_api.function_tensors(self.output.grad_fn)[0] if self.is_intact() else None


class Lost(NamedTuple):
    """Stands for an argument that could refer back to the graph, and so was not kept."""

    type_name: str


class _Batch:
    """A mapping or dataclass, which is rebuilt if its caller has let go of it."""

    def __init__(self, value: Any, holder: Callable[[Tensor], Kept]) -> None:
        self.kind: Any = type(value)
        self.original = _weakly(value)
        is_dataclass = dataclasses.is_dataclass(value)
        fields = dataclasses.fields(value) if is_dataclass else ()
        names = [x.name for x in fields] if is_dataclass else getattr(value, "__dict__", ())
        self.attributes = {name: keep(getattr(value, name, None), holder) for name in names}
        self.items = keep(dict(value) if isinstance(value, dict) else {}, holder)

    def get(self) -> Any:
        if isinstance(self.original, weakref.ref) and (value := self.original()) is not None:
            return value
        twin = self.kind.__new__(self.kind)
        for name, attribute in restore(self.attributes).items():
            object.__setattr__(twin, name, attribute)
        for key, item in restore(self.items).items():
            twin[key] = item
        return twin


_CPU = torch.device("cpu")
_HARMLESS = (type(None), bool, int, float, str, slice, torch.dtype, torch.device, torch.Size)


def is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def keep(value: Any, holder: Callable[[Tensor], Kept]) -> Any:
    """Return a stand-in for an argument, which `restore` turns back."""
    if isinstance(value, Tensor):
        saveable = holder is not Hooked or not value.is_inference()
        return (holder if saveable else Strong)(value) if is_ordinary(value) else Weak(value)
    if isinstance(value, _HARMLESS):
        return value
    if isinstance(value, tuple | list):
        return _rebuild(value, [keep(item, holder) for item in value])
    if type(value) is dict:
        return {key: keep(item, holder) for key, item in value.items()}
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_dataclass or isinstance(value, (dict, UserDict)):
        return _Batch(value, holder)
    return _weakly(value)


def _weakly(value: Any) -> Any:
    try:
        return weakref.ref(value)
    except TypeError:
        return Lost(type(value).__name__)


def restore(kept: Any) -> Any:
    """Undo `keep`. Raises `LookupError` if some part is gone."""
    if isinstance(kept, Lost):
        raise LookupError(kept.type_name)
    if isinstance(kept, _Batch):
        return kept.get()
    if isinstance(kept, Kept | weakref.ref):
        value = kept.get() if isinstance(kept, Kept) else kept()
        if value is None:
            raise LookupError("freed or changed in place")
        return value
    if isinstance(kept, tuple | list) and not isinstance(kept, torch.Size):
        return _rebuild(kept, [restore(item) for item in kept])
    return {key: restore(item) for key, item in kept.items()} if type(kept) is dict else kept


def copied(value: Any) -> Any:
    """An argument for a second run, which may change it, as a model changes its cache."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return _rebuild(value, list(map(copied, value)))
    if isinstance(value, _HARMLESS) or callable(value):
        return value
    twin = copy.copy(value)
    parts = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
    for key, item in list(parts.items()):
        parts[key] = copied(item)
    return twin


def _rebuild(original: Any, items: list[Any]) -> Any:
    if hasattr(original, "_make"):
        return original._make(items)
    return items if isinstance(original, list) else tuple(items)


def _is_self_contained(kept: Any) -> bool:
    if isinstance(kept, (Lost, Weak, _Batch, weakref.ref)):
        return False
    items = kept.values() if type(kept) is dict else kept if isinstance(kept, (tuple, list)) else ()
    return all(map(_is_self_contained, items))


class Arguments:
    """What a module was called with, and in which state, so that it can be called again.

    Attributes:
        settings: Those of a module of torch's own, if nothing has changed what it computes.
        excerpt: Of the first output, to check a second call by.
        output: A copy of that output without its history, where a second call will not do.
    """

    excerpt: list[Tensor] | None = None
    output: Tensor | None = None

    def __init__(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        holder: Callable[[Tensor], Kept],
    ) -> None:
        self.values = {key: keep(x, holder) for key, x in (*enumerate(args), *kwargs.items())}
        self.training = module.training
        self.random_state: list[tuple[torch.device, Tensor]] = []
        self.autocast: tuple[str, torch.dtype] | None = None
        self.settings: list[Any] | None = None

    def note_state(self, device: torch.device, draws: bool) -> None:
        if torch_api.autocast_is_on() and torch.is_autocast_enabled(device.type):
            self.autocast = device.type, torch.get_autocast_dtype(device.type)
        if draws:
            self.random_state = random_state(device)

    def is_self_contained(self) -> bool:
        """Whether all values are held, and none is an object that a call might change."""
        return _is_self_contained(self.values)

    def describe(self, module: nn.Module) -> bool:
        """Whether the module is one of torch's own, and still describes what the call computed."""
        if self.settings is None or self.settings != settings_of(module):
            return False
        return all(x.is_intact() for x in self.values.values() if isinstance(x, Hooked))


def settings_of(module: nn.Module) -> list[Any]:
    """The options and tensors that a stock layer's rule reads. They can change between calls."""
    state = module.__dict__
    options = [state.get(name) for name in getattr(type(module), "__constants__", ())]
    if not module.training:  # Running statistics are read then, and updated in place otherwise.
        options += [version_of(x) for x in module._buffers.values() if x is not None]
    tensors = [*module._parameters.values(), *module._buffers.values(), *options]
    return [id(x) if isinstance(x, Tensor) else tuple(x) if type(x) is list else x for x in tensors]


def random_state(device: torch.device) -> list[tuple[torch.device, Tensor]]:
    states = [(_CPU, torch.default_generator.get_state())]
    if device != _CPU and device.type not in ("cpu", "meta") and not is_capturing(device):
        states.append((device, torch.get_device_module(device).get_rng_state(device)))
    return states


def is_current(states: list[tuple[torch.device, Tensor]]) -> bool:
    return all(torch.equal(state, random_state(device)[-1][1]) for device, state in states)
