"""The curvature matrices that `HBP` can approximate."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Curvature:
    """The Hessian, the Gauss-Newton matrix, and two positive-curvature Hessians."""

    HESSIAN = "hessian"
    GGN = "ggn"
    PCH_ABS = "pch-abs"
    PCH_CLIP = "pch-clip"
    CHOICES = (HESSIAN, GGN, PCH_ABS, PCH_CLIP)


#: What each does to the second derivative of an activation. The Gauss-Newton matrix drops it.
MODIFICATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    Curvature.HESSIAN: torch.positive,
    Curvature.PCH_ABS: torch.abs,
    Curvature.PCH_CLIP: torch.relu,
}
