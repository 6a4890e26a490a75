"""A model, a loss and batches, as `accumulate` and the operators take them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, distributed, nn
from torch.utils.data import Dataset

from bpext.core.curvature.functional import as_module
from bpext.core.recording.models import refuse_shards
from bpext.core.recording.records import tensors_in
from bpext.core.torch_api import uses_batch_statistics
from bpext.errors import BatchNormWarning, BpextError, UnsupportedError, UsageError, listed, warn
from bpext.instrument import unwrapped
from bpext.study import passes
from bpext.study.batches import call_model, foreign_types, pairs, progress_bar, refusing_unbatched
from bpext.study.hugging_face import (
    decodes_labels,
    logits_of,
    means_own_loss,
    own_loss,
    require_labels,
)
from bpext.study.means import Mean, read_mean
from bpext.study.normalizers import Normalizer, Stated
from bpext.study.ranks import Ranks


@dataclass
class Batch:
    """A batch after its forward pass.

    Attributes:
        value: Its loss.
        count: What that divides by.
        factor: What turns it into the plain sum of its terms; 0 if it is 0/0.
        mean: The operation that `count` was read from, if it was.
    """

    inputs: Any
    targets: Any
    value: Tensor
    count: float
    factor: float
    mean: Mean | None = None

    @functools.cached_property
    def terms(self) -> float:
        """That sum. Reading it waits for the device."""
        return self.factor * self.value.item() if self.factor else 0


class Totals(NamedTuple):
    """What a reading saw: the sums of the batches' `count`, `terms` and leading sizes."""

    divisor: float
    terms: float
    rows: int

    def over(self, ranks: Ranks) -> Totals:
        return Totals(*map(sum, zip(*ranks.gather(self))))


