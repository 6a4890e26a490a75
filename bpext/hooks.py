"""The forward hooks of an extended module.

A pickled model refers to these two functions by name and holds the attributes
`_bpext_batch_dim`, `_bpext_root` and `_backpack_extend`. All five names must stay as they are, and
so must `BlockProduct`, which stands in a pickle for a matrix product.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_compiling

from bpext.core.recording import recorder
from bpext.core.torch_api import inside_func_transform, is_jit_tracing


def before_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (
        not is_compiling()
        and is_grad_enabled()
        and not (inside_func_transform() or is_jit_tracing())
    ):
        recorder.enter(module, args, kwargs, sys._getframe(1))


def after_forward(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> None:
    if not is_compiling() and is_grad_enabled() and not inside_func_transform():
        recorder.leave(module, args, kwargs, output, after_forward)
