"""Measure how an operation moves samples about, by running its derivative on masked noise.

Each sample takes part in a subset of the runs, and all subsets have one size. A number that is
non-zero in exactly one sample's runs depends on that sample alone; a number that depends on two
is non-zero in more runs than any subset has. Only zeros are compared, so the test is exact in any
precision, and about log2(N) runs serve N samples. A NaN or an infinity that the operation has
saved spoils every run, and so tells nothing: its slice goes by the order of the others.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples.layout import NOBODY, Layout, completed, from_owners

Placed = Mapping[int, tuple[Edge, Layout]]


def input_choices(op: Operation, outputs: Mapping[int, Layout]) -> list[list[Layout]]:
    """The layouts that fit each input's gradient, likeliest first, given the outputs' by slot."""
    wanted = tuple(i for i, edge in enumerate(op.inputs) if edge and not edge.op.rearranged_leaf)
    found = op.observe(_backwards, tuple(outputs.items()), wanted) if wanted else {}
    return [found.get(index, []) for index in range(len(op.inputs))]


def _backwards(
    op: Operation, outputs: tuple[tuple[int, Layout], ...], wanted: tuple[int, ...]
) -> dict[int, list[Layout]]:
    given = {slot: (Edge(op, slot), layout) for slot, layout in outputs}
    return _measure(given, lambda grads: nodes.pull(op, grads, wanted))


def _forwards(op: Operation, inputs: tuple[Any, ...]) -> dict[int, list[Layout]]:
    return _measure(dict(inputs), lambda tangents: nodes.push(op, tangents, thorough=False))


def output_layouts(op: Operation, inputs: Placed, show_gaps: bool) -> dict[int, Layout] | None:
    """The layout of each output whose slices depend on one sample each, by slot.

    Returns `None` if the operation has no forward derivative to measure. A lone sample fits every
    axis; `show_gaps` asks for one along which it does not claim what it has no part in.
    """
    found = op.observe(_forwards, tuple(inputs.items()))
    if not found:
        return None
    return {
        slot: max(fitting, key=Layout.has_gaps) if show_gaps else fitting[0]
        for slot, fitting in found.items()
        if fitting
    }


def _measure(
    given: Placed, run: Callable[[dict[int, Tensor]], Mapping[int, Tensor]]
) -> dict[int, list[Layout]]:
    first = next(iter(given.values()))[1]
    count = first.samples
    runs = next(runs for runs in itertools.count(1) if math.comb(runs, (runs + 1) // 2) >= count)
    subsets = list(itertools.islice(itertools.combinations(range(runs), (runs + 1) // 2), count))
    generator = torch.Generator().manual_seed(0)
    seeds = {key: noise(edge, generator) for key, (edge, _) in given.items()}
    # For each result and axis, the runs in which each slice was non-zero, as bits.
    touched: dict[int, list[Tensor]] = {}
    spoiled: dict[int, Tensor] = {}
    with torch.no_grad():
        for number in range(runs):
            # The last entry is what NOBODY, as an index, finds.
            taking_part = torch.tensor([*(number in subset for subset in subsets), False])
            masked = {}
            for key, (edge, layout) in given.items():
                mask = taking_part[layout.owner_tensor(edge.shape, taking_part.device)]
                masked[key] = seeds[key] * mask.to(seeds[key].device)
            for key, result in run(masked).items():
                if not (finite := result.isfinite()).all():
                    spoiled[key], result = (
                        ~finite | spoiled.get(key, False),
                        result.where(finite, 0),
                    )
                bits = [slices.long() << number for slices in _nonzero_slices(result)]
                touched[key] = [a | b for a, b in zip(bits, touched.get(key, bits))]
    owner_of = {sum(1 << run for run in subset): owner for owner, subset in enumerate(subsets)}
    owner_of[0] = NOBODY
    found = {}
    for key, axes in touched.items():
        fitting = [
            from_owners(count, axis, [owner_of[pattern] for pattern in patterns])
            for axis, patterns in enumerate(bits.tolist() for bits in axes)
            if all(pattern in owner_of for pattern in patterns)
        ]
        if key in spoiled:
            unknown = _nonzero_slices(spoiled[key])
            fitting = [x for one in fitting if (x := _mended(one, unknown[one.axis], first))]
        found[key] = sorted(fitting, key=lambda layout: _plausibility(layout, first), reverse=True)
    return found


def _mended(layout: Layout, spoiled: Tensor, given: Layout) -> Layout | None:
    """Give the slices that show nothing but NaN an owner, if a likely layout fits all others."""
    size, count = len(spoiled), layout.samples
    owners = layout.owner_list(size)
    if not any(owner == NOBODY and bad for owner, bad in zip(owners, spoiled.tolist())):
        return layout
    inners = [given.inner, size // count, 1] if given.owners is None else [size // count, 1]
    likely = [Layout(count, layout.axis, n) for n in inners if n and size % (count * n) == 0]
    if given.owners is not None and len(given.owners) == size:
        likely.insert(0, given.on_axis(layout.axis))
    known = [(place, owner) for place, owner in enumerate(owners) if owner != NOBODY]
    for one in likely if known else ():
        expected = one.owner_list(size)
        if all(expected[place] == owner for place, owner in known):
            return one
    return None


def noise(edge: Edge, generator: torch.Generator | None = None) -> Tensor:
    generator = generator or torch.Generator().manual_seed(0)
    return (torch.rand(edge.shape, generator=generator, device="cpu") + 0.5).to(edge.zeros(0))


def _nonzero_slices(result: Tensor) -> list[Tensor]:
    nonzero = result != 0
    others = [[a for a in range(result.ndim) if a != axis] for axis in range(result.ndim)]
    return [nonzero.any(axes) if axes else nonzero for axes in others]


def _plausibility(layout: Layout, given: Layout) -> tuple[bool, bool]:
    return completed(layout).owners is None, layout.axis == given.axis
