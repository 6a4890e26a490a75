"""The table of how ATen operations move samples: from the owners of operands to those of outputs.

A rule sees shapes, options and owners. It reads values only of an index that moves samples, and
those rules are in `indexing.py`. It raises `Mixed` if a number would depend on two samples.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.torch_api import Schema
from bpext.core.watch.memory import compact, nobody, unexpanded, varying_axes

#: What a rule raises for operands that it does not expect, such as sparse or fake ones.
_FAILURES = RuntimeError, LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError


class Motion(enum.Flag):
    """What was done to the rows of a batch, in a way that may be another in the next step."""

    NONE = 0
    RESAMPLED = enum.auto()  # N whole samples were taken from N, as by x[order].
    REGROUPED = enum.auto()  # Another number of them were taken.
    JOINED = enum.auto()  # Pieces were put together.
    PAIRS = enum.auto()  # As by x[samples, steps].
    POSITIONS = enum.auto()  # Any number for each sample, as by x[mask].
    POOLED = enum.auto()  # Some of the joined pieces mix several slices, as the nodes of a graph.


class Mixed(Exception):
    """A number depends on two samples. The argument, if any, says by which operation."""


class NoRule(Exception):
    """An operation cannot be followed. The argument, if any, says which."""


class NoValues(NoRule):
    """It could be followed, if the values of its index were at hand."""


class Operand(NamedTuple):
    """A tensor argument. `tensor` is that itself, if a rule may read its values."""

    shape: tuple[int, ...]
    owners: Tensor | None
    is_mask: bool
    tensor: Tensor | None = None

    def values(self) -> Tensor:
        """Copy an index or a mask to the CPU."""
        if self.tensor is None:
            raise NoValues
        dtype = torch.bool if self.is_mask else torch.long
        return unexpanded(self.tensor).to("cpu", dtype).expand(self.shape)


@dataclass
class Application:
    """One call of an operator.

    Attributes:
        given: The arguments by name, with an `Operand` for each tensor.
        shapes: Those of the outputs.
        for_any_index: The outputs' owners are to hold in other steps, whose data differs.
        motion: The rule sets this, if it moves rows.
    """

    name: str
    given: dict[str, Any]
    shapes: list[tuple[int, ...]]
    samples: int
    for_any_index: bool = False
    motion: Motion = Motion.NONE

    @property
    def operands(self) -> list[Operand]:
        return [x for name, x in self.given.items() if isinstance(x, Operand) and name != "out"]

    def owners(self, rule: Rule | None) -> list[Tensor | None]:
        """Return those of the first outputs, each with its rank. Raises `Mixed` or `NoRule`."""
        if rule is None:
            raise NoRule
        try:
            return list(map(_fitted, rule(self), self.shapes))
        except _FAILURES as error:
            raise NoRule from error


def _fitted(owners: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """Give owners the rank of their tensor. Those of a reduced loss do not fit, and are none."""
    if owners is None or owners.ndim > len(shape):
        return None
    if owners.ndim < len(shape):
        owners = owners[(None,) * (len(shape) - owners.ndim)]
    if any([own not in (1, size) for own, size in zip(owners.shape, shape)]):
        return None
    return compact(owners) if sum([size > 1 for size in owners.shape]) > 1 else owners


#: The owners of the first outputs. They broadcast to them, and those that are missing have none.
Outputs = Sequence[Tensor | None]
Rule = Callable[[Application], Outputs]
RULES: dict[str, Rule] = {}
_SPATIAL = re.compile(r"\w*(?:pool|pad|upsample)\D*(\d)d\w*")


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_for(schema: Schema) -> Rule | None:
    if schema.name in RULES:
        return RULES[schema.name]
    if schema.is_pointwise:
        return pointwise
    if _SPATIAL.fullmatch(schema.name):
        return _spatial
    if schema.name.startswith("scaled_dot_product_") or schema.name == "flex_attention_backward":
        return _attention_backward if schema.name.endswith("_backward") else attention
    return _by_matrix if schema.name.startswith("linalg_") else None


def union(parts: Iterable[Tensor | None]) -> Tensor | None:
    """Return the owners of a sum, whose terms must agree."""
    found = None
    for part in parts:
        if found is None or part is None or part is found:
            found = part if found is None else found
        elif ((found != part) & (torch.minimum(found, part) > 0)).any():
            raise Mixed
        else:
            found = torch.maximum(found, part)
    return found


def pooled(owners: Tensor | None, axes: Iterable[int]) -> Tensor | None:
    """Return the owners of a sum along `axes`, which keep the length 1."""
    if owners is None or not owners.ndim:
        return owners
    varying = [axis for axis in axes if owners.shape[axis] > 1]
    if not varying:
        return owners
    highest = owners.amax(varying, keepdim=True)
    if not ((owners == highest) | (owners == 0)).all():
        raise Mixed
    return highest


def _by_leading_axes(call: Application, count: int, aligned: int = 1) -> Outputs:
    """Give each slice along the first `count` axes an output of its own.

    The first `aligned` operands have those axes. The others are weights, which all slices read.
    """
    parts = []
    for number, x in enumerate(call.operands):
        kept = count if number < aligned else 0
        if (owners := pooled(x.owners, range(kept, len(x.shape)))) is not None:
            parts.append(owners.reshape((*owners.shape[:kept], *[1] * (count - kept))))
    if (owners := union(parts)) is None:
        return []
    leading = call.operands[0].shape[:count]
    shapes = takewhile(lambda shape: shape[:count] == leading, call.shapes)
    return [owners.reshape((*owners.shape, *[1] * (len(shape) - count))) for shape in shapes]


@rule("""to_copy clone where masked_fill tril triu bernoulli normal poisson native_dropout
    floor_divide bucketize prelu_kernel log_sigmoid_forward hardswish hardtanh hardsigmoid elu
    leaky_relu softplus gelu silu mish threshold rrelu_with_noise rsub complex polar and or xor
    mse_loss huber_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits
    soft_margin_loss native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training
    cudnn_batch_norm miopen_batch_norm batch_norm_with_update batch_norm_no_update""")
def pointwise(call: Application) -> Outputs:
    return [union(x.owners for x in call.operands)]


@rule("fill zero uniform random exponential")
def _overwrites(call: Application) -> Outputs:
    return [nobody()]


@rule("copy")
def _copy(call: Application) -> Outputs:
    owners = getattr(call.given["src"], "owners", None)
    return [nobody() if owners is None else owners]


@rule("isin")
def _of_first_operand(call: Application) -> Outputs:
    tested, *known = call.operands
    return [union([tested.owners, *(_of_all(x) for x in known)])]


@rule("searchsorted")
def _search(call: Application) -> Outputs:
    table, wanted = call.operands[:2]
    owners = pooled(table.owners, [-1]) if len(table.shape) > 1 else _of_all(table)
    return [union([owners, wanted.owners])]


def _of_all(x: Operand) -> Tensor | None:
    """Return the one owner of an operand that every number of the output reads."""
    owners = pooled(x.owners, range(len(x.shape)))
    return None if owners is None else owners.reshape(())


@rule("""sum nansum mean prod amax amin aminmax max min argmax argmin median any all var std
    var_mean std_mean logsumexp norm linalg_vector_norm count_nonzero cumsum cumprod cummax cummin
    logcumsumexp softmax safe_softmax log_softmax sort topk kthvalue glu fft_r2c fft_c2c fft_c2r""")
def _along_axes(call: Application) -> Outputs:
    first, *others = call.operands
    if others:  # As max(a, b).
        return pointwise(call)
    dims = call.given.get("dim", -1 if call.name in ("sort", "topk", "kthvalue", "glu") else None)
    axes = [dims] if isinstance(dims, int) else dims or range(len(first.shape))
    owners = pooled(first.owners, axes)
    assert owners is not None
    return [owners if len(x) == owners.ndim else owners.squeeze(tuple(axes)) for x in call.shapes]


@rule("mm addmm bmm baddbmm addmm_activation sparse_addmm")
def product(call: Application) -> Outputs:
    *added, left, right = call.operands
    factors = pooled(left.owners, [-1]), pooled(right.owners, [-2])
    return [union([*factors, *(x.owners for x in added)])]


@rule("""convolution native_group_norm mv im2col col2im affine_grid_generator pixel_shuffle
    pixel_unshuffle channel_shuffle transformer_encoder_layer_fwd multinomial euclidean_dist
    grouped_mm grouped_mm_fallback""")
def _by_first_axis(call: Application) -> Outputs:
    return _by_leading_axes(call, 1)


@rule("""grid_sampler_2d grid_sampler_3d cudnn_grid_sampler nll_loss_forward nll_loss2d_forward
    multi_margin_loss multilabel_margin_loss_forward""")
def by_rows_of_two(call: Application) -> Outputs:
    return _by_leading_axes(call, 1, aligned=2)


@rule("cdist_forward")
def _distances(call: Application) -> Outputs:
    first, second = (pooled(x.owners, [-1]) for x in call.operands)
    return [union([first, None if second is None else second.mT])]


@rule("trilinear")
def _bilinear(call: Application) -> Outputs:
    left, weight, right = call.operands
    return [union([pooled(left.owners, [-1]), _of_all(weight), pooled(right.owners, [-1])])]


@rule("native_multi_head_attention")
def attention(call: Application) -> Outputs:
    """Follow queries, keys, values and a mask that has their rank."""
    query, *others = call.operands
    parts = [_of_all(x) for x in others if len(x.shape) != len(query.shape)]
    alike = [x for x in call.operands if len(x.shape) == len(query.shape)]
    return [union([*parts, *(pooled(x.owners, range(1, len(x.shape))) for x in alike)])]


def _attention_backward(call: Application) -> Outputs:
    """Follow the gradient of attention's output to those of its queries, keys and values."""
    rows = union(
        pooled(x.owners, range(1, len(x.shape))) for x in call.operands if len(x.shape) == 4
    )
    return [rows if len(shape) == 4 else None for shape in call.shapes]


