"""Show how each parameter of a model is served."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from bpext.context import backpack
from bpext.core.engine.report import Report, UseReport, reports
from bpext.core.forms import Need
from bpext.core.recording.records import tensors_in
from bpext.diagnosis.trial import call_on_copies, without_trace
from bpext.errors import BpextWarning, UsageError
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients
from bpext.instrument import unwrapped

_HEADER = ("parameter", "used by", "samples", "rule", "notes")
_NO_PASS = (
    "No backward pass with extensions has gone through this model yet. Run one inside "
    "`with backpack(...)`, or pass example inputs: `explain(model, inputs)`."
)


class Explanation(str):
    """A table that reads the same at an interactive prompt as when it is printed."""

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Tabulate each use of each parameter: where its samples lie, and the rule that serves it.

    The notes name the algorithm that gave the statistics, unless the parameter is so small that
    its gradients were simply written out.

    Args:
        model: A model, or a part of one. Alone, its last pass with extensions is described.
        *args: Example inputs for a first-order trial pass, which needs no `extend` and changes
            no gradient, result, buffer or random stream. Its warnings follow the table.
        **kwargs: Example inputs by keyword.
    """
    model = unwrapped(model, "explain")
    if not args and not kwargs:
        return Explanation(_describe(model))
    with without_trace(model, extended=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BpextWarning)
        _run_trial(model, args, kwargs)
        table = _describe(model)
    remarks = [
        f"{one.category.__name__}: {one.message}"
        for one in caught
        if issubclass(one.category, BpextWarning)
    ]
    return Explanation("\n\n".join([table, *remarks]))


class _Trial(GradientStatistic):
    """A statistic that only makes a pass plan, walk, and choose its ways to the norms."""

    needs = (Need.SQUARED_NORMS,)

    def evaluate(self, gradients: PerSampleGradients) -> None:
        return None


def _run_trial(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    outputs = [x for x in tensors_in(call_on_copies(model, args, kwargs)) if x.requires_grad]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not outputs or not trainable:
        raise UsageError(
            "No output of the model depends on a trainable parameter, so there is no backward "
            "pass to explain. Unfreeze a parameter, or return the tensors without `detach`."
        )
    with backpack(_Trial("_bpext_trial")):
        torch.autograd.grad([x.sum() for x in outputs], trainable, allow_unused=True)


def _describe(model: nn.Module) -> str:
    latest: dict[int, Report] = {}
    for root, report in sorted(reports.items(), key=lambda item: item[1].number):
        latest |= dict.fromkeys(map(id, root.parameters()), report)
    if not any(id(parameter) in latest for parameter in model.parameters()):
        return _NO_PASS
    rows = [_HEADER, *_rows(model, latest)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _rows(model: nn.Module, latest: dict[int, Report]) -> Iterator[Sequence[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for parameter, (name, *aliases) in names.items():
        report = latest.get(id(parameter))
        uses = report.uses_of(parameter) if report else []
        notes = [f"tied to {alias}" for alias in aliases]
        notes += dict.fromkeys(report.notes.get(id(parameter), []) if report else [])
        if not uses:
            state = "unused" if parameter.requires_grad else "frozen"
            served = report is not None and id(parameter) in report.notes
            yield name, "-", "-", "-", "; ".join(notes if served else [state, *notes])
        for numbers, use in _numbered(uses):
            samples = "shared by all" if use.layout is None else use.layout.describe(use.shape)
            count = [f"{numbers} of {len(uses)}"] if len(uses) > 1 else []
            yield name, use.operation, samples, use.rule, "; ".join(count + notes)
            notes = []


def _numbered(uses: Sequence[UseReport]) -> Iterator[tuple[str, UseReport]]:
    """Number the uses. A long run of equal ones, such as a recurrent layer's, shares one row."""
    for use, run in itertools.groupby(enumerate(uses, 1), key=lambda item: item[1]):
        numbers = [number for number, _ in run]
        if len(numbers) > 3:
            yield f"uses {numbers[0]}-{numbers[-1]}", use
        else:
            yield from ((f"use {number}", use) for number in numbers)
