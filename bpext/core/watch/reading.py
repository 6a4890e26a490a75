"""Apply the rules to a tape, to learn who owns the numbers of the tensors on it.

A tensor that mixes samples has no owners, and counts as a constant wherever it is read, as the mean
of a batch does. This is work on the host, which callers hide from any dispatch mode.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.watch import rules
from bpext.core.watch.indexing import WRITES
from bpext.core.watch.memory import Memory, Place, compact, counting, nobody
from bpext.core.watch.rules import Application, Mixed, Motion, Operand
from bpext.core.watch.tape import MARK, Index, Sighting, Step, Tape

#: What a rule raises for operands that it does not expect, such as sparse or fake ones.
FAILURES = RuntimeError, LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError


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


class _State(NamedTuple):
    """The same of a region."""

    memory: Memory | None = None
    motion: Motion = Motion.NONE
    gap: str = ""
    is_mixed: bool = False


_UNWATCHED = _State()


def of_inputs(
    tape: Tape,
    wanted: Sequence[Sighting],
    inputs: Iterable[Place],
    axis: int,
    for_any_index: bool = False,
) -> list[Reading]:
    """Read some tensors, if slice n along `axis` of these inputs is sample n."""
    states: dict[int, _State] = {}
    samples = 0
    for place in inputs:
        samples = place.shape[axis]
        states.setdefault(place.region, _State(Memory(place, counting(place.shape, axis))))
    return _Reader(states, samples, for_any_index=for_any_index).read(tape, wanted)


def of_marks(tape: Tape, wanted: Sequence[Sighting], samples: int) -> list[Reading]:
    """Read some tensors, if the samples are what `mark_samples` has stated."""
    return _Reader({}, samples, obeys_marks=True).read(tape, wanted)


@dataclass
class _Reader:
    states: dict[int, _State]
    samples: int
    obeys_marks: bool = False
    for_any_index: bool = False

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
        try:
            owners = None if state.memory is None else state.memory.read(place)
        except LookupError:
            return Reading(None, state.motion, "a view of overlapping or finely mixed memory")
        if owners is None or (owners.numel() == 1 and not owners):
            return Reading(None, state.motion, state.gap, state.is_mixed)
        return Reading(owners, state.motion)

    def _apply(self, step: Step) -> None:
        if step.schema is MARK:
            if self.obeys_marks:
                self._write(step.outputs[0], Reading(step.args[1]))
            return
        readings: list[Reading] = []
        named = dict(zip(step.schema.arguments, step.args), **step.kwargs)
        given = {name: self._operands(value, readings) for name, value in named.items()}
        if not named:  # Without a schema, the arguments have no names.
            self._operands(step.args, readings)
        motions = [one.motion for one in readings if one.owners is not None]
        gap = next((one.gap for one in readings if one.gap), "")
        shapes = [x.shape for x in step.outputs]
        call = Application(step.schema.name, given, shapes, self.samples, self.for_any_index)
        if self.for_any_index and call.name in WRITES:  # What was picked is put into other rows.
            gap = readings[0].gap
        rule = rules.rule_for(step.schema)
        found: Sequence[Tensor | None] = []
        if motions and rule is None:
            gap = call.name
        elif motions and rule is not None:
            try:
                found = list(map(fitted, rule(call), call.shapes))
            except Mixed:
                pass
            except FAILURES:
                gap = call.name
        # Each term of a sum explains its rows, so the one that was moved least does.
        if rule is rules.pointwise:
            motions.sort(key=lambda motion: motion.value)
        motion = call.motion | next(iter(motions), Motion.NONE)
        reads_mixture = any([one.is_mixed for one in readings])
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
        values = functools.partial(_values_of, value)
        return Operand(place.shape, reading.owners, place.itemsize == 1, values)

    def _write(self, place: Place, reading: Reading) -> None:
        if place.region < 0:
            return
        earlier = self.states.get(place.region, _UNWATCHED)
        owners, motion, gap, is_mixed = reading
        memory = None
        if owners is not None or earlier.memory is not None:
            owners = nobody(*[1] * len(place.shape)) if owners is None else owners
            try:
                memory = Memory(place, owners, earlier.memory)
            except LookupError:
                gap = "a write into overlapping or finely mixed memory"
        state = _State(memory, motion | earlier.motion, gap or earlier.gap, is_mixed)
        self.states[place.region] = state


def _leading_to(steps: Sequence[Step], needed: set[int]) -> list[Step]:
    """Return, last first, those that write to needed regions. What they read becomes needed."""
    found = []
    for step in reversed(steps):
        if any([place.region in needed for place in step.outputs]):
            needed.update(step.reads)
            found.append(step)
    return found


def fitted(owners: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """Give owners the rank of their tensor. Those of a reduced loss do not fit, and are none."""
    if owners is None or owners.ndim > len(shape):
        return None
    if owners.ndim < len(shape):
        owners = owners[(None,) * (len(shape) - owners.ndim)]
    if any([own not in (1, size) for own, size in zip(owners.shape, shape)]):
        return None
    return compact(owners) if sum([size > 1 for size in owners.shape]) > 1 else owners


def _values_of(index: Place | Index) -> Tensor:
    if not isinstance(index, Index) or torch_api.version_of(index.tensor) != index.version:
        raise LookupError("the index was changed in place")
    if torch_api.is_fake(index.tensor):
        raise LookupError("a traced index has no values")
    return on_host(index.tensor)


def on_host(values: Tensor) -> Tensor:
    """Copy an index or a mask to the CPU, without the repetitions of an expanded one."""
    distinct = values[tuple(slice(None if step else 1) for step in values.stride())]
    dtype = torch.bool if values.element_size() == 1 else torch.long
    return distinct.to("cpu", dtype).expand(values.shape)
