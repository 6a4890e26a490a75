"""Base classes of the extensions that need nothing but the gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn

from bpext.extensions.backprop_extension import FAIL_WARN, BackpropExtension
from bpext.extensions.module_extension import ModuleExtension


class FirstOrderBackpropExtension(BackpropExtension):
    """An extension whose rules read `g_out`, and pass nothing on."""

    def __init__(
        self,
        savefield: str,
        module_exts: Mapping[type[nn.Module], ModuleExtension],
        fail_mode: str = FAIL_WARN,
        subsampling: Sequence[int] | None = None,
    ) -> None:
        super().__init__(savefield, module_exts, fail_mode, subsampling)

    def expects_backpropagation_quantities(self) -> bool:
        return False


class FirstOrderModuleExtension(ModuleExtension):
    """A rule of a first-order extension. Its `bpQuantities` is `None`."""
