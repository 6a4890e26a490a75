"""The errors and warnings that bpext raises."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class BpextError(RuntimeError):
    """Base class of the errors that bpext raises about a model or a backward pass."""


class UsageError(BpextError):
    """The calls to bpext do not fit together, such as a model that was never extended."""


class UnsupportedError(BpextError, NotImplementedError):
    """An operation or a set-up stands in the way of the requested quantity."""


class SampleLayoutError(BpextError, ValueError):
    """The samples cannot be told, or a parameter meets two batch sizes."""


class SubsamplingError(BpextError, ValueError, IndexError):
    """An index of `subsampling` names no sample of the batch."""


class RuleError(BpextError, ValueError):
    """A user's rule returned something that cannot be right."""


class ResultTooLargeError(BpextError, MemoryError):
    """A result would not fit in the memory that is free."""


class PrivacyError(BpextError):
    """In private training, one sample could move the update by more than the noise hides."""


class SolveError(BpextError, ArithmeticError):
    """A damped curvature is singular or indefinite, or the iteration did not converge."""


class BpextWarning(UserWarning):
    """Base class of the warnings that bpext gives."""


class SlowPathWarning(BpextWarning):
    """The results are exact, but cost one run of a heavy operation for each sample."""


class KernelWarning(BpextWarning):
    """A Triton kernel failed to compile or launch, and PyTorch's own products have replaced it."""


class BatchNormWarning(BpextWarning):
    """BatchNorm mixes the samples, so results are each sample's share of the gradient."""


class CoupledLossWarning(BpextWarning):
    """One sample's loss reads other samples, so results are each sample's share of the gradient."""


class OutsideGradientWarning(BpextWarning):
    """Part of ``.grad`` belongs to no sample, and the results leave it out."""


class GradientHookWarning(BpextWarning):
    """A hook has changed a gradient that the samples share, and the results leave that out."""


class UncoveredLossWarning(BpextWarning):
    """A loss has parameters of its own, which get no curvature."""


class DiagonalWarning(BpextWarning):
    """A large weight has no Kronecker structure, and gets the diagonal of its block."""


class TransposedFactorsWarning(BpextWarning):
    """Kronecker factors refer to ``weight.transpose(0, 1)``."""


class MissingRuleWarning(BpextWarning):
    """A user's extension has no rule for a module that owns parameters."""


def warn(category: type[Warning], message: str) -> None:
    """Give a warning that points at the first caller outside bpext and torch."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("bpext", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listed(names: Iterable[str], most: int = 12) -> str:
    """Quote the distinct names for a message, and count those beyond `most`."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(f"'{name}'" for name in distinct[:most])
    return shown if len(distinct) <= most else f"{shown} and {len(distinct) - most} more"
