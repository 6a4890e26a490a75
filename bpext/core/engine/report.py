"""What the last pass through a model did, for `explain` and for what merges or reads results."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph.guards import Symbol, with_sizes
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.records import Tree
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
        stamps: By the `id` of each parameter, the `id` and the version of `.grad` after the pass.
        witness: A few numbers of one `.grad`. Some kernels rescale without counting a version.
        squares: By `id` again, the squared norms of the gradients, if `.grad` is not to be read.
    """

    number: int
    fields: frozenset[str]
    uncleared: list[Tensor]
    stamps: dict[int, tuple[int, int]]
    witness: dict[int, Tensor]
    squares: dict[int, float] | None = None

    def note_gradients(self, parameters: Sequence[Tensor]) -> None:
        self.stamps.update(zip(map(id, parameters), torch_api.gradient_stamps(parameters)))
        self.witness.clear()
        for parameter in reversed(parameters):
            if parameter.grad is not None and not parameter.grad.is_sparse:
                self.witness[id(parameter)] = _first_numbers(parameter.grad).clone()
                break

    def expect_rescaling(self, factor: float) -> None:
        """`.grad` has been multiplied by `factor` as the results were, or is going to be."""
        self.stamps.clear()
        if self.squares:
            self.squares.update({key: x * factor**2 for key, x in self.squares.items()})
        self.witness.update({key: x.double() * factor for key, x in self.witness.items()})

    def has_changed(self, parameter: Any) -> bool:
        """Whether `.grad` was replaced or written to since."""
        (stamp,) = torch_api.gradient_stamps([parameter])
        return self.stamps.get(id(parameter), stamp) != stamp or self._differs(parameter)

    def were_touched(self, parameters: Sequence[Tensor]) -> bool:
        """Whether any `.grad` has other values. DDP moves them when it rebuilds its buckets."""
        now = dict(zip(map(id, parameters), torch_api.gradient_stamps(parameters)))
        if now.items() <= self.stamps.items():
            return False
        known = [(p, self.stamps[id(p)], now[id(p)]) for p in parameters if id(p) in self.stamps]
        return any(
            p.grad is None or old[0] in (new[0], id(None)) or self._differs(p)
            for p, old, new in known
            if old != new
        )

    def _differs(self, parameter: Any) -> bool:
        if (before := self.witness.get(id(parameter))) is None:
            return False
        found, numbers = _first_numbers(parameter.grad), torch.finfo(parameter.grad.dtype)
        return not torch.allclose(found, before.to(found), 4 * numbers.eps, numbers.tiny, True)


def _first_numbers(grad: Tensor) -> Tensor:
    numbers: Tensor = torch_api.local_part(grad).detach().reshape(-1)
    return numbers[:64]


_numbers = itertools.count()


class Report:
    """One pass. Parameters and models are known by their `id`.

    Attributes:
        merged: For each model, the attributes that have come to hold more than this pass.
        replaced_grad: What it added to `.grad` was not the gradient.
    """

    replaced_grad = False

    def __init__(self, wrote_grad: bool) -> None:
        self.number, self.wrote_grad = next(_numbers), wrote_grad
        self.notes: dict[int, list[str]] = {}
        self.norms: Norms | None = None
        self.merged: dict[int, set[str]] = {}
        self.batch_sizes: set[int] = set()
        self.planned_uses: list[dict[int, list[UseReport]]] = []
        self._values: list[Any] = []
        self._places: dict[int, int] = {}

    def file(self, graph: CallGraph) -> None:
        """Make this the last report of the graph's models."""
        self._values = [symbol.value for symbol in graph.guards.symbols]
        self._places = graph.survey.leaf_places
        for root in graph.survey.roots:
            if self.norms is None and root in reports:
                self.norms = reports[root].norms
            reports[root] = self

    def uses_of(self, parameter: Tensor) -> list[UseReport]:
        def value(size: Any) -> Any:
            return self._values[size.tag[0]] if isinstance(size, Symbol) else size

        place = self._places.get(id(parameter))
        latest = next((uses[place] for uses in self.planned_uses[::-1] if place in uses), [])
        found: list[UseReport] = with_sizes(latest, value)
        return found


reports: weakref.WeakKeyDictionary[nn.Module, Report] = weakref.WeakKeyDictionary()


def last_report(model: nn.Module) -> Report | None:
    found = [reports[module] for module in Tree([model]).modules if module in reports]
    return max(found, key=lambda report: report.number, default=None)
