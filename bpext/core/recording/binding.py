"""Show a recorded call on its module, as `input0` and `output`, while a rule or a hook runs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.graph.operations import Operation
from bpext.core.recording import kept, recorder
from bpext.core.recording.calls import MARKS, Call, tensors_in


class Binding:
    """What a `ModuleExtension` needs to know of the call that it is run for.

    Attributes:
        output_key: Where the quantity for the module's output is saved.
        input_keys: Where the rule's backpropagated quantity goes.
        starts: The call is a loss, so no quantity arrives.
        wants: Tells whether a parameter is to get a result.
        deliver: Takes a parameter and its result from this call.
        arrange: Puts the samples of an argument (by its key) or of the output (`None`) first.
        output_shape: That of the first output, with the samples first, if it is known.
        operation: The one that made the output, whose saved tensors a rule may read.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.output_key: Hashable = None
        self.input_keys: Sequence[Hashable] = ()
        self.starts = False
        self.output_shape: Sequence[int] | None = None
        self.operation: Operation | None = None
        self.wants: Callable[[Tensor], bool] = lambda parameter: False
        self.deliver: Callable[[Tensor, Any], None] = lambda parameter, result: None
        self.arrange: Callable[[int | str | None, Any], Any] = lambda key, value: value
        self._values: dict[str, Any] = {}

    def offers(self, name: str) -> bool:
        if name == "output":
            return name not in self.call.module._modules  # BERT has a child of that name.
        if not name.startswith("input") or not name[5:].isdecimal():
            return False
        return int(name[5:]) < len(self.call.args or ()) + len(self.call.kwargs)

    def value(self, name: str) -> Any:
        if name not in self._values:
            try:
                if name == "output":
                    self._values[name] = self.arrange(None, output_of(self.call))
                else:
                    key = argument_keys(self.call)[int(name[5:])]
                    self._values[name] = self.arrange(key, argument_of(self.call, key))
            except LookupError as error:
                raise AttributeError(
                    f"`{name}` of this {type(self.call.module).__name__} is not available "
                    f"({error}). The inputs of stock layers without parameters are not kept, nor "
                    "tensors that were changed in place. Use a subclass, or turn `inplace` off."
                ) from None
        return self._values[name]


def binding_of(module: nn.Module) -> Binding | None:
    buffers = module.__dict__["_buffers"]
    return buffers.binding if isinstance(buffers, _BoundBuffers) else None


class _BoundBuffers(dict[str, Any]):
    """`Module.__getattr__` looks here, so values can be made on demand, and on no class."""

    binding: Binding

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or self.binding.offers(name)

    def __missing__(self, name: str) -> Any:
        return self.binding.value(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made meanwhile gets ordinary buffers."""
        return dict, (list(self.items()),)


@contextmanager
def bound(binding: Binding) -> Iterator[None]:
    state = binding.call.module.__dict__
    original = state["_buffers"]
    buffers = state["_buffers"] = _BoundBuffers(original)
    buffers.binding = binding
    try:
        yield
    finally:
        state["_buffers"] = original
        original.update(
            {name: value for name, value in buffers.items() if not binding.offers(name)}
        )


@functools.cache
def _parameter_order(forward: Callable[..., Any]) -> dict[str, int]:
    return {name: i for i, name in enumerate(inspect.signature(forward).parameters)}


def argument_keys(call: Call) -> list[int | str]:
    """Positional arguments, then keyword arguments in the order of `forward`'s signature."""
    order = _parameter_order(type(call.module).forward) if len(call.kwargs) > 1 else {}
    keywords = sorted(call.kwargs, key=lambda name: order.get(name, len(order)))
    return [*range(len(call.args or ())), *keywords]


def argument_of(call: Call, key: int | str) -> Any:
    """An argument of the call; one that was not kept is computed again by its producer."""
    if call.args is None:
        raise LookupError("freed with the graph")
    try:
        return kept.restore(call.args[key] if isinstance(key, int) else call.kwargs[key])
    except LookupError:
        for argument in call.arguments:
            if argument.key == key and argument.node is not None:
                for mark in argument.node.metadata.get(MARKS, ()):
                    is_first = (mark.slot, mark.index, mark.base) == (argument.slot, 0, False)
                    if is_first and mark.call.args is not None:
                        return output_of(mark.call)
        raise


def output_of(call: Call) -> Tensor:
    """The call's first output, computed again if it is gone or was changed in place."""
    output = None if call.output is None else call.output.get()
    if output is not None:
        return output
    module, keys = call.module, argument_keys(call)
    if call.args is None or module.training != call.training:
        raise LookupError("the module has changed since")
    values = {key: argument_of(call, key) for key in keys}
    copies = {key: x.clone() if isinstance(x, Tensor) else x for key, x in values.items()}
    args = [value for key, value in copies.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in copies.items() if isinstance(key, str)}
    with replaying(module, call):
        return next(tensors_in(module.forward(*args, **kwargs)))


@contextmanager
def replaying(module: nn.Module, call: Call | None = None) -> Iterator[None]:
    """Run `module` as `call` did, and leave its buffers and the random streams untouched."""
    with ExitStack() as stack:
        for part in module.modules():
            buffers = part._buffers
            stack.callback(buffers.update, dict(buffers.items()))
            buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
        then = [] if call is None else call.random_state
        devices = {torch.device("cpu"), *(device for device, _ in then)}
        for device in devices | {parameter.device for parameter in module.parameters()}:
            stack.callback(_set_random_state, recorder.random_state(device))
        _set_random_state(then)
        if call is not None and call.autocast is not None:
            stack.enter_context(torch.autocast(*call.autocast))
        yield


def _set_random_state(states: list[tuple[torch.device, Tensor]]) -> None:
    for device, state in states:
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
