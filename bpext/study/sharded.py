"""Merge results that are shaped like their parameters into shards, as FSDP does gradients."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bpext.core import torch_api
from bpext.core.recording.records import Tree
from bpext.extensions.merging import BulkRule
from bpext.study.ranks import Ranks
from bpext.study.tally import Results, Tally


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The sharded ones, also while FSDP has put others in their place."""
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
    for axis, placement in enumerate(like.placements):
        if placement.is_shard():
            distributed.all_reduce(total, group=mesh.get_group(axis))
    return float(total)


def fields_of(rules: Mapping[str, Any]) -> list[str]:
    """The attributes that are merged number by number."""
    bulk = {field: rule for field, rule in rules.items() if isinstance(rule, BulkRule)}
    return [field for field, rule in bulk.items() if rule.has_shortcuts() and not rule.grows]


def shardable(
    results: Results, rules: Mapping[str, Any], parameters: Mapping[str, Tensor]
) -> list[tuple[str, str]]:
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
    """This rank's part of each merged result, and all ranks' number of samples.

    Give it a few parameters at a time: each is whole for a moment.
    """
    total = ranks.merged(own, parameters)
    return {key: _part(x, parameters[key[1]]) for key, x in total.take().items()}, total.samples


def _part(whole: Tensor, parameter: Any) -> Tensor:
    mesh, part = parameter.device_mesh, whole
    for placement, count, index in zip(parameter.placements, mesh.shape, mesh.get_coordinate()):
        if placement.is_shard():
            size = -(-part.shape[placement.dim] // count)
            part = part[(slice(None),) * placement.dim + (slice(index * size, (index + 1) * size),)]
    part = part.clone()
    for name, note in vars(whole).items():  # Such as the mean behind a variance.
        vars(part)[name] = _part(note[0], parameter), torch_api.version_of(part)
    return part


def like_parameters(parts: Results, parameters: Mapping[str, Any]) -> Results:
    if not parts:
        return parts
    from torch.distributed.tensor import DTensor

    return {
        key: DTensor.from_local(
            x.detach().contiguous(), p.device_mesh, p.placements, shape=p.shape, stride=p.stride()
        )
        for key, x in parts.items()
        for p in [parameters[key[1]]]
    }


def in_buckets(parameters: Mapping[str, Tensor], most: int) -> Iterable[Collection[str]]:
    """The names of the sharded ones, up to about `most` bytes of them at a time."""
    buckets: list[set[str]] = []
    size = most
    for name, parameter in parameters.items():
        if is_sharded(parameter):
            if size >= most:
                buckets.append(set())
                size = 0
            buckets[-1].add(name)
            size += parameter.numel() * parameter.element_size()
    return buckets
