"""What the last backward pass through a model has left behind, besides its results."""

from __future__ import annotations

import weakref

from torch import nn

from bpext.core.engine import diagnostics
from bpext.errors import SampleLayoutError

#: For each model, the number of a pass and those attributes that hold more than that pass.
_merged: weakref.WeakKeyDictionary[nn.Module, tuple[int, set[str]]] = weakref.WeakKeyDictionary()


def innermost(model: nn.Module, caller: str) -> nn.Module:
    """The model inside the wrappers of DistributedDataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs the model, an nn.Module, first, but got {model!r}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return innermost(model.module, caller)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else innermost(compiled, caller)


def data_parallel_in(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    wrapper = nn.parallel.DistributedDataParallel
    return next((module for module in model.modules() if isinstance(module, wrapper)), None)


def last_record(model: nn.Module) -> diagnostics.Record | None:
    records = [diagnostics.records[m] for m in model.modules() if m in diagnostics.records]
    return max(records, key=lambda record: record.number, default=None)


def last_batch_size(model: nn.Module) -> int:
    """The number of samples in the last pass with extensions."""
    record = last_record(model)
    uses = [use for uses in record.uses.values() for use in uses] if record else []
    sizes = sorted({use.layout.samples for use in uses if use.layout is not None})
    if len(sizes) != 1:
        found = f"batches of {sizes[0]} and {sizes[1]} samples" if sizes else "no samples"
        raise SampleLayoutError(
            f"Results are merged batch by batch, but the last backward pass through "
            f"{type(model).__name__} had {found}. Give each pass one batch, and pass the model "
            "that `extend` was given."
        )
    return sizes[0]


def merged_fields(model: nn.Module) -> set[str]:
    """The attributes merged since the last pass. Add to the set to note more."""
    record = last_record(model)
    number = -1 if record is None else record.number
    if model not in _merged or _merged[model][0] != number:
        _merged[model] = number, set()
    return _merged[model][1]
