"""The per-sample gradients of a shared tensor inside a traced program, and their way to a form."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import forms
from bpext.core.forms import Form, Need
from bpext.core.forms.composite import Slabs
from bpext.core.forms.ragged import Ragged
from bpext.core.forms.statistics import dense
from bpext.core.kernels.precision import widen
from bpext.core.kernels.runs import Runs
from bpext.core.torch_api import hint

DENSE, PRODUCT, ROWS, CONVOLUTION, RAGGED, EXPERTS = range(6)
#: Gradients of up to so many numbers, for all samples, are made in the program and fused there.
MOST_TRACED = 2**19


class Part(NamedTuple):
    """One use of a shared tensor.

    Attributes:
        factors: What the form of its `kind` is made of.
        options: The rest of that form's arguments, in lists and plain numbers.
        views: What was done to the form since: the name of its method, and the argument.
    """

    kind: int
    factors: Sequence[Any]
    options: Any = None
    views: tuple[tuple[str, list[int]], ...] = ()

    def label(self) -> tuple[Any, ...]:
        """Describe the part without its tensors."""
        return self.kind, len(self.factors), self.options, self.views

    def viewed(self, method: str, argument: Sequence[Any]) -> Part:
        """Return the part after "reshaped" or "permuted"."""
        if self.kind == DENSE:
            return Part(DENSE, [_viewed(self.factors[0], method, argument)])
        return self._replace(views=(*self.views, (method, [*map(int, argument)])))


def _viewed(each: Tensor, method: str, argument: Sequence[Any]) -> Tensor:
    if method == "reshaped":
        return each.reshape(each.shape[0], *argument)
    return each.permute(0, *(axis + 1 for axis in argument))


def form_of(labels: Sequence[Any], factors: Sequence[Tensor], samples: int) -> Form:
    """Make the form of a tensor's uses, from their labels and all their factors in a row."""
    uses, given = [], iter(factors)
    for kind, count, options, views in labels:
        form = _form(kind, [next(given) for _ in range(count)], options, samples)
        for method, argument in views:
            kept = getattr(form, method)(argument)
            form = kept or getattr(forms.Dense(dense(form)), method)(argument)
        uses.append(form)
    return forms.add_uses(uses)


def _form(kind: int, factors: list[Tensor], options: Any, samples: int) -> Form:
    grads, *rest = factors
    if kind == DENSE:
        return forms.Dense(grads[None])
    if kind == PRODUCT:
        return forms.Product(grads[None], rest[0], options)
    if kind == ROWS:
        return forms.Rows(grads[None], rest[0], options)
    if kind == CONVOLUTION:
        return forms.Convolution(grads[None], rest[0], options[0], forms.Geometry(*options[1:]))
    inputs, owners = rest[0], rest[1].cpu()

    def of_rows(rows: slice) -> Form:
        product = forms.Product(grads[None, None, rows], inputs[None, rows], options)
        return Ragged((product, Runs(owners[rows], samples)))

    if kind == RAGGED:
        return of_rows(slice(None))
    ends = list(pairwise([0, *rest[2].tolist()]))
    used = [expert for expert, (start, stop) in enumerate(ends) if stop > start or not expert]
    return Slabs({expert: of_rows(slice(*ends[expert])) for expert in used}, len(ends))


def is_traced(parts: Sequence[Part], shape: Sequence[Any], samples: Any) -> bool:
    """Tell whether the program itself is to make the gradients of these uses."""
    if all(part.kind == DENSE for part in parts):
        return True
    is_small = hint(samples) * math.prod(map(hint, shape)) <= MOST_TRACED
    return is_small and all(x.kind in (DENSE, PRODUCT, ROWS) or _has_few_patches(x) for x in parts)


def _has_few_patches(part: Part) -> bool:
    """Tell whether the part is a plain convolution of small images, whose sizes are fixed."""
    if part.kind != CONVOLUTION:
        return False
    geometry = forms.Geometry(*part.options[1:])
    samples, images, _, *space = part.factors[0].shape
    is_fixed = all(type(size) is int for x in part.factors for size in x.shape[1:])
    if not is_fixed or geometry.transposed or geometry.groups != 1:
        return False
    return 0 < hint(samples) * images * math.prod([*space, *part.options[0][1:]]) <= MOST_TRACED


def explicit(parts: Sequence[Part], shape: Sequence[Any], samples: Any) -> Tensor:
    """Return the gradients [N, *shape], in at least float32."""
    if not is_traced(parts, shape, samples):
        return read(parts, shape, samples, [Need.DENSE])[0]
    return functools.reduce(torch.add, map(_explicit, parts))


