"""Find what reads a view of the model's input, by comparing where the two lie in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.graph.operations import Edge, Operation
from bpext.core.recording.calls import Call, Origin
from bpext.core.recording.kept import is_ordinary, restore
from bpext.core.recording.records import Footprint, tensors_in
from bpext.core.samples.layout import Layout, layouts_of

_DATA_OPERANDS = ("indices", "input", "mat1", "mat2", "self", "other", "i1")


class View(NamedTuple):
    """A view of the input, or of a part of it."""

    shape: tuple[int, ...]
    layout: Layout | None


def find(
    origin: Origin, dim: int, calls: Sequence[Call], ops: Sequence[Operation]
) -> list[tuple[Call | Operation, View]]:
    """The calls that were given such a view, and the operations that saved one."""
    reads: list[Any] = [
        (call, *call.record.reads_input) for call in calls if call.record.reads_input
    ]
    for op in ops:
        for saved in saved_data(op.node, for_values=False).values():
            storage = saved.untyped_storage()
            bases = (base for base in origin.record.footprints if base.storage() is storage)
            reads += [(op, base, Footprint.of(saved)) for base in bases]
    return [(reader, _view(base, view, dim)) for reader, base, view in reads]


def target_of(origin: Origin, op: Operation) -> tuple[int, Footprint, Footprint] | None:
    """If `op` is a loss whose target views an argument: its number, its place and the target's."""
    arguments = origin.record.arguments()
    if arguments is None or not torch_api.has_saved_tensor(op.node, "target"):
        return None
    target = torch_api.saved_tensor(op.node, "target", False)
    with suppress(LookupError):
        for number, x in enumerate(tensors_in(restore(arguments.values))):
            both = is_ordinary(x) and is_ordinary(target)
            if both and x.untyped_storage() is target.untyped_storage():
                base, view = Footprint.of(x), Footprint.of(target)
                # A batch may be any slice of a data set that lies in memory as a whole.
                anywhere: dict[str, Any] = {"storage": None, "capacity": 0}
                view = view._replace(offset=view.offset - base.offset, **anywhere)
                return number, base._replace(offset=0, **anywhere), view
    return None


def is_labelled(origin: Origin, loss: Operation, dim: int, owned: Mapping[Edge, Layout]) -> bool:
    """Whether each row that the loss reads meets a target from its own sample's slice."""
    found, edge = target_of(origin, loss), loss.inputs[0]
    if found is None or edge is None or edge not in owned or len(found[1].shape) <= dim:
        return False
    _, base, view = found
    layout = _view(base, view, dim).layout
    return layout == owned[edge] and edge.shape[: layout.axis + 1] == view.shape[: layout.axis + 1]


def saved_data(node: torch_api.Node, *more: str, for_values: bool = True) -> dict[str, Tensor]:
    """The operands that a node has saved, by name."""
    names = (name for name in _DATA_OPERANDS + more if torch_api.has_saved_tensor(node, name))
    saved = {name: torch_api.saved_tensor(node, name, for_values) for name in names}
    return {name: x for name, x in saved.items() if isinstance(x, Tensor) and is_ordinary(x)}


def is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(torch_api.base_of(x), nn.Parameter)


def _view(base: Footprint, view: Footprint, dim: int) -> View:
    samples, step = base.shape[dim], base.stride[dim]
    for axis, (size, stride) in enumerate(zip(view.shape, view.stride)):
        if stride and step and step % stride == 0:
            inner = step // stride
            folded = math.prod(view.shape) == math.prod(base.shape)
            if size == samples * inner or (folded and size % (samples * inner) == 0):
                return View(view.shape, Layout(samples, axis, inner))
    # Only if the input fills its memory is every view of that memory a part of it.
    if math.prod(base.shape) != view.capacity or not step or not math.prod(view.shape):
        return View(view.shape, None)
    places = torch.tensor(view.offset, device="cpu")
    for size, stride in zip(view.shape, view.stride):
        places = places[..., None] + torch.arange(size, device="cpu") * stride
    return View(view.shape, next(iter(layouts_of(places // step % samples, samples)), None))
