"""Split a value into its tensors, and an outline of the rest that JSON can hold."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "Size": torch.Size}


class Outline(NamedTuple):
    """All of a value but the numbers in its tensors.

    Attributes:
        structure: The value, with its tensors' places standing in for them.
        tensors: For each, the name of its dtype, whether it is on the CPU, and its shape.
    """

    structure: Any
    tensors: list[Any]

    def blanks(self, device: torch.device) -> list[Tensor]:
        return [
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if is_cpu else device)
            for dtype, is_cpu, shape in self.tensors
        ]

    def filled(self, tensors: Sequence[Tensor], device: torch.device) -> Any:
        return _joined(self.structure, tensors, device)


def split(value: Any) -> tuple[Outline, list[Tensor]]:
    tensors: list[Tensor] = []
    structure = _structure(value, tensors)
    described = [[str(x.dtype).split(".")[1], x.is_cpu, list(x.shape)] for x in tensors]
    return Outline(structure, described), tensors


def _structure(value: Any, tensors: list[Tensor]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, *[_structure(item, tensors) for item in value]]
    if kind is dict:
        return ["dict", *[_structure(item, tensors) for item in value.items()]]
    if kind is Tensor and value.is_sparse:
        value = value.detach().coalesce()
        return ["sparse", _structure([value.indices(), value.values(), value.shape], tensors)]
    if kind is Tensor and value.layout is torch.strided and not value.is_nested:
        tensors.append(value.detach())
        # Merge rules keep notes on their tensors.
        return ["tensor", len(tensors) - 1, _structure(vars(value), tensors)]
    torch.save(value, file := io.BytesIO())
    tensors.append(torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8))
    return ["object", len(tensors) - 1]


def _joined(structure: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    if not isinstance(structure, list):
        return structure
    kind, *parts = structure
    parts = [_joined(part, tensors, device) for part in parts]
    if kind == "tensor":
        vars(tensors[parts[0]]).update(parts[1])
        return tensors[parts[0]]
    if kind == "sparse":
        indices, values, shape = parts[0]
        return torch.sparse_coo_tensor(
            indices, values, shape, check_invariants=False, is_coalesced=True
        )
    if kind == "object":
        # Like torch's object collectives, this trusts the other ranks.
        return torch.load(io.BytesIO(as_bytes(tensors[parts[0]])), device, weights_only=False)
    return dict(parts) if kind == "dict" else _SEQUENCES[kind](parts)


def as_bytes(tensor: Tensor) -> bytes:
    """Those of a vector of uint8, without NumPy."""
    data = bytearray(len(tensor))
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)
