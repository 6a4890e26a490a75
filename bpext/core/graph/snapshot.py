"""Remember tensors and the objects that hold them, and put both back in place."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api

#: How far references are followed: far enough for `ctx.module._buffers["scale"]`.
_DEPTH = 4


class _Values:
    """A tensor's bytes and version. A kernel writes to memory without telling autograd."""

    def __init__(self, tensor: Tensor) -> None:
        self.alias, self.version = tensor.detach(), torch_api.version_of(tensor)
        self.storage, size = tensor.untyped_storage(), tensor.element_size()
        self.capacity, start = self.storage.nbytes(), int(tensor.storage_offset()) * size
        last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
        self.span = slice(start, start + (last + 1) * size)
        self.copy = self._bytes().clone()

    def _bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.alias.device).set_(self.storage)[
            self.span
        ]

    def restore(self) -> bool:
        if self.storage.nbytes() < self.capacity:
            self.storage.resize_(self.capacity)
        # Memory that is untouched may be read-only.
        if changed := not torch.equal(memory := self._bytes(), self.copy):
            memory.copy_(self.copy)
        if torch_api.version_of(self.alias) != self.version:
            torch_api.set_version(self.alias, self.version)
        return changed


class Snapshot:
    """The state of some saved tensors, and of all that a dictionary of attributes refers to.

    It holds the saved tensors without their history, so that a node can keep it.
    """

    def __init__(
        self, saved: Iterable[Tensor | None], attributes: Any, depth: int = _DEPTH
    ) -> None:
        self._values: list[_Values] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._streams: list[tuple[torch.Generator, Tensor]] = []
        self._seen: set[int] = set()
        for tensor in saved:
            if tensor is not None:
                self._add_tensor(tensor, held=tensor.grad_fn is None)
        self._add(attributes, depth)

    @property
    def tensors(self) -> list[Tensor]:
        return [values.alias for values in self._values]

    def _add(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, (type, ModuleType, FunctionType)):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._add_tensor(value, held=True)
        elif isinstance(value, torch.Generator):
            self._streams.append((value, value.get_state()))
        elif isinstance(value, (dict, list, tuple, set, deque)):
            if not isinstance(value, tuple):
                self._contents.append((value, _items(value)))
            for item in list(value.values() if isinstance(value, dict) else value) if depth else ():
                self._add(item, depth - 1)
        elif type(attributes := getattr(value, "__dict__", None)) is dict:
            self._add(attributes, depth)

    def _add_tensor(self, tensor: Tensor, held: bool) -> None:
        if not torch_api.has_storage(tensor):
            return
        # No kernel overwrites a weight, but some add to its gradient themselves.
        if not isinstance(tensor, nn.Parameter):
            self._values.append(_Values(tensor))
        if held:
            grad = tensor.grad if tensor.is_leaf else None
            self._tensors.append((tensor, tensor.detach(), grad))
            for other in (grad, *vars(tensor).values()):
                if isinstance(other, Tensor) and other.shape == tensor.shape:
                    self._add(other, 0)

    def restore(self) -> bool:
        """Returns whether the numbers of some tensor had changed."""
        changed = [values.restore() for values in self._values]
        for tensor, alias, grad in self._tensors:
            if (tensor.data_ptr(), tensor.shape) != (alias.data_ptr(), alias.shape):
                tensor.data = alias
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        for container, items in self._contents:
            found = _items(container)
            if len(found) != len(items) or not all(map(operator.is_, found, items)):
                _refill(container, items)
        for generator, state in self._streams:
            generator.set_state(state)
        return any(changed)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
