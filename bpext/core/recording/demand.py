"""Which modules a rule or a hook has asked for. Their calls hold all that it may read."""

from __future__ import annotations

import weakref
from collections import Counter

from torch import nn

#: The `id` of each class and of each module that was asked for, with the number of askers.
asked: Counter[int] = Counter()
#: The modules whose `output` has been read when nothing held it. They keep a copy of it.
copying: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: One entry for each open block that has an `extension_hook`, which may read any module.
hooks: list[object] = []


def ask(subject: type[nn.Module] | nn.Module, asker: object | None = None) -> None:
    """Hold the arguments of a module, or of a class's modules, while `asker` or else it lives."""
    if asker is not None or id(subject) not in asked:
        asked[id(subject)] += 1
        weakref.finalize(subject if asker is None else asker, _withdraw, id(subject)).atexit = False


def is_asked(module: nn.Module) -> bool:
    return id(module) in asked or id(type(module)) in asked


def _withdraw(identity: int) -> None:
    asked[identity] -= 1
    if not asked[identity]:
        del asked[identity]
