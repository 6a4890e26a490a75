"""Every use of undocumented PyTorch, and every difference between its versions from 2.6 on.

`test/core/test_torch_api.py` pins the behaviour relied on.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _python_dispatch, checkpoint
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from bpext.errors import UnsupportedError

Node = Any
Engine = Callable[..., Any]

_C: Any = torch._C
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
pass_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
inside_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast
is_jit_tracing: Callable[[], bool] = _C._is_tracing
run_engine: Engine = torch.autograd.graph._engine_run_backward


def autocast_state() -> Callable[[], Any] | None:
    """If autocast is on, a context that brings it back inside `without_autocast`."""
    if not autocast_is_on():
        return None
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return functools.partial(_C._ForceDispatchKeyGuard, *keys)


# The engine's entry point


def intercept_engine(replacement: Engine) -> Callable[[], None]:
    """Send `backward` and `autograd.grad` of every thread to `replacement`; return the undo.

    No hook is told a pass's roots or can skip a weight gradient. Both are plain at this entry.
    """
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward
    if "torch._dynamo" in sys.modules:
        replacement = _never_compiled(replacement)
    autograd._engine_run_backward = replacement
    return functools.partial(setattr, autograd, "_engine_run_backward", original)


@functools.cache
def _never_compiled(function: Engine) -> Engine:
    disabled: Engine = torch.compiler.disable(function)
    return disabled


def differentiate(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    inputs: Sequence[Tensor],
    keep_graph: bool,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """`autograd.grad` that no block intercepts. An input that is not reached gets `None`."""
    if not outputs:
        return [None] * len(inputs)
    arguments = tuple(outputs), tuple(seeds), keep_graph, create_graph, tuple(inputs), True
    found: Sequence[Tensor | None] = run_engine(*arguments, accumulate_grad=False)
    return found


def inside_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def accumulating_threads() -> int:
    """How many are inside `backward` now, if there are several at all."""
    frames: list[Any] = list(sys._current_frames().values())
    count = 0
    for frame in frames if len(frames) > 1 else ():
        while frame is not None and frame.f_code is not _BACKWARD:
            frame = frame.f_back
        count += frame is not None
    frames.clear()  # This very frame is among them.
    return count


_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__


def after_this_pass(callback: Callable[[], None]) -> None:
    """Run `callback` once the running backward pass has executed its last node."""
    _ENGINE.queue_callback(callback)


class _DeferringEngine(threading.local):
    """Stands in for the engine, and keeps the callbacks that a thread queues during a delivery."""

    callbacks: list[Callable[[], None]] | None = None

    def queue_callback(self, callback: Callable[[], None]) -> None:
        (_ENGINE.queue_callback if self.callbacks is None else self.callbacks.append)(callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(_ENGINE, name)


_ENGINE: Any = torch.autograd.Variable._execution_engine
_DEFERRING: Any = _DeferringEngine()


class _Replacement:
    """Replaces an attribute for as long as some holder, in any thread, needs that."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value, self.original = owner, name, value, getattr(owner, name)
        self.holders: set[int] = set()
        self.lock = threading.Lock()

    def hold(self, holder: int) -> None:
        with self.lock:
            self.holders.add(holder)
            setattr(self.owner, self.name, self.value)

    def release(self, holder: int) -> None:
        with self.lock:
            self.holders.discard(holder)
            if not self.holders:
                setattr(self.owner, self.name, self.original)


_deferral = _Replacement(torch.autograd.Variable, "_execution_engine", _DEFERRING)


def accumulate_within_pass(roots: Sequence[Any], grads: Sequence[Tensor]) -> None:
    """Backpropagate from a hook, as a part of the running pass.

    A parameter's hook may queue a callback for the end of the pass, which is not the end of this.
    """
    callbacks: list[Callable[[], None]] = []
    before, _DEFERRING.callbacks = _DEFERRING.callbacks, callbacks
    _deferral.hold(id(callbacks))
    try:
        _ENGINE.run_backward(tuple(roots), tuple(grads), False, False, (), True, True)
    finally:
        _DEFERRING.callbacks = before
        _deferral.release(id(callbacks))
    for callback in callbacks:
        after_this_pass(callback)


def unrestricted(action: Callable[[], None], device: torch.device) -> None:
    """Run `action` from a hook, so that the nodes which it calls compute all their gradients.

    A node skips those that the running pass does not need, and so this starts a pass of its own.
    """
    with torch.enable_grad():
        root: Any = torch.empty((), device=device, requires_grad=True).clone()
    root.grad_fn.register_prehook(lambda _: action())
    count_own_hooks(1)
    accumulate_within_pass([root], [root.detach()])


def has_gradient_hooks(leaf: Any) -> bool:
    """Whether the leaf has hooks of its own. Those on its node, such as DDP's, do not show."""
    return bool(leaf._post_accumulate_grad_hooks or leaf._backward_hooks)


_GRADIENT_HOOKS = operator.attrgetter("_post_accumulate_grad_hooks", "_backward_hooks")


def any_has_gradient_hooks(leaves: Iterable[Tensor]) -> bool:
    return any(map(any, map(_GRADIENT_HOOKS, leaves)))


def has_tensor_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks)


_own_hooks = 0
_own_hooks_lock = threading.Lock()


