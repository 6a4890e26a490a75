"""Apply the rules to a tape, to learn who owns the numbers of the tensors on it.

A tensor that mixes samples has no owners, and counts as a constant wherever it is read, as the mean
of a batch does. This is work on the host, which callers hide from any dispatch mode.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from bpext.core import torch_api
from bpext.core.watch import rules
from bpext.core.watch.indexing import WRITES
from bpext.core.watch.memory import Memory, Place, counting, nobody
from bpext.core.watch.rules import Application, Mixed, Motion, NoRule, Operand
from bpext.core.watch.tape import MARK, Index, Sighting, Step, Tape


class Reading(NamedTuple):
    """What is known of one tensor.

    Attributes:
        owners: `None` if it holds no sample, mixes several, or has come through a gap.
        gap: The operation through which the samples could not be followed, if any.
        is_mixed: It mixes samples.
    """

    owners: Tensor | None = None
    motion: Motion = Motion.NONE
    gap: str = ""
    is_mixed: bool = False


_UNWATCHED = Reading()


def of_inputs(
    tape: Tape,
    wanted: Sequence[Sighting],
    inputs: Iterable[Place],
    axis: int,
    for_any_index: bool = False,
) -> list[Reading]:
    """Read some tensors, if slice n along `axis` of these inputs is sample n."""
    memories: dict[int, Memory] = {}
    samples = 0
    for place in inputs:
        samples = place.shape[axis]
        memories.setdefault(place.region, Memory(place, counting(place.shape, axis)))
    return _Reader(memories, samples, for_any_index=for_any_index).read(tape, wanted)


def of_marks(tape: Tape, wanted: Sequence[Sighting], samples: int) -> list[Reading]:
    """Read some tensors, if the samples are what `mark_samples` has stated."""
    return _Reader({}, samples, obeys_marks=True).read(tape, wanted)


@dataclass
class _Reader:
    """Has the owners in each region, and as its `states` the rest of what is known of it."""

    memories: dict[int, Memory]
    samples: int
    obeys_marks: bool = False
    for_any_index: bool = False
    states: dict[int, Reading] = field(default_factory=dict)

    def read(self, tape: Tape, wanted: Sequence[Sighting]) -> list[Reading]:
        """Apply only the steps that went into the wanted tensors."""
        events: list[Step | int] = []
        needed: set[int] = set()
        time = max((one.time for one in wanted), default=0)
        for number in sorted(range(len(wanted)), key=lambda number: -wanted[number].time):
            events += _leading_to(tape.steps[wanted[number].time : time], needed)
            time = wanted[number].time
            needed.add(wanted[number].place.region)
            needed.discard(-1)
            events.append(number)
        events += _leading_to(tape.steps[:time], needed)
        found = [Reading()] * len(wanted)
        for event in reversed(events):
            if isinstance(event, int):
                found[event] = self._reading(wanted[event].place)
            else:
                self._apply(event)
        return found

    def _reading(self, place: Place) -> Reading:
        state = self.states.get(place.region, _UNWATCHED)
        if place.region not in self.memories:
            return state
        try:
            owners = self.memories[place.region].read(place)
        except LookupError:
            return Reading(None, state.motion, "a view of overlapping or finely mixed memory")
        return state if owners.numel() == 1 and not owners else Reading(owners, state.motion)

    def _apply(self, step: Step) -> None:
        if step.schema is MARK:
            if self.obeys_marks:
                self._write(step.outputs[0], Reading(step.args[1]))
            return
        readings: list[Reading] = []
        named = step.schema.named(step.args, step.kwargs)
        given = {name: self._operands(value, readings) for name, value in named.items()}
        motions = [one.motion for one in readings if one.owners is not None]
        gap = next((one.gap for one in readings if one.gap), "")
        shapes = [x.shape for x in step.outputs]
        call = Application(step.schema.name, given, shapes, self.samples, self.for_any_index)
        if self.for_any_index and call.name in WRITES:  # What was picked is put into other rows.
            gap = readings[0].gap
        rule = rules.rule_for(step.schema)
        try:
            found = call.owners(rule) if motions else []
        except Mixed:
            found = []
        except NoRule:
            found, gap = [], call.name
        # Each term of a sum explains its rows, so the one that was moved least does.
        if rule is rules.pointwise:
            motions.sort(key=lambda motion: motion.value)
        motion = call.motion | next(iter(motions), Motion.NONE)
        reads_mixture = any([one.is_mixed for one in readings])
        if reads_mixture and call.motion is Motion.JOINED:
            motion |= Motion.POOLED
        for place, owners in zip(step.outputs, [*found, *[None] * len(step.outputs)]):
            # Beside a single sample, a mixture may be the state of a recurrence over the batch.
            if owners is None or (reads_mixture and owners.numel() == 1):
                is_mixed = reads_mixture or (bool(motions) and not gap)
                self._write(place, Reading(None, motion, gap, is_mixed))
            else:
                self._write(place, Reading(owners, motion))

    def _operands(self, value: Any, readings: list[Reading]) -> Any:
        """Turn the tensors in an argument into operands, and add their readings to the list."""
        if type(value) is list:
            return [self._operands(item, readings) for item in value]
        if not isinstance(value, (Place, Index)):
            return value
        place = value.place if isinstance(value, Index) else value
        readings.append(reading := self._reading(place))
        return Operand(place.shape, reading.owners, place.itemsize == 1, _unchanged(value))

    def _write(self, place: Place, reading: Reading) -> None:
        if place.region < 0:
            return
        owners, motion, gap, is_mixed = reading
        below = self.memories.pop(place.region, None)
        if owners is not None or below is not None:
            owners = nobody(*[1] * len(place.shape)) if owners is None else owners
            try:
                self.memories[place.region] = Memory(place, owners, below)
            except LookupError:
                gap = "a write into overlapping or finely mixed memory"
        earlier = self.states.get(place.region, _UNWATCHED)
        state = Reading(None, motion | earlier.motion, gap or earlier.gap, is_mixed)
        self.states[place.region] = state


def _leading_to(steps: Sequence[Step], needed: set[int]) -> list[Step]:
    """Return, last first, those that write to needed regions. What they read becomes needed."""
    found = []
    for step in reversed(steps):
        if any([place.region in needed for place in step.outputs]):
            needed.update(step.reads)
            found.append(step)
    return found


def _unchanged(index: Place | Index) -> Tensor | None:
    """Return the tensor of an index, if it still has the values that the operation saw."""
    if not isinstance(index, Index) or torch_api.is_fake(index.tensor):
        return None
    return index.tensor if torch_api.version_of(index.tensor) == index.version else None
