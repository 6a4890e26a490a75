"""Numbers from the host, kept on their device. A copy would wait for it, and cannot be captured."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

#: A CUDA graph reads these for as long as it is replayed.
_captured: dict[int, Tensor] = {}


def constant(
    values: Iterable[float], device: torch.device, dtype: torch.dtype = torch.long
) -> Tensor:
    """Return a vector that other steps share, so it must not be changed."""
    tensor = _on_device(tuple(values), device, dtype)
    if is_capturing(tensor.device):
        _captured[id(tensor)] = tensor
    return tensor


def is_capturing(device: torch.device) -> bool:
    """Tell whether the device's work is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=64)
def _on_device(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
