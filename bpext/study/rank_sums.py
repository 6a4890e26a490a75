"""Merge the sums of the samples' gradients over ranks, for the noise scale."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from bpext.extensions.firstorder.sample_sums import (
    UNEVEN_PENALTY,
    SampleSums,
    gradient_norms,
    norms_of,
)
from bpext.extensions.merging import scaled
from bpext.study import sharded
from bpext.study.ranks import Ranks


def sums_over_ranks(
    ranks: Ranks, sums: SampleSums, parameters: Mapping[str, Tensor], weight: float
) -> SampleSums:
    """Merge the ranks' sums into those of the sum of `weight` times each rank's loss."""
    if ranks.size == 1:
        return sums.times(weight)
    apart = {id(p): p for p in parameters.values() if id(p) in sums.apart}
    whole = {id(p): p for p in parameters.values() if not sharded.is_sharded(p)}
    whole = {key: p for key, p in whole.items() if key not in apart}
    norms = _in_order(sums.norms, whole)
    names = [name for name, p in parameters.items() if id(p) in apart]
    obstacles, weights, all_names, all_norms = zip(
        *ranks.gather((sums.find_obstacle(), weight, names, norms))
    )
    if any(obstacles) or any(other != names for other in all_names):
        return SampleSums(obstacle=next(filter(None, obstacles), UNEVEN_PENALTY))
    if len(set(weights)) > 1:
        return SampleSums(obstacle="The ranks' weights differ. Merge with the default `weight`.")
    own = {key: sums.apart[key].expand(p.shape) for key, p in apart.items()}
    # Equal norms show that DDP has averaged the gradients. Otherwise they are added up here.
    if not all(_are_close(other, all_norms[0]) for other in all_norms):
        now = _in_order(gradient_norms(whole.values()), whole)
        if not all(ranks.gather(_are_close(now, norms))):
            return SampleSums(obstacle="`.grad` was changed before the ranks' results were merged.")
        own |= {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in whole.items()}
    totals = ranks.add_up([scaled(total.to_dense(), weight) for total in own.values()])
    averaged = SampleSums(sums.norms).times(weight * ranks.size)
    return SampleSums(averaged.norms, norms_of(dict(zip(own, totals))))


def _in_order(norms: Mapping[int, Tensor], keys: Mapping[int, Tensor]) -> list[float]:
    """Bring the norms to the host in one wait, with 0 for a parameter without a gradient."""
    like = next(iter(norms.values()), torch.zeros(()))
    zero = torch.zeros_like(like)
    return torch.stack([zero, *(norms.get(key, zero).to(like) for key in keys)]).tolist()


def _are_close(first: list[float], second: list[float]) -> bool:
    ours, theirs = torch.tensor([first, second], dtype=torch.float64, device="cpu")
    return torch.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)
