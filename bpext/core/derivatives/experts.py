"""Derivatives of a grouped matrix product, in which each run of rows has its own weight."""

from __future__ import annotations

from itertools import pairwise

import torch

from bpext.core.derivatives.families import Bound, Cotangents, Memo, OutputLayouts, sample_axis
from bpext.core.forms import Form
from bpext.core.forms.composite import Slabs
from bpext.core.graph.operations import Operation
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import from_owners
from bpext.core.samples.transfer import groups_rows


def bind_experts(op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
    suits = index == 1 and sample_axis(layouts) == 0 and groups_rows(op)
    return Bound(_experts, True) if suits else None


def _experts(op: Operation, index: int, cotangents: Cotangents, memo: Memo) -> Form | None:
    (grads, layout), inputs = cotangents[0], op.tensor("self")
    assert layout is not None
    owners, parts = layout.owner_tensor([len(inputs)], torch.device("cpu")), {}
    for expert, (start, stop) in enumerate(pairwise([0, *op.tensor("offs").tolist()])):
        if stop > start or not expert:
            own = from_owners(layout.samples, 0, owners[start:stop])
            parts[expert] = Cotangent(grads[:, start:stop], own).product(inputs[start:stop], True)
    return Slabs(parts, op.input(1).shape[0])
