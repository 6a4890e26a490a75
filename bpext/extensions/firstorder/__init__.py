"""Extensions that are computed from the gradients of the real backward pass."""

from bpext.extensions.firstorder.clipped_grad import ClippedGrad
from bpext.extensions.firstorder.gradients import (
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    SumGradSquared,
    Variance,
)
from bpext.extensions.firstorder.projections import GradDot, ProjectedGrad

__all__ = [
    "BatchDotGrad",
    "BatchGrad",
    "BatchL2Grad",
    "ClippedGrad",
    "GradDot",
    "ProjectedGrad",
    "SumGradSquared",
    "Variance",
]
