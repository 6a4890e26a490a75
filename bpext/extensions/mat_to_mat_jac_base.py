"""Rules that backpropagate columns with a derivative object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bpext.extensions.module_extension import ModuleExtension


class MatToJacMat(ModuleExtension):
    """A rule that multiplies [V, N, *out], or each of a list, by the transposed Jacobian."""

    def __init__(self, derivatives: Any, params: Sequence[str] | None = None) -> None:
        self.derivatives = derivatives
        super().__init__(params)

    def backpropagate(
        self, ext: Any, module: Any, g_inp: Any, g_out: Any, bpQuantities: Any
    ) -> Any:
        if isinstance(bpQuantities, list):
            return [self.backpropagate(ext, module, g_inp, g_out, mat) for mat in bpQuantities]
        subsampling = None if self.gives_forms else ext.get_subsampling()
        return self.derivatives.jac_t_mat_prod(
            module, g_inp, g_out, bpQuantities, subsampling=subsampling
        )
