"""What `mark_samples` has stated. It lives in the graph, or for raw data in the watch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.operations import Edge
from bpext.core.recording import compiled_calls
from bpext.core.recording.calls import CallGraph, ModelCall
from bpext.core.recording.records import STATED, marked_data, thread
from bpext.core.samples.layout import Groups, Layout, from_ids
from bpext.core.samples.regions import EAGER_STEP
from bpext.core.samples.seeds import layout_of
from bpext.core.watch import reading
from bpext.core.watch.memory import Memory, Place, compact
from bpext.core.watch.tape import Sighting
from bpext.errors import SampleLayoutError

_ON_A_LAYER = "Mark the output of a trainable layer, or of the model, in its place."


class _OfView(NamedTuple):
    """A view's mark, on its base. An operation in place cuts the view's node out of the graph.

    Attributes:
        witness: It shares the base's version counter, which was at `version`, but not its memory.
    """

    layout: Layout | Groups
    view: Place
    base: Place
    witness: Tensor
    version: int

    def counts(self) -> bool:
        """Tell whether the mark speaks for the base. One on a part that nothing reads does not."""
        is_whole = torch.Size(self.view.shape).numel() == torch.Size(self.base.shape).numel()
        return is_whole or torch_api.version_of(self.witness) != self.version

    def on_base(self) -> Layout | Groups:
        try:
            owners = Memory(self.view, _owners(self.layout, self.view.shape)).read(self.base)
        except LookupError:
            raise SampleLayoutError(
                "A tensor that `mark_samples` was given repeats numbers for several samples, and "
                "what it views was changed in place. Mark a clone of it."
            ) from None
        return layout_or_groups(owners, self.base.shape, self.layout.samples)


@torch_api.hidden_from_modes
def _owners(layout: Layout | Groups, shape: tuple[int, ...]) -> Tensor:
    ids = layout.owner_tensor(shape, torch.device("cpu"))
    return compact(ids[(None,) * (len(shape) - ids.ndim)].int() + 1)


def layout_or_groups(owners: Tensor, shape: tuple[int, ...], samples: int) -> Layout | Groups:
    layout = layout_of(owners, shape, samples)
    return layout or from_ids(samples, range(owners.ndim), owners.long() - 1)


def state(tensor: Tensor, layout: Layout | Groups) -> None:
    """Note the layout of a tensor with a history."""
    if thread.open_calls:
        thread.open_calls[0].model_call.watch.has_marks = True
    compiled_calls.thread.has_marks = True
    node: Any = tensor.grad_fn
    node.metadata.setdefault(STATED, {})[tensor.output_nr] = layout
    base: Any = torch_api.base_of(tensor)
    if base is None or base.grad_fn is None or not torch_api.has_storage(base):
        return
    if base.dtype is tensor.dtype and base.ndim:
        witness = base.detach()
        witness.data = witness.new_empty(0)
        places = Place.of(tensor), Place.of(base)
        note = _OfView(layout, *places, witness, torch_api.version_of(base))
        # The slots of such notes count down from -1.
        base.grad_fn.metadata.setdefault(STATED, {})[~base.output_nr] = note


def state_of_data(tensor: Tensor, layout: Layout | Groups) -> None:
    """Have the watch follow a tensor without a history: an input, or frozen features."""
    model_call = thread.open_calls[0].model_call if thread.open_calls else None
    axis = (model_call.batch_dim if model_call else 0) % tensor.ndim
    # Any other mark may be on a teacher's features, and agrees with the outputs anyway.
    says_more = layout != Layout(tensor.shape[axis], axis)
    owners = _owners(layout, tensor.shape)
    if model_call is None:
        marked_data[tensor] = owners, layout.samples
        thread.has_marked_data |= says_more
    elif any(parameter.requires_grad for parameter in model_call.module().parameters()):
        model_call.watch.mark(tensor, owners, layout.samples)
        model_call.unmet_mark |= says_more


def marks(graph: CallGraph) -> list[tuple[Edge, Layout | Groups]]:
    """Return the marked edges of this step, with their layouts."""
    stated = graph.survey.stated
    if graph.survey.compiled_models and thread.has_marked_data:
        thread.has_marked_data = False
        raise SampleLayoutError(
            "`mark_samples` was given a tensor without a history, which cannot be followed through "
            "a compiled model. Mark the model's output in its place."
        )
    picking = [call for call in graph.survey.compiled_calls if call.picks_rows]
    if picking and all(type(mark) is tuple for mark in stated.values()):
        raise SampleLayoutError(
            f"The compiled {type(picking[0].module()).__name__} has returned as many rows as it "
            "got samples, but it picks or folds rows, so two may be of one sample. State the "
            "sample of each row with `bpext.mark_samples(output, groups=...)`, or call "
            f"`bpext.mark_samples(output)` if each is one. {EAGER_STEP}"
        )
    if not stated and any(model_call.unmet_mark for model_call in graph.survey.model_calls):
        raise SampleLayoutError(
            "`mark_samples` was given a tensor without a history, from which no operation of "
            "PyTorch in the model's call leads to a trainable parameter. If it is an input, mark "
            f"the very tensor that the model is given. Or: {_ON_A_LAYER}"
        )
    present, found = set(map(id, stated.values())), []
    for (place, slot), mark in stated.items():
        if isinstance(mark, _OfView):
            if id(mark.layout) in present or (place, ~slot) in stated or not mark.counts():
                continue
            slot, mark = ~slot, mark.on_base()
        elif type(mark) is tuple:  # A compiled call's note of its output.
            size = graph.operations[place].shapes[slot][mark[0]]
            mark = Layout(mark[1], mark[0], size // mark[1])
        elif isinstance(mark, Sighting):
            model_call = graph.model_call_of(graph.operations[place])
            assert model_call is not None
            mark = _followed(model_call, mark)
        if edge := graph.edge(graph.scan.nodes[place], slot):
            found.append((edge, mark))
    return found


@torch_api.hidden_from_modes
def _followed(model_call: ModelCall, meeting: Sighting) -> Layout | Groups:
    watch = model_call.record.watch
    (found,) = reading.of_marks(watch.tape, [meeting], watch.marked_samples)
    if found.owners is None:
        cause = f"cannot be followed through `{found.gap}`" if found.gap else "are mixed"
        raise SampleLayoutError(
            f"The samples that `mark_samples` has stated for {type(model_call.module).__name__} "
            f"{cause} before they meet a trainable parameter. {_ON_A_LAYER}"
        )
    return layout_or_groups(found.owners, meeting.place.shape, watch.marked_samples)
