"""Make one item of the user's data the sample, where that is not one row of the model's input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording.records import leaves_in, thread
from bpext.errors import UsageError
from bpext.instrument import mark_samples


def numbered(groups: Any) -> Tensor:
    """Turn any ids into 0 to N - 1, in the order in which they first appear."""
    if isinstance(groups, (list, tuple)) and groups and isinstance(groups[0], str):
        groups = [groups.index(name) for name in groups]
    try:
        ids = torch.as_tensor(groups).cpu()
    except (TypeError, ValueError, RuntimeError):
        ids = torch.zeros(())
    if ids.is_floating_point() or not ids.ndim:
        raise UsageError(f"`groups` must return an id for each row or token, not {groups!r}.")
    order = {one: number for number, one in enumerate(dict.fromkeys(ids.flatten().tolist()))}
    return torch.tensor([order[one] for one in ids.flatten().tolist()]).view(ids.shape)


def documents(batch: Any) -> Tensor | None:
    """Return each token's document, if `position_ids` start anew inside a row."""
    places = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(places, Tensor) or places.ndim != 2 or not places.numel():
        return None
    places, mask = places.cpu(), batch.get("attention_mask")
    steps = places.diff()
    starts = torch.zeros_like(places, dtype=torch.bool)
    # A run of one token predicts nothing. That is how padding is numbered.
    starts[:, 1:-1] = (steps[:, :-1] <= 0) & (steps[:, 1:] == 1)
    if isinstance(mask, Tensor) and mask.shape == places.shape:
        is_real = mask.cpu() != 0
        starts[:, 1:] &= is_real[:, 1:] & is_real[:, :-1]
    if not starts.any():
        return None
    starts[:, 0] = True
    return starts.flatten().cumsum(0).view(places.shape) - 1


def pairs(batch: Mapping[str, Any]) -> Tensor:
    """Return each row's pair, in a batch that has all chosen rows before all rejected ones."""
    return torch.arange(len(batch["input_ids"]) // 2).repeat(2)


@contextmanager
def marking(model: nn.Module, groups: Tensor) -> Iterator[None]:
    """Mark the first input that `groups` fits, in each call of the model or of a part alone."""

    def mark(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if thread.open_calls or not torch.is_grad_enabled() or torch_api.inside_backward():
            return
        for x in leaves_in((*args, kwargs.get("input_ids"), *kwargs.values())):
            if isinstance(x, Tensor) and x.shape[: groups.ndim] == groups.shape:
                mark_samples(x, groups=groups)
                return

    with ExitStack() as stack:
        for part in model.modules():
            stack.enter_context(
                part.register_forward_pre_hook(mark, prepend=True, with_kwargs=True)
            )
        yield
