"""What the products share: their arguments, and passes of autograd that can be repeated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from bpext.core import torch_api
from bpext.core.curvature.differentiable import differentiable_pull, is_smooth, needs_care
from bpext.core.curvature.jacobian import Jacobian, make_rereadable
from bpext.core.engine import dispatch
from bpext.core.graph import functions, kinds
from bpext.core.graph.nodes import Step
from bpext.core.graph.operations import Operation, Scan, node_and_slot
from bpext.core.recording.models import REENTRANT
from bpext.errors import UnsupportedError, UsageError

Tensors = Tensor | Iterable[Tensor]

_OTHER_LAYOUTS = "ToSparse", "SparseCoo", "SparseCompressed", "SparseMask", "ToMkldnn"
# One for all products, since a selective checkpoint can be recomputed only once.
_recomputation = torch_api.same_recomputation()


def as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def vectors_for(tensors: Sequence[Tensor], vectors: Tensors) -> list[Tensor]:
    """Check that each tensor has one vector of its shape.

    As in autograd, `None` is 1 for a single number. It also does for a constant.
    """
    found = list(as_tuple(vectors))
    if len(tensors) != len(found):
        raise ValueError(
            f"Pass one vector for each of the {len(tensors)} tensors, not {len(found)}. "
            "`vector_to_parameter_list` splits a flat one."
        )
    for number, (tensor, vector) in enumerate(zip(tensors, found)):
        if vector is None and (tensor.numel() == 1 or not tensor.requires_grad):
            found[number] = torch.ones_like(tensor)
        elif not isinstance(vector, Tensor) or vector.shape != tensor.shape:
            given = list(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
            raise UsageError(
                f"Vector {number} must have the shape of its tensor, {list(tensor.shape)}, not "
                f"{given}. Pass the vectors in the tensors' order."
            )
    return found


@contextmanager
def _setting(xs: Sequence[Tensor]) -> Iterator[None]:
    if constant := [number for number, x in enumerate(xs) if not x.requires_grad]:
        raise UsageError(
            f"Tensor {constant[0]} of those to differentiate by does not require grad. Leave out "
            "frozen parameters."
        )
    with torch.inference_mode(False), torch_api.without_autocast():
        yield


@contextmanager
def walking(ys: Sequence[Tensor], xs: Sequence[Tensor], detach: bool) -> Iterator[Jacobian]:
    """Yield the Jacobian of `ys` with respect to `xs`, for use inside the block."""
    with _setting(xs), _recomputation():
        with torch.enable_grad():
            # A sparse leaf does not show its node, and is left to autograd.
            places = [node_and_slot(x) for x in xs if x.grad_fn or not _is_sparse(x)]
            jacobian = Jacobian(ys, places, independent=False)
        # A reentrant checkpoint hides the parameters inside it.
        ops = jacobian.graph.order if None in jacobian.inputs else jacobian.ops
        for op in ops:
            if op.kind == "Function" and torch_api.function_of(op.node) is CheckpointFunction:
                raise UnsupportedError(REENTRANT)
        make_rereadable(ops)
        with torch.set_grad_enabled(not detach), ExitStack() as stack:
            if any(map(functions.may_be_users, jacobian.ops)):
                dispatch.hold()  # It spares a graph that a Function keeps for itself.
                stack.callback(dispatch.release)
            yield jacobian


def is_plain(ys: Sequence[Tensor], twice: bool) -> bool:
    """Tell whether the engine can pass the graph repeatedly, and differentiate it `twice`."""
    for node in Scan([y for y in ys if y.grad_fn is not None]).nodes:
        if type(node) is torch_api.LeafNode:
            continue
        kind = kinds.kind_of(node)
        if kind in (*functions.KINDS, "CopySlices") or torch_api.saves_through_hooks(node):
            return False
        has_weight = kind in kinds.NORMS and all(x for x, _ in node.next_functions[1:])
        if twice and not (is_smooth(kind) or has_weight):
            return False
    return True


@contextmanager
def mended(ys: Sequence[Tensor], xs: Sequence[Tensor], step: Step | None) -> Iterator[None]:
    """Make a pass of the engine from `ys` to `xs` leave the graph as it is, inside the block.

    For a pass with a history, `step` crosses each node whose own result may lack a derivative.
    """
    with ExitStack() as stack:
        if is_plain(ys, step is not None):
            stack.enter_context(_setting(xs))
        elif is_walkable(jacobian := stack.enter_context(walking(ys, xs, True)), xs):
            stack.enter_context(torch_api.despite_donation(op.node for op in jacobian.ops))
            handles: list[Any] = []
            stack.callback(torch_api.remove_hooks, handles)
            for op in filter(needs_care if step else functions.may_be_users, jacobian.ops):
                handles += _mend(op, step, stack.enter_context(ExitStack()))
        yield


def _mend(op: Operation, step: Step | None, running: ExitStack) -> list[Any]:
    """Hook a node, so that users' hooks before and after it find what `step` does."""
    given: dict[int, Tensor] = {}

    def before(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        given.update({slot: grad for slot, grad in enumerate(grads) if grad is not None})
        running.callback(given.clear)
        copies = _copies(grads)
        running.enter_context(torch.no_grad())
        if functions.may_be_users(op):
            running.enter_context(functions.untraced(op, grads))
        return copies

    def after(results: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        results, grads = _copies(results), dict(given)
        running.close()
        wanted = [i for i, x in enumerate(results) if x is not None and op.inputs[i]]
        found = step(op, grads, wanted) if step and grads and wanted else {}
        return tuple(_like(x, found[i]) if i in found else x for i, x in enumerate(results))

    torch_api.put_first(handle := op.node.register_hook(after))
    return [handle, op.node.register_prehook(before)]


def _like(original: Any, result: Tensor) -> Tensor:
    return result.to_sparse(original.sparse_dim()) if original.is_sparse else result


def _copies(values: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Copy gradients: a Function may write into one that it gets, or return its own buffer."""
    return tuple(None if x is None else x.clone() for x in values)


def is_walkable(jacobian: Jacobian, xs: Sequence[Tensor]) -> bool:
    """Rule out nested, sparse and distributed tensors, which a walk's own do not mix with."""
    if any(_is_sparse(x) or torch_api.holds_other_tensors(x) for x in xs):
        return False
    return not any(
        op.kind.startswith(_OTHER_LAYOUTS) or torch_api.makes_nested(op.node) for op in jacobian.ops
    )


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided and not tensor.is_nested


def _unobserved(ys: Any, xs: Any, ws: Any, keep: bool, history: bool, allow_unused: bool) -> Any:
    """Run `autograd.grad` as a pass that gets no extensions inside a `backpack` block."""
    return torch_api.run_engine(ys, ws, keep, history, xs, allow_unused, accumulate_grad=False)


def by_engine(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    ws: Sequence[Tensor],
    detach: bool,
    keep: bool = True,
    grad: Callable[..., Any] = _unobserved,
) -> tuple[Tensor, ...]:
    """Take the transposed product with autograd's engine."""
    with torch.set_grad_enabled(not detach):
        pairs = [(y, w.to(y.dtype)) for y, w in zip(ys, ws) if y.requires_grad]
    if not pairs or not xs:
        return filled(xs, [None] * len(xs), detach)
    varying, seeds = zip(*pairs)
    return filled(xs, grad(varying, tuple(xs), seeds, keep, not detach, allow_unused=True), detach)


def pulled(
    ys: Sequence[Tensor], xs: Sequence[Tensor], ws: Sequence[Tensor], detach: bool
) -> tuple[Tensor, ...]:
    """Take the transposed product. Unless it is to `detach`, it has a right derivative."""
    with mended(ys, xs, None if detach else differentiable_pull):
        return by_engine(ys, xs, ws, detach)


def filled(
    like: Sequence[Tensor], found: Iterable[Tensor | None], detach: bool
) -> tuple[Tensor, ...]:
    """Replace `None` by zeros, which like autograd's can be differentiated."""
    results = [
        torch.zeros_like(tensor, requires_grad=tensor.requires_grad and not detach)
        if result is None
        else result
        for tensor, result in zip(like, found)
    ]
    return tuple(result.detach() if detach else result for result in results)
