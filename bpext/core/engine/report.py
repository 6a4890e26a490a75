"""What the last pass through a model did, for `explain` and for what merges or reads results."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn

from bpext.core.graph.guards import Size, with_sizes
from bpext.core.recording.calls import CallGraph
from bpext.core.samples.layout import Layout


class UseReport(NamedTuple):
    """One place at which a parameter met the data."""

    operation: str
    layout: Layout | None
    shape: tuple[int, ...]
    rule: str


class Norms(NamedTuple):
    """What else happened in the pass that wrote `batch_l2`.

    Attributes:
        number: That of its report.
        fields: The attributes that the pass wrote. Any others are left from an older pass.
        uncleared: Flags, one of which is true if `.grad` held something before the pass. They
            stay tensors, because reading one would wait for the device in every step.
    """

    number: int
    fields: frozenset[str]
    uncleared: list[Tensor]


_numbers = itertools.count()


class Report:
    """One pass. Parameters and models are known by their `id`.

    Attributes:
        merged: For each model, the attributes that have come to hold more than this pass.
    """

    def __init__(self, wrote_grad: bool) -> None:
        self.number, self.wrote_grad = next(_numbers), wrote_grad
        self.notes: dict[int, list[str]] = {}
        self.norms: Norms | None = None
        self.merged: dict[int, set[str]] = {}
        self.batch_sizes: set[int] = set()
        self.planned_uses: list[dict[int, list[UseReport]]] = []
        self._sizes: list[int] = []
        self._places: dict[int, int] = {}

    def file(self, graph: CallGraph) -> None:
        """Make this the last report of the graph's models."""
        self._sizes = [size.value for size in graph.guards.sizes]
        self._places = graph.survey.leaf_places
        for root in graph.survey.roots:
            if self.norms is None and root in reports:
                self.norms = reports[root].norms
            reports[root] = self

    def uses_of(self, parameter: Tensor) -> list[UseReport]:
        def value(size: Any) -> Any:
            return self._sizes[size.tag[0]] if type(size) is Size else size

        place = self._places.get(id(parameter))
        latest = next((uses[place] for uses in self.planned_uses[::-1] if place in uses), [])
        found: list[UseReport] = with_sizes(latest, value)
        return found


reports: weakref.WeakKeyDictionary[nn.Module, Report] = weakref.WeakKeyDictionary()


def last_report(model: nn.Module) -> Report | None:
    found = [reports[module] for module in model.modules() if module in reports]
    return max(found, key=lambda report: report.number, default=None)
