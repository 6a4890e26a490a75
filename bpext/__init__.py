"""Get more out of one backward pass: per-sample gradients, their statistics, and curvature."""

from bpext import extensions
from bpext.checking import CheckReport, check
from bpext.context import backpack, disable
from bpext.errors import (
    BatchNormWarning,
    BpextError,
    BpextWarning,
    FlatLossWarning,
    MissingRuleWarning,
    OutsideGradientWarning,
    ResultTooLargeError,
    RuleError,
    SampleLayoutError,
    SlowPathWarning,
    SubsamplingError,
    TransposedFactorsWarning,
    UncoveredLossWarning,
    UnsupportedError,
    UsageError,
)
from bpext.explain import explain
from bpext.extensions.layer_rules import register_derivatives, register_grad_sampler
from bpext.grad_sample import call_for_per_sample_grads
from bpext.instrument import extend, mark_samples, memory_cleanup, unextend

__version__ = "0.1.0"

__all__ = [
    "BatchNormWarning",
    "BpextError",
    "BpextWarning",
    "CheckReport",
    "FlatLossWarning",
    "MissingRuleWarning",
    "OutsideGradientWarning",
    "ResultTooLargeError",
    "RuleError",
    "SampleLayoutError",
    "SlowPathWarning",
    "SubsamplingError",
    "TransposedFactorsWarning",
    "UncoveredLossWarning",
    "UnsupportedError",
    "UsageError",
    "backpack",
    "call_for_per_sample_grads",
    "check",
    "disable",
    "explain",
    "extend",
    "extensions",
    "mark_samples",
    "memory_cleanup",
    "register_derivatives",
    "register_grad_sampler",
    "unextend",
]
