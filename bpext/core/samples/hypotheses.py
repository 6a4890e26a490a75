"""Find the samples in data that a model computed from its input without autograd.

Each way in which such data could hold the samples is followed forwards. The right one keeps them
apart up to the last layer. If two ways do, the answer would be a guess, and there is none.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Sequence
from typing import Any

from bpext.core.graph import kinds
from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Graph, Operation, upstream
from bpext.core.recording.calls import Origin
from bpext.core.samples.following import Owned, follow, starts_here
from bpext.core.samples.layout import Layout

_MOST_TRIALS = 24


class Hypotheses:
    """The search among `ops`, which are in forward order.

    Attributes:
        ambiguous: Some data could hold the samples in more than one way.
    """

    def __init__(
        self, graph: Graph, ops: Sequence[Operation], samples: int, origin: Origin
    ) -> None:
        self.graph, self.ops, self.samples, self.axis = graph, ops, samples, origin.batch_dim
        #: The input has a second axis as long as the batch.
        self.square = any(shape.count(samples) > 1 for shape in origin.input_shapes)
        self.rank = max(map(len, origin.input_shapes), default=0)
        self.ambiguous = False

    def extend(self, owned: Owned, excluded: Collection[Operation]) -> Owned:
        """Add what can be told, apart from what was computed from `excluded` operations."""
        while trials := self._trials(owned, excluded):
            best = self._best(trials, owned)
            if best is None:
                self.ambiguous = True
                break
            owned = best
        return owned

    def _trials(self, owned: Owned, excluded: Collection[Operation]) -> list[Owned]:
        touched = {edge.op for edge in owned}
        settled = upstream(touched) | self.graph.leading_to({*touched, *excluded})
        starts = {
            op: layouts
            for op in self.ops
            if op not in settled and (layouts := self._candidates(op))
        }
        if self._may_loop_over_samples(starts):
            self.ambiguous = True
            return []
        # Calls of one layer on data of one shape, such as time steps, stand or fall together.
        alike: dict[tuple[Any, ...], list[Edge]] = {}
        for op, layouts in starts.items():
            weights = tuple(edge and (edge.op.rearranged_leaf or edge.op) for edge in op.inputs)
            for layout in layouts:
                alike.setdefault((layout, op.kind, op.shapes[0], weights), []).append(Edge(op, 0))
        return [
            follow(self.ops, owned | dict.fromkeys(edges, layout))
            for (layout, *_), edges in list(alike.items())[:_MOST_TRIALS]
        ]

    def _candidates(self, op: Operation) -> list[Layout]:
        # A folded axis may hold the samples at any of the places into which it is split again.
        splits = [r.shapes[0][:-1] for r, _ in self.graph.consumers[op] if r.kind in RESHAPES]
        runs = {math.prod(shape[start:]) for shape in splits for start in range(len(shape))}
        layouts = [
            Layout(self.samples, axis, inner)
            for axis, size in enumerate(op.shapes[0] if op.shapes else ())
            for inner in sorted({1, size // self.samples, *runs})
            if inner and size and size % (self.samples * inner) == 0
        ]
        return [layout for layout in layouts if starts_here(op, layout)]

    def _may_loop_over_samples(self, starts: Collection[Operation]) -> bool:
        """Whether one weight reads several pieces of data that may each be a part of the batch."""
        readers: dict[Operation, list[Operation]] = {}
        for op in starts:
            for edge in op.inputs:
                if edge is not None and (weight := edge.op.rearranged_leaf) is not None:
                    readers.setdefault(weight, []).append(op)

        def is_partial(op: Operation) -> bool:
            shape = op.shapes[0]
            return shape[0] != self.samples and math.prod(shape[:-1]) % self.samples**2 > 0

        def may_be_cropped(op: Operation) -> bool:
            """A time step of the batch has the shape of one sample that was cut to this length."""
            has_positions = self.rank > (1 if op.kind == "Embedding" else 2)
            return has_positions and op.shapes[0][:-1] == (self.samples,)

        groups = readers.values()
        if not self.square:
            return any(len(ops) == self.samples and all(map(may_be_cropped, ops)) for ops in groups)
        return any(
            len(ops) == self.samples or (len(ops) > 1 and any(map(is_partial, ops)))
            for ops in groups
        )

    def _best(self, trials: list[Owned], owned: Owned) -> Owned | None:
        layers = [
            Edge(op, 0)
            for op in self.ops
            if Edge(op, 0) not in owned
            and (op.kind in kinds.LAYERS or any(e and e.op.rearranged_leaf for e in op.inputs))
        ]

        def reach(edges: Container[Edge]) -> int:
            return max((i for i, edge in enumerate(layers) if edge in edges), default=-1)

        def plain_axes(trial: Owned) -> set[int]:
            new = trial.keys() - owned.keys()
            return {trial[edge].axis for edge in new if trial[edge].is_plain(edge.shape)}

        merits = [(reach(t), reach(self._unmixed(t)), bool(plain_axes(t))) for t in trials]
        highest = max(merits)
        best, *rivals = (trial for trial, own in zip(trials, merits) if own == highest)
        if self.square and self.axis not in plain_axes(best):
            # The input's other axis has the batch's length too, so that length proves nothing.
            rivals = [trial for trial, own in zip(trials, merits) if own[:2] == highest[:2]]
        disputed = any(best.get(edge, x) != x for rival in rivals for edge, x in rival.items())
        # A length that is merely a multiple of the batch size is too little evidence.
        return best if highest[-1] and not disputed else None

    def _unmixed(self, owned: Owned) -> set[Edge]:
        """The owned tensors into which nothing went that several samples had a part in."""
        placed = {edge.op for edge in owned}
        mixed = self.graph.leading_to(self.graph.leading_to(placed) - placed)
        return {edge for edge in owned if edge.op not in mixed}
