"""Carry a layout from an operation's output to its inputs, by what the operation is.

These rules read only shapes, axes and indices, so they hold whatever the values, and cost next
to nothing. An operation without a rule is measured by `probe` instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from bpext.core import torch_api
from bpext.core.graph import kinds
from bpext.core.graph.guards import Entries
from bpext.core.graph.kinds import PERMUTATIONS, RESHAPES, SPLITS
from bpext.core.graph.operations import Operation
from bpext.core.samples import assignments, scattered
from bpext.core.samples.layout import (
    NOBODY,
    Groups,
    Layout,
    cut,
    from_owners,
    joined,
    put,
    reshaped,
    whole,
)

#: A layout for each input, `None` where it is shared. Missing entries at the end are shared.
Inputs = Sequence[Layout | None]
Rule = Callable[[Operation, int, Layout], Inputs | None]
RULES: dict[str, Rule] = {}
#: How many of the output's last axes these work on. Only Apple's MPS has a node for `Linear`.
_LAST_AXES = {"ViewAsComplex": 0, "ViewAsReal": 1, "Linear": 1, "Im2Col": 2}
_LAST_AXES |= {"PixelShuffle": 3, "PixelUnshuffle": 3}
#: How many of the first inputs have the batch on axis 0, as the outputs do.
_BATCH_FIRST = {"Convolution": 1, "NativeGroupNorm": 1, **dict.fromkeys(kinds.FUSED_CELLS, 3)}


def by_rule(op: Operation, slot: int, layout: Layout) -> list[Layout | None] | None:
    """Return the inputs' layouts if output `slot` has `layout`, or `None` if no rule knows."""
    rule = RULES.get(op.kind)
    if rule is None and kinds.spatial_axes(op.kind):
        rule = _on_last_axes
    elif rule is None and kinds.is_attention(op.kind):
        rule = _attention
    found = None if rule is None else rule(op, slot, layout)
    if found is None:
        return None
    padded = [*found, *[None] * (len(op.inputs) - len(found))]
    return [None if edge is None else one for edge, one in zip(op.inputs, padded)]


def _rule(*groups: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for group in groups:
            RULES.update(dict.fromkeys(group.split() if isinstance(group, str) else group, rule))
        return rule

    return register


def _first_shape(op: Operation) -> tuple[int, ...]:
    return op.input_shape(0) or ()


def _axes(op: Operation, name: str, rank: int) -> list[int]:
    dims = op.option(name)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % max(rank, 1) for dim in dims]


def _unbroadcast(op: Operation, index: int, layout: Layout) -> Layout | None:
    shape, full = op.input_shape(index) or (), op.shapes[0]
    axis = layout.axis - len(full) + len(shape)
    return layout.on_axis(axis) if axis >= 0 and shape[axis] == full[layout.axis] else None


@_rule(kinds.ELEMENTWISE, kinds.ELEMENTWISE_LOSSES, "Expand")
@_rule("TanhBackward SigmoidBackward ThresholdBackward LeakyReluBackward GeluBackward")
def _elementwise(op: Operation, slot: int, layout: Layout) -> Inputs:
    return [_unbroadcast(op, index, layout) for index in range(len(op.inputs))]


@_rule(RESHAPES)
def _reshape(op: Operation, slot: int, layout: Layout) -> Inputs:
    return [reshaped(layout, op.shapes[0], _first_shape(op))]


@_rule(PERMUTATIONS)
def _permute(op: Operation, slot: int, layout: Layout) -> Inputs:
    return [layout.on_axis(op.permutation[layout.axis])]


