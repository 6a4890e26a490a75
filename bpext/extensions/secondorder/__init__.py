"""Extensions that backpropagate curvature from an extended loss."""

from bpext.extensions.secondorder.diag_ggn import (
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    DiagGGNExact,
    DiagGGNMC,
)
from bpext.extensions.secondorder.diag_hessian import BatchDiagHessian, DiagHessian
from bpext.extensions.secondorder.diag_hessian_mc import DiagHessianMC
from bpext.extensions.secondorder.ggn_gram import GGNGram
from bpext.extensions.secondorder.hbp import HBP, KFAC, KFLR, KFRA
from bpext.extensions.secondorder.products import GGNMP, HMP, PCHMP
from bpext.extensions.secondorder.sqrt_ggn import SqrtGGNExact, SqrtGGNMC

__all__ = [
    "GGNMP",
    "HBP",
    "HMP",
    "KFAC",
    "KFLR",
    "KFRA",
    "PCHMP",
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDiagHessian",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "DiagHessianMC",
    "GGNGram",
    "SqrtGGNExact",
    "SqrtGGNMC",
]
