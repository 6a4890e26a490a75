"""What a loss divides by. That weighs each batch in the mean over all of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor, nn

from bpext.core.recording.records import tensors_in
from bpext.errors import UsageError
from bpext.study.batches import no_batch
from bpext.study.hugging_face import own_loss
from bpext.utils.arguments import not_negative

Stated = Literal["sum", "samples"] | Callable[[Any, Any], float | Tensor] | None

_WAY_OUT = (
    'Pass normalizer="sum" if it adds its terms, normalizer="samples" if it divides by the number '
    "of samples, or a function of (inputs, targets) that returns what it divides by, such as the "
    "number of unmasked tokens."
)


def _class_weights(loss: Any, target: Tensor) -> float:
    if target.is_floating_point():  # With probabilities, the class weights are not normalised.
        return target.numel() / target.shape[1 if target.ndim > 1 else 0]
    kept = target.long()[target.long() != loss.ignore_index]
    if loss.weight is None:
        return len(kept)
    return float(loss.weight.detach().cpu().double()[kept.cpu()].sum())


def _elements(loss: Any, target: Tensor) -> float:
    return len(target) if loss.reduction == "batchmean" else target.numel()


def _rows(loss: Any, target: Tensor) -> float:
    return math.prod(target.shape[:-1])


_ELEMENTWISE = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(nn.PoissonNLLLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss, nn.KLDivLoss),
)
# Keyed by `forward`, which a subclass keeps exactly if it computes the same.
_COUNTS: dict[Any, Callable[[Any, Tensor], float]] = {
    **{kind.forward: _elements for kind in _ELEMENTWISE},
    nn.CrossEntropyLoss.forward: _class_weights,
    nn.NLLLoss.forward: _class_weights,
    nn.MultiMarginLoss.forward: lambda loss, target: target.numel(),
    nn.MultiLabelMarginLoss.forward: _rows,
    nn.MultiLabelSoftMarginLoss.forward: _rows,
}


class Normalizer:
    """The divisor of `loss` on each batch: known for torch's losses, and else stated by the user.

    Attributes:
        averages: Whether the loss divides by anything.
        is_in_graph: The loss is the model's own, and only its graph shows the divisor.
    """

    def __init__(self, loss: Any, stated: Stated, batch_dim: int) -> None:
        self.is_in_graph = loss is own_loss and stated is None
        if not callable(loss) or isinstance(loss, type):
            raise TypeError(
                "loss must be a module, such as nn.CrossEntropyLoss(), or a function of (outputs, "
                f"targets), not {loss!r}."
            )
        if not (stated is None or stated in ("sum", "samples") or callable(stated)):
            raise ValueError(f"normalizer cannot be {stated!r} for any loss. {_WAY_OUT}")
        self.loss, self.stated, self.batch_dim = loss, stated, batch_dim
        self._count = _COUNTS.get(getattr(getattr(loss, "forward", None), "__func__", None))
        self.is_known = self._count is not None
        name = getattr(loss, "__name__", type(loss).__name__)
        if self._count is None:
            if stated is None and not self.is_in_graph:
                raise UsageError(
                    f"To weigh the batches, accumulate must know how {name} reduces. {_WAY_OUT}"
                )
            self.averages = stated != "sum"
        elif loss.reduction == "none":
            raise UsageError(
                f'{name} has reduction="none", and so no gradient. Use "mean" or "sum".'
            )
        elif stated is not None:
            raise UsageError(f"What {name} divides by is known. Leave `normalizer` out.")
        else:
            self.averages = loss.reduction != "sum"

    def __call__(self, inputs: Any, targets: Any) -> float:
        """Count what the loss divides by on this batch."""
        if not self.averages:
            return 1
        if self._count is not None:
            if not isinstance(targets, Tensor):
                raise TypeError(
                    f"{type(self.loss).__name__} needs a tensor as targets, but got "
                    f"{type(targets).__name__}. Convert the batches with `unpack`."
                )
            return self._count(self.loss, targets)
        count: Any = self.stated(inputs, targets) if callable(self.stated) else self._size(inputs)
        return not_negative(count, "normalizer must return")

    def _size(self, inputs: Any) -> int:
        first = next(iter(tensors_in(inputs)), None)
        if first is None or not -first.ndim <= self.batch_dim < first.ndim:
            raise UsageError(
                'normalizer="samples" finds no batch axis in the inputs. Pass a function of '
                "(inputs, targets) that counts the samples."
            )
        return first.shape[self.batch_dim]

    def check(self, outputs: Any, targets: Any) -> None:
        """Raise if the targets are one sample's, or show fewer terms than the loss will have."""
        is_scalar = isinstance(targets, Tensor) and not targets.ndim
        if is_scalar and self.is_known and self._count is not _elements:
            raise no_batch("Targets without an axis")
        if self._count is _elements and isinstance(targets, Tensor) and isinstance(outputs, Tensor):
            extra = outputs.ndim - targets.ndim
            sizes = zip(reversed(outputs.shape), reversed(targets.shape))
            if extra > 0 or any(size != other and other == 1 for size, other in sizes):
                raise UsageError(
                    f"The targets {list(targets.shape)} would be broadcast against the outputs "
                    f"{list(outputs.shape)}. Give them the outputs' shape."
                )

    def check_samples(self, count: float, samples: int) -> None:
        """Raise if the samples were counted along another axis than the model's."""
        if self.stated == "samples" and count != samples:
            raise UsageError(
                f'normalizer="samples" counted {count:g} in the first input, but the model had '
                f"{samples} samples. Pass a function of (inputs, targets) that counts them."
            )
