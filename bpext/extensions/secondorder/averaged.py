"""KFRA's recursion: one matrix [D, D] for the whole batch, averaged again at every operation."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.curvature import kronecker
from bpext.core.curvature.objective import Objective
from bpext.core.curvature.residuals import Residuals
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.engine.walk import Walk
from bpext.core.forms import Convolution, Geometry, Product
from bpext.core.graph import kinds, nodes
from bpext.core.graph.guards import now
from bpext.core.graph.kinds import PERMUTATIONS, RESHAPES
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels import memory
from bpext.core.kernels.precision import widen
from bpext.core.samples.cotangent import Cotangent
from bpext.errors import TransposedFactorsWarning, UnsupportedError, listed
from bpext.extensions.curvature import MODIFICATIONS
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.secondorder.base import CurvatureExtension

LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_SAME_FOR_ALL_SAMPLES = (
    RESHAPES
    | PERMUTATIONS
    | {"Mm", "Addmm", "Convolution", "ConstantPadNd", "Slice", "Select", "Sum", "Mean"}
)


def warn_of_transposition(backward: BackwardPass, leaf: Operation) -> None:
    backward.warn(
        TransposedFactorsWarning,
        f"The Kronecker factors of a transposed convolution, such as '{backward.wanted[leaf]}', "
        "refer to `weight.transpose(0, 1)`. Transpose a vector before you multiply it.",
    )


class _LayerFactors(ModuleExtension):
    """The rule that reads a Linear's or a convolution's factors off the matrix at its output."""

    optional = True

    def __init__(self, derivatives: Any) -> None:
        super().__init__(["weight", "bias"])
        self.derivatives = derivatives

    def _by_position(self, module: Any, matrix: Tensor) -> Tensor:
        """View the matrix as [C, T, C, T]."""
        if isinstance(module, nn.Linear):
            size = len(matrix) // module.out_features, module.out_features
            return matrix.reshape(*size, *size).permute(1, 0, 3, 2)
        size = module.out_channels, len(matrix) // module.out_channels
        return matrix.reshape(*size, *size)

    def _form(self, module: Any, g_inp: Any, g_out: Any) -> Any:
        """Return the weight's form. `param_form` serves every layer, but calls it once more."""
        grads, inputs = g_out[0][None, :, None], module.input0[:, None]
        if isinstance(module, nn.Linear):
            return Product(grads.flatten(2, -2), inputs.flatten(1, -2))
        if module.transposed or module.padding_mode != "zeros" or isinstance(module.padding, str):
            return self.derivatives.param_form("weight", module, g_inp, g_out, g_out[0][None])
        options = module.stride, module.padding, module.dilation, False, module.output_padding
        return Convolution(grads, inputs, module.weight.shape, Geometry(*options, module.groups))

    def bias(self, ext: Any, module: Any, g_inp: Any, g_out: Any, matrix: Tensor) -> list[Tensor]:
        return [self._by_position(module, matrix).sum((1, 3)).to(module.bias.dtype)]

    def weight(self, ext: Any, module: Any, g_inp: Any, g_out: Any, matrix: Tensor) -> list[Tensor]:
        uses = [self._form(module, g_inp, g_out)]
        approximation = kronecker.default_approximation(uses)
        inputs, count = kronecker.input_factor(uses, approximation, module.weight.numel())
        blocks = self._by_position(module, matrix)
        expand = approximation == kronecker.EXPAND
        outputs = blocks.diagonal(dim1=1, dim2=3).sum(2) if expand else blocks.sum((1, 3))
        dtype = module.weight.dtype
        return [outputs.to(dtype), kronecker.as_mean(inputs.to(dtype), count, approximation)]

    def backpropagate(
        self, ext: Any, module: Any, g_inp: Any, g_out: Any, matrix: Tensor
    ) -> Tensor:
        def pull(rows: Tensor) -> Tensor:
            columns = rows.view(len(rows), *g_out[0].shape)
            pulled: Tensor = self.derivatives.jac_t_mat_prod(module, g_inp, g_out, columns)
            return pulled.flatten(2)

        return _across_one_jacobian(matrix, pull, len(g_out[0]))


