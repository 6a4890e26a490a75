"""Derivatives of convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from bpext.core.derivatives.basederivatives import Grads, Subsampling
from bpext.core.derivatives.families import (
    Bound,
    Cotangents,
    Memo,
    OutputLayouts,
    may_view_parameter,
    sample_axis,
)
from bpext.core.derivatives.normalization import channel_bias
from bpext.core.derivatives.stock import StockDerivatives
from bpext.core.forms import Convolution, Form, Geometry
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.utils.subsampling import subsample


class ConvNDDerivatives(StockDerivatives):
    """The derivatives of `nn.Conv1d` to `nn.ConvTranspose3d`, with all their options."""

    layers = (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
    kinds = ("Convolution",)

    def layer_of(self, op: Operation, layouts: OutputLayouts) -> type[nn.Module]:
        return self.layers[len(op.shapes[0]) - 3 + 3 * op.option("transposed")]

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        if not index or sample_axis(layouts):
            return None
        if index == 2:
            return Bound(channel_bias, True, is_bias=True, rows=())
        form = _Kernel(nodes.geometry_of(op), may_view_parameter(op.inputs[0]))
        return Bound(form, True, rows=None if form.copy else ("input",))

    def _jac_t_mat_prod(
        self, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor, subsampling: Subsampling = None
    ) -> Tensor:
        *ops, leaf = self.operations_from("input", module, subsample(module.input0, 0, subsampling))
        output, inputs = Edge(ops[0], 0), Edge(leaf, 0)
        return nodes.pull_through(ops, {output: mat.to(output.dtype)}, [inputs])[inputs]

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return bool(len(input_shape) == module.weight.ndim)

    def hessian_is_zero(self, module: Any) -> bool:
        return True


@dataclass(frozen=True)
class _Kernel:
    geometry: Geometry
    copy: bool

    def __call__(self, op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form:
        cotangent, inputs, shape = cotangents[0], op.tensor("input"), op.input(index).shape
        images = cotangent.matching(inputs.clone() if self.copy else inputs)
        real = cotangent.real(math.prod(cotangent.shape[2:]))
        return Convolution(cotangent.by_sample(), images, shape, self.geometry, real)


@contextmanager
def weight_jac_t_save_memory(save_memory: bool = True) -> Iterator[None]:
    """Accept BackPACK's choice of algorithm. Convolutions always work block by block here."""
    yield
