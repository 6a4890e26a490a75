"""Show a recorded call on its module, as `input0` and `output`, while a rule or a hook runs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from bpext.core.recording import demand, kept
from bpext.core.recording.records import CallRecord, records_on, tensors_in
from bpext.core.recording.replay import arguments_of, call_on_copies, replaying
from bpext.core.torch_api import version_of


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
    """

    def __init__(self, record: CallRecord) -> None:
        self.record, self.module = record, record.module()
        self.output_key: Hashable = None
        self.input_keys: Sequence[Hashable] = ()
        self.starts = False
        self.output_shape: Sequence[int] | None = None
        self.wants: Callable[[Tensor], bool] = lambda parameter: False
        self.deliver: Callable[[Tensor, Any], None] = lambda parameter, result: None
        self.arrange: Callable[[int | str | None, Any], Any] = lambda key, value: value
        self._values: dict[str, Any] = {}

    def offers(self, name: str) -> bool:
        if name == "output":
            return name not in self.module._modules  # BERT has a child of that name.
        if not name.startswith("input") or not name[5:].isdecimal():
            return False
        return int(name[5:]) < self.record.positional + len(self.record.keywords)

    def value(self, name: str) -> Any:
        if name not in self._values:
            demand.ask(self.module)
            try:
                if name == "output":
                    self._values[name] = self.arrange(None, output_of(self.record))
                else:
                    key = argument_keys(self.record)[int(name[5:])]
                    self._values[name] = self.arrange(key, argument_of(self.record, key))
            except LookupError as error:
                raise AttributeError(
                    f"`{name}` of this {type(self.module).__name__} is not available "
                    f"({error}). Set the rule before the forward pass, or run that pass again: "
                    "the module keeps its inputs from now on. A tensor that is changed in place "
                    "cannot be kept, so turn `inplace` off."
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
    state = binding.module.__dict__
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


@functools.lru_cache(maxsize=128)
def _parameter_order(forward: Callable[..., Any]) -> dict[str, int]:
    return {name: i for i, name in enumerate(inspect.signature(forward).parameters)}


def argument_keys(record: CallRecord) -> list[int | str]:
    """Positional arguments, then keyword arguments in the order of `forward`'s signature."""
    order = _parameter_order(type(record.module()).forward) if len(record.keywords) > 1 else {}
    keywords = sorted(record.keywords, key=lambda name: order.get(name, len(order)))
    return [*range(record.positional), *keywords]


def surviving(record: CallRecord, key: int | str | None) -> Tensor | None:
    """An argument, or with `None` the output, if something still holds it unchanged."""
    found = [x[4:] for x in record.tensors if x[0] == key]
    for reference, version in [(record.output, record.output_version)] if key is None else found:
        if (
            reference is not None
            and (tensor := reference()) is not None
            and version_of(tensor) == version
        ):
            return tensor
    return None


def argument_of(record: CallRecord, key: int | str) -> Any:
    """An argument of the call; one that was changed since is computed again by its producer."""
    if record.arguments is None and (tensor := surviving(record, key)) is not None:
        return tensor
    try:
        return kept.restore(arguments_of(record).values[key])
    except LookupError:
        for name, node, slot, *_ in record.tensors:
            if name == key and node is not None and not isinstance(node, Tensor):
                for producer, marks in records_on(node):
                    if marks[:3] == (0, slot, False) and producer.origin is not None:
                        return output_of(producer)
        raise


def output_of(record: CallRecord) -> Tensor:
    """The call's first output, computed again if it is gone or was changed in place."""
    if (output := surviving(record, None)) is not None:
        return output
    module, arguments = record.module(), arguments_of(record)
    if module.training != arguments.training and module._modules:
        raise LookupError("the module has changed since")
    values = {key: argument_of(record, key) for key in argument_keys(record)}
    training, module.training = module.training, arguments.training
    try:
        with replaying(module, arguments):
            return next(tensors_in(call_on_copies(module, values)))
    finally:
        module.training = training