@_rule(kinds.REDUCTIONS)
def _reduce(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    rank = len(_first_shape(op))
    if not torch_api.has_saved(op.node, "dim"):
        return None
    reduced = _axes(op, "dim", rank)
    if len(op.shapes[slot]) == rank:
        return [None if layout.axis in reduced else layout]
    return [layout.on_axis([axis for axis in range(rank) if axis not in reduced][layout.axis])]


@_rule("Softmax LogSoftmax SafeSoftmax Cumsum Cumprod Logcumsumexp Sort Topk Glu")
@_rule("FftC2C FftR2C FftC2R Flip Roll")
def _along_axes(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    name = "dims" if op.kind in ("Flip", "Roll") else "dim"
    return None if layout.axis in _axes(op, name, len(op.shapes[0])) else [layout]


@_rule(_LAST_AXES, kinds.LAYER_NORMS)
def _on_last_axes(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    if op.kind in kinds.LAYER_NORMS:
        count = len(op.option("normalized_shape"))
    else:
        count = _LAST_AXES.get(op.kind, kinds.spatial_axes(op.kind))
    return [layout] if layout.axis < len(op.shapes[0]) - count else None


@_rule(_BATCH_FIRST)
def _batch_first(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    return [layout] * _BATCH_FIRST[op.kind] if layout.axis == 0 else None


@_rule("LinalgSolveTriangular")
def _batch_of_matrices(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    return _elementwise(op, slot, layout) if layout.axis < len(op.shapes[0]) - 2 else None


@_rule(scattered.GATHERS)
def _gather(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    shape = _first_shape(op)
    if layout.axis != scattered.link_axis(op):
        return [layout] if shape[layout.axis] == op.shapes[0][layout.axis] else None
    if op.inputs[0] is None or op.inputs[0].op.rearranged_leaf:
        return [None]
    found = op.observe(scattered.placed, layout, shape[layout.axis])
    return None if found is None or (op.kind == "Gather" and not found.layout) else [found.layout]


@_rule(scattered.SCATTERS)
def _scatter(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    """Cross a scatter. Overwritten rows may be another sample's, and are left to the probe."""
    if not scattered.fills_rows(op) or (op.inputs[0] and op.kind not in scattered.ADDITIONS):
        return None
    size = op.shapes[0][layout.axis]
    if layout.axis != scattered.link_axis(op):
        return [layout, layout] if op.input(1).shape[layout.axis] == size else None
    found = op.observe(scattered.taken, layout, size)
    return None if found is None else [layout, found.layout]


def groups_rows(op: Operation) -> bool:
    """Tell whether a grouped product multiplies runs of a matrix's rows by a stack of weights."""
    return len(op.shapes[0]) == 2 and op.observe(_has_stack_on_right)


def _has_stack_on_right(op: Operation) -> bool:
    return len(op.option("mat2_sym_sizes")) == 3


@_rule("GroupedMm")
def _grouped_product(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    return [layout] if layout.axis == 0 and groups_rows(op) else None


def _within(layout: Layout, places: range, size: int) -> Layout:
    """Return the layout of an axis of `size`, of which the output is a part."""
    owners = [NOBODY] * size
    owners[places.start : places.stop : places.step] = layout.owner_list(len(places))
    return from_owners(layout.samples, layout.axis, owners)


@_rule("Slice")
def _slice(op: Operation, slot: int, layout: Layout) -> Inputs:
    size = _first_shape(op)[layout.axis]
    if size == op.shapes[0][layout.axis]:
        return [layout]
    # The bounds of an expert's run of rows change with the owners.
    return op.observe(_sliced, layout) if type(layout.owners) is Entries else _sliced(op, layout)


def _sliced(op: Operation, layout: Layout) -> Inputs:
    size = _first_shape(op)[layout.axis]
    places = range(size)[op.option("start") :: op.option("step")][: op.shapes[0][layout.axis]]
    return [_within(layout, places, size)]


@_rule(SPLITS)
def _split(op: Operation, slot: int, layout: Layout) -> Inputs:
    size, own = _first_shape(op)[layout.axis], op.shapes[slot][layout.axis]
    if size == own:
        return [layout]
    start = sum(shape[layout.axis] for shape in op.shapes[:slot])
    return [_within(layout, range(start, start + own), size)]


@_rule("Select Unbind")
def _select(op: Operation, slot: int, layout: Layout) -> Inputs:
    shape = _first_shape(op)
    (dim,) = _axes(op, "dim", len(shape))
    if len(present := set(layout.owners or ())) == 1:
        # A loop over the batch: the index is what tells this sample from the others.
        index = slot if op.kind == "Unbind" else op.option("index")
        owner = Layout(layout.samples, 0, 1, tuple(present))
        return [put(owner, [index], dim, shape[dim])]
    return [layout.on_axis(layout.axis + 1) if layout.axis >= dim else layout]


@_rule("Index")
def _index(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    of_leaf = op.inputs[0] is None or op.inputs[0].op.rearranged_leaf is not None
    return op.observe(_indexed, layout, of_leaf)


def _indexed(op: Operation, layout: Layout, of_leaf: bool) -> Inputs | None:
    shape, indices = _first_shape(op), op.tensor("indices")
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if used != list(range(used[0], used[-1] + 1)):
        return None
    masks = [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]
    untouched_after = len(shape) - used[-1] - 1 - sum(mask.ndim - 1 for mask in masks)
    from_end = len(op.shapes[0]) - layout.axis
    if layout.axis < used[0]:
        return [layout]
    if from_end <= untouched_after:
        return [layout.on_axis(len(shape) - from_end)]
    if of_leaf:
        return [None]
    index = indices[used[0]]
    if any(indices[axis].ndim != 1 for axis in used):
        return None
    if len(used) == 1:
        places = index.nonzero().flatten() if masks else index
        return [put(layout, places, used[0], shape[used[0]])]
    if masks:
        return None
    rows = op.shapes[0][layout.axis]
    found = [put(layout, indices[a].expand(rows), a, shape[a]) for a in used]
    # The layout of `hidden` in `hidden[arange(N), last]` holds whatever `last` is. Otherwise, if
    # several axes fit, only the tensor's other uses can choose, and the probe offers them all.
    fitting = [x for x in found if x and x.owners is None] or [x for x in found if x]
    return fitting if len(fitting) == 1 else None


@_rule("Cat")
def _cat(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    full = op.shapes[0]
    shapes = [op.input_shape(index) for index in range(len(op.inputs))]
    if layout.axis not in _axes(op, "dim", len(full)):
        size = full[layout.axis : layout.axis + 1]
        fits = [shape and shape[layout.axis : layout.axis + 1] == size for shape in shapes]
        return [layout if fit else None for fit in fits]
    if any(shape is None or len(shape) != len(full) for shape in shapes):
        return None
    return [*cut(layout, tuple(shape[layout.axis] for shape in shapes if shape))]


@_rule("Stack")
def _stack(op: Operation, slot: int, layout: Layout) -> Inputs:
    full = op.shapes[0]
    (dim,) = _axes(op, "dim", len(full))
    if layout.axis != dim:
        return [layout.on_axis(layout.axis - 1) if layout.axis > dim else layout] * len(op.inputs)
    rest = full[:dim] + full[dim + 1 :]
    return [whole(layout.samples, owner, rest) for owner in layout.owner_list(full[dim])]


@_rule("Repeat")
def _repeat(op: Operation, slot: int, layout: Layout) -> Inputs:
    shape, full = _first_shape(op), op.shapes[0]
    axis = layout.axis - len(full) + len(shape)
    if axis < 0:
        return [None]
    if shape[axis] == full[layout.axis]:
        return [layout.on_axis(axis)]
    places = [*range(shape[axis])] * (full[layout.axis] // shape[axis])
    return [put(layout, places, axis, shape[axis])]


@_rule("ConstantPadNd")
def _pad(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    start = 2 * (len(op.shapes[0]) - 1 - layout.axis)
    return None if any(op.option("pad")[start : start + 2]) else [layout]


@_rule("ConvolutionBackward")
def _input_gradient(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    return [layout, layout] if slot == 0 and layout.axis == 0 else None


@_rule(kinds.BATCH_NORMS)
def _batch_norm(op: Operation, slot: int, layout: Layout) -> Inputs:
    """Take batch statistics as transparent, which gives each sample's share."""
    if layout.axis == 1:  # Instance normalisation makes a channel of each (sample, channel).
        return [layout, layout.on_axis(0), layout.on_axis(0)]
    if NOBODY in (layout.owners or ()) and op.uses_batch_statistics:
        return [None]  # The statistics pass a gradient to rows that have no owner to take it.
    return [layout]


@_rule("GridSampler2D GridSampler3D")
def _batched(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    if layout.axis:
        return None
    size, rank = op.shapes[slot][0], len(op.shapes[0])
    shapes = [op.input_shape(index) or () for index in range(len(op.inputs))]
    return [layout if len(shape) == rank and shape[0] == size else None for shape in shapes]


def _attention(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    if layout.axis == 2 and keeps_tokens_apart(op, slot, layout):
        return [layout] * 3
    return _batched(op, slot, layout)


def keeps_tokens_apart(op: Operation, slot: int, layout: Layout | Groups) -> bool:
    shape, given = op.shapes[0], [edge.shape for edge in op.inputs[:3] if edge is not None]
    if slot or len(shape) != 4 or any(x[::2] != shape[::2] for x in given):
        return False
    return op.observe(scattered.is_masked_apart, layout)


@_rule(kinds.MATMULS - {"Dot"})
def _matmul(op: Operation, slot: int, layout: Layout) -> Inputs:
    from_end = len(op.shapes[0]) - layout.axis
    if op.kind in ("Mv", "Addmv"):
        from_end = 2
    factors = [None if from_end == 1 else layout, None if from_end == 2 else layout]
    return [_unbroadcast(op, 0, layout), *factors] if len(op.inputs) == 3 else factors


def is_bilinear_layer(op: Operation) -> bool:
    expansions = [op.option(name) for name in ("expand1", "expand2", "expand3", "sumdim")]
    return expansions == [(1, 3), (0,), (1, 2), (2, 3)]


@_rule("Trilinear")
def _bilinear(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    return [layout, None, layout] if layout.axis == 0 and is_bilinear_layer(op) else None


@_rule("Embedding")
def _embedding(op: Operation, slot: int, layout: Layout) -> Inputs:
    return [layout.on_axis(1) if layout.axis == len(op.shapes[0]) - 1 else None]


@_rule("EmbeddingBag")
def _embedding_bag(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    return [None] if layout.axis == 0 and op.inputs[1] is None else None


@_rule("NllLoss NllLoss2D")
def _unreduced_nll(op: Operation, slot: int, layout: Layout) -> Inputs:
    return [layout.on_axis(layout.axis + 1) if layout.axis > 0 else layout]


def recurrent_axes(op: Operation) -> dict[int, int]:
    """Return by slot the axis of the batch, in a fused recurrent layer's output and last states."""
    if op.kind == "MkldnnRnnLayer":
        axes = [len(shape) - 2 for shape in op.shapes[:3]]
    elif op.kind in kinds.FUSED_RNNS and not op.option("batch_sizes"):
        axes = [0 if op.option("batch_first") else 1, 1, 1]
    else:
        return {}
    return {slot: axes[slot] for slot, shape in enumerate(op.shapes[:3]) if len(shape) > 1}


@_rule("MkldnnRnnLayer CudnnRnn")
def _recurrent(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    """Place the data and the two states, around the weights. Packed sequences are measured."""
    axes = recurrent_axes(op)
    if layout.axis != axes.get(slot):
        return None
    if op.kind == "CudnnRnn":
        return [layout.on_axis(axes[0]), *[None] * (len(op.inputs) - 3), *[layout.on_axis(1)] * 2]
    states = [layout.on_axis(len(op.input_shape(index) or (0, 0)) - 2) for index in (5, 6)]
    return [layout.on_axis(1), None, None, None, None, *states]


@_rule("CopySlices")
def _in_place_on_view(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    if op.effective_kind not in kinds.ELEMENTWISE:
        return None
    return op.observe(assignments.across, layout) if any(op.inputs[1:]) else [layout]


@_rule("AsStrided")
def _view_after_in_place(op: Operation, slot: int, layout: Layout) -> Inputs | None:
    if _restrides_a_mean(op):
        return [layout]
    return _reshape(op, slot, layout) if is_reshape(op) else None


def _restrides_a_mean(op: Operation) -> bool:
    """Recognise how `adaptive_avg_pool2d(x, 1)` makes its result [N, C, 1, 1] channels-last."""
    base, shape = op.inputs[0], op.shapes[0]
    if base is None or base.op.kind != "Mean" or base.shape != shape or len(shape) < 4:
        return False
    is_pooled = math.prod(shape[2:]) == 1 and not op.option("storage_offset")
    return is_pooled and tuple(op.observe(_strides))[:2] == (shape[1], 1)


def is_reshape(op: Operation) -> bool:
    """Tell whether it only reshapes, as does the view of a Linear's output after `relu_`."""
    if op.kind != "AsStrided":
        return op.kind in RESHAPES
    base, shape = op.inputs[0], op.shapes[0]
    while base is not None and base.op.kind == "CopySlices":
        base = base.op.inputs[0]
    if base is None or base.op.kind not in ("Mm", "Addmm") or op.option("storage_offset"):
        return False
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return op.observe(_strides) == strides and math.prod(shape) == math.prod(base.shape)


def _strides(op: Operation) -> torch.Size:
    return torch.Size(op.option("stride"))


def of_all_pieces(op: Operation, outputs: Mapping[int, Layout]) -> Layout | None:
    """Return the layout of a tensor cut into pieces of different samples, for a loop or experts.

    Slot by slot, each piece would cost as much as all of them do here.
    """
    if len(outputs) < 2 or (op.kind != "Unbind" and op.kind not in SPLITS):
        return None
    if all(layout.owners is None for layout in outputs.values()):
        return None
    (dim,) = _axes(op, "dim", len(_first_shape(op)))
    sizes = tuple(1 if op.kind == "Unbind" else shape[dim] for shape in op.shapes)
    lone = {slot: n for slot, x in outputs.items() if (n := x.lone_owner()) is not None}
    if len(lone) == len(outputs) and len(set(lone.values())) > 1:
        outputs = {s: Layout(x.samples, dim, 1, (lone[s],) * sizes[s]) for s, x in outputs.items()}
    elif op.kind == "Unbind" or any(layout.axis != dim for layout in outputs.values()):
        return None
    return joined(tuple(map(outputs.get, range(len(sizes)))), sizes)
