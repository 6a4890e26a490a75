"""Keep a plan sound when it is used again, by noting all that its making has read.

While a plan is made, sizes are symbols, and so are the owners that were read off indices. Whatever
is computed from them, or asked about them, becomes a fact. The plan holds for another step if that
step satisfies the same facts, its nodes have the same options, and whatever else depends on values
comes out as it did.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from bpext.core import torch_api

T = TypeVar("T")


def _method(function: Callable[[int, int], Any], mirrored: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) is not Size and not isinstance(other, int):
            return NotImplemented
        return self.guards.apply(function, *((other, self) if mirrored else (self, other)))

    return method


class Symbol:
    """Acts like the `value` that it has in the current step.

    It is no subclass of that value's type, because Python would then read it without telling.
    """

    __slots__ = ("guards", "kin", "tag", "value")

    def __init__(self, guards: Guards, number: int, value: Any, kin: Hashable) -> None:
        self.guards, self.tag, self.value, self.kin = guards, (number, ...), value, kin

    def __repr__(self) -> str:
        return repr(self.value)


def pinned(symbol: Any) -> Any:
    """Return a symbol's value, to which the plan is then tied, and anything else as it is."""
    if not isinstance(symbol, Symbol):
        return symbol
    if symbol.guards.recording:
        symbol.guards.apply(operator.eq, symbol, symbol.value)
    return symbol.value


class Size(Symbol):
    """A length of at least two."""

    __slots__ = ()
    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, True)
    __floordiv__, __rfloordiv__ = _method(operator.floordiv), _method(operator.floordiv, True)
    __lt__, __gt__ = _method(operator.lt), _method(operator.lt, True)
    __le__, __ge__ = _method(operator.le), _method(operator.le, True)
    __eq__, __pow__ = _method(operator.eq), _method(operator.pow)
    __index__ = pinned

    def __hash__(self) -> int:
        self.guards.tell_apart(self)
        return hash(self.value)


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *arguments: function(pinned(self), *arguments)


class Entries(Symbol):
    """A tuple of integers. Only `ask`, `Guards.derive` and comparing leave a plan free of them."""

    __slots__ = ()
    __len__, __iter__ = _pinning(len), _pinning(iter)
    __hash__, __getitem__ = _pinning(hash), _pinning(operator.getitem)
    count, index = _pinning(tuple.count), _pinning(tuple.index)

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, tuple | Entries):
            return NotImplemented
        return self.guards.apply(operator.eq, self, other)

    def __bool__(self) -> bool:
        return ask(operator.ne, self, ())


def ask(question: Callable[[Any, Any], T], entries: Any, other: Any = None) -> T:
    """Call `question(entries, other)`. The plan holds for all entries that give that answer."""
    if type(entries) is not Entries:
        return question(entries, other)
    answer: T = entries.guards.apply(question, entries, other)
    return answer


