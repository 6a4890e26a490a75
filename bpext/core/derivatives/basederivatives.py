"""Multiply by the Jacobians and Hessians of one type of module.

A derivative object holds no tensors, and reads `module.input0` and `module.output`. In every
product `mat` has a leading axis V of columns, which may be left out; the result then lacks it too.
A subclass implements the methods whose names start with an underscore. Autograd supplies a
transposed Jacobian that it leaves out, and for a stock layer the other products too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.forms import Dense, Form
from bpext.core.recording import holding
from bpext.core.recording.binding import argument_keys, binding_of
from bpext.errors import RuleError, warn
from bpext.utils.overriding import overrides
from bpext.utils.subsampling import spread, subsample

Grads = Sequence[Any]
Subsampling = Sequence[int] | None


def _with_columns(
    product: Callable[[Tensor], Tensor], mat: Tensor, given: Sequence[int], result: Sequence[int]
) -> Tensor:
    """Apply `product`, with or without the axis of columns, and check both shapes."""
    vector = mat.ndim == len(given)
    columns = mat[None] if vector else mat
    if tuple(columns.shape[1:]) != tuple(given):
        raise RuleError(f"Expected a `mat` of shape [V, *{list(given)}], got {list(mat.shape)}.")
    found = product(columns)
    if tuple(found.shape) != (len(columns), *result):
        raise RuleError(
            f"A derivative object returned shape {list(found.shape)}, where "
            f"{[len(columns), *result]} is right. Keep the axis of columns first, then the samples."
        )
    return found[0] if vector else found


def _reduced(shape: Sequence[int], subsampling: Subsampling) -> tuple[int, ...]:
    return tuple(shape) if subsampling is None else (len(subsampling), *shape[1:])


def _output_shape(module: Any, g_out: Grads | None) -> Sequence[int]:
    """Find the output's shape. `module.output` is the last resort, since it may be gone."""
    binding = binding_of(module)
    if g_out and g_out[0] is not None:
        return tuple(g_out[0].shape)
    if binding is not None and binding.output_shape is not None:
        return binding.output_shape
    return tuple(module.output.shape)


def _applied(module: Any, parameter: str | None = None) -> tuple[Tensor, Tensor]:
    """Apply a stock layer's function. Returns the varied input or parameter, and the output."""
    if not holding.is_repeatable(module):
        raise NotImplementedError(
            f"The derivative object of {type(module).__name__} lacks the product that was asked "
            "for, and bpext does not run a module's `forward` again to find it. Define the "
            "product's method, whose name starts with an underscore."
        )
    binding = binding_of(module)
    record = None if binding is None else binding.record
    keys: list[int | str] = argument_keys(record) if record else [0]
    while record is None and hasattr(module, f"input{len(keys)}"):
        keys.append(len(keys))
    values = {key: getattr(module, f"input{index}") for index, key in enumerate(keys)}
    varied = getattr(module, parameter or "input0").detach().requires_grad_()
    if parameter is None:
        values[keys[0]] = varied
    attributes = {parameter: varied} if parameter else {}
    with torch.enable_grad():
        return varied, holding.by_its_function(module, values, record, **attributes)


def _pulled(varied: Tensor, output: Tensor, mat: Tensor) -> Tensor:
    """Multiply the columns of `mat` by the transposed Jacobian of `output`."""
    columns = [
        torch.autograd.grad(output, varied, column, retain_graph=True, materialize_grads=True)
        for column in mat
    ]
    return torch.stack([column for (column,) in columns])


def _pushed(varied: Tensor, output: Tensor, mat: Tensor) -> Tensor:
    """Multiply the columns of `mat` by the Jacobian of `output`."""
    with torch.enable_grad():
        dummy = torch.zeros_like(output, requires_grad=True)
        (grad,) = torch.autograd.grad(output, varied, dummy, create_graph=True)
    return _pulled(dummy, grad, mat)


