"""The curvature of a loss over a data set as a linear operator, and the influence of samples."""

from bpext.operators.attribution import influence, self_influence
from bpext.operators.base import CurvatureOperator
from bpext.operators.factored import load_operator
from bpext.operators.jacobians import empirical_ntk
from bpext.operators.kinds import curvature_operator

__all__ = [
    "CurvatureOperator",
    "curvature_operator",
    "empirical_ntk",
    "influence",
    "load_operator",
    "self_influence",
]
