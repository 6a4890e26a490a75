"""Keep a run of users' code from changing the tensors that were there, or from communicating."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from bpext.core import torch_api
from bpext.core.graph.snapshot import Snapshot
from bpext.core.torch_api import Operator

Grads = Sequence[Tensor | None]
#: Methods that hand a tensor's memory to code that the dispatcher does not see.
_EXPOSING = frozenset(["data_ptr", "numpy", "__array__", "__dlpack__"])


class CollectiveError(Exception):
    """A collective was about to be issued, in which the other ranks would not take part."""


class Isolation(torch_api.DispatchMode):
    """A mode that remembers each tensor before it is written to, however the code has reached it.

    Attributes:
        overwritten: What undoes those writes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.overwritten = Snapshot()
        self._new_storages: set[int | None] = set()

    def watching(self) -> AbstractContextManager[None]:
        """Return the context in which code is watched."""
        return torch_api.under_modes(_Methods(self.before_method), self)

    def call_node(self, node: torch_api.Node, grads: Grads) -> list[Tensor | None]:
        """Run a node on gradients that it may overwrite."""
        self._new_storages.update(map(torch_api.storage_id, torch_api.tensors_in(grads)))
        with self.watching():
            return torch_api.call_node(node, grads)

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(torch_api.holds_other_tensors, types)):
            return NotImplemented  # It comes back as operations on its parts, and collectives.
        if torch_api.is_collective(operator):
            raise CollectiveError(operator)
        kwargs = kwargs or {}
        written = torch_api.written_by(operator, args, kwargs)
        for tensor in written:
            if torch_api.storage_id(tensor) not in self._new_storages:
                self.overwritten.add_binding(tensor)
                self.overwritten.add_memory(tensor)
        arguments = *args, *kwargs.values()
        # A higher-order operator's generator is a compiled region's, which keeps count of it.
        if not torch_api.is_higher_order(operator):
            for generator in [x for x in arguments if type(x) is Generator]:
                self.overwritten.add_generator(generator)
        given = set(map(torch_api.storage_id, torch_api.tensors_in(arguments)))
        result = self.call(operator, args, kwargs)
        if not written:
            returned = set(map(torch_api.storage_id, torch_api.tensors_in(result)))
            self._new_storages |= returned - given
        return result

    def call(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one operation. What a custom operator is made of comes past this mode too."""
        if (kernel := torch_api.custom_kernel(operator, args)) is None:
            return operator(*args, **kwargs)
        with self:
            return kernel(*args, **kwargs)

    def before_method(self, name: str, tensor: Tensor) -> None:
        """Remember a tensor that is handed to a kernel, or gets another `.data` or `.grad`."""
        if name != "__set__" and name not in _EXPOSING:
            return
        if torch_api.storage_id(tensor) not in self._new_storages:
            with torch_api.without_modes():
                self.overwritten.add_binding(tensor)
                if name in _EXPOSING:
                    self.overwritten.add_memory(tensor)


class _Methods(TorchFunctionMode):
    """A mode that announces the methods of tensors, of which some reach no dispatch mode."""

    def __init__(self, announce: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self.announce = announce

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__:  # It fills new memory, which must not be put back.
            with torch_api.without_modes():
                return function(*args, **(kwargs or {}))
        if args and isinstance(args[0], Tensor):
            self.announce(getattr(function, "__name__", ""), args[0])
        return function(*args, **(kwargs or {}))
