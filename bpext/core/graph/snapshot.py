"""Remember tensors and the attributes of a Function's `ctx`, and put both back in place."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.utils.generators import rewinder

CONTAINERS = (dict, list, tuple, set, deque)
#: Stands for contents that lie deeper than references are followed.
BEYOND_REACH = object()


def reachable(value: object, depth: int = 4, seen: set[int] | None = None) -> Iterator[object]:
    """Yield `value`, its items or attributes, theirs, and so on.

    A module's tables and children count as the module itself. The limit on `depth` keeps the walk
    out of a whole trainer and its data.
    """
    yield value
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, (Tensor, type, ModuleType, FunctionType)):
        return
    if isinstance(value, CONTAINERS):
        seen.add(id(value))
        items = _items(value)
        if items and not depth:
            yield BEYOND_REACH
            return
        for item in items:
            yield from reachable(item, depth - 1, seen)
    elif type(attributes := getattr(value, "__dict__", None)) is dict:
        yield from reachable(attributes, 4 if isinstance(value, nn.Module) else depth, seen)


class _Memory:
    """The bytes and the version of a tensor. A kernel writes to memory without telling autograd."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, torch_api.version_of(tensor)
        self.storage, size = tensor.untyped_storage(), tensor.element_size()
        self.capacity, start = self.storage.nbytes(), int(tensor.storage_offset()) * size
        last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
        self.span = slice(start, start + (last + 1) * size)
        self.copy = self._bytes().clone()

    def _bytes(self) -> Tensor:
        whole = torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)
        return whole[self.span]

    def restore(self) -> bool:
        """Put the bytes and the version back, and tell whether the bytes had changed."""
        if self.storage.nbytes() < self.capacity:
            self.storage.resize_(self.capacity)
        # Memory that is untouched may be read-only.
        if changed := not torch.equal(memory := self._bytes(), self.copy):
            memory.copy_(self.copy)
        if torch_api.version_of(self.tensor) != self.version:
            torch_api.set_version(self.tensor, self.version)
        return changed


class Snapshot:
    """The state of some saved tensors, and of all that some attributes refer to.

    It holds the saved tensors without their history, so that a node can keep it.
    """

    def __init__(self, saved: Iterable[Tensor | None] = (), attributes: object = None) -> None:
        self._memories: list[_Memory] = []
        self._bindings: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        self._rewinders: list[Callable[[], object]] = []
        tensors = [x if x.grad_fn is None else x.detach() for x in saved if x is not None]
        for value in (*tensors, *reachable(attributes)):
            if isinstance(value, Tensor):
                self._add_held(value)
            elif isinstance(value, CONTAINERS) and not isinstance(value, tuple):
                self._contents.append((value, _items(value)))
            else:
                self.add_generator(value)

    @property
    def tensors(self) -> list[Tensor]:
        return [memory.tensor for memory in self._memories]

    @property
    def touched(self) -> list[Tensor]:
        """All that `restore` may change: also weights, which get their memory and `.grad` back."""
        tensors = *self.tensors, *(tensor for tensor, _, _ in self._bindings)
        return list({id(tensor): tensor for tensor in tensors}.values())

    def has_parameter_with_new_grad(self) -> bool:
        """Tell whether the `.grad` of one was replaced, or is among the remembered numbers."""
        written = set(map(id, self.tensors))
        return any(
            isinstance(tensor, nn.Parameter)
            and tensor.grad is not None
            and (tensor.grad is not grad or id(grad) in written)
            for tensor, _, grad in self._bindings
        )

    def _add_held(self, tensor: Tensor) -> None:
        self.add_binding(tensor)
        # No kernel overwrites a weight, but some add to its gradient, or to a buffer beside that.
        if not isinstance(tensor, nn.Parameter):
            self.add_memory(tensor)
        for other in (tensor.grad if tensor.is_leaf else None, *vars(tensor).values()):
            if isinstance(other, Tensor) and other.shape == tensor.shape:
                self.add_memory(other)

    def add_memory(self, tensor: Tensor) -> None:
        """Remember the numbers of a tensor."""
        if torch_api.has_storage(tensor):
            self._memories.append(_Memory(tensor))

    def add_binding(self, tensor: Tensor) -> None:
        """Remember which memory a tensor shows, and which `.grad` it has."""
        if torch_api.storage_id(tensor) is not None:
            grad = tensor.grad if tensor.is_leaf else None
            self._bindings.append((tensor, tensor.detach(), grad))

    def add_generator(self, value: object) -> None:
        """Remember the state of a random generator. Anything else is ignored."""
        if (rewind := rewinder(value)) is not None:
            self._rewinders.append(rewind)

    def restore(self) -> bool:
        """Put everything back, and tell whether the numbers of a tensor had changed."""
        # What was remembered twice is to end in its earlier state.
        changed = [memory.restore() for memory in reversed(self._memories)]
        for tensor, alias, grad in reversed(self._bindings):
            if _place(tensor) != _place(alias):
                tensor.data = alias
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        for container, items in self._contents:
            found = _items(container)
            if len(found) != len(items) or not all(map(operator.is_, found, items)):
                _refill(container, items)
        for rewind in reversed(self._rewinders):
            rewind()
        return any(changed)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return torch_api.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
