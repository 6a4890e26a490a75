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
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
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
from bpext.utils.reachable import reachable

_COPY = Schema("clone", ("self",))
#: The numbers of the outputs that have picked or folded rows, and of those that are learned.
Rows = tuple[set[int], set[int]]
_NO_ROWS: Rows = set(), set()
_known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Rows]] = weakref.WeakKeyDictionary()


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
            self.learned: list[Tensor] = []
            self._at_end.enter_context(torch_api.undoing_duplicates())
        see_graphs()

    def finish(self, outputs: Sequence[Tensor]) -> Rows:
        thread.watch = None
        if self.picks is not None:
            self.picks.mode.stop()
            self._at_end.close()
            if outputs:
                learned = {n for n, x in enumerate(outputs) if id(x) in map(id, self.learned)}
                self._known[self._signature] = self.picks.among(outputs, self.axis), learned
        return self._known.get(self._signature, _NO_ROWS)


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
        if thread.watch is not None and thread.watch.picks is picks:
            thread.watch.learned += _learned(picks.tape, graph, arguments, results)
        return results
    finally:
        picks.mode.start(stays_compiled=True)


def _learned(tape: Tape, graph: fx.GraphModule, arguments: Any, results: Any) -> list[Tensor]:
    given = zip(graph.graph.find_nodes(op="placeholder"), arguments)
    inputs = [node for node, x in given if isinstance(x, nn.Parameter) and tape.among_inputs(x)]
    ends = list(graph.graph.nodes)[-1].args[0]
    return [x for x, node in zip(results, ends) if is_learned(node, inputs)]


def is_learned(node: fx.Node, inputs: Container[fx.Node]) -> bool:
    """Tell whether a traced tensor is computed from parameters, and has only their axes."""

    def sizes(x: fx.Node) -> Counter[int]:
        shape = getattr(torch_api.traced_value(x), "shape", ())
        return Counter(size for size in map(torch_api.hint, shape) if size != 1)

    return isinstance(node, fx.Node) and all(
        sizes(x) <= sum(map(sizes, x.all_input_nodes), Counter())
        if x.all_input_nodes
        else x not in inputs and isinstance(torch_api.traced_value(x), nn.Parameter)
        for x in reachable([node], lambda x: x.all_input_nodes)
    )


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
