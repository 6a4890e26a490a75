"""The hooks and wrappers of modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

#: The attribute by which `Module.compile` reroutes a module's calls. Copies and pickles lack it.
CALL_ROUTE = "_compiled_call_impl"
#: The tables of the hooks for all modules.
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{name}")
    for name in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
)


def earlier_hooks_may_alter_output(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    first = next(iter(module._forward_hooks.values()))
    return first is not hook or bool(torch.nn.modules.module._global_forward_hooks)


def uses_batch_statistics(module: torch.nn.Module) -> bool:
    """Tell whether a module is a BatchNorm that uses the batch's statistics in its mode."""
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def without_wrappers(name: str) -> str:
    """Strip a parameter's name of what DDP, torch.compile and the checkpoint wrapper add."""
    wrappers = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
    parts = [part for part in name.split(".") if part not in wrappers]
    while len(parts) > 1 and parts[0] == "module":
        del parts[0]
    return ".".join(parts)


def add_forward_hooks(module: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Add two hooks that get keywords. `after` runs first, and also after an error.

    They have one key on every module. A compiled block is guarded on its hooks' keys, and with
    those of handles each block would be compiled anew.
    """
    key = -1
    module._forward_pre_hooks[key], module._forward_hooks[key] = before, after
    module._forward_hooks.move_to_end(key, last=False)
    module._forward_pre_hooks_with_kwargs[key] = module._forward_hooks_with_kwargs[key] = True
    module._forward_hooks_always_called[key] = True


def has_forward_hooks(module: Any, before: Callable[..., Any], after: Callable[..., Any]) -> bool:
    """Tell whether a module has both hooks, and gives them keywords."""
    first = map(module._forward_pre_hooks.get, module._forward_pre_hooks_with_kwargs)
    last = map(module._forward_hooks.get, module._forward_hooks_with_kwargs)
    return before in first and after in last


def remove_forward_hooks(module: torch.nn.Module, *hooks: Callable[..., Any]) -> None:
    """Remove hooks by identity, since their handles do not survive every way of copying."""
    tables: list[Any] = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks_with_kwargs,
        module._forward_hooks_always_called,
    ]
    keys = [key for table in tables[:2] for key, hook in table.items() if hook in hooks]
    for table in tables:
        for key in keys:
            table.pop(key, None)
