"""What the last pass through a model did, for `explain` and for what merges or reads results."""

from __future__ import annotations

import itertools
import weakref
from typing import NamedTuple

from torch import Tensor, nn

from bpext.core.graph.guards import Symbol, with_sizes
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.records import Tree
from bpext.core.samples.layout import Layout

_numbers = itertools.count()


class UseReport(NamedTuple):
    """One place at which a parameter met the data."""

    operation: str
    layout: Layout | None
    shape: tuple[int, ...]
    rule: str


class Report:
    """The account of one pass. Parameters and models are known by their `id`.

    Attributes:
        number: It grows from pass to pass.
        fields: The attributes that the pass wrote. Any others are left from an older pass.
        merged: For each model, the attributes that have been merged over ranks since.
        replaced_grad: What the pass added to `.grad` was not the gradient.
        is_coupled: One sample's loss may have read another sample.
    """

    replaced_grad = is_coupled = False

    def __init__(self, fields: list[str]) -> None:
        self.number, self.fields = next(_numbers), fields
        self.notes: dict[int, list[str]] = {}
        self.merged: dict[int, set[str]] = {}
        self.batch_sizes: set[int] = set()
        self.planned_uses: list[dict[int, list[UseReport]]] = []
        self._values: list[object] = []
        self._places: dict[int, int] = {}

    def file(self, graph: CallGraph) -> None:
        """Make this the last report of the graph's models."""
        self._values = [symbol.value for symbol in graph.guards.symbols]
        self._places = graph.survey.leaf_places
        for root in graph.survey.roots:
            reports[root] = self

    def uses_of(self, parameter: Tensor) -> list[UseReport]:
        """List a parameter's uses in the last plan that has any, with the sizes of this pass."""

        def value(size: object) -> object:
            return self._values[size.tag[0]] if isinstance(size, Symbol) else size

        place = self._places.get(id(parameter))
        latest = next((uses[place] for uses in self.planned_uses[::-1] if place in uses), [])
        found: list[UseReport] = with_sizes(latest, value)
        return found


reports: weakref.WeakKeyDictionary[nn.Module, Report] = weakref.WeakKeyDictionary()


def last_report(model: nn.Module) -> Report | None:
    """Find the report of the last pass through the model or any of its parts."""
    found = [reports[module] for module in Tree([model]).modules if module in reports]
    return max(found, key=lambda report: report.number, default=None)
