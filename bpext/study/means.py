"""Read from the graph of a model's own loss which terms it averages."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.errors import UsageError

_ARITHMETIC = kinds.RESHAPES | kinds.COPIES | kinds.names("Add Sub Neg Mul Div Mean Sum")
_LIKELIHOODS = kinds.names("NllLoss NllLoss2D")
#: ATen's number for reduction="mean".
_MEAN = 1


class Mean(NamedTuple):
    """An operation that averages its first input.

    Attributes:
        counts: What each term adds to the divisor. It has the input's shape, but for one class.
    """

    node: torch_api.Node
    counts: Tensor


def read_mean(loss: Tensor, rows: Collection[int]) -> Mean:
    """Find the mean that `loss` is, or one of several alike. `rows` holds the batch's length."""
    parts = list(_parts(loss.grad_fn, torch.ones_like(loss)))
    first, *others = means = [Mean(node, _counts(node, rows)) for node, _ in parts]
    if not all(torch.equal(first.counts, other.counts) for other in others):
        sizes = " and ".join(f"{mean.counts.sum():g}" for mean in means)
        raise _unknown(f"adds means over different terms, {sizes} of them")
    # Any other factor may be a count of this batch, which the graph shows as a constant.
    weights = [float(weight) for _, weight in parts]
    if 1 not in weights and not math.isclose(sum(weights), 1, rel_tol=1e-6):
        raise _unknown(f"is {sum(weights):g} times a mean")
    return first


def _parts(node: torch_api.Node, weight: Tensor) -> Iterator[tuple[torch_api.Node, Tensor]]:
    """Yield the operations whose results are weighted and added, with their weights."""
    if kinds.kind_of(node) not in _ARITHMETIC or _input_shape(node):
        yield node, weight
        return
    for (source, _), grad in zip(node.next_functions, torch_api.call_node(node, [weight])):
        if source is not None and grad is not None:
            yield from _parts(source, grad)


def _input_shape(node: torch_api.Node) -> tuple[int, ...]:
    source, slot = next(edge for edge in node.next_functions if edge[0] is not None)
    return tuple(torch_api.output_metadata(source)[slot].shape)


def _counts(node: torch_api.Node, rows: Collection[int]) -> Tensor:
    kind, one = kinds.kind_of(node), torch.ones((), dtype=torch.float64, device="cpu")
    if kind == "Mean" and _input_shape(node)[0] in rows:
        if kinds.kind_of(node.next_functions[0][0]) != "Stack":  # That may hold whole losses.
            return one.expand(_input_shape(node))
    elif kind in kinds.ELEMENTWISE_LOSSES | _LIKELIHOODS:
        if torch_api.option_reader("reduction")(node) != _MEAN:
            raise _unknown("holds a sum")
        if kind not in _LIKELIHOODS:
            return one.expand(_input_shape(node))
        labels = torch_api.saved_tensor(node, "target").cpu().long()
        kept = labels != torch_api.signed(torch_api.option_reader("ignore_index")(node))
        weight = torch_api.saved_tensor(node, "weight")
        each = one if weight is None else weight.detach().cpu().double()[labels * kept]
        return (kept * each).unsqueeze(min(labels.ndim, 1))
    raise _unknown("holds a sum" if kind == "Sum" else f"has a term that ends in {node.name()}")


def _unknown(cause: str) -> UsageError:
    return UsageError(
        f"The model's own loss {cause}, so what it divides by is unknown. Switch off any extra "
        "term, such as a router's under `output_router_logits`. Or pass loss=None with "
        '`normalizer`: "sum", "samples", or a function of (inputs, labels) that returns the '
        'divisor. If the terms have several, pass batches of one sample, and "samples".'
    )
