"""Block-diagonal operators whose blocks have a Kronecker product as their eigenbasis."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.kernels.matmul import matmul
from bpext.errors import SolveError, UsageError
from bpext.operators.base import CurvatureOperator, Solver, split
from bpext.utils.arguments import not_negative

FORMAT, VERSION = "bpext.curvature_operator", 1


class Matrix(NamedTuple):
    """How a parameter is seen as [outputs, inputs].

    With `groups`, it is stored as [groups, inputs of one, outputs of one, taps], as are a
    transposed convolution's kernel and, with one group and one tap, a weight [in, out].
    """

    outputs: int
    groups: int = 0
    taps: int = 1

    def of(self, values: Tensor) -> Tensor:
        """View [K, *P] as [K, O, I]."""
        if self.groups:
            shape = len(values), self.groups, -1, self.outputs // self.groups, self.taps
            values = values.reshape(shape).transpose(2, 3)
        return values.reshape(len(values), self.outputs, -1)

    def write(self, matrices: Tensor, out: Tensor) -> None:
        """Copy [K, O, I] into [K, *P], as the inverse of `of`."""
        if self.groups:
            shape = len(out), self.groups, self.outputs // self.groups, -1, self.taps
            matrices = matrices.reshape(shape).transpose(2, 3)
        out.view(matrices.shape).copy_(matrices)


@dataclass
class Block:
    """The block of one parameter, or of a weight with its bias as one more input.

    A parameter without Kronecker structure is a matrix with one input.

    Attributes:
        factors: For the outputs and the inputs; a vector stands for a diagonal. `None` once the
            eigenvalues are no longer their products.
        bases: Their eigenvectors, in columns; `None` stands for the identity.
        values: The eigenvalues [O, I]. They and `bases` are found when first needed.
    """

    names: Sequence[str]
    matrix: Matrix
    factors: Sequence[Tensor] | None
    bases: Sequence[Tensor | None] = (None, None)
    values: Tensor | None = None

    def eigenvalues(self) -> Tensor:
        if self.values is None:
            assert self.factors is not None
            with torch.inference_mode(False):
                (left, right), self.bases = zip(*map(_eigh, self.factors))
                self.values = torch.outer(left, right)
        return self.values

    def trace(self) -> Tensor:
        if self.factors is None:
            return self.eigenvalues().sum()
        left, right = ((x if x.ndim == 1 else x.diagonal()).sum() for x in self.factors)
        return left * right

    def state(self) -> dict[str, object]:
        """Return the fields to save. An eigenbasis that follows from the factors is left out."""
        common = {"names": list(self.names), "matrix": list(self.matrix)}
        if self.factors is None:
            return {**common, "factors": None, "bases": list(self.bases), "values": self.values}
        return {**common, "factors": list(self.factors)}

    def rotated(self, matrices: Tensor) -> Tensor:
        """Express [K, O, I] in the eigenbasis."""
        return _between(self.bases[0], self.bases[1], matrices)

    def scaled(self, matrices: Tensor, scales: Tensor) -> Tensor:
        """Multiply by the matrix that has this eigenbasis, and `scales` as eigenvalues."""
        left, right = (x if x is None else x.T for x in self.bases)
        return _between(left, right, self.rotated(matrices.to(scales)) * scales)

    def multiply(self, matrices: Tensor) -> Tensor:
        if self.factors is None:
            return self.scaled(matrices, self.eigenvalues())
        left, right = self.factors
        return _between(left, right, matrices.to(left))


def _between(left: Tensor | None, right: Tensor | None, matrices: Tensor) -> Tensor:
    """Return left^T M right for each M."""
    if right is not None:
        matrices = matrices * right if right.ndim == 1 else matmul(matrices, right)
    if left is not None:
        matrices = matrices * left[:, None] if left.ndim == 1 else matmul(matrices.mT, left).mT
    return matrices


def _eigh(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    if factor.ndim == 1:
        return factor, None
    # In float32, LAPACK can fail on the many equal eigenvalues of a factor with dead units.
    with suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(factor)
        if vectors.isfinite().all():
            return values.clamp(min=0), vectors
    values, vectors = torch.linalg.eigh(factor.cpu().double())
    return values.clamp(min=0).to(factor), vectors.to(factor)


class Factored(CurvatureOperator):
    """The kinds "diag_ggn", "kfac" and "ekfac". They hold no reference to the model or the data."""

    def __init__(
        self,
        kind: str,
        shapes: Mapping[str, tuple[int, ...]],
        dtype: torch.dtype,
        device: torch.device,
        blocks: Sequence[Block],
    ) -> None:
        super().__init__(kind, shapes, dtype, device)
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

    def _solve(self, rows: Tensor, damping: float, solver: Solver) -> Tensor:
        self._require_regular(damping)
        return self._by_block(rows, lambda b, x: b.scaled(x, 1 / (b.eigenvalues() + damping)))

    def _require_regular(self, damping: float) -> None:
        if damping >= torch.finfo(self.dtype).tiny:
            return
        for block in self.blocks:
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

    def logdet(self, damping: float | Tensor = 0.0) -> Tensor:
        self._require_regular(not_negative(damping, "damping must be"))
        shift = torch.as_tensor(damping, dtype=self.dtype).reshape(())
        values = [block.eigenvalues() for block in self.blocks]
        return self._total([(x + shift.to(x.device)).log().sum() for x in values])

    def _total(self, terms: Sequence[Tensor]) -> Tensor:
        return torch.stack([term.to(self.device, self.dtype) for term in terms]).sum()

    def save(self, file: Any) -> None:
        blocks = [block.state() for block in self.blocks]
        content = {"kind": self.kind, "shapes": self.shapes, "blocks": blocks}
        torch.save({"format": FORMAT, "version": VERSION} | content, file)


def load_operator(file: Any, map_location: Any = None) -> CurvatureOperator:
    """Read what `CurvatureOperator.save` wrote, with `weights_only=True`. It needs no model.

    Args:
        file: A path or an open file.
        map_location: As for `torch.load`.
    """
    state = torch.load(file, map_location, weights_only=True)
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
    traces = [block.trace() for block in blocks]
    dtype = max((x.dtype for x in traces), key=lambda dtype: dtype.itemsize)
    return Factored(state["kind"], state["shapes"], dtype, traces[0].device, blocks)
