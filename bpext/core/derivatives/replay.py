"""A module's derivatives by autograd, on a second run of its forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bpext.core.recording.binding import binding_of
from bpext.core.recording.replay import arguments_of, replaying


def replay(module: Any, parameter: str | None = None) -> tuple[Tensor, Tensor]:
    """Run the module again; return the input or parameter that is varied, and the output."""
    arguments = None
    if (binding := binding_of(module)) is not None:
        with binding.explaining("The random state"):
            arguments = arguments_of(binding.record)
    inputs = [module.input0]
    while hasattr(module, f"input{len(inputs)}"):
        inputs.append(getattr(module, f"input{len(inputs)}"))
    with torch.enable_grad(), replaying(module, arguments):
        if parameter is not None:
            return getattr(module, parameter), module.forward(*inputs)
        varied = inputs[0].detach().requires_grad_()
        return varied, module.forward(varied.clone(), *inputs[1:])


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