def _across_one_jacobian(matrix: Tensor, pull: Callable[[Tensor], Tensor], samples: int) -> Tensor:
    """Return J^T M J for a J that all samples share. The batch axis carries the matrix's rows."""
    for _ in range(2):
        padded = torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % samples)).contiguous()
        matrix = pull(padded.unflatten(0, (-1, samples))).flatten(0, 1)[: len(matrix)].T
    return matrix


def rule_from(module: type[nn.Module], rule: Any) -> ModuleExtension | None:
    """Return the rule for the batch average that goes with a rule for columns."""
    if rule is not None and rule.optional and issubclass(module, LAYERS):
        return _LayerFactors(rule.derivatives)
    is_loss = rule is not None and not rule.params and hasattr(rule.derivatives, "sqrt_hessian")
    return rule if is_loss else None


class _AveragedWalk(Walk):
    #: What activations add to the diagonal at their input.
    residuals: dict[Edge, Tensor]

    def features(self, edge: Edge, columns: Tensor) -> Tensor:
        """Arrange columns [V, *shape] by sample, as [V, N, D]."""
        layout = now(self.plan.layouts.has_layout[edge.op][edge.slot])
        return Cotangent(widen(columns), layout).by_sample(layout.axis).flatten(2)

    def places(self, edge: Edge) -> Tensor:
        """Return where each sample's features lie in the flattened tensor, [N, D]."""
        numbers = torch.arange(math.prod(edge.shape), device=edge.zeros(0).device)
        return self.features(edge, numbers.view(1, *edge.shape))[0]

    def quantities(self, op: Operation, grads: Any) -> dict[int, Any]:
        found = super().quantities(op, grads)
        for slot in found:
            if (diagonal := self.residuals.get(Edge(op, slot))) is not None:
                found[slot] = found[slot] + diagonal.diag()
        return found

    def cross(self, op: Operation, quantities: dict[int, Any], grads: Any) -> Mapping[int, Any]:
        ((slot, matrix),), indices = quantities.items(), self.plan.crossings[op].wanted
        index = indices[0]  # Any others are the same tensor again, as in x * x.
        output, source = Edge(op, slot), op.input(index)
        outs, ins = self.places(output), self.places(source)
        way_out = "Use KFAC or KFLR."
        memory.require(
            3 * ins.shape[1] ** 2 * matrix.element_size(), matrix.device, "KFRA", way_out
        )
        if op.kind in RESHAPES and torch.equal(outs, ins):
            return {index: matrix}
        if op.kind in kinds.ELEMENTWISE and output.shape == source.shape:
            parts = nodes.pull(op, {slot: output.zeros() + 1}, indices)
            slopes = self.features(source, torch.stack(list(parts.values()))).sum(0)
            return {index: matrix * (slopes.T @ slopes / len(slopes))}
        if op.kind.startswith("MaxPool") and ins[0, -1] == ins.shape[1] - 1:
            return {index: _across_selection(matrix, _pooled_places(op, len(ins)), ins.shape[1])}

        def pull(rows: Tensor) -> Tensor:
            """Backpropagate [V, N, D_out] to [V, N, D_in]."""
            columns = rows.new_zeros(len(rows), outs.numel())
            columns[:, outs] = rows
            pulled = nodes.pull_columns(op, {slot: columns.view(-1, *output.shape)}, indices)
            return self.features(source, functools.reduce(torch.add, pulled.values()))

        count = len(outs)
        if (op.kind in _SAME_FOR_ALL_SAMPLES and len(indices) == 1) or "AvgPool" in op.kind:
            return {index: _across_one_jacobian(matrix, pull, count)}
        size = 3 * count * max(ins.shape[1], len(matrix)) ** 2 * matrix.element_size()
        memory.require(size, matrix.device, f"KFRA across {op.label}", way_out)
        half = pull(matrix[:, None].expand(-1, count, -1))
        return {index: pull(half.permute(2, 1, 0)).mean(1).T}


