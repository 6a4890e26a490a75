"""Find the recorded calls in one step's graph, and the key under which its plans are kept."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.graph.operations import Scan, types_of
from bpext.core.recording import recorder
from bpext.core.recording.records import (
    DISABLED,
    MARKS,
    STATED,
    CallRecord,
    OriginRecord,
    modules_in,
)


class Survey:
    """The live side of a `CallGraph`.

    Attributes:
        marks: For each mark the node's place, the record's number, the index of the output, the
            slot, and whether it is on a base, all in one flat list.
        stated: What `mark_samples` said, by the node's place and the slot.
        disabled: The models that ran under `disable`.
        roots: The extended models that were called, wholly or in part.
    """

    def __init__(self, roots: Sequence[Tensor | GradientEdge]) -> None:
        self.scan = Scan(roots)
        self.marks: list[int] = []
        self.stated: dict[tuple[int, int], Any] = {}
        self.disabled: list[str] = []
        numbers: dict[CallRecord, int] = {}
        marks = self.marks
        for place, node in enumerate(self.scan.nodes):
            if metadata := node.metadata:
                for record, index, slot, on_base in metadata.get(MARKS, ()):
                    marks += place, numbers.setdefault(record, len(numbers)), index, slot, on_base
                if STATED in metadata:
                    self.stated |= {(place, slot): x for slot, x in metadata[STATED].items()}
                if DISABLED in metadata:
                    self.disabled.append(metadata[DISABLED])
        self.records = list(numbers)
        #: Holding the modules keeps them from dying during the pass.
        self.modules = [record.module() for record in numbers]
        origins = {record.origin for record in numbers}
        called = {o: module for o in origins if o and (module := o.module()) is not None}
        self.origins: list[OriginRecord] = sorted(called, key=lambda origin: origin.start)
        self.roots = _roots({called[origin]: origin.declared for origin in self.origins})
        self.parameters: list[nn.Parameter] = []
        self.leaf_places = {id(leaf): place for place, leaf in self.scan.leaves.items()}

    @functools.cached_property
    def module_names(self) -> dict[nn.Module, str]:
        return {module: name for root in self.roots[::-1] for name, module in root.named_modules()}

    def make_key(self) -> Hashable:
        """Equal for two steps if all is that plans read without a guard.

        That is the graph's wiring, the order in which its nodes were made, the calls, the trees of
        the models, and which parameter each leaf is. It holds no identity, so copies share plans.
        """
        numbers = torch_api.sequence_numbers(self.scan.nodes)
        ordered = self.sequence_numbers = sorted(numbers)
        self.ranks = tuple(map(functools.partial(bisect_left, ordered), numbers))
        places: dict[Any, int] = {None: -1}
        slots: list[Any] = []
        trees = self._trees(self.roots, places, slots)
        self.parameters = [parameter for parameter in slots if parameter is not None]
        origins: dict[Any, int] = {origin: number for number, origin in enumerate(self.origins)}
        calls: list[Any] = []
        for record, module in zip(self.records, self.modules):
            if module not in places:  # It was extended by itself, and is no child of its caller.
                trees += self._trees([module], places, slots)
            calls += (
                places[module],
                origins.get(record.origin),
                record.outermost,
                bisect_left(ordered, record.start),
                bisect_left(ordered, record.end),
            )
        for origin in self.origins:
            span = bisect_left(ordered, origin.start), bisect_left(ordered, origin.end)
            calls += places.get(origin.module()), origin.batch_dim, origin.declared, *span
        leaves = self.scan.leaves.values()
        return (
            *(self.scan.key, self.ranks, tuple(self.marks), tuple(self.stated), tuple(calls)),
            *(len(self.roots), trees, types_of(places), types_of(leaves)),
            tuple(map(self.leaf_places.get, map(id, slots))),
            tuple([leaf.requires_grad and leaf.dtype for leaf in leaves]),
        )

    @staticmethod
    def _trees(roots: Iterable[nn.Module], places: dict[Any, int], slots: list[Any]) -> Any:
        """Number the modules and list their parameters. Returns the names and the links."""
        modules = [root for root in roots if root not in places]
        places.update({root: number for number, root in enumerate(modules, len(places))})
        key: list[Any] = []
        for module in modules:
            for name, child in module._modules.items():
                place = places.get(child)
                if place is None:
                    place = places[child] = len(places)
                    modules.append(child)  # type: ignore[arg-type]
                key += name, place
            key.append(None)
            if own := module._parameters:
                key += own.keys()
                slots += own.values()
        return tuple(key)


def _roots(called: dict[nn.Module, bool]) -> list[nn.Module]:
    """Each called module, or the extended model that it is a part of; outer models first."""
    roots = dict.fromkeys(module for module, declared in called.items() if declared)
    parts = {module for module, declared in called.items() if not declared}
    for candidate in list(recorder.roots) if parts else ():
        if inside := parts.intersection(modules_in([candidate])):
            roots = {candidate: None} | roots
            parts -= inside
    return [*roots, *(module for module in called if module in parts)]
