"""Know which item of the user's data each score belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from bpext.errors import UsageError
from bpext.operators.problem import SHUFFLED, Problem
from bpext.study.ranks import Ranks

_SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def _parts(holder: Any, names: tuple[str, ...]) -> list[Any]:
    """List what lies behind these attributes, at any depth."""
    inner = [getattr(holder, name, None) for name in names]
    return [one for x in inner if x is not None for one in (x, *_parts(x, names))]


def _shuffles(sampler: Any) -> bool:
    if isinstance(sampler, data.DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, _SHUFFLING):
        return True
    if type(sampler) in (data.SequentialSampler, data.BatchSampler):
        return False
    if not hasattr(sampler, "__len__"):  # That of a stream has no end.
        return False
    # Scores may take a single reading, so any other sampler has to repeat itself now.
    with torch.random.fork_rng(devices=[]):
        return repr(list(sampler)) != repr(list(sampler))


def _inside_bars(batches: Any) -> Any:
    return [batches, *_parts(batches, ("iterable",))][-1]


def _streams(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), data.IterableDataset)


def require_repeated_order(problem: Problem) -> None:
    """After a reading, try batches whose order no sampler states, such as a stream or a wrapper."""
    loader = _inside_bars(problem.batches)
    is_by_sampler = isinstance(loader, data.DataLoader) and not _streams(loader)
    is_known = is_by_sampler or type(loader) in (list, tuple) or isinstance(loader, Iterator)
    with problem.ranks.together():
        if not is_known and problem.starts_otherwise():
            raise UsageError(SHUFFLED)


def stated_places(batches: Any, ranks: Ranks | None) -> Tensor | None:
    """Return the indices that a DistributedSampler gives this rank. Raise for an unknown order."""
    loader = _inside_bars(batches)
    held = [x for x in getattr(loader, "__dict__", {}).values() if isinstance(x, data.DataLoader)]
    if len(held) == 1 and not isinstance(loader, data.DataLoader):
        (loader,) = held
    # A loader's iterator keeps the sampler under the last of these names.
    samplers = _parts(loader, ("sampler", "batch_sampler", "_index_sampler"))
    has_workers = getattr(loader, "num_workers", 0) > 1
    if (has_workers and not getattr(loader, "in_order", True)) or any(map(_shuffles, samplers)):
        raise UsageError(SHUFFLED)
    if has_workers and _streams(loader):
        raise UsageError(
            "Workers take turns with their parts of a stream, so the samples come in another order "
            "than the stream's. Pass num_workers=1, or a data set that can be indexed."
        )
    if any(getattr(x, "num_processes", 1) > 1 for x in samplers):
        raise UsageError(
            "Accelerate deals this loader's batches out to the ranks, and repeats some samples. "
            "Give each rank a plain DataLoader of a `Subset` of consecutive samples in its place."
        )
    shared = [x for x in samplers if isinstance(x, data.DistributedSampler)]
    if not shared or shared[0].num_replicas == 1:
        return None
    sampler: Any = shared[0]
    if ranks is None or ranks.size != sampler.num_replicas:
        raise UsageError(
            "A DistributedSampler gives each rank a part of the samples. Use it for the training "
            "set alone, and pass its process group as `group`."
        )
    if sampler.total_size != len(sampler.dataset) or getattr(loader, "drop_last", False):
        raise UsageError(
            "This loader repeats or drops samples, to give all ranks as many. Give each rank a "
            "`Subset` of consecutive samples in its place."
        )
    return torch.tensor(list(sampler))


def among_all(own: Tensor, count: int, stated: Tensor | None, ranks: Ranks) -> Tensor:
    """Turn indices among this rank's `count` samples into those among all ranks' samples."""
    counts = ranks.gather(count)
    with ranks.together():
        if stated is not None and len(stated) != count:
            raise UsageError(
                f"The sampler has given {len(stated)} items, but there are {count} samples."
            )
    return own + sum(counts[: ranks.rank]) if stated is None else stated[own]
