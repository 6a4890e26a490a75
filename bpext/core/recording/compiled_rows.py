"""Learn whether a compiled model picks or folds the rows that it returns.

The first call of each signature is watched. Python's own operations between the graphs are seen as
they run, and each graph runs once more without data. Later calls are not watched, so the answer
has to hold whatever values an index has then.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from bpext.core import torch_api
from bpext.core.recording import records
from bpext.core.recording.watching import options_of
from bpext.core.torch_api import Schema
from bpext.core.watch.picks import SELECTION, Picks
from bpext.core.watch.tape import Tape

_COPY = Schema("clone", ("self",))
#: For each signature of a model, the numbers of the outputs that have picked or folded rows.
_known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, set[int]]] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    #: The watch over the compiled call that is running.
    watch: RowWatch | None = None


thread = _Thread()


class RowWatch:
    """Finds out about one call of `module`, whose samples lie along `axis` of the `batch`."""

    def __init__(
        self, module: nn.Module, batch: Sequence[Tensor], axis: int, args: Any, kwargs: Any
    ) -> None:
        if thread.watch is not None:  # An interrupt has left it running.
            thread.watch.finish([])
        self.module, self.axis, thread.watch = module, axis, self
        # A length of one hides a fold.
        ones = tuple([size == 1 for x in batch for size in x.shape])
        self._signature = module.training, axis, ones, options_of(args, kwargs)
        self._known = _known.setdefault(module, {})
        self.picks: Picks | None = None
        if batch and self._signature not in self._known:
            self.picks, self._at_end = Picks(Tape(batch)), ExitStack()
            self._at_end.enter_context(torch_api.undoing_duplicates())
        see_graphs()

    def finish(self, outputs: Sequence[Tensor]) -> set[int]:
        """Return the numbers of the outputs whose rows were picked or folded."""
        thread.watch = None
        if self.picks is not None:
            self.picks.mode.stop()
            self._at_end.close()
            if outputs:
                self._known[self._signature] = self.picks.among(outputs, self.axis)
        return self._known.get(self._signature, set())


def see_graphs() -> None:
    """Let watches follow the graphs that are compiled during a model's call from now on."""
    if "torch._dynamo" in sys.modules:
        torch_api.wrap_compiled_graphs(_wrapped)


def _wrapped(graph: fx.GraphModule, program: Callable[..., Any]) -> Callable[..., Any]:
    is_in_a_call = thread.watch is not None or records.thread.open_calls
    return functools.partial(_run, graph, program) if is_in_a_call else program


def _run(graph: fx.GraphModule, program: Callable[..., Any], *arguments: Any) -> Any:
    """Run a compiled graph, and show the watch what it does to its arguments."""
    picks = None if thread.watch is None else thread.watch.picks
    if picks is None and (calls := records.thread.open_calls):
        picks = calls[0].model_call.watch.at_a_graph()
    if picks is None or not picks.mode.stop():
        return program(*arguments)
    try:
        results = program(*arguments)
        with torch_api.without_modes():
            _follow(picks.tape, graph, arguments, results)
        return results
    finally:
        picks.mode.start(stays_compiled=True)


class Rehearsal(fx.Interpreter):
    """Runs a graph without data. It goes on after a failure, so that blocks like autocast's end."""

    has_failed = False

    def run_node(self, n: fx.Node) -> Any:
        try:
            return super().run_node(n)
        except Exception:
            self.has_failed = True
            return NotImplemented


def _follow(tape: Tape, graph: fx.GraphModule, arguments: Sequence[Any], results: Any) -> None:
    plain = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
    # An idle step must never fail for this. An operation that needs its data hides the samples.
    with suppress(Exception), torch.no_grad(), torch_api.without_data(plain) as twins:
        for twin, x in zip(twins, arguments):
            tape.derive(_COPY, twin, [x])
        with torch_api.Observer(tape.observe):
            shapes = Rehearsal(graph).run(*twins)
        for x, twin in zip(results, shapes):
            tape.derive(_COPY, x, [twin])
    for x, node in zip(results, list(graph.graph.nodes)[-1].args[0]):
        if torch_api.is_sized_by_data(torch_api.traced_value(node)):
            tape.derive(SELECTION, x, arguments)
