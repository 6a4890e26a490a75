"""The quantities that a backward pass can compute, and the classes to derive new ones from."""

from bpext.core.forms import Need
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.firstorder import (
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    GradDot,
    ProjectedGrad,
    SumGradSquared,
    Variance,
)
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients
from bpext.extensions.merging import Concatenated, MergeRule, Part, Summed, Unmergeable
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.saved_quantities import SavedQuantities
from bpext.extensions.secondorder import (
    GGNMP,
    HBP,
    HMP,
    KFAC,
    KFLR,
    KFRA,
    PCHMP,
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    BatchDiagHessian,
    DiagGGNExact,
    DiagGGNMC,
    DiagHessian,
    DiagHessianMC,
    SqrtGGNExact,
    SqrtGGNMC,
)

__all__ = [
    "GGNMP",
    "HBP",
    "HMP",
    "KFAC",
    "KFLR",
    "KFRA",
    "PCHMP",
    "BackpropExtension",
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDiagHessian",
    "BatchDotGrad",
    "BatchGrad",
    "BatchL2Grad",
    "ClippedGrad",
    "Concatenated",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "DiagHessianMC",
    "GradDot",
    "GradientStatistic",
    "MergeRule",
    "ModuleExtension",
    "Need",
    "Part",
    "PerSampleGradients",
    "ProjectedGrad",
    "SavedQuantities",
    "SqrtGGNExact",
    "SqrtGGNMC",
    "SumGradSquared",
    "Summed",
    "Unmergeable",
    "Variance",
]
