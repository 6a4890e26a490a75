"""The forward hooks of an extended module.

A pickled model refers to these two functions by name and holds the attributes
`_bpext_batch_dim`, `_bpext_root` and `_backpack_extend`. All five names must stay as they are, and
so must `BlockProduct`, which stands in a pickle for a matrix product.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch import nn

from bpext.core import torch_api
from bpext.core.recording import recorder

#: The modules that `extend` was given. A copy joins when it is first called.
roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _is_recording() -> bool:
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() and not torch_api.inside_func_transform()


def before_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_recording() and not torch.jit.is_tracing():
        if "_bpext_root" in module.__dict__:
            roots.add(module)
        recorder.enter(module, args, kwargs, sys._getframe(1))


def after_forward(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> None:
    if _is_recording():
        unaltered = not torch_api.earlier_hooks_may_alter_output(module, after_forward)
        recorder.leave(module, args, kwargs, output, unaltered)
