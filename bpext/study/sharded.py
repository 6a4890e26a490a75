"""Merge results that are shaped like their parameters into shards, as FSDP does gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bpext.core import torch_api
from bpext.core.recording.records import Tree
from bpext.extensions.merging import BulkRule, MergeRule
from bpext.study.ranks import Ranks
from bpext.study.tally import Key, Results, Tally


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Name the parameters: the sharded ones, also while FSDP has put others in their place."""
    named = dict(model.named_parameters())
    groups = torch_api.shard_groups(Tree([model]).modules)
    owners: Any = {id(x): twins[0] for one in groups for twins in one.parameters() for x in twins}
    return {name: owners.get(id(p), p) for name, p in named.items()} if owners else named


def is_sharded(tensor: Any) -> bool:
    return torch_api.local_part(tensor) is not tensor


def ranks_holding(tensor: Any) -> int:
    return tensor.device_mesh.size() if is_sharded(tensor) else 1


def sum_over_shards(value: float, like: Any) -> float:
    """Add up a number over the ranks that hold the different shards of `like`."""
    if not is_sharded(like):
        return value
    mesh = like.device_mesh
    total = torch.tensor(value, dtype=torch.float64, device=mesh.device_type)
    for axis, layouts in enumerate(like.placements):
        if layouts.is_shard():
            distributed.all_reduce(total, group=mesh.get_group(axis))
    return float(total)


def fields_of(rules: Mapping[str, MergeRule]) -> list[str]:
    """List the attributes that are merged number by number."""
    bulk = {field: rule for field, rule in rules.items() if isinstance(rule, BulkRule)}
    return [field for field, rule in bulk.items() if rule.has_shortcuts() and not rule.grows]


def shardable(
    results: Results, rules: Mapping[str, MergeRule], parameters: Mapping[str, Tensor]
) -> list[Key]:
    """List the results that are shaped like a sharded parameter, and merged number by number."""
    fields = fields_of(rules)
    return [
        (field, name)
        for (field, name), x in results.items()
        if field in fields and is_sharded(parameter := parameters[name])
        if type(x) is Tensor and not x.is_sparse and x.shape == parameter.shape
    ]


def merged_shards(
    ranks: Ranks, own: Tally, parameters: Mapping[str, Tensor]
) -> tuple[Results, int]:
    """Merge over the ranks. Return this rank's part of each result, and the number of samples.

    Give it a few parameters at a time: each is whole for a moment.
    """
    total = ranks.merged(own, parameters)
    return {key: _part(x, parameters[key[1]]) for key, x in total.take().items()}, total.samples


def _part(whole: Tensor, parameter: Any) -> Tensor:
    mesh, part = parameter.device_mesh, whole
    for layouts, count, index in zip(parameter.placements, mesh.shape, mesh.get_coordinate()):
        if layouts.is_shard():
            size = -(-part.shape[layouts.dim] // count)
            part = part[(slice(None),) * layouts.dim + (slice(index * size, (index + 1) * size),)]
    part = part.clone()
    for name, note in vars(whole).items():  # Such as the mean behind a variance.
        vars(part)[name] = _part(note[0], parameter), torch_api.version_of(part)
    return part


def like_parameters(parts: Results, parameters: Mapping[str, Any]) -> Results:
    """Make each rank's part a `DTensor` that is sharded like its parameter."""
    return {key: _as_shard(part, parameters[key[1]]) for key, part in parts.items()}


def _as_shard(part: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import DTensor  # Slow to import, and not in every build.

    local, mesh = part.detach().contiguous(), like.device_mesh
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())
