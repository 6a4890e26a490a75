"""Run a Function's `backward` an extra time, without a trace for the run that gives `.grad`.

Fused kernels overwrite what they saved, or free their state. So `ctx`, each tensor that the run
writes to and the random streams are put back after it. Python state elsewhere cannot be. Where the
result depends on that, two equal runs disagree.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.isolation import CollectiveError, Grads, Isolation
from bpext.core.graph.operations import Edge, Operation
from bpext.core.graph.snapshot import Snapshot
from bpext.errors import BpextError, UnsupportedError
from bpext.utils.generators import fork_rng
from bpext.utils.rounding import repeats

KINDS = ("Function", "CppFunction")
FILLS_GRAD = (
    "fills the `.grad` of parameters itself, so they can get no results. Pass them to `apply`, and "
    "return their gradients."
)

# Keys of a node's metadata
_REPEATS = "bpext_repeats"
_LINEAR = "bpext_linear"
_PRESERVED = "bpext_preserved"
_FILLERS = "bpext_fillers"
_HOOKED = "bpext_hooked"


class _Thread(threading.local):
    rerunning = False


#: While `rerunning`, a graph that a Function has kept for itself must not be freed.
thread = _Thread()


def is_users(op: Operation) -> bool:
    """Tell whether the node is known to run a Function, also one that changed a view in place."""
    return op.effective_kind in KINDS


def may_be_users(op: Operation) -> bool:
    """Tell whether the node runs a Function, or does not show what it runs."""
    return is_users(op) or (op.kind == "CopySlices" and torch_api.is_opaque(op.node))


def rerun(op: Operation, grads: Grads) -> list[Tensor | None]:
    """Return the Function's gradient for each of `op.inputs`, in memory of its own."""
    notes = op.node.metadata
    results = run_in(Isolation(), op, grads)
    if _REPEATS not in notes:
        if not all(map(repeats, results, run_in(Isolation(), op, grads))):
            raise _refusal(op, "its state cannot be put back: one gradient gave two answers")
        if any(x is not None and bool(x.to_dense().any()) for x in results):
            notes[_REPEATS] = True
    return results


def require_linear(op: Operation) -> None:
    """Raise unless the `backward` is a product with a Jacobian. Many estimators clip theirs."""
    if _LINEAR in op.node.metadata:
        return
    generator, factor = torch.Generator().manual_seed(0), -64  # A power of two rounds nothing.
    grads: list[Tensor | None] = [None] * len(op.shapes)
    for slot in op.read_slots:
        noise = torch.randn(op.shapes[slot], generator=generator, device="cpu")
        grads[slot] = Edge(op, slot).zeros().copy_(noise / factor)
    with torch.no_grad():
        expected = [x if x is None else x * factor for x in rerun(op, grads)]
        found = rerun(op, [x if x is None else x * factor for x in grads])
    if not all(map(repeats, expected, found)):
        raise UnsupportedError(
            f"The backward of {_name(op)} is not linear in the gradient that it gets, as when it "
            "clips that, so there is no Jacobian to multiply by. Let it pass the gradient on "
            "unclipped, or freeze the parameters before it."
        )
    op.node.metadata[_LINEAR] = True


