"""Carry layouts forwards, from an operation's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from bpext.core.graph import kinds
from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import assignments, probe, scattered, transfer
from bpext.core.samples.layout import Layout, completed, merge, reshaped, whole

Owned = dict[Edge, Layout]


def follow(ops: Sequence[Operation], seeds: Mapping[Edge, Layout]) -> Owned:
    """Extend `seeds` over `ops`, in forward order, for as long as samples stay apart."""
    owned = _follow(ops, seeds, looping=False)
    alone = [layout for layout in owned.values() if layout.owners and len(layout.present()) == 1]
    whole_ones = {layout.present().pop() for layout in alone if not layout.has_gaps()}
    loops = bool(alone) and len(whole_ones) == alone[0].samples
    return _follow(ops, seeds, looping=True) if loops else owned


def _follow(ops: Iterable[Operation], seeds: Mapping[Edge, Layout], looping: bool) -> Owned:
    """`looping` says that the model takes each sample apart from the others somewhere.

    Only then does what is joined to one sample's data, such as a class token, count as that
    sample's. Otherwise it may be the rest of the batch.
    """
    owned = dict(seeds)
    for op in ops:
        known = {i: (e, owned[e]) for i, e in enumerate(op.inputs) if e is not None and e in owned}
        slots = [s for s, shape in enumerate(op.shapes) if shape and Edge(op, s) not in owned]
        if not known or not slots or len({layout.samples for _, layout in known.values()}) > 1:
            continue
        lone = not looping and _has_lone_sample(known)
        joins_others = op.kind in ("Cat", "Stack") and len(known) < len(op.inputs)
        found = _of_one_sample(op, known, looping)
        crossed = None if found or lone else scattered.forwards(op, _layouts(known))
        if crossed is not None:
            if crossed.layout is not None:
                owned[Edge(op, 0)] = _despite_overwriting(crossed.layout, op.shapes[0], known)
            continue
        if not found and not (lone and joins_others):
            found = {slot: layout for slot in slots if (layout := _by_rule(op, slot, known))}
        found = found or assignments.forwards(op, _layouts(known))
        measured = found or probe.output_layouts(op, known, show_gaps=lone)
        found = _by_trial(op, known) if measured is None else measured
        for slot in set(slots) & found.keys():
            owned[Edge(op, slot)] = _despite_overwriting(found[slot], op.shapes[slot], known)
    return owned


def _layouts(known: probe.Placed) -> dict[int, Layout]:
    return {index: layout for index, (_, layout) in known.items()}


def _owners(known: probe.Placed) -> set[int]:
    return set().union(*(layout.present() for _, layout in known.values()))


def _of_one_sample(op: Operation, known: probe.Placed, looping: bool) -> dict[int, Layout]:
    """What is computed from one sample alone is that sample's, as in a loop over the batch."""
    layouts = [layout for _, layout in known.values()]
    samples, owners = layouts[0].samples, _owners(known)
    if len(owners) != 1 or (samples > 1 and op.kind in kinds.MOVEMENTS | {"CopySlices"}):
        return {}
    if not looping and any(layout.has_gaps() for layout in layouts):
        return {}
    (owner,) = owners
    return {slot: x for slot, shape in enumerate(op.shapes) if (x := whole(samples, owner, shape))}


def _has_lone_sample(known: probe.Placed) -> bool:
    return next(iter(known.values()))[1].samples > 1 and len(_owners(known)) == 1


def _despite_overwriting(layout: Layout, shape: tuple[int, ...], known: probe.Placed) -> Layout:
    """Rows of a batch stay their samples' if they are overwritten, as by `h[dropped] = token`."""
    if layout.has_gaps():
        for edge, before in known.values():
            is_batch = edge.shape == shape and before.is_plain(shape)
            if is_batch and merge(before, layout, shape) == before:
                return before
    return layout


def _same_owners(op: Operation, slot: int, known: probe.Placed) -> Iterator[Layout]:
    """The known layout on each axis of an output that has its length."""
    edge, layout = next(iter(known.values()))
    for axis, size in enumerate(op.shapes[slot]):
        if size == edge.shape[layout.axis]:
            yield layout.on_axis(axis)


def _by_rule(op: Operation, slot: int, known: probe.Placed) -> Layout | None:
    """The output layout from which the backward rule arrives at the known ones."""
    if op.kind in RESHAPES:
        return reshaped(known[0][1], known[0][0].shape, op.shapes[slot])
    if op.kind in ("Select", "Unbind"):
        edge, given = known[0]
        if given.axis == op.option("dim") % len(edge.shape):
            index = slot if op.kind == "Unbind" else op.option("index")
            owner = given.owner_list(edge.shape[given.axis])[index]
            return whole(given.samples, owner, op.shapes[slot])
    for layout in _same_owners(op, slot, known):
        implied = transfer.by_rule(op, slot, layout)
        if implied and all(implied[index] == given for index, (_, given) in known.items()):
            return layout
    return None


def _by_trial(op: Operation, known: probe.Placed) -> dict[int, Layout]:
    """The same by measuring backwards, for an operation that cannot be measured forwards."""
    found = {}
    for slot in range(len(op.shapes)):
        dtype = Edge(op, slot).dtype
        for layout in _same_owners(op, slot, known) if dtype.is_floating_point else ():
            implied = probe.input_choices(op, {slot: layout})
            if all(given in map(completed, implied[index]) for index, (_, given) in known.items()):
                found[slot] = layout
                break
    return found
