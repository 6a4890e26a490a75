"""Follow the samples through an index, whose values only the running program knows.

The owners of the rows are then a tensor of the program. Where two samples could meet in a row, it
also computes whether they have, and the pass raises if so.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bpext.core.compiled import uses
from bpext.core.compiled.gradients import Call, Gradient, Sampled, Summed
from bpext.core.watch.rules import Mixed, NoRule


class Indexing:
    """The rules for indices in one walk.

    Attributes:
        checks: Scalars that are true if no row has had two owners.
    """

    def __init__(self, samples: Any) -> None:
        self.samples = samples
        self.checks: list[Tensor] = []

    def _require_same(self, first: Tensor, second: Tensor) -> None:
        self.checks.append(((first == second) | (first < 0) | (second < 0)).all())

    def agreed(self, first: Sampled, second: Sampled) -> Sampled:
        """Return the layout of a result that has both."""
        if first.axis != second.axis:
            raise Mixed
        if first.owners is None and second.owners is None and first.outer != second.outer:
            raise Mixed
        if first.owners is second.owners:
            return first
        ours, theirs = first.owner_tensor(self.samples), second.owner_tensor(self.samples)
        self._require_same(ours, theirs)
        if first.owners is None or second.owners is None:
            return first if first.owners is None else second
        return Sampled(first.value, first.axis, owners=torch.maximum(ours, theirs))

    def reshaped(self, x: Sampled, out: Tensor) -> Sampled:
        """Follow a reshape, unless it spreads the samples over several axes."""
        before, rows = math.prod(x.value.shape[: x.axis]), x.value.shape[x.axis]
        if x.owners is not None:
            for axis, size in enumerate(out.shape):
                if math.prod(out.shape[:axis]) == before and size == rows:
                    return x.moved(out, axis)
            if rows % self.samples != 0:
                raise NoRule("an index that leaves the samples with different numbers of rows")
            # Scattered rows are taken to be back in order, as those of experts come to be.
            x = self.agreed(Sampled(x.value, x.axis), x)
        before *= x.outer
        for axis, size in enumerate(out.shape):
            if size % (before * self.samples) == 0:
                return Sampled(out, axis, before)
            if before % size != 0:
                break
            before //= size
        raise NoRule

    def _taken(self, x: Sampled, index: Tensor, out: Tensor) -> Sampled:
        """Follow `x[index]`, for a vector that points into the samples' axis."""
        return Sampled(out, x.axis, owners=x.owner_tensor(self.samples)[index])

    def _put(
        self, given: dict[str, Any], x: Sampled, out: Tensor, is_table: bool
    ) -> Gradient | None:
        """Follow `x` into the tensor that `index_put` writes it to, if its rows are indexed."""
        indices, base = list(given["indices"]), given["self"]
        used = [axis for axis, index in enumerate(indices) if index is not None]
        if x is not given["values"] or any(indices[axis].dtype is torch.bool for axis in used):
            return None
        rank = max(indices[axis].ndim for axis in used)
        start = used[0] if used[-1] - used[0] < len(used) else 0
        is_whole = x.value.ndim == out.ndim - len(used) + rank
        if is_whole and x.axis < start:  # As in the derivative of upsampling.
            return x.moved(out, x.axis)
        if not is_whole or not start <= x.axis < start + rank:
            return None
        if is_table and not isinstance(base, Gradient):
            return self._into_table(x, indices, used, out, given.get("accumulate", False))
        # Of several indices, the first is taken to name the rows, as in `hidden[rows, last]`.
        axis, sizes = used[0], x.value.shape[start : start + rank]
        owners = x.owner_tensor(self.samples).reshape(-1, *[1] * (start + rank - x.axis - 1))
        rows, sent = (one.expand(sizes).reshape(-1) for one in (indices[axis], owners))
        rows = rows.long() % out.shape[axis]
        arrived = sent.new_full([out.shape[axis]], -1).scatter_reduce(0, rows, sent, "amax")
        self._require_same(arrived[rows], sent)
        return Sampled(out, axis, owners=arrived)

    def _into_table(
        self, x: Sampled, indices: list[Any], used: list[int], out: Tensor, adds: bool
    ) -> Summed:
        if not adds or used != list(range(len(used))):
            raise NoRule
        rows: Any = sum(
            indices[axis] % out.shape[axis] * math.prod(out.shape[axis + 1 : len(used)])
            for axis in used
        )
        table = out.reshape(-1, *out.shape[len(used) :])
        flat = uses.of_lookup(x, rows, table, self.samples)
        return Summed(out, lambda: [use.viewed("reshaped", out.shape) for use in flat.uses])

    def follow(self, call: Call, x: Sampled, is_table: bool) -> Gradient | None:
        """Apply the rule for an operation with an index, unless the samples lie on another axis."""
        name, given, out = call.name, call.schema.named(call.args, call.kwargs), call.out
        if name == "index_select" and given["dim"] % out.ndim == x.axis:
            return self._taken(x, given["index"], out)
        if name in ("index", "unsafe_index"):
            *skipped, index = given["indices"]
            is_vector = index.ndim == 1 and index.dtype is not torch.bool
            if is_vector and len(skipped) == x.axis and all(one is None for one in skipped):
                return self._taken(x, index, out)
        if name == "unsafe_masked_index_put_accumulate" and x is given["values"]:
            x = x.moved(torch.where(given["mask"], x.value, 0), x.axis)
            return self._put(given | {"values": x, "accumulate": True}, x, out, is_table)
        if name in ("index_put", "unsafe_index_put"):
            return self._put(given, x, out, is_table)
        return None
