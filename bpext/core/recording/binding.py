"""Show a recorded call on its module, as `input0` and `output`, while a rule or a hook runs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge
from bpext.core.recording import demand, kept
from bpext.core.recording.calls import Call, CallGraph
from bpext.core.recording.excerpts import shows
from bpext.core.recording.records import CallRecord, records_on, tensors_in
from bpext.core.recording.replay import arguments_of, call_on_copies, replayed, replaying
from bpext.core.torch_api import version_of


class Binding:
    """What a `ModuleExtension` needs to know of the call that it is run for.

    Args:
        record: That of the call.
        place: The graph and the call in it, while their nodes are those of the record.

    Attributes:
        output_key: Where the quantity for the module's output is saved.
        input_keys: Where the rule's backpropagated quantity goes.
        starts: The call is a loss, so no quantity arrives.
        wants: Tells whether a parameter is to get a result.
        deliver: Takes a parameter and its result from this call.
        arrange: Puts the samples of an argument (by its key) or of the output (`None`) first.
        output_shape: That of the first output, with the samples first, if it is known.
    """

    def __init__(self, record: CallRecord, place: tuple[CallGraph, Call] | None = None) -> None:
        self.record, self.module, self._place = record, record.module(), place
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
            key = None if name == "output" else argument_keys(self.record)[int(name[5:])]
            with self.explaining(f"`{name}`"):
                self._values[name] = self.arrange(key, self._find(key))
        return self._values[name]

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except LookupError as error:
            # The error ends the pass, before the other modules that are read could be asked for.
            is_late = self.record.origin is not None and self.record.arguments is None
            for call in self._place[0].calls if self._place and is_late else ():
                if call.module._parameters or type(call.module) is type(self.module):
                    demand.ask(call.module)
            raise AttributeError(
                f"{what} of this {type(self.module).__name__} is not available "
                f"({error}). Set the rule before the forward pass, or run that pass again: "
                "the module keeps its inputs from now on. A tensor that is changed in place "
                "cannot be kept, so turn `inplace` off."
            ) from None

    def _find(self, key: int | str | None) -> Any:
        if self.record.arguments is None and (tensor := self._saved(key)) is not None:
            return tensor
        if key is not None:
            return argument_of(self.record, key)
        try:
            return output_of(self.record)
        except LookupError:
            if self.record.arguments or (output := self._output_from_saved()) is None:
                _keep_outputs(self.record)
                raise
            return output

    def _output_from_saved(self) -> Tensor | None:
        """Where the model's input is gone, a module that draws nothing can still run by itself."""
        replay = self.record.origin and self.record.origin.replay
        if not (self._place and replay and replay.seems_current(self.module)):
            return None
        if _may_be_stepped_early(self.module):  # No excerpt would show it.
            return None
        values = {key: self._saved(key) for key in argument_keys(self.record)}
        end = self._place[0].calls[self._place[1]].get(0)
        if end is None or any(value is None for value in values.values()):
            return None
        with replaying(self.module, replay.arguments):
            output = next(tensors_in(call_on_copies(self.module, values)))
            has_drawn = not kept.is_current(replay.arguments.random_state)
        return None if has_drawn or output.dtype != end.edge.dtype else output

    def _saved(self, key: int | str | None) -> Tensor | None:
        """An argument, or with `None` the output, if a node that has yet to run has saved it."""
        if (tensor := surviving(self.record, key)) is not None or self._place is None:
            return tensor
        graph, call = self._place
        ends: Any = [x for x in graph.arguments(call) if x.key == key]
        end = graph.calls[call].get(0) if key is None else next(iter(ends), None)
        if end is None or end.edge is None:
            return None
        tensor = _saved_at(graph, end.edge)
        return tensor if tensor is None or tensor.shape == end.shape else tensor.reshape(end.shape)


def _saved_at(graph: CallGraph, edge: Edge) -> Tensor | None:
    """The tensor or a reshaped one. A reader may have saved it after a change without a history."""
    readers = [op for op, index in graph.consumers[edge.op] if op.inputs[index] == edge]
    for op in (edge.op, *readers):
        for tensor in _saved_by(op.node):
            is_it = tensor.grad_fn is edge.op.node and tensor.output_nr == edge.slot
            if is_it and (op is edge.op or not version_of(tensor)):
                return tensor
    for op in readers:
        found = _saved_at(graph, Edge(op, 0)) if op.kind in kinds.RESHAPES else None
        if found is not None:
            return found
    return None


def _saved_by(node: torch_api.Node) -> list[Tensor]:
    if torch_api.is_python_function(node) and torch_api.clears_saved_tensors(node):
        return []
    try:
        return [] if torch_api.saves_through_hooks(node) else torch_api.all_saved(node)
    except RuntimeError:  # The node has run, or a tensor was changed in place.
        return []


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
    arguments = arguments_of(record)
    if _may_be_stepped_early(record.module()):
        _keep_outputs(record)
    needs_history = torch.is_grad_enabled()
    if arguments.output is not None and not needs_history:
        return arguments.output
    output = _called_again(record, arguments)
    if arguments.excerpt is None or shows(arguments.excerpt, output):
        return output
    if needs_history:
        raise LookupError(
            "its weights or its state have changed since, and under `create_graph` a copy will not "
            "do, so hold the tensor with a forward hook"
        )
    _keep_outputs(record)
    with suppress(LookupError):
        if (twin := replayed(record).output) is not None and shows(arguments.excerpt, twin):
            return twin
    raise LookupError(
        "its weights or its state have changed since, and nothing holds the tensor, as a forward "
        "hook of yours could"
    )


def _may_be_stepped_early(module: nn.Module) -> bool:
    """An optimiser in the backward pass steps the parts of a block before the block's turn."""
    return bool(module._modules) and torch_api.any_has_gradient_hooks(module.parameters())


def _keep_outputs(record: CallRecord) -> None:
    if record.origin is not None and (model := record.origin.module()) is not None:
        demand.keeping_outputs.add(model)


def _called_again(record: CallRecord, arguments: kept.Arguments) -> Tensor:
    module = record.module()
    if module.training != arguments.training and module._modules:
        raise LookupError("the module has changed since")
    values = {key: argument_of(record, key) for key in argument_keys(record)}
    training, module.training = module.training, arguments.training
    try:
        with replaying(module, arguments):
            return next(tensors_in(call_on_copies(module, values)))
    finally:
        module.training = training
