"""The record of a forward call. It lives in the autograd graph, never on the module."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, filterfalse
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.graph.operations import node_and_slot
from bpext.core.recording import kept

#: Keys of a node's metadata, for `mark_samples` and for calls under `disable`. Its other keys are
#: records, each with a flat tuple of marks. A mark is the index of one of the call's outputs, the
#: node's slot, and whether the node made only the base of that output: a later in-place operation
#: cuts a view's own node out of the graph.
STATED, DISABLED = "bpext_samples", "bpext_disabled"
#: The marks of a call that ends as a Linear does, with a product and a view of it. They are on the
#: product's node alone, and stand for the view's too.
LINEAR_END = 0, 0, 2

#: A tensor argument: its key, its node (or itself, if it is a trainable leaf), the slot there, its
#: shape, a weak reference and its version.
TensorRecord = tuple[int | str, Any, int, torch.Size, "weakref.ref[Tensor]", int]


#: One entry for each `disable` block that is open, in any thread.
disabled: list[object] = []


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The records of the calls whose first hook has run, and whose last one has not.
        self.open_calls: list[Any] = []
        self.on_origin: Any = None


thread = _Thread()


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
        order: The `dispatch.Order` of a call that needs no `backpack` block.
        replay: What it takes to run the call again, for as long as the graph is alive.
        arguments: A weak reference to those of the call, whose first node was `body_start`.
        keeps_all: The call may be impossible to run again, so those inside keep their arguments.
        refers: Running it again may fail or fire hooks, so they refer weakly to their tensors.
        probation: What finds out whether it can run again, while the call runs.
        rerouted: The attributes of the `parts` that are called past their hooks meanwhile.
        handles: How many hooks had been made when they were chosen; -1 if some keep arguments.
        depth: How many such calls are running.
        collected: The records of those calls by their number, if this is a replay.
        hook_count: How many hooks users had made when it began.
        saves_through_hooks: A checkpoint's or a user's saved-tensor hooks were in force in it.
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
        self.arguments: Callable[[], kept.Arguments | None] = type(None)
        self.body_start = start
        self.keeps_all, self.refers = False, True
        self.probation: Any = None
        self.parts: Any = None
        self.rerouted: list[dict[str, Any]] = []
        self.depth, self.handles = 0, -1
        self.hook_count, self.saves_through_hooks = torch_api.users_hook_count(), False
        self.collected: dict[int, CallRecord] | None = None
        self.samples: Any = None
        self.first_shape: Any = None
        self.float_batches: list[int] = []
        self.footprints: list[Footprint] = []
        self.input_edges: list[tuple[torch_api.Node, int]] = []
        for x in inputs:
            if not x.is_nested and -x.ndim <= self.batch_dim < x.ndim:
                self._note_batched(x)
        self.takes_positions = bool(inputs) and not self.float_batches and inputs[0].ndim == 1

    def _note_batched(self, x: Tensor) -> None:
        shape = x.shape
        if self.first_shape is None:
            self.samples, self.first_shape = shape[self.batch_dim], shape
        if x.is_floating_point():
            self.float_batches.append(shape[self.batch_dim])
        if shape == self.first_shape and kept.is_ordinary(x):
            self.footprints.append(Footprint.of(x))
            if x.requires_grad:
                self.input_edges.append(node_and_slot(x))


class CallRecord:
    """One call of a module, and the range of nodes that it created.

    Most calls keep no tensor alive. The recorder sets what differs from the class's defaults.

    Attributes:
        module: A weak reference.
        number: How many calls its origin had made before.
        positional: The number of positional arguments, and `keywords` the names of the others.
        node: That of the only argument, if it has one, with its `slot`. `first` may be a weak
            reference to it, at `version`. Any other tensor arguments are in `others`.
        output: May be a weak reference to the first output, at `output_version`.
        arguments: The values, if a rule or a hook is expected to ask for them.
        borrowed: They come from a replay.
        pinned: A running pass still needs them, and releases them itself.
        held: The module, if nothing else may be holding it.
        view_shapes: Those of the outputs that are also marked on their base.
        reads_input: The model's input, and how the first argument views its memory, if it does.
        given: The arguments while the call runs, and `frame` the one that runs its hooks.
    """

    # Python stores into a slot several times as fast as over a default of the class.
    __slots__ = (
        *("__dict__", "end", "module", "node", "number", "origin", "slot", "start", "view_shapes"),
    )
    first: Any = None
    output: Any = None
    version = output_version = 0
    given: Any = None
    frame: Any = None
    positional = output_count = 1
    outermost = pinned = borrowed = False
    keywords: tuple[str, ...] = ()
    others: Sequence[TensorRecord] = ()
    arguments: kept.Arguments | None = None
    held: nn.Module | None = None
    reads_input: tuple[Footprint, Footprint] | None = None

    def __init__(self, module: Any, origin: OriginRecord | None = None) -> None:
        self.module, self.origin, self.number = module, origin, -1
        self.node: Any = None
        self.view_shapes: Any = None
        self.start = self.end = self.slot = 0

    @property
    def tensors(self) -> Sequence[TensorRecord]:
        if self.node is None:
            return self.others
        shape = torch.Size(torch_api.output_metadata(self.node)[self.slot].shape)
        return [(0, self.node, self.slot, shape, self.first, self.version)]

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


def records_on(node: torch_api.Node) -> list[tuple[CallRecord, tuple[int, ...]]]:
    """The calls that returned an output of the node, inner ones first, with their marks."""
    found = [item for item in node.metadata.items() if type(item[0]) is CallRecord]
    if type(node) is not torch_api.ViewNode:
        return found
    base: Any = node.next_functions[0][0]
    ended = (record for record, marks in base.metadata.items() if marks is LINEAR_END)
    return [(record, (0, 0, False)) for record in ended if record.spans(node)] + found


class Tree:
    """Some modules and their descendants, each once and breadth first.

    It is read in every step, level by level in C, in a tenth of the time of `Module.modules`.

    Attributes:
        places: The number of each module. `None`, which may stand for a child, has -1.
        states: The attributes of each.
        children: Those of each in turn, by `tables`.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.modules: list[nn.Module] = []
        self.places: dict[Any, int] = {None: -1}
        self.states: list[Any] = []
        self.tables: list[Any] = []
        self.children: list[Any] = []
        self.add(roots)

    def add(self, level: Iterable[Any]) -> None:
        while level := list(filterfalse(self.places.__contains__, dict.fromkeys(level))):
            self.places.update(zip(level, count(len(self.modules))))
            self.modules += level
            self.states += (states := list(map(vars, level)))
            self.tables += (tables := list(map(itemgetter("_modules"), states)))
            self.children += (level := values_in(tables))

    def each(self, attribute: str) -> list[Any]:
        """The attribute of each; `None` for a wrapper that forwards it."""
        return list(map(methodcaller("get", attribute), self.states))


def values_in(tables: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(methodcaller("values"), filter(None, tables))))


def keys_in(tables: list[Any]) -> tuple[Any, ...]:
    """How many names each table has, and all the names."""
    return *map(len, tables), *chain.from_iterable(map(methodcaller("keys"), filter(None, tables)))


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
