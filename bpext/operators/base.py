"""What all curvature operators have in common."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core.engine import dispatch
from bpext.errors import UnsupportedError, UsageError, listed
from bpext.utils.arguments import not_negative

#: One number, or one for each parameter by its name.
Damping = float | Tensor | Mapping[str, float | Tensor]
Shapes = Mapping[str, tuple[int, ...]]


class Solver(NamedTuple):
    """The keywords of `CurvatureOperator.solve`."""

    tolerance: float | None
    max_iterations: int
    preconditioner: CurvatureOperator | str | None


class CurvatureOperator(ABC):
    """A symmetric matrix [P, P] over the trainable parameters, from `curvature_operator`.

    `operator @ v` takes [P] or [P, K] in the order of `parameters_to_vector`, and returns the
    shape, device and dtype of `v`. The result is differentiable in `v`, and the matrix is a
    constant.

    Attributes:
        kind: As given to `curvature_operator`.
        shapes: The parameters' shapes by name, in the order of the vectors.
        shape: (P, P).
        dtype: The dtype of its arithmetic: the parameters', and at least float32.
        device: The device of the first parameter.
    """

    def __init__(self, kind: str, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self.kind, self.shapes, self.dtype, self.device = kind, dict(shapes), dtype, device
        size = sum(map(math.prod, shapes.values()))
        self.shape = size, size

    def __repr__(self) -> str:
        return f"CurvatureOperator({self.kind!r}, {self.shape}, {self.dtype}, {self.device})"

    def __matmul__(self, v: Tensor) -> Tensor:
        return self._applied(self._multiply, v)

    def solve(
        self,
        v: Tensor,
        damping: Damping = 0.0,
        *,
        tolerance: float | None = None,
        max_iterations: int = 1000,
        preconditioner: CurvatureOperator | str | None = "ekfac",
    ) -> Tensor:
        """Apply the inverse of (operator + damping * I) to [P] or [P, K].

        The diagonal and factored kinds do so exactly, and ignore the keywords. The others run
        conjugate gradients, which read the data once in each iteration.

        Args:
            v: The right-hand sides.
            damping: A number that is not negative. The diagonal and factored kinds also take a
                dict by parameter name, with one value for the parameters that share a block.
            tolerance: The largest residual, relative to each column of `v`. By default it is 1e-10
                in float64, 1e-5 in float32 and 1e-2 in half precision; where rounding allows no
                better, up to the square root of that passes.
            max_iterations: How many products may be taken.
            preconditioner: A diagonal or factored operator, `None`, or "ekfac" for one that is
                built in the first solve, if the model and the loss have one.

        Raises:
            SolveError: The matrix is singular or indefinite, or the iteration did not converge.
        """
        if not isinstance(damping, Mapping):
            damping = not_negative(damping, "damping must be")
        solver = Solver(tolerance, max_iterations, preconditioner)
        return self._applied(lambda rows: self._solve(rows, damping, solver), v)

    def to_scipy(self) -> Any:
        """Return a `scipy.sparse.linalg.LinearOperator`, for `eigsh` and the like."""
        import numpy
        from scipy.sparse.linalg import LinearOperator

        def multiply(v: Any) -> Any:
            if numpy.iscomplexobj(v):
                return multiply(v.real) + 1j * multiply(v.imag)
            return (self @ torch.from_numpy(numpy.array(v, dtype=dtype))).numpy()

        dtype = numpy.float64 if self.dtype is torch.float64 else numpy.float32
        products = dict.fromkeys(("matvec", "rmatvec", "matmat", "rmatmat"), multiply)
        return LinearOperator(self.shape, dtype=dtype, **products)

    def trace(self) -> Tensor:
        """Return the sum of the eigenvalues, for the diagonal and factored kinds."""
        raise self._matrix_free("has no trace at hand")

    def logdet(self, damping: Damping = 0.0) -> Tensor:
        """Return log det(operator + damping * I) for those kinds, differentiable in `damping`."""
        raise self._matrix_free("has no determinant at hand")

    def sample(
        self, count: int, damping: Damping = 0.0, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw [P, count] from N(0, (operator + damping * I)^-1), for those kinds."""
        raise self._matrix_free("has no square root at hand")

    def predictive_variance(
        self, model: nn.Module, x: Any, damping: Damping = 0.0, *, forward: Any = None
    ) -> Tensor:
        """Return j^T (operator + damping * I)^-1 j for the gradient j of each output, [N, C].

        It is for the diagonal and factored kinds. `model`, `x` and `forward` are as for
        `empirical_ntk`.
        """
        raise self._matrix_free("would need a solve for each output")

    def require_parameters(self, shapes: Shapes) -> None:
        """Raise unless these are the parameters that the operator was made for."""
        ours, theirs = list(self.shapes.items()), list(shapes.items())
        if ours != theirs:
            odd = sorted({name for name, _ in set(ours) ^ set(theirs)}) or ["their order"]
            raise UsageError(
                f"The operator was made for other trainable parameters than the model's, which "
                f"differ in {listed(odd)}. Freeze the same ones, or make a new operator."
            )

    def save(self, file: Any) -> None:
        """Write a diagonal or factored operator to a path or a file, for `load_operator`."""
        raise self._matrix_free("cannot be saved")

    def _matrix_free(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f'A "{self.kind}" operator only multiplies, by running the model, and so {what}. Use '
            'the kind "diag_ggn", "kfac" or "ekfac", or estimate from products with `to_scipy()`.'
        )

    @abstractmethod
    def _multiply(self, rows: Tensor) -> Tensor:
        """Multiply by each row of [K, P], into fresh memory."""

    @abstractmethod
    def _solve(self, rows: Tensor, damping: Damping, solver: Solver) -> Tensor: ...

    def _applied(self, function: Callable[[Tensor], Tensor], v: Tensor) -> Tensor:
        size = self.shape[0]
        if not isinstance(v, Tensor) or v.is_complex():
            given = v.dtype if isinstance(v, Tensor) else type(v).__name__
            raise TypeError(
                f"The operator takes a real tensor, not {given}. Flatten a list with "
                "`parameters_to_vector`, and use `to_scipy()` for NumPy's arrays."
            )
        if v.ndim not in (1, 2) or len(v) != size:
            raise UsageError(
                f"The operator takes the shape [{size}] or [{size}, K], not {list(v.shape)}. Its "
                "rows are the parameters that require grad, as `parameters_to_vector` orders them."
            )
        return _Symmetric.apply(v, functools.partial(self._on_columns, function))

    def _on_columns(self, function: Callable[[Tensor], Tensor], v: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            rows = (v.T if v.ndim == 2 else v[None]).detach().to(self.device, self.dtype)
            rows = rows.clone() if rows.is_inference() else rows
            found = function(rows.contiguous()) if rows.numel() else rows
            dtype = v.dtype if v.is_floating_point() else self.dtype
            return (found.T if v.ndim == 2 else found[0]).to(v.device, dtype)


class _Symmetric(torch.autograd.Function):
    """The product with a symmetric matrix, which is its own derivative."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.multiply = multiply
        return multiply(v)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        def multiply(v: Tensor) -> Tensor:
            return dispatch.as_outermost(lambda: ctx.multiply(v), v.device)

        return _Symmetric.apply(grad, multiply), None


def split(rows: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """Split [K, P] into views [K, *shape], by the parameters' names."""
    parts = rows.split([math.prod(shape) for shape in shapes.values()], 1)
    return {name: x.view(len(rows), *shape) for (name, shape), x in zip(shapes.items(), parts)}
