"""The blocks of a factored operator, each with a Kronecker product as its eigenbasis."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core.kernels.matmul import matmul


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
