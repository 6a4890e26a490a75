"""Keep graphs, with their plans, from one step to the next.

An unbound graph holds no tensor, node or module, and belongs to no model.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bpext.core.recording.calls import CallGraph
from bpext.core.recording.survey import Survey

#: Graphs of one key differ in an option, or in which of their sizes are equal or 1.
MOST_VARIANTS = 8
MOST_GRAPHS = 64
MOST_OPERATIONS = 100_000
#: Each new set of rules or of requested parameters adds plans to a graph.
MOST_PLANS = 64

#: By the hash of their key, which is long, and so is hashed only once in a step.
_graphs: OrderedDict[int, tuple[Hashable, list[CallGraph]]] = OrderedDict()
_lock = threading.Lock()


@contextmanager
def graph_for(survey: Survey, key: Hashable) -> Iterator[CallGraph]:
    """Lend out a graph that is bound to this step: one whose guards hold, or else a new one."""
    digest = hash(key)
    with _lock:
        kept, variants = _graphs.pop(digest, (key, []))
    if kept != key:
        kept, variants = key, []
    graph, earlier = None, variants[:]
    try:
        kept_graph = _take_fitting(variants, survey)
        graph = kept_graph or CallGraph(survey, earlier)
        yield graph
        if graph.guards.reusable and not graph.outlives_pass and len(graph.plans) <= MOST_PLANS:
            # A new one is often for sizes that collide, and the next step is an ordinary one.
            variants.insert(0 if kept_graph else 1, graph)
    finally:
        if graph is not None:
            graph.unbind()
        _give_back(digest, kept, variants)


def _take_fitting(variants: list[CallGraph], survey: Survey) -> CallGraph | None:
    """Remove the first variant whose guards hold from the list, and return it bound."""
    for graph in list(variants):
        fits = False
        graph.bind(survey)
        try:
            fits = graph.guards.hold_for(survey.scan.nodes)
        finally:
            if not fits:
                graph.unbind()
        # One that has met other values is unlikely to meet its own again.
        if fits or not graph.guards.reusable:
            variants.remove(graph)
        if fits:
            return graph
    return None


def _give_back(digest: int, key: Hashable, variants: list[CallGraph]) -> None:
    """Keep these graphs as the latest, and drop the oldest ones beyond the limits."""
    if not variants:
        return
    with _lock:
        _graphs[digest] = key, variants[:MOST_VARIANTS]
        sizes = [len(graph.operations) for _, group in _graphs.values() for graph in group]
        count, operations = len(sizes), sum(sizes)
        while count > 1 and (count > MOST_GRAPHS or operations > MOST_OPERATIONS):
            oldest = next(iter(_graphs))
            count, operations = count - 1, operations - len(_graphs[oldest][1].pop().operations)
            if not _graphs[oldest][1]:
                del _graphs[oldest]


def kept_graphs() -> list[CallGraph]:
    with _lock:
        return [graph for _, group in _graphs.values() for graph in group]


def clear() -> None:
    with _lock:
        _graphs.clear()
