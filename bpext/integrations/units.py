"""Make one item of the user's data the sample, where that is not one row of the model's input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording.records import leaves_in
from bpext.errors import SampleLayoutError, UsageError
from bpext.instrument import mark_samples


def numbered(groups: Any) -> Tensor:
    """Turn any ids into 0 to N - 1, in the order in which they first appear."""
    groups = groups.tolist() if hasattr(groups, "tolist") else groups
    if isinstance(groups, (list, tuple)) and groups and isinstance(groups[0], str | PathLike):
        groups = [groups.index(name) for name in groups]
    try:
        ids = torch.tensor(groups, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        ids = torch.zeros(())
    if ids.is_floating_point() or not ids.ndim:
        raise UsageError(f"`groups` must return an id for each row or token, not {groups!r}.")
    order = {one: number for number, one in enumerate(dict.fromkeys(ids.flatten().tolist()))}
    return torch.tensor([order[one] for one in ids.flatten().tolist()]).view(ids.shape)


def documents(batch: Any) -> Tensor | None:
    """Return each token's document, if `position_ids` start anew inside a row."""
    if not isinstance(batch, Mapping):
        return None
    places = batch.get("position_ids")
    if not isinstance(places, Tensor) or places.ndim != 2 or not places.numel():
        if "seq_idx" in batch or "cu_seq_lens_q" in batch:
            raise SampleLayoutError(
                "The rows are packed, but no `position_ids` [rows, tokens] tell their documents "
                'apart. Let the collator return them, or pass groups=lambda b: b["seq_idx"].'
            )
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
    runs = starts.flatten().cumsum(0).view(places.shape) - 1
    if isinstance(labels := batch.get("labels"), Tensor) and labels.shape == places.shape:
        # Padding may also be numbered like a last document, which then has no label.
        is_padding = ~torch.isin(runs, runs[labels.cpu() >= 0]) & (runs == runs[:, -1:])
        starts[:, 1:] &= ~is_padding[:, 1:]
    return starts.flatten().cumsum(0).view(places.shape) - 1


def pairs(batch: Mapping[str, Any]) -> Tensor:
    """Return each row's pair, in a batch that has all chosen rows before all rejected ones."""
    return torch.arange(len(batch["input_ids"]) // 2).repeat(2)


@contextmanager
def marking(model: nn.Module, groups: Tensor) -> Iterator[None]:
    """Mark each call of the model, or of a part alone: rows at its input, and tokens at its end.

    A document then has the terms of the loss at its own tokens, whatever those attend to.
    """
    depth: list[None] = []
    last: list[Tensor] = []

    def fitting(values: Any) -> list[Tensor]:
        tensors = [x for x in leaves_in(values) if isinstance(x, Tensor)]
        return [x for x in tensors if x.shape[: groups.ndim] == groups.shape][:1]

    def is_recorded() -> bool:
        return torch.is_grad_enabled() and not torch_api.inside_backward()

    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not depth and groups.ndim == 1 and is_recorded():
            for x in fitting((args, kwargs.get("input_ids"), kwargs)):
                mark_samples(x, groups=groups)
        depth.append(None)

    def after(module: nn.Module, args: Any, output: Any) -> None:
        depth.pop()
        if groups.ndim > 1 and is_recorded():
            inner = [x for x in fitting(output) if x.requires_grad]
            last[:] = (inner if depth else _by_token(output, groups)) or last
            for scores in _router_logits(output):
                mark_samples(scores, groups=groups.flatten())
        while last and not depth:
            mark_samples(x := last.pop(), groups=groups[:, : x.shape[1]])

    with ExitStack() as stack:
        for part in model.modules():
            stack.enter_context(
                part.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            stack.enter_context(part.register_forward_hook(after, prepend=True, always_call=True))
        yield


def _router_logits(output: Any) -> list[Tensor]:
    """List what the balancing loss of a mixture of experts reads, with a row for each token."""
    found = output.get("router_logits") if isinstance(output, Mapping) else None
    return [x for x in leaves_in(found) if x.requires_grad and x.ndim == 2]


def _by_token(output: Any, groups: Tensor) -> list[Tensor]:
    """List a model's outputs for each token, or for each but the last, which predicts nothing."""
    rows, length = groups.shape[:2]
    tensors = [x for x in leaves_in(output) if isinstance(x, Tensor) and x.requires_grad]
    return [x for x in tensors if x.shape[:2] in ((rows, length), (rows, length - 1))][:1]
