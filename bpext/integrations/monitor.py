"""Measure every k-th optimiser step of a trainer. The callbacks tell when one begins and ends."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from bpext.core.engine.report import last_report
from bpext.core.torch_api import eagerly
from bpext.errors import BpextWarning, SampleLayoutError, UnsupportedError, UsageError, warn
from bpext.extensions import BatchL2Grad
from bpext.extensions.firstorder import sample_sums
from bpext.instrument import temporarily_extended, unwrapped
from bpext.integrations import units
from bpext.study import passes, sharded
from bpext.study.accumulator import Merge
from bpext.study.ranks import Ranks
from bpext.study.summaries import (
    NoiseScale,
    gradient_noise_scale,
    per_sample_norms,
    require_extended,
)
from bpext.study.tally import pop_results

_PARTS_DISAGREE = (
    "The groups, documents or pairs hold for only some of the layers that the step calls. Call all "
    "of them in one `forward` that is given the batch, as `self(x)` does in Lightning."
)


class Monitor:
    """A logger of a step's noise scale, quantiles of its per-sample norms and largest samples.

    Args:
        every: Measure the optimiser steps whose number, from 1, is a multiple of this.
        quantiles: Those of the norms to log, from 0 to 1.
        largest: How many of the samples with the largest norms to log.
        identify: A function from a micro-batch to an id for each sample, which the logger must
            accept. By default a sample is known by its place in the step, in rank order.
        groups: A function from a micro-batch to an id for each item, row or token. Those with
            one id are one sample. By default each item is one: a document of a packed row, a pair
            in one of TRL's preference trainers, or else a row.
        prefix: What the logged names begin with.
    """

    _on_missing_columns = "Let the loader add what is missing."
    #: The loader's, where the trainer tells them.
    _collator: Any = None
    _batch_size: int | None = None

    def __init__(
        self,
        every: int = 50,
        *,
        quantiles: Sequence[float] = (0.1, 0.5, 0.9),
        largest: int = 3,
        identify: Callable[[Any], Any] | None = None,
        groups: Callable[[Any], Any] | None = None,
        prefix: str = "bpext/",
    ) -> None:
        for name, value, least in (("every", every, 1), ("largest", largest, 0)):
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
        quantiles = list(quantiles)
        if not all(0 <= quantile <= 1 for quantile in quantiles):
            raise ValueError(f"quantiles must lie between 0 and 1, not {quantiles!r}.")
        for name, function in (("identify", identify), ("groups", groups)):
            if function is not None and not callable(function):
                raise ValueError(f"{name} must be a function of a batch, not {function!r}.")
        self.every, self.quantiles, self.largest = every, quantiles, largest
        self.identify, self.groups, self.prefix = identify, groups, prefix
        self._begin()

    def _begin(self) -> None:
        self._meter: _Meter | None = None
        #: A step has been measured, which shows that the set-up can be.
        self._is_proven = False
        self._runs_eagerly = self._has_warned = False

    def _items(self, batch: Any) -> Tensor | None:
        """Return the item of each row or token, unless each row is one."""
        return units.documents(batch, self._collator)

    def _units(self, batch: Any) -> Tensor | None:
        """Return the sample of each row or token, unless each row is one."""
        if self.groups is None:
            return self._items(batch)
        ids = units.numbered(self._ask(self.groups, batch))
        with suppress(SampleLayoutError):  # Ids of rows or tokens need no items.
            items = self._items(batch) if ids.ndim == 1 else None
            if items is not None and len(ids) == items.max() + 1:
                return ids[items]
        return ids

    def _ask(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Call `identify` or `groups`, and say what the batch holds if it lacks their column."""
        try:
            return function(batch)
        except (KeyError, AttributeError) as error:
            if not isinstance(batch, Mapping):
                raise
            raise UsageError(
                f"`identify` or `groups` has failed with {error!r}. The batch has "
                f"{list(batch)}. {self._on_missing_columns}"
            ) from error

    @contextmanager
    def _measuring(self, wrapped: nn.Module, scaler: Any) -> Iterator[Callable[[Any], None]]:
        """Measure one micro-batch, which the function that is yielded must see before the model.

        Outside, neither the model nor autograd has a trace of bpext.
        """
        model = unwrapped(wrapped, type(self).__name__)
        seen: dict[str, Any] = {}
        with ExitStack() as stack:
            if not passes.is_extended(model):
                stack.enter_context(temporarily_extended(wrapped, passing=False))
            if self._runs_eagerly:
                stack.enter_context(eagerly())
            meter = self._meter = self._meter or _Meter(wrapped, model, scaler)

            def see(batch: Any) -> None:
                with meter.forgiving():
                    seen["rows"] = units.rows(batch)
                    if self.identify is not None:
                        seen["ids"] = _plain_ids(self._ask(self.identify, batch))
                    if (groups := self._units(batch)) is not None:
                        seen["samples"] = int(groups.max()) + 1
                        stack.enter_context(eagerly())  # A mark cannot enter a compiled graph.
                        stack.enter_context(units.marking(model, groups))

            before = meter.samples
            stack.enter_context(meter.collecting(failures=meter.failures))
            yield see
            with meter.forgiving():
                stack.close()
                report = last_report(model)
                if "samples" in seen and meter.failures and report and len(report.batch_sizes) > 1:
                    meter.failures.insert(0, SampleLayoutError(_PARTS_DISAGREE))
                if (count := meter.samples - before) and not meter.failures:
                    self._check(model, count, seen)
                    meter.ids += seen.get("ids", [])
        # Compiled code that cannot be served gets another chance, uncompiled.
        if meter.failures and not self._is_proven and not self._may_try_eagerly(meter):
            self._meter = None
            raise meter.failures[0]

    def _check(self, model: nn.Module, count: int, seen: dict[str, Any]) -> None:
        require_extended(model, "The callback")  # By the step's end `.grad` may be cleared.
        items = min(filter(None, [seen.get("rows"), self._batch_size]), default=count)
        items, report = seen.get("samples", items), last_report(model)
        if report is not None and count > max(items, *report.batch_sizes):
            raise UnsupportedError(
                f"Several backward passes over a batch of {items} items gave {count} samples, so "
                "items would count twice. Add the losses and call `backward` once, and use "
                "`autograd.grad` for the inputs' gradient. For a pass that is discarded, as in "
                "SAM, measure the other with a `bpext.Accumulator` in place of the callback."
            )
        if "samples" in seen and count != items:
            raise SampleLayoutError(
                f"The batch has {items} groups, documents or pairs, but they fit no input or "
                "output of the model. `groups` needs an id for each row that the model gets, or "
                "[rows, tokens] for each token that it returns, with any virtual tokens."
            )
        if report is not None and report.is_coupled and count > items:
            raise SampleLayoutError(
                f"A batch of {items} items has become {count} rows that the loss compares. "
                "Pass `groups`, a function of the batch that gives the item of each row."
            )
        if (ids := seen.get("ids")) is not None and len(ids) != count:
            raise UsageError(f"`identify` gave {len(ids)} ids for a batch of {count} samples.")

    def _may_try_eagerly(self, meter: _Meter) -> bool:
        return not self._runs_eagerly and "force_eager" in str(meter.failures[0])

    def _end_step(self, is_due: bool, log: Callable[[dict[str, Any]], None]) -> None:
        """End the step on every rank, and log its figures if they are due and known."""
        meter, self._meter = self._meter, None
        if meter is None:
            return
        own = [f"{type(x).__name__}: {x}" for x in meter.failures[:1]]
        reports = meter.ranks.gather((own, bool(own) and self._may_try_eagerly(meter)))
        self._runs_eagerly |= any(retries for _, retries in reports)
        if not (failures := [failure for one, _ in reports for failure in one]):
            with meter.forgiving():
                figures = self._figures(meter)
                self._is_proven |= bool(figures)
                if figures and is_due:
                    log(figures)
                return
            if not self._is_proven:
                raise meter.failures[0]
        if not self._has_warned and (is_due or self._is_proven):
            self._has_warned, cause = True, (failures or meter.failures)[0]
            warn(
                BpextWarning,
                f"A step could not be measured or logged, and training goes on. {cause}",
            )

    def _figures(self, meter: _Meter) -> dict[str, Any]:
        counts, ids = zip(*meter.ranks.gather((meter.samples, meter.ids)))
        if not sum(counts):
            return {}
        meter.finish(1 / meter.ranks.size)
        try:
            norms = per_sample_norms(meter.model).cpu().double() / meter.scale
            estimate = _noise_scale(meter.model) if len(norms) > 1 else None
        finally:
            pop_results(meter.parameters, ["batch_l2"])
            sample_sums.filed.pop(meter.model, None)
        if meter.scale != 1 and not math.isfinite(norms.sum() + sum(estimate or ())):
            return {}
        found: dict[str, Any] = {"samples": len(norms)}
        if estimate is not None:
            noise, signal = (part / meter.scale**2 for part in estimate)
            found |= {"noise_scale": estimate.scale, "noise": noise, "signal": signal}
        found |= {f"norm_q{100 * q:g}": norms.quantile(q).item() for q in self.quantiles}
        names = [one for own in ids for one in own] or range(len(norms))
        order = norms.argsort(descending=True, stable=True)[: self.largest].tolist()
        for number, place in enumerate(order, 1):
            found[f"largest_{number}"] = names[place]
            found[f"largest_{number}_norm"] = norms[place].item()
        return {self.prefix + name: value for name, value in found.items()}


