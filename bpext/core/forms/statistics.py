"""Read statistics off a form: by its shortcuts, else in one shared pass over explicit blocks."""

from __future__ import annotations

from collections.abc import Iterable, Set

import torch
from torch import Tensor

from bpext.core.forms.base import Dense, Form, Need, Summary
from bpext.core.kernels import costs, memory
from bpext.core.kernels.stream import Stream


def summarize(form: Form, needs: Iterable[Need]) -> Summary:
    """Return everything in `needs`, computing each explicit gradient at most once."""
    wanted = set(needs)
    if not form.numel:
        return Dense(form.like.new_zeros(form.columns, form.samples, *form.shape)).shortcuts(wanted)
    found = form.shortcuts(wanted)
    missing = wanted - found.keys()
    if len(missing) == 1 and Need.TOTAL in missing:  # No block is made that it could come from.
        return found | {Need.TOTAL: form.weighted_sum()}
    return found | summarize_in_blocks(form, missing) if missing else found


def summarize_in_blocks(form: Form, needs: Set[Need]) -> Summary:
    """Return everything in `needs` from explicit gradients."""
    if not torch.is_grad_enabled():
        centred = not costs.plain_squares_are_likely_to_do(form.samples, form.like.device)
        return Stream(form, needs, centred).run()
    # Autograd would keep every block anyway, and cannot follow a reused buffer.
    size = form.columns * form.samples * form.numel * form.like.element_size()
    memory.require(size, form.like.device, "A differentiable per-sample gradient")
    return Dense(form.explicit()).shortcuts(needs)


def dense(form: Form) -> Tensor:
    """Return the gradients as [V, N, *P], for reading only."""
    return form.values if isinstance(form, Dense) else summarize(form, [Need.DENSE])[Need.DENSE]