def run_in(
    isolation: Isolation, op: Operation, grads: Grads, copies: bool = True
) -> list[Tensor | None]:
    """Run the Function once, with a mode that has seen no run yet."""
    # It may write into the gradient that it is given, or return a buffer of its own.
    arguments = _copies(_as_autograd_gives(op, grads))
    with _undone(isolation, op, grads) as state:
        try:
            results = isolation.call_node(op.node, arguments)
            results = _copies(results) if copies else results
        except (BpextError, CollectiveError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _refusal(op, f"it raised {error!r}") from error
        if isolation.overwritten.has_parameter_with_new_grad():
            raise UnsupportedError(f"The backward of {_name(op)} {FILLS_GRAD}")
        if torch.is_grad_enabled() and state.restore():
            raise UnsupportedError(
                f"The backward of {_name(op)} overwrites what it saved, so it has no second "
                "derivative. Use the Gauss-Newton matrix (GGNMP or DiagGGNExact), which needs none."
            )
    return results


@contextmanager
def untraced(op: Operation, grads: Grads) -> Iterator[None]:
    """Undo a run of the node that the engine makes inside."""
    isolation = Isolation()
    with _undone(isolation, op, grads), isolation.watching():
        yield


@contextmanager
def _undone(isolation: Isolation, op: Operation, grads: Grads) -> Iterator[Snapshot]:
    """Yield the state in which a run inside finds the node, and put all back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(fork_rng(x.device for x in grads if x is not None))
        stack.callback(setattr, thread, "rerunning", thread.rerunning)
        thread.rerunning = True
        state = _snapshot(op)
        stack.callback(state.restore)
        if (preserved := op.node.metadata.get(_PRESERVED)) is not None:
            preserved.restore()
        stack.callback(isolation.overwritten.restore)
        try:
            yield preserved or state
        except CollectiveError as error:
            raise UnsupportedError(
                f"The backward of {_name(op)} has to run several times to tell the samples apart "
                f"or to carry curvature, but it calls {error}, and the other ranks would not take "
                "part. Use a version that does not communicate in the steps with extensions, or "
                "freeze the parameters before it."
            ) from error


def preserve(op: Operation, slots: Container[int]) -> list[Tensor]:
    """Let `rerun` serve after the real run too, and return the tensors which that may overwrite.

    `slots` are the outputs that get a gradient.
    """
    notes = op.node.metadata
    ones = [
        Edge(op, slot).zeros().add_(1) if slot in slots else None for slot in range(len(op.shapes))
    ]
    with torch.no_grad():
        rerun(op, ones)  # State that the real run uses up shows only before it.
    if _PRESERVED not in notes:
        notes[_PRESERVED] = _snapshot(op)
    tensors: list[Tensor] = notes[_PRESERVED].tensors
    return tensors


def note_hooks(nodes: Sequence[torch_api.Node]) -> None:
    """Note that the outputs of these nodes may have hooks, which must see no extra gradient."""
    for node in filter(torch_api.is_python_function, nodes):
        node.metadata[_HOOKED] = True


def saved_tensors(op: Operation) -> Sequence[Tensor | None]:
    """Return what a Python Function passed to `save_for_backward`, and leave it readable."""
    context = torch_api.wrapped_node(op.node) or op.node
    if torch_api.clears_saved_tensors(context):
        raise _refusal(op, "it has set `clear_saved_tensors_on_access`")
    return torch_api.function_tensors(context)


def holds_intermediates(op: Operation) -> bool:
    """Tell whether a Python Function has kept numbers that its `forward` made of its inputs.

    They have no history, so a derivative of its `backward` takes them for constants. Nothing tells
    them from inputs that need no gradient, but there may be more of them than of those.
    """
    context = torch_api.wrapped_node(op.node) or op.node
    if not torch_api.is_python_function(context) or torch_api.is_compiled(context):
        return False
    values = tree_leaves([saved_tensors(op), vars(context)])
    held = {id(x): x for x in values if isinstance(x, Tensor) and x.numel()}
    constants = [x for x in held.values() if not x.requires_grad]
    curved = [x for x in constants if x.is_floating_point() and not _is_mask(x)]
    if not curved:
        return False
    if len(constants) > op.inputs.count(None):
        return True
    # A loss that keeps only its finished gradient would have no curvature at all.
    sizes = {math.prod(edge.shape) for edge in op.inputs if edge}
    is_total = max(map(math.prod, op.shapes)) < max(sizes)
    return is_total and len(constants) == len(held) and any(x.numel() in sizes for x in curved)


def _is_mask(x: Tensor) -> bool:
    """Tell whether the numbers are zeros and signs, up to a factor, and so have no derivative."""
    sizes = x.to_dense().abs()
    return x.numel() > 1 and bool(((sizes == 0) | (sizes == sizes.max())).all())


def _snapshot(op: Operation) -> Snapshot:
    context = torch_api.wrapped_node(op.node) or op.node
    if not torch_api.is_python_function(context):
        return Snapshot()
    preserved = op.node.metadata.get(_PRESERVED)
    return Snapshot(preserved.touched if preserved else saved_tensors(op), vars(context))


def _as_autograd_gives(op: Operation, grads: Grads) -> Grads:
    """Give zeros to an output that the graph reads, and to any other what the engine would."""
    if op.kind != "Function":
        return grads
    notes, arguments = op.node.metadata, []
    for slot, grad in enumerate(grads):
        if slot in op.read_slots:
            arguments.append(Edge(op, slot).zeros() if grad is None else grad)
            continue
        if _FILLERS not in notes:
            may_ask = _HOOKED not in notes
            notes[_FILLERS] = torch_api.missing_gradients(op.node, min(op.read_slots), may_ask)
        make = notes[_FILLERS][slot]
        arguments.append(make and make())
    return arguments


def _copies(values: Grads) -> list[Tensor | None]:
    return [None if x is None else x.clone() for x in values]


def _name(op: Operation) -> str:
    inner = torch_api.wrapped_node(op.node)
    return op.label if inner is None else kinds.without_suffix(inner.name())


def _refusal(op: Operation, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"The backward of {_name(op)} has to run several times to tell the samples apart or to "
        f"carry curvature, but {cause}. Keep its state in `ctx.save_for_backward`, use an unfused "
        "version in the steps with extensions, or freeze the parameters before it."
    )
