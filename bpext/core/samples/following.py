"""Carry layouts forwards, from an operation's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from bpext.core.graph import kinds
from bpext.core.graph.kinds import RESHAPES
from bpext.core.graph.operations import Edge, Operation
from bpext.core.samples import assignments, probe, scattered, transfer
from bpext.core.samples.layout import Layout, completed, merge, reshaped, whole
from bpext.core.samples.measuring import Known

Owned = dict[Edge, Layout]


def follow(ops: Sequence[Operation], seeds: Mapping[Edge, Layout]) -> Owned:
    """Extend `seeds` over `ops`, in forward order, for as long as samples stay apart.

    A tensor that mixes the samples gets no layout, and counts as a constant where it is read.
    """
    owned = _follow(ops, seeds, looping=False)
    alone = [layout for layout in owned.values() if layout.owners and len(layout.present()) == 1]
    whole_ones = {layout.present().pop() for layout in alone if not layout.has_gaps()}
    loops = bool(alone) and len(whole_ones) == alone[0].samples
    return _follow(ops, seeds, looping=True) if loops else owned


def _follow(ops: Iterable[Operation], seeds: Mapping[Edge, Layout], looping: bool) -> Owned:
    """Follow once. `looping` says that the model takes each sample apart somewhere.

    Only then does what is joined to one sample's data, such as a class token, count as that
    sample's. Otherwise it may be the rest of the batch.
    """
    owned = dict(seeds)
    # A state that has passed from one single sample to the next is no constant to either.
    recurrent: set[Operation] = set()
    for op in ops:
        _add_siblings(op, owned)
        known = {i: owned[edge] for i, edge in enumerate(op.inputs) if edge and edge in owned}
        slots = [s for s, shape in enumerate(op.shapes) if shape and Edge(op, s) not in owned]
        are_single = all(layout.lone_owner() is not None for layout in known.values())
        if slots and are_single and any(edge and edge.op in recurrent for edge in op.inputs):
            recurrent.add(op)
        elif known and slots and len({layout.samples for layout in known.values()}) == 1:
            found = _outputs(op, slots, known, looping)
            for slot in set(slots) & found.keys():
                owned[Edge(op, slot)] = _despite_overwriting(op, slot, found[slot], known)
            if not found and are_single and len(_owners(known)) > 1:
                recurrent.add(op)
    return owned


def _add_siblings(op: Operation, owned: Owned) -> None:
    """Place a recurrent layer's outputs by one of them. Its inputs may be data without a layout."""
    axes = transfer.recurrent_axes(op)
    for slot, other in permutations(axes, 2):
        if (layout := owned.get(Edge(op, slot))) and layout.axis == axes[slot]:
            owned.setdefault(Edge(op, other), layout.on_axis(axes[other]))


def _outputs(op: Operation, slots: list[int], known: Known, looping: bool) -> Mapping[int, Layout]:
    """Find the layouts of the outputs by the cheapest way that knows them."""
    if found := _of_one_sample(op, known, looping):
        return found
    is_lone = not looping and next(iter(known.values())).samples > 1 and len(_owners(known)) == 1
    if not is_lone and (crossed := scattered.forwards(op, known)) is not None:
        return {} if crossed.layout is None else {0: crossed.layout}
    joins_others = op.kind in ("Cat", "Stack") and len(known) < len(op.inputs)
    if not (is_lone and joins_others):
        found = {slot: layout for slot in slots if (layout := _by_rule(op, slot, known))}
    if found := found or assignments.forwards(op, known):
        return found
    measured = probe.output_layouts(op, known, show_gaps=is_lone)
    return _by_trial(op, known) if measured is None else measured


def _owners(known: Known) -> set[int]:
    return set().union(*(layout.present() for layout in known.values()))


def _of_one_sample(op: Operation, known: Known, looping: bool) -> dict[int, Layout]:
    """Give a sample what is computed from it alone, as in a loop over the batch."""
    samples, owners = next(iter(known.values())).samples, _owners(known)
    if len(owners) != 1 or (samples > 1 and op.kind in kinds.MOVEMENTS | {"CopySlices"}):
        return {}
    if not looping and any(layout.has_gaps() for layout in known.values()):
        return {}
    (owner,) = owners
    return {slot: x for slot, shape in enumerate(op.shapes) if (x := whole(samples, owner, shape))}


def _despite_overwriting(op: Operation, slot: int, layout: Layout, known: Known) -> Layout:
    """Leave overwritten rows of a batch to their samples, as after `h[dropped] = token`."""
    shape = op.shapes[slot]
    if layout.has_gaps():
        for index, before in known.items():
            is_batch = op.input(index).shape == shape and before.is_plain(shape)
            if is_batch and merge(before, layout, shape) == before:
                return before
    return layout


def _same_owners(op: Operation, slot: int, known: Known) -> Iterator[Layout]:
    """Yield the known layout on each axis of an output that has its length."""
    index, layout = next(iter(known.items()))
    for axis, size in enumerate(op.shapes[slot]):
        if size == op.input(index).shape[layout.axis]:
            yield layout.on_axis(axis)


def _by_rule(op: Operation, slot: int, known: Known) -> Layout | None:
    """Return the output layout from which the backward rule arrives at the known ones."""
    if op.kind in RESHAPES:
        return reshaped(known[0], op.input(0).shape, op.shapes[slot])
    if op.kind in ("Select", "Unbind"):
        edge, given = op.input(0), known[0]
        if given.axis == op.option("dim") % len(edge.shape):
            index = slot if op.kind == "Unbind" else op.option("index")
            owner = given.owner_list(edge.shape[given.axis])[index]
            return whole(given.samples, owner, op.shapes[slot])
    for layout in _same_owners(op, slot, known):
        implied = transfer.by_rule(op, slot, layout)
        if implied and all(implied[index] == given for index, given in known.items()):
            return layout
    return None


def _by_trial(op: Operation, known: Known) -> dict[int, Layout]:
    """Measure backwards, for an operation that cannot be measured forwards."""
    found = {}
    for slot in range(len(op.shapes)):
        if not Edge(op, slot).dtype.is_floating_point:
            continue
        for layout in _same_owners(op, slot, known):
            implied = probe.input_choices(op, {slot: layout})
            if all(given in map(completed, implied[index]) for index, given in known.items()):
                found[slot] = layout
                break
    return found
