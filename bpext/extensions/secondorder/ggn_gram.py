"""The Gauss-Newton matrix as seen from the samples: small where the parameters are many."""

from __future__ import annotations

import torch
from torch import Tensor

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Form
from bpext.core.forms.inner_products import all_inner_products
from bpext.core.graph.operations import Operation
from bpext.core.kernels import memory
from bpext.core.kernels.needs import Summary
from bpext.core.kernels.precision import result_dtype
from bpext.extensions.secondorder.columns import CurvatureStatistic
from bpext.extensions.secondorder.reducers import Reducer


class _Gram(Reducer):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.blocks: list[Form] = []

    def add(self, form: Form, summary: Summary, sign: float) -> None:
        self.blocks.append(form)

    def result(self) -> Tensor:
        products = all_inner_products(self.blocks, self.blocks)
        return products.flatten(2).flatten(0, 1).to(self.dtype)


class GGNGram(CurvatureStatistic):
    """Writes `ggn_gram`, [V N, V N]: the inner products of the columns that `SqrtGGNExact` writes.

    Row v N + n is column v of sample n. The sum over the parameters has the nonzero eigenvalues of
    the Gauss-Newton matrix.

    Args:
        mc_samples: Take so many random columns, as `SqrtGGNMC` does.
    """

    any_root = False
    reads_factors = True

    def __init__(self, mc_samples: int | None = None) -> None:
        super().__init__("ggn_gram", mc_samples)

    def reducer(self, backward: BackwardPass, plan: Plan, leaf: Operation, columns: int) -> Reducer:
        return _Gram(result_dtype(leaf.leaf))

    def check_memory(self, backward: BackwardPass, plan: Plan, columns: int) -> None:
        if plan.leaves:
            side, like = columns * max(plan.batch_sizes()), plan.leaves[0].leaf
            size = (len(plan.leaves) + 2) * side**2 * result_dtype(like).itemsize
            way_out = "Pass mc_samples, use a smaller batch, or freeze parameters."
            memory.require(size, like.device, f"`ggn_gram`, with {side} rows,", way_out)
