"""The groups and parameters of FSDP2."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from bpext.core.torch_api.hooks import as_own_hooks
from bpext.core.torch_api.nodes import Node, function_of, is_python_function
from bpext.core.torch_api.saved import lenders, owners


def owner_of(leaf: Tensor) -> Tensor:
    owner: Tensor = owners.get(leaf, leaf) if lenders else leaf
    return owner


def local_part(tensor: Any) -> Any:
    """Return this rank's numbers of a `DTensor`, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def class_of(module: torch.nn.Module) -> Any:
    """Return a module's class, and not the subclass that `fully_shard` gives it."""
    kind = type(module)
    return kind.__bases__[-1] if hasattr(kind, "_get_fsdp_state") else kind


def is_shard_marker(node: Node) -> bool:
    """Tell whether a Python function's node is the one at which FSDP ends a group's turn."""
    return function_of(node).__name__ == "RegisterPostBackwardFunction"


class ShardGroup:
    """Parameters that FSDP gathers, frees and reduces together."""

    def __init__(self, state: Any, group: Any) -> None:
        self.state, self.group, self.device = state, group, group.device

    @property
    def is_whole(self) -> bool:
        """One that has never run, or is only replicated, has nothing to fetch either."""
        is_split = hasattr(self.group.mesh_info, "shard_process_group")
        return self.group.is_unsharded or not (is_split and self.parameters())

    @property
    def ranks(self) -> Any:
        return self.group.mesh_info.shard_process_group

    def parameters(self) -> list[list[Tensor]]:
        """List each used parameter with its unsharded twin, and any less sharded one."""
        names = "sharded_param", "_unsharded_param", "_sharded_post_forward_param"
        found = ([getattr(one, name, None) for name in names] for one in self.group.fsdp_params)
        return [[x for x in twins if x is not None] for twins in found if twins[1] is not None]

    def held_gradients(self) -> list[Tensor]:
        """List the gradients of passes that have not been reduced yet."""
        found = [x.unsharded_accumulated_grad for x in self.group.fsdp_params]
        return [x for x in (*found, *(x[1].grad for x in self.parameters())) if x is not None]

    def divisor(self) -> float | None:
        """Return what the ranks' sum of gradients is divided by, if not by their number."""
        is_new = hasattr(self.group, "gradient_divide_factor")
        name = "gradient_divide_factor" if is_new else "reduce_scatter_divide_factor"
        factor: float | None = getattr(self.group, name)
        return factor

    def gather(self) -> None:
        self.group.unshard()
        self.group.wait_for_unshard()

    def reshard(self) -> None:
        self.group._to_sharded()

    def reduce_if_late(self) -> None:
        if self.group._training_state.name == "POST_BACKWARD":
            self.group.post_backward()


def shard_groups(modules: Iterable[Any], nodes: Iterable[Node] = ()) -> list[ShardGroup]:
    """List the groups of each sharded model that owns one of the modules or nodes, in order."""
    registry = sys.modules.get("torch.distributed._composable_state")
    if not (mapping := getattr(registry, "_module_state_mapping", None)):
        return []
    modules = set(modules)
    states = dict.fromkeys(x() if isinstance(x, weakref.ref) else x for x in mapping.values())
    found = [
        ShardGroup(state, group)
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None)
        or filter(None, [getattr(state, "_fsdp_param_group", None)])
    ]
    marked = {getattr(node, "param_group", None) for node in filter(is_python_function, nodes)}
    contexts = {
        one.state._state_ctx
        for one in found
        if one.group in marked
        or any(x._module_info.module in modules for x in one.group.fsdp_params)
    }
    for state in [state for context in contexts for state in context.all_states]:
        if "_register_pre_backward_hook" not in vars(state):
            state._register_pre_backward_hook = as_own_hooks()(state._register_pre_backward_hook)
    return [one for one in found if one.state._state_ctx in contexts]


def overlooks_shards(called: Iterable[Any]) -> bool:
    """Tell whether sharded modules have run, and yet no parameter of theirs is found gathered."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    sharded = [x for x in called if isinstance(x, kind) and list(x.parameters())]
    groups = shard_groups(part for module in sharded for part in module.modules())
    return bool(sharded) and not any(group.parameters() for group in groups)


@contextmanager
def without_resharding(groups: Sequence[ShardGroup]) -> Iterator[None]:
    """Let gathered modules run once more, and leave no trace of that in FSDP's schedule."""
    holders = {x for one in groups for x in (one.group, one.state._state_ctx, one.state._comm_ctx)}
    holders.update(*(one.state._state_ctx.all_states for one in groups))
    with ExitStack() as stack:
        for notes in [holder.__dict__ for holder in holders]:
            stack.callback(notes.update, dict(notes))
            for value in [x for x in notes.values() if type(x) in (list, set)]:
                stack.callback(value.__init__, value.copy())
        for one in groups:
            one.group.post_forward_mesh_info = None
        yield
