"""Products with the whole Hessian of one batch's loss, by differentiating its gradient."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bpext.core.curvature.jacobian import Jacobian, push_through
from bpext.core.curvature.second_derivative import differentiable_pull
from bpext.core.forms.base import stack
from bpext.core.graph import nodes
from bpext.core.graph.operations import Edge, Operation


class WholeHessian:
    """It never forms the gradient of a layer's weight, of which only the derivative matters.

    That gradient is bilinear in the layer's input and in the gradient at its output, so a vector
    is carried straight to those two.

    Args:
        jacobian: That of the loss with respect to the parameters.
        value: The loss.
    """

    def __init__(self, jacobian: Jacobian, value: Tensor) -> None:
        self.leaves = [edge for edge in jacobian.inputs if edge]
        self._views = [op for op in jacobian.ops if op.source]
        #: Each such layer, the indices of its parameters, and the gradient at its output.
        self._layers: list[tuple[Operation, list[int], Tensor]] = []
        with torch.enable_grad():
            found = jacobian.pull([torch.ones_like(value)], self._step)
            self._reached = [
                edge for edge, x in zip(jacobian.inputs, found) if edge and x is not None
            ]
            ends = [x for x in found if x is not None]
            for op, own, grad in self._layers:
                data, weight = _indices(op)
                ends += [grad, _data(op) if weight in own and op.inputs[data] else grad.detach()]
        self._second = Jacobian(ends, [(e.op.node, e.slot) for e in self.leaves], independent=True)

    def _step(self, op: Operation, grads: nodes.Grads, wanted: Collection[int]) -> nodes.Grads:
        if op.kind not in ("Mm", "Addmm", "Convolution") or grads[0].is_complex():
            return differentiable_pull(op, grads, wanted)
        data = _indices(op)[0]
        own = [index for index in wanted if index != data]
        if not all(op.input(index).op.rearranged_leaf for index in own):
            return differentiable_pull(op, grads, wanted)
        if own:
            self._layers.append((op, own, grads[0]))
        if data not in wanted:
            return {}
        name = "weight" if op.kind == "Convolution" else "mat2"
        return {data: _to_data(op, grads[0], op.tensor(name).to_dense())}

    def multiply(self, vectors: Mapping[Edge, Tensor]) -> dict[Edge, Tensor]:
        """The products with [K, *shape] for each of `leaves`. Those that are zero are left out."""
        places = {op.input(index) for op, own, _ in self._layers for index in own}
        starts = {edge: vector.to(edge.dtype) for edge, vector in vectors.items()}
        tangents = push_through(self._views, starts, places)
        seeds: list[Tensor | None] = [starts[edge] for edge in self._reached]
        for op, own, grad in self._layers:
            given, (data, weight) = {i: tangents[op.input(i)] for i in own}, _indices(op)
            seeds.append(nodes.push_columns(op, given)[0] if grad.requires_grad else None)
            moves = weight in own and op.inputs[data]
            seeds.append(stack([_to_data(op, grad, x) for x in given[weight]]) if moves else None)
        found = zip(self.leaves, self._second.pull(seeds))
        return {edge: product for edge, product in found if product is not None}


def _indices(op: Operation) -> tuple[int, int]:
    """Those of a layer's data and weight among its inputs."""
    return (1, 2) if op.kind == "Addmm" else (0, 1)


def _data(op: Operation) -> Tensor:
    name = "input" if op.kind == "Convolution" else nodes.matmul_factors(op)[1][0]
    found: Tensor = op.tensor(name)
    return found


def _to_data(op: Operation, grad: Tensor, weight: Tensor) -> Tensor:
    """The gradient of a layer's input, if it had this weight."""
    if op.kind != "Convolution":
        product, scale = grad @ weight.T, nodes.matmul_factors(op)[2]
        return product if scale == 1 else product * scale
    # As a convolution of its own it has a fast derivative, which the backward kernel lacks.
    geometry, space = nodes.geometry_of(op), op.input(0).shape[2:]
    axes = zip(space, weight.shape[2:], geometry.stride, geometry.padding, geometry.dilation)
    unread = [
        0 if geometry.transposed else (n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in axes
    ]
    back = replace(geometry, transposed=not geometry.transposed, output_padding=unread)
    found = back.output(grad, weight)
    for axis, size in enumerate(space, 2):  # `output_padding` can make room for further windows.
        found = found if found.shape[axis] == size else found.narrow(axis, 0, size)
    return found
