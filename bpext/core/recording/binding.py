"""Show a recorded call on its module, as `input0` and `output`, while a rule or a hook runs."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording import demand, holding, kept
from bpext.core.recording.calls import Call, CallGraph
from bpext.core.recording.records import CallRecord, is_stock, records_on, tensors_in


class Binding:
    """Tells a `ModuleExtension` or a hook of the call that it is run for.

    Args:
        record: The record of the call.
        place: The graph and the call in it, while their nodes are those of the record.
        is_late: Parameters that the call used may have received their gradients.

    Attributes:
        output_key: Where the quantity for the module's output is saved.
        input_keys: Where the rule's backpropagated quantity goes.
        input_places: Which of the module's tensors those are, and how many it has.
        starts: The call is a loss, so no quantity arrives.
        wants: Tells whether a parameter is to get a result.
        deliver: Takes a parameter and its result from this call.
        arrange: Puts the samples of an argument (by its key) or of the output (`None`) first.
        pull: Multiplies columns by the transposed Jacobian, if the recorded nodes can.
        output_shape: The shape of the first output, with the samples first, if it is known.
    """

    def __init__(
        self, record: CallRecord, place: tuple[CallGraph, Call] | None = None, is_late: bool = False
    ) -> None:
        self.record, self.module, self._place = record, record.module(), place
        self.output_key: Hashable = None
        self.input_keys: Sequence[Hashable] = ()
        self.input_places: tuple[list[int], int] = [0], 1
        self.starts = False
        self.output_shape: Sequence[int] | None = None
        self.wants: Callable[[Tensor], bool] = lambda parameter: False
        self.deliver: Callable[[Tensor, Any], None] = lambda parameter, result: None
        self.arrange: Callable[[int | str | None, Any], Any] = lambda key, value: value
        self.pull: Callable[[Tensor], Tensor | None] = lambda columns: None
        self._values: dict[str, Any] = {}
        self._needs_history = place is not None and torch.is_grad_enabled()
        self._is_late = is_late
        # A call that returns what it was given, as `nn.Identity` does, has no record of arguments.
        self._passes_through = record.model_call is None

    def offers(self, name: str) -> bool:
        """Tell whether `name` is that of one of the call's arguments, or of its output."""
        if name == "output":
            return name not in self.module._modules  # BERT has a child of that name.
        if self._passes_through:
            return name == "input0" and is_stock(type(self.module))
        if not name.startswith("input") or not name[5:].isdecimal():
            return False
        return int(name[5:]) < self.record.positional + len(self.record.keywords)

    def value(self, name: str) -> Any:
        """Return what is offered as `name`. Raises `AttributeError` if it cannot be had."""
        if name not in self._values:
            is_output = name == "output" or self._passes_through
            key = None if is_output else argument_keys(self.record)[int(name[5:])]
            if not self._passes_through:
                demand.arguments.add(self.module)
            try:
                value = self._own_output() if key is None else self._argument(self.record, key)
            except LookupError as error:
                self._ask_for_similar_modules(name)
                kind = type(self.module).__name__
                raise AttributeError(
                    f"`{name}` of this {kind} is not available: {error}."
                ) from None
            self._values[name] = self.arrange(key, value)
        return self._values[name]

    def _ask_for_similar_modules(self, name: str) -> None:
        """Ask for a missing value wherever this pass would have read it next."""
        for call in self._place[0].calls if self._place else ():
            is_similar = call.module._parameters or type(call.module) is type(self.module)
            if is_similar and call.record.model_call is not None:
                demand.arguments.add(call.module)
                if name == "output":
                    demand.outputs.add(call.module)

    def _held(self, record: CallRecord, key: int | str) -> Any:
        value = kept.restore(holding.held_by(record).values[key])
        had_history = any(x[0] == key and x[1] is not None for x in record.tensors)
        if self._needs_history and had_history and not value.requires_grad:
            raise LookupError(f"under `create_graph` it needs its history. {holding.ASK_IN_TIME}")
        return value

    def _argument(self, record: CallRecord, key: int | str) -> Any:
        if (tensor := surviving(record, key)) is not None:
            return tensor
        try:
            return self._held(record, key)
        except LookupError:
            for name, node, slot, _, _, version in record.tensors:
                if name == key and node is not None and not isinstance(node, Tensor):
                    with suppress(LookupError):
                        return self._from_other_calls(node, slot, version, record)
            raise

    def _own_output(self) -> Tensor:
        record = self.record
        if (tensor := surviving(record, None)) is not None:
            return tensor
        if not (self._passes_through or holding.has_intact_output(record)):
            demand.outputs.add(self.module)
        end = self._place[0].calls[self._place[1]].get(0) if self._place else None
        if not self._passes_through:
            with suppress(LookupError):
                return self._output(record, end and (end.edge.op.node, end.edge.slot))
        if end is not None and end.view is None:
            with suppress(LookupError):
                node, slot = end.edge.op.node, end.edge.slot
                return self._from_other_calls(node, slot, record.made_at, record)
        if self._passes_through:
            raise LookupError("it returned its input, which nothing holds. Use a forward hook")
        if self._needs_history:
            raise LookupError(
                "under `create_graph` it needs its history. Let a forward hook keep it"
            )
        raise LookupError(
            "nothing holds it unchanged, and it cannot be computed again from unchanged inputs and "
            f"weights. {holding.ASK_IN_TIME}"
        )

    def _output(self, record: CallRecord, edge: tuple[torch_api.Node, int] | None) -> Tensor:
        """Return the first output of a call, which is or reshapes the tensor at `edge`."""
        if (tensor := surviving(record, None)) is not None:
            return tensor
        if holding.has_intact_output(record) and not self._needs_history:
            output: Tensor = kept.restore(holding.held_by(record).output)
            return output
        module = record.module()
        if not (holding.is_repeatable(module) and holding.is_unchanged(record)):
            raise LookupError
        # An optimiser that steps inside the pass may write through `.data`, past all versions.
        if self._is_late and torch_api.any_has_gradient_hooks(module.parameters()):
            raise LookupError
        values = {key: self._argument(record, key) for key in argument_keys(record)}
        output = next(tensors_in(holding.by_its_function(module, values, record)))
        if edge is not None:  # A layer that held nothing has no note of autocast.
            made = torch_api.output_metadata(edge[0])[edge[1]]
            if made.dtype != output.dtype or math.prod(made.shape) != output.numel():
                raise LookupError
        return output

    def _from_other_calls(
        self, node: torch_api.Node, slot: int, version: int, asker: CallRecord
    ) -> Tensor:
        """Find a tensor among the arguments of other calls, or as the output of one."""
        readers = self._place[0].survey.readers if self._place else {}
        for reader, key in readers.get((node, slot, version), ()):
            with suppress(LookupError):
                tensor: Tensor = self._held(reader, key)
                return tensor
        for producer, marks in records_on(node):
            is_it = marks[:3] == (0, slot, False) and producer.made_at == version
            if is_it and producer.model_call is not None and producer is not asker:
                with suppress(LookupError):
                    return self._output(producer, (node, slot))
        raise LookupError