class BaseDerivatives:
    """Differentiates a module's output with respect to its first input."""

    def jac_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        """Multiply by the Jacobian: [V, N, *in] to [V, N, *out]."""
        shapes = module.input0.shape, _output_shape(module, g_out)
        return _with_columns(lambda m: self._jac_mat_prod(module, g_inp, g_out, m), mat, *shapes)

    def _jac_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        return _pushed(*_applied(module), mat)

    def jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        """Multiply by the transposed Jacobian: [V, N, *out] to [V, N, *in].

        With `subsampling`, `mat` holds those samples only.
        """
        return _with_columns(
            lambda m: self._jac_t_mat_prod(module, g_inp, g_out, m, subsampling=subsampling),
            mat,
            _reduced(_output_shape(module, g_out), subsampling),
            _reduced(module.input0.shape, subsampling),
        )

    def _jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        columns = spread(mat, 1, subsampling, _output_shape(module, g_out)[0])
        binding = binding_of(module)
        if binding is None or (full := binding.pull(columns)) is None:
            full = _pulled(*_applied(module), columns)
        return subsample(full, 1, subsampling)

    def has_own_jacobian(self) -> bool:
        """Tell whether the transposed Jacobian is written out. If not, the graph's nodes serve."""
        return overrides(self, BaseDerivatives, "jac_t_mat_prod", "_jac_t_mat_prod")

    def ea_jac_t_mat_jac_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        """Take a step of KFRA: the samples' mean of J^T mat J, from [D_out]^2 to [D_in]^2."""
        count, *features = _output_shape(module, g_out)
        rows = mat.reshape(len(mat), 1, *features).expand(-1, count, *features)
        half = self.jac_t_mat_prod(module, g_inp, g_out, rows).flatten(2)
        rows = half.permute(2, 1, 0).reshape(-1, count, *features)
        return self.jac_t_mat_prod(module, g_inp, g_out, rows).flatten(2).mean(1).T

    def residual_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        """Multiply [V, N, *in] by the outputs' Hessians, weighted with `g_out`."""
        shape = module.input0.shape
        product = self._residual_mat_prod
        return _with_columns(lambda m: product(module, g_inp, g_out, m), mat, shape, shape)

    def _residual_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        varied, output = _applied(module)
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(output, varied, g_out[0].detach(), create_graph=True)
        return _pulled(varied, grad, mat) if grad.requires_grad else mat * 0

    def hessian_diagonal(self, module: Any, g_inp: Grads, g_out: Grads) -> Tensor:
        """Return the residual's diagonal, shaped like the input. It includes `g_out[0]`."""
        if not self.hessian_is_diagonal(module):
            raise NotImplementedError(f"The Hessian of {type(module).__name__} is not diagonal.")
        return self.residual_mat_prod(module, g_inp, g_out, torch.ones_like(module.input0))

    def hessian_is_zero(self, module: Any) -> bool:
        return False

    def hessian_is_diagonal(self, module: Any) -> bool:
        return self.hessian_is_zero(module)

    def hessian_is_psd(self) -> bool:
        return False

    @classmethod
    def reshape_like_input(
        cls, mat: Tensor, module: Any, subsampling: Subsampling = None
    ) -> Tensor:
        return mat.reshape(-1, *_reduced(module.input0.shape, subsampling))

    @classmethod
    def reshape_like_output(cls, mat: Tensor, module: Any) -> Tensor:
        return mat.reshape(-1, *module.output.shape)


class BaseParameterDerivatives(BaseDerivatives):
    """Differentiates a module's output with respect to its input and its parameters.

    A subclass supplies `_<name>_jac_t_mat_prod(module, g_inp, g_out, mat, sum_batch, subsampling)`
    for each parameter.
    """

    def param_mjp(
        self,
        param_str: str,
        module: Any,
        g_inp: Grads,
        g_out: Grads,
        mat: Tensor,
        sum_batch: bool = True,
        subsampling: Subsampling = None,
    ) -> Tensor:
        """Multiply [V, N, *out] by the transposed Jacobian of the parameter `param_str`.

        Returns [V, *P], or [V, N, *P] without `sum_batch`.
        """
        method = getattr(self, f"_{param_str}_jac_t_mat_prod", None)
        if method is None:
            raise NotImplementedError(
                f"{type(self).__name__} has no derivative for the parameter '{param_str}'. "
                f"Give it a method `_{param_str}_jac_t_mat_prod`."
            )
        given = _reduced(_output_shape(module, g_out), subsampling)
        shape = getattr(module, param_str).shape
        return _with_columns(
            lambda m: method(module, g_inp, g_out, m, sum_batch=sum_batch, subsampling=subsampling),
            mat,
            given,
            shape if sum_batch else (given[0], *shape),
        )

    def param_form(
        self, param_str: str, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor
    ) -> Form:
        """Return `param_mjp` for each sample, as a form that every extension can read."""
        return Dense(self.param_mjp(param_str, module, g_inp, g_out, mat, sum_batch=False))

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        """Tell whether the module treats the slices along axis 0 of such an input as samples."""
        return True

    def weight_jac_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        """Multiply by the weight's Jacobian: [V, *P] to [V, N, *out]."""
        shapes = module.weight.shape, _output_shape(module, g_out)
        product = self._weight_jac_mat_prod
        return _with_columns(lambda m: product(module, g_inp, g_out, m), mat, *shapes)

    def _weight_jac_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        return _pushed(*_applied(module, "weight"), mat)

    def bias_jac_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        """Multiply by the bias's Jacobian: [V, *P] to [V, N, *out]."""
        shapes, product = (module.bias.shape, _output_shape(module, g_out)), self._bias_jac_mat_prod
        return _with_columns(lambda m: product(module, g_inp, g_out, m), mat, *shapes)

    def _bias_jac_mat_prod(self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor) -> Tensor:
        return _pushed(*_applied(module, "bias"), mat)