def _plain_ids(ids: Any) -> list[Any]:
    """Return Python's own numbers and strings, which a checkpoint's JSON can hold."""
    ids = [x.tolist() if hasattr(x, "tolist") else x for x in ids]
    return [x if isinstance(x, int | float) else str(x) for x in ids]


def _noise_scale(model: nn.Module) -> NoiseScale | None:
    try:
        return gradient_noise_scale(model)
    except UsageError as error:
        warn(BpextWarning, f"The norms are logged without the noise scale. {error}")
        return None


class _Meter(Merge):
    """The merge of one measured step, with its loss scale and the ids of its samples."""

    def __init__(self, wrapped: nn.Module, model: nn.Module, scaler: Any) -> None:
        wrapper = passes.data_parallel_in(wrapped)
        ranks = Ranks(None if wrapper is None else wrapper.process_group, model)
        super().__init__(model, [BatchL2Grad()], ranks, sharded.named_parameters(model))
        self.scale = 1.0 if scaler is None else float(scaler.get_scale())
        self.ids: list[Any] = []
        self.failures: list[Exception] = []

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(error)


def require_whole_gradients(wrapped: nn.Module, processes: int, is_deepspeed: bool) -> None:
    """Refuse at the start of training, and not at the first measured step."""
    if isinstance(wrapped, nn.DataParallel) and len(wrapped.device_ids) > 1:
        raise UnsupportedError(
            "DataParallel spreads each batch over copies of the model, which cannot be measured. "
            "Start one process for each GPU with torchrun, or make only one GPU visible."
        )
    if is_deepspeed or (processes > 1 and passes.data_parallel_in(wrapped) is None):
        raise UnsupportedError(
            "The callback reads the whole gradient from `.grad`, which DeepSpeed, FSDP and other "
            "sharding do not leave there. Train in one process, or with DistributedDataParallel."
        )


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], object]:
    """Let this object call `wrapper(method, ...)` in place of its method. Returns the undo."""
    state, method = vars(owner), getattr(owner, name)
    was_own = name in state
    state[name] = functools.wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))
    return lambda: state.update({name: method}) if was_own else state.pop(name, None)
