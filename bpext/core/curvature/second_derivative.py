"""Take Hessians from autograd, for parts of a graph that no formula describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.differentiable import differentiable_pull
from bpext.core.curvature.jacobian import Jacobian
from bpext.core.derivatives.hessians import (
    Elementwise,
    Given,
    Hessian,
    Parts,
    fixed,
    ranks,
    safe_sqrt,
)
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import memory
from bpext.core.kernels.precision import widen
from bpext.core.kernels.slicing import slices
from bpext.core.samples.layout import Layout

COLUMNS_AT_ONCE = 32
#: The relative error of a few products in TF32.
_TF32_ERROR = 2**-7


class SecondDerivative:
    """The Hessian of the sum of <seed, output>, as a function of `arguments`.

    Args:
        ops: The operations from the outputs back to the arguments, in backward order.
        seeds: The gradient at each output.
        arguments: The tensors to differentiate by. They count as independent, even if one was
            computed from another.
    """

    def __init__(
        self, ops: Iterable[Operation], seeds: Mapping[Edge, Tensor], arguments: Sequence[Edge]
    ) -> None:
        self.arguments = list(arguments)
        with torch.enable_grad():
            constant = {edge: seed.detach().clone() for edge, seed in seeds.items()}
            found = nodes.pull_through(ops, constant, arguments, differentiable_pull)
        self._reached, places = list(found), [(e.op.node, e.slot) for e in self.arguments]
        self._jacobian = Jacobian(list(found.values()), places, independent=True)

    def multiply(self, vectors: Parts) -> Parts:
        found = self._jacobian.pull([vectors.get(edge) for edge in self._reached])
        count = len(next(iter(vectors.values())))
        return {
            edge: widen(edge.zeros(count) if product is None else product)
            for edge, product in zip(self.arguments, found)
        }

    def as_elementwise(self) -> list[Elementwise] | None:
        """Return the matrix as terms for single elements, if no two elements interact."""
        edges = self.arguments
        if any(edge.dtype.is_complex for edge in edges):
            return None  # The real and the imaginary part of an element interact.
        noise = self._noise()
        product = self.multiply(noise)
        if not any(part.any() for part in product.values()):
            return []
        if len({edge.shape for edge in edges}) > 1:
            return None
        rows = [self.multiply({edge: torch.ones_like(noise[edge])}) for edge in edges]
        terms = {b: [row[b] * noise[a] for a, row in zip(edges, rows)] for b in edges}
        if not self._agree(
            product, {edge: torch.stack(parts).sum(0) for edge, parts in terms.items()}
        ):
            return None
        if len(edges) == 1:
            return [Elementwise(rows[0][edges[0]][0], {edges[0]: 1.0}, {edges[0]: edges[0].shape})]
        blocks = torch.stack([torch.stack([row[b][0] for b in edges], -1) for row in rows], -1)
        return eigenterms(blocks, edges)

    def as_blocks(self, layouts: Mapping[Edge, Layout], what: str) -> Given | None:
        """Return the matrix as one dense block for each sample, if no two samples interact."""
        noise, places, width = self._noise(), {}, 0
        for edge in self.arguments:
            layout, everywhere = layouts[edge], torch.ones_like(noise[edge][0], dtype=torch.bool)
            rank, count = ranks(layout, everywhere)
            owners = layout.owner_tensor(edge.shape, rank.device).expand(edge.shape)
            places[edge], width = (owners, rank + width), width + count
        like, samples = next(iter(noise.values())), next(iter(layouts.values())).samples
        way_out = "Use CrossEntropyLoss, MSELoss or BCEWithLogitsLoss, which have closed forms."
        size = 4 * samples * width * width * like.element_size()
        memory.require(size, like.device, f"The Hessian of {what}", way_out)
        blocks = like.new_zeros(width, samples, width)
        for part in slices(width, COLUMNS_AT_ONCE):
            chosen = torch.arange(part.start, part.stop, device=like.device)
            units = {
                edge: (place == chosen.view(-1, *[1] * place.ndim)).to(like.dtype)
                for edge, (_, place) in places.items()
            }
            for edge, rows in self.multiply(units).items():
                blocks[(part, *places[edge])] = rows
        values, vectors = _eigh(blocks.movedim(0, -1), self._product_error())
        groups = []
        for sign in [1.0, -1.0] if (values < 0).any() else [1.0]:
            roots = (vectors * safe_sqrt(values * sign)[:, None]).movedim(-1, 0)
            parts = {edge: roots[:, owners, rank] for edge, (owners, rank) in places.items()}
            groups.append(fixed(parts, sign))
        hessian = Given(groups, layouts)
        return hessian if self.equals(hessian) else None

    def equals(self, hessian: Hessian) -> bool:
        noise = self._noise()
        return self._agree(self.multiply(noise), hessian.multiply(noise))

    def _noise(self) -> dict[Edge, Tensor]:
        generator = torch.Generator().manual_seed(0)
        return {
            edge: torch.randn(1, *edge.shape, generator=generator, device="cpu").to(
                widen(edge.zeros(0))
            )
            for edge in self.arguments
        }

    def _agree(self, first: Parts, second: Parts) -> bool:
        precision = max(torch.finfo(edge.dtype).eps for edge in self.arguments)
        scale = max(part.abs().max() for part in first.values())
        error = max((first[edge] - second[edge]).abs().max() for edge in first)
        tolerance = max(min(precision ** (2 / 3), 0.02) * 4, self._product_error())
        return not bool(error > tolerance * scale)

    def _product_error(self) -> float:
        """Return what a GPU's products and convolutions lose beyond their dtype's rounding."""
        for op in self._jacobian.ops:
            convolution = op.kind.startswith("Convolution")
            is_product = convolution or op.kind in kinds.MATMULS
            if is_product and torch_api.rounds_to_tf32(Edge(op, 0).zeros(0), convolution):
                return _TF32_ERROR
        return 0.0


def eigenterms(blocks: Tensor, edges: Sequence[Edge]) -> list[Elementwise]:
    """Split a matrix [..., K, K] for each element of K tensors into K terms."""
    values, vectors = _eigh(blocks)
    shapes = {edge: edge.shape for edge in edges}
    return [
        Elementwise(values[..., k], dict(zip(edges, vectors[..., k].unbind(-1))), shapes)
        for k in range(len(edges))
    ]


def is_flat(op: Operation, arguments: Sequence[Edge]) -> bool:
    """Tell whether `op` has no second derivative here. Seeds of one would miss a softmax's."""
    generator = torch.Generator().manual_seed(0)
    edges = [Edge(op, slot) for slot in range(len(op.shapes))]
    seeds = {
        e: torch.rand(e.shape, generator=generator, device="cpu").to(e.zeros(0)) for e in edges
    }
    return SecondDerivative([op], seeds, arguments).as_elementwise() == []