def users_hook_count() -> int:
    """How many hooks of any sort others have made in this process. Each takes a handle."""
    return RemovableHandle.next_id - _own_hooks


def count_own_hooks(count: int) -> None:
    global _own_hooks
    with _own_hooks_lock:
        _own_hooks += count


def is_wrapped(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to `torch.func` or to `autograd.grad(is_grads_batched=True)`."""
    functorch = _C._functorch
    return bool(
        functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)
    )


# Nodes


def sequence_number(node: Node) -> int:
    """The node's place among those that its thread has created."""
    return int(node._sequence_nr())


def output_metadata(node: Node) -> Sequence[Any]:
    """The `shape`, `dtype` and `device` of each output of the node's forward operation."""
    return node._input_metadata


def makes_nested(node: Node) -> bool:
    return any(getattr(meta, "is_nested_tensor", False) for meta in output_metadata(node))


def sequence_numbers(nodes: Iterable[Node]) -> list[int]:
    return [node._sequence_nr() for node in nodes]


def outputs_of(nodes: Iterable[Node]) -> tuple[list[int], list[Sequence[int]], list[torch.dtype]]:
    """How many outputs each node has, their shapes, and but for leaves their dtypes."""
    counts, shapes, dtypes = [], [], []
    for node in nodes:
        if type(node) is LeafNode:  # The tensor tells in a tenth of the time.
            counts.append(1)
            shapes.append(node.variable.shape)
            continue
        outputs = node._input_metadata
        counts.append(len(outputs))
        for output in outputs:
            shapes.append(output.shape)
            dtypes.append(output.dtype)
    return counts, shapes, dtypes


def remove_hooks(handles: Collection[Any]) -> None:
    """Our own on nodes, for which `remove` would look through further tables in vain."""
    count_own_hooks(len(handles))
    for handle in handles:
        if (hooks := handle.hooks_dict_ref()) is not None:
            hooks.pop(handle.id, None)


def hook_outputs(nodes: Iterable[Node], tables: Iterable[dict[int, Any]]) -> None:
    """Give each node's first output a table of gradient hooks, which can only be emptied.

    Without a handle, that takes half as long.
    """
    carrier: Any = torch.empty(0, device="cpu")
    for node, table in zip(nodes, tables):
        carrier._backward_hooks = table
        node._register_hook_dict(carrier)


def put_first(handle: Any) -> None:
    """Let a node's hook run before the others of its sort."""
    hooks = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)


def _prehooks(node: Node) -> dict[int, Any]:
    return _hooks_beside(node.register_prehook(print))


def has_posthooks(node: Node) -> bool:
    """Those written in C++, such as DDP's, do not show."""
    return bool(_hooks_beside(node.register_hook(print)))


def _hooks_beside(handle: Any) -> dict[int, Any]:
    """A node does not list its hooks, but the handle of one leads to all of its sort."""
    hooks: dict[int, Any] = handle.hooks_dict_ref()
    remove_hooks([handle])
    return hooks


def has_prehooks(node: Node) -> bool:
    return bool(_prehooks(node))


#: The type of the nodes that stand for leaves.
LeafNode: Any = _C._functions.AccumulateGrad
#: Those with which a Linear ends, on an input of more than two axes.
ViewNode, AddmmNode = _C._functions.ViewBackward0, _C._functions.AddmmBackward0


