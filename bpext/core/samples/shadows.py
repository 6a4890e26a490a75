"""What an operation of the forward pass does to the owners of its operands' numbers.

A shadow has its tensor's shape, and holds each number's sample plus one, or zero for none.
An operation that moves numbers about is simply run on the shadows, so no size is a hint.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.samples.layout import layouts_of
from bpext.core.torch_api import call_operator

Arguments = dict[str, Any]
#: Gives the shadow of an operand, if it has one.
Lookup = Callable[[Any], Tensor | None]

#: The operands whose numbers are copied to the output.
COPIED = {
    **dict.fromkeys(["index", "index_select", "gather", "take", "masked_select"], ("self",)),
    **dict.fromkeys(["flip", "roll", "repeat", "constant_pad_nd"], ("self",)),
    **dict.fromkeys(["scatter", "slice_scatter", "select_scatter"], ("self", "src")),
    **dict.fromkeys(["index_copy", "masked_scatter"], ("self", "source")),
    **dict.fromkeys(["cat", "stack"], ("tensors",)),
    "_pack_padded_sequence": ("input",),
}
#: The same, but several numbers may be added up.
ADDED = {
    "index_add": ("self", "source"),
    "scatter_add": ("self", "src"),
    "index_put": ("self", "values"),
    "_index_put_impl": ("self", "values"),
}
_ELEMENTWISE = re.compile(
    r"\w+_like|_to_copy|clone|bernoulli|normal|uniform|native_dropout|masked_fill|where|fill|zero"
    r"|tril|triu|bucketize|isin|floor_divide|_prelu_kernel|log_sigmoid_forward|hardswish|complex"
    r"|\w*(layer|batch|rms)_norm\w*|(mse|huber|smooth_l1)_loss|binary_cross_entropy\w*"
)
_BY_FIRST_AXIS = re.compile(
    r"\w*conv\w+|native_group_norm|grid_sampler\w+|affine_grid\w+|im2col|\w+attention\w*"
    r"|pixel_(un)?shuffle|_transformer_encoder_layer_fwd|nll_loss\w+|_cdist_forward|_trilinear"
    r"|multinomial|searchsorted"
)
_SPATIAL = re.compile(r"\w*(?:pool|pad|upsample)\D*(\d)d\w*")
_PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm", "mv"])


class Motion(enum.IntEnum):
    """How far rows were moved by indices, which may be others in the next step."""

    NONE = 0
    SAMPLES = 1
    SOME = 2  # Whole samples, but another number of them.
    PAIRS = 3  # As in x[samples, steps].
    POSITIONS = 4  # As in x[mask].


def of_outputs(
    name: str, function: Any, given: Arguments, outputs: Sequence[Tensor], lookup: Lookup
) -> list[Tensor | None]:
    """The shadows of the first outputs. Each broadcasts to its tensor."""
    first = next((x for x in given.values() if isinstance(x, Tensor)), None)
    own = lookup(first)
    if name == "copy":
        return [lookup(given["src"])]
    if name in COPIED or name in ADDED:
        return [_moved(name, function, given, outputs[0], lookup)]
    if name == "embedding":
        indices = lookup(given["indices"])
        if indices is None and own is not None:
            return [own[given["indices"]]]
        return [None if indices is None else indices[..., None]]
    if name.startswith("_embedding_bag"):
        return [_of_bags(lookup(given["indices"]), given["offsets"], len(outputs[0]))]
    if name in _PRODUCTS:
        left, right = [lookup(x) for x in given.values() if isinstance(x, Tensor)][-2:]
        if name == "mv":
            return [None if left is None else _pooled(left, [-1])[:, 0]]
        return [_joined([_pooled(x, [a]) for x, a in ((left, -1), (right, -2)) if x is not None])]
    if torch.Tag.pointwise in function.tags or _ELEMENTWISE.fullmatch(name):
        operands = [x for x in map(lookup, given.values()) if x is not None]
        return [_joined(operands)]
    if own is None:
        return []
    if name in ("sort", "topk"):
        axis = given.get("dim", -1)
        return [own.gather(axis, outputs[1]), _pooled(own, [axis])]
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        return [_pooled(own, [-1])]
    if spatial := _SPATIAL.fullmatch(name):
        return [_pooled(own, range(-int(spatial[1]), 0))]
    if _BY_FIRST_AXIS.fullmatch(name):
        rows = _pooled(own, range(1, own.ndim))
        return [rows.view(-1, *[1] * (outputs[0].ndim - 1))]
    if (dims := given.get("dim", given.get("dims"))) is not None:
        axes = [dims] if isinstance(dims, int) else dims or range(own.ndim)
        pooled = _pooled(own, axes)
        return [pooled if x.ndim == own.ndim else pooled.squeeze(tuple(axes)) for x in outputs]
    return []


def motion(name: str, given: Arguments, lookup: Lookup, samples: int) -> Motion:
    """Whether the operation takes its rows from places that its arguments choose."""
    if name in ("cat", "stack"):
        pieces = [x for x in map(lookup, given["tensors"]) if x is not None]
        is_partial = any(len(x[x > 0].unique()) < samples for x in pieces)
        return Motion.SAMPLES if is_partial else Motion.NONE
    if name == "embedding" and lookup(given["weight"]) is not None:
        return Motion.SAMPLES if given["indices"].numel() == samples else Motion.SOME
    if name not in (*COPIED, *ADDED, "sort", "topk") or name in ("repeat", "constant_pad_nd"):
        return Motion.NONE
    source = [given.get(key) for key in (COPIED | ADDED).get(name, ("self",))][-1]
    if (own := lookup(source)) is None:
        return Motion.NONE
    axes: Any = given.get("dim", given.get("dims", -1 if name in ("sort", "topk") else None))
    indices = given["indices"] if name == "index" else ()
    if indices:
        spans = [x.ndim if x is not None and x.dtype is torch.bool else 1 for x in indices]
        taken = [x is not None for x, span in zip(indices, spans) for _ in range(span)]
        axes = [axis for axis, is_taken in enumerate(taken) if is_taken]
    axes = [axes] if isinstance(axes, int) else axes or range(own.ndim)
    if _is_pure(own, own.amax(tuple(axes), keepdim=True)).all():
        return Motion.NONE
    if sum(x is not None for x in indices) > 1:
        return Motion.PAIRS
    slices = torch.Size([own.shape[axis] for axis in axes]).numel()
    index = next((x for x in (*indices, given.get("index")) if x is not None), None)
    if name in ("index", "index_select") and index is not None:
        count = int(index.sum()) if index.dtype is torch.bool else index.numel()
        if slices == samples != count:
            return Motion.SOME
    return Motion.SAMPLES if slices == samples else Motion.POSITIONS


def moved_operands(name: str, given: Arguments) -> list[Tensor]:
    """Those whose numbers end up in the output as they are, unlike an index."""
    keys = [
        key for key in (COPIED | ADDED | {"copy": ("self", "src")}).get(name, ()) if key in given
    ]
    return [x for key in keys for x in (given[key] if key == "tensors" else [given[key]])]


def _is_pure(shadow: Tensor, highest: Tensor) -> Tensor:
    return (shadow == highest) | (shadow == 0)


def _pooled(shadow: Tensor, axes: Iterable[int]) -> Tensor:
    """The owner along `axes`. A statistic of several samples, like a constant, has none."""
    dims = tuple(axes)
    if not dims:
        return shadow
    highest = shadow.amax(dims, keepdim=True)
    return highest * _is_pure(shadow, highest).all(dims, keepdim=True)


def _joined(shadows: list[Tensor]) -> Tensor | None:
    """For an elementwise operation. Rows that are blended into the batch, as by mixup, yield."""
    if len(shadows) < 2:
        return next(iter(shadows), None)
    stacked = torch.stack(torch.broadcast_tensors(*shadows))
    highest = stacked.amax(0)
    if _is_pure(stacked, highest).all():
        return highest
    samples = int(highest.max())
    ordered = [x for x in stacked if any(not y.owners for y in layouts_of(x.long() - 1, samples))]
    return ordered[0] if ordered and all(x.equal(ordered[0]) for x in ordered) else None


def _moved(
    name: str, function: Any, given: Arguments, output: Tensor, lookup: Lookup
) -> Tensor | None:
    keys = [key for key in (COPIED | ADDED)[name] if key in given]
    operands = moved_operands(name, given)
    if all(lookup(x) is None for x in operands):
        return _of_indices(name, given, output, lookup)
    if name not in ("cat", "stack") and len(operands) > 1 and lookup(operands[1]) is None:
        return lookup(operands[0])  # Rows stay their samples' if constants are written into them.
    if "value" in given and name == "scatter":
        return lookup(operands[0])

    def run(power: int, dtype: torch.dtype) -> Tensor:
        def stand_in(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return list(map(stand_in, x))
            if (shadow := lookup(x)) is None:
                return torch.zeros(x.shape, dtype=dtype, device=x.device)
            return shadow.to(dtype) ** power * (shadow > 0)

        options = {key: x for key, x in given.items() if key not in ("value", "alpha", "out")}
        result = call_operator(function, options | {key: stand_in(given[key]) for key in keys})
        moved: Tensor = result if isinstance(result, Tensor) else result[0]
        return moved

    if name in COPIED:
        return None if "reduce" in given or "out" in given else run(1, torch.int32)
    count, total, squares = (run(power, torch.int64) for power in range(3))
    return total // count.clamp(min=1) * (squares * count == total * total)


def _of_indices(name: str, given: Arguments, output: Tensor, lookup: Lookup) -> Tensor | None:
    """What is looked up in a table belongs to the sample that asks for it."""
    indices = given.get("indices", [given.get("index")])
    if len(indices) != 1 or (own := lookup(indices[0])) is None or indices[0].dtype is torch.bool:
        return None
    if name == "scatter":
        return _pooled(own, [given["dim"]])
    if name not in ("index", "index_select", "gather", "take"):
        return None
    before = given["dim"] % output.ndim if name == "index_select" else 0
    return own.reshape(*own.shape, *[1] * (output.ndim - own.ndim - before))


def _of_bags(indices: Tensor | None, offsets: Tensor, bags: int) -> Tensor | None:
    if indices is None:
        return None
    places = torch.arange(len(indices), device=indices.device)
    bag = torch.bucketize(places, offsets[:bags], right=True) - 1
    owners = indices.new_zeros(bags).scatter_reduce(0, bag, indices, "amax")
    return owners[:, None] if _is_pure(indices, owners[bag]).all() else None