def _eigh(blocks: Tensor, error: float = 0.0) -> tuple[Tensor, Tensor]:
    """Decompose, and clear negative eigenvalues within rounding, so that convex stays convex."""
    blocks = (blocks + blocks.mT) / 2
    values, vectors = torch.linalg.eigh(blocks.detach())
    largest = values.abs().amax(-1, keepdim=True)
    noise = max(100 * torch.finfo(values.dtype).eps, error) * largest.maximum(largest.mean())
    values = values.masked_fill((values < 0) & (values >= -noise), 0)
    return _with_history(blocks, values, vectors) if blocks.requires_grad else (values, vectors)


def _with_history(blocks: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Give V diag(values) V^T the derivatives of `blocks`. Those of `eigh` need distinct values.

    In the fixed eigenbasis the blocks are diagonal, so their L D L^T has L = I and D = values, and
    is smooth. Zeros come last, where they can be replaced without effect on the other pivots.
    """
    order = values.abs().argsort(-1, descending=True)
    values, vectors = values.gather(-1, order), vectors.take_along_dim(order[..., None, :], -1)
    is_zero = values.abs() < torch.finfo(values.dtype).tiny
    change = vectors.mT @ (blocks - blocks.detach()) @ vectors
    _, lower, upper = torch.linalg.lu(values.masked_fill(is_zero, 1).diag_embed() + change)
    return upper.diagonal(0, -2, -1).masked_fill(is_zero, 0), vectors @ lower
