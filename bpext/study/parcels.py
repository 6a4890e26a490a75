"""Split a value into its tensors, which travel between ranks on their device, and the rest."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Outline(NamedTuple):
    """All of a value but the numbers in its tensors.

    Attributes:
        pickled: The value, with its tensors' places standing in for them.
        tensors: For each, its dtype, whether it is on the CPU, and its shape.
        is_tensor: The value is itself the first of them.
    """

    pickled: bytes
    tensors: list[tuple[torch.dtype, bool, torch.Size]]
    is_tensor: bool

    def blanks(self, device: torch.device) -> list[Tensor]:
        """Allocate the tensors that are to receive the numbers."""
        return [
            torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else device)
            for dtype, is_cpu, shape in self.tensors
        ]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        """Rebuild the value. Like torch's object collectives, this trusts the other ranks."""

        class Joiner(pickle.Unpickler):
            def persistent_load(self, reference: tuple[int, dict[str, Any]]) -> Tensor:
                place, notes = reference
                vars(tensors[place]).update(notes)
                return tensors[place]

        return Joiner(io.BytesIO(self.pickled)).load()


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> tuple[int, dict[str, Any]] | None:
        if not _is_dense(value):
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1, vars(value)  # Merge rules keep notes on their tensors.

    def reducer_override(self, value: object) -> Any:
        if type(value) is not Tensor or not value.is_sparse:
            return NotImplemented
        value = value.detach().coalesce()
        join = functools.partial(torch.sparse_coo_tensor, check_invariants=False, is_coalesced=True)
        return join, (value.indices(), value.values(), value.shape)


def split(value: object) -> tuple[Outline, list[Tensor]]:
    """Take the dense tensors out of a value, however they are nested in it."""
    splitter = _Splitter(file := io.BytesIO())
    splitter.dump(value)
    described = [(x.dtype, x.is_cpu, x.shape) for x in splitter.tensors]
    return Outline(file.getvalue(), described, _is_dense(value)), splitter.tensors


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested
