"""The curvature of a loss over a data set as a linear operator, and the influence of samples."""

from bpext.operators.attribution import influence
from bpext.operators.base import CurvatureOperator
from bpext.operators.factored import load_operator
from bpext.operators.kinds import curvature_operator

__all__ = ["CurvatureOperator", "curvature_operator", "influence", "load_operator"]
