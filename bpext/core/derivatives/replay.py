"""A stock layer's derivatives by autograd, on the layer's function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bpext.core.recording import holding
from bpext.core.recording.binding import binding_of


def replay(module: Any, parameter: str | None = None) -> tuple[Tensor, Tensor]:
    """Apply a stock layer's function. Returns the varied input or parameter, and the output."""
    if not holding.is_repeatable(module):
        raise NotImplementedError(
            f"The derivative object of {type(module).__name__} lacks the product that was asked "
            "for, and bpext does not run a module's `forward` again to find it. Define the "
            "product's method, whose name starts with an underscore."
        )
    inputs: dict[int | str, Any] = {0: module.input0}
    while hasattr(module, f"input{len(inputs)}"):
        inputs[len(inputs)] = getattr(module, f"input{len(inputs)}")
    if parameter is None:
        inputs[0] = inputs[0].detach().requires_grad_()
    binding = binding_of(module)
    with torch.enable_grad():
        output = holding.by_its_function(module, inputs, binding.record if binding else None)
    return inputs[0] if parameter is None else getattr(module, parameter), output


def pulled(varied: Tensor, output: Tensor, mat: Tensor) -> Tensor:
    """The columns of `mat`, multiplied by the transposed Jacobian of `output`."""
    columns = [
        torch.autograd.grad(output, varied, column, retain_graph=True, materialize_grads=True)
        for column in mat
    ]
    return torch.stack([column for (column,) in columns])


def pushed(varied: Tensor, output: Tensor, mat: Tensor) -> Tensor:
    """The columns of `mat`, multiplied by the Jacobian of `output`."""
    with torch.enable_grad():
        dummy = torch.zeros_like(output, requires_grad=True)
        (grad,) = torch.autograd.grad(output, varied, dummy, create_graph=True)
    return pulled(dummy, grad, mat)
