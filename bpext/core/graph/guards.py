"""Keep a plan sound when it is used again, by noting all that its making has read.

While a plan is made, sizes are symbols. Whatever is computed from them, or asked about them,
becomes a fact. The plan holds for another step if that step's sizes satisfy the same facts, its
nodes have the same options, and what depends on values comes out as it did.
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


class Size:
    """A length of at least two, which acts like the integer that it is in the current step.

    It is no subclass of `int`, because Python would then read its value without telling.
    """

    __slots__ = ("guards", "tag", "value")

    def __init__(self, guards: Guards, number: int, value: int) -> None:
        self.guards, self.tag, self.value = guards, (number,), value

    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, True)
    __floordiv__, __rfloordiv__ = _method(operator.floordiv), _method(operator.floordiv, True)
    __lt__, __gt__ = _method(operator.lt), _method(operator.lt, True)
    __le__, __ge__ = _method(operator.le), _method(operator.le, True)
    __eq__, __pow__ = _method(operator.eq), _method(operator.pow)

    def __index__(self) -> int:
        """The plan then holds for this value alone."""
        self.guards.apply(operator.eq, self, self.value)
        return self.value

    def __hash__(self) -> int:
        self.guards.tell_apart(self)
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def with_sizes(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change each symbol, each entry of a `torch.Size`, and what a `resized` method offers."""
    kind = type(value)
    if kind is Size:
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


def _value_of(size: Any) -> int:
    value: int = size.value if type(size) is Size else size
    return value


def _tag_of(size: Any) -> Hashable:
    tag: Hashable = size.tag if type(size) is Size else size
    return tag


def now(value: T) -> T:
    """A part of a plan, with the sizes of the current step."""
    found: T = with_sizes(value, _value_of)
    return found


def _taken_apart(value: Any) -> tuple[Any, list[int]]:
    sizes: list[int] = []
    return with_sizes(value, sizes.append), sizes


def _fits(expected: Any, found: int) -> bool:
    """Compare with a symbol, which takes the value if it has none yet."""
    if type(expected) is not Size:
        return bool(expected == found)
    expected.value = expected.value or found
    return expected.value == found and found > 1


@dataclass
class _Observation:
    """A call on live values. `skeleton` is its result apart from the `sizes`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    skeleton: Any
    sizes: list[Any]
    last: tuple[tuple[Any, ...], Any]

    def holds(self, resized: bool) -> bool:
        arguments = now(self.arguments) if resized else self.last[0]
        found = self.function(*arguments)
        if not resized:
            return bool(found == self.last[1])
        self.last = arguments, found
        skeleton, sizes = _taken_apart(found)
        return skeleton == self.skeleton and all(map(_fits, self.sizes, sizes))


class Guards:
    """What the plans of one graph have read. Nodes are known by their place in a list.

    Attributes:
        recording: A plan is being made.
        reusable: No plan has read a value that cannot be checked, or that has changed.
    """

    def __init__(self) -> None:
        self.recording, self.reusable = False, True
        self.sizes: list[Size] = []
        self._by_value: dict[int, Size] = {}
        self._hashed: dict[Hashable, Size] = {}
        self._known: dict[Hashable, Any] = {}
        self._facts: list[Any] = []
        self._observations: list[_Observation] = []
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
            self._by_value = {size.value: size for size in self.sizes}
        try:
            yield
        finally:
            self.recording = before

    def _symbol(self, value: int) -> Any:
        """Equal sizes share a symbol. 0 and 1 behave like no other, and stand for themselves."""
        if type(value) is not int or value < 2:
            return value
        size = self._by_value.get(value)
        if size is None:
            size = self._by_value[value] = Size(self, len(self.sizes), value)
            self.sizes.append(size)
        return size

    def apply(self, function: Callable[[int, int], Any], first: Any, second: Any) -> Any:
        if not self.recording:
            return function(_value_of(first), _value_of(second))
        key = (
            function,
            first.tag if type(first) is Size else first,
            second.tag if type(second) is Size else second,
        )
        result = self._known.get(key)
        if result is None:
            result = self._known[key] = self._symbol(function(_value_of(first), _value_of(second)))
            self._facts.append((function, first, second, result))
        return result

    def tell_apart(self, size: Size) -> None:
        """A set finds two keys to be different without comparing them."""
        if self.recording and size.tag not in self._hashed:
            for other in self._hashed.values():
                self.apply(operator.eq, size, other)
            self._hashed[size.tag] = size

    def shapes(self, place: int, node: torch_api.Node) -> list[tuple[Any, ...]]:
        """Those of a node's outputs, as symbols. It guards their dtypes; the key has a leaf's."""
        counts, shapes, dtypes = torch_api.outputs_of([node])
        self._places.append(place)
        self._counts += counts
        self._shapes += shapes
        self._dtypes += dtypes
        found = []
        for shape in shapes:
            found.append(tuple(map(self._symbol, shape)))
            number = self._known.setdefault(
                tuple(map(_tag_of, found[-1])), len(self._symbolic_shapes)
            )
            if number == len(self._symbolic_shapes):
                self._symbolic_shapes.append(found[-1])
            self._shape_numbers.append(number)
        return found

    def read(self, place: int, node: torch_api.Node, reader: Callable[[Any], T]) -> T:
        """A property of a node, which has to stay as it is."""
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
        if not self.recording:
            return function(*now(arguments))
        key = function, with_sizes(arguments, _tag_of)
        if key not in self._known:
            given = now(arguments)
            self.recording = False
            try:
                found = function(*given)
            finally:
                self.recording = True
            skeleton, sizes = _taken_apart(found)
            symbols = list(map(self._symbol, sizes))
            observation = _Observation(function, arguments, skeleton, symbols, (given, found))
            self._observations.append(observation)
            self._facts.append(observation)
            self._known[key] = with_sizes(found, self._symbol)
        result: T = self._known[key]
        return result

    def hold_for(self, nodes: Sequence[torch_api.Node]) -> bool:
        """Check a step whose graph has the same wiring, and give the symbols its sizes."""
        if [reader(nodes[place]) for place, reader in self._reads] != self._values_read:
            return False
        counts, shapes, dtypes = torch_api.outputs_of(map(nodes.__getitem__, self._places))
        if counts != self._counts or dtypes != self._dtypes:
            return False
        if shapes == self._shapes:
            self.reusable = all(one.holds(resized=False) for one in self._observations)
            return self.reusable
        self._shapes = []
        for size in self.sizes:
            size.value = 0
        for number, shape in set(zip(self._shape_numbers, map(tuple, shapes))):
            symbols = self._symbolic_shapes[number]
            if len(symbols) != len(shape) or not all(map(_fits, symbols, shape)):
                return False
        if not all(map(self._holds, self._facts)):
            return False
        self._shapes = shapes
        return True

    def _holds(self, fact: Any) -> bool:
        if type(fact) is _Observation:
            self.reusable = fact.holds(resized=True)
            return self.reusable
        function, first, second, result = fact
        return _fits(result, function(_value_of(first), _value_of(second)))

    def abandon(self) -> None:
        """Give up reuse, and with it every reference to the graph."""
        self.reusable = False
        for table in (self._known, self._facts, self._observations):
            table.clear()
