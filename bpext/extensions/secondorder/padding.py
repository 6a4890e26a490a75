"""Keep padding out of a Kronecker factor's mean.

Where samples give a layer different numbers of rows, as to an expert or in packed sequences, a
form pads them to the longest. Counting that padding would shrink the factor, by an amount that
depends on which samples share a batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bpext.core.curvature import kronecker
from bpext.core.diagnostics import Use
from bpext.core.forms import Convolution, Product, Rows


def is_padded(places: Sequence[Use]) -> bool:
    return any(place.layout is not None and place.layout.owners is not None for place in places)


def input_factor(
    forms: Sequence[Product | Convolution | Rows], places: Sequence[Use], kind: str, largest: int
) -> tuple[Tensor, float] | None:
    """`kronecker.input_factor` of the real rows alone, or `None` if they cannot be counted."""
    form = forms[0]
    if kind == kronecker.SUMMED:  # It divides by the samples, and padding adds zeros.
        return kronecker.input_factor(forms, kind, largest)
    if not isinstance(form, Product) or (rows := _real_rows(form, places)) is None:
        return None
    if kind == kronecker.REDUCE:
        shares = form.positions / rows.clamp(min=1).to(form.inputs)
        stretched = Product(form.grads, form.inputs * shares[:, None, None])
        return kronecker.input_factor([stretched], kind, largest)
    factor, count = kronecker.input_factor(forms, kind, largest)
    real = float(rows.sum())
    return factor * (count / max(real, 1)), real


def _real_rows(form: Product, places: Sequence[Use]) -> Tensor | None:
    """How many of each sample's positions are no padding, [N]."""
    rows, positions = torch.zeros(form.samples, dtype=torch.long, device="cpu"), 0
    for place in places:
        if place.layout is None or place.layout.samples != form.samples:
            return None
        length = place.shape[place.layout.axis]
        each = math.prod(place.shape) // max(length * form.grads.shape[-1], 1)
        owners = torch.tensor(place.layout.owner_list(length), dtype=torch.long, device="cpu")
        slices = owners[owners >= 0].bincount(minlength=form.samples)
        rows += each * slices
        positions += each * max(int(slices.max()), 1)
    # A fused operation's output does not show the rows of its products.
    return rows if positions == form.positions else None
