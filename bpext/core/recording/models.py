"""The extended models that a graph passes through, and the names of their parts."""

from __future__ import annotations

import functools

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from bpext import hooks
from bpext.core import torch_api
from bpext.core.graph.operations import Graph, Operation, Output
from bpext.core.recording.calls import Origin
from bpext.errors import UnsupportedError, UsageError, listed


class Models:
    """What a graph contains of extended models.

    Attributes:
        roots: The extended models that were called, wholly or in part.
        parameters: All their parameters, whether or not they take part.
        names: The name of each trainable one in the graph, by its leaf.
        origins: The outermost calls of modules with such parameters, and their reached outputs.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        origins: dict[Origin, dict[int, Output]] = {}
        for call, outputs in graph.calls.items():
            if call.origin is not None and call.origin.module() is not None:
                origins.setdefault(call.origin, {}).update(outputs if call.outermost else {})
        called = {
            module: origin.declared for origin in origins if (module := origin.module()) is not None
        }
        self.roots = _roots(called)
        self.parameters: list[nn.Parameter] = []
        self.names: dict[Operation, str] = {}
        for root in self.roots:
            for name, parameter in root.named_parameters():
                self.parameters.append(parameter)
                leaf = graph.leaves.get(id(parameter))
                if leaf is not None and parameter.requires_grad:
                    self.names.setdefault(leaf, name)
        weighted = {m for m in called if any(id(p) in graph.leaves for p in m.parameters())}
        self.origins = {o: outputs for o, outputs in origins.items() if o.module() in weighted}

    @functools.cached_property
    def module_names(self) -> dict[nn.Module, str]:
        return {module: name for root in self.roots[::-1] for name, module in root.named_modules()}

    def describe(self, module: nn.Module) -> str:
        """Name a module for a message."""
        name, kind = self.module_names.get(module), type(module).__name__
        return f"'{name}' ({kind})" if name else kind

    def locate(self, op: Operation) -> str:
        """Name an operation for a message, with the module that ran it."""
        call = self.graph.enclosing_call(op)
        return op.label if call is None else f"{op.label} in {self.describe(call.module)}"

    def refuse_unsupported(self) -> None:
        """Raise for set-ups in which the results could not be right."""
        if self.graph.disabled:
            raise UsageError(
                f"The forward pass of {listed(self.graph.disabled)} ran under `disable()`, so "
                "nothing was recorded for the extensions. Run it outside `disable()`, or call "
                "`backward` outside the `backpack` block."
            )
        for op in self.graph.order:
            if op.kind == "Function":
                _refuse_function(torch_api.function_of(op.node))
            elif op.kind.startswith("Nested"):
                raise UnsupportedError(
                    f"{self.locate(op)} works on a nested tensor, whose samples cannot be "
                    "followed. Pad the batch and mask it, or use a PackedSequence."
                )
        for call in self.graph.calls:
            if getattr(call.module, "_is_replica", False):
                raise UnsupportedError(_PARALLEL.format("DataParallel"))
        for root in self.roots:
            if any(base.__name__ == "FSDPModule" for base in type(root).__mro__):
                raise UnsupportedError(_PARALLEL.format("FSDP"))
        for leaf, name in self.names.items():
            assert leaf.leaf is not None
            if hasattr(leaf.leaf, "_is_flat_param") or hasattr(leaf.leaf, "device_mesh"):
                raise UnsupportedError(f"'{name}' is sharded. " + _PARALLEL.format("FSDP"))
            if leaf.leaf.is_complex() or leaf.leaf.layout is not torch.strided:
                raise UnsupportedError(
                    f"'{name}' is complex or sparse, and bpext handles dense real parameters. "
                    "Store it as one (see torch.view_as_real), or freeze it."
                )


_PARALLEL = (
    "{} replaces the parameters during the forward pass, so results would not reach yours. "
    "Use DistributedDataParallel."
)


def _refuse_function(function: type) -> None:
    """Some of torch's own functions hide a graph, or communicate, in their backward step."""
    if function is CheckpointFunction:
        raise UnsupportedError(REENTRANT)
    home = function.__module__
    if home.startswith("torch._functorch._aot_autograd"):
        raise UnsupportedError(
            "torch.compile has fused part of this graph into one node, which hides the samples. "
            'Run the forward pass under `torch.compiler.set_stance("force_eager")` in the steps '
            "that use `backpack`, or call the model that is not compiled."
        )
    if home.startswith("torch.distributed.fsdp"):
        raise UnsupportedError(_PARALLEL.format("FSDP"))
    if home == "torch.nn.parallel._functions" and function.__name__ == "Broadcast":
        raise UnsupportedError(_PARALLEL.format("DataParallel"))
    if home == "torch.nn.modules._functions" and function.__name__ == "SyncBatchNorm":
        raise UnsupportedError(
            "SyncBatchNorm in training mode mixes the samples of all ranks. Call `.eval()` on it, "
            "or use BatchNorm or GroupNorm."
        )


REENTRANT = (
    "Reentrant checkpointing runs a backward pass inside the backward pass, whose parameters "
    "cannot be seen beforehand. Pass use_reentrant=False to `checkpoint`."
)


def _roots(called: dict[nn.Module, bool]) -> list[nn.Module]:
    """Each called module, or the extended model that it is a part of; outer models first."""
    roots = dict.fromkeys(module for module, declared in called.items() if declared)
    parts = {module for module, declared in called.items() if not declared}
    for candidate in list(hooks.roots) if parts else ():
        if inside := parts.intersection(candidate.modules()):
            roots = {candidate: None} | roots
            parts -= inside
    return [*roots, *(module for module in called if module in parts)]
