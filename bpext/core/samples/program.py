"""The operations that a model has applied to its input, to be tried on the input of a later step.

If they still give what that step's nodes have saved, the model has arranged its input as before,
whatever might have switched that. None of the user's code runs for this.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording import kept
from bpext.core.recording.records import tensors_in
from bpext.core.recording.replay import replaying

_NO_MODULE = nn.Module()


class _Slot:
    """Stands for a tensor that is given or computed. Step number `last` is the last to read it."""

    last = -1


class Program:
    """It is recorded by `give` and `add`, and holds no tensor that came from the input."""

    def __init__(self) -> None:
        self._inputs: list[_Slot] = []
        self._steps: list[tuple[Any, Any, Any, list[_Slot], list[_Slot]]] = []
        self._results: list[_Slot] = []
        self._slots: weakref.WeakKeyDictionary[Any, dict[Any, _Slot]] = weakref.WeakKeyDictionary()
        self._is_sound = True

    def give(self, inputs: Iterable[Tensor]) -> None:
        self._inputs = list(map(self._new_slot, inputs))

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        read: list[_Slot] = []
        if args and args[0] is result and isinstance(result, nn.Parameter):
            self._is_sound = False  # It would change the parameter again.
        if any(isinstance(x, torch.Generator) for x in kwargs.values()):
            self._is_sound = False  # It would use up the user's random numbers.
        args, kwargs = _mapped((args, kwargs), Tensor, lambda x: self._stand_in(x, read))
        for slot in read:
            slot.last = len(self._steps)
        made = list(map(self._new_slot, tensors_in(result)))
        self._steps.append((function, args, kwargs, read, made))

    def finish(self, results: Sequence[Tensor], length: int) -> bool:
        """Choose what `run` returns, after how many steps. Returns whether it can."""
        del self._steps[length:]
        found = [self._slot(x) for x in results]
        self._results = [slot for slot in found if slot is not None]
        for slot in self._results:
            slot.last = length
        self._slots.clear()
        return self._is_sound and len(self._results) == len(found)

    def run(self, arguments: kept.Arguments) -> list[Tensor]:
        """Raises if the arguments or the parameters no longer suit it."""
        inputs = tensors_in(kept.restore(arguments.values))
        with replaying(_NO_MODULE, arguments), torch_api.without_autocast(), torch.no_grad():
            values = {slot: x.clone() for slot, x in zip(self._inputs, inputs, strict=True)}

            def value_of(x: Any) -> Any:
                if isinstance(x, _Slot):
                    return values[x]
                found = kept.restore(x)
                if torch_api.is_freed(found):
                    torch_api.lenders[-1].lend()
                return found.clone() if found is x else found  # The operation may update a buffer.

            for number, (function, *given, read, made) in enumerate(self._steps):
                args, kwargs = _mapped(given, (Tensor, _Slot, weakref.ref), value_of)
                values.update(zip(made, tensors_in(function(*args, **kwargs))))
                for slot in read + made:
                    if slot.last <= number:
                        values.pop(slot, None)
        return [values[slot] for slot in self._results]

    def _slot(self, x: Tensor) -> _Slot | None:
        slots = self._slots.get(x.untyped_storage(), {}) if kept.is_ordinary(x) else {}
        return slots.get(_place_of(x)) if slots else None

    def _new_slot(self, x: Tensor) -> _Slot:
        slot = _Slot()
        self._is_sound &= kept.is_ordinary(x)
        if self._is_sound:
            self._slots.setdefault(x.untyped_storage(), {})[_place_of(x)] = slot
        return slot

    def _stand_in(self, x: Tensor, read: list[_Slot]) -> Any:
        if (slot := self._slot(x)) is not None:
            read.append(slot)
            return slot
        return weakref.ref(x) if isinstance(x, nn.Parameter) else x.detach()


def _place_of(x: Tensor) -> Any:
    """Autograd may hand on another object for the same numbers."""
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _mapped(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kinds):
        return change(value)
    if isinstance(value, (tuple, list)):
        return [_mapped(item, kinds, change) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(item, kinds, change) for key, item in value.items()}
    return value
