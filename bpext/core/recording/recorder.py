"""Record forward calls in the metadata of autograd's nodes. The graph itself is not changed."""

from __future__ import annotations

import threading
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bpext.core import torch_api
from bpext.core.graph.operations import REARRANGEMENTS, kind_of
from bpext.core.recording import kept
from bpext.core.recording.calls import (
    DISABLED,
    MARKS,
    Argument,
    Call,
    Footprint,
    Mark,
    Origin,
    edge_of,
    leaves_in,
    settings_of,
    tensors_in,
)
from bpext.core.samples.layout import Layout, from_owners


class _Open(NamedTuple):
    call: Call
    frame_id: int
    args: tuple[Any, ...]
    keywords: list[int]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open_calls: list[_Open] = []
        self.on_origin: Any = None


thread = _Thread()
#: One entry for each `disable` block that is open, in any thread.
disabled: list[object] = []
#: The attribute of a module whose hooks are gone by the time that a checkpoint replays it.
PASSING = "_bpext_passing"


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


def enter(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
) -> None:
    """Open the record of a call. `frame` is the one that runs the module's hooks."""
    open_calls = thread.open_calls
    # A KeyboardInterrupt skips the closing hook, so check that the enclosing call still runs.
    while open_calls and not _is_caller(open_calls[-1].frame_id, frame):
        open_calls.pop()
    start = torch_api.next_sequence_number()
    if open_calls:
        call = Call(module, open_calls[-1].call.origin, start)
    else:
        call = Call(module, _origin(module, args, kwargs, start), start)
        call.outermost = True
    _keep_arguments(call, module, args, kwargs)
    call.start = torch_api.next_sequence_number()
    open_calls.append(_Open(call, id(frame), args, [*map(id, kwargs.values())]))


def _is_caller(frame_id: int, frame: FrameType) -> bool:
    caller = frame.f_back
    while caller is not None and not (id(caller) == frame_id and caller.f_code is frame.f_code):
        caller = caller.f_back
    return caller is not None


def _origin(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], start: int) -> Origin:
    origin = Origin(module, list(tensors_in((args, kwargs))), start)
    first = next(leaves_in((args, kwargs)), None)
    if isinstance(first, PackedSequence):
        origin.samples, origin.footprints, origin.input_edges = int(first.batch_sizes[0]), [], []
    if thread.on_origin is not None:
        thread.on_origin(origin)
    return origin


def _keep_arguments(
    call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    stock = is_stock(type(module))
    trains = any(p is not None and p.requires_grad for p in module._parameters.values())
    # Holding the input of every activation would cost a third more memory.
    strongly = trains or is_loss_type(module) or not (stock or is_plain_container(module))
    # A checkpoint's replay must save the same tensors as the first run did.
    hooked = torch_api.saved_tensors_are_hooked() and PASSING not in module.__dict__
    holder = (kept.Hooked if hooked else kept.Strong) if strongly else kept.Weak
    call.args = tuple([kept.keep(value, holder) for value in args])
    call.kwargs = {key: kept.keep(value, holder) for key, value in kwargs.items()}
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    tensors = [(key, x) for key, x in named if isinstance(x, Tensor) and kept.is_ordinary(x)]
    call.arguments = [_argument(key, tensor) for key, tensor in tensors]
    if not tensors:
        return
    first = tensors[0][1]
    if torch_api.autocast_is_on() and torch.is_autocast_enabled(first.device.type):
        call.autocast = first.device.type, torch.get_autocast_dtype(first.device.type)
    if not stock or (module.training and isinstance(module, _RANDOM_LAYERS)):
        call.random_state = random_state(first.device)
    if trains and stock and call.origin is not None and first.grad_fn is None:
        storage = first.untyped_storage()
        for footprint in call.origin.footprints:
            if footprint.storage() is storage:
                call.reads_input = footprint, Footprint.of(first)


_RANDOM_LAYERS = (nn.modules.dropout._DropoutNd, nn.RReLU, nn.RNNBase, nn.MultiheadAttention)


def random_state(device: torch.device) -> list[tuple[torch.device, Tensor]]:
    states = [(torch.device("cpu"), torch.get_rng_state())]
    if device.type not in ("cpu", "meta"):
        states.append((device, torch.get_device_module(device).get_rng_state(device)))
    return states


def _argument(key: int | str, tensor: Tensor) -> Argument:
    return Argument(key, *edge_of(tensor), tensor.shape, tensor.data_ptr())


def leave(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any, unaltered: bool
) -> None:
    """Close the record of a call, and hang it on the nodes of its outputs."""
    open_calls = thread.open_calls
    if not any(entry.call._held is module for entry in reversed(open_calls)):
        return
    while (entry := open_calls.pop()).call._held is not module:
        pass
    call = entry.call
    call.end = torch_api.next_sequence_number()
    if output is None:
        return
    if call.stored or (not is_stock(type(module)) and _stores_activations(module)):
        # The collector cannot see a cycle through autograd's nodes, so this one would never end.
        call._held = None
        if open_calls:
            open_calls[-1].call.stored = True
    leaves = [output] if isinstance(output, Tensor) else list(leaves_in(output))
    outputs = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]
    if args is not entry.args or [*map(id, kwargs.values())] != entry.keywords:
        _replace_arguments(call, args, kwargs, outputs)
    has_rule = is_stock(type(module)) and (module._parameters or is_loss_type(module))
    if has_rule and unaltered and not (kwargs or _is_patched(module) or _takes_own_parameter(call)):
        call.settings = settings_of(module)
    if disabled:
        _mark_disabled(call, module, outputs)
        return
    if call.outermost and call.origin is not None:
        call.origin.end = call.end
        call.origin.output_shapes = [_shape_if_differentiable(x) for x in outputs]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, PackedSequence):
                call.origin.packed[index] = _packed_layout(leaf)
    call.output_count = len(outputs)
    if outputs:
        call.output = kept.Weak(outputs[0])
    for index, tensor in enumerate(outputs):
        if tensor.grad_fn is not None and not tensor.is_nested:
            _mark(call, index, tensor)


