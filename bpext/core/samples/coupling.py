"""Follow the samples from the models up to the loss, to see whether one sample reads another."""

from __future__ import annotations

import enum
import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

from bpext.core.graph import functions, kinds
from bpext.core.graph.guards import now
from bpext.core.graph.operations import Edge, Graph, Operation
from bpext.core.samples import grouped, probe, regions, scattered, transfer
from bpext.core.samples.following import follow
from bpext.core.samples.layout import Groups, Layout, from_owners, merge, whole
from bpext.core.samples.sweep import Layouts
from bpext.errors import UnsupportedError

_Held = Layout | Groups
_AXIS_OPTIONS = "dim", "dims", "dim0", "dim1", "training"
_LINEAR = (
    kinds.ELEMENTWISE_LINEAR
    | kinds.MOVEMENTS
    | {"Sum", "Mean", "Nansum", "NllLoss", "NllLoss2D", "SelectBackward", "SliceBackward"}
)
_SELECTIONS = kinds.PIECEWISE_REDUCTIONS | {"Sort", "Topk", "Kthvalue"}
_RANKINGS = (_SELECTIONS - _LINEAR) | {"Cummax", "Cummin", "Mode", "Nanmedian"}
_PICKS = scattered.GATHERS | {"Index", "MaskedSelect", "Take", "Embedding"}
_PLACEMENTS = scattered.SCATTERS | {"IndexPut", "IndexPutImpl", "MaskedScatter", "EmbeddingBag"}
_SPREADS = frozenset(["Var", "Std", "VarMean", "StdMean"])
#: As one number, each is a function of the total of the samples' own terms.
_TOTALS = (
    (kinds.REDUCTIONS - _SPREADS)
    | (_RANKINGS | kinds.MATMULS | kinds.ELEMENTWISE_LOSSES)
    | {"Dist", "Trace", "Vdot"}
)


def above(graph: Graph, layouts: Layouts, seeds: Iterable[Edge]) -> list[Operation]:
    """List what was computed from the seeds and has no samples yet, in forward order."""
    reached = set(seeds)
    made: dict[Operation, None] = {}
    for op in reversed(graph.order):
        if op not in layouts and any(e and (e in reached or e.op in made) for e in op.inputs):
            made[op] = None
    return list(made)


def first(graph: Graph, layouts: Layouts, ignored: Container[Operation]) -> Operation | None:
    """Return the first operation at which the loss of one sample reads another sample."""
    entered = {entry.edge: entry.layout for entry in layouts.entries}
    seeds = {edge: x for edge, x in (entered | layouts.frontier).items() if x.samples > 1}
    ops = tuple(op for op in above(graph, layouts, seeds) if op not in ignored)
    varied = {edge.op for edge in seeds}
    for op in ops:  # The answer holds for as long as these shapes and options do.
        if any(edge and edge.op in varied for edge in op.inputs) and any(op.shapes):
            varied.add(op)
            for name in _AXIS_OPTIONS:
                op.option_or(name, None)
    with graph.guards.record(False):
        state = _Dependence(graph, now(seeds))
        coupled = next((op for op in ops if not state.passes(op)), None)
        hangs_on_values = _hangs_on_values(ops, state)
    if hangs_on_values:
        return graph.guards.observe(_first_coupling, graph, ops, tuple(seeds.items()))
    return coupled


def _first_coupling(
    graph: Graph, ops: tuple[Operation, ...], seeds: tuple[Any, ...]
) -> Operation | None:
    state = _Dependence(graph, dict(seeds))
    return next((op for op in ops if not state.passes(op)), None)


def _hangs_on_values(ops: Iterable[Operation], state: _Dependence) -> bool:
    """Tell whether other indices or masks could change the verdict, so that each step needs one.

    They cannot if rows are only picked and then go their own way, as in `losses[mask].mean()`.
    """
    picked: set[Operation] = set()
    for op in ops:
        edges = [edge for edge in op.inputs if edge and edge.shape]
        given = [state.found[edge] for edge in edges if edge in state.found]
        layout = state.found.get(Edge(op, 0))
        is_apart = op.kind in scattered.GATHERS | scattered.SCATTERS and all(
            isinstance(x, Layout) and x.axis != scattered.link_axis(op) for x in given
        )
        if (op.kind in _PLACEMENTS and not is_apart) or _hangs_on_zeros(op, state):
            return True
        if edges and ((op.kind in _PICKS and not is_apart) or any(e.op in picked for e in edges)):
            picked.add(op)
            is_lone = isinstance(layout, _Held) and len(layout.present()) < 2
            if len(given) > 1 or is_lone or layout is None:
                return True
    return False


