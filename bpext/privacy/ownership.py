"""Find who owns the outputs of one operation, by the watch's rules and a few for routing.

A result that needs no values is cached, so its cost does not grow with the tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.graph.kinds import names
from bpext.core.torch_api import Schema
from bpext.core.watch import rules
from bpext.core.watch.rules import Application, Mixed, NoRule, Operand, Outputs, pooled, union
from bpext.privacy.knowledge import CACHED, Owners, interned

#: The gradients for the inputs of these have the rows of all that they read.
_GRADIENTS_BY_ROWS = names(
    "convolution_backward native_layer_norm_backward native_group_norm_backward nll_loss_backward "
    "softmax_backward_data log_softmax_backward_data select_backward slice_backward "
    "max_pool2d_with_indices_backward avg_pool2d_backward adaptive_avg_pool2d_backward"
)


class Seen(NamedTuple):
    """A tensor argument, without its values."""

    shape: tuple[int, ...]
    owners: Owners | None
    is_mask: bool


class Result(NamedTuple):
    """The owners of the first outputs, or why there are none. The other outputs are mixed."""

    owners: Sequence[Owners | None] = ()
    failure: str = ""
    read_values: bool = False


MIXES = "combines several examples"


def of_outputs(
    schema: Schema,
    arguments: tuple[tuple[str, Any], ...],
    tensors: Sequence[Tensor],
    outputs: Sequence[Any],
    examples: int,
) -> Result:
    """Apply the operation's rule. `tensors` are those that `arguments` describe, in order."""
    shapes = tuple([x.shape if isinstance(x, Tensor) else () for x in outputs])
    found = _without_values(schema, arguments, shapes, examples)
    if found.read_values:
        return _apply(schema, arguments, shapes, examples, tensors)._replace(read_values=True)
    if schema.name == "nonzero" or (schema.name == "sort" and found.failure == MIXES):
        return _routed(schema.name, dict(arguments), outputs)
    return found


def _apply(
    schema: Schema,
    arguments: Any,
    shapes: Sequence[tuple[int, ...]],
    examples: int,
    tensors: Sequence[Tensor] = (),
) -> Result:
    if (rule := rule_for(schema)) is None:
        return Result(failure="has no rule by which the examples could be followed")
    remaining = iter(tensors)
    given = {name: _operands(value, remaining) for name, value in arguments}
    try:
        found = Application(schema.name, given, list(shapes), examples).owners(rule)
    except Mixed:
        return Result(failure=MIXES)
    except NoRule as error:
        needs_values = isinstance(error, rules.NoValues)
        return Result(failure="is used in a way that cannot be followed", read_values=needs_values)
    if not found or found[0] is None:
        return Result(failure=MIXES)
    return Result([interned(ids) for ids in found if ids is not None])


_without_values = functools.lru_cache(CACHED)(_apply)


def _operands(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Seen):
        ids = None if value.owners is None else value.owners.ids
        return Operand(value.shape, ids, value.is_mask, next(tensors, None))
    return [_operands(item, tensors) for item in value] if isinstance(value, tuple) else value


@functools.cache
def rule_for(schema: Schema) -> rules.Rule | None:
    if "batch_norm" in schema.name:
        return _batch_norm
    if schema.name in _GRADIENTS_BY_ROWS:
        return _gradient_by_rows
    if rules.RULES.get(schema.name.removesuffix("_backward")) is rules.pointwise:
        return rules.pointwise
    if schema.name == "ctc_loss":
        return _alignment
    return rules.rule_for(schema)


def _batch_norm(call: Application) -> Outputs:
    """Pool all but the channels, if it trains. InstanceNorm folds the batch into those."""
    axes = [axis for axis in range(len(call.shapes[0])) if axis != 1]
    parts = [
        x.owners if len(x.shape) > 1 else x.owners.reshape(1, -1, *[1] * (len(axes) - 1))
        for x in call.operands
        if x.owners is not None
    ]
    if not call.given.get("training", "no_" not in call.name):
        return [union(parts)]
    channels = union(pooled(x, axes) for x in parts)
    assert channels is not None
    return [channels] if "backward" in call.name else [channels, *[channels.flatten()] * 2]


def _gradient_by_rows(call: Application) -> Outputs:
    shape = call.shapes[0]
    private = [x for x in call.operands if x.owners is not None and x.shape]
    if any(x.shape[0] != shape[0] for x in private):
        raise Mixed
    rows = (pooled(x.owners, range(1, len(x.shape))) for x in private)
    return [union(x.reshape(-1, *[1] * (len(shape) - 1)) for x in rows if x is not None)]


def _alignment(call: Application) -> Outputs:
    """Follow CTC's scores [steps, batch, classes], its padded targets, and their lengths."""
    scores, targets, *lengths = call.operands
    if len(targets.shape) != 2:
        return []
    rows = pooled(scores.owners, [0, 2]), pooled(targets.owners, [1]), *(x.owners for x in lengths)
    return [union(x.flatten() for x in rows if x is not None)]


def _routed(name: str, given: dict[str, Any], outputs: Sequence[Tensor]) -> Result:
    """Give each entry of a list of positions, or of a sorted list, to the example it came from."""
    source: Seen = given["self"]
    assert source.owners is not None
    ids = source.owners.ids.expand(source.shape)
    if name == "nonzero":
        found = ids[tuple(outputs[0].cpu().T)][:, None]
    else:
        found = torch.gather(ids, given.get("dim", -1), outputs[1].cpu())
    return Result([interned(found)] * len(outputs), read_values=True)
