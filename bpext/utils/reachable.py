"""Search a graph of any sort."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """Return the starts, their neighbours, the neighbours of those, and so on."""
    found = set(starts)
    unseen = list(found)
    while unseen:
        for neighbour in neighbours(unseen.pop()):
            if neighbour not in found:
                found.add(neighbour)
                unseen.append(neighbour)
    return found
