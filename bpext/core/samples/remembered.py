"""Remember how a Function moves the samples, so that a steady step runs its `backward` only once.

An answer is kept where `Flow` shows that no tensor's values can change it. It holds for nodes of
the same class whose `ctx` holds the same Python values, and tensors of the same kinds. A size is
free to change once two values of it have given one answer.
"""

from __future__ import annotations

import enum
import math
import types
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bpext.core.graph import functions, nodes
from bpext.core.graph.flow import Flow
from bpext.core.graph.operations import Edge, Operation
from bpext.core.graph.snapshot import CONTAINERS, reachable
from bpext.core.samples.layout import Layout, merge
from bpext.core.samples.measuring import Fitting, Known, likely_layouts, measure
from bpext.errors import UnsupportedError
from bpext.utils.generators import rewinder

#: For each input with a layout: its axis, and its place in the list of `likely_layouts`.
_Answer = dict[int, tuple[int, int]]
_PLAIN = (int, str, bytes, type(None), type(...), range, enum.Enum, torch.dtype, torch.device)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
#: A class whose `ctx` is never the same twice is not worth examining for ever.
_MOST_FINDINGS = 256


@dataclass
class _Finding:
    """An answer, or `None` if there is no lasting one. A number that is `None` may be any."""

    sizes: list[int | None]
    floats: list[float | None]
    answer: _Answer | None


_findings: weakref.WeakKeyDictionary[type, dict[Hashable, list[_Finding]]]
_findings = weakref.WeakKeyDictionary()


def input_layouts(op: Operation, outputs: Known, wanted: Sequence[int]) -> Fitting | None:
    """Return the layouts of the `wanted` inputs, or `None` if they must be measured each time."""
    first = next(iter(outputs.values()))
    if op.kind != "Function" or not all(type(x) is Layout for x in outputs.values()):
        return None
    is_scattered = any(x.owners is not None for x in outputs.values())
    if is_scattered:
        # Any owners pass through a Function that keeps all slices apart.
        if any(x.owners != first.owners for x in outputs.values()):
            return None
        outputs = {slot: Layout(op.shapes[slot][x.axis], x.axis) for slot, x in outputs.items()}
    if (answer := _answer(op, outputs, tuple(wanted))) is None:
        return None
    if is_scattered and len(answer) < len(wanted):
        return None  # Slices that are mixed may all be one sample's.
    found: Fitting = {index: [] for index in wanted}
    for index, (axis, order) in answer.items():
        layout = likely_layouts(first, axis, op.input(index).shape[axis])[order]
        if layout is None or (is_scattered and order):
            return None
        found[index] = [layout]
    return found


def output_layouts(op: Operation, inputs: Known) -> Fitting | None:
    """Return the outputs' layouts from which `input_layouts` arrives at those of the `inputs`."""
    first = next(iter(inputs.values()))
    if op.kind != "Function" or type(first) is not Layout:
        return None
    expected = {index: [layout] for index, layout in inputs.items()}
    found = {}
    for slot in sorted(op.read_slots):
        shape = op.shapes[slot]
        axes = sorted(range(len(shape)), key=lambda axis: axis != first.axis)
        candidates = (x for a in axes for x in likely_layouts(first, a, shape[a]) if x)
        for layout in candidates:
            if input_layouts(op, {slot: layout}, list(inputs)) == expected:
                found[slot] = [layout]
                break
        if shape and slot not in found:
            return None
    return found or None


def _answer(op: Operation, outputs: Known, wanted: Sequence[int]) -> _Answer | None:
    if min(x.samples for x in outputs.values()) < 2:
        return None
    if (situation := _situation(op, outputs)) is None:
        return None
    key, sizes, floats = situation
    table = _findings.setdefault(type(op.node), {})
    earlier = [x for x in table.get((key, wanted), ()) if _fit(x.floats, floats)]
    for finding in earlier:
        if _fit(finding.sizes, sizes):
            return finding.answer
    if sum(map(len, table.values())) >= _MOST_FINDINGS:
        return None
    answer, factors = _examine(op, outputs, wanted)
    for finding in earlier:
        if finding.answer == answer:
            finding.sizes = [old if old == new else None for old, new in zip(finding.sizes, sizes)]
            return answer
    # A factor, such as that of a gradient reversal, often follows a schedule.
    fixed = [None if abs(x) in factors else x for x in floats]
    table.setdefault((key, wanted), []).append(_Finding([*sizes], fixed, answer))
    return answer


