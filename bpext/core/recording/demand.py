"""Which calls keep their arguments: those of the modules that a rule or a hook has asked for."""

from __future__ import annotations

import weakref
from collections import Counter

from torch import nn

#: The `id` of each class and of each module that was asked for, with the number of askers.
asked: Counter[int] = Counter()
#: The models whose calls keep nothing else: those that can be replayed, and those that a pass with
#: extensions has gone through.
trusted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: Those that can be replayed, so that their calls need not even refer to their tensors.
repeatable: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: Those whose calls keep their outputs with their arguments, since their state moves on too soon.
keeping_outputs: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def ask(subject: type[nn.Module] | nn.Module, asker: object | None = None) -> None:
    """Keep the arguments of a module, or of a class's modules, while `asker` or else it lives."""
    if asker is not None or id(subject) not in asked:
        asked[id(subject)] += 1
        weakref.finalize(subject if asker is None else asker, _withdraw, id(subject)).atexit = False


def _withdraw(identity: int) -> None:
    asked[identity] -= 1
    if not asked[identity]:
        del asked[identity]
