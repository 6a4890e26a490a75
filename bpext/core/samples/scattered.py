"""Rows that indices gather or scatter, and tokens that a mask keeps apart.

An index links the slices of two tensors. Owners cross that link in either direction.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Operation
from bpext.core.samples.layout import NOBODY, Groups, Layout, from_owners, merge, put

GATHERS = frozenset(["IndexSelect", "Gather"])
ADDITIONS = frozenset(["IndexAdd", "ScatterAdd"])
SCATTERS = ADDITIONS | {"IndexCopy", "Scatter", "ScatterReduce"}


class Crossed(NamedTuple):
    """The layout on the other side of a link. It is `None` if the samples are mixed there."""

    layout: Layout | None


def link_axis(op: Operation) -> int:
    axis: int = op.option("dim") % max(len(op.shapes[0]), 1)
    return axis


def _places(op: Operation) -> Tensor | None:
    """Return the slice that each slice of the index names, unless it names several."""
    index = op.tensor("index")
    if not op.kind.startswith("Index") and index.numel():
        rows = index.movedim(link_axis(op), 0)
        index = rows[(slice(None), *[0] * (rows.ndim - 1))]
        is_expanded = all(n == 1 or not step for n, step in zip(rows.shape[1:], rows.stride()[1:]))
        if not is_expanded and (rows.flatten(1) != index[:, None]).any():
            return None
    places: Tensor = index.to("cpu", torch.long).flatten()
    return places if len(places) else None


def taken(op: Operation, layout: Layout, size: int) -> Crossed | None:
    """Carry a layout from the side that the index points into, of length `size`, to its own."""
    if (places := _places(op)) is None:
        return None
    return Crossed(from_owners(layout.samples, layout.axis, layout.owner_vector(size)[places]))


def placed(op: Operation, layout: Layout, size: int) -> Crossed | None:
    """Carry a layout from the index's own side to the one that it points into, of length `size`."""
    places = _places(op)
    return None if places is None else Crossed(put(layout, places, layout.axis, size))


def forwards(op: Operation, known: Mapping[int, Layout]) -> Crossed | None:
    """Return the output's layout, for samples along the axis of the index; else `None`."""
    if op.kind not in GATHERS | ADDITIONS or any(x.axis != link_axis(op) for x in known.values()):
        return None
    axis = link_axis(op)
    if op.kind in GATHERS:
        return op.observe(taken, known[0], op.input(0).shape[axis])
    if 1 not in known or not fills_rows(op):
        return None
    found = op.observe(placed, known[1], op.shapes[0][axis])
    if found is None or found.layout is None or 0 not in known:
        return found
    return Crossed(merge(known[0], found.layout, op.shapes[0]))


def fills_rows(op: Operation) -> bool:
    """Tell whether the source of a scatter has the shape of its index, and so is used in full."""
    source = op.inputs[1] if len(op.inputs) > 1 else None
    if source is None or len(source.shape) != len(op.shapes[0]):
        return False
    return op.kind.startswith("Index") or op.observe(_has_shape_of_index)


def _has_shape_of_index(op: Operation) -> bool:
    return bool(op.tensor("index").shape == op.input(1).shape)


def is_masked_apart(op: Operation, layout: Layout | Groups) -> bool:
    """Tell whether each query of an attention [R, H, T, D] sees only its own sample's keys."""
    names = [x for x in ("attn_mask", "attn_bias") if torch_api.has_saved_tensor(op.node, x)]
    mask = op.tensor(names[0]) if names else None
    shape = op.shapes[0]
    if mask is None or not mask.is_floating_point() or mask.shape[-2:] != (shape[2], shape[2]):
        return False
    ids = layout.owner_tensor(shape, mask.device)
    # What is merely very negative is still seen by a query that may see nothing else.
    lowest = torch.finfo(mask.dtype).min
    foreign = (ids != ids.mT) & (ids != NOBODY)
    sees_itself = mask.diagonal(0, -2, -1) > lowest / 4
    return bool(sees_itself.all()) and not (foreign & (mask > lowest / 2)).any()
