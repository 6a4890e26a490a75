"""What the products share: their arguments, and the setting in which they walk a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from bpext.core import torch_api
from bpext.core.curvature.jacobian import Jacobian
from bpext.core.engine import dispatch
from bpext.core.graph import functions, nodes
from bpext.core.graph.operations import node_and_slot
from bpext.core.recording.models import REENTRANT
from bpext.errors import UnsupportedError, UsageError

Tensors = Tensor | Iterable[Tensor]

_OTHER_LAYOUTS = "ToSparse", "SparseCoo", "SparseCompressed", "SparseMask", "ToMkldnn"
# One for all products, since a selective checkpoint can be recomputed only once.
_recomputation = torch_api.same_recomputation()


def as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def vectors_for(tensors: Sequence[Tensor], vectors: Tensors) -> list[Tensor]:
    """One for each tensor, in its shape. As in autograd, `None` is 1 for a single number.

    It also does for a constant, which no vector matters to.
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
def walking(ys: Sequence[Tensor], xs: Sequence[Tensor], detach: bool) -> Iterator[Jacobian]:
    """The Jacobian of `ys` with respect to `xs`, for use inside the block."""
    if constant := [number for number, x in enumerate(xs) if not x.requires_grad]:
        raise UsageError(
            f"Tensor {constant[0]} of those to differentiate by does not require grad. Leave out "
            "frozen parameters."
        )
    with torch.inference_mode(False), torch_api.without_autocast(), _recomputation():
        with torch.enable_grad():
            # A sparse leaf does not show its node, and is left to autograd.
            places = [node_and_slot(x) for x in xs if x.grad_fn or not _is_sparse(x)]
            jacobian = Jacobian(ys, places, independent=False)
        # A reentrant checkpoint hides the parameters inside it.
        for op in jacobian.graph.order if None in jacobian.inputs else jacobian.ops:
            if op.kind == "Function" and torch_api.function_of(op.node) is CheckpointFunction:
                raise UnsupportedError(REENTRANT)
            if torch_api.saves_through_hooks(op.node):
                torch_api.make_rereadable(op.node)
        with torch.set_grad_enabled(not detach), ExitStack() as stack:
            if any(map(functions.may_be_users, jacobian.ops)):
                dispatch.hold()  # It spares a graph that a Function keeps for itself.
                stack.callback(dispatch.release)
            yield jacobian


def pulled(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    ws: Sequence[Tensor],
    detach: bool,
    step: Any = nodes.pull,
) -> tuple[Tensor, ...]:
    """The transposed product, in which `step` crosses each node."""
    with walking(ys, xs, detach) as jacobian:
        if is_walkable(jacobian, xs):
            return filled(xs, jacobian.pull(ws, step), detach)
        return by_engine(ys, xs, ws, True, detach)


def is_walkable(jacobian: Jacobian, xs: Sequence[Tensor]) -> bool:
    """A walk makes plain tensors, which nested, sparse and distributed ones do not mix with."""
    if any(_is_sparse(x) or torch_api.holds_other_tensors(x) for x in xs):
        return False
    return not any(
        op.kind.startswith(_OTHER_LAYOUTS) or torch_api.makes_nested(op.node) for op in jacobian.ops
    )


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided and not tensor.is_nested


def by_engine(
    ys: Sequence[Tensor], xs: Sequence[Tensor], ws: Sequence[Tensor], keep: bool, detach: bool
) -> tuple[Tensor, ...]:
    """The transposed product by plain autograd."""
    pairs = [(y, w) for y, w in zip(ys, ws) if y.requires_grad]
    if not pairs:
        return filled(xs, [None] * len(xs), detach)
    varying, seeds = zip(*pairs)
    return torch.autograd.grad(varying, xs, seeds, keep, not detach, materialize_grads=True)


def filled(like: Sequence[Tensor], found: Iterable[Any], detach: bool) -> tuple[Tensor, ...]:
    """Zeros stand in for `None`, and like autograd's they can be differentiated."""
    results = [
        torch.zeros_like(tensor, requires_grad=tensor.requires_grad and not detach)
        if result is None
        else result
        for tensor, result in zip(like, found)
    ]
    return tuple(result.detach() if detach else result for result in results)
