"""BackPACK's import path for the Kronecker extensions and their options."""

from bpext.extensions.curvature import (
    BackpropStrategy,
    ExpectationApproximation,
    LossHessianStrategy,
)
from bpext.extensions.secondorder.kfac import HBP, KFAC, KFLR, KFRA

__all__ = [
    "HBP",
    "KFAC",
    "KFLR",
    "KFRA",
    "BackpropStrategy",
    "ExpectationApproximation",
    "LossHessianStrategy",
]
