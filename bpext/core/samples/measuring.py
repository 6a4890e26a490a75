"""Measure how a linear map moves samples about, by running it on masked noise.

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

import torch
from torch import Tensor

from bpext.core.graph.operations import Edge
from bpext.core.samples.layout import NOBODY, Layout, completed, from_owners

#: Layouts by output slot, or by input index.
Known = Mapping[int, Layout]
#: The layouts that fit each tensor, the likeliest first.
Fitting = dict[int, list[Layout]]


def measure(
    given: Known,
    edge_of: Callable[[int], Edge],
    run: Callable[[dict[int, Tensor]], Mapping[int, Tensor]],
) -> Fitting:
    """Return the layouts of what `run` makes of tensors with the `given` layouts."""
    first = next(iter(given.values()))
    runs, codes = _codes(first.samples)
    seeds, seed_codes = {}, {}
    for key, layout in given.items():
        seeds[key] = seed = noise(edge_of(key), key)
        table = torch.tensor([*codes, 0], device=seed.device)  # NOBODY finds the last entry.
        seed_codes[key] = table[layout.owner_tensor(seed.shape, seed.device)]
    # For each result and axis, the runs in which each slice was non-zero, as bits.
    touched: dict[int, list[Tensor]] = {}
    spoiled: dict[int, Tensor] = {}
    with torch.no_grad():
        for number in range(runs):
            masked = {key: x * (seed_codes[key] >> number & 1) for key, x in seeds.items()}
            for key, result in run(masked).items():
                finite = result.isfinite()
                spoiled[key] = ~finite | spoiled.get(key, False)
                bits = [x.long() << number for x in _marked_slices((result != 0) & finite)]
                touched[key] = [a | b for a, b in zip(bits, touched.get(key, bits))]
    owner_of = {0: NOBODY} | {code: owner for owner, code in enumerate(codes)}
    found = {}
    for key, axes in touched.items():
        fitting = [
            from_owners(first.samples, axis, [owner_of[code] for code in seen])
            for axis, seen in enumerate(bits.tolist() for bits in axes)
            if all(code in owner_of for code in seen)
        ]
        if spoiled[key].any():
            unknown = _marked_slices(spoiled[key])
            fitting = [x for one in fitting if (x := _mended(one, unknown[one.axis], first))]
        found[key] = sorted(fitting, key=lambda layout: _plausibility(layout, first), reverse=True)
    return found


def noise(edge: Edge, seed: int = 0) -> Tensor:
    """Return non-zero numbers like the tensor, drawn on its device from a stream of their own."""
    like = edge.zeros(0)
    generator = torch.Generator(like.device).manual_seed(seed)
    # Real numbers alone would miss where a gradient's imaginary part goes.
    dtype = torch.complex64 if like.is_complex() else torch.float32
    drawn = torch.rand(edge.shape, generator=generator, dtype=dtype, device=like.device)
    return (drawn + 0.5).to(like.dtype)


def likely_layouts(given: Layout, axis: int, size: int) -> list[Layout | None]:
    """List the orders on an axis: as `given`, in blocks, and in turn; `None` if one cannot be."""
    count = given.samples
    blocks, in_turn = (
        Layout(count, axis, inner) if size and size % count == 0 else None
        for inner in (size // count, 1)
    )
    fits = size == len(given.owners) if given.owners else size % (count * given.inner) == 0
    return [given.on_axis(axis) if fits else None, blocks, in_turn]


def _codes(samples: int) -> tuple[int, list[int]]:
    """Return the number of runs, and for each sample those that it takes part in, as bits."""
    runs = next(n for n in itertools.count(1) if math.comb(n, (n + 1) // 2) >= samples)
    subsets = itertools.islice(itertools.combinations(range(runs), (runs + 1) // 2), samples)
    return runs, [sum(1 << run for run in subset) for subset in subsets]


def _mended(layout: Layout, spoiled: Tensor, given: Layout) -> Layout | None:
    """Give the slices that show nothing but NaN an owner, if a likely layout fits all others."""
    size = len(spoiled)
    owners = layout.owner_list(size)
    if not any(owner == NOBODY and bad for owner, bad in zip(owners, spoiled.tolist())):
        return layout
    if set(owners) == {NOBODY}:
        return None
    for likely in filter(None, likely_layouts(given, layout.axis, size)):
        if all(ours in (NOBODY, theirs) for ours, theirs in zip(owners, likely.owner_list(size))):
            return likely
    return None


def _marked_slices(marks: Tensor) -> list[Tensor]:
    """Tell for each axis which of its slices hold a mark."""
    others = [[a for a in range(marks.ndim) if a != axis] for axis in range(marks.ndim)]
    return [marks.any(axes) if axes else marks for axes in others]


def _plausibility(layout: Layout, given: Layout) -> tuple[bool, bool]:
    return completed(layout).owners is None, layout.axis == given.axis
