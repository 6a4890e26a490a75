"""The record of a forward call. It lives in the autograd graph, never on the module."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.graph.operations import node_and_slot
from bpext.core.recording import kept

#: Keys of a node's metadata: module outputs, `mark_samples`, and calls under `disable`.
MARKS, STATED, DISABLED = "bpext", "bpext_samples", "bpext_disabled"

#: A call's record, the number of its output, the node's slot, and whether the node made only the
#: base of that output. A later in-place operation cuts a view's own node out of the graph.
Mark = tuple["CallRecord", int, int, bool]
#: A tensor argument: its key, its node (or itself, if it is a trainable leaf), the slot there, its
#: shape, a weak reference and its version. Every call makes these, and plain tuples are quickest.
TensorRecord = tuple[int | str, Any, int, torch.Size, "weakref.ref[Tensor]", int]


class Footprint(NamedTuple):
    """Where a tensor lies in memory. It tells a view of the model's input from other data."""

    storage: weakref.ref[Any]
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    capacity: int

    @classmethod
    def of(cls, tensor: Tensor) -> Footprint:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        capacity = storage.nbytes() // tensor.element_size()
        return cls(weakref.ref(storage), tensor.shape, tensor.stride(), offset, capacity)


class OriginRecord:
    """An outermost call of an extended module: the one whose outputs define the samples.

    Attributes:
        declared: The module is the one that `extend` was given, not a part of it.
        samples: The batch size according to the first tensor input, if it has that axis.
        packed: The owner of each row, for outputs that are the data of a `PackedSequence`.
        order: Set by `call_for_per_sample_grads`, which needs no `backpack` block.
        replay: What it takes to run the call again, for as long as the graph is alive.
        keeps_all: The call cannot be run again, so the calls inside keep their arguments.
        collected: The records of those calls, if this is a replay.
    """

    def __init__(self, module: nn.Module, inputs: list[Tensor], start: int) -> None:
        self.module = weakref.ref(module)
        self.batch_dim: int = module.__dict__.get("_bpext_batch_dim", 0)
        self.declared: bool = "_bpext_root" in module.__dict__
        self.start, self.end, self.calls = start, 2**63, 0
        self.output_shapes: list[torch.Size] = []
        self.packed: dict[int, tuple[int, ...]] = {}
        self.order: Any = None
        self.replay: Any = None
        self.keeps_all = False
        self.collected: list[CallRecord] | None = None
        dim = self.batch_dim
        batched = [x for x in inputs if not x.is_nested and -x.ndim <= dim < x.ndim]
        self.samples = batched[0].shape[dim] if batched else None
        self.float_batches = [x.shape[dim] for x in batched if x.is_floating_point()]
        self.takes_positions = bool(inputs) and inputs[0].ndim == 1 and not self.float_batches
        alike = [x for x in batched if x.shape == batched[0].shape and kept.is_ordinary(x)]
        self.footprints = [Footprint.of(x) for x in alike]
        self.input_edges = [node_and_slot(x) for x in alike if x.requires_grad]


class CallRecord:
    """One call of a module, and the range of nodes that it created.

    Most calls keep no tensor alive. The class attributes are the defaults of what few calls set.

    Attributes:
        number: How many calls its origin had made before.
        positional: The number of positional arguments, and `keywords` the names of the others.
        output: A weak reference to the first output, and that tensor's version.
        arguments: The values, if a rule or a hook is expected to ask for them.
        held: The module, if nothing else may be holding it.
        view_shapes: Those of the outputs that are also marked on their base.
        reads_input: The model's input, and how the first argument views its memory, if it does.
        borrowed: The arguments come from a replay.
        pinned: A running pass still needs the arguments, and releases them itself.
    """

    outermost = pinned = borrowed = False
    keywords: tuple[str, ...] = ()
    output: tuple[weakref.ref[Tensor], int] | None = None
    output_count = 1
    arguments: kept.Arguments | None = None
    held: nn.Module | None = None
    view_shapes: Mapping[int, torch.Size] = {}
    reads_input: tuple[Footprint, Footprint] | None = None

    def __init__(self, module: nn.Module, origin: OriginRecord | None, number: int) -> None:
        self.module: Any = weakref.ref(module)
        self.origin, self.number = origin, number
        self.start = self.end = self.positional = 0
        self.tensors: list[TensorRecord] = []

    def spans(self, node: torch_api.Node) -> bool:
        return self.start <= torch_api.sequence_number(node) < self.end

    def release(self) -> None:
        self.held = self.arguments = None
        if self.outermost and self.origin is not None:
            self.origin.replay = None

    def release_with_graph(self, grad_inputs: Any, grad_outputs: Any) -> None:
        """A node hook: let go of the arguments when autograd lets go of its saved tensors."""
        if not self.pinned and not torch_api.pass_keeps_graph():
            self.release()


def modules_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Each module once, breadth first. `Module.modules` takes five times as long."""
    found = list(roots)
    seen: set[Any] = {None, *found}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def is_stock(module_type: type) -> bool:
    return module_type.__module__.startswith("torch.nn.modules.")


def is_loss_type(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


def is_plain_container(module: nn.Module) -> bool:
    """Whether the module only passes data between its children, so that no rule is for it."""
    return isinstance(module, torch.fx.GraphModule) or (
        not module._parameters
        and (type(module).forward is nn.Sequential.forward or hasattr(module, "_only_routes"))
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in order."""
    return (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves_in(value))


def leaves_in(value: Any) -> list[Any]:
    """The tensors and packed sequences. Unlike a pytree, this opens classes nobody registered."""
    if isinstance(value, (Tensor, PackedSequence)):
        return [value]
    if isinstance(value, (tuple, list)):
        return [leaf for item in value if item is not None for leaf in leaves_in(item)]
    if isinstance(value, Mapping):
        return leaves_in(list(value.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return leaves_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
    return []
