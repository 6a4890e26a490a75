"""Hessians from autograd, for parts of a graph that no formula describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.derivatives.hessians import (
    Elementwise,
    Given,
    Hessian,
    Parts,
    fixed,
    ranks,
    safe_sqrt,
)
from bpext.core.forms.base import slices, widen
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Graph, Operation, Scan
from bpext.core.kernels import memory
from bpext.core.samples.layout import Layout
from bpext.errors import UnsupportedError

COLUMNS_AT_ONCE = 32
#: The relative error of a few products in TF32.
_TF32_ERROR = 2**-7


class SecondDerivative:
    """Products with the Hessian of the sum of <seed, output>, as a function of `arguments`.

    Args:
        ops: The operations from the outputs back to the arguments, in backward order.
        seeds: The gradient at each output.
        arguments: They count as independent, even if one was computed from another.
    """

    def __init__(
        self, ops: Iterable[Operation], seeds: Mapping[Edge, Tensor], arguments: Sequence[Edge]
    ) -> None:
        self.arguments = list(arguments)
        with torch.enable_grad():
            # Only with a seed that needs a gradient does `once_differentiable` leave its trace.
            live = {edge: seed.detach().clone().requires_grad_() for edge, seed in seeds.items()}
            found = nodes.pull_through(ops, live, arguments, _differentiable_pull)
        self._gradients = {edge: grad for edge, grad in found.items() if grad.requires_grad}
        graph = Graph(Scan(list(self._gradients.values())))
        self._roots = dict(zip(self._gradients, graph.roots))
        twins = {edge: graph.edge(edge.op.node, edge.slot) for edge in arguments}
        self._twins = {edge: twin for edge, twin in twins.items() if twin is not None}
        ends = {twin.op for twin in self._twins.values()}
        between = graph.leading_to(ends) - ends
        self._ops = [op for op in graph.order if op in between]

    def multiply(self, vectors: Parts) -> Parts:
        seeds: dict[Edge, Tensor] = {}
        for edge, vector in vectors.items():
            if (root := self._roots.get(edge)) is not None:
                seeds[root] = seeds.get(root, 0) + vector.to(root.dtype)
        found = nodes.pull_through(self._ops, seeds, list(self._twins.values()))
        count = len(next(iter(vectors.values())))
        return {
            edge: widen(
                found[twin] if (twin := self._twins.get(edge)) in found else edge.zeros(count)
            )
            for edge in self.arguments
        }

    def is_zero(self) -> bool:
        return not any(part.any() for part in self.multiply(self._noise()).values())

    def as_elementwise(self) -> list[Elementwise] | None:
        """The matrix as terms for single elements, if no two elements interact."""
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
        """The matrix as one dense block for each sample, if no two samples interact."""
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
        """What a GPU's products and convolutions lose, beyond the rounding of their dtype."""
        for op in self._ops:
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
    """Whether `op` has no second derivative here. Seeds of one would miss a softmax's."""
    generator = torch.Generator().manual_seed(0)
    edges = [Edge(op, slot) for slot in range(len(op.shapes))]
    seeds = {
        e: torch.rand(e.shape, generator=generator, device="cpu").to(e.zeros(0)) for e in edges
    }
    return SecondDerivative([op], seeds, arguments).as_elementwise() == []


def _eigh(blocks: Tensor, error: float = 0.0) -> tuple[Tensor, Tensor]:
    """Eigenvalues within rounding of zero are zero, so that a convex loss stays convex."""
    values, vectors = torch.linalg.eigh((blocks + blocks.mT) / 2)
    largest = values.abs().amax(-1, keepdim=True)
    noise = max(100 * torch.finfo(values.dtype).eps, error) * largest.maximum(largest.mean())
    return values.masked_fill((values < 0) & (values >= -noise), 0), vectors


def _margin_slopes(op: Operation) -> Tensor:
    """The gradient of `multi_margin_loss`, whose own backward step has no derivative."""
    scores, weights = op.tensor("self"), op.tensor("weight")
    rows, labels = torch.atleast_2d(scores), op.tensor("target").reshape(-1, 1)
    excess = (op.option("margin") - rows.gather(1, labels) + rows).relu().scatter(1, labels, 0)
    slopes = 2 * excess if op.option("p") == 2 else (excess > 0).to(rows.dtype)
    slopes = slopes.scatter(1, labels, -slopes.sum(1, keepdim=True))
    slopes = slopes if weights is None else slopes * weights[labels]
    is_mean = op.option("reduction") == 1
    result: Tensor = slopes / (rows.numel() if is_mean else rows.shape[1])
    return result.reshape(scores.shape)


def _stated_slopes(op: Operation) -> Tensor | None:
    """The gradient for a seed of ones, where PyTorch cannot differentiate the backward step."""
    kind = op.effective_kind
    if kind in ("Hardsigmoid", "MultilabelMarginLoss"):
        with torch.no_grad():  # The slopes are constant between the kinks.
            return nodes.pull(op, {0: Edge(op, 0).zeros().add_(1)}, [0])[0]
    return _margin_slopes(op) if kind == "MultiMarginLoss" else None


def _differentiable_pull(op: Operation, grads: nodes.Grads, wanted: Iterable[int]) -> nodes.Grads:
    if (slopes := _stated_slopes(op)) is not None:
        # A loss has one value for each row of its input.
        return {0: (grads[0] if grads[0].ndim == slopes.ndim else grads[0][..., None]) * slopes}
    results = nodes.pull(op, grads, list(wanted))
    known = {grad.grad_fn for grad in grads.values()}
    for result in results.values():
        node = result.grad_fn
        # The refusal hangs on the result itself, or just behind a cast or a sum.
        for _ in range(3):
            if node is None or node in known:
                break
            if type(node).__name__ in ("Error", "NotImplemented"):
                raise UnsupportedError(
                    f"PyTorch has no second derivative for {op.label}. If it is in the model, use "
                    "the Gauss-Newton matrix (GGNMP or DiagGGNExact), which needs none there. If "
                    "it is in the loss, write it with other operations."
                )
            node = node.next_functions[0][0] if node.next_functions else None
    return results