class BaseLossDerivatives(BaseDerivatives):
    """Gives the Hessian of a scalar loss with respect to its first input."""

    def sqrt_hessian(
        self, module: Any, g_inp: Grads, g_out: Grads, subsampling: Subsampling = None
    ) -> Tensor:
        """Return columns s [V, N, *in] whose sum of s s^T over V is each sample's Hessian."""
        self._check_root(module, g_out)
        return self._sqrt_hessian(module, g_inp, g_out, subsampling=subsampling)

    def _sqrt_hessian(
        self, module: Any, g_inp: Grads, g_out: Grads, subsampling: Subsampling = None
    ) -> Tensor:
        raise NotImplementedError

    def sqrt_hessian_sampled(
        self,
        module: Any,
        g_inp: Grads,
        g_out: Grads,
        mc_samples: int = 1,
        subsampling: Subsampling = None,
    ) -> Tensor:
        """Draw columns [M, N, *in] that are a square root of the Hessian in expectation."""
        self._check_root(module, g_out)
        sample = self._sqrt_hessian_sampled
        return sample(module, g_inp, g_out, mc_samples=mc_samples, subsampling=subsampling)

    def _sqrt_hessian_sampled(
        self,
        module: Any,
        g_inp: Grads,
        g_out: Grads,
        mc_samples: int = 1,
        subsampling: Subsampling = None,
    ) -> Tensor:
        columns = self._sqrt_hessian(module, g_inp, g_out, subsampling=subsampling)
        noise = columns.new_empty(mc_samples, *columns.shape[:2]).normal_()
        return torch.einsum("mvn,vn...->mn...", noise, columns) / math.sqrt(mc_samples)

    def sum_hessian(self, module: Any, g_inp: Grads, g_out: Grads) -> Tensor:
        """Add up the samples' Hessians, to [*in, *in] without the batch axis."""
        self._check_root(module, g_out)
        return self._sum_hessian(module, g_inp, g_out)

    def _sum_hessian(self, module: Any, g_inp: Grads, g_out: Grads) -> Tensor:
        columns = self._sqrt_hessian(module, g_inp, g_out)
        return torch.tensordot(columns, columns, ([0, 1], [0, 1]))

    def make_hessian_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads
    ) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies [V, N, *in] by the Hessian."""
        self._check_root(module, g_out)
        product, shape = self._make_hessian_mat_prod(module, g_inp, g_out), module.input0.shape
        return lambda mat: _with_columns(product, mat, shape, shape)

    def _make_hessian_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads
    ) -> Callable[[Tensor], Tensor]:
        columns = self._sqrt_hessian(module, g_inp, g_out)
        flat = columns.reshape(*columns.shape[:2], -1)

        def product(mat: Tensor) -> Tensor:
            weights = torch.einsum("cni,vni->vcn", flat, mat.reshape(*mat.shape[:2], -1))
            return torch.einsum("vcn,cni->vni", weights, flat).reshape(mat.shape)

        return product

    def hessian_is_psd(self) -> bool:
        return True

    @staticmethod
    def _check_root(module: Any, g_out: Grads) -> None:
        if math.prod(_output_shape(module, g_out)) != 1:
            raise ValueError(
                f"The derivatives of {type(module).__name__} need a scalar loss. "
                'Use reduction="mean" or "sum".'
            )
        if g_out and g_out[0] is not None and not bool((g_out[0] == 1).all()):
            warn(UserWarning, "The loss was scaled, and this derivative object ignores the factor.")