def _pooled_places(op: Operation, samples: int) -> Tensor:
    """Return the input feature that each output of a max pooling took, for each sample."""
    spatial, indices = kinds.spatial_axes(op.kind), op.tensor("result1")
    planes = indices.flatten(-spatial).reshape(samples, -1, math.prod(indices.shape[-spatial:]))
    area = math.prod((op.input_shape(0) or ())[-spatial:])
    offsets = area * torch.arange(planes.shape[1], device=planes.device)[:, None]
    return (planes + offsets).flatten(1)


def _across_selection(matrix: Tensor, places: Tensor, width: int) -> Tensor:
    total = matrix.new_zeros(width, width)
    for chosen in places:
        half = matrix.new_zeros(len(matrix), width).index_add_(1, chosen, matrix)
        total.index_add_(0, chosen, half)
    return total / len(places)


def _check_chain(who: str, plan: Plan) -> None:
    """Refuse branches and repeated uses: an average cannot keep what they have in common."""
    models = plan.models
    unserved = plan.unserved_leaves()
    unserved += [leaf for leaf in plan.leaves if plan.arrivals[leaf] > 1]
    if unserved:
        raise UnsupportedError(
            f"{who} serves parameters that are used once, by a batch-first Linear or convolution, "
            f"but not {listed(models.names[leaf] for leaf in unserved)}. Freeze them, or use KFLR."
        )
    sources = {op: {op.inputs[i] for i in one.wanted} for op, one in plan.crossings.items()}
    readers = Counter(edge for edges in sources.values() for edge in edges)
    readers.update(edge for ruled in plan.calls for _, edge in ruled.inputs)
    by_op = Counter(edge.op for edge in readers.elements() if edge is not None)
    for op in plan.steps:
        layouts = plan.layouts.has_layout.get(op, {})
        ragged = not layouts or any(layout.owners is not None for layout in layouts.values())
        if ragged or by_op[op] > 1 or len(sources.get(op, ())) > 1:
            raise UnsupportedError(
                f"{who} needs a chain of layers, but the graph branches or moves samples about at "
                f"{models.locate(op)}. Use KFLR or KFAC."
            )


def start(extension: CurvatureExtension, backward: BackwardPass, curv_type: str) -> None:
    """Set up the walk of a batch-averaged `HBP`."""
    who, objective = type(extension).__name__, extension.objective(backward)
    plan = extension.plan(backward, generic=False)
    _check_chain(who, plan)
    for ruled in plan.calls:
        if getattr(ruled.call.module, "transposed", False) and ruled.leaves:
            warn_of_transposition(backward, ruled.leaves[0])
    walk = _AveragedWalk(plan, extension, backward.publisher(extension, plan))
    walk.residuals = {}
    if curv_type in MODIFICATIONS:
        covered = {
            op for ruled in plan.calls if ruled.inputs for op in backward.graph.region(ruled.call)
        }
        for term in Residuals(objective, who, "KFRA", covered, serves_entangled=False).terms:
            (edge,) = term.keys
            summed = walk.features(edge, term.scale[None])[0].sum(0)
            walk.residuals[edge] = MODIFICATIONS[curv_type](summed)
    _seed(extension, objective, walk)
    backward.follow(walk)


def _seed(extension: CurvatureExtension, objective: Objective, walk: _AveragedWalk) -> None:
    """Start from the sum of the samples' Hessians."""
    who, (edge, *others) = type(extension).__name__, objective.edges
    if others:
        raise UnsupportedError(f"{who} needs losses of one prediction. Use KFLR or KFAC.")
    for loss in objective.losses:
        if (stated := extension.rule_result(loss)) is not None:
            walk.seed(edge, stated * loss.weight.reshape(()))
            continue
        for hessian in extension.hessians_of(objective, loss):
            for root in hessian.roots(objective.loss_layouts, True):
                rows = walk.features(edge, root.make(0, root.count)[edge]).flatten(0, 1)
                walk.seed(edge, rows.T @ rows * root.sign)
