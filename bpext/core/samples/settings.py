"""The plain Python values that may switch what a model does: flags, counts, names and functions."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from bpext.core.recording.records import OriginRecord, Tree, is_stock, values_in

_PLAIN = frozenset([bool, int, str, type(None), FunctionType])
#: The way to a value: a weak reference to a function or a module, and then keys for `_part`.
_Path = tuple[Any, ...]
#: Far enough for `self.config.head["picks"]`.
_DEPTH = 3
_MISSING = object()


class Settings:
    """Those among a call's arguments and the model's attributes, and all that its code names."""

    def __init__(self, record: OriginRecord) -> None:
        self._paths = list(_paths(_tree(record).modules))
        self._values = self._read(record)

    def hold_for(self, record: OriginRecord) -> bool:
        return self._read(record) == self._values

    def _read(self, record: OriginRecord) -> list[Any]:
        arguments = record.arguments()
        values = values_in([*_tree(record).states, arguments and arguments.values])
        values += map(_at, self._paths)
        return [id(x) if type(x) is FunctionType else x for x in values if type(x) in _PLAIN]


def _tree(record: OriginRecord) -> Tree:
    module: Any = record.module()
    return Tree([module])


def _part(value: Any, key: str | int) -> Any:
    """An item, an attribute, or a function's global or closure variable. No property is run."""
    if type(value) is FunctionType:
        with suppress(ValueError, IndexError):  # The cell is empty, or the function another.
            if isinstance(key, int):
                return (value.__closure__ or ())[key].cell_contents
            return value.__globals__.get(key, _MISSING)
    if issubclass(type(value), dict):
        return dict.get(value, key, _MISSING)
    if type(value) in (list, tuple):
        return value[key] if isinstance(key, int) and key < len(value) else _MISSING
    tables = (getattr(x, "__dict__", {}) for x in (value, *type(value).__mro__))
    return next((table[key] for table in tables if key in table), _MISSING)


def _at(path: _Path) -> Any:
    value = path[0]()
    for key in path[1:]:
        value = _part(value, key)
    return value


def _paths(modules: list[nn.Module]) -> Iterator[_Path]:
    """From each `forward` on to the functions that it names, but not into installed libraries."""
    unseen = [(x, _part(x, "forward")) for x in modules[::-1] if not is_stock(type(x))]
    seen: set[Any] = set()
    while unseen:
        module, function = unseen.pop()
        function = getattr(function, "__func__", function)
        if type(function) is not FunctionType or (type(module), function) in seen:
            continue
        if seen and "-packages" in function.__code__.co_filename:
            continue
        seen.add((type(module), function))
        own_globals, names = names_in(code := function.__code__)
        keys = [*names, *(x for x in code.co_consts if type(x) in (str, int))]
        cells = range(len(code.co_freevars))
        level: list[_Path] = [(weakref.ref(function), key) for key in (*own_globals, *cells)]
        level += [(weakref.ref(module), name) for name in names]
        for _ in range(_DEPTH):
            found = [(path, _at(path)) for path in level]
            found = [(path, x) for path, x in found if x is not _MISSING and not _is_torchs(x)]
            unseen += [(module, x) for _, x in found]
            yield from (path for path, x in found if _is_switch(path, x))
            level = [(*path, key) for path, x in found if type(x) not in _PLAIN for key in keys]


def _is_switch(path: _Path, value: Any) -> bool:
    """The modules' own attributes are read all at once."""
    is_own = isinstance(path[0](), nn.Module) and len(path) == 2
    return type(value) in _PLAIN and not (is_own and path[1] in vars(path[0]()))


def _is_torchs(value: Any) -> bool:
    is_named = isinstance(value, (type, FunctionType))
    home = vars(value).get("__name__") if isinstance(value, ModuleType) else None
    home = home or (value if is_named else type(value)).__module__
    return str(home).partition(".")[0] == "torch"


def names_in(code: Any) -> tuple[set[str], set[str]]:
    import dis

    found = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    inner = [names_in(x) for x in code.co_consts if isinstance(x, type(code))]
    return found.union(*(x[0] for x in inner)), set(code.co_names).union(*(x[1] for x in inner))
