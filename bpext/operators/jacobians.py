"""The Jacobian of a model's outputs in its parameters, as forms; and the kernel that it makes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.curvature.objective import Objective
from bpext.core.derivatives.hessians import Columns, Elementwise
from bpext.core.engine.plan import Plan
from bpext.core.forms import Form
from bpext.core.forms.inner_products import all_inner_products
from bpext.core.kernels import memory
from bpext.errors import UsageError
from bpext.operators.problem import Problem
from bpext.operators.walks import FactoredCurvature, Take, run_pass
from bpext.study.batches import call_model
from bpext.study.hugging_face import logits_of
from bpext.study.setting import Batch

Forward = Callable[[nn.Module, Any], Any] | None


class _UnitColumns(FactoredCurvature):
    instead_of_exact = "`forward` to select fewer outputs"
    #: The number of outputs of each sample, and that of the samples.
    sizes = 0, 0

    def column_groups(self, objective: Objective, plan: Plan) -> list[Columns]:
        (edge,), layouts = objective.edges, objective.loss_layouts
        identity = Elementwise(edge.zeros().add_(1), {edge: 1.0}, {edge: edge.shape})
        roots = identity.roots(layouts, False)
        self.sizes = roots[0].count, layouts[edge].samples
        return roots


class Jacobian:
    """That of one batch. Column c of sample n is the gradient of its c-th output."""

    def __init__(self, model: nn.Module, x: Any, forward: Forward) -> None:
        def outputs(model: nn.Module, x: Any) -> Tensor:
            found = logits_of((forward or call_model)(model, x))
            if not isinstance(found, Tensor) or not found.ndim:
                raise UsageError(
                    "The model must return one tensor, with its outputs for each sample. Pass "
                    "`forward`, a function of (model, inputs) that does."
                )
            self.outputs = found.detach()
            return found

        def loss(outputs: Tensor, _: None) -> Tensor:
            return (outputs - outputs.detach()).square().sum()

        self.problem = Problem(model, loss, [(x, None)], forward=outputs, stated="sum")

    def read(self, take: Take, names: Collection[str] = ()) -> tuple[int, int]:
        """Give `take` each parameter's blocks of columns, in order. Returns C and N."""
        extension = _UnitColumns(self.problem, None, take)

        def work(batch: Batch) -> None:
            run_pass(self.problem, batch, extension, names)

        self.problem.read(work)
        return extension.sizes

    def forms(self) -> tuple[dict[str, list[Form]], tuple[int, int]]:
        blocks: dict[str, list[Form]] = defaultdict(list)
        return blocks, self.read(lambda name, form: blocks[name].append(form))


@torch.inference_mode(False)
def empirical_ntk(model: nn.Module, x1: Any, x2: Any = None, *, forward: Forward = None) -> Tensor:
    """Return the neural tangent kernel J(x1) J(x2)^T, as [N, C, M, C] for outputs [N, C].

    It covers the trainable parameters. Outputs with more axes, or none, are flattened to [N, C].

    Args:
        model: The model, which must not be random. It need not be extended, and is left as it was.
        x1: A batch of inputs, as for `accumulate`.
        x2: Another. By default it is the same.
        forward: A function of (model, inputs) that returns the outputs.
    """
    jacobian = Jacobian(model, x1, forward)
    first, sizes = jacobian.forms()
    second, other_sizes = (first, sizes) if x2 is None else Jacobian(model, x2, forward).forms()
    dtype, device, shape = jacobian.problem.dtype, jacobian.problem.device, (*sizes, *other_sizes)
    way_out = "Pass smaller batches, or select fewer outputs with `forward`."
    memory.require(4 * torch.Size(shape).numel() * dtype.itemsize, device, "The kernel", way_out)
    kernel = torch.zeros(shape, dtype=dtype, device=device)
    with torch.no_grad(), torch_api.without_autocast():
        for name in [name for name in first if name in second]:
            kernel += all_inner_products(first[name], second[name]).to(device)
    return kernel.permute(1, 0, 3, 2).contiguous()
