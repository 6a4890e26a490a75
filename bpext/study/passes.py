"""What the last backward pass through a model has left behind, besides its results."""

from __future__ import annotations

from torch import nn

from bpext.core.engine.report import Norms, last_report, reports
from bpext.errors import SampleLayoutError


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


def last_norms(model: nn.Module) -> Norms:
    found = (reports[module].norms for module in model.modules() if module in reports)
    return next(filter(None, found), Norms(-1, frozenset(), [], {}, {}))


def last_batch_size(model: nn.Module) -> int:
    """The number of samples in the last pass with extensions."""
    report = last_report(model)
    sizes = sorted(report.batch_sizes) if report else []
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
    report = last_report(model)
    return set() if report is None else report.merged.setdefault(id(model), set())
