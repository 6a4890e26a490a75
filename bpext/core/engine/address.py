"""The key under which a tensor's quantity is kept in `SavedQuantities`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from bpext.core.graph.operations import Edge
from bpext.core.recording.binding import surviving
from bpext.core.recording.calls import CallGraph
from bpext.core.recording.kept import is_ordinary


class Address(NamedTuple):
    """A tensor of the forward pass: its `data_ptr`, and the `edge` that tells views apart.

    Attributes:
        role: What the tensor is to the rule that is running, if the quantity is in its format.
    """

    graph: CallGraph
    edge: Edge
    role: Hashable = None

    @property
    def data_ptr(self) -> int | None:
        """That of a module's argument or output while it lives. Freed memory is used again."""
        for call, outputs in self.graph.calls.items():
            keys: list[int | str | None] = [
                one.key for one in self.graph.arguments(call) if one.edge == self.edge
            ]
            if 0 in outputs and outputs[0].edge == self.edge:
                keys.append(None)
            for key in keys:
                if (tensor := surviving(call.record, key)) is not None and is_ordinary(tensor):
                    return tensor.data_ptr()
        return None