def _replace_arguments(
    call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Tensor]
) -> None:
    """Record the arguments that a later pre-hook has made. Its operations are not the call's."""
    nodes = [x.grad_fn for x in tensors_in((args, kwargs)) if x.grad_fn is not None]
    if any(x.grad_fn in nodes for x in outputs):
        # They were changed in place, or passed through, and no longer show what `forward` got.
        call.args, call.kwargs, call.arguments = None, {}, []
        return
    random_state = call.random_state
    _keep_arguments(call, call.module, args, kwargs)
    call.random_state = random_state
    made = filter(call.spans, map(torch_api.sequence_number, nodes))
    call.start = max(made, default=call.start - 1) + 1


def _takes_own_parameter(call: Call) -> bool:
    """Whether the input is one of the layer's parameters: a use that its rule does not know."""
    node = call.arguments[0].node if call.arguments else None
    while node is not None and kind_of(type(node)) in REARRANGEMENTS:  # type: ignore[arg-type]
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", None)
    return leaf is not None and any(leaf is p for p in call.module._parameters.values())


_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def _stores_activations(module: nn.Module) -> bool:
    """Whether an attribute holds a part of the graph, itself or as its latest item."""
    for name in module.__dict__.keys() - _MODULE_ATTRIBUTES:
        value = module.__dict__[name]
        if type(value) in (list, tuple, dict) and value:
            value = next(reversed(value.values() if type(value) is dict else value))
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return True
    return False


def _is_patched(module: nn.Module) -> bool:
    """Whether a method of a stock module was replaced, on the instance or on its class."""
    for name in ("forward", "_conv_forward"):
        method = getattr(type(module), name, None)
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if name in module.__dict__ or (method and not home.startswith("torch.nn.modules.")):
            return True
    return False


def _shape_if_differentiable(tensor: Tensor) -> torch.Size:
    return tensor.shape if tensor.grad_fn is not None and not tensor.is_nested else torch.Size()


def _packed_layout(sequence: PackedSequence) -> Layout:
    sizes = sequence.batch_sizes.tolist()
    indices = sequence.sorted_indices
    order = list(range(sizes[0])) if indices is None else indices.tolist()
    return from_owners(sizes[0], 0, [sample for size in sizes for sample in order[:size]])


def _mark(call: Call, index: int, tensor: Tensor) -> None:
    node: Any = tensor.grad_fn
    address = tensor.data_ptr() if kept.is_ordinary(tensor) else 0
    passed_through = not call.spans(torch_api.sequence_number(node))
    if passed_through:
        # The full record refers to this very node, and would keep it alive for ever.
        held, call = call._held, Call(call.module, None, call.start)
        call._held = held
    mark = Mark(call, index, tensor.output_nr, tensor.shape, address)
    node.metadata.setdefault(MARKS, []).append(mark)
    base = torch_api.base_of(tensor)
    if not passed_through and base is not None and _merely_reshapes(tensor, base, call):
        node = base.grad_fn
        node.metadata.setdefault(MARKS, []).append(mark._replace(slot=base.output_nr, base=True))
    node.register_hook(call.release_with_graph)


def _merely_reshapes(view: Tensor, base: Tensor, call: Call) -> bool:
    return (
        base.grad_fn is not None
        and call.spans(torch_api.sequence_number(base.grad_fn))
        and view.numel() == base.numel()
        and view.is_contiguous()
        and base.is_contiguous()
    )


def _mark_disabled(call: Call, module: nn.Module, outputs: list[Tensor]) -> None:
    if call.outermost and any(p.requires_grad for p in module.parameters()):
        for tensor in outputs:
            for part in (tensor, torch_api.base_of(tensor)):
                node: Any = None if part is None else part.grad_fn
                if node is not None and call.spans(torch_api.sequence_number(node)):
                    node.metadata[DISABLED] = type(module).__name__
