"""Remember tensors and the objects that hold them, and put both back in place."""

from __future__ import annotations

import dis
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.utils.generators import rewinder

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
        whole = torch.empty(0, dtype=torch.uint8, device=self.alias.device).set_(self.storage)
        return whole[self.span]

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
        self._undo: list[Callable[[], Any]] = []
        self._home: str | None = None
        self._seen: set[int] = set()
        for tensor in saved:
            if tensor is not None:
                self._add_tensor(tensor, held=tensor.grad_fn is None)
        self._add(attributes, depth)
        self._own = len(self._values)

    def add_reach(self, function: Any) -> None:
        """Also what a function names: its closure, its globals, and its module's other functions.

        The objects of other modules, such as a logger or a kernel's cache, are left alone.
        """
        function = inspect.unwrap(function)
        if type(function) is not FunctionType or str(function.__module__).startswith("torch."):
            return
        self._home = self._home or function.__module__
        if function.__module__ != self._home or id(function) in self._seen:
            return
        self._seen.add(id(function))
        (own_globals, names), table = names_in(function.__code__), function.__globals__
        places = [(table.__setitem__, name, table[name]) for name in own_globals & table.keys()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                places.append((cell.__setattr__, "cell_contents", cell.cell_contents))
        for put, name, value in places:
            if isinstance(value, type) and value.__module__ == self._home:
                own = vars(value).items()
                places += [(partial(setattr, value), *x) for x in own if _is_state(*x, names)]
            elif isinstance(value, (FunctionType, staticmethod)):
                self.add_reach(value)
            else:
                self._undo.append(partial(put, name, value))
                self._add(value, _DEPTH)

    @property
    def tensors(self) -> list[Tensor]:
        return [values.alias for values in self._values]

    def _add(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, (type, ModuleType, FunctionType)):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._add_tensor(value, held=True)
        elif (rewind := rewinder(value)) is not None:
            self._undo.append(rewind)
        elif isinstance(value, (dict, list, tuple, set, deque)):
            if not isinstance(value, tuple):
                self._contents.append((value, _items(value)))
            for item in list(value.values() if isinstance(value, dict) else value) if depth else ():
                self._add(item, depth - 1)
        elif type(attributes := getattr(value, "__dict__", None)) is dict:
            is_plain = isinstance(value, (nn.Module, SimpleNamespace))
            if is_plain or self._home in (None, type(value).__module__):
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
        """Returns whether the numbers of a saved tensor, or of an attribute, had changed."""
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
        for undo in self._undo:
            undo()
        return any(changed[: self._own])


@lru_cache(maxsize=256)
def names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Those of globals, and those of globals and attributes alike."""
    found = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    inner = [names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return found.union(*(x[0] for x in inner)), set(code.co_names).union(*(x[1] for x in inner))


def _is_state(name: str, value: Any, names: set[str]) -> bool:
    """Whether a function may change this attribute of a class, or what that refers to."""
    return name in names and not name.startswith("__") and not isinstance(value, (type, Enum))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
