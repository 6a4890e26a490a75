"""A backend for laplace-torch that takes frozen parameters. It needs the extra `laplace`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bpext.context import backpack
from bpext.core.curvature.kronecker import mean_of
from bpext.core.forms.statistics import dense
from bpext.errors import UnsupportedError, UsageError
from bpext.extensions import KFAC, KFLR, BackpropExtension, DiagGGNExact, DiagGGNMC
from bpext.instrument import temporarily_extended
from bpext.operators.jacobians import Jacobian

try:
    from laplace.curvature import GGNInterface
    from laplace.utils import Kron
except ImportError as error:
    raise ImportError(
        "This backend needs laplace-torch. Install it with `pip install bpext[laplace]`."
    ) from error

__all__ = ["BpextGGN"]


class BpextGGN(GGNInterface):
    """The Gauss-Newton matrix of any model: pass it as `Laplace(..., backend=BpextGGN)`.

    With `backend_kwargs={"stochastic": True}`, diagonals and factors come from sampled columns.
    """

    def jacobians(self, x: Any, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """Return the Jacobians [N, C, P] of the outputs [N, C], and those."""
        if enable_backprop:
            return super().jacobians(x, enable_backprop)
        jacobian = Jacobian(self.model, x, lambda model, x: model(x))
        blocks, sizes = jacobian.forms()
        parts = [
            torch.cat(
                [dense(form).reshape(form.columns, form.samples, -1) for form in blocks[name]]
            )
            if name in blocks
            else parameter.new_zeros(*sizes, parameter.numel())
            for name, parameter in jacobian.problem.parameters.items()
        ]
        found, outputs = torch.cat(parts, 2).transpose(0, 1), jacobian.outputs
        found = found if self.subnetwork_indices is None else found[..., self.subnetwork_indices]
        return found.reshape(*outputs.shape, -1).to(outputs.dtype), outputs

    def diag(self, x: Any, y: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Return a batch's loss, and the diagonal [P]."""
        extension = DiagGGNMC(self.num_samples) if self.stochastic else DiagGGNExact()
        loss, results = self._results(x, y, extension)
        pairs = zip(self.params, results)
        diagonal = torch.cat([(p.detach() * 0 if x is None else x).flatten() for p, x in pairs])
        if self.subnetwork_indices is not None:
            diagonal = diagonal[self.subnetwork_indices]
        return loss, self.factor * diagonal

    def kron(self, x: Any, y: Tensor, N: int, **options: Any) -> tuple[Tensor, Kron]:
        """Return a batch's loss, and its part of the factors for `N` samples."""
        approximation = options.get("kfac_approx", "expand")
        extension = (
            KFAC(self.num_samples, approximation) if self.stochastic else KFLR(approximation)
        )
        loss, results = self._results(x, y, extension)
        blocks = []
        for (name, parameter), factors in zip(self.params_dict.items(), results):
            shape = parameter.shape
            sides = (
                [len(parameter), math.prod(shape[1:])] if len(shape) > 1 else [parameter.numel()]
            )
            factors = factors or [parameter.new_zeros(side, side) for side in sides]
            if list(map(len, factors)) != sides:
                raise UnsupportedError(
                    f"'{name}' has no Kronecker factors of the sizes {sides}, which laplace-torch "
                    'expects. Freeze it, or use hessian_structure="diag".'
                )
            # Both factors are added over the batches, and one of them is a mean.
            scales = [self.factor if mean_of(x) is None else len(y) / N for x in factors]
            blocks.append([x.to_dense() * scale for x, scale in zip(factors, scales)])
        return loss, Kron(blocks)

    def _results(self, x: Any, y: Tensor, extension: BackpropExtension) -> tuple[Tensor, list[Any]]:
        with torch.enable_grad(), temporarily_extended(self.model):
            outputs = self.model(x)
            if not y.is_floating_point():
                outputs, y = outputs.reshape(-1, outputs.shape[-1]), y.flatten()
            elif outputs.shape != y.shape:
                raise UsageError(f"The targets {list(y.shape)} need the outputs' shape.")
            loss = self.lossfunc(outputs, y)
            with backpack(extension):
                torch.autograd.grad(loss, self.params, allow_unused=True)
        results = [vars(parameter).pop(extension.savefield, None) for parameter in self.params]
        return self.factor * loss.detach(), results
