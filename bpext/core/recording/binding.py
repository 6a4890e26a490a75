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
from bpext.core.recording.records import CallRecord, records_on, tensors_in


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
        pull: Multiplies columns by the transposed Jacobian, if the recorded nodes can.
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
        self.pull: Callable[[Tensor], Tensor | None] = lambda columns: None
        self._values: dict[str, Any] = {}
        self._needs_history = place is not None and torch.is_grad_enabled()

    def offers(self, name: str) -> bool:
        if name == "output":
            return name not in self.module._modules  # BERT has a child of that name.
        if not name.startswith("input") or not name[5:].isdecimal():
            return False
        return int(name[5:]) < self.record.positional + len(self.record.keywords)

    def value(self, name: str) -> Any:
        if name not in self._values:
            demand.arguments.add(self.module)
            key = None if name == "output" else argument_keys(self.record)[int(name[5:])]
            try:
                value = self._own_output() if key is None else self._argument(self.record, key)
            except LookupError as error:
                raise self._refusal(name, error) from None
            self._values[name] = self.arrange(key, value)
        return self._values[name]

    def _refusal(self, name: str, cause: LookupError) -> AttributeError:
        """Explain a missing value, and ask for it wherever this pass would have read it next."""
        for call in self._place[0].calls if self._place else ():
            if call.module._parameters or type(call.module) is type(self.module):
                demand.arguments.add(call.module)
                if name == "output":
                    demand.outputs.add(call.module)
        return AttributeError(
            f"`{name}` of this {type(self.module).__name__} is not available: {cause}. Name the "
            "rule, or open the block that has the hook, before the forward pass; or run the step "
            "again, since the module holds its tensors from now on. An input that is changed in "
            "place cannot be held, so turn `inplace` off."
        )

    def _checked(self, value: Any) -> Any:
        if self._needs_history and not value.requires_grad:
            raise LookupError(
                "under `create_graph` it needs its history, and only a forward hook of yours can "
                "hold an output with that"
            )
        return value

    def _held(self, record: CallRecord, key: int | str) -> Any:
        value = kept.restore(holding.held_by(record).values[key])
        has_history = any(x[0] == key and x[1] is not None for x in record.tensors)
        return self._checked(value) if has_history else value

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
        if surviving(self.record, None) is None and not holding.has_intact_output(self.record):
            demand.outputs.add(self.module)
        end = self._place[0].calls[self._place[1]].get(0) if self._place else None
        edge = None if end is None else (end.edge.op.node, end.edge.slot)
        try:
            return self._output(self.record, edge)
        except LookupError:
            if end is not None and end.view is None:
                with suppress(LookupError):
                    return self._as_argument(end.edge.op.node, end.edge.slot, self.record.made_at)
            raise

    def _output(self, record: CallRecord, edge: tuple[torch_api.Node, int] | None) -> Tensor:
        """Return the first output of a call, which is or reshapes the tensor at `edge`."""
        made = None if edge is None else torch_api.output_metadata(edge[0])[edge[1]]
        if (tensor := surviving(record, None)) is not None:
            return tensor
        if holding.has_intact_output(record) and not self._needs_history:
            output: Tensor = kept.restore(holding.held_by(record).output)
            return output
        module = record.module()
        if not holding.is_repeatable(module):
            self._checked(torch.empty(0))
            raise LookupError("nothing holds it, or it was changed in place")
        if not holding.is_unchanged(record):
            raise LookupError("nothing holds it, and the layer's weights or mode have changed")
        values = {key: self._argument(record, key) for key in argument_keys(record)}
        output = next(tensors_in(holding.by_its_function(module, values, record)))
        if made is not None and (made.dtype, math.prod(made.shape)) != (
            output.dtype,
            output.numel(),
        ):
            raise LookupError("nothing holds it, and the layer ran under autocast or has changed")
        return output

    def _from_other_calls(
        self, node: torch_api.Node, slot: int, version: int, reader: CallRecord
    ) -> Tensor:
        """Find a tensor among the arguments of other calls, or as the output of one."""
        with suppress(LookupError):
            return self._as_argument(node, slot, version)
        for producer, marks in records_on(node):
            is_it = marks[:3] == (0, slot, False) and producer.made_at == version
            if is_it and producer.model_call is not None and producer is not reader:
                with suppress(LookupError):
                    return self._output(producer, (node, slot))
        raise LookupError

    def _as_argument(self, node: torch_api.Node, slot: int, version: int) -> Tensor:
        readers = self._place[0].survey.readers if self._place else {}
        for record, key in readers.get((node, slot, version), ()):
            with suppress(LookupError):
                tensor: Tensor = self._held(record, key)
                return tensor
        raise LookupError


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
        """Give a copy of the module that is made meanwhile ordinary buffers."""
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