def _candidates(output: Edge, held: Mapping[int, _Held]) -> list[_Held]:
    """List where a Function's output may have the samples: as an input has, or folded."""
    shape, found = output.shape, []
    for index in sorted(held, key=lambda index: index != output.slot):
        layout, before = held[index], output.op.input(index).shape
        if shape[: layout.axis + 1] == before[: layout.axis + 1]:
            found.append(layout)
        for axis, size in enumerate(shape):
            if layout.owners is None and size and not size % layout.samples:
                found += [Layout(layout.samples, axis, n) for n in (size // layout.samples, 1)]
    return list(dict.fromkeys(found))


def _keeps_rows(output: Edge, layout: _Held, held: Mapping[int, _Held]) -> bool:
    """Tell whether the gradient of each sample's slices reaches that sample's alone."""
    op = output.op
    if isinstance(layout, Groups):  # The probe sees one axis. Tokens that stay in place pass.
        return layout in held.values()
    try:
        choices = probe.input_choices(op, {output.slot: layout})
    except UnsupportedError:  # It cannot run ahead, which a warning does not need.
        return False
    return all(
        any(merge(found, own, op.input(index).shape) for found in choices[index])
        for index, own in held.items()
    )


def _hangs_on_zeros(op: Operation, state: _Dependence) -> bool:
    """Tell whether the values of a constant, such as a mask, decide if samples mix."""
    layout = state.found.get(Edge(op, 0))
    if op.kind not in kinds.ELEMENTWISE and op.kind not in kinds.MULTILINEAR:
        return False
    if not isinstance(layout, Layout):
        has_constant = op.kind == "Where" or (op.kind in kinds.MULTILINEAR and None in op.inputs)
        return layout is _Blend.LINEAR and has_constant
    if len(layout.present()) < 2:
        return False
    implied = transfer.by_rule(op, 0, layout) or [None] * len(op.inputs)
    given = [state.found.get(edge) if edge else None for edge in op.inputs]
    return any(isinstance(ours, Layout) and ours != theirs for ours, theirs in zip(given, implied))


class _Blend(enum.Enum):
    """How a tensor depends on several samples."""

    COMMON = "by way of scalars alone, such as a total loss"
    LINEAR = "as sums or selections of their numbers, which are harmless until a curve is applied"


class _Dependence:
    """On which samples each tensor depends. An integer is the one sample behind a scalar."""

    def __init__(self, graph: Graph, seeds: Mapping[Edge, _Held]) -> None:
        self.graph = graph
        self.found: dict[Edge, _Held | _Blend | int] = dict(seeds)
        self.samples = next((layout.samples for layout in seeds.values()), 0)

    def passes(self, op: Operation) -> bool:
        """Note the outputs of `op`, unless it couples the samples."""
        given = {i: self.found[e] for i, e in enumerate(op.inputs) if e and e in self.found}
        if not given:
            return True
        held = {i: x for i, x in given.items() if isinstance(x, _Held)}
        varied = [i for i, x in given.items() if i in held or x is _Blend.LINEAR]
        owners = {x.lone_owner() if isinstance(x, _Held) else x for x in given.values()}
        counts = {layout.samples for layout in held.values()} or {self.samples}
        is_scalar = all(math.prod(shape) == 1 for shape in op.shapes)
        if len(owners) == 1 and isinstance(owner := next(iter(owners)), int):
            samples = max(counts)
            for slot, shape in enumerate(op.shapes):
                self.found[Edge(op, slot)] = whole(samples, owner, shape) or owner
            return True
        if is_scalar and op.kind in ("Sub", "Rsub") and all(isinstance(x, int) for x in owners):
            return self._note(op, _Blend.LINEAR)  # A sum is a total, but a difference compares.
        if not varied:
            lone = [x for x in given.values() if isinstance(x, int)]
            if op.kind == "Stack" and len(lone) == len(op.inputs):
                return self._note(op, from_owners(self.samples, 0, lone))
            return self._note(op, _Blend.COMMON)
        is_linear = _is_linear(op, varied)
        if len(counts) > 1:
            return is_linear
        if op.kind in functions.KINDS and len(held) == len(varied):
            return self._passes_function(op, held)
        spreads_a_number = op.kind in kinds.ELEMENTWISE and len(held) < len(given)
        if spreads_a_number or any(isinstance(x, _Blend) for x in given.values()):
            is_common = is_scalar and not (owners == {_Blend.LINEAR} and _is_of_one_pair(op, given))
            return is_linear and self._note(op, _Blend.COMMON if is_common else _Blend.LINEAR)
        if is_scalar and (picked := _picked_numbers(op, held)):
            self.found |= picked
            return True
        if is_scalar:
            apart = is_linear or (_is_total(op, held) and _are_aligned(op, held))
            return apart and self._note(op, _Blend.COMMON)
        pools = op.kind in kinds.BATCH_NORMS and op.uses_batch_statistics
        if pools and any(layout.axis != 1 for layout in held.values()):
            return False
        outputs = _followed(op, held)
        self.found |= outputs
        return bool(outputs) or (
            (is_linear or op.kind in _SELECTIONS) and self._note(op, _Blend.LINEAR)
        )

    def _passes_function(self, op: Operation, held: Mapping[int, _Held]) -> bool:
        """Pass a Function whose backward keeps the rows apart. A total has no rows to show that."""
        is_total = not any(op.shapes[slot] for slot in op.read_slots)
        if regions.is_region(op) and is_total and regions.keeps_apart(op, held):
            return self._note(op, _Blend.COMMON)
        only_passes_on = op.shapes == [edge and edge.shape for edge in op.inputs]
        read = [reader.input(index) for reader, index in self.graph.consumers[op]]
        read += self.graph.roots
        for slot in range(len(op.shapes)):
            output = Edge(op, slot)
            if only_passes_on and slot not in held:
                if op.inputs[slot] in self.found:
                    self.found[output] = self.found[op.input(slot)]
            elif output in read:
                fitting = (x for x in _candidates(output, held) if _keeps_rows(output, x, held))
                if (layout := next(fitting, None)) is None:
                    return False
                self.found[output] = layout
        return True

    def _note(self, op: Operation, dependence: _Held | _Blend) -> bool:
        slots = range(1 if isinstance(dependence, _Held) else len(op.shapes))
        self.found |= {Edge(op, slot): dependence for slot in slots}
        return True


def _is_linear(op: Operation, varied: list[int]) -> bool:
    kind = op.effective_kind
    if kind == "Div":
        return varied == [0]
    if kind == "Mul" or kind in kinds.MULTILINEAR:
        return len(varied) == 1
    return kind in _LINEAR


def _picked_numbers(op: Operation, held: Mapping[int, _Held]) -> Mapping[Edge, _Held | int]:
    """Find the owners of single numbers that were only taken out of the batch."""
    if op.kind not in kinds.MOVEMENTS and op.kind not in _PICKS:
        return {}
    if any(op.shapes):
        return _followed(op, held)
    if op.kind not in ("Select", "Unbind") or not isinstance(layout := held[0], Layout):
        return {}
    owners = layout.owner_list(op.input(0).shape[0])
    places = [op.option("index")] if op.kind == "Select" else range(len(owners))
    return {Edge(op, slot): owners[place] for slot, place in enumerate(places)}


def _is_of_one_pair(op: Operation, given: Iterable[int]) -> bool:
    """Tell whether one number is no total: it has kept an axis, or nothing was reduced for it."""
    return any(op.shapes) or all(math.prod(op.input(index).shape) == 1 for index in given)


def _followed(op: Operation, held: Mapping[int, Any]) -> Mapping[Edge, _Held]:
    if not any(isinstance(x, Groups) for x in held.values()):
        owned = follow([op], {op.input(index): x for index, x in held.items()})
        found = {edge: x for edge, x in owned.items() if edge.op is op}
        if found or not transfer.is_reshape(op):
            return found
    first, *others = [grouped.forwards(op, index, x) for index, x in held.items()]
    if first is not None and all(x and merge(first, x, op.shapes[0]) for x in others):
        return {Edge(op, 0): first}
    measured = probe.output_layouts(op, held, show_gaps=False) or {}
    return {Edge(op, slot): layout for slot, layout in measured.items()}


def _is_total(op: Operation, held: Mapping[int, _Held]) -> bool:
    if op.kind.endswith("MarginLoss") and op.kind not in _TOTALS:  # It compares the last axis.
        return all(layout.axis < len(op.input(index).shape) - 1 for index, layout in held.items())
    return op.kind in _TOTALS


def _are_aligned(op: Operation, held: Mapping[int, _Held]) -> bool:
    """Tell whether a loss that reduces at once pairs each number with one of the same sample."""
    (index, layout), *others = held.items()
    shape = op.input(index).shape
    return all(merge(layout, x, shape) for i, x in others if op.input(i).shape == shape)
