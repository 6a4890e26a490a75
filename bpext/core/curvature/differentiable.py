"""Take a node's backward step with a history, where PyTorch's has none or a wrong one too."""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch
from torch import Tensor

from bpext.core.graph import functions, kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.errors import UnsupportedError


def _margin_slopes(op: Operation) -> Tensor:
    """Return the gradient of `multi_margin_loss`, whose own backward step has no derivative."""
    scores, weights = op.tensor("self"), op.tensor("weight")
    rows, labels = torch.atleast_2d(scores), op.tensor("target").reshape(-1, 1)
    excess = (op.option("margin") - rows.gather(1, labels) + rows).relu().scatter(1, labels, 0)
    slopes = 2 * excess if op.option("p") == 2 else (excess > 0).to(rows.dtype)
    slopes = slopes.scatter(1, labels, -slopes.sum(1, keepdim=True))
    slopes = slopes if weights is None else slopes * weights[labels]
    is_mean = op.option("reduction") == 1
    result: Tensor = slopes / (rows.numel() if is_mean else rows.shape[1])
    return result.reshape(scores.shape)


def _stated_slopes(op: Operation) -> Tensor | None:
    """Return the gradient for a seed of ones, if PyTorch cannot differentiate its own."""
    kind = op.effective_kind
    if kind in ("Hardsigmoid", "MultilabelMarginLoss"):
        with torch.no_grad():  # The slopes are constant between the kinks.
            return nodes.pull(op, {0: Edge(op, 0).zeros().add_(1)}, [0])[0]
    return _margin_slopes(op) if kind == "MultiMarginLoss" else None


@functools.lru_cache(maxsize=1024)
def is_smooth(kind: str) -> bool:
    """Tell whether every gradient that the engine takes at this kind has a right derivative."""
    known = kinds.is_light(kind) or kind in kinds.MULTILINEAR or "Softmax" in kind
    known = known or kind in kinds.ELEMENTWISE_LOSSES or "NllLoss" in kind
    return known and kind not in ("Hardsigmoid", "EmbeddingBag", "CopySlices")


def needs_care(op: Operation) -> bool:
    """Tell whether the gradient that autograd's engine takes at `op` may lack a derivative."""
    if op.kind in kinds.NORMS:
        return op.inputs[1:2] == [None] and any(op.inputs[2:])
    if op.kind == "CopySlices":
        return op.effective_kind == "Hardsigmoid" or functions.may_be_users(op)
    return not is_smooth(op.kind)


def differentiable_pull(
    op: Operation, grads: nodes.Grads, wanted: Collection[int], strict: bool = True
) -> nodes.Grads:
    """Run `nodes.pull` with a history. If there can be none, `strict` asks for an error."""
    if (slopes := _stated_slopes(op)) is not None:
        # A loss has one value for each row of its input.
        return {0: (grads[0] if grads[0].ndim == slopes.ndim else grads[0][..., None]) * slopes}
    if is_users := functions.may_be_users(op):
        # Only with a gradient that needs one itself does `once_differentiable` leave its trace.
        grads = {slot: x + x.new_zeros((), requires_grad=True) for slot, x in grads.items()}
    results = nodes.pull(op, grads, wanted)
    if not strict:
        return results
    for result in results.values():
        is_cut_off = is_users and not result.requires_grad and bool(result.any())
        if is_cut_off or _ends_in_refusal(result, grads):
            raise UnsupportedError(
                f"PyTorch has no second derivative for {op.label}. If it is in the model, use "
                "the Gauss-Newton matrix (GGNMP, DiagGGNExact or ggn_vector_product), which needs "
                "none there. If it is in the loss, write it with other operations."
            )
    if is_users and functions.holds_intermediates(op):
        raise UnsupportedError(
            f"{op.label} has no right second derivative: its backward holds tensors that its "
            "forward has computed, and those have no history. Save only inputs and outputs, or use "
            "an unfused version. If it is in the model, the Gauss-Newton matrix needs none there."
        )
    return results


def _ends_in_refusal(result: Tensor, grads: nodes.Grads) -> bool:
    """Look for PyTorch's error node: on the result, or just behind a copy, a sum and a cast."""
    node, known = result.grad_fn, [grad.grad_fn for grad in grads.values()]
    for _ in range(4):
        if node is None or node in known:
            break
        if type(node).__name__ in ("Error", "NotImplemented"):
            return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False
