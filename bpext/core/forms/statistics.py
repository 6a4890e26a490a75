"""Read statistics off a form: by its shortcuts, else in one shared pass over explicit blocks."""

from __future__ import annotations

from collections.abc import Iterable, Set

import torch
from torch import Tensor

from bpext.core.forms.base import Dense, Form
from bpext.core.forms.stream import Stream
from bpext.core.kernels import costs, memory
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.slicing import ALL


def summarize(form: Form, needs: Iterable[Need]) -> Summary:
    """Return everything in `needs`, computing each explicit gradient at most once."""
    wanted = set(needs)
    if not (form.numel and form.samples):
        return Dense(form.like.new_zeros(form.columns, form.samples, *form.shape)).shortcuts(wanted)
    found = form.shortcuts(wanted)
    missing = wanted - found.keys()
    if missing == {Need.TOTAL}:  # No block is made that it could come from.
        return found | {Need.TOTAL: form.weighted_sum()}
    return found | summarize_in_blocks(form, missing) if missing else found


def summarize_in_blocks(form: Form, needs: Set[Need]) -> Summary:
    """Return everything in `needs` from explicit gradients."""
    device, numbers = form.like.device, form.columns * form.samples * form.numel
    if torch.is_grad_enabled():  # Autograd keeps every block, and cannot follow a reused buffer.
        size = numbers * form.like.element_size()
        memory.require(size, device, "A differentiable per-sample gradient")
        return Dense(form.explicit()).shortcuts(needs)
    at_once, budget = form.tile_size()
    fits = at_once >= form.samples and numbers <= min(budget, 2 * costs.block_numbers(device))
    if fits and form.columns == 1:
        # One tile needs no running sums.
        values = form.block(0, ALL)[None].contiguous()
        found = Dense(values).shortcuts(needs - {Need.DENSE})
        return found | {Need.DENSE: values} if Need.DENSE in needs else found
    centred = not costs.plain_squares_are_likely_to_do(form.samples, device)
    return Stream(form, needs, centred).run()


def with_lost_norms(form: Form, norms: Tensor, lost: Tensor) -> Tensor:
    """Replace the squared norms that have lost their digits. This looks at the values."""
    if not lost.any():
        return norms
    again = summarize_in_blocks(form.select(lost.nonzero()[:, 0]), {Need.SQUARED_NORMS})
    return norms.masked_scatter(lost, again[Need.SQUARED_NORMS].to(norms.dtype))


def dense(form: Form) -> Tensor:
    """Return the gradients as [V, N, *P], for reading only."""
    return form.values if isinstance(form, Dense) else summarize(form, [Need.DENSE])[Need.DENSE]
