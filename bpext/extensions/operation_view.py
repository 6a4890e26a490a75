"""What the rules of an `OperationExtension` see of an operation, and of a loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from bpext.core import torch_api
from bpext.core.curvature.jacobian import added_by_edge
from bpext.core.curvature.second_derivative import SecondDerivative
from bpext.core.derivatives.hessians import Categorical, Elementwise, Hessian, joined
from bpext.core.graph import kinds, nodes
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.slicing import slices
from bpext.core.samples.layout import Layout
from bpext.errors import UnsupportedError

_SELECTIONS = kinds.names("Sum Where MaskedFill Tril Triu Copy Embedding")
_LINEAR = kinds.MATMULS | {"Convolution", "Mean"}
_PRODUCTS = kinds.names("mm bmm mv dot ger outer mul div convolution_backward")


def only_moves(op: Operation) -> bool:
    """Tell whether the Jacobian has only zeros and ones, as that of a sum, a reshape or a copy."""
    is_selection = op.kind in _SELECTIONS or op.kind.startswith(("MaxPool", "AdaptiveMaxPool"))
    return op.is_plain_sum or is_selection or op.kind in kinds.MOVEMENTS | kinds.COPIES


def family_of(op: Operation) -> str:
    if op.kind in kinds.ELEMENTWISE:
        return "elementwise"
    return "linear" if op.kind in _LINEAR else "other"


class OperationView:
    """An operation with one output, as a function of one of its inputs. J is that Jacobian.

    Attributes:
        name: That of its autograd node, without "Backward", such as "Tanh" or "NativeLayerNorm".
        index: The input's place among the node's.
        input_shape: The input's shape. `output_shape` is the output's.
        parameter: The parameter that the input is, or is a view or a cast of. Else `None`.
    """

    def __init__(self, op: Operation, index: int, gradient_at: Callable[[Edge], Tensor]) -> None:
        self._op, self._gradient_at, self.name, self.index = op, gradient_at, op.kind, index
        self.input_shape, self.output_shape = op.input(index).shape, op.shapes[0]
        leaf = op.input(index).op.rearranged_leaf
        self.parameter: Tensor | None = None if leaf is None else leaf.leaf

    @property
    def gradient(self) -> Tensor:
        """The gradient of the losses at the output."""
        return self._gradient_at(Edge(self._op, 0))

    def pull(self, vectors: Tensor) -> Tensor:
        """Return J^T v, for a tensor of the output's shape, or for each of [V, *that shape]."""
        if vectors.ndim == len(self.output_shape):
            return self.pull(vectors[None])[0]
        return nodes.pull_columns(self._op, {0: vectors}, [self.index])[self.index]

    def pull_squared(self, values: Tensor) -> Tensor:
        """Multiply by J^T with each entry squared. The operation must be elementwise or linear."""
        op, family = self._op, family_of(self._op)
        if family == "other":
            raise UnsupportedError(f"{op.label} is neither elementwise nor linear. Use `pull`.")
        if family == "elementwise":
            return nodes.fitted(values * self.derivative().square(), op.input(self.index))
        values = values.to(Edge(op, 0).dtype).clone()
        torch_api.unpack_ahead(op.node)
        with _Squaring(values):
            found = nodes.unreduced(op, {0: values})[self.index]
        return nodes.fitted(found, op.input(self.index))

    def derivative(self) -> Tensor:
        """Return the slope of an elementwise operation, in the output's shape."""
        self._require_elementwise("derivative")
        ones = Edge(self._op, 0).zeros().add_(1)
        slope = nodes.unreduced(self._op, {0: ones})[self.index]
        return ones.zero_() if slope is None else slope

    def curvature(self) -> Tensor:
        """Return `gradient` times an elementwise operation's second derivative, as the input is."""
        self._require_elementwise("curvature")
        op, edge = self._op, self._op.input(self.index)
        # Of x * x, the first input takes it all.
        if op.kind not in kinds.ELEMENTWISE_CURVED or op.inputs.index(edge) < self.index:
            return edge.zeros()
        second = SecondDerivative([op], {Edge(op, 0): self.gradient}, [edge])
        return second.multiply({edge: edge.zeros(1).add_(1)})[edge][0].to(edge.dtype)

    def _require_elementwise(self, what: str) -> None:
        if family_of(self._op) != "elementwise":
            raise UnsupportedError(f"{self._op.label} is not elementwise, and has no `{what}`.")


class _Squaring(torch_api.DispatchMode):
    """A mode that squares all that a gradient is multiplied with."""

    def __init__(self, gradient: Tensor) -> None:
        super().__init__()
        self._carriers = [gradient]

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known = set(map(torch_api.storage_id, self._carriers))
        carries = [isinstance(x, Tensor) and torch_api.storage_id(x) in known for x in args]
        if any(carries) and torch_api.schema_of(operator).name in _PRODUCTS:
            factors = 3 if len(args) > 3 else 2  # A convolution's options follow its tensors.
            args = [x * x if n < factors and not carries[n] else x for n, x in enumerate(args)]
        result = operator(*args, **(kwargs or {}))
        self._carriers += torch_api.tensors_in(result) if any(carries) else []
        return result


class LossView:
    """A term of the objective, with its weight, as a function of its input. H is its Hessian.

    Attributes:
        input_shape: The input's shape.
    """

    def __init__(
        self, edge: Edge, hessians: Sequence[Hessian], layouts: Mapping[Edge, Layout]
    ) -> None:
        self._edge, self._hessians, self._layouts = edge, hessians, layouts
        self.input_shape = edge.shape

    def hessian_diagonal(self) -> Tensor:
        """Return the diagonal of H, in the input's shape."""
        edge, total = self._edge, self._edge.zeros()
        for hessian in self._hessians:
            if isinstance(hessian, Categorical):
                chances = hessian.probabilities
                entries = chances * (1 - chances) * hessian.weights[..., None]
                total += entries.movedim(-1, hessian.class_axis).view(edge.shape)
            elif isinstance(hessian, Elementwise):
                total += hessian.multiply({edge: edge.zeros(1).add_(1)})[edge][0]
            else:
                for root in hessian.roots(self._layouts, True):
                    for part in slices(root.count, 64):
                        total += root.sign * root.make(part.start, part.stop)[edge].square().sum(0)
        return total

    def columns(self, mc_samples: int | None = None) -> Tensor:
        """Return [V, *shape], whose outer products add up to each sample's block of H.

        With `mc_samples` there are so many, and they do in expectation.
        """
        edge, layouts = self._edge, self._layouts
        if not all(hessian.is_convex() for hessian in self._hessians):
            raise UnsupportedError("The loss is not convex, so its Hessian has no square root.")
        if mc_samples is not None:
            draws = (one.sample(mc_samples).items() for one in self._hessians)
            return added_by_edge(pair for draw in draws for pair in draw)[edge].to(edge.dtype)
        root = joined([root for one in self._hessians for root in one.roots(layouts, False)])
        return root.make(0, root.count)[edge].to(edge.dtype)
