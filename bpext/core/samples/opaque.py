"""Tell whether a compiled loss, or a Function in a loss, lets one sample read another.

The graph shows one node, and a total has no rows to mask. But the gradient of a sample that is on
its own depends only on that sample's slice of whatever was computed for the backward pass. So each
such tensor must have an axis along which a changed slice changes one sample's gradient at most.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, distributed

from bpext.core import torch_api
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import measuring
from bpext.core.samples.layout import NOBODY, Groups, Layout, regrouped
from bpext.errors import UnsupportedError

Held = Mapping[int, Layout | Groups]
#: For each output, which of its `_candidates` holds; `None` if the samples may be coupled.
_Verdict = dict[int, int] | None
#: By the class of the node. A new plan needs no new verdict.
_verdicts: weakref.WeakKeyDictionary[type, dict[Hashable, _Verdict]] = weakref.WeakKeyDictionary()


def outputs(op: Operation, held: Held) -> Held | None:
    """The layouts of the outputs that keep the samples apart, given the inputs' by their index.

    Returns `None` if one sample reads another, or if that cannot be told.
    """
    if not torch_api.is_python_function(op.node):
        return None
    known = _verdicts.setdefault(type(op.node), {})
    candidates = [_candidates(op, slot, held) for slot in range(len(op.shapes))]
    kinds = tuple(
        (i, x.axis, x.owners is None, x.samples == op.input(i).shape[x.axis])
        for i, x in held.items()
    )
    key = kinds, switches(op), *map(len, candidates)
    if key not in known:
        known[key] = _examine(op, held, candidates)
    found = known[key]
    return None if found is None else {slot: candidates[slot][n] for slot, n in found.items()}


def switches(op: Operation) -> tuple[Any, ...]:
    """What a Function has put on `ctx` that may choose what its backward does."""
    values = vars(op.node).values() if torch_api.is_python_function(op.node) else ()
    chosen = (x for x in values if isinstance(x, bool | str | FunctionType))
    return tuple(getattr(x, "__code__", x) for x in chosen)


def _candidates(op: Operation, slot: int, held: Held) -> list[Layout | Groups]:
    """Where an output may have the samples: as an input has, or folded into some axis."""
    shape, found = op.shapes[slot], []
    for index in sorted(held, key=lambda index: index != slot):
        layout, before = held[index], op.input(index).shape
        if shape[: layout.axis + 1] == before[: layout.axis + 1]:
            found.append(layout)
        elif shape and math.prod(shape) == math.prod(before):
            found += filter(None, [regrouped(layout, before, shape)])
    for axis, size in enumerate(shape) if layout.owners is None else ():
        if size and not size % layout.samples:
            found += [Layout(layout.samples, axis, n) for n in (size // layout.samples, 1)]
    return found if Edge(op, slot).dtype.is_floating_point else []


def _examine(op: Operation, held: Held, candidates: list[list[Layout | Groups]]) -> _Verdict:
    if not _can_run_again(op.node):
        return None
    among_ranks = distributed.is_available() and distributed.is_initialized()
    found: dict[int, int] = {}
    try:
        with torch.no_grad(), _Alone() if among_ranks else nullcontext():
            if _reads_others(op, held):
                return None
            for slot, layouts in enumerate(candidates):
                for number, layout in enumerate(layouts):
                    if slot not in found and _fits(Edge(op, slot), layout, held):
                        found[slot] = number
    except torch.OutOfMemoryError:
        return None
    except UnsupportedError as error:
        if not isinstance(error.__cause__, _Communicates):
            raise
        return None
    return found


def _can_run_again(node: torch_api.Node) -> bool:
    """A warning is not worth using up an iterator, or overwriting an array."""
    state = [] if torch_api.is_compiled(node) else vars(node).values()
    is_plain = not any(hasattr(x, "__next__") or hasattr(x, "__array_interface__") for x in state)
    return is_plain and not torch_api.clears_saved_tensors(node)


class _Communicates(Exception):
    """The other ranks would not take part."""


class _Alone(torch_api.DispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in function.namespace:
            raise _Communicates
        return function(*args, **(kwargs or {}))


def _fits(output: Edge, layout: Layout | Groups, held: Held) -> bool:
    """Whether the gradient of a sample's slices reaches no other sample. Two are tried."""
    noise = measuring.noise(output)
    for owner in sorted(layout.present())[:2]:
        mine = layout.owner_tensor(noise.shape, noise.device) == owner
        pulled = nodes.pull(output.op, {output.slot: noise * mine}, held)
        if _owners({i: x.nan_to_num(0, 0, 0) != 0 for i, x in pulled.items()}, held) - {owner}:
            return False
    return True


def _reads_others(op: Operation, held: Held) -> bool:
    return not any(op.shapes)


def _owners(masks: Mapping[int, Tensor], held: Held) -> set[int]:
    """The samples that own some of the marked numbers of the inputs."""
    found = set()
    for index, mask in masks.items():
        owners = held[index].owner_tensor(mask.shape, mask.device)
        found |= set(owners[mask.sum_to_size(owners.shape) > 0].tolist())
    return found - {NOBODY}
