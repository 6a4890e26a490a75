"""Make one item of the user's data the sample, where that is not one row of the model's input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording.records import leaves_in
from bpext.errors import SampleLayoutError, UsageError
from bpext.instrument import mark_samples


def numbered(groups: Any) -> Tensor:
    """Turn any ids into 0 to N - 1, in the order in which they first appear. A tuple is one id."""
    order: dict[Any, int] = {}

    def number(ids: Any) -> Any:
        if isinstance(ids := _plain(ids), list):
            return list(map(number, ids))
        return order.setdefault(ids, len(order))

    try:
        return torch.tensor(list(map(number, _plain(groups))), device="cpu")
    except (TypeError, ValueError):
        raise UsageError(
            f"`groups` must return an id for each item, row or token, not {groups!r}."
        ) from None


def _plain(ids: Any) -> Any:
    """Take the values out of tensors, which are hashed by their identity."""
    if isinstance(ids, tuple):
        return tuple(map(_plain, ids))
    return ids.tolist() if hasattr(ids, "tolist") else ids


def rows(batch: Any) -> int | None:
    """Return the longest first axis in a batch, which has no more items than that."""
    return max((len(x) for x in leaves_in(batch) if isinstance(x, Tensor) and x.ndim), default=None)


def documents(batch: Any, collator: Any = None) -> Tensor | None:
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
    places = places.cpu()

    def column(name: str) -> Tensor:
        found = batch.get(name)
        if isinstance(found, Tensor) and found.shape == places.shape:
            return found.cpu()
        return torch.ones_like(places)

    steps, is_real = places.diff(), column("attention_mask") != 0
    starts = (steps < 0) | ((steps == 0) & (places[:, 1:] <= places[:, :1]))
    starts &= is_real[:, 1:] & is_real[:, :-1]
    if _may_pad(collator):
        # Padding may be numbered like last documents. It repeats one token, and is not predicted.
        tokens = column("input_ids")
        is_padding = tokens[:, 1:] == getattr(collator, "pad_token_id", tokens[:, -1:])
        is_padding &= (column("labels")[:, 1:] < 0) | (steps <= 0)
        starts &= ~is_padding.flip(1).cummin(1).values.flip(1)
    if not starts.any():
        return None
    starts = torch.cat([starts.new_ones(len(starts), 1), starts], 1)
    return starts.flatten().cumsum(0).view(places.shape) - 1


def _may_pad(collator: Any) -> bool:
    flattens = type(collator).__name__ == "DataCollatorWithFlattening"
    flattens = flattens or getattr(collator, "padding_free", False)
    return not flattens or bool(getattr(collator, "pad_to_multiple_of", None))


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
    samples = int(groups.max()) + 1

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
            mark_samples(x := last.pop(), batch_size=samples, groups=groups[:, : x.shape[1]])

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
    count, length = groups.shape[:2]
    tensors = [x for x in leaves_in(output) if isinstance(x, Tensor) and x.requires_grad]
    return [x for x in tensors if x.shape[:2] in ((count, length), (count, length - 1))][:1]