def _fit(known: Sequence[float | None], found: Sequence[float]) -> bool:
    return all(old is None or old == new for old, new in zip(known, found))


def _situation(op: Operation, outputs: Known) -> tuple[Hashable, list[int], list[float]] | None:
    """Describe what the `backward` is given: a key, and the sizes and floats that it leaves open.

    Return `None` if `ctx` holds something whose contents cannot be compared, such as an array.
    """
    state = [*functions.saved_tensors(op), *reachable(vars(op.node))]
    shapes = [*op.shapes, *(edge.shape for edge in op.inputs if edge)]
    shapes += [tuple(x.shape) for x in state if isinstance(x, Tensor) and not x.is_nested]
    # Kernels note their number of rows on `ctx`.
    sizes = [size for shape in shapes for size in (*shape, math.prod(shape[:-1]))]
    sizes += [size for x in outputs.values() for size in (x.samples, x.inner)]
    symbols = {size: (place,) for place, size in enumerate(sizes) if size > 1}
    key: list[Hashable] = [tuple(symbols.get(size, size) for size in sizes), *map(len, shapes)]
    key += [(slot, x.axis, Edge(op, slot).dtype) for slot, x in outputs.items()]
    key += [op.node.needs_input_grad, frozenset(op.read_slots)]
    for value in state:
        if isinstance(value, Tensor):
            key.append((value.dtype, value.device, value.layout))
        elif isinstance(value, float):
            key.append((float, value == 0, value == 1))
        elif isinstance(value, _PLAIN):
            key.append(symbols.get(value, value) if type(value) is int else value)
        elif isinstance(value, CONTAINERS):
            key.append((dict if isinstance(value, dict) else list, len(value)))
        elif (identity := _identity(value)) is not None:
            key.append(identity)
        else:
            return None
    return tuple(key), sizes, [x for x in state if isinstance(x, float)]


def _identity(value: object) -> Hashable | None:
    """Return a key for a callable, or for the class of an object. It keeps neither alive."""
    if isinstance(value, weakref.ref):
        return _identity(type(value()))
    if callable(value) and not isinstance(value, torch.nn.Module):
        return weakref.ref(value) if isinstance(value, _NAMED) else None
    shows_its_state = type(getattr(value, "__dict__", None)) is dict and rewinder(value) is None
    return weakref.ref(type(value)) if shows_its_state else None


def _examine(
    op: Operation, outputs: Known, wanted: Sequence[int]
) -> tuple[_Answer | None, set[float]]:
    """Return the answer if it lasts, and the Python floats that are mere factors."""
    # This comes first, since it notices state that a run uses up.
    actual = measure(outputs, partial(Edge, op), lambda grads: nodes.pull(op, grads, wanted))
    flows: list[Flow] = []

    def run(grads: dict[int, Tensor]) -> dict[int, Tensor]:
        if any(flow.depends_on_values for flow in flows):
            return {}
        flows.append(Flow())
        results = functions.run_in(flows[-1], op, [*map(grads.get, range(len(op.shapes)))])
        return {index: nodes.fitted(results[index], op.input(index)) for index in wanted}

    try:
        possible = measure(outputs, partial(Edge, op), run)
    except UnsupportedError:  # It has just run on true numbers, but cannot bear others.
        return None, set()
    factors = set.intersection(*(flow.factors for flow in flows))
    if flows[-1].depends_on_values:
        return None, factors
    answer = {}
    for index in wanted:
        if not possible[index] and not actual[index]:
            continue
        if not possible[index]:
            return None, factors
        layout, shape = possible[index][0], op.input(index).shape
        likely = likely_layouts(next(iter(outputs.values())), layout.axis, shape[layout.axis])
        if layout not in likely or all(merge(layout, x, shape) != layout for x in actual[index]):
            return None, factors
        answer[index] = layout.axis, likely.index(layout)
    return answer, factors
