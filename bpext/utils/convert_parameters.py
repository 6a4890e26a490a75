"""Between a flat vector and one tensor for each parameter."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor


def vector_to_parameter_list(vec: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Cut `vec` into detached views that are shaped like the parameters."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vec must be a tensor, not {type(vec).__name__}.")
    shapes = [parameter.shape for parameter in parameters]
    sizes = [shape.numel() for shape in shapes]
    if vec.shape != (sum(sizes),):
        raise ValueError(f"vec must have the shape [{sum(sizes)}], but has {list(vec.shape)}.")
    return [piece.view(shape) for piece, shape in zip(vec.detach().split(sizes), shapes)]
