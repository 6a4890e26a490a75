"""The record of a forward call. It lives in the autograd graph, never on the module."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.recording import kept
from bpext.core.samples.layout import Layout

#: Keys of a node's metadata: module outputs, `mark_samples`, and calls under `disable`.
MARKS, STATED, DISABLED = "bpext", "bpext_samples", "bpext_disabled"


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


class Argument(NamedTuple):
    """A tensor that a module was called with. `node` is `None` if it needs no gradient."""

    key: int | str
    node: torch_api.Node
    slot: int
    shape: torch.Size
    address: int


def edge_of(tensor: Tensor) -> tuple[torch_api.Node, int]:
    """The node that takes the tensor's gradient, if it needs one, and the slot there."""
    if tensor.grad_fn is None and tensor.requires_grad:
        return torch.autograd.graph.get_gradient_edge(tensor)[:2]
    return tensor.grad_fn, tensor.output_nr


class Origin:
    """An outermost call of an extended module: the one whose outputs define the samples.

    Attributes:
        declared: The module is the one that `extend` was given, not a part of it.
        samples: The batch size according to the first tensor input, if it has that axis.
        packed: The layout of outputs that are the data of a `PackedSequence`, by their index.
        standing: Set by `call_for_per_sample_grads`, which needs no `backpack` block.
    """

    def __init__(self, module: nn.Module, inputs: list[Tensor], start: int) -> None:
        self.module = weakref.ref(module)
        self.batch_dim: int = module.__dict__["_bpext_batch_dim"]
        self.declared: bool = module.__dict__.get("_bpext_root", False)
        self.start, self.end = start, 2**63
        self.output_shapes: list[torch.Size] = []
        self.packed: dict[int, Layout] = {}
        self.standing: Any = None
        batched = [x for x in inputs if not x.is_nested and self.axis(x.shape) is not None]
        self.samples = batched[0].shape[self.batch_dim] if batched else None
        self.float_batches = {x.shape[self.batch_dim] for x in batched if x.is_floating_point()}
        self.takes_positions = bool(inputs) and inputs[0].ndim == 1 and not self.float_batches
        alike = [x for x in batched if x.shape == batched[0].shape and kept.is_ordinary(x)]
        self.footprints = [Footprint.of(x) for x in alike]
        self.input_edges = [edge_of(x) for x in alike if x.requires_grad]

    def axis(self, shape: torch.Size) -> int | None:
        """The position of `batch_dim` in `shape`."""
        return self.batch_dim % len(shape) if -len(shape) <= self.batch_dim < len(shape) else None

    def spans(self, sequence: int) -> bool:
        return self.start <= sequence < self.end


class Call:
    """One call of a module: its arguments, and the range of nodes that it created.

    Attributes:
        settings: Those of a module of torch's own, if nothing has changed what it computes.
        reads_input: How the first argument views the memory of the model's input, if it does.
        pinned: A running pass still needs the arguments, and releases them itself.
        stored: A descendant keeps an activation as an attribute, and so refers to the graph.
    """

    def __init__(self, module: nn.Module, origin: Origin | None, start: int) -> None:
        self._held: nn.Module | None = module
        self._module = weakref.ref(module)
        self.origin, self.start, self.end = origin, start, start
        self.training = module.training
        self.pinned = self.outermost = self.stored = False
        self.settings: list[Any] | None = None
        self.args: tuple[Any, ...] | None = None
        self.kwargs: dict[str, Any] = {}
        self.arguments: list[Argument] = []
        self.output: kept.Kept | None = None
        self.output_count = 0
        self.reads_input: tuple[Footprint, Footprint] | None = None
        self.random_state: list[tuple[torch.device, Tensor]] = []
        self.autocast: tuple[str, torch.dtype] | None = None

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module

    @property
    def stock(self) -> bool:
        """Whether the module is one of torch's own, and still describes what this call computed."""
        if self.settings is None or self.settings != settings_of(self.module):
            return False
        return all(x.is_intact() for x in self.args or () if isinstance(x, kept.Hooked))

    @property
    def alive(self) -> bool:
        return self._module() is not None

    def spans(self, sequence: int) -> bool:
        return self.start <= sequence < self.end

    def release(self) -> None:
        self._held, self.args, self.kwargs, self.random_state = None, None, {}, []

    def release_with_graph(self, grad_inputs: Any, grad_outputs: Any) -> None:
        """A node hook: let go of the arguments when autograd lets go of its saved tensors."""
        if not self.pinned and not torch_api.pass_keeps_graph():
            self.release()


def settings_of(module: nn.Module) -> list[Any]:
    """The options and tensors that a stock layer's rule reads. They can change between calls."""
    state = module.__dict__
    options = [state.get(name) for name in getattr(type(module), "__constants__", ())]
    if not module.training:  # Running statistics are read then, and updated in place otherwise.
        options += [torch_api.version_of(x) for x in module._buffers.values() if x is not None]
    tensors = [*module._parameters.values(), *module._buffers.values(), *options]
    return [id(x) if isinstance(x, Tensor) else tuple(x) if type(x) is list else x for x in tensors]


class Mark(NamedTuple):
    """Says that `slot` of a node is output number `index` of a call.

    An output that merely reshapes a tensor is marked on that `base` too, because a later
    in-place operation cuts the view's own node out of the graph.
    """

    call: Call
    index: int  # type: ignore[assignment]
    slot: int
    shape: torch.Size
    address: int
    base: bool = False


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in order."""
    return (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves_in(value))


def leaves_in(value: Any) -> Iterator[Tensor | PackedSequence]:
    if isinstance(value, Tensor | PackedSequence):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from leaves_in(item)
    elif isinstance(value, Mapping):
        yield from leaves_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
