"""What `mark_samples` has stated. It lives in the metadata of the marked tensor's node."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.records import STATED, Footprint
from bpext.core.samples.layout import NOBODY, Groups, Layout, from_ids, layouts_of, regrouped
from bpext.errors import SampleLayoutError


class _OfView(NamedTuple):
    """A view's mark, on its base. An operation in place cuts the view's node out of the graph."""

    layout: Layout | Groups
    view: Footprint
    base: Footprint
    is_reshaped: bool
    #: It shares the base's version counter, which was at `version`, but not its memory.
    witness: Tensor
    version: int

    def counts(self) -> bool:
        """A mere part of the base that the loss does not read says nothing about the rest."""
        is_whole = math.prod(self.view.shape) == math.prod(self.base.shape)
        return is_whole or torch_api.version_of(self.witness) != self.version

    def on_base(self) -> Layout | Groups | None:
        (layout, view, base, is_reshaped, *_), cpu = self, torch.device("cpu")
        if is_reshaped:
            return regrouped(layout, view.shape, base.shape)
        memory = torch.full([base.capacity], NOBODY, dtype=torch.int32, device=cpu)
        places = torch.arange(base.capacity, device=cpu).as_strided(*view[1:4])
        owners = layout.owner_tensor(view.shape, cpu).to(memory).expand(view.shape)
        memory[places] = owners
        if not memory[places].equal(owners):
            return None
        ids = memory.as_strided(*base[1:4])
        fitting = layouts_of(ids.long(), layout.samples)
        return fitting[0] if fitting else from_ids(layout.samples, range(ids.ndim), ids)


def state(tensor: Tensor, layout: Layout | Groups) -> None:
    node: Any = tensor.grad_fn
    node.metadata.setdefault(STATED, {})[tensor.output_nr] = layout
    base: Any = torch_api.base_of(tensor)
    if base is None or base.grad_fn is None or not torch_api.has_storage(base):
        return
    if base.dtype is tensor.dtype and base.ndim:
        is_reshaped = base.numel() == tensor.numel() and base.is_contiguous()
        is_reshaped = is_reshaped and tensor.is_contiguous()
        witness = base.detach()
        witness.data = witness.new_empty(0)
        places = Footprint.of(tensor), Footprint.of(base)
        note = _OfView(layout, *places, is_reshaped, witness, torch_api.version_of(base))
        # The slots of such notes count down from -1.
        base.grad_fn.metadata.setdefault(STATED, {})[~base.output_nr] = note


def marks(graph: CallGraph) -> list[tuple[Any, Layout | Groups]]:
    """The marked edges of this step, with their layouts."""
    found, nodes = graph.survey.stated, graph.scan.nodes
    present, own = set(map(id, found.values())), []
    for (place, slot), mark in found.items():
        if slot < 0:
            if id(mark.layout) in present or (place, ~slot) in found or not mark.counts():
                continue
            slot, mark = ~slot, mark.on_base()
        if mark is None:
            raise SampleLayoutError(
                "A tensor that `mark_samples` was given repeats numbers for several samples, and "
                "what it views was changed in place. Mark a clone of it."
            )
        own.append((graph.edge(nodes[place], slot), mark))
    return own
