"""Find the recorded calls in one step's graph, and the key under which its plans are kept."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from itertools import filterfalse
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from bpext.core import torch_api
from bpext.core.graph.operations import Scan, types_of
from bpext.core.recording import recorder
from bpext.core.recording.compiled_calls import OUTPUTS, CompiledCall
from bpext.core.recording.records import (
    DISABLED,
    STATED,
    CallRecord,
    ModelCallRecord,
    Tree,
    keys_in,
    values_in,
)
from bpext.core.torch_api import is_compiled, is_python_function
from bpext.core.watch.tape import MET, Sighting


class Survey:
    """The live side of a `CallGraph`.

    Attributes:
        marks: A node's place, a record's number and its marks there, then the next three.
        stated: What `mark_samples` said, by the node's place and the slot.
        meetings: Where the watch saw data meet a parameter, in the same way.
        unplaced: The places of the nodes of compiled calls' outputs that do not show the samples.
        regions: The nodes of compiled regions.
        compiled_models: The extended models whose parameters are used in no recorded call.
        disabled: The models that ran under `disable`.
        dtypes: Those of the leaves, once the key is made; and `devices` their indices, or -1.
        roots: The extended models that were called, wholly or in part.
    """

    def __init__(self, roots: Sequence[Tensor | GradientEdge]) -> None:
        self.scan = Scan(roots)
        self.marks: list[Any] = []
        self.stated: dict[tuple[int, int], Any] = {}
        self.meetings: dict[tuple[int, int], Sighting] = {}
        self.disabled: list[str] = []
        notes: dict[tuple[int, int], Any] = {}
        numbers: dict[CallRecord, int] = {}
        marks = self.marks
        #: The places of the nodes that are no leaves, and those nodes.
        self._inner = list(filterfalse(self.scan.leaves.__contains__, range(len(self.scan.nodes))))
        self._made = list(map(self.scan.nodes.__getitem__, self._inner))
        for place, metadata in filter(
            itemgetter(1), zip(self._inner, map(attrgetter("metadata"), self._made))
        ):
            for key, value in metadata.items():
                if type(key) is CallRecord:
                    marks += place, numbers.setdefault(key, len(numbers)), value
                elif key == STATED:
                    self.stated |= {(place, slot): layout for slot, layout in value.items()}
                elif key == MET:
                    self.meetings |= {(place, slot): meeting for slot, meeting in value.items()}
                elif key == OUTPUTS:
                    notes |= {(place, slot): note for slot, note in value.items()}
                elif key == DISABLED:
                    self.disabled.append(value)
        self.stated = {key: x for key, x in self.meetings.items() if x.is_marked} | self.stated
        self.records = list(numbers)
        #: Holding the modules keeps them from dying during the pass.
        self.modules = [record.module() for record in numbers]
        self._model_call_of_each = [record.model_call for record in numbers]
        called = {
            o: module
            for o in set(self._model_call_of_each)
            if o and (module := o.module()) is not None
        }
        self.model_calls: list[ModelCallRecord] = sorted(called, key=attrgetter("start"))
        self.roots = _roots(
            {called[model_call]: model_call.declared for model_call in self.model_calls}
        )
        self.parameters: list[nn.Parameter] = []
        self.leaf_places = dict(zip(map(id, self.scan.leaves.values()), self.scan.leaves))
        self.unplaced: list[int] = []
        self.compiled_calls: list[CompiledCall] = []
        self.compiled_models: list[nn.Module] = []
        self.regions = [x for x in self._made if is_python_function(x) and is_compiled(x)]
        if notes or self.regions:
            self._add_compiled_calls(notes)

    def _add_compiled_calls(self, notes: dict[tuple[int, int], Any]) -> None:
        """Find the models that ran compiled, by their notes or else by their parameters."""
        candidates = dict.fromkeys(call.module() for call, *_ in notes.values())
        self.compiled_calls = [call for call, *_ in notes.values()]
        if not self.roots and not candidates:
            candidates = dict.fromkeys(sorted(recorder.roots, key=_size, reverse=True))
        for model in candidates:
            is_inside = len(candidates) + len(self.roots) > 1 and model in Tree(self.roots).places
            if model is not None and not is_inside and self._has_a_leaf_of(model):
                self.compiled_models.append(model)
                self.roots.append(model)
        for key, (call, axis, samples) in notes.items():
            if call.module() in self.compiled_models and axis is None:
                self.unplaced.append(key[0])
            elif call.module() in self.compiled_models:
                self.stated.setdefault(key, (axis, samples))

    def _has_a_leaf_of(self, model: nn.Module) -> bool:
        return any(id(parameter) in self.leaf_places for parameter in model.parameters())

    @cached_property
    def module_names(self) -> dict[nn.Module, str]:
        return {module: name for root in self.roots[::-1] for name, module in root.named_modules()}

    @cached_property
    def readers(self) -> dict[tuple[torch_api.Node, int, int], list[tuple[CallRecord, int | str]]]:
        """The calls that were given a tensor, each with its key, by node, slot and version."""
        found = defaultdict(list)
        for record in self.records:
            for key, node, slot, _, _, version in record.tensors:
                if node is not None and not isinstance(node, Tensor):
                    found[node, slot, version].append((record, key))
        return found

    def make_key(self) -> Hashable:
        """Equal for two steps if all is that plans read without a guard.

        That is the graph's wiring, the order in which its nodes were made, the calls, the trees of
        the models, and which parameter each leaf is. It holds no identity, so copies share plans.
        """
        spans: list[Any] = [*self.records, *self.model_calls]
        numbers = torch_api.sequence_numbers(self._made)
        ordered = sorted(numbers)
        rank, self.first_number = partial(bisect_left, ordered), min(ordered[:1], default=2**64)
        if len(set(numbers)) == len(numbers):  # Two threads can give the same number.
            order = True, *sorted(range(len(numbers)), key=numbers.__getitem__)
        else:
            order = False, *map(rank, numbers)
        tree = Tree(self.roots)
        own = tree.each("_parameters")
        slots = values_in(own)
        self.parameters = [parameter for parameter in slots if parameter is not None]
        # A module that was extended by itself need not be a child of the one that calls it.
        in_roots, places = len(tree.modules), tree.places
        tree.add(self.modules)
        if len(tree.modules) > in_roots:
            slots = values_in(own := tree.each("_parameters"))
        model_calls: dict[Any, int] = {
            model_call: number for number, model_call in enumerate(self.model_calls)
        }
        calls = [
            *map(places.get, self.modules),
            *map(model_calls.get, self._model_call_of_each),
            *map(attrgetter("outermost"), self.records),
            *map(rank, [one.start for one in spans] + [one.end for one in spans]),
        ]
        for model_call in self.model_calls:
            calls += places.get(model_call.module()), model_call.batch_dim, model_call.declared
        leaves = self.scan.leaves.values()
        dtypes = tuple([leaf.dtype for leaf in leaves])
        self.dtypes, self.devices = set(dtypes), set(map(Tensor.get_device, leaves))
        return (
            *(self.scan.key, order, tuple(self.marks), tuple(self.stated), tuple(calls)),
            tuple(self.unplaced),
            *(len(self.roots), in_roots, types_of(tree.modules), types_of(leaves)),
            *(keys_in(tree.tables), tuple(map(places.get, tree.children)), keys_in(own)),
            tuple(map(self.leaf_places.get, map(id, slots))),
            *(dtypes, tuple([leaf.requires_grad for leaf in leaves])),
        )


def _size(model: nn.Module) -> int:
    return len(Tree([model]).modules)


def _roots(called: dict[nn.Module, bool]) -> list[nn.Module]:
    """List each called module, or the extended model around it, outer models first."""
    if all(called.values()):
        return list(called)
    roots = dict.fromkeys(module for module, declared in called.items() if declared)
    parts = {module for module, declared in called.items() if not declared}
    for candidate in list(recorder.roots):
        if inside := parts.intersection(Tree([candidate]).modules):
            roots = {candidate: None} | roots
            parts -= inside
    return [*roots, *(module for module in called if module in parts)]