def _spatial(call: Application) -> Outputs:
    spatial_axes = int(_SPATIAL.findall(call.name)[0])
    return _by_leading_axes(call, len(call.operands[0].shape) - spatial_axes)


def _by_matrix(call: Application) -> Outputs:
    rank = len(call.operands[0].shape)
    aligned = len(call.operands) if all(len(x.shape) == rank for x in call.operands) else 1
    return _by_leading_axes(call, max(rank - 2, 0), aligned)


@rule("native_layer_norm fused_rms_norm")
def _by_leading_axes_of_norm(call: Application) -> Outputs:
    return _by_leading_axes(call, len(call.shapes[0]) - len(call.given["normalized_shape"]))


@rule("thnn_fused_lstm_cell thnn_fused_gru_cell")
def _cell(call: Application) -> Outputs:
    return [union(pooled(x.owners, [-1]) for x in call.operands)] * 2


@rule("mkldnn_rnn_layer cudnn_rnn miopen_rnn")
def _recurrent(call: Application) -> Outputs:
    """Follow a fused layer. Packed rows keep their owners too, but their final states get none."""
    steps = pooled(call.operands[0].owners, [-1])
    if steps is not None and steps.ndim < 3:
        return [steps]
    time = int(call.name != "mkldnn_rnn_layer" and call.given["batch_first"])
    parts = [] if steps is None else [pooled(steps.movedim(time, 0), [0])]
    for name, x in call.given.items():
        if name in ("hx", "cx", "hx_", "cx_") and x is not None:
            parts.append(pooled(x.owners, [0, -1] if len(x.shape) == 3 else [-1]))
        elif name != "input":
            weights = x if isinstance(x, list) else [x]
            parts += [_of_all(one) for one in weights if isinstance(one, Operand)]
    last = union(parts)
    assert last is not None
    last = last.reshape(-1, 1)
    return [last.unsqueeze(time), last, last]


