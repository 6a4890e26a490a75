"""Tell which outputs of a call may have two rows of one sample, whatever values an index has."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from bpext.core import torch_api
from bpext.core.torch_api import Schema
from bpext.core.watch import reading
from bpext.core.watch.indexing import READS
from bpext.core.watch.rules import Motion
from bpext.core.watch.tape import Sighting, Tape

#: Stands for a compiled graph in which the data decides how many rows there are.
SELECTION = Schema("a selection")


class Picks:
    """Goes on with a copy of a tape, under a mode of its own, which starts at once."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape.without_meetings()
        self.mode = torch_api.Observer(self.tape.observe)
        self.mode.start(stays_compiled=True)

    def among(self, outputs: Sequence[Tensor], axis: int) -> set[int]:
        return picked(self.tape, [*map(self.tape.sighting, outputs)], axis)


@torch_api.hidden_from_modes
def picked(tape: Tape, outputs: Sequence[Sighting], axis: int) -> set[int]:
    """Return the numbers of the outputs whose rows along `axis` were picked or folded."""
    # A vector beside a batch may hold positions.
    inputs = [x for x in tape.inputs if len(x.shape) > 1] or tape.inputs
    readings = reading.of_inputs(tape, outputs, inputs, axis, for_any_index=True)
    found = set()
    for number, (output, (owners, motion, gap, _)) in enumerate(zip(outputs, readings)):
        shape = output.place.shape
        if not -len(shape) <= axis < len(shape):
            continue
        if owners is None:
            is_picked = gap in READS or gap == SELECTION.name
        else:
            # Samples on another axis leave this one to be taken literally, as resampled ones do.
            is_along = owners.numel() == owners.shape[axis] and motion is not Motion.RESAMPLED
            is_picked = is_along and len(owners[owners > 0].unique()) < shape[axis]
        if is_picked:
            found.add(number)
    return found
