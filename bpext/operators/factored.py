"""Block-diagonal operators whose blocks have a Kronecker product as their eigenbasis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.forms import Form
from bpext.errors import SolveError, UsageError, listed
from bpext.operators import files
from bpext.operators.base import CurvatureOperator, Damping, Shapes, Solver, split
from bpext.operators.blocks import Block, Matrix
from bpext.operators.eigenbasis import quadratic_forms
from bpext.operators.jacobians import Forward, Jacobian
from bpext.utils.arguments import not_negative, positive_integer

FORMAT, VERSION = "bpext.curvature_operator", 1


class Factored(CurvatureOperator):
    """The kinds "diag_ggn", "kfac" and "ekfac". They hold no reference to the model or the data."""

    def __init__(self, kind: str, shapes: Shapes, blocks: list[Block]) -> None:
        traces = [block.trace() for block in blocks]
        dtype = functools.reduce(torch.promote_types, (trace.dtype for trace in traces))
        super().__init__(kind, shapes, dtype, traces[0].device)
        self.blocks = blocks

    def _by_block(self, rows: Tensor, function: Callable[[Block, Tensor], Tensor]) -> Tensor:
        result = torch.empty_like(rows)
        given, found = split(rows, self.shapes), split(result, self.shapes)
        with torch_api.without_autocast():
            for block in self.blocks:
                weight, *bias = block.names
                matrices = block.matrix.of(given[weight])
                if bias:
                    matrices = torch.cat([matrices, given[bias[0]][..., None]], 2)
                matrices = function(block, matrices)
                if bias:
                    found[bias[0]].copy_(matrices[..., -1])
                block.matrix.write(matrices[..., :-1] if bias else matrices, found[weight])
        return result

    def _multiply(self, rows: Tensor) -> Tensor:
        return self._by_block(rows, Block.multiply)

    def _solve(self, rows: Tensor, damping: Damping, solver: Solver) -> Tensor:
        return self._power(rows, damping, -1)

    def _power(self, rows: Tensor, damping: Damping, exponent: float) -> Tensor:
        shifts = self._shifts(damping)
        return self._by_block(rows, lambda b, x: b.scaled(x, self._damped(b, shifts) ** exponent))

    def _damped(self, block: Block, shifts: Mapping[str, Any]) -> Tensor:
        values = block.eigenvalues()
        shift = torch.as_tensor(shifts[block.names[0]], dtype=values.dtype, device=values.device)
        return values + shift.reshape(())

    def _shifts(self, damping: Damping) -> Mapping[str, Any]:
        """Return each parameter's damping, once it is known to make its block regular."""
        shifts = damping if isinstance(damping, Mapping) else dict.fromkeys(self.shapes, damping)
        if odd := sorted(shifts.keys() ^ self.shapes.keys()):
            raise UsageError(
                "damping must have a value for each trainable parameter, by its name, and no "
                f"other. Missing or unknown: {listed(odd)}."
            )
        for block in self.blocks:
            first, *others = (not_negative(shifts[name], "damping must be") for name in block.names)
            if others and others != [first]:
                raise UsageError(
                    f"'{block.names[0]}' and '{block.names[1]}' share a block, and so need one "
                    "damping. Build the operator with joint_bias=False to give each its own."
                )
            if first < torch.finfo(self.dtype).tiny:
                self._require_regular(block)
        return shifts

    def _require_regular(self, block: Block) -> None:
        values = block.eigenvalues()
        # A diagonal is exact, while a decomposition gives noise in place of zeros.
        side = max((len(basis) for basis in block.bases if basis is not None), default=0)
        if values.min() <= side**0.5 * torch.finfo(values.dtype).eps * values.max():
            raise SolveError(
                f"The block of '{block.names[0]}' is singular: its eigenvalues run from "
                f"{values.min():.3g} to {values.max():.3g}. Pass a positive damping."
            )

    def trace(self) -> Tensor:
        return self._total([block.trace() for block in self.blocks])

    def logdet(self, damping: Damping = 0.0) -> Tensor:
        shifts = self._shifts(damping)
        return self._total([self._damped(block, shifts).log().sum() for block in self.blocks])

    @torch.no_grad()
    def sample(
        self, count: int, damping: Damping = 0.0, *, generator: torch.Generator | None = None
    ) -> Tensor:
        shape = positive_integer(count, "count must be"), self.shape[0]
        device = self.device if generator is None else generator.device
        noise = torch.randn(shape, generator=generator, dtype=self.dtype, device=device)
        return self._power(noise.to(self.device), damping, -0.5).T

    @torch.inference_mode(False)
    def predictive_variance(
        self, model: nn.Module, x: Any, damping: Damping = 0.0, *, forward: Forward = None
    ) -> Tensor:
        jacobian, inverse = Jacobian(model, x, forward), self.inverse_forms(damping)
        self.require_parameters(jacobian.problem.shapes)
        parts: dict[str, list[Tensor]] = {name: [] for name in inverse}
        sizes = jacobian.read(lambda name, form: parts[name].append(inverse[name](form)), inverse)
        total = torch.zeros(sizes, dtype=self.dtype, device=jacobian.outputs.device)
        for own in filter(None, parts.values()):
            total += torch.cat(own).to(total)
        return total.T.contiguous()

    def inverse_forms(self, damping: Damping) -> dict[str, Callable[[Form], Tensor]]:
        """By each block's first parameter, return what gives g^T (block + damping)^-1 g, [V, N]."""
        shifts = self._shifts(damping)
        with torch.no_grad():
            return {
                block.names[0]: functools.partial(
                    quadratic_forms, block, scales=1 / self._damped(block, shifts)
                )
                for block in self.blocks
            }

    def _total(self, terms: Sequence[Tensor]) -> Tensor:
        return torch.stack([term.to(self.device, self.dtype) for term in terms]).sum()

    def save(self, file: Any) -> None:
        blocks = [block.state() for block in self.blocks]
        content = {"kind": self.kind, "shapes": self.shapes, "blocks": blocks}
        files.write({"format": FORMAT, "version": VERSION} | content, file)


def load_operator(file: Any, map_location: Any = None) -> CurvatureOperator:
    """Read what `CurvatureOperator.save` wrote, with `weights_only=True`. It needs no model.

    Args:
        file: A path or an open file.
        map_location: As for `torch.load`.
    """
    state = files.read(file, map_location)
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise UsageError(f"{file!r} holds no curvature operator. Write one with `operator.save`.")
    if state.get("version") != VERSION:
        raise UsageError(
            f"{file!r} has version {state.get('version')} of the format, and this bpext reads "
            f"version {VERSION}. Upgrade bpext, or build the operator anew."
        )
    blocks = [Block(**one | {"matrix": Matrix(*one["matrix"])}) for one in state["blocks"]]
    covered = sorted(name for block in blocks for name in block.names)
    if covered != sorted(name for name, shape in state["shapes"].items() if math.prod(shape)):
        raise UsageError(f"{file!r} is damaged: its blocks do not match its parameters.")
    return Factored(state["kind"], state["shapes"], blocks)
