"""Get more out of one backward pass: per-sample gradients, their statistics, and curvature."""

from bpext import extensions
from bpext.context import backpack, disable
from bpext.diagnosis.check import check
from bpext.diagnosis.explain import explain
from bpext.diagnosis.report import CheckReport
from bpext.errors import (
    BatchNormWarning,
    BpextError,
    BpextWarning,
    CoupledLossWarning,
    DiagonalWarning,
    GradientHookWarning,
    MissingRuleWarning,
    OutsideGradientWarning,
    PrivacyError,
    ResultTooLargeError,
    RuleError,
    SampleLayoutError,
    SlowPathWarning,
    SolveError,
    SubsamplingError,
    TransposedFactorsWarning,
    UncoveredLossWarning,
    UnsupportedError,
    UsageError,
)
from bpext.extensions.layer_rules import register_derivatives, register_grad_sampler
from bpext.grad_sample import call_for_per_sample_grads
from bpext.instrument import extend, mark_samples, memory_cleanup, unextend
from bpext.operators import (
    CurvatureOperator,
    curvature_operator,
    empirical_ntk,
    influence,
    load_operator,
    self_influence,
)
from bpext.study import (
    Accumulator,
    NoiseScale,
    accumulate,
    gradient_noise_scale,
    merge_ranks,
    per_sample_norms,
    remove_scale,
    signal_to_noise,
)

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "BatchNormWarning",
    "BpextError",
    "BpextWarning",
    "CheckReport",
    "CoupledLossWarning",
    "CurvatureOperator",
    "DiagonalWarning",
    "GradientHookWarning",
    "MissingRuleWarning",
    "NoiseScale",
    "OutsideGradientWarning",
    "PrivacyError",
    "ResultTooLargeError",
    "RuleError",
    "SampleLayoutError",
    "SlowPathWarning",
    "SolveError",
    "SubsamplingError",
    "TransposedFactorsWarning",
    "UncoveredLossWarning",
    "UnsupportedError",
    "UsageError",
    "accumulate",
    "backpack",
    "call_for_per_sample_grads",
    "check",
    "curvature_operator",
    "disable",
    "empirical_ntk",
    "explain",
    "extend",
    "extensions",
    "gradient_noise_scale",
    "influence",
    "load_operator",
    "mark_samples",
    "memory_cleanup",
    "merge_ranks",
    "per_sample_norms",
    "register_derivatives",
    "register_grad_sampler",
    "remove_scale",
    "self_influence",
    "signal_to_noise",
    "unextend",
]
