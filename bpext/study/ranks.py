"""Exchange results between processes, so that all end with the same result or with an error.

Everything travels through tensor collectives. Results stay on their device if the group serves it.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from bpext.core.torch_api import local_part
from bpext.errors import BpextError, UsageError
from bpext.extensions.merging import BulkRule, MergeRule
from bpext.study.parcels import Outline, split
from bpext.study.tally import Key, Results, Tally

#: Tensors share a collective up to this many bytes.
BUCKET_BYTES = 2**25
K = TypeVar("K")


class Ranks:
    """The members of a process group. `None` stands for this process alone."""

    def __init__(self, group: distributed.ProcessGroup | None, model: nn.Module) -> None:
        if group is not None and not (
            distributed.is_available() and isinstance(group, distributed.ProcessGroup)
        ):
            raise UsageError(
                "group must be a process group that this rank belongs to, such as "
                f"torch.distributed.group.WORLD, not {group!r}."
            )
        self.group = group
        self.rank = 0 if group is None else distributed.get_rank(group)
        self.size = 1 if group is None else distributed.get_world_size(group)
        backends = "cpu" if group is None else distributed.get_backend_config(group)
        # Without `set_device`, the current card of every rank would be the first.
        devices = (local_part(parameter).device for parameter in model.parameters())
        self._card = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
        self._served = [backend.split(":")[0] for backend in backends.split(",")]

    def _carrier(self, device: torch.device) -> torch.device:
        """Choose the device for a collective. NCCL, for one, takes no tensor from the CPU."""
        if device.type in self._served:
            return device
        return self._card if self._card.type in self._served else torch.device(self._served[0])

    def gather(self, value: Any) -> list[Any]:
        """Collect every rank's `value` in their order. `all_gather_object` would need NumPy."""
        if self.size == 1:
            return [value]
        own = bytearray(pickle.dumps(value))
        longest = max(map(int, self._all_gather(torch.tensor([len(own)]))))
        values, received = [], bytearray(longest)
        for one in self._all_gather(torch.frombuffer(own.ljust(longest), dtype=torch.uint8)):
            torch.frombuffer(received, dtype=torch.uint8).copy_(one)
            values.append(pickle.loads(received))
        return values

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        own = own.to(self._carrier(own.device))
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(everyone, own, self.group)
        return everyone

    def add_up(self, tensors: list[Tensor]) -> list[Tensor]:
        """Add up each dense tensor over all ranks. Those given are left as they are."""
        sums = list(tensors)
        for bucket in buckets(enumerate(tensors)):
            flat = torch.cat([tensor.detach().reshape(-1) for tensor in bucket.values()])
            flat = flat.to(self._carrier(flat.device))
            distributed.all_reduce(flat, group=self.group)
            totals = flat.split([tensor.numel() for tensor in bucket.values()])
            for (place, like), total in zip(bucket.items(), totals):
                sums[place] = total.view(like.shape).to(like.device, copy=len(bucket) > 1)
        return sums

    def _broadcast(self, tensors: list[Tensor], rank: int) -> None:
        """Fill the others' blanks. As bytes, any dtype can travel."""
        for bucket in buckets(enumerate(tensors)):
            parts = [_flat(tensor).view(torch.uint8) for tensor in bucket.values()]
            flat = torch.cat(parts).to(self._carrier(parts[0].device))
            distributed.broadcast(flat, group=self.group, group_src=rank)
            if rank != self.rank:
                for part, data in zip(parts, flat.split(list(map(len, parts)))):
                    part.copy_(data)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Fail on every rank if the block fails on one. The others would wait for it for ever."""
        try:
            yield
        except BaseException as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise BpextError(f"Nothing was merged, because rank {rank} failed with {failure}")

    def require_same(self, what: str, value: Any) -> None:
        """Raise on every rank unless all have the same `value`."""
        values = self.gather(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise UsageError(
                    f"The {what} differ between rank 0 and rank {rank}. Make the same call on "
                    "every rank."
                )

    def merged(self, own: Tally, parameters: Mapping[str, Tensor]) -> Tally:
        """Merge all ranks' tallies in rank order, which gives every rank the very same numbers."""
        if self.size == 1:
            return own
        with self.together():
            results = own.take()
            parcels = {key: split(result) for key, result in results.items()}
        listed = {key: outline for key, (outline, _) in parcels.items()}
        counts, outlines = zip(*self.gather((own.samples, listed)))
        if any(counts):  # Results of no samples count only if there are no others.
            outlines = tuple(one if count else {} for count, one in zip(counts, outlines))
        # From here on all ranks see the same, so they fail alike or not at all.
        likes = {key: outline for one in outlines for key, outline in one.items()}
        summed = {k: None for k in likes if _can_add_up(own.rules[k[0]], k, outlines, counts)}
        parcels = {key: parcels[key] for key in outlines[self.rank] if key not in summed}
        merged: Results = {}
        for field, rule in sorted(own.rules.items()):
            keys = [key for key in summed if key[0] == field]
            for key in set(keys) - outlines[self.rank].keys():
                like = likes[key].blanks(parameters[key[1]].device)[0]
                results[key] = rule.absent(like, own.samples)
            if keys and isinstance(rule, BulkRule):
                parts = [results.pop(key) for key in keys]
                merged.update(zip(keys, rule.over_ranks(parts, counts, self.rank, self.add_up)))
        rest = Tally(own.rules)
        # One rank at a time, so that memory does not grow with their number.
        for rank, other in enumerate(outlines):
            wanted = {key: outline for key, outline in other.items() if key not in merged}
            rest.add(self._received(wanted, parcels, rank, parameters), counts[rank])
        total = Tally(own.rules)
        total.add(merged | rest.take(), sum(counts))
        return total

    def _home(self, parameter: Tensor) -> torch.device:
        """Return the card for results that were on one. FSDP may keep the parameter on the CPU."""
        if not parameter.is_cpu or not torch.accelerator.is_available():
            return parameter.device
        return torch.device(torch.accelerator.current_accelerator() or "cpu")

    def _received(
        self,
        outlines: Mapping[Key, Outline],
        own: Mapping[Key, tuple[Outline, list[Tensor]]],
        rank: int,
        parameters: Mapping[str, Tensor],
    ) -> Results:
        if rank == self.rank:
            tensors = {key: own[key][1] for key in outlines}
        else:
            tensors = {key: x.blanks(self._home(parameters[key[1]])) for key, x in outlines.items()}
        self._broadcast([tensor for parts in tensors.values() for tensor in parts], rank)
        return {key: outline.filled(tensors[key]) for key, outline in outlines.items()}


