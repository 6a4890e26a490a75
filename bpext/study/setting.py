"""A model, a loss and batches, as `accumulate` and the operators take them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, distributed, nn
from torch.utils.data import Dataset

from bpext.core.curvature.functional import as_module
from bpext.core.recording.models import refuse_shards
from bpext.core.torch_api import uses_batch_statistics
from bpext.errors import BatchNormWarning, BpextError, UnsupportedError, UsageError, listed, warn
from bpext.instrument import unwrapped
from bpext.study import passes
from bpext.study.batches import call_model, foreign_types
from bpext.study.hugging_face import OwnLoss, call_with_labels, decodes_labels, logits_of
from bpext.study.normalizers import Normalizer, Stated


class Setting:
    """A model, a loss and batches, checked. The arguments are those of `accumulate`."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor] | None,
        batches: Iterable[Any],
        group: distributed.ProcessGroup | None,
        unpack: Callable[[Any], tuple[Any, Any]] | None,
        forward: Callable[[nn.Module, Any], Any] | None,
        normalizer: Stated,
    ) -> None:
        self.model = _local_model(model, group)
        self.loss = as_module(loss) if normalizer is None else loss
        is_plain = forward is None and normalizer is None
        if loss is None and not is_plain:
            raise UsageError("With loss=None, leave `forward` and `normalizer` out.")
        if is_plain and (loss is None or OwnLoss.stands_for(self.model, self.loss)):
            self.loss = OwnLoss(self.model)
            normalizer = self.loss.count
        self._has_own_loss = isinstance(self.loss, OwnLoss)
        batch_dim = self.model.__dict__.get("_bpext_batch_dim", 0)
        self.normalizer = Normalizer(self.loss, normalizer, batch_dim)
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"batches must be an iterable of (inputs, targets), not {batches!r}.")
        if isinstance(batches, Dataset) or hasattr(batches, "column_names"):
            raise UsageError(
                f"A {type(batches).__name__} gives single samples, where batches are needed. Pass "
                "a DataLoader of it, with batch_size=None if its items are batches already."
            )
        self.batches, self.unpack, self.forward = batches, unpack, forward or call_model

    def run(self, loss: Callable[[Any, Any], Any], inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        """Compute the model's outputs on one batch, and the value of `loss` there."""
        outputs = self._outputs(inputs, targets)
        self.normalizer.check(outputs, targets)
        try:
            value = loss(outputs, targets)
        except (TypeError, AttributeError) as error:
            if isinstance(error, BpextError) or isinstance(outputs, Tensor):
                raise
            raise UsageError(
                f"The loss has failed on the model's {type(outputs).__name__}: {error}. Take the "
                "logits out of that, in the loss or with `forward`."
            ) from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UsageError(f"The loss must return a tensor with one number, not {found}.")
        if not value.requires_grad:
            raise UsageError(
                "The loss of a batch depends on no trainable parameter. Check for `detach` and "
                "`no_grad` in the model, and call accumulate outside `inference_mode`."
            )
        return outputs, value

    def _outputs(self, inputs: Any, targets: Any) -> Any:
        is_decoded = self.forward is call_model and decodes_labels(self.model, inputs)
        try:
            if self._has_own_loss or is_decoded:
                outputs = call_with_labels(self.model, inputs, targets)
            else:
                outputs = self.forward(self.model, inputs)
        except (TypeError, AttributeError, IndexError) as error:
            if isinstance(error, BpextError) or not (odd := foreign_types(inputs)):
                raise
            raise UsageError(
                f"The model has failed on inputs that hold a {odd[0]}: {error}. Tokenise text and "
                "turn arrays into tensors, in the loader or with `unpack`."
            ) from error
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
