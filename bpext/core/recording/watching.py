"""Decide which calls of a model are watched, and how far.

A dispatch mode doubles the time of a narrow model. So only the first call of each signature is
watched to its end. If its outputs or its labels show the samples, later calls are not watched.
Otherwise each is, until the last of its data has met a parameter. What an earlier call has shown
decides only how much is recorded: a pass that finds too little raises, and asks for more.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.torch_api import Node
from bpext.core.watch import reading
from bpext.core.watch.memory import Place, counting
from bpext.core.watch.picks import Picks
from bpext.core.watch.reading import Reading
from bpext.core.watch.rules import Motion
from bpext.core.watch.tape import MET, Index, Sighting, Tape
from bpext.utils.reachable import reachable

_MOST_SIGNATURES = 64


@dataclass
class _Habit:
    """What the calls of one signature have needed.

    Attributes:
        samples: The largest batch that was watched to its end, since a larger one may be cut in
            pieces. It goes by which sizes were 1 or the batch's, since those can hide a fold.
        folds: An output had rows that were folded or picked from the samples.
        picked: The numbers of the outputs whose rows were picked or folded, if parts are compiled.
        last_module: The `id` of the module whose first return came next after the last meeting.
    """

    is_needed: bool = False
    samples: dict[Hashable, int] = field(default_factory=dict)
    meetings: int = 0
    folds: bool = False
    picked: frozenset[int] = frozenset()
    last_module: int | None = None


_habits: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Habit]] = weakref.WeakKeyDictionary()


class Watch:
    """The watch over one outermost call.

    Args:
        model: The module that is called.
        inputs: The tensors among its arguments.
        shape: That of the inputs which hold the samples. If it is empty, nothing is watched.
        axis: The model's `batch_dim`.

    Attributes:
        is_running: The dispatch mode is on.
        has_followed: The tape has followed the inputs from the start.
        is_complete: It has done so up to the outputs, or there is nothing to follow.
        is_needed: The outputs alone do not show the samples, so a plan is to read the tape.
        has_marks: `mark_samples` was called meanwhile, on a tensor with a history.
        marked_samples: How many samples its last mark on a tensor without one has stated.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: list[Tensor],
        shape: tuple[int, ...],
        axis: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.shape, self.axis, self.samples = shape, axis, shape[axis] if shape else 0
        self.tape = Tape([x for x in inputs if self._has_a_row_for_each(x)])
        self.is_running = self.has_marks = False
        self._picks: Picks | None = None
        self.marked_samples, self.is_complete = 0, self.samples < 2
        self._coincidences = tuple([(size == 1, size == self.samples) for size in shape])
        signature = model.training, axis, len(inputs), options_of(args, kwargs)
        habits = _habits.setdefault(model, {})
        if signature not in habits and len(habits) >= _MOST_SIGNATURES:
            habits.clear()
        self._habit = habits.get(signature) or habits.setdefault(signature, _Habit())
        is_larger = self.samples > self._habit.samples.get(self._coincidences, 1)
        self._learns = is_larger and _trains(model)
        self.is_needed = self._habit.is_needed and self.samples > 1
        # A loss on derivatives by the inputs, as a differential equation's, may skip the outputs.
        is_differentiated = self.samples > 1 and any([x.requires_grad for x in inputs])
        self.has_followed = self._learns or self.is_needed or is_differentiated
        if self.has_followed:
            self._start()

    def _has_a_row_for_each(self, x: Tensor) -> bool:
        has_axis = not x.is_nested and -x.ndim <= self.axis < x.ndim
        return has_axis and x.shape[self.axis] == self.samples

    def _start(self) -> None:
        self._mode = torch_api.Observer(self.tape.observe)
        self._returned: set[int] = set()
        self._last_module: int | None = None
        self._meetings, self._is_far_enough = self.tape.meetings, False
        self._mode.start()
        self.is_running = True

    def stop(self) -> None:
        if self.is_running and self._mode.stop():
            self.is_running = False
            self.tape.close()
            if self._picks is not None:
                self._picks.mode.stop()
                self._picks = None

    def at_a_graph(self) -> Picks | None:
        """Return what follows the samples through compiled parts, if this call is to learn."""
        if self._picks is None and self._learns and self.is_running and self._mode.is_on():
            self._picks = Picks(self.tape)
        return self._picks

    @property
    def picked(self) -> frozenset[int]:
        return self._habit.picked

    @property
    def has_folded(self) -> bool:
        return self._habit.folds

    @property
    def has_seen_batches(self) -> bool:
        """Whether the first input of an earlier call had a length above 1."""
        return bool(self._habit.samples)

    def mark(self, tensor: Tensor, owners: Tensor, samples: int) -> None:
        """Follow a tensor without a history, which `mark_samples` has given these owners."""
        if not self.is_running:
            self._start()
        self.tape.mark(tensor, owners)
        self.marked_samples = samples

    def after_call(self, module: nn.Module, outputs: Iterable[Tensor], outer: FrameType) -> None:
        """Note that a part has returned, and stop if that is far enough. `outer` runs the model."""
        tape, habit = self.tape, self._habit
        for output in outputs:
            tape.look_at(output)
        if self._meetings != tape.meetings:
            self._meetings, self._last_module = tape.meetings, None
        if self._last_module is None and id(module) not in self._returned:
            self._last_module = id(module)
        self._returned.add(id(module))
        if id(module) == habit.last_module and 0 < habit.meetings <= tape.meetings:
            self._is_far_enough = not self._learns
        if self._is_far_enough and self._mode.can_stop(outer):
            self.stop()

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Learn from a call that has been watched up to its outputs."""
        tape, habit = self.tape, self._habit
        for output in outputs:
            tape.look_at(output)
        if self._picks is not None:
            habit.picked |= self._picks.among(outputs, self.axis)
        outputs = [x for x in outputs if x.grad_fn is not None]
        sightings = list(map(tape.sighting, outputs))
        self.stop()
        self.is_complete, habit.meetings = self.has_followed, tape.meetings
        habit.last_module = self._last_module if self._meetings == tape.meetings else None
        if self._learns:
            habit.samples[self._coincidences] = self.samples
            habit.folds = habit.folds or self._has_folded_rows(sightings)
            if not (habit.is_needed or self.has_marks or tape.has_marked_meeting):
                self.is_needed = habit.is_needed = not self._shows_samples(outputs, sightings)

    def ask_for_more(self) -> None:
        """Have the next call of this signature watched to its end, and all later ones too."""
        self._habit.is_needed = True
        self._habit.samples.clear()

    def keep_watching(self) -> None:
        self._habit.is_needed = True

    def read(self, wanted: Sequence[Sighting], axis: int, widely: bool = False) -> list[Reading]:
        """Follow the slices along `axis` of the inputs that have the batch's shape.

        `widely` adds those of other shapes. Their length alone suggests that they hold samples,
        and that of a vector does not, since it may as well hold positions.
        """
        rank = min(2, len(self.shape))
        inputs = [x for x in self.tape.inputs if x.shape == self.shape]
        if widely:
            inputs += [x for x in self.tape.inputs if len(x.shape) >= rank]
        return reading.of_inputs(self.tape, wanted, inputs, axis)

    def owners_of_labels(self, labels: Sighting) -> Tensor | None:
        """Return the owners of a view of an input."""
        return reading.of_inputs(self.tape, [labels], self.tape.inputs, self.axis)[0].owners

    @torch_api.hidden_from_modes
    def _shows_samples(self, outputs: list[Tensor], sightings: list[Sighting]) -> bool:
        """Tell whether all data reaches the outputs through tensors that show its samples."""
        ends: set[Node] = {output.grad_fn for output in outputs}
        shown = set(ends)
        for output, found in zip(outputs, self.read(sightings, self.axis)):
            if not self._has_samples_in_order(output, found, len(outputs) == 1):
                shown.discard(output.grad_fn)  # A fused layer's output and state share a node.
        if not ends <= shown:
            labelled = self._labelled_losses()
            reached = _earlier_nodes(ends, shown)
            shown |= {x for x in reached if torch_api.sequence_number(x) in labelled}
        if not shown or _count_meetings(_earlier_nodes(ends, shown) - shown):
            return False
        return _count_meetings(_earlier_nodes(shown, ())) >= self.tape.meetings

    def _has_samples_in_order(self, output: Tensor, found: Reading, is_alone: bool) -> bool:
        if not self._has_a_row_for_each(output) or found.motion not in Motion.PAIRS | Motion.JOINED:
            return False
        if found.owners is None:  # Beside other outputs, a mixture may be a mean over the batch.
            return is_alone or bool(found.gap)
        return found.owners.equal(counting(output.shape, self.axis))

    @torch_api.hidden_from_modes
    def _has_folded_rows(self, outputs: list[Sighting]) -> bool:
        """Tell whether an output has more or fewer rows than samples, and each is of one."""
        axis = self.axis
        with_axis = [x for x in outputs if -len(x.place.shape) <= axis < len(x.place.shape)]
        readings = self.read([x for x in with_axis if x.place.shape[axis] != self.samples], axis)
        return any(x.owners is not None and x.owners.shape[axis] > 1 for x in readings)

    def _labelled_losses(self) -> set[int]:
        """Return the numbers of the nodes of losses whose target is an input, in its own order."""
        found = set()
        written = {x.region for step in self.tape.steps for x in step.outputs}
        unchanged = {x.region for x in self.tape.inputs} - written
        for time, step in enumerate(self.tape.steps):
            if step.schema.arguments[:2] != ("self", "target"):
                continue
            prediction, target = (x.place if isinstance(x, Index) else x for x in step.args[:2])
            if target.region in unchanged and self._agree(Sighting(time, prediction), target):
                found.add(step.node)
        return found

    def _agree(self, prediction: Sighting, target: Place) -> bool:
        labels = self.owners_of_labels(Sighting(0, target))
        if labels is None or sum(size > 1 for size in labels.shape) != 1:
            return False
        (found,) = self.read([prediction], self.axis)
        if found.owners is None:
            return bool(found.gap) or prediction.place.region < 0
        same_axis = found.owners.shape[: labels.ndim] == labels.shape
        return same_axis and found.owners.flatten().equal(labels.flatten())


def options_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return what may choose the model's way: flags, names, and what sorts of value it is given."""
    return *map(_kind_of, args), *kwargs, *map(_kind_of, kwargs.values())


def _kind_of(argument: Any) -> Hashable:
    if type(argument) is bool or (type(argument) is str and argument.isidentifier()):
        return str(argument)
    return argument.ndim if isinstance(argument, Tensor) else argument is None


def _trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _earlier_nodes(starts: Collection[Node], stops: Collection[Node]) -> set[Node]:
    """Return the starts and all that they were computed from, up to and with the stops."""
    return reachable(
        starts, lambda node: [] if node in stops else [x for x, _ in node.next_functions if x]
    )


def _count_meetings(nodes: Iterable[Node]) -> int:
    return sum(len(node.metadata.get(MET, ())) for node in nodes)
