"""What the last backward pass through a model has left behind, besides its results."""

from __future__ import annotations

import copy
from collections.abc import Collection

from torch import nn

from bpext.core.engine.report import Report, last_report, reports
from bpext.errors import SampleLayoutError


def is_extended(module: nn.Module) -> bool:
    """Tell whether the module or a part with parameters is. That part may be all that is wanted."""
    parts = (part for part in module.modules() if "_bpext_batch_dim" in vars(part))
    return any(part is module or any(True for _ in part.parameters()) for part in parts)


def data_parallel_in(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    wrapper = nn.parallel.DistributedDataParallel
    return next((module for module in model.modules() if isinstance(module, wrapper)), None)


def batch_size(report: Report | None, model: nn.Module) -> int:
    """Count the samples in a pass with extensions."""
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
    """Give the attributes merged over ranks since the last pass. Add to the set to note more."""
    report = last_report(model)
    return set() if report is None else report.merged.setdefault(id(model), set())


def file_results(model: nn.Module, samples: int, merged: Collection[str]) -> None:
    """Let the last report stand for results that were merged, as if one pass had given them."""
    last = last_report(model)
    report = Report([]) if last is None else copy.copy(last)
    report.batch_sizes, report.merged = {samples}, {id(model): set(merged)}
    for module in [module for module, other in reports.items() if other is last] or [model]:
        reports[module] = report