@dataclass(eq=False)
class Setting:
    """The arguments of `accumulate`, checked on all ranks. `stated` is its `normalizer`.

    Attributes:
        criterion: What computes the loss from the outputs and the targets.
        batch_device: Where bare tensors are moved, if the model lies on one device.
        needs_targets: A mapping without labels is no batch.
    """

    model: nn.Module
    loss: Callable[[Any, Any], Tensor] | None
    batches: Iterable[Any]
    group: distributed.ProcessGroup | None = None
    progress: bool = False
    unpack: Callable[[Any], tuple[Any, Any]] | None = None
    forward: Callable[[nn.Module, Any], Any] | None = None
    stated: Stated = None

    def __post_init__(self) -> None:
        self.ranks = Ranks(self.group, self.model)
        self.progress = self.progress and not self.ranks.rank
        with self.ranks.together():
            self.model = _local_model(self.model, self.group)
            self._choose_criterion()
            _require_batches(self.batches)
        self.devices = {parameter.device for parameter in self.model.parameters()}
        self.batch_device = next(iter(self.devices)) if len(self.devices) == 1 else None

    def _choose_criterion(self) -> None:
        stated, is_plain = self.stated, self.forward is None and self.stated is None
        if self.loss is None and self.forward is not None:
            raise UsageError("With loss=None, leave `forward` out.")
        loss: Any = as_module(self.loss) if stated is None else self.loss
        self._has_own_loss = loss is None or (is_plain and means_own_loss(self.model, loss))
        if self._has_own_loss:
            loss = own_loss
        self.needs_targets = not self._has_own_loss
        self.normalizer = Normalizer(loss, stated, vars(self.model).get("_bpext_batch_dim", 0))
        self.criterion: Callable[[Any, Any], Tensor] = loss

    def pairs(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        return pairs(batches, self.unpack, self.batch_device, self.needs_targets)

    def each_batch(self, work: Callable[[Batch], object], title: str) -> Totals:
        """Give `work` each of this rank's batches. With a `title`, show the progress."""
        divisor, terms, rows = 0.0, 0.0, 0
        is_list = isinstance(self.batches, list | tuple)
        with progress_bar(self.batches, self.progress and bool(title), title) as batches:
            for inputs, targets in self.pairs(batches):
                may_be_sample = is_list and not rows and isinstance(inputs, Tensor) and inputs.ndim
                with refusing_unbatched(self.model, inputs) if may_be_sample else nullcontext():
                    batch = self.evaluate(inputs, targets)
                work(batch)
                divisor += batch.count
                terms += batch.terms
                rows += next((len(x) for x in tensors_in((inputs, targets)) if x.ndim), 1)
                del batch  # Its graph would live through the next forward pass.
        return Totals(divisor, terms, rows)

    def evaluate(self, inputs: Any, targets: Any) -> Batch:
        return self.run(inputs, targets)[0]

    def run(self, inputs: Any, targets: Any) -> tuple[Batch, Any]:
        """Compute the loss on one batch, and return the model's outputs too."""
        loss: Any = self.criterion
        is_in_graph = self.normalizer.is_in_graph
        if is_in_graph and targets is not None:
            require_labels(self.model, targets)
        count = factor = 0 if is_in_graph else self.normalizer(inputs, targets)
        if not count and self.normalizer.is_known:
            # The mean would be 0/0, while the sum need not even be 0: smoothed labels have weights.
            loss, factor = copy.copy(loss), 1
            loss.reduction = "sum"
        outputs = self._outputs(inputs, targets)
        self.normalizer.check(outputs, targets)
        try:
            value = loss(outputs, targets)
        except (TypeError, AttributeError) as error:
            if isinstance(error, BpextError) or isinstance(outputs, Tensor):
                raise
            lack = " The batch has no `labels`, so the targets are None." if targets is None else ""
            raise UsageError(
                f"The loss has failed on the model's {type(outputs).__name__}: {error}. Take the "
                f"logits out of that, in the loss or with `forward`.{lack}"
            ) from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UsageError(f"The loss must return a tensor with one number, not {found}.")
        if not value.requires_grad:
            raise UsageError(
                "The loss of a batch depends on no trainable parameter. Check for `detach` and "
                "`no_grad` in the model, and call accumulate outside `inference_mode`."
            )
        mean = None
        if is_in_graph:
            mean = read_mean(value, [len(x) for x in tensors_in((inputs, targets)) if x.ndim])
            count = factor = mean.counts.sum().item()
        return Batch(inputs, targets, value, count, factor, mean), outputs

    def count(self, inputs: Any, targets: Any) -> float:
        """Find what a batch's loss divides by, without running the model if that is possible."""
        if self.normalizer.is_in_graph:
            return self.evaluate(inputs, targets).count
        return self.normalizer(inputs, targets)

    def _outputs(self, inputs: Any, targets: Any) -> Any:
        is_decoded = self.forward is None and decodes_labels(self.model, inputs)
        try:
            if targets is not None and (self._has_own_loss or is_decoded):
                outputs = call_model(self.model, inputs, labels=targets)
            else:
                outputs = (self.forward or call_model)(self.model, inputs)
        except (TypeError, AttributeError, IndexError) as error:
            if isinstance(error, BpextError):
                raise
            if odd := foreign_types(inputs):
                raise UsageError(
                    f"The model has failed on inputs that hold a {odd[0]}: {error}. Tokenise text "
                    "and turn lists and arrays into tensors, in a collator or with `unpack`."
                ) from error
            if isinstance(inputs, Mapping) and "keyword argument" in str(error):
                raise UsageError(
                    f"The model has failed on a batch's entries as keywords: {error}. Pass "
                    "`unpack`, a function from your batch to (inputs, targets)."
                ) from error
            raise
        return logits_of(outputs) if self.normalizer.is_known else outputs

    def divisor_for(self, count: float) -> float:
        """Find what one pass would divide by, given the sum of all batches' normalisers."""
        if not count:
            raise UsageError(
                "Every target is masked or has weight 0, so the mean loss is 0/0. Check "
                "`ignore_index` and the weights."
            )
        return count if self.normalizer.averages else 1

    def warn_of_batch_statistics(self) -> None:
        if names := [name for name, x in self.model.named_modules() if uses_batch_statistics(x)]:
            warn(
                BatchNormWarning,
                f"BatchNorm {listed(names)} normalises each batch by its own statistics, so the "
                "results depend on the batching and differ from one pass over all the data. Call "
                "`model.eval()`, or use GroupNorm.",
            )


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    found = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not found:
        raise UsageError("No parameter of the model requires grad. Unfreeze those to study.")
    return found


def _require_batches(batches: Iterable[Any]) -> None:
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be an iterable of (inputs, targets), not {batches!r}.")
    if isinstance(batches, Dataset) or hasattr(batches, "column_names"):
        raise UsageError(
            f"A {type(batches).__name__} gives single samples, where batches are needed. Pass "
            "a DataLoader of it, with batch_size=None if its items are batches already."
        )


def _local_model(model: nn.Module, group: distributed.ProcessGroup | None) -> nn.Module:
    """Unwrap the model: DDP communicates in each call, and ranks may differ in their batches."""
    inner, wrapper = unwrapped(model, "accumulate"), passes.data_parallel_in(model)
    if passes.data_parallel_in(inner) is not None:
        raise UnsupportedError(
            "A part of the model is wrapped in DistributedDataParallel, which would synchronise "
            "every batch. Pass a model that calls that part's `.module`."
        )
    if wrapper is not None and group is None and wrapper.process_group.size() > 1:
        raise UsageError(
            "accumulate got a DistributedDataParallel model but no group. Pass "
            "group=model.process_group for all ranks' data, or `model.module` for this rank's."
        )
    refuse_shards(inner, "accumulate")
    return inner