def with_sizes(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change each symbol, each entry of a `torch.Size`, and what a `resized` method offers."""
    kind = type(value)
    if kind is Size or kind is Entries:
        return change(value)
    if kind is torch.Size:
        return tuple(map(change, value))
    if kind is dict:
        return {key: with_sizes(item, change) for key, item in value.items()}
    if not isinstance(value, (tuple, list)):
        return value
    if hasattr(kind, "resized"):
        return kind.resized(value, change)
    items = [with_sizes(item, change) for item in value]
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _value_of(symbol: Any) -> Any:
    return symbol.value if isinstance(symbol, Symbol) else symbol


def _tag_of(symbol: Any) -> Hashable:
    tag: Hashable = symbol.tag if isinstance(symbol, Symbol) else symbol
    return tag


def now(value: T) -> T:
    """Give a part of a plan the sizes of the current step."""
    found: T = with_sizes(value, _value_of)
    return found


def _taken_apart(value: Any) -> tuple[Any, list[Any]]:
    parts: list[Any] = []

    def take(part: Any) -> Any:
        parts.append(part)
        return ...  # Unlike `None`, this stands for no absent part.

    return with_sizes(value, take), parts


def _fits(expected: Any, found: Any) -> bool:
    """Compare with a symbol, which takes the value if it has none yet."""
    if not isinstance(expected, Symbol):
        return bool(expected == found)
    if expected.value is None:
        expected.value = found
    return bool(expected.value == found) and (type(expected) is Entries or found > 1)


@dataclass(eq=False)
class _Call:
    """A call that each step repeats. `skeleton` is its result apart from the `symbols`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    skeleton: Any
    symbols: list[Any]
    last: tuple[tuple[Any, ...], Any]

    def is_unchanged(self) -> bool:
        given, before = self.last
        self.last = given, self.function(*given)
        return bool(self.last[1] == before)

    def holds(self, is_current: bool) -> bool:
        """Check the call for this step. With `is_current`, equal arguments keep their result."""
        given = now(self.arguments)
        if not (is_current and given == self.last[0]):
            self.last = given, self.function(*given)
        skeleton, parts = _taken_apart(self.last[1])
        return skeleton == self.skeleton and all(map(_fits, self.symbols, parts))


class Guards:
    """What the plans of one graph have read. Nodes are known by their place in a list.

    Args:
        earlier: Those of graphs with the same wiring, which this step did not fit. Sizes that had
            different symbols in one of them get different ones here, even where they are equal.

    Attributes:
        recording: A plan is being made.
        reusable: No plan has read a value that cannot be checked, or that has changed.
    """

    def __init__(self, earlier: Sequence[Guards] = ()) -> None:
        self.recording, self.reusable = False, True
        self.symbols: list[Symbol] = []
        #: The symbols have the values of a step that fits.
        self._has_held = True
        self._by_value: dict[Hashable, Symbol] = {}
        self._earlier = [guards._tags for guards in earlier]
        #: Those of the sizes of each output that was looked at, by its node's place and its slot.
        self._tags: dict[tuple[int, int], tuple[Hashable, ...]] = {}
        self._hashed: dict[Hashable, Size] = {}
        self._known: dict[Hashable, Any] = {}
        self._facts: list[Any] = []
        self._observations: list[_Call] = []
        self._reads: list[tuple[int, Callable[[Any], Any]]] = []
        self._values_read: list[Any] = []
        # For the nodes whose outputs were looked at: how many each has, and then for each output.
        self._places: list[int] = []
        self._counts: list[int] = []
        self._dtypes: list[torch.dtype] = []
        self._shapes: list[Sequence[int]] = []
        self._shape_numbers: list[int] = []
        self._symbolic_shapes: list[tuple[Any, ...]] = []

    @contextmanager
    def record(self, recording: bool = True) -> Iterator[None]:
        before, self.recording = self.recording, recording
        if recording and not before:
            self._by_value = {(one.value, one.kin): one for one in self.symbols}
        try:
            yield
        finally:
            self.recording = before

    def _symbol(self, value: Any, kin: Hashable = ()) -> Any:
        """Return the symbol of a value. 0 and 1 behave like no other, and stand for themselves."""
        if not (value > 1 if type(value) is int else isinstance(value, tuple)):
            return value
        symbol = self._by_value.get((value, kin))
        if symbol is None:
            kind = Size if type(value) is int else Entries
            symbol = self._by_value[value, kin] = kind(self, len(self.symbols), value, kin)
            self.symbols.append(symbol)
        return symbol

    def apply(self, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        if not self.recording:
            return function(_value_of(first), _value_of(second))
        key = function, _tag_of(first), _tag_of(second)
        result = self._known.get(key)
        if result is None:
            result = self._known[key] = self._symbol(function(_value_of(first), _value_of(second)))
            self._facts.append((function, first, second, result))
        return result

    def tell_apart(self, size: Size) -> None:
        """Compare a size with all hashed ones, since a set tells keys apart without comparing."""
        if self.recording and size.tag not in self._hashed:
            for other in self._hashed.values():
                self.apply(operator.eq, size, other)
            self._hashed[size.tag] = size

    def shapes(self, place: int, node: torch_api.Node) -> list[tuple[Any, ...]]:
        """Return the shapes of a node's outputs as symbols, and guard their dtypes too."""
        counts, shapes, dtypes = torch_api.outputs_of([node])
        self._places.append(place)
        self._counts += counts
        self._shapes += shapes
        self._dtypes += dtypes
        found = []
        for slot, shape in enumerate(shapes):
            before = [tags.get((place, slot), ()) for tags in self._earlier]
            kins = [tuple([x[axis : axis + 1] for x in before]) for axis in range(len(shape))]
            found.append(tuple(map(self._symbol, shape, kins)))
            tags = self._tags[place, slot] = tuple(map(_tag_of, found[-1]))
            number = self._known.setdefault(tags, len(self._symbolic_shapes))
            if number == len(self._symbolic_shapes):
                self._symbolic_shapes.append(found[-1])
            self._shape_numbers.append(number)
        return found

    def read(self, place: int, node: torch_api.Node, reader: Callable[[Any], T]) -> T:
        """Read a property of a node, which has to stay as it is."""
        value = reader(node)
        if self.recording and (reader, place) not in self._known:
            self._known[reader, place] = True
            self._reads.append((place, reader))
            self._values_read.append(value)
        return value

    def observe(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Call a function that looks at live values. It is called again on every step.

        It gets plain integers, and may return sizes in the ways that `with_sizes` finds them.
        """
        return self._call(function, arguments, self._observations)

    def derive(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Call a function of its arguments alone. It is called again when those change."""
        return self._call(function, arguments, [])

    def _call(self, function: Callable[..., T], arguments: Any, repeated: list[_Call]) -> T:
        if not self.recording:
            return function(*now(arguments))
        key = function, with_sizes(arguments, _tag_of)
        if key not in self._known:
            given = now(arguments)
            with self.record(False):
                found = function(*given)
            skeleton, parts = _taken_apart(found)
            call = _Call(function, arguments, skeleton, [*map(self._symbol, parts)], (given, found))
            repeated.append(call)
            self._facts.append(call)
            self._known[key] = with_sizes(found, self._symbol)
        result: T = self._known[key]
        return result

    def hold_for(self, nodes: Sequence[torch_api.Node]) -> bool:
        """Check a step whose graph has the same wiring, and give the symbols its values."""
        if [reader(nodes[place]) for place, reader in self._reads] != self._values_read:
            return False
        counts, shapes, dtypes = torch_api.outputs_of(map(nodes.__getitem__, self._places))
        if counts != self._counts or dtypes != self._dtypes:
            return False
        unseen = iter(self._observations)
        if self._has_held and shapes == self._shapes and all(map(_Call.is_unchanged, unseen)):
            return True
        self._has_held = False
        for symbol in self.symbols:
            symbol.value = None
        for number, shape in set(zip(self._shape_numbers, map(tuple, shapes))):
            symbols = self._symbolic_shapes[number]
            if len(symbols) != len(shape) or not all(map(_fits, symbols, shape)):
                return False
        stale = set(unseen)
        self._shapes, self._has_held = shapes, all(self._holds(x, stale) for x in self._facts)
        return self._has_held

    def _holds(self, fact: Any, stale: set[_Call]) -> bool:
        if type(fact) is _Call:
            self.reusable = fact.holds(is_current=fact not in stale)
            return self.reusable
        function, first, second, result = fact
        holds = _fits(result, function(_value_of(first), _value_of(second)))
        self.reusable = holds or type(first) is not Entries
        return holds

    def abandon(self) -> None:
        """Give up reuse, and with it every reference to the graph."""
        self.reusable = False
        for table in (self._known, self._facts, self._observations):
            table.clear()