def _can_add_up(
    rule: MergeRule, key: Key, outlines: Sequence[Mapping[Key, Outline]], counts: Sequence[int]
) -> bool:
    """Tell whether the results are float tensors of one shape, but for an axis of samples."""
    if not (isinstance(rule, BulkRule) and rule.has_shortcuts()):
        return False
    kinds = set()
    for outline, count in ((one[key], n) for one, n in zip(outlines, counts) if key in one):
        if not outline.is_tensor:
            return False
        dtype, is_cpu, (*shape,) = outline.tensors[0]
        if (axis := getattr(rule, "axis", None)) is not None and shape.pop(axis) != count:
            return False
        kinds.add((dtype, is_cpu, *shape))
    return len(kinds) == 1 and kinds.pop()[0] in (torch.float32, torch.float64)


def _flat(tensor: Tensor) -> Tensor:
    """Flatten with a stride of 1, which a contiguous tensor of one number need not have."""
    return tensor.contiguous().as_strided([tensor.numel()], [1])


def buckets(tensors: Iterable[tuple[K, Tensor]]) -> Iterator[dict[K, Tensor]]:
    """Group the tensors that can share a collective, each under its key."""
    filling: dict[tuple[torch.dtype, torch.device], tuple[dict[K, Tensor], int]] = {}
    for key, tensor in tensors:
        bucket, size = filling.pop(kind := (tensor.dtype, tensor.device), ({}, 0))
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
        bucket[key] = tensor
        filling[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())
