"""Track the modules that a rule or a hook has asked for. Their calls hold all that it may read."""

from __future__ import annotations

import weakref
from collections import Counter

from torch import nn

from bpext.core.recording.records import is_stock


class Demand:
    """Lists modules and classes of module, each for as long as one of its askers lives.

    Attributes:
        counts: The number of askers, by the `id` of the module or class.
    """

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, subject: type[nn.Module] | nn.Module, asker: object | None = None) -> None:
        """Ask for a subject. Without an asker, that holds for as long as the subject lives."""
        if asker is not None or id(subject) not in self.counts:
            self.counts[id(subject)] += 1
            lifetime = subject if asker is None else asker
            weakref.finalize(lifetime, self._withdraw, id(subject)).atexit = False

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self.counts or id(type(module)) in self.counts

    def _withdraw(self, identity: int) -> None:
        self.counts[identity] -= 1
        if not self.counts[identity]:
            del self.counts[identity]


#: The modules whose calls hold their arguments.
arguments = Demand()
#: The modules whose calls also hold a copy of their output, which no change in place can reach.
outputs = Demand()
#: One entry for each open block that has an `extension_hook`, which may read any module.
hooks: list[object] = []


def for_rule(kind: type[nn.Module], rule: object) -> None:
    """Ask for all that a rule may read. A stock layer's output can be computed again."""
    arguments.add(kind, rule)
    if not is_stock(kind):
        outputs.add(kind, rule)
