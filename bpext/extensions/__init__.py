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
from bpext.extensions.operation_view import LossView, OperationView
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
    GGNGram,
    SqrtGGNExact,
    SqrtGGNMC,
)
from bpext.extensions.secondorder.by_operation import OperationExtension
from bpext.extensions.secondorder.columns import CurvatureStatistic
from bpext.extensions.secondorder.reducers import PerSampleColumns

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
    "CurvatureStatistic",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "DiagHessianMC",
    "GGNGram",
    "GradDot",
    "GradientStatistic",
    "LossView",
    "MergeRule",
    "ModuleExtension",
    "Need",
    "OperationExtension",
    "OperationView",
    "Part",
    "PerSampleColumns",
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