@rule("cat stack")
def join(call: Application) -> Outputs:
    axis = call.given.get("dim", 0) % len(call.shapes[0])
    is_stack = call.name == "stack"
    pieces, lengths = [], []
    for x in call.given["tensors"]:
        if 0 not in x.shape:
            owners = nobody(*[1] * len(x.shape)) if x.owners is None else x.owners
            pieces.append(owners.unsqueeze(axis) if is_stack else owners)
            lengths.append(1 if is_stack else x.shape[axis])
    shared = None
    with suppress(Mixed):
        shared = union(pieces) if all(x.shape[axis] == 1 for x in pieces) else None
    # What is joined to a batch, as a class token is, counts for each sample. What is joined to
    # one sample may be the rest of the batch.
    if shared is not None and (varying_axes(shared) or all(x.equal(shared) for x in pieces)):
        return [shared]
    call.motion = Motion.JOINED
    sizes = list(map(max, zip(*(x.shape for x in pieces))))
    expanded = [x.expand(*sizes[:axis], n, *sizes[axis + 1 :]) for x, n in zip(pieces, lengths)]
    return [torch.cat(expanded, axis)]


@rule("slice_scatter select_scatter")
def _insertion(call: Application) -> Outputs:
    """Follow a write into a part of one axis, unless the owners change along that axis."""
    base, part = call.operands
    axis, owners = call.given.get("dim", 0) % len(base.shape), part.owners
    if owners is not None and call.name == "select_scatter":
        owners = owners.unsqueeze(axis)
    is_whole = call.name == "slice_scatter" and part.shape == base.shape
    if not is_whole and any(x is not None and x.shape[axis] > 1 for x in (base.owners, owners)):
        return []
    return [union([base.owners, owners])]


@rule("flip")
def _flip(call: Application) -> Outputs:
    return [call.given["self"].owners.flip(call.given["dims"])]


@rule("roll")
def _roll(call: Application) -> Outputs:
    first, dims = call.given["self"], call.given.get("dims")
    return [first.owners.roll(call.given["shifts"], dims)] if dims else []


@rule("repeat")
def _repeat(call: Application) -> Outputs:
    owners, repeats = call.given["self"].owners, call.given["repeats"]
    sizes = [1] * (len(repeats) - owners.ndim) + list(owners.shape)
    return [owners.repeat([times if size > 1 else 1 for times, size in zip(repeats, sizes)])]


@rule("constant_pad_nd")
def _pad(call: Application) -> Outputs:
    owners = call.given["self"].owners
    widths = enumerate(call.given["pad"])
    return [F.pad(owners, [x if owners.shape[-1 - n // 2] > 1 else 0 for n, x in widths])]
