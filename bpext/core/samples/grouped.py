"""Carry owners that vary along several axes, by asking the rules about one axis at a time."""

from __future__ import annotations

import torch

from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation
from bpext.core.samples import transfer
from bpext.core.samples.layout import NOBODY, Groups, Layout, from_ids, regrouped

_CPU = torch.device("cpu")


def _links(op: Operation, slot: int, axis: int) -> list[Layout | None]:
    """Return for each input the slice of the output's `axis` that each of its slices goes to."""
    found = transfer.by_rule(op, slot, Layout(op.shapes[slot][axis], axis))
    return [None] * len(op.inputs) if found is None else found


def backwards(op: Operation, slot: int, groups: Groups) -> list[Layout | Groups | None]:
    """Return the inputs' layouts. Those without one are shared, which is slow but exact."""
    if transfer.is_reshape(op):
        return [regrouped(groups, op.shapes[0], op.input(0).shape)]
    if kinds.is_attention(op.kind):
        apart = set(groups.axes) == {0, 2} and transfer.keeps_tokens_apart(op, slot, groups)
        return [groups if apart and index < 3 else None for index in range(len(op.inputs))]
    if op.kind in kinds.BATCH_NORMS and op.uses_batch_statistics:
        return [None] * len(op.inputs)
    found: list[Layout | Groups | None] = []
    for edge, *links in zip(op.inputs, *(_links(op, slot, axis) for axis in groups.axes)):
        axes = tuple(link.axis for link in links if link is not None)
        if edge is None or len(set(axes)) < len(links):
            found.append(None)
        elif all(link.is_plain(edge.shape) for link in links):
            found.append(groups._replace(axes=axes))
        else:
            ids = groups.ids()
            for number, link in enumerate(links):
                # The entry at the end is what NOBODY, as an index, finds.
                ids = torch.cat([ids, torch.full_like(ids.narrow(number, 0, 1), NOBODY)], number)
                places = link.owner_tensor(edge.shape, _CPU).flatten() % ids.shape[number]
                ids = ids.index_select(number, places)
            found.append(from_ids(groups.samples, axes, ids))
    return found


def forwards(op: Operation, index: int, groups: Layout | Groups) -> Layout | Groups | None:
    """Return the first output's layout, if each of its slices comes from one of input `index`."""
    before, after = op.input(index).shape, op.shapes[0]
    if transfer.is_reshape(op):
        return regrouped(groups, before, after)
    if isinstance(groups, Layout):
        size = int(before[groups.axis])
        groups = Groups(groups.samples, (groups.axis,), (size,), groups.owner_list(size))
    links = {axis: _links(op, 0, axis)[index] for axis, size in enumerate(after) if size > 1}
    sources = {link.axis: (axis, link) for axis, link in links.items() if link is not None}
    if not sources.keys() >= set(groups.axes):
        return None
    ids = groups.ids()
    for number, (axis, link) in enumerate(map(sources.__getitem__, groups.axes)):
        targets = link.owner_list(before[link.axis])
        places = {target: place for place, target in enumerate(targets) if target != NOBODY}
        if len(places) < after[axis] or len(targets) - targets.count(NOBODY) > len(places):
            return None
        ids = ids.index_select(number, torch.tensor([places[x] for x in range(after[axis])]))
    return from_ids(groups.samples, tuple(sources[axis][0] for axis in groups.axes), ids)
