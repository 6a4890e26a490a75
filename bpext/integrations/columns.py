"""Carry the columns that the Trainer drops past its collator, for `identify` and `groups`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import IterableDataset

from bpext.integrations.monitor import wrap_method

_KEY = "bpext_columns"


class _Columns:
    """The dropped values of a batch, in an object that nothing on the way looks into."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class _Collator:
    def __init__(self, collate: Callable[[Any], Any], used: list[str]) -> None:
        self.collate, self.used = collate, used

    def __call__(self, items: list[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            return self.collate(items)
        batch = self.collate([{k: v for k, v in x.items() if k in self.used} for x in items])
        names = [name for name in items[0] if name not in self.used and name not in batch]
        if names and isinstance(batch, MutableMapping):
            batch[_KEY] = _Columns({name: _joined([x.get(name) for x in items]) for name in names})
        return batch


def _joined(values: list[Any]) -> Any:
    """Make a tensor of numbers, unless one is too large for it, as a hash may be."""
    fits = all(type(x) in (int, float) and abs(x) < 2**63 for x in values)
    dtype = torch.float64 if float in map(type, values) else None
    return torch.tensor(values, dtype=dtype) if fits else values


def with_dropped(batch: Any) -> Any:
    """Return a batch that is on its way to `training_step`, with the columns of its items."""
    if isinstance(batch, MutableMapping) and _KEY in batch:
        batch = copy.copy(batch)
        batch.update(batch.pop(_KEY).values)
    return batch


def _is_dispatched(trainer: Any) -> bool:
    """Tell whether Accelerate joins and cuts the ranks' batches, which takes only tensors."""
    stated = trainer.accelerator.dispatch_batches
    return isinstance(trainer.train_dataset, IterableDataset) if stated is None else stated


def keep_while_training(trainer: Any) -> None:
    """Let each batch of `trainer.train()` carry its dropped columns as far as `training_step`."""

    def loader(make: Callable[[], Any]) -> Any:
        arguments, collate = trainer.args, trainer.data_collator
        # A transform would get columns that it does not expect, and lose keys that it adds.
        has_transform = getattr(trainer.train_dataset, "_format_type", None) == "custom"
        if not arguments.remove_unused_columns or has_transform or _is_dispatched(trainer):
            return make()
        trainer._set_signature_columns_if_needed()
        used, lengths = trainer._signature_columns, arguments.length_column_name
        trainer.data_collator, arguments.remove_unused_columns = _Collator(collate, used), False
        # The sampler must not sort by a column that it would not have seen.
        arguments.length_column_name = lengths if lengths in used else None
        try:
            return make()
        finally:
            trainer.data_collator, arguments.remove_unused_columns = collate, True
            arguments.length_column_name = lengths

    def step(run: Callable[..., Any], model: Any, inputs: Any, *more: Any, **kw: Any) -> Any:
        if isinstance(inputs, MutableMapping):
            inputs.pop(_KEY, None)
        return run(model, inputs, *more, **kw)

    def train(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.callback(wrap_method(trainer, "get_train_dataloader", loader))
            stack.callback(wrap_method(trainer, "training_step", step))
            return run(*args, **kwargs)

    wrap_method(trainer, "train", train)
