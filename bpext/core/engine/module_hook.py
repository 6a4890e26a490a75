"""Call `extension_hook` for each module, once its results are final."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container

from torch import nn

from bpext.core.graph.operations import Operation
from bpext.core.recording.binding import Binding, bound
from bpext.core.recording.calls import Call
from bpext.core.recording.models import Models
from bpext.core.recording.records import is_plain_container


class ModuleHook:
    """Waits, for each module, for its calls to be reached and its parameters to be settled.

    The parameters of descendants count too, so that a container comes after its children.
    """

    def __init__(
        self,
        hook: Callable[[nn.Module], None],
        models: Models,
        executed: Container[Operation],
        leaves: Collection[Operation],
    ) -> None:
        self.hook = hook
        self.first_calls: dict[nn.Module, Call] = {}
        self._awaited: dict[nn.Module, set[Operation]] = {}
        graph = self.graph = models.graph
        for call, outputs in graph.calls.items():
            reached = {out.edge.op for out in outputs.values() if out.edge.op in executed}
            if reached and not is_plain_container(call.module):
                self.first_calls.setdefault(call.module, call)
                self._awaited.setdefault(call.module, set()).update(reached)
        self.steps = set().union(*self._awaited.values())
        found = ((p, graph.leaf_of(p)) for root in models.roots for p in root.parameters())
        by_id = {id(p): leaf for p, leaf in found if leaf is not None and leaf in leaves}
        for module in models.module_names:
            if any(id(p) in by_id for p in module.parameters(recurse=False)):
                self._awaited.setdefault(module, set())
        self._waiters: dict[Operation, list[nn.Module]] = {}
        for module, awaited in self._awaited.items():
            awaited.update(by_id[id(p)] for p in module.parameters() if id(p) in by_id)
            for op in awaited:
                self._waiters.setdefault(op, []).append(module)
        self._ready: list[nn.Module] = []

    def done(self, op: Operation) -> None:
        """Note that a call's output was reached, or that a leaf's results are final."""
        for module in self._waiters.pop(op, ()):
            self._awaited[module].discard(op)
            if not self._awaited[module]:
                del self._awaited[module]
                self._ready.append(module)

    def fire(self) -> None:
        """Call the hook for the modules that are ready, each showing its first call."""
        ready, self._ready = self._ready, []
        for module in sorted(ready, key=lambda module: sum(1 for _ in module.modules())):
            call = self.first_calls.get(module)
            if call is None:
                self.hook(module)
                continue
            with bound(Binding(call.record, (self.graph, call), is_late=True)):
                self.hook(module)

    def finish(self) -> None:
        """Call the hook for the modules that still wait when the pass ends."""
        for op in list(self._waiters):
            self.done(op)
        self.fire()
