"""Linear maps of the per-sample gradients: onto given directions, and onto random ones."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core import torch_api
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Dense
from bpext.core.graph.operations import Operation
from bpext.core.recording import recorder
from bpext.errors import BpextWarning, UsageError, listed
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients
from bpext.extensions.merging import Concatenated, MergeRule
from bpext.utils.arguments import positive_integer


class GradDot(GradientStatistic):
    """Writes `grad_dot`, [N, Q]: the inner products of the g_n with the parameter's queries.

    Their sum over the parameters is the inner product of the whole gradients.

    Args:
        queries: A tensor [Q, *P] for each Parameter object. One that is left out gets no result.
    """

    def __init__(self, queries: Mapping[Any, Tensor]) -> None:
        if not isinstance(queries, Mapping):
            raise TypeError(f"queries must be a dict, not a {type(queries).__name__}. {_HOW}")
        if not queries:
            raise ValueError(f"queries is empty. {_HOW}")
        super().__init__("grad_dot")
        self.queries = {key: _checked(key, value) for key, value in queries.items()}

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        form, queries = gradients.form, self.queries[torch_api.owner_of(gradients.parameter)]
        if not (form.samples and queries.numel()):
            return form.like.new_zeros(form.samples, len(queries))
        return form.dots_with(queries.to(form.like))

    def add_uses(self, existing: Any, other: Any) -> Any:
        return existing + other

    def merge_rule(self) -> MergeRule:
        return Concatenated(power=1).made_with(sorted(map(len, self.queries.values())))

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        parameters = backward.models.parameters
        if backward.shards is not None:  # A module holds now the shard, and now the whole.
            parameters = backward.shards.owners(parameters)
            self.queries = dict(zip(backward.shards.owners(self.queries), self.queries.values()))
        absent = set(map(id, self.queries)).difference(map(id, parameters))
        if len(absent) == len(self.queries):
            raise UsageError(
                "No key of GradDot's queries is a parameter of the model in this backward pass. "
                f"They may be those of a copy of it, or have been replaced since. {_HOW}"
            )
        if absent:
            absent -= {id(p) for root in list(recorder.roots) for p in root.parameters()}
        if absent:
            shapes = (str(list(key.shape)) for key in self.queries if id(key) in absent)
            backward.warn(
                BpextWarning,
                f"Keys of GradDot's queries, of shape {listed(shapes)}, are parameters of no "
                "extended model, and get no `grad_dot`. Leave them out, or extend their module.",
            )

    def receive(
        self,
        backward: BackwardPass,
        leaf: Operation,
        gradients: PerSampleGradients | None,
        given: list[Any],
    ) -> None:
        if gradients is None or torch_api.owner_of(leaf.leaf) in self.queries:
            super().receive(backward, leaf, gradients, given)


_HOW = "Pass {p: a tensor [Q, *p.shape] for p in model.parameters()}."


def _checked(parameter: Any, queries: Any) -> Tensor:
    if not isinstance(parameter, Tensor) or not parameter.is_leaf:
        found = "a computed tensor" if isinstance(parameter, Tensor) else repr(parameter)
        raise TypeError(f"The keys of queries must be Parameter objects, not {found}. {_HOW}")
    what = f"The queries for a parameter of shape {list(parameter.shape)}"
    if not isinstance(queries, Tensor) or queries.is_complex():
        found = str(queries.dtype) if isinstance(queries, Tensor) else type(queries).__name__
        raise TypeError(f"{what} must be a real tensor, not {found}. {_HOW}")
    if hasattr(queries, "full_tensor"):
        raise TypeError(f"{what} are sharded, but each rank needs all. Pass their `full_tensor()`.")
    if not queries.ndim or queries.shape[1:] != parameter.shape:
        raise ValueError(
            f"{what} must have the shape [{', '.join(map(str, ['Q', *parameter.shape]))}], not "
            f"{list(queries.shape)}. For a single query, pass `query[None]`."
        )
    queries = queries.to_dense()
    # The pass adds to `.grad`, and an optimiser may step, before the last query has been read.
    changing = [torch_api.local_part(x) for x in (parameter, parameter.grad) if x is not None]
    addresses = [x.untyped_storage().data_ptr() for x in filter(torch_api.has_storage, changing)]
    return queries.clone() if queries.untyped_storage().data_ptr() in addresses else queries


class ProjectedGrad(GradientStatistic):
    """Writes `projected_grad`, [N, k] with k <= rank**2: random projections of the g_n.

    Their inner products are those of the g_n in expectation. Each g_n is seen as a matrix, and
    multiplied from both sides by random signs. A parameter of at most rank**2 numbers only has its
    signs flipped, so that its inner products are exact.

    The signs follow from the seed and from the parameter's name and shape, and from nothing else.

    Args:
        rank: What is left of each side of a matrix.
        seed: Results can be compared only if they have the same seed and rank.
    """

    def __init__(self, rank: int, seed: int = 0) -> None:
        if not isinstance(seed, numbers.Integral):
            raise ValueError(f"seed must be an integer, not {seed!r}.")
        super().__init__("projected_grad")
        self.rank: int = positive_integer(rank, "rank must be")
        self.seed: int = int(seed)

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        form, rank = gradients.form, self.rank
        samples, numel = form.samples, form.numel
        label = f"{self.seed} {torch_api.without_wrappers(gradients.name)} {list(form.shape)}"
        if numel <= rank**2:
            signs = _signs(f"{label} all", numel, 1, form.like.device)
            return form.explicit().reshape(samples, numel) * signs.T
        # The squarest matrix. That of a layer's weight is nearly always the layer's own.
        heights = itertools.accumulate(form.shape, operator.mul)
        height = min(heights, key=lambda rows: rows + numel // rows)
        width = numel // height
        if 1 in (height, width):
            height = width = math.isqrt(numel - 1) + 1
            flat = form.explicit().reshape(1, samples, numel)
            form = Dense(F.pad(flat, (0, height * width - numel)))
        left = _signs(f"{label} left", height, rank, form.like.device)
        right = _signs(f"{label} right", width, rank, form.like.device)
        if not samples:
            return form.like.new_zeros(0, left.shape[1] * right.shape[1])
        reduced_sides = len([side for side in (height, width) if side > rank])
        return form.projected(left, right).flatten(1) / rank ** (reduced_sides / 2)

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        if len(backward.models.roots) < 2:
            return
        keys = Counter((name, leaf.leaf.shape) for leaf, name in backward.wanted.items())
        if alike := [name for (name, _), count in keys.items() if count > 1]:
            backward.warn(
                BpextWarning,
                f"Parameters of several extended modules share the name and shape of "
                f"{listed(alike)}, and so their projection. Do not add up their `projected_grad`, "
                "or extend one module that contains them all.",
            )

    def add_uses(self, existing: Any, other: Any) -> Any:
        return existing + other

    def merge_rule(self) -> MergeRule:
        return Concatenated(power=1).made_with([self.rank, self.seed])


@functools.lru_cache(maxsize=4096)
def _signs(label: str, size: int, rank: int, device: torch.device) -> Tensor:
    """Return a matrix [size, rank] of 1 and -1, or a diagonal one if that is no larger."""
    columns = rank if size > rank else 1
    # A hash, since torch's generators differ between devices and may between versions.
    data = hashlib.shake_128(label.encode()).digest(size * columns + 1)  # A buffer is never empty.
    signs = (torch.frombuffer(bytearray(data), dtype=torch.int8)[1:] & 2) - 1
    return (signs.view(size, rank) if columns == rank else signs.diag()).to(device)
