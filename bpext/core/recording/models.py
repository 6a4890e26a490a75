"""The extended models that a graph passes through, and the names of their parts."""

from __future__ import annotations

from collections import Counter

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from bpext.core import torch_api
from bpext.core.graph.operations import Operation
from bpext.core.recording.calls import CallGraph, ModelCall, Output
from bpext.errors import UnsupportedError


class Models:
    """What a graph contains of extended models.

    Attributes:
        names: The name of each trainable parameter in the graph, by its leaf.
        model_calls: The outermost calls of modules with such parameters, and their reached outputs.
        call_counts: How many of those each module has made, by its `id`.
    """

    def __init__(self, graph: CallGraph) -> None:
        self.graph = graph
        survey = graph.survey
        self.names: dict[Operation, str] = {}
        for root in survey.roots:
            for name, parameter in root.named_parameters():
                leaf = graph.leaf_of(parameter)
                if leaf is not None and parameter.requires_grad:
                    self.names.setdefault(leaf, name)
        called = {model_call.module for model_call in graph.model_calls}
        weighted = {m for m in called if any(map(graph.leaf_of, m.parameters()))}
        self.model_calls: dict[ModelCall, dict[int, Output]] = {
            model_call: {} for model_call in graph.model_calls if model_call.module in weighted
        }
        self.call_counts = Counter(id(model_call.module) for model_call in self.model_calls)
        for call, outputs in graph.calls.items():
            if (
                call.outermost
                and call.model_call is not None
                and call.model_call in self.model_calls
            ):
                self.model_calls[call.model_call].update(outputs)

    @property
    def roots(self) -> list[nn.Module]:
        """The extended models that were called, wholly or in part."""
        return self.graph.survey.roots

    @property
    def parameters(self) -> list[nn.Parameter]:
        """All their parameters, whether or not they take part."""
        return self.graph.survey.parameters

    @property
    def module_names(self) -> dict[nn.Module, str]:
        return self.graph.survey.module_names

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
                raise UnsupportedError(_REPLICAS)
        if any(hasattr(x, "_is_flat_param") for x in self.graph.scan.leaves.values()):
            raise UnsupportedError(_FLAT_SHARDS)
        if torch_api.overlooks_shards(self.graph.survey.modules):
            raise torch_api.version_error("the parameters of `fully_shard` cannot be found")
        for leaf, name in self.names.items():
            if hasattr(leaf.leaf, "device_mesh"):
                raise UnsupportedError(f"'{name}' is a DTensor in the forward pass. " + _SPLIT)
            if leaf.leaf.is_complex() or leaf.leaf.layout is not torch.strided:
                raise UnsupportedError(
                    f"'{name}' is complex or sparse, and bpext handles dense real parameters. "
                    "Store it as one (see torch.view_as_real), or freeze it."
                )


_REPLICAS = (
    "DataParallel replaces the parameters during the forward pass, so results would not reach "
    "yours. Use DistributedDataParallel."
)
_FLAT_SHARDS = (
    "FullyShardedDataParallel (FSDP1) flattens the parameters into one, so results would not reach "
    "yours. Use `fully_shard` (FSDP2) or DistributedDataParallel."
)
_SPLIT = (
    "Tensor parallelism spreads one sample's computation over several ranks, which bpext cannot "
    "follow. Shard with `fully_shard` alone, or use DistributedDataParallel."
)


def refuse_shards(model: nn.Module, caller: str) -> None:
    """Raise for a sharded model, in what runs it and takes gradients with `autograd.grad`."""
    if any(type(part).__name__ == "FullyShardedDataParallel" for part in model.modules()):
        raise UnsupportedError(_FLAT_SHARDS)
    if torch_api.shard_groups(model.modules()):
        raise UnsupportedError(
            f"{caller} takes gradients with `autograd.grad`, which cannot reach the parameters of "
            "FSDP (`fully_shard`). Call it before sharding, or call `backward` yourself, inside "
            "`backpack` or an Accumulator."
        )


def _refuse_function(function: type) -> None:
    """Raise for those of torch's own Functions whose backward hides a graph or communicates."""
    if function is CheckpointFunction:
        raise UnsupportedError(REENTRANT)
    home = function.__module__
    if home.startswith(("torch.distributed.tensor", "torch.distributed._tensor")):
        raise UnsupportedError(_SPLIT)
    if home == "torch.nn.parallel._functions" and function.__name__ == "Broadcast":
        raise UnsupportedError(_REPLICAS)
    if home == "torch.nn.modules._functions" and function.__name__ == "SyncBatchNorm":
        raise UnsupportedError(
            "SyncBatchNorm in training mode mixes the samples of all ranks. Call `.eval()` on it, "
            "or use BatchNorm or GroupNorm."
        )


REENTRANT = (
    "Reentrant checkpointing runs a backward pass inside the backward pass, whose parameters "
    "cannot be seen beforehand. Pass use_reentrant=False to `checkpoint`."
)
