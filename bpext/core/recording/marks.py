"""Note a call's tensors in its record, and hang the record on the nodes of its outputs."""

from __future__ import annotations

from typing import Any
from weakref import ref

from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.recording.records import DISABLED, LINEAR_END, CallRecord
from bpext.core.torch_api import AddmmNode, ViewNode


def note_tensors(record: CallRecord, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    record.positional = len(args)
    named: Any = enumerate(args)
    if kwargs:
        named, record.keywords = (*named, *kwargs.items()), tuple(kwargs)
    found = record.others = []
    for key, x in named:
        if isinstance(x, Tensor) and not x.is_nested:
            node = x.grad_fn or (x if x.requires_grad else None)
            found.append((key, node, x.output_nr, x.shape, ref(x), torch_api.version_of(x)))


def mark_outputs(record: CallRecord, outputs: list[Tensor]) -> None:
    record.output_count = len(outputs)
    for index, tensor in enumerate(outputs):
        node: Any = tensor.grad_fn
        if node is None or tensor.is_nested:
            continue
        if not (record.spans(node) or _follows_from(record, node)):
            mark_passed_through(record, index, tensor, node)
            continue
        if not index:
            record.output, record.made_at = ref(tensor), torch_api.version_of(tensor)
        viewed = torch_api.base_of(tensor) if len(outputs) == 1 else None
        if (base := mark_linear_end(record, tensor, node, viewed)) is None:
            node.metadata[record] = *node.metadata.get(record, ()), index, tensor.output_nr, False
            base = mark_base(record, index, tensor)
        if record.arguments is not None or record.outermost:
            (base or node).register_hook(record.release_with_graph)
            torch_api.count_own_hooks(1)


def _follows_from(record: CallRecord, node: Any) -> bool:
    """Tell whether the node reads one of the call's, so that another thread made it meanwhile."""
    seen = {None, *(tensor[1] for tensor in record.tensors if not isinstance(tensor[1], Tensor))}
    unseen = [node] if record.start < record.end else []
    while unseen:
        if (node := unseen.pop()) not in seen:
            if record.spans(node):
                return True
            seen.add(node)
            unseen += [following for following, _ in node.next_functions]
    return False


def mark_passed_through(record: CallRecord, index: int, tensor: Tensor, node: Any) -> None:
    """Mark an argument that was returned. The full record would keep its node alive for ever."""
    bare = CallRecord(record.module)
    bare.start, bare.end, bare.positional = record.start, record.start, 0
    node.metadata[bare] = index, tensor.output_nr, False


def mark_linear_end(record: CallRecord, output: Tensor, node: Any, viewed: Any) -> Any:
    """Mark and return the product, if the call's last two nodes are a product and its view."""
    base: Any = viewed.grad_fn if type(node) is ViewNode and viewed is not None else None
    if type(base) is not AddmmNode or not record.start <= base._sequence_nr() == record.end - 2:
        return None
    base.metadata[record], record.view_shapes = LINEAR_END, (output.shape,)
    return base


def mark_base(record: CallRecord, index: int, view: Tensor) -> Any:
    """Mark and return the node of a tensor of this call that the output merely reshapes."""
    base = torch_api.base_of(view)
    node: Any = None if base is None else base.grad_fn
    if base is None or node is None or not record.spans(node) or view.is_nested:
        return None
    if view.numel() != base.numel() or not (view.is_contiguous() and base.is_contiguous()):
        return None
    node.metadata[record] = *node.metadata.get(record, ()), index, base.output_nr, True
    record.view_shapes = {**(record.view_shapes or {}), index: view.shape}
    return node


def mark_disabled(record: CallRecord, module: nn.Module, outputs: list[Tensor]) -> None:
    if record.outermost and any(p.requires_grad for p in module.parameters()):
        for tensor in outputs:
            for part in (tensor, torch_api.base_of(tensor)):
                node: Any = None if part is None else part.grad_fn
                if node is not None and record.spans(node):
                    node.metadata[DISABLED] = type(module).__name__
