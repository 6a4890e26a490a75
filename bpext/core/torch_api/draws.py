"""The random numbers that a compiled region draws again on a card, under a checkpoint.

PyTorch gives the backward graph generators of its own, which each run advances, and counts the
runs to keep them in step with those of the forward pass. A graph of ours takes their states
instead, and so may run any number of times.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from bpext.errors import UnsupportedError

_COUNTS = "backward_state_position", "pending_forwards", "saved_backward_tensor_states"


def _tracker(function: Any) -> Any:
    """Return what keeps a region's generators in step, or `None` if it has none."""
    if not getattr(function.metadata, "num_graphsafe_rng_states", 0):
        return None
    tracker = inspect.getclosurevars(function.backward).nonlocals.get("rng_state")
    if not all(hasattr(tracker, name) for name in (*_COUNTS, "bwd_rng_states")):
        raise UnsupportedError(
            "A compiled region repeats dropout or attention under a checkpoint, with generators "
            f"that bpext cannot rewind in torch {torch.__version__}. Set "
            "`torch._functorch.config.graphsafe_rng_functionalization = False` before compiling."
        )
    return tracker


def _generator_states(function: Any) -> list[Tensor]:
    tracker = _tracker(function)
    return [] if tracker is None else [x.get_state() for x in tracker.bwd_rng_states]


def _taking_states(function: Any, module: fx.GraphModule) -> fx.GraphModule:
    """Turn a backward graph's last arguments, the generators, into first ones, their states."""
    if not (states := _generator_states(function)):
        return module
    graph = fx.Graph()
    given = [graph.placeholder(f"bpext_state_{number}") for number in range(len(states))]
    for node, state in zip(given, states):
        node.meta["val"] = state
    copies = dict(zip(module.graph.find_nodes(op="placeholder")[-len(states) :], given))
    graph.output(graph.graph_copy(module.graph, copies))
    for first in given:
        for node in list(first.users):
            node.target, node.args = torch.ops.higher_order.run_with_rng_state, (first, *node.args)
            node.kwargs = {name: x for name, x in node.kwargs.items() if x is not first}
    return fx.GraphModule(module, graph)


def _take_states(function: Any, arguments: list[Any]) -> None:
    """Do that to the arguments of a run, which will then leave the generators where they are."""
    if states := _generator_states(function):
        arguments[:] = *states, *arguments[: -len(states)]
        # No run has this number, so each later one starts from the states of its forward pass.
        _tracker(function).backward_state_position = -1


@contextmanager
def _rewinding_draws(function: Any) -> Iterator[None]:
    """Span a run of a region's backward pass that is not to count."""
    if (tracker := _tracker(function)) is None:
        yield
        return
    counts = {name: copy.copy(getattr(tracker, name)) for name in _COUNTS}
    states = _generator_states(function)
    try:
        yield
    finally:
        vars(tracker).update(counts)
        for generator, state in zip(tracker.bwd_rng_states, states):
            generator.set_state(state)