def is_python_function(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def function_of(node: Node) -> type:
    """The `autograd.Function` behind the node of a Python function."""
    function: type = node._forward_cls
    return function


def is_compiled(node: Node) -> bool:
    """Whether a Python function's node stands for a region that torch.compile has fused."""
    return function_of(node).__module__.startswith("torch._functorch._aot_autograd")


def despite_donation(nodes: Iterable[Node]) -> AbstractContextManager[Any]:
    """A compiled backward that overwrites what it saved refuses to run where the graph is kept.

    Inside, it runs. `graph/functions.py` puts back what it has overwritten.
    """
    if not any(map(is_compiled, filter(is_python_function, nodes))):
        return nullcontext()
    config: Any = sys.modules["torch._functorch.config"]
    patch: AbstractContextManager[Any] = config.patch(donated_buffer=False)
    return patch


def wrapped_node(node: Node) -> Node | None:
    """The operation that a `CopySlices` node ran in place on a view."""
    return getattr(node, "_wrapped_node", None)


def is_opaque(node: Node) -> bool:
    """Before torch 2.14, a `CopySlices` node shows neither its operation nor what that saved."""
    return type(node).__name__ == "CopySlices" and wrapped_node(node) is None


def call_node(node: Node, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run one node without hooks and without freeing what it saved.

    The results match `node.next_functions`. The engine, not the node, undoes broadcasting and
    type promotion, so a result may be larger than its input or have another dtype.
    """
    make_rereadable(node)
    if not is_python_function(node):
        with own_recomputation() if is_opaque(node) else nullcontext():
            results = node(*grads)
        return list(results) if isinstance(results, tuple) else [results]
    # DDP's marker is an identity that also starts communication, which must happen only once.
    is_marker = function_of(node).__name__ == "_DDPSink"
    with _shadowed(node, maybe_clear_saved_tensors=lambda: None), despite_donation([node]):
        returned = (None, *grads) if is_marker else node.apply(*grads)
    by_argument = returned if isinstance(returned, tuple) else (returned,)
    needed = (grad for grad, needs in zip(by_argument, node.needs_input_grad) if needs)
    return [None if target is None else next(needed) for target, _ in node.next_functions]


@contextmanager
def _shadowed(node: Node, **methods: Any) -> Iterator[None]:
    node.__dict__.update(methods)
    try:
        yield
    finally:
        for name in methods:
            node.__dict__.pop(name, None)


class _Arguments(Exception):
    """Ends a pass at its first node, with what that was given."""


def missing_gradients(node: Node, slot: int, ask: bool) -> list[Callable[[], Tensor] | None]:
    """For each output of a Python function, what makes its argument if no gradient arrives.

    Only the engine knows whether they are materialised, and the shape of an output that is not
    differentiable. To `ask` it runs the tensor hooks of the outputs, with zeros for `slot`.
    """

    def zeros(like: Any) -> Callable[[], Tensor]:
        return functools.partial(torch.zeros, like.shape, dtype=like.dtype, device=like.device)

    def stop(*grads: Any) -> None:
        raise _Arguments(*grads)

    found: list[Any] = list(map(zeros, output_metadata(node)))
    if not ask:
        return found
    hooks = _prehooks(node)
    kept, root = dict(hooks), torch.autograd.graph.GradientEdge(node, slot)
    hooks.clear()
    try:
        with _shadowed(node, apply=stop, apply_boxed=lambda grads: stop(*grads)):
            _ENGINE.run_backward((root,), (found[slot](),), True, False, (), True, True)
    except _Arguments as given:
        found = [None if grad is None else zeros(grad) for grad in given.args]
    finally:
        hooks.update(kept)
    return found if found.count(None) < len(found) - 1 else [None] * len(found)


def clears_saved_tensors(node: Node) -> bool:
    """Whether a Python function's node forgets its saved tensors when they are first read."""
    return bool(getattr(function_of(node), "clear_saved_tensors_on_access", False))


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Hide the notice that vmap loops over an operation, which is our choice, not the user's."""
    _C._functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _C._functorch._set_vmap_fallback_warning_enabled(True)


# Saved tensors

#: From torch 2.10, a saved tensor shows its hooks, and reads can share a checkpoint's
#: recomputation. `_watch_hooks` makes up for both in earlier versions.
_SHOWS_HOOKS = hasattr(_C._autograd.SavedTensor, "unpack_hook")


@functools.cache
def option_reader(name: str) -> Callable[[Node], Any]:
    """Reads what a node saved. Pass an option, such as a stride, through `signed`."""
    return operator.attrgetter(f"_saved_{name}")


def has_saved(node: Node, name: str) -> bool:
    """Whether nodes of this type save an option or a tensor of that name."""
    return hasattr(type(node), f"_saved_{name}")


def has_saved_tensor(node: Node, name: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{name}")


def signed(value: Any) -> Any:
    """Negative integers among a node's options come back unsigned."""
    if isinstance(value, tuple):
        return tuple(map(signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def saved_tensor(node: Node, name: str, for_values: bool = True) -> Any:
    """A tensor that the node saved, leaving it readable for the node itself.

    Unless it is `for_values`, FSDP is not made to fetch it, and it may be `None`.
    """
    if lenders and may_read_freed_memory(node, name):
        if not for_values and _SHOWS_HOOKS:
            return None
        lenders[-1].lend()
    if _SHOWS_HOOKS:
        slot = getattr(node, "_raw_saved_" + name)
        if type(slot) is tuple or slot.unpack_hook is not None:
            make_rereadable(node)
    saved = getattr(node, "_saved_" + name)
    if lenders and lenders[-1].is_running and isinstance(saved, Tensor):
        # A form may outlast its group's turn.
        return saved.clone() if (saved if saved._base is None else saved._base) in owners else saved
    return saved


def function_tensors(node: Node) -> tuple[Tensor, ...]:
    """What a Python function passed to `save_for_backward`, leaving it readable."""
    make_rereadable(node)
    return tuple(node.saved_tensors)


def function_state(node: Node) -> dict[int | str, tuple[Tensor, bool]]:
    """The tensors that a Python function saved, by their number, or put on `ctx`, by their name.

    With each comes whether it was given, and not computed by the function. That shows in others
    still holding it or its memory, and a compiled region may know.
    """
    found: dict[Any, Any] = dict(enumerate(function_tensors(node))) | vars(node)
    found = {key: x for key, x in found.items() if isinstance(x, Tensor) and has_storage(x)}
    held = set() if saves_through_hooks(node) else _held_elsewhere(found, vars(node))
    notes = getattr(function_of(node), "metadata", None)
    inputs = dict(enumerate(getattr(notes, "saved_tensor_is_graph_input", None) or ()))
    return {
        key: (x, bool(inputs.get(key)) or x.untyped_storage()._cdata in held)
        for key, x in found.items()
    }


def _held_elsewhere(found: dict[Any, Tensor], attributes: Mapping[str, Any]) -> set[int]:
    """The storages of those with more references than one that nothing but its node refers to."""
    with torch.enable_grad():
        one = torch.ones(1, device="cpu", requires_grad=True)
        keeper: Any = (one * torch.ones(1, device="cpu")).grad_fn
    own: dict[str, Any] = {"saved": keeper._saved_other, "attribute": torch.ones(1, device="cpu")}
    bases = [x._base for x in found.values() if x._base is not None]
    listed = Counter(map(id, [*found.values(), *attributes.values(), *bases, *own.values()]))
    tensors: dict[int, Any] = {id(x): x for x in [*found.values(), *bases, *own.values()]}
    # PyTorch's own references count as one at most, however many they are.
    extra = {key: sys.getrefcount(tensors[key]) - listed[key] for key in tensors}
    usual = {x._use_count() > 1: extra[id(x)] for x in own.values()}
    sharing = Counter(x.untyped_storage()._cdata for x in tensors.values())
    users = {address: _C._storage_Use_Count(address) - n for address, n in sharing.items()}
    fewest = users[own["saved"].untyped_storage()._cdata]
    return {
        address
        for key, x in tensors.items()
        if users[address := x.untyped_storage()._cdata] > fewest
        or extra[key] > usual.get(x._use_count() > 1, extra[key])
    }


@contextmanager
def with_state(node: Node, changed: Mapping[int | str, Tensor]) -> Iterator[None]:
    """Let a Python function's backward find other tensors, under the keys of `function_state`."""
    kind, attributes = type(node), vars(node).copy()
    saved = tuple(changed.get(number, x) for number, x in enumerate(function_tensors(node)))
    kind.saved_tensors = property(lambda x: saved if x is node else super(kind, x).saved_tensors)
    node.__dict__.update({name: x for name, x in changed.items() if isinstance(name, str)})
    try:
        yield
    finally:
        del kind.saved_tensors
        node.__dict__.update(attributes)


#: The pack and unpack hooks by which checkpointing or offloading decides what is saved, if any.
saved_tensor_hooks: Callable[[], Any] = (
    functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
    if _SHOWS_HOOKS
    else lambda: _watched.entered[-1]
)


def checkpoint_notes(hooks: Any) -> tuple[dict[str, Any] | None, bool]:
    """A dict that a checkpoint's run shares with its recomputation, and whether this is that."""
    pack = hooks[0]
    if getattr(pack, "__module__", None) != checkpoint.__name__:
        return None, False
    return vars(_frame_of(pack)), "target_frame_ref" in inspect.unwrap(pack).__code__.co_freevars


def _frame_of(pack: Any) -> Any:
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents


def saves_through_hooks(node: Node, names: Sequence[str] | None = None) -> bool:
    """Whether reading the node's saved tensors, or these, runs a checkpoint's or a user's code."""
    if not _SHOWS_HOOKS:
        return bool(_unpackers) and _peek(node)[1]
    if names is not None:
        return bool(names) and getattr(node, "_raw_saved_" + names[0]).unpack_hook is not None
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        slot = getattr(node, name)
        if type(slot) is tuple:
            return any(one.unpack_hook is not None for one in saved_slots(node))
        if slot.unpack_hook is not None:
            return True
    return False


@functools.lru_cache(maxsize=512)
def _slot_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_slots(node: Node) -> list[Any]:
    """The node's `SavedTensor` objects."""
    node = wrapped_node(node) or node
    slots: list[Any] = []
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        slots.extend(found if isinstance(found, tuple) else [found])
    return [slot for slot in slots if slot is not None]


def replace_saved(
    node: Node, chosen: Callable[[Tensor], bool], copy: Callable[[Tensor], Tensor]
) -> bool:
    """Give the node copies of the `chosen` saved tensors. Tells whether hooks keep some from us."""
    if not _SHOWS_HOOKS:
        plain, hooked = _peek(node, strict=True)
        for slot, tensor in plain:
            if chosen(tensor):
                slot.register_hooks(copy, _unchanged)
        return hooked
    hooked, node = False, wrapped_node(node) or node
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        for slot in filter(None, found if isinstance(found, tuple) else [found]):
            if slot.unpack_hook is not None:
                hooked |= slot.unpack_hook is not _unchanged
            elif slot.data is not None and chosen(slot.data):
                _read(node, name)  # Raises if it was changed since the forward pass.
                slot.register_hooks(copy, _unchanged)
    return hooked


def _read(node: Node, slot_name: str) -> Any:
    return node.saved_tensors if is_python_function(node) else getattr(node, slot_name[4:])


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class _LastingHandles(dict[Any, Any]):
    """Checkpointing drops a recomputed tensor once it is read; this keeps it for its node."""

    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


class _Packed:
    """What a user's hook has packed. A pass with extensions unpacks it once for all its reads."""

    __slots__ = ("packed", "value")

    def __init__(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> None:
        self.packed, self.value = pack(tensor), None

    @staticmethod
    def unpack(unpack: Callable[[Any], Any], box: Any) -> Any:
        if box.value is not None:
            return box.value
        value = unpack(box.packed)
        if _current_group() is not None and isinstance(value, Tensor):
            # The hook may use this memory again for the next tensor.
            value = box.value = value.detach().clone()
        return value


def _push_hooks(pack: Any, unpack: Any) -> None:
    for watcher in _saving.watchers:
        watcher.saves_through_hooks = True
    _pushing.original(*(_unpacking_once(pack, unpack) if _saving.watchers else (pack, unpack)))


def _unpacking_once(pack: Any, unpack: Any) -> tuple[Any, Any]:
    if not _is_users(pack):
        return pack, unpack
    return functools.partial(_Packed, pack), functools.partial(_Packed.unpack, unpack)


def _is_users(pack: Any) -> bool:
    """Torch tells a checkpoint's hooks, and those that it compiles, by their type or home."""
    if getattr(pack, "func", None) is _Packed or isinstance(pack, torch.nn.Module):
        return False
    return getattr(pack, "__module__", None) != checkpoint.__name__


class _Saving(threading.local):
    watchers: tuple[Any, ...] = ()


_saving = _Saving()
_pushing = _Replacement(_C._autograd, "_push_saved_tensors_default_hooks", _push_hooks)


def watch_saving(watcher: Any) -> None:
    """Make the saved-tensor hooks that are in force, or come before `unwatch_saving`, rereadable.

    A saved tensor's hooks cannot be replaced later. Any hooks set `watcher.saves_through_hooks`.
    """
    _saving.watchers = (watcher,)
    _pushing.hold(threading.get_ident())
    if (hooks := saved_tensor_hooks()) is not None:
        watcher.saves_through_hooks = True
        if _is_users(hooks[0]):
            _C._autograd._pop_saved_tensors_default_hooks()
            _push_hooks(*hooks)


def unwatch_saving() -> None:
    _saving.watchers = ()
    _pushing.release(threading.get_ident())


def make_rereadable(node: Node) -> None:
    """Let what the node saved be read before the node itself does."""
    if lenders and may_read_freed_memory(node):
        lenders[-1].lend()
    for slot in saved_slots(node) if _SHOWS_HOOKS else ():
        if slot.unpack_hook not in (None, _unchanged):
            holder = slot.data
            if isinstance(holder, checkpoint._Holder):
                if type(holder.handles) is dict:
                    holder.handles = _LastingHandles(holder.handles)
            elif type(holder) is not _Packed:
                _require_rereadable(node, slot)


def _require_rereadable(node: Node, slot: Any) -> None:
    first = slot.unpack_hook(slot.data).detach().clone()
    try:
        torch.testing.assert_close(slot.unpack_hook(slot.data), first, equal_nan=True)
    except Exception as error:
        raise UnsupportedError(
            f"A tensor that {node.name()} has saved must be read twice, but its unpack hook gives "
            "it out only once. Set such hooks with `saved_tensors_hooks`, around the call of the "
            "extended model or inside it."
        ) from error


class _Recomputed:
    """Stands in for a `GraphExecGroup`, and holds each tensor for as long as its node needs it."""

    def __init__(self) -> None:
        self.tensors: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


_Group: Any = checkpoint.GraphExecGroup if _SHOWS_HOOKS else _Recomputed
#: The stand-ins in use. They hold for the whole process, so as to reach the devices' threads.
_groups: list[_Recomputed] = []


def unpack_ahead(node: Node) -> None:
    """Run a checkpoint's or a user's code now, ahead of a transform that it could not bear."""
    if saves_through_hooks(node):
        all_saved(node)


def all_saved(node: Node) -> list[Tensor]:
    """Every tensor that the node saved, leaving them readable."""
    make_rereadable(node)
    node = wrapped_node(node) or node
    found = [_read(node, name) for name in _slot_names(type(node))]  # type: ignore[arg-type]
    groups = (one if isinstance(one, tuple) else [one] for one in found)
    return [tensor for group in groups for tensor in group if tensor is not None]


def _current_group() -> Any:
    return _C._get_graph_exec_group() if _SHOWS_HOOKS else next(reversed(_groups), None)


def one_recomputation() -> AbstractContextManager[None]:
    """Recompute a checkpointed block once for all reads of a pass, autograd's own included."""
    return _in_group(_current_group() or _Group())


def same_recomputation() -> Callable[[], AbstractContextManager[None]]:
    """A context in which later reads find what this pass has recomputed and left rereadable."""
    return functools.partial(_in_group, _current_group() or _Group())


def own_recomputation() -> AbstractContextManager[None]:
    """Let nodes be called once each, without using up what was recomputed for anyone else."""
    return _in_group(_Group()) if _SHOWS_HOOKS else one_recomputation()


@contextmanager
def _in_group(group: Any) -> Iterator[None]:
    if _SHOWS_HOOKS:
        leave = functools.partial(_C._set_graph_exec_group, _C._get_graph_exec_group())
        _C._set_graph_exec_group(group)
    else:
        leave = functools.partial(_groups.remove, group)
        _groups.append(group)
    try:
        yield
    finally:
        leave()


# Saved-tensor hooks before torch 2.10


class _Watched(threading.local):
    def __init__(self) -> None:
        self.entered: list[Any] = [None]
        self.peeking = False


class _HookedError(Exception):
    """Ends a read that was only to find out whether it would run a hook."""


_watched: _Watched = _Watched()
#: The unpack hooks that a block or a saved tensor still holds.
_unpackers: weakref.WeakSet[Any] = weakref.WeakSet()


def _watch_hooks() -> None:
    """Send every unpack hook through `_unpack`, which only passes the call on outside a pass."""
    hooks: Any = torch.autograd.graph.saved_tensors_hooks
    leave = hooks.__exit__

    def __enter__(self: Any) -> None:
        pack, unpack = _unpacking_once(self.pack_hook, self.unpack_hook)
        if not isinstance(unpack, torch.fx.GraphModule):  # The compiler inlines those.
            is_checkpoint = isinstance(self, checkpoint._checkpoint_hook)
            frame = _frame_of(pack) if is_checkpoint else None
            _unpackers.add(unpack := functools.partial(_unpack, unpack, frame))
        _C._autograd._push_saved_tensors_default_hooks(pack, unpack)
        _watched.entered.append((pack, unpack))

    def __exit__(self: Any, *exception: object) -> None:
        leave(self, *exception)
        if len(_watched.entered) > 1:  # It may have been entered before bpext was imported.
            _watched.entered.pop()

    hooks.__enter__, hooks.__exit__ = __enter__, __exit__


def _unpack(hook: Callable[[Any], Tensor], frame: Any, packed: Any) -> Tensor:
    if _watched.peeking:
        raise _HookedError
    group = None if frame is None else next(reversed(_groups), None)
    if group is None:
        return hook(packed)
    if packed not in group.tensors:
        key, inputs = object(), frame.input_saver.grad_fn
        arguments = inputs.get_args(inputs.saved_tensors)
        recording = checkpoint._recomputation_hook(weakref.ref(frame), key)  # type: ignore[arg-type]
        with suppress(checkpoint._StopRecomputationError), recording, torch.enable_grad():
            frame.recompute_fn(*arguments)
        frame.check_recomputed_tensors_match(key)
        tensors = frame.recomputed.pop(key, {})
        for holder in filter(None, [reference() for reference in frame.weak_holders]):
            if (handle := holder.handles.pop(key, None)) is not None:
                group.tensors[holder] = tensors[handle]
    return group.tensors[packed]


def _peek(node: Node, strict: bool = False) -> tuple[list[tuple[Any, Tensor]], bool]:
    """The slots that no hook serves with their tensors, and whether there are others."""
    plain: list[tuple[Any, Tensor]] = []
    hooked, _watched.peeking = False, True
    try:
        for name in _slot_names(type(node)):  # type: ignore[arg-type]
            try:
                slots = getattr(node, name)
                found = _read(node, name)
            except _HookedError:
                hooked = True
            except RuntimeError:  # It was freed, or changed in place.
                if strict:
                    raise
            else:
                plain += zip(slots, found) if type(slots) is tuple else [(slots, found)]
    finally:
        _watched.peeking = False
    return [(slot, tensor) for slot, tensor in plain if tensor is not None], hooked


if not _SHOWS_HOOKS:
    _watch_hooks()


# FSDP2

#: What fetches sharded weights for the running pass, before a node or a module reads them.
lenders: list[Any] = []
#: The sharded parameter that each unsharded one stands for.
owners: Any = WeakTensorKeyDictionary()


def owner_of(leaf: Tensor) -> Tensor:
    owner: Tensor = owners.get(leaf, leaf) if lenders else leaf
    return owner


def local_part(tensor: Any) -> Any:
    """This rank's numbers of a `DTensor`, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def class_of(module: torch.nn.Module) -> Any:
    """`fully_shard` gives a module a subclass of its own."""
    kind = type(module)
    return kind.__bases__[-1] if hasattr(kind, "_get_fsdp_state") else kind


def is_shard_marker(node: Node) -> bool:
    """Whether a Python function's node is the one at which FSDP ends a group's turn."""
    return function_of(node).__name__ == "RegisterPostBackwardFunction"


class ShardGroup:
    """Parameters that FSDP gathers, frees and reduces together."""

    def __init__(self, state: Any, group: Any) -> None:
        self.state, self.group, self.device = state, group, group.device

    @property
    def is_whole(self) -> bool:
        """One that has never run, or is only replicated, has nothing to fetch either."""
        is_split = hasattr(self.group.mesh_info, "shard_process_group")
        return self.group.is_unsharded or not (is_split and self.parameters())

    @property
    def ranks(self) -> Any:
        return self.group.mesh_info.shard_process_group

    def parameters(self) -> list[list[Tensor]]:
        """Of each that has been used: itself, its unsharded twin, and any less sharded one."""
        names = "sharded_param", "_unsharded_param", "_sharded_post_forward_param"
        found = ([getattr(one, name, None) for name in names] for one in self.group.fsdp_params)
        return [[x for x in twins if x is not None] for twins in found if twins[1] is not None]

    def held_gradients(self) -> list[Tensor]:
        """Those of passes that have not been reduced yet."""
        found = [x.unsharded_accumulated_grad for x in self.group.fsdp_params]
        return [x for x in (*found, *(x[1].grad for x in self.parameters())) if x is not None]

    def divisor(self) -> float | None:
        """What the ranks' sum of gradients is divided by, if not by their number."""
        names = "gradient_divide_factor", "reduce_scatter_divide_factor"
        return next(filter(None, (getattr(self.group, name, None) for name in names)), None)

    def gather(self) -> None:
        self.group.unshard()
        self.group.wait_for_unshard()

    def reshard(self) -> None:
        self.group._to_sharded()

    def reduce_if_late(self) -> None:
        if self.group._training_state.name == "POST_BACKWARD":
            self.group.post_backward()


def shard_groups(modules: Iterable[Any], nodes: Iterable[Node] = ()) -> list[ShardGroup]:
    """All groups of each sharded model that owns one of the modules or nodes, in a fixed order."""
    registry = sys.modules.get("torch.distributed._composable_state")
    if not (mapping := getattr(registry, "_module_state_mapping", None)):
        return []
    modules = set(modules)
    states = dict.fromkeys(x() if isinstance(x, weakref.ref) else x for x in mapping.values())
    found = [
        ShardGroup(state, group)
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None)
        or filter(None, [getattr(state, "_fsdp_param_group", None)])
    ]
    marked = {getattr(node, "param_group", None) for node in filter(is_python_function, nodes)}
    contexts = {
        one.state._state_ctx
        for one in found
        if one.group in marked
        or any(x._module_info.module in modules for x in one.group.fsdp_params)
    }
    for state in [state for context in contexts for state in context.all_states]:
        if "_register_pre_backward_hook" not in vars(state):
            state._register_pre_backward_hook = _counted(state._register_pre_backward_hook)
    return [one for one in found if one.state._state_ctx in contexts]


def _counted(register: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """FSDP's hooks change no gradient, and would have a pass take every care against a user's."""

    def counted(output: Any) -> Any:
        before = RemovableHandle.next_id
        output = register(output)
        count_own_hooks(RemovableHandle.next_id - before)
        return output

    return counted


@contextmanager
def without_resharding(groups: Sequence[ShardGroup]) -> Iterator[None]:
    """Let gathered modules run once more, and leave no trace of that in FSDP's schedule."""
    holders = {x for one in groups for x in (one.group, one.state._state_ctx, one.state._comm_ctx)}
    holders.update(*(one.state._state_ctx.all_states for one in groups))
    with ExitStack() as stack:
        for notes in [holder.__dict__ for holder in holders]:
            stack.callback(notes.update, dict(notes))
            for value in [x for x in notes.values() if type(x) in (list, set)]:
                stack.callback(value.__init__, value.copy())
        for one in groups:
            one.group.post_forward_mesh_info = None
        yield


def may_read_freed_memory(node: Node, name: str | None = None) -> bool:
    """Whether reading what the node saved, or this one of it, has to wait for the weights."""
    if not lenders[-1].can_lend:
        return False
    if is_python_function(node) or not _SHOWS_HOOKS or is_opaque(node):
        return True
    own = saved_slots(node) if name is None else getattr(node, "_raw_saved_" + name)
    slots = filter(None, own if isinstance(own, list | tuple) else [own])
    return any(slot.unpack_hook is not None or is_freed(slot.data) for slot in slots)


def is_freed(tensor: Any) -> bool:
    has_numbers = isinstance(tensor, Tensor) and tensor.numel() and _C._has_storage(tensor)
    return bool(has_numbers) and not tensor.untyped_storage().nbytes()


without_modes: Callable[[], Any] = _python_dispatch._disable_current_modes


# Tensors


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor's memory is changed in place."""
    return -1 if tensor.is_inference() else tensor._version


def gradient_stamps(parameters: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The `id` and the version of each `.grad`, without a step of Python for each."""
    grads = list(map(operator.attrgetter("grad"), parameters))
    versions = map(getattr, grads, itertools.repeat("_version"), itertools.repeat(0))
    return zip(map(id, grads), versions)


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))
    except TypeError:  # Torch 2.6 takes one tensor.
        _C._autograd._unsafe_set_version_counter(tensor, version)


def has_storage(tensor: Tensor) -> bool:
    """Whether the numbers lie in memory of its own, unlike a wrapper's or forward mode's zeros."""
    if tensor.layout is not torch.strided or tensor.is_nested or not _C._has_storage(tensor):
        return False
    return not tensor._is_zerotensor() and tensor.data_ptr() != 0


#: Inside, operations record no history and their views no base, which halves the cost of a view.
without_bookkeeping: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView


def holds_other_tensors(tensor: Tensor) -> bool:
    """Whether it is a subclass made of plain tensors, as jagged and distributed ones are."""
    return hasattr(tensor, "__tensor_flatten__")


def pieces(stack: Tensor) -> Sequence[Tensor]:
    """`unbind` for results: each has a version counter of its own, and is no view of a base."""
    with without_bookkeeping():
        return stack.unbind()


def each(name: str) -> Callable[..., Any]:
    """An operation on lists of tensors, in one call and on a GPU in few kernels."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def unlinked_alias(tensor: Tensor) -> Tensor:
    """Share memory and history with `tensor` but hold no reference to it, as a view would."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


#: A context whose `__torch_dispatch__` sees every operation, below autograd and autocast.
DispatchMode = _python_dispatch.TorchDispatchMode


class _ViewTaken(Exception):
    """Ends the run of a `CopySlices` node, with what it has told."""


class _UntilView(DispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.new_empty_strided.default:
            return torch.empty_strided(*args[1:3], device="meta")
        if func is torch.ops.aten.copy_.default:
            return args[0]
        is_view = func is torch.ops.aten.as_strided.default
        raise _ViewTaken((args[0].stride(), *map(tuple, args[1:3]), args[3]) if is_view else None)


def written_view(node: Node) -> Any:
    """For `CopySlices`: the base's strides, and the view's shape, strides and offset; or `None`.

    The node does not show them. It first takes that view of its gradient, here one without data.
    """
    try:
        grad = torch.empty(output_metadata(node)[0].shape, device="meta")
        with torch.no_grad(), _UntilView():
            node(grad)
    except _ViewTaken as taken:
        return taken.args[0]
    return None


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """An operator's name, the same if it works in place, and what it was given by name."""
    schema = operator._schema
    names = (argument.name for argument in schema.arguments)
    return schema.name.split("::")[-1].rstrip("_"), dict(zip(names, args)) | kwargs


def call_operator(operator: Any, given: dict[str, Any]) -> Any:
    """Call it with `named_arguments`, of which `self` cannot be passed by its name."""
    rest = dict(given)
    return operator(rest.pop(next(iter(given))), **rest)


# Kernels

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def onednn_is_on() -> bool:
    return _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` in float32 on the CPU. `weight` or its transpose must be contiguous."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


def has_wide_product(factor: Tensor) -> bool:
    """Whether `wide_bmm` takes this half-precision factor now. It has no derivative."""
    return factor.is_cuda and not torch.is_grad_enabled() and _has_out_dtype(factor.get_device())


@functools.cache
def _has_out_dtype(index: int) -> bool:
    """It came with torch 2.8, for NVIDIA's cards, and takes bfloat16 from Ampere on."""
    known = "dtype_out" in torch.ops.aten.bmm.overloads() and torch.version.hip is None
    return known and torch.cuda.get_device_capability(index) >= (8, 0)


def allows_tf32(convolution: bool) -> bool:
    """Whether CUDA may round the factors of a float32 convolution, or else matrix product."""
    backends: Any = torch.backends
    by_cudnn = convolution and backends.cudnn.enabled
    if hasattr(backends.cudnn, "conv"):  # From torch 2.9, where reading the older flags can raise.
        flags = backends.cudnn.conv if by_cudnn else backends.cuda.matmul
        return bool(flags.fp32_precision == "tf32")
    return bool((backends.cudnn if by_cudnn else backends.cuda.matmul).allow_tf32)


def is_cpu_full(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    return "DefaultCPUAllocator" in str(error) or "std::bad_alloc" in str(error)


def rounds_to_tf32(like: Tensor, convolution: bool) -> bool:
    """Whether such a product of tensors like this one has only ten bits of each factor."""
    return like.is_cuda and like.dtype is torch.float32 and allows_tf32(convolution)


def cuda_stream_key() -> tuple[int, int]:
    """Tells the current stream from others, without making an object of it in Python."""
    device = _C._cuda_getDevice()
    return device, _C._cuda_getCurrentRawStream(device)


def memory_fraction(device: torch.device) -> float:
    """The share of a CUDA device's memory that this process has been limited to."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return float(getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(index))


def cpu_description() -> str:
    """The processor's name and its instruction sets, from Linux where torch does not tell them."""
    if hasattr(torch.cpu, "get_capabilities"):
        found = torch.cpu.get_capabilities()
        return " ".join([str(found.get("cpu_name")), *(name for name in found if found[name])])
    try:
        with open("/proc/cpuinfo") as lines:
            return lines.read(4096)
    except OSError:
        return ""


def wide_bmm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply half-precision matrices, or batches of them, with a float32 result."""
    multiply: Any = torch.mm if left.ndim == 2 else torch.bmm
    return multiply(left, right, out_dtype=torch.float32, out=out)


# Modules

#: The attribute by which `Module.compile` reroutes a module's calls. Copies and pickles lack it.
CALL_ROUTE = "_compiled_call_impl"
#: The tables of the hooks for all modules.
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{name}")
    for name in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
)


def earlier_hooks_may_alter_output(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    first = next(iter(module._forward_hooks.values()))
    return first is not hook or bool(torch.nn.modules.module._global_forward_hooks)


def uses_batch_statistics(module: torch.nn.Module) -> bool:
    """Whether it is a BatchNorm of any sort that normalises by those in its present mode."""
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def without_wrappers(name: str) -> str:
    """A parameter's name, less what DDP, torch.compile and the checkpoint wrapper put into it."""
    wrappers = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
    parts = [part for part in name.split(".") if part not in wrappers]
    while len(parts) > 1 and parts[0] == "module":
        del parts[0]
    return ".".join(parts)


def add_forward_hooks(module: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Both get keywords, and `after` runs first and also after an error.

    They have one key on every module. A compiled block is guarded on its hooks' keys, and with
    those of handles each block would be compiled anew.
    """
    key = -1
    module._forward_pre_hooks[key], module._forward_hooks[key] = before, after
    module._forward_hooks.move_to_end(key, last=False)
    module._forward_pre_hooks_with_kwargs[key] = module._forward_hooks_with_kwargs[key] = True
    module._forward_hooks_always_called[key] = True


def remove_forward_hooks(module: torch.nn.Module, *hooks: Callable[..., Any]) -> None:
    """Remove hooks by identity, since their handles do not survive every way of copying."""
    tables: list[Any] = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks_with_kwargs,
        module._forward_hooks_always_called,
    ]
    keys = [key for table in tables[:2] for key, hook in table.items() if hook in hooks]
    for table in tables:
        for key in keys:
            table.pop(key, None)