def _explicit(part: Part) -> Tensor:
    each = widen(part.factors[0])
    if part.kind == PRODUCT:
        inputs = part.factors[1].to(each.dtype)
        each = torch.bmm(inputs.mT, each) if part.options else torch.bmm(each.mT, inputs)
    elif part.kind == ROWS:
        table = each.new_zeros(each.shape[0], part.options[0], each.shape[2])
        rows = part.factors[1][..., None].expand(each.shape)
        each = table.scatter_add(1, rows, each).reshape(each.shape[0], *part.options)
    elif part.kind == CONVOLUTION:
        form: Any = _form(CONVOLUTION, [each, part.factors[1].to(each.dtype)], part.options, 0)
        each = torch.bmm(form.grads_by_position()[0].mT, form.patches(form.inputs))
        each = each.reshape(each.shape[0], *form.shape)
    for view in part.views:
        each = _viewed(each, *view)
    return each


def read(
    parts: Sequence[Part], shape: Sequence[Any], samples: Any, needs: Sequence[Need]
) -> list[Tensor]:
    """Return these statistics, each in memory of its own. `DENSE` has no axis of columns."""
    if not is_traced(parts, shape, samples):
        names = " ".join(x.name for x in needs)
        found: list[Tensor] = torch.ops.bpext.summarize(*_packed(parts), samples, shape, names)
        return found
    each = explicit(parts, shape, samples)
    return [_read_explicit(each, need) for need in needs]


def weighted(parts: Sequence[Part], shape: Sequence[Any], weights: Tensor) -> Tensor:
    """Return the sum of weights[n] * g[n], in memory of its own and at least float32."""
    if not all(part.kind == DENSE for part in parts):
        total: Tensor = torch.ops.bpext.weighted_sum(*_packed(parts), weights, shape)
        return total
    each = explicit(parts, shape, weights.shape[0])
    return (each * weights.to(each).reshape(-1, *[1] * len(shape))).sum(0).contiguous()


def _packed(parts: Sequence[Part]) -> tuple[list[Tensor], str]:
    """Return the factors and the labels, as an operator takes them."""
    return [x for part in parts for x in part.factors], json.dumps([x.label() for x in parts])


def _read_explicit(each: Tensor, need: Need) -> Tensor:
    if need is Need.DENSE:
        return each.clone(memory_format=torch.contiguous_format)
    if need in (Need.SQUARED_NORMS, Need.DOTS):
        rows = each.reshape(each.shape[0], -1)
        return rows @ rows.T if need is Need.DOTS else (rows * rows).sum(1)
    if need is Need.TOTAL:
        return each.sum(0).contiguous()
    if need is Need.VARIANCE:
        each = each - each.mean(0)
        return (each * each).mean(0).contiguous()
    return (each * each if need is Need.SAMPLE_SQUARES else (each * each).sum(0)).contiguous()


@functools.lru_cache(maxsize=4096)
def _parsed(labels: str, needs: str = "") -> tuple[Any, list[Need]]:
    return json.loads(labels), [Need[name] for name in needs.split()]


def _summarize(factors: list[Tensor], labels: str, samples: int, shape: Any, needs: str) -> Any:
    """Read a form with the kernels of an eager pass. To the compiler this is a pure operation."""
    parsed, wanted = _parsed(labels, needs)
    found = forms.summarize(form_of(parsed, factors, samples), wanted)
    return [(found[x][0] if x is Need.DENSE else found[x]).contiguous() for x in wanted]


def _summary_shapes(factors: list[Tensor], _: str, samples: Any, shape: Any, needs: str) -> Any:
    sizes = {"SQUARED_NORMS": [samples], "DOTS": [samples, samples]}
    sizes["DENSE"] = sizes["SAMPLE_SQUARES"] = [samples, *shape]
    return [_empty_result(factors, sizes.get(name, shape)) for name in needs.split()]


def _empty_result(factors: list[Tensor], shape: Any) -> Tensor:
    floats = (x.dtype for x in factors if x.is_floating_point())
    dtype = functools.reduce(torch.promote_types, floats, torch.float32)
    return factors[0].new_empty(shape, dtype=dtype)


def _weighted_sum(factors: list[Tensor], labels: str, weights: Tensor, shape: Any) -> Tensor:
    form = form_of(_parsed(labels)[0], factors, len(weights))
    return form.weighted_sum(weights.to(form.like.device)).contiguous()


def _sum_shape(factors: list[Tensor], labels: str, weights: Tensor, shape: Any) -> Any:
    return _empty_result(factors, shape)


_library = torch.library.Library("bpext", "FRAGMENT")
_library.define(
    "summarize(Tensor[] factors, str labels, SymInt samples, SymInt[] shape, str needs) -> Tensor[]"
)
_library.impl("summarize", _summarize, "CompositeExplicitAutograd")
_library.impl("summarize", _summary_shapes, "Meta")
_library.define(
    "weighted_sum(Tensor[] factors, str labels, Tensor weights, SymInt[] shape) -> Tensor"
)
_library.impl("weighted_sum", _weighted_sum, "CompositeExplicitAutograd")
_library.impl("weighted_sum", _sum_shape, "Meta")
