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
from torch.utils.weak import WeakTensorKeyDictionary

from bpext.core import torch_api
from bpext.core.graph.operations import node_and_slot
from bpext.core.recording.kept import Kept
from bpext.core.recording.watching import Watch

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


#: The owners that `mark_samples` has given to tensors without a history, outside any call.
marked_data: Any = WeakTensorKeyDictionary()
#: One entry for each `disable` block that is open, in any thread.
disabled: list[object] = []


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The records of the calls whose first hook has run, and whose last one has not.
        self.open_calls: list[Any] = []
        self.on_model_call: Any = None
        #: Data was marked outside any call, and the mark says more than the default.
        self.has_marked_data = False
        #: Tells the tensors whose samples a private loader has given. They need no watch or mark.
        self.has_given_samples: Callable[[Tensor], bool] | None = None


thread = _Thread()


class OtherReadings(NamedTuple):
    """What else than the slices of a call's first input tensor its samples may be.

    Attributes:
        items: The length of the list of like items that holds this tensor, if one does.
        has_samples_for_items: Those differ in length, or have a label each.
        lengths: If the tensor has length 1, the greater lengths of other inputs.
        folded_lengths: The numbers of rows into which that one slice can be folded.
        has_rival: Another input could then be the batch, since no such number is its length.
        is_outnumbered: That input is a tensor, and no label confirms the length of 1.
    """

    items: int = 0
    has_samples_for_items: bool = False
    lengths: tuple[int, ...] = torch.Size()
    folded_lengths: tuple[int, ...] = torch.Size()
    has_rival: bool = False
    is_outnumbered: bool = False


class ModelCallRecord:
    """An outermost call of an extended module: the one whose outputs define the samples.

    Attributes:
        declared: The module is the one that `extend` was given, not a part of it.
        samples: The batch size according to the first tensor input, if it has that axis.
        batch_shape: That of the first input of this length, or better of the first such matrix.
        batch_sizes: The lengths of all inputs that could be the batch.
        others: What speaks against `samples`.
        takes_positions: The inputs are integers, and the first is a vector.
        packed_rows: The owner of each row, for outputs that are the data of a `PackedSequence`.
        order: What `call_for_per_sample_grads` asks of the call, which needs no block.
        unmet_mark: A mark on data, which says more than `batch_dim`, was made for this call.
        spare: The arguments that the calls inside hold just in case, by their number.
        rerouted: The attributes of the `parts` that are called past their hooks meanwhile.
        handles: How many hooks had been made when they were chosen; -1 if some were asked for.
        depth: How many such calls are running.
        hook_count: How many hooks users had made when it began.
        saves_through_hooks: A checkpoint's or a user's saved-tensor hooks were in force in it.
    """

    watch: Watch
    samples: int | None = None
    batch_shape = torch.Size()
    batch_sizes: Sequence[int] = ()
    others = OtherReadings()
    takes_positions = False
    input_edges: Sequence[tuple[Any, int]] = ()

    def __init__(self, module: nn.Module, inputs: list[Tensor], start: int) -> None:
        self.module = weakref.ref(module)
        self.batch_dim: int = module.__dict__.get("_bpext_batch_dim", 0)
        self.declared: bool = "_bpext_root" in module.__dict__
        self.start, self.end, self.calls = start, 2**63, 0
        self.output_shapes: list[torch.Size] = []
        self.packed_rows: dict[int, tuple[int, ...]] = {}
        self.order: Any = None
        self.unmet_mark = False
        self.spare: dict[int, Arguments | Tensor | tuple[Tensor, Tensor]] = {}
        self.parts: Any = None
        self.rerouted: list[dict[str, Any]] = []
        self.depth, self.handles = 0, -1
        self.hook_count, self.saves_through_hooks = torch_api.users_hook_count(), False
        if inputs:
            self._describe(inputs)

    def _describe(self, inputs: list[Tensor]) -> None:
        dim = self.batch_dim
        batched = [x for x in inputs if not x.is_nested and -x.ndim <= dim < x.ndim]
        self.samples = batched[0].shape[dim] if batched else None
        shapes = [x.shape for x in batched if x.shape[dim] == self.samples]
        self.batch_shape = next((x for x in shapes if len(x) > 1), next(iter(shapes), torch.Size()))
        # Labels could not be the batch, since they may be folded.
        wide = [x for x in batched if x.is_floating_point() or (x.ndim > 1 and x.shape[-1] > 1)]
        self.batch_sizes = [x.shape[dim] for x in wide]
        has_floats = any([x.is_floating_point() for x in batched])
        self.takes_positions = not has_floats and inputs[0].ndim == 1
        self.input_edges = [node_and_slot(x) for x in batched if x.requires_grad]


