"""Exchange results between processes, so that all end with the same result or with an error."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from bpext.errors import BpextError, UsageError
from bpext.study.tally import Results, Tally


class Ranks:
    """The members of a process group. `None` stands for this process alone."""

    def __init__(self, group: distributed.ProcessGroup | None) -> None:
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

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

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
            packed = {key: _to_bytes(result) for key, result in own.take().items()}
        total = Tally(own.rules)
        # One rank at a time, so that memory does not grow with their number. All ranks merge the
        # same data here, so they fail alike or not at all.
        for rank in range(self.size):
            message: list[Any] = [packed, own.samples] if rank == self.rank else [None, None]
            distributed.broadcast_object_list(message, group=self.group, group_src=rank)
            total.add(_from_bytes(message[0], parameters), message[1])
        return total


def _to_bytes(result: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(result, buffer)
    return buffer.getvalue()


def _from_bytes(
    packed: Mapping[tuple[str, str], bytes], parameters: Mapping[str, Tensor]
) -> Results:
    # A result may be any object. Like torch's object collectives, this trusts the other ranks.
    return {
        (field, name): torch.load(io.BytesIO(data), parameters[name].device, weights_only=False)
        for (field, name), data in packed.items()
    }
