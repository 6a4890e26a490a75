"""Add up the forms of the several uses of one parameter."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.forms.base import Dense, Form, LayerForm
from bpext.core.forms.composite import Slabs, Stacked, Sum
from bpext.core.forms.convolution import Convolution
from bpext.core.forms.product import Product
from bpext.core.forms.ragged import Ragged, padded
from bpext.core.forms.rows import Rows
from bpext.core.forms.statistics import dense
from bpext.core.kernels.runs import Runs


def add_uses(uses: Sequence[Form]) -> Form:
    """Return the form of the per-sample sum. Uses of one kind become more positions of one."""
    if len(uses) == 1:
        return uses[0]
    if len(sizes := {use.samples for use in uses}) > 1:  # A plan allows that for separate losses.
        uses = [x if x.samples == max(sizes) else _with_samples(x, max(sizes)) for x in uses]
    ragged = [use for use in uses if isinstance(use, Ragged)]
    if len(ragged) == len(uses):
        return _joined_rows([pair for use in ragged for pair in use.uses])
    kinds: dict[Hashable, list[Form]] = {}
    for use in map(padded, uses):
        for part in use.parts if isinstance(use, Sum) else [use]:
            kinds.setdefault(_kind(part), []).append(part)
    parts = [_joined(same) for same in kinds.values()]
    return parts[0] if len(parts) == 1 else Sum(parts)


def weighted(form: Form, weights: Tensor) -> Form:
    """Return the form of weights[n] * g[n], with its structure."""
    if isinstance(form, Ragged):
        return Ragged(*((_scaled(x, weights[runs.owners], 2), runs) for x, runs in form.uses))
    if isinstance(form, Sum | Stacked):
        return type(form)([weighted(part, weights) for part in form.parts])
    if isinstance(form, Slabs):
        return Slabs({i: weighted(part, weights) for i, part in form.parts.items()}, form.shape[0])
    if isinstance(form, LayerForm):
        return _scaled(form, weights, 1)
    return Dense(dense(form) * weights.to(form.like).view(-1, *[1] * len(form.shape)))


def _scaled(form: LayerForm, weights: Tensor, axis: int) -> LayerForm:
    """Multiply each slice along `axis` of the gradients at the layer's output by its weight."""
    factors = weights.to(form.like).view(-1, *[1] * (form.grads.ndim - 1 - axis))
    return form.with_factors((form.grads * factors).to(form.grads.dtype), form.inputs, form.real)


def _with_samples(form: Form, samples: int) -> Form:
    """Append samples whose gradients are zero."""
    places = torch.arange(samples, device=form.like.device)
    return weighted(form.select(places.clamp(max=form.samples - 1)), places < form.samples)


def _kind(form: Form) -> Hashable:
    """Return a key that is equal for the forms that `_joined` can make one of."""
    if isinstance(form, Product):
        return form.flipped, form.matrix
    return type(form) if isinstance(form, Dense | Rows | Slabs) else id(form)


def _joined(same: Sequence[Any]) -> Form:
    first = same[0]
    if len(same) == 1:
        return first
    if isinstance(first, Dense):
        return Dense(functools.reduce(torch.add, (form.values for form in same)))
    if isinstance(first, Slabs):
        places = sorted({place for form in same for place in form.parts})
        uses = {place: [x.parts[place] for x in same if place in x.parts] for place in places}
        return Slabs({place: add_uses(parts) for place, parts in uses.items()}, first.shape[0])
    return _end_to_end(same)


def _end_to_end(same: Sequence[LayerForm]) -> LayerForm:
    """Join the positions, or the images, of forms of one kind."""
    grads = torch.cat([form.grads for form in same], 2)
    inputs = torch.cat([form.inputs for form in same], 1)
    real = None
    if any(form.real is not None for form in same):
        real = torch.cat([form.real_positions(form.positions) for form in same], 1)
    return same[0].with_factors(grads, inputs, real)


def _joined_rows(uses: Sequence[tuple[LayerForm, Runs]]) -> Ragged:
    kinds: dict[Hashable, list[tuple[LayerForm, Runs]]] = {}
    for form, runs in uses:
        kinds.setdefault(_kind(form), []).append((form, runs))
    for same in kinds.values():
        if len(same) > 1:
            owners, samples = torch.cat([runs.owners for _, runs in same]), same[0][1].samples
            same[:] = [(_end_to_end([form for form, _ in same]), Runs(owners, samples))]
    return Ragged(*(same[0] for same in kinds.values()))


class Lone(NamedTuple):
    """A use in a loop over the batch: the form of sample `owner` alone, among `samples`."""

    form: Form
    owner: int
    samples: int


def side_by_side(uses: list[Any], keeps_factors: bool) -> list[Any]:
    """Replace the lone ones among `uses` by a few forms of the whole batch.

    Images of different sizes cannot share a form. Unless `keeps_factors`, their gradients are made
    explicit, since a form for each size would be mostly padding.
    """
    kinds: dict[Hashable, list[Lone]] = {}
    for use in uses:
        if type(use) is Lone:
            kinds.setdefault(_lone_kind(use.form), []).append(use)
    if not kinds:
        return uses
    images = [kind for kind, same in kinds.items() if isinstance(same[0].form, Convolution)]
    if len(images) > 1 and not keeps_factors:
        for kind in images:
            kinds.setdefault(Dense, []).extend(kinds.pop(kind))
    whole = [_explicit(same) if kind is Dense else _as_rows(same) for kind, same in kinds.items()]
    return [use for use in uses if type(use) is not Lone] + whole


def _lone_kind(form: Form) -> Hashable:
    if isinstance(form, Convolution):
        return form.geometry, form.grads.shape[3:], form.inputs.shape[2:]
    return _kind(form) if isinstance(form, LayerForm) else Dense


def _explicit(uses: Sequence[Lone]) -> Form:
    first = uses[0].form
    values = first.like.new_zeros(first.columns, uses[0].samples, *first.shape)
    for form, owner, _ in uses:
        values[:, owner : owner + 1] += dense(form)
    return Dense(values)


def _as_rows(uses: Sequence[Lone]) -> Form:
    forms: list[Any] = [use.form for use in uses]
    owners = [use.owner for use, form in zip(uses, forms) for _ in range(form.inputs.shape[1])]
    return Ragged((_end_to_end(forms), _runs_of(tuple(owners), uses[0].samples))).padded


@functools.lru_cache(maxsize=64)  # The layers in one loop have the same owners, step after step.
def _runs_of(owners: tuple[int, ...], samples: int) -> Runs:
    with torch.inference_mode(False):
        return Runs(torch.tensor(owners, dtype=torch.long, device="cpu"), samples)