def binding_of(module: nn.Module) -> Binding | None:
    """Return the call that a module shows, if a rule or a hook is running for it."""
    buffers = module.__dict__["_buffers"]
    return buffers.binding if isinstance(buffers, _BoundBuffers) else None


class _BoundBuffers(dict[str, Any]):
    """Makes a call's values on demand, where `Module.__getattr__` looks for buffers."""

    binding: Binding

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or self.binding.offers(name)

    def __missing__(self, name: str) -> Any:
        return self.binding.value(name)

    def __delitem__(self, name: str) -> None:
        """Accept `del module.input0`, by which programs for BackPACK free memory."""
        self.pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the module that is made meanwhile ordinary buffers."""
        return dict, (list(self.items()),)


@contextmanager
def bound(binding: Binding) -> Iterator[None]:
    """Show a call on its module inside a `with` block."""
    state = binding.module.__dict__
    original = state["_buffers"]
    buffers = state["_buffers"] = _BoundBuffers(original)
    buffers.binding = binding
    try:
        yield
    finally:
        state["_buffers"] = original
        for name, value in buffers.items():
            if name in original or not binding.offers(name):
                original[name] = value


@functools.lru_cache(maxsize=128)
def _parameter_order(forward: Callable[..., Any]) -> dict[str, int]:
    return {name: i for i, name in enumerate(inspect.signature(forward).parameters)}


def argument_keys(record: CallRecord) -> list[int | str]:
    """List the positional arguments, then the keywords in the order of `forward`'s signature."""
    order = _parameter_order(type(record.module()).forward) if len(record.keywords) > 1 else {}
    keywords = sorted(record.keywords, key=lambda name: order.get(name, len(order)))
    return [*range(record.positional), *keywords]


def surviving(record: CallRecord, key: int | str | None) -> Tensor | None:
    """Return an argument, or with `None` the output, if something still holds it unchanged."""
    if key is None:
        reference, version = record.output, record.made_at
    else:
        reference, version = next((x[4:] for x in record.tensors if x[0] == key), (None, 0))
    tensor: Tensor | None = None if reference is None else reference()
    return tensor if tensor is not None and torch_api.version_of(tensor) == version else None
