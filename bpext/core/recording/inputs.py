"""Find what speaks against the slices of a model's first input tensor being its samples."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.recording.records import OtherReadings, leaves_in, tensors_in


def other_readings(
    arguments: Sequence[Any], inputs: Sequence[Tensor], axis: int, samples: int | None
) -> OtherReadings:
    """Tell whether the samples are a list's items, and what a first length of 1 may mean."""
    items, siblings = _first_list(arguments)
    firsts = [next(tensors_in(item)) for item in items]
    lengths = {x.shape[axis] for x in firsts if _has_axis(x, axis)}
    # Views of one batch come in lists too, and a tuple is often one of fields with any lengths.
    # But neither has a label for each item.
    labels = set(map(_count, siblings))
    is_labelled = len(items) in labels and labels.isdisjoint(lengths)
    is_ragged = isinstance(items, list) and len(lengths) > 1
    found = OtherReadings(len(items), bool(items) and (is_labelled or is_ragged))
    if samples != 1:
        return found
    batched = [x for x in inputs if _has_axis(x, axis)]
    # The last axis of floats holds features, which are never folded into rows.
    slices = [
        x.shape[: -1 if x.is_floating_point() else None] for x in batched if x.shape[axis] == 1
    ]
    folded = [rows for shape in slices for rows in accumulate(shape, mul) if rows > 1]
    counts = [_count(x) for x in arguments if not leaves_in(x)]
    others = [*(x.shape[axis] for x in batched), len(items), *counts]
    has_rival = any(x.ndim > 1 and x.shape[axis] not in (1, *folded) for x in batched)
    return found._replace(
        lengths=torch.Size([length for length in others if length > 1]),
        folded_lengths=torch.Size(folded),
        has_rival=has_rival or any(map(_may_hide_a_batch, arguments)),
        is_outnumbered=has_rival and len(slices) == 1 and 1 not in labels,
    )


def _has_axis(x: Tensor, axis: int) -> bool:
    return not x.is_nested and -x.ndim <= axis < x.ndim


def _count(value: Any) -> int:
    """Count the items of a list, a tuple, an array or a tensor."""
    if type(value) is tuple or isinstance(value, list):
        return len(value)
    shape = () if getattr(value, "is_nested", False) else getattr(value, "shape", ())
    return shape[0] if isinstance(shape, tuple) and shape else 0


def _may_hide_a_batch(value: Any) -> bool:
    """Tell an object whose tensors cannot be listed, such as a batch of graphs."""
    is_code = inspect.isroutine(value) or isinstance(value, nn.Module)
    return hasattr(value, "__dict__") and not (is_code or leaves_in(value))


def _first_list(values: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
    """Return the list of like items that holds the first tensor, if any, and what is beside it."""
    value = next(filter(leaves_in, values), None)
    siblings = [x for x in values if x is not value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif type(value) is tuple or isinstance(value, list):
        firsts = [next(tensors_in(item), None) for item in value]
        if len({None if x is None else (x.ndim, x.dtype) for x in firsts}) == 1:
            return value, siblings
    elif not isinstance(value, tuple):
        return (), siblings
    items, inner = _first_list(value)
    return items, inner + siblings
