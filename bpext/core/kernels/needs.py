"""The statistics that can be asked of a parameter's per-sample gradients."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Need(enum.Enum):
    """A statistic of the gradients g[v, n] of a parameter of shape P.

    Those that speak of g[n] are for forms with one column.
    """

    DENSE = "g itself, [V, N, *P]"
    TOTAL = "the sum of g[n] over samples, P"
    SQUARED_NORMS = "the squared norm of each g[n], [N]"
    SUM_OF_SQUARES = "the squares summed over columns and samples, P"
    SAMPLE_SQUARES = "the squares summed over columns, [N, *P]"
    VARIANCE = "the variance of g[n] over samples, without Bessel's correction, P"
    DOTS = "the inner products of g[n] and g[m], [N, N]"

    __hash__ = object.__hash__  # Enum's own runs in Python, for every set that a step builds.


Summary = dict[Need, Tensor]


def by_parameter(found: Mapping[Need, Sequence[Tensor]]) -> list[Summary]:
    """Turn a compiled program's values for each need into a summary for each parameter."""
    summaries = [dict(zip(found, values)) for values in zip(*found.values())]
    if Need.DENSE in found:
        for summary in summaries:
            summary[Need.DENSE] = summary[Need.DENSE][None]
    return summaries


def of_all_rows(parts: Sequence[Summary], shape: Sequence[int]) -> Summary:
    """Join the summaries of consecutive rows of a matrix, and empty them. None may be `DENSE`."""
    found: Summary = {}
    for need in list(parts[0]):
        values = [part.pop(need) for part in parts]
        is_norm = need is Need.SQUARED_NORMS
        found[need] = torch.stack(values).sum(0) if is_norm else torch.cat(values).view(*shape)
    return found
