"""Carry layouts forwards, from an operation's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from bpext.core import kinds
from bpext.core.graph import RESHAPES, Edge, Operation
from bpext.core.samples import probe, transfer
from bpext.core.samples.layout import Layout, completed, reshaped, whole

Owned = dict[Edge, Layout]
_CAN_ADD_SAMPLES = frozenset(
    ["Embedding", "EmbeddingBag", "Index", "IndexSelect", "Expand", "Repeat"]
)


def follow(ops: Iterable[Operation], seeds: Mapping[Edge, Layout]) -> Owned:
    """Extend `seeds` over `ops`, in forward order, for as long as samples stay apart."""
    owned = dict(seeds)
    for op in ops:
        known = {i: (e, owned[e]) for i, e in enumerate(op.inputs) if e is not None and e in owned}
        slots = [s for s, shape in enumerate(op.shapes) if shape and Edge(op, s) not in owned]
        if not known or not slots or len({layout.samples for _, layout in known.values()}) > 1:
            continue
        found = _of_one_sample(op, known) or {
            slot: layout for slot in slots if (layout := _by_rule(op, slot, known))
        }
        measured = found or probe.output_layouts(op, known)
        found = _by_trial(op, known) if measured is None else measured
        owned.update({Edge(op, slot): found[slot] for slot in slots if slot in found})
    return owned


def _of_one_sample(op: Operation, known: probe.Placed) -> dict[int, Layout]:
    """What is computed from one sample alone is that sample's, as in a loop over the batch."""
    layouts = [layout for _, layout in known.values()]
    samples, owners = layouts[0].samples, set().union(*(x.present() for x in layouts))
    if len(owners) != 1 or (samples > 1 and op.kind in kinds.MOVEMENTS | {"CopySlices"}):
        return {}
    (owner,) = owners
    return {slot: x for slot, shape in enumerate(op.shapes) if (x := whole(samples, owner, shape))}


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


def starts_here(op: Operation, layout: Layout) -> bool:
    """Whether samples with this layout can only have come from data, or from a broadcast."""
    of_model = [edge is not None and not _is_data(edge.op) for edge in op.inputs]
    if all(of_model) and op.kind not in _CAN_ADD_SAMPLES:
        return False
    implied = transfer.by_rule(op, 0, layout)
    if implied is None:
        on_leaves = all(edge is None or edge.op.rearranged_leaf for edge in op.inputs)
        return op.kind == "Function" and layout.axis == 0 and on_leaves
    return not any(found for found, ours in zip(implied, of_model) if ours)


def _is_data(op: Operation) -> bool:
    source = op.rearranged_leaf
    return source is not None and not isinstance(source.leaf, nn.Parameter)
