"""Run a recorded call again, for values that the forward pass did not keep."""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from bpext.core import torch_api
from bpext.core.recording import demand, kept
from bpext.core.recording.excerpts import agree, copy_of, excerpts
from bpext.core.recording.parts import Parts
from bpext.core.recording.records import (
    CallRecord,
    OriginRecord,
    Tree,
    tensors_in,
    thread,
    values_in,
)
from bpext.utils.generators import fork_rng, rewinder

# A larger buffer is a table or a mask, and no state that a call advances.
_LARGEST_STATE = 2**14
#: Those that a model may draw from: NumPy's, and the attributes of its parts in the first call.
generators: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def is_restored(module: nn.Module, buffer: Any) -> bool:
    """Whether a replay is right although the call changes this buffer."""
    if isinstance(module, _NormBase):  # It updates its statistics only when it does not read them.
        return True
    return module.training and type(buffer) is Tensor and buffer.numel() <= _LARGEST_STATE


class Replay:
    """The state in which an outermost call began, and a few of the numbers that it returned."""

    def __init__(
        self, parts: Parts, modules: list[Any], states: list[Any], arguments: kept.Arguments
    ) -> None:
        self.arguments, self.python_random = arguments, random.getstate()
        self.parts, self.rewinders = parts.references, _rewinders(modules[0], states)
        self.training = [state.get("training") for state in states]
        # Spectral normalisation and moving averages change their buffers, and then read them.
        self.buffers = [
            (place, name, buffer.detach().clone())
            for place, state in enumerate(states)
            if state.get("_buffers") and not isinstance(modules[place], _NormBase)
            for name, buffer in state["_buffers"].items()
            if is_restored(modules[place], buffer)
        ]
        self.excerpts: list[Tensor] = []
        self.records: dict[int, CallRecord] | None = None

    def note_outputs(self, outputs: list[Tensor]) -> None:
        self.excerpts = excerpts(outputs)

    def seems_current(self, module: nn.Module) -> bool:
        """Whether no run has differed, and this part has its modes and no buffer that moves on."""
        places = Tree([module]).places
        inside = {n: part for n, one in enumerate(self.parts) if (part := one()) in places}
        if self.records is not None or any(place in inside for place, *_ in self.buffers):
            return False
        return all(
            part is not None and part.training == self.training[n] for n, part in inside.items()
        )

    def run(self, module: nn.Module) -> dict[int, CallRecord]:
        """The records of the calls inside, each with its arguments."""
        if self.records is None:
            origin = OriginRecord(module, [], 0)
            origin.keeps_all, origin.collected = True, {}
            with self.restored(module, origin):
                output = call_on_copies(module, kept.restore(self.arguments.values))
            records, origin.collected = origin.collected, {}
            found = excerpts(outputs := list(tensors_in(output)))
            if len(found) != len(self.excerpts) or not all(map(agree, self.excerpts, found)):
                records.clear()
            elif self.arguments.excerpt is not None:
                self.arguments.output = copy_of(outputs[0])
            self.records = records
        if not self.records:  # Every module may ask, and the answer stays the same.
            raise LookupError("a second run of the model gave other outputs")
        return self.records

    @contextmanager
    def restored(self, module: nn.Module, origin: OriginRecord) -> Iterator[None]:
        """Put `module` into the state of the call. The calls inside then belong to `origin`."""
        tree = Tree([module])
        parts: list[Any] = [reference() for reference in self.parts]
        if any(part is None for part in parts):
            raise LookupError("the model has changed since")
        with ExitStack() as stack:
            for lender in torch_api.lenders[-1:]:
                stack.enter_context(lender.second_run())
            stack.enter_context(replaying(module, self.arguments))
            stack.enter_context(torch.enable_grad())
            stack.callback(setattr, thread, "open_calls", thread.open_calls)
            for state in tree.states:
                stack.callback(state.update, dict(state))
            for part, training in zip(parts, self.training):
                if training is not None and part in tree.places:
                    part.training = training
            for place, name, buffer in self.buffers:
                if parts[place] in tree.places:
                    parts[place]._buffers[name] = buffer.clone()
            stack.enter_context(fork_rng([]))
            for forward in _rewinders(module, tree.states):
                stack.callback(forward)
            random.setstate(self.python_random)
            for rewind in self.rewinders:
                rewind()
            thread.open_calls = [enclosing := CallRecord(lambda: None, origin)]
            enclosing.frame = sys._getframe(2)  # That of the `with` statement.
            stack.callback(delattr, enclosing, "frame")
            yield


def _rewinders(model: nn.Module, states: list[Any]) -> list[Any]:
    if (own := generators.get(model)) is None:
        candidates = [sys.modules.get("numpy.random"), *values_in(states)]
        own = generators[model] = list(filter(rewinder, candidates))
    return list(map(rewinder, own))


def arguments_of(record: CallRecord) -> kept.Arguments:
    """Those that the call kept, or else those of its twin in a replay. Raises `LookupError`."""
    if record.arguments is None:
        if record.origin is None:
            raise LookupError("the call only passed a tensor through")
        demand.ask(record.module())
        record.arguments, record.borrowed = replayed(record), True
    return record.arguments


def replayed(record: CallRecord) -> kept.Arguments:
    """What the call's twin in a replay has kept. Raises `LookupError`."""
    origin = record.origin
    if origin is None or origin.replay is None or (model := origin.module()) is None:
        raise LookupError("freed with the graph")
    twins = origin.replay.run(model)
    twin = origin.replay if record.outermost else twins.get(record.number)
    if twin is None or not (record.outermost or twin.module() is record.module()):
        raise LookupError("a second run of the model made other calls")
    arguments: kept.Arguments = twin.arguments
    return arguments


def call_on_copies(module: nn.Module, values: Mapping[int | str, Any]) -> Any:
    """Run `forward`, which may change its arguments in place."""
    copies = {key: x.clone() if isinstance(x, Tensor) else x for key, x in values.items()}
    args = [value for key, value in copies.items() if isinstance(key, int)]
    return module.forward(*args, **{key: x for key, x in copies.items() if isinstance(key, str)})


@contextmanager
def replaying(module: nn.Module, arguments: kept.Arguments | None = None) -> Iterator[None]:
    """Run `module` in the state of a call, and leave its buffers and the random streams alone."""
    with ExitStack() as stack:
        for part in module.modules():
            for name, buffer in list(part._buffers.items()):
                stack.callback(part._buffers.__setitem__, name, buffer)
                if buffer is not None:
                    part._buffers[name] = buffer.clone()
        then = [] if arguments is None else arguments.random_state
        devices = {torch.device("cpu"), *(device for device, _ in then)}
        for device in devices | {parameter.device for parameter in module.parameters()}:
            stack.callback(_set_random_state, kept.random_state(device))
        _set_random_state(then)
        if arguments is not None and arguments.autocast is not None:
            stack.enter_context(torch.autocast(*arguments.autocast))
        yield


def _set_random_state(states: list[tuple[torch.device, Tensor]]) -> None:
    for device, state in states:
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
