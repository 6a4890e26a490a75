"""Run a user's `backward` again, without a trace for the run that gives the real gradient.

Fused kernels overwrite what they saved, or free their state. So all that `ctx` holds, or that the
code names, is put back after each of our runs, and the real run finds itself the first and only.
State elsewhere cannot be, and shows as two equal runs that disagree.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Operation
from bpext.core.graph.snapshot import Snapshot
from bpext.errors import BpextError, UnsupportedError
from bpext.utils.generators import global_rewinders

KINDS = ("Function", "CppFunction")
#: Keys of a node's metadata.
_REPEATS, _PRESERVED, _FILLERS, _HOOKED = (
    f"bpext_{name}" for name in ("repeats", "preserved", "fillers", "hooked")
)
Grads = Sequence[Tensor | None]


class _Thread(threading.local):
    rerunning = False


#: While `rerunning`, a graph that a Function has kept for itself must not be freed.
thread = _Thread()


def is_users(op: Operation) -> bool:
    """Whether the node is known to run a Function, also one that has changed a view in place."""
    return op.effective_kind in KINDS


def may_be_users(op: Operation) -> bool:
    return op.kind in KINDS or (
        op.kind == "CopySlices" and (is_users(op) or torch_api.is_opaque(op.node))
    )


def rerun(op: Operation, grads: Grads) -> list[Tensor | None]:
    """What the Function returns for each of `op.inputs`, in memory of their own."""
    notes = op.node.metadata
    results = _run(op, grads)
    if _REPEATS not in notes:
        if not all(map(_agree, results, _run(op, grads))):
            raise _refusal(
                op, "it has state that cannot be put back: one gradient gave two answers"
            )
        if any(x is not None and bool(x.to_dense().any()) for x in results):
            notes[_REPEATS] = True
    return results


def preserve(op: Operation, slots: Container[int]) -> list[Tensor]:
    """Let `rerun` serve after the real run too. Returns the tensors which that may overwrite.

    `slots` are the outputs that get a gradient.
    """
    notes = op.node.metadata
    ones = [
        Edge(op, slot).zeros().add_(1) if slot in slots else None for slot in range(len(op.shapes))
    ]
    with torch.no_grad():
        rerun(op, ones)  # State that the real run uses up shows now, and never again.
    if _PRESERVED not in notes:
        notes[_PRESERVED] = _snapshot(op)
    tensors: list[Tensor] = notes[_PRESERVED].tensors
    return tensors


def note_hooks(nodes: Sequence[torch_api.Node]) -> None:
    """The outputs of these nodes may have hooks, which must see the real gradient alone."""
    for node in filter(torch_api.is_python_function, nodes):
        node.metadata[_HOOKED] = True


def _snapshot(op: Operation) -> Snapshot:
    context = torch_api.wrapped_node(op.node) or op.node
    if not torch_api.is_python_function(context):
        return Snapshot((), {})
    if torch_api.clears_saved_tensors(context):
        raise _refusal(op, "it has set `clear_saved_tensors_on_access`")
    preserved = op.node.metadata.get(_PRESERVED)
    saved = preserved.tensors if preserved else torch_api.function_tensors(context)
    snapshot = Snapshot(saved, context.__dict__)
    snapshot.add_reach(torch_api.function_of(context).backward)  # type: ignore[attr-defined]
    return snapshot


@contextmanager
def untraced(op: Operation, grads: Grads) -> Iterator[Snapshot]:
    """Undo what a run of the node inside does. Gives the state in which that run finds it."""
    devices = {x.device for x in grads if x is not None and x.device.type != "cpu"}
    kind = next(iter(devices)).type if devices else "cpu"
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        for rewind in global_rewinders():
            stack.callback(rewind)
        stack.callback(setattr, thread, "rerunning", thread.rerunning)
        thread.rerunning = True
        state = _snapshot(op)
        stack.callback(state.restore)
        if (preserved := op.node.metadata.get(_PRESERVED)) is not None:
            preserved.restore()
        yield preserved or state


def _run(op: Operation, grads: Grads) -> list[Tensor | None]:
    with untraced(op, grads) as state:
        try:
            # It may write into the gradient that it is given, or return a buffer of its own.
            results = torch_api.call_node(op.node, _each(torch.clone, _filled(op, grads)))
            results = _each(torch.clone, results)
        except (BpextError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _refusal(op, f"it raised {error!r}") from error
        if torch.is_grad_enabled() and state.restore():
            raise UnsupportedError(
                f"The backward of {_name(op)} overwrites what it saved, so it has no second "
                "derivative. Use the Gauss-Newton matrix (GGNMP or DiagGGNExact), which needs none."
            )
    return results


def _filled(op: Operation, grads: Grads) -> Grads:
    """Give an output without a gradient what autograd would: zeros of its shape, or `None`."""
    given = [slot for slot, grad in enumerate(grads) if grad is not None]
    if op.kind != "Function" or len(given) == len(grads):
        return grads
    notes = op.node.metadata
    if _FILLERS not in notes:
        notes[_FILLERS] = torch_api.missing_gradients(op.node, given[0], _HOOKED not in notes)
    return [make() if grad is None and make else grad for grad, make in zip(grads, notes[_FILLERS])]


def _each(change: Callable[[Tensor], Tensor], values: Sequence[Any]) -> list[Tensor | None]:
    return [None if x is None else change(x) for x in values]


def _agree(first: Tensor | None, second: Tensor | None) -> bool:
    """Up to rounding, since a kernel may add in any order."""
    if first is None or second is None or first.shape != second.shape:
        return first is second
    if not first.numel() or not (first.is_floating_point() or first.is_complex()):
        return True
    a, b = (x.detach().to_dense().nan_to_num(0, 0, 0) for x in (first, second))
    return bool((a - b).abs().max() <= min(64 * torch.finfo(a.dtype).eps, 0.02) * a.abs().max())


def _name(op: Operation) -> str:
    inner = torch_api.wrapped_node(op.node)
    return op.label if inner is None else kinds.without_suffix(inner.name())


def _refusal(op: Operation, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"The backward of {_name(op)} has to run several times to tell the samples apart or to "
        f"carry curvature, but {cause}. Keep its state in `ctx.save_for_backward`, use an unfused "
        "version in the steps with extensions, or freeze the parameters before it."
    )
