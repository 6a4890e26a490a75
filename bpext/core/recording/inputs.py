"""Note what speaks against the slices of a model's first input tensor being its samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

from torch import Tensor

from bpext.core.recording.records import ModelCallRecord, leaves_in, tensors_in

#: Stands for the length of an object whose tensors cannot be listed, such as a batch of graphs.
_UNKNOWN_LENGTH = 0


def note_other_readings(
    model_call: ModelCallRecord, arguments: Sequence[Any], inputs: Sequence[Tensor]
) -> None:
    """Note whether the samples are a list's items, and what a first length of 1 may mean."""
    axis = model_call.batch_dim
    lengths = {id(x): x.shape[axis] for x in inputs if not x.is_nested and -x.ndim <= axis < x.ndim}
    items = _items_in(arguments)
    listed = set(map(id, items))
    of_items = {length for key, length in lengths.items() if key in listed}
    of_others = {length for key, length in lengths.items() if key not in listed}
    # Views of one batch come in lists too. But they are equally long, and have no label each.
    if len(of_items) > 1 or len(items) in of_others - of_items:
        model_call.items = len(items)
    if model_call.samples != 1:
        return
    others = [length for length in (*lengths.values(), len(items)) if length > 1]
    if any(hasattr(x, "__dict__") and not leaves_in(x) for x in arguments):
        others.append(_UNKNOWN_LENGTH)
    model_call.other_lengths = others
    slices = [x for x in inputs if lengths.get(id(x)) == 1]
    # The last axis of floats holds features, which are never folded into rows.
    leading = [x.shape[:-1] if x.is_floating_point() else x.shape for x in slices]
    model_call.folded_lengths = [rows for shape in leading for rows in accumulate(shape, mul)]


def _items_in(values: Sequence[Any]) -> list[Tensor]:
    """Return the first tensor of each item, if the first of all lies in a list of like items."""
    value = next(filter(leaves_in, values), None)
    if isinstance(value, Mapping):
        return _items_in(list(value.values()))
    if not isinstance(value, (list, tuple)):
        return []
    firsts = [x for item in value if (x := next(tensors_in(item), None)) is not None]
    are_alike = len({(x.ndim, x.dtype) for x in firsts}) == 1 and len(firsts) == len(value) > 1
    return firsts if are_alike and type(value) in (list, tuple) else _items_in(value)
