"""The entry point that makes an operator of each kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bpext.core.curvature.kronecker import LARGEST_FACTOR
from bpext.extensions.secondorder.columns import checked_mc_samples
from bpext.operators.base import CurvatureOperator
from bpext.operators.fitting import Options, fit
from bpext.operators.matrix_free import MatrixFree
from bpext.operators.problem import Problem
from bpext.study.normalizers import Stated
from bpext.utils.arguments import positive_integer

_MATRIX_FREE = "ggn", "hessian", "fisher"
_KRONECKER = "kfac", "ekfac"


@torch.inference_mode(False)
def curvature_operator(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor] | None,
    batches: Iterable[Any],
    kind: str = "ggn",
    *,
    columns: str = "sampled",
    mc_samples: int = 1,
    joint_bias: bool = True,
    largest_factor: int = LARGEST_FACTOR,
    seed: int = 0,
    group: distributed.ProcessGroup | None = None,
    progress: bool = True,
    unpack: Callable[[Any], tuple[Any, Any]] | None = None,
    forward: Callable[[nn.Module, Any], Any] | None = None,
    normalizer: Stated = None,
) -> CurvatureOperator:
    """Return the curvature of the loss over all the batches, in the model's trainable parameters.

    The model and the loss need not be extended, and are left as they were. `progress`, `unpack`,
    `forward` and `normalizer` are those of `accumulate`.

    Args:
        model: The model, which must not be random: call `eval()` if it has dropout.
        loss: As for `accumulate`. Its own parameters count as constants.
        batches: As for `accumulate`, but they must give the same samples in every reading.
        kind: "ggn", "hessian" and "fisher" (the empirical one) read the batches for each product.
            "diag_ggn", "kfac" and "ekfac" are computed now.
        columns: What "kfac" and "ekfac" are made from: "sampled" or "exact" columns of the
            Gauss-Newton matrix, or the "empirical" gradients, to approximate "fisher".
        mc_samples: The number of sampled columns.
        joint_bias: Let a layer's weight and bias share one factored block, and not have one each.
        largest_factor: A wider factor is replaced by its diagonal.
        seed: For the sampled columns. The global generator is neither read nor moved.
        group: Cover the batches of all these ranks. Each must make this call, and with the first
            three kinds also every product and solve, with the same vectors.
    """
    if kind not in (kinds := (*_MATRIX_FREE, "diag_ggn", *_KRONECKER)):
        raise ValueError(f"kind must be one of {kinds}, not {kind!r}.")
    options = checked_options(columns, mc_samples, joint_bias, largest_factor)
    if kind not in _KRONECKER and options != Options():
        raise ValueError(
            f'columns, mc_samples, joint_bias and largest_factor belong to "kfac" and "ekfac". '
            f'Leave them out for "{kind}".'
        )
    problem = Problem(model, loss, batches, group, progress, unpack, forward, normalizer, seed)
    problem.ranks.require_same("kinds or options", (kind, *options))
    return MatrixFree(kind, problem) if kind in _MATRIX_FREE else fit(problem, kind, options)


def checked_options(columns: str, mc_samples: int, joint_bias: bool, largest: int) -> Options:
    if columns not in ("sampled", "exact", "empirical"):
        raise ValueError(f'columns must be "sampled", "exact" or "empirical", not {columns!r}.')
    if checked_mc_samples(mc_samples) > 1 and columns != "sampled":
        raise ValueError(f"{columns} columns are not sampled. Leave mc_samples out.")
    largest = positive_integer(largest, "largest_factor must be")
    return Options(columns, mc_samples, bool(joint_bias), largest)
