"""Uses that each belong to one sample, as in a model that loops over its batch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.forms.base import Dense, Form
from bpext.core.forms.convolution import Convolution
from bpext.core.forms.product import Product
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import dense
from bpext.utils.constants import constant


class Lone(NamedTuple):
    """The form of a batch of one, which is sample `owner` of `samples`."""

    form: Form
    owner: int
    samples: int


def side_by_side(uses: list[Any], keeps_factors: bool) -> list[Any]:
    """Replace the lone uses by a few forms of the whole batch.

    Images of different sizes cannot share a form. Unless `keeps_factors`, their gradients are made
    explicit, since a form for each size would be mostly padding.
    """
    kinds: dict[Hashable, list[Lone]] = {}
    for use in uses:
        if type(use) is Lone:
            kinds.setdefault(_kind(use.form), []).append(use)
    if not kinds:
        return uses
    images = [kind for kind, same in kinds.items() if isinstance(same[0].form, Convolution)]
    for kind in images if len(images) > 1 and not keeps_factors else ():
        kinds.setdefault(Dense, []).extend(kinds.pop(kind))
    spread = [_explicit(same) if kind is Dense else _padded(same) for kind, same in kinds.items()]
    return [use for use in uses if type(use) is not Lone] + spread


def _kind(form: Form) -> Hashable:
    if isinstance(form, Product):
        return form.flipped, form.matrix
    if isinstance(form, Convolution):
        return form.geometry, form.grads.shape[3:], form.inputs.shape[2:]
    return Rows if isinstance(form, Rows) else Dense


def _explicit(uses: Sequence[Lone]) -> Form:
    first = uses[0].form
    values = first.like.new_zeros(first.columns, uses[0].samples, *first.shape)
    for form, owner, _ in uses:
        values[:, owner : owner + 1] += dense(form)
    return Dense(values)


def _padded(uses: Sequence[Lone]) -> Form:
    """Lay each sample's positions, or images, end to end, and pad to the most that one has."""
    forms: list[Any] = [use.form for use in uses]
    first, samples = forms[0], uses[0].samples
    filled, starts = [0] * samples, []
    for form, use in zip(forms, uses):
        starts.append(filled[use.owner])
        filled[use.owner] += form.grads.shape[2]
    most = max(filled)
    places = [
        place
        for form, use, start in zip(forms, uses, starts)
        for place in range(use.owner * most + start, use.owner * most + start + form.grads.shape[2])
    ]
    index = constant(places, first.like.device)

    def placed(parts: list[Tensor], axis: int) -> Tensor:
        rows = torch.cat(parts, axis + 1).select(axis, 0)
        zeros = rows.new_zeros(*rows.shape[:axis], samples * most, *rows.shape[axis + 1 :])
        return zeros.index_copy(axis, index, rows).unflatten(axis, (samples, most))

    grads = placed([form.grads for form in forms], 1)
    real = placed([form.real_positions(form.grads.shape[2]) for form in forms], 0)
    if isinstance(first, Rows):
        return Rows(grads, placed([form.indices for form in forms], 0), first.shape, real)
    inputs = placed([form.inputs for form in forms], 0)
    if isinstance(first, Product):
        return Product(grads, inputs, first.flipped, first.shape, real)
    real = real.repeat_interleave(first.grads.shape[4:].numel(), 1)
    return Convolution(grads, inputs, first.shape, first.geometry, real)