class Arguments:
    """What a module was called with, by position or keyword, as `kept.keep` returned it.

    Attributes:
        is_hooked: They were saved through saved-tensor hooks.
        output: The first output, unless the layer's function can compute it again.
        settings: Those of a stock layer, if nothing has changed what it computes.
    """

    __slots__ = ("is_hooked", "output", "settings", "values")

    def __init__(self, values: dict[int | str, Any], is_hooked: bool) -> None:
        self.values, self.is_hooked = values, is_hooked
        self.output: Kept | None = None
        self.settings: list[Any] | None = None


class CallRecord:
    """One call of a module, and the range of nodes that it created.

    The recorder sets what differs from the class's defaults.

    Attributes:
        module: A weak reference.
        number: How many calls its model call had made before.
        positional: The number of positional arguments, and `keywords` the names of the others.
        node: That of the only argument, if it has one, with its `slot`. `first` is a weak
            reference to it, at `version`. Any other tensor arguments are in `others`.
        output: A weak reference to the first output, whose version was `made_at`.
        arguments: The values, if a rule or a hook has asked for them.
        borrowed: They were spare ones.
        stamp: The mode and the versions of a stock layer that holds its arguments.
        autocast: The device and the dtype of autocast in such a call.
        pinned: A running pass still needs the arguments, and releases them itself.
        held: The module, if nothing else may be holding it.
        view_shapes: Those of the outputs that are also marked on their base.
        given: The arguments while the call runs, and `frame` the one that runs its hooks.
    """

    # Python stores into a slot several times as fast as over a default of the class.
    __slots__ = (
        *("__dict__", "end", "first", "made_at", "model_call", "module", "node", "number"),
        *("output", "slot", "stamp", "start", "version", "view_shapes"),
    )
    given: Any = None
    frame: Any = None
    positional = output_count = 1
    outermost = pinned = borrowed = False
    keywords: tuple[str, ...] = ()
    others: Sequence[TensorRecord] = ()
    arguments: Arguments | None = None
    autocast: tuple[str, torch.dtype] | None = None
    held: nn.Module | None = None

    def __init__(self, module: Any, model_call: ModelCallRecord | None = None) -> None:
        self.module, self.number = module, -1
        self.model_call: Any = model_call
        self.node: Any = None
        self.first: Any = None
        self.output: Any = None
        self.view_shapes: Any = None
        self.stamp: list[Any] | None = None
        self.start = self.end = self.slot = self.version = self.made_at = 0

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
        if self.outermost:
            self.model_call.spare.clear()

    def release_with_graph(self, grad_inputs: Any, grad_outputs: Any) -> None:
        """Let go of the arguments when autograd lets go of its saved tensors. This is a hook."""
        if not self.pinned and not torch_api.pass_keeps_graph():
            self.release()


def records_on(node: torch_api.Node) -> list[tuple[CallRecord, tuple[int, ...]]]:
    """List the calls that returned an output of the node, inner ones first, with their marks."""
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
        """Read the attribute of each, with `None` for a wrapper that forwards it."""
        return list(map(methodcaller("get", attribute), self.states))


def values_in(tables: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(methodcaller("values"), filter(None, tables))))


def keys_in(tables: list[Any]) -> tuple[Any, ...]:
    """Return how many names each table has, and all the names."""
    return *map(len, tables), *chain.from_iterable(map(methodcaller("keys"), filter(None, tables)))


def is_stock(module_type: type) -> bool:
    return module_type.__module__.startswith("torch.nn.modules.")


def is_loss_type(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


def is_plain_container(module: nn.Module) -> bool:
    """Tell whether the module only passes data between its children, and so needs no rule."""
    return isinstance(module, torch.fx.GraphModule) or (
        not module._parameters
        and (type(module).forward is nn.Sequential.forward or hasattr(module, "_only_routes"))
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    """List the tensors in nested tuples, lists, mappings and dataclasses, in order."""
    return (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves_in(value))


def leaves_in(value: Any) -> list[Any]:
    """List the tensors and packed sequences. Unlike a pytree, this opens unregistered classes."""
    if isinstance(value, (Tensor, PackedSequence)):
        return [value]
    if isinstance(value, (tuple, list)):
        return [leaf for item in value if item is not None for leaf in leaves_in(item)]
    if isinstance(value, (dict, Mapping)):  # The first is far quicker to tell.
        return leaves_in(list(value.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return leaves_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
    return []
