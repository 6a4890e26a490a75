"""How a derivative object serves the operations of its family of layers.

It is bound to an operation once, when the plan is made, whether that operation came from a module,
from a functional call or from autocast. An operation that none serves is run once for each sample,
so these add speed only.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from bpext.core.forms import Form
from bpext.core.graph import kinds
from bpext.core.graph.nodes import InputProduct, layer_input_product
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.needs import Need
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout

Cotangents = Mapping[int, Cotangent]
#: What the inputs of one operation have computed for each other, in this step.
Memo = dict[Any, Any]
#: The layout of each output, by slot; `None` if each sample has a whole gradient of its own.
OutputLayouts = Mapping[int, Layout] | None


class Bound(NamedTuple):
    """A way to the per-sample gradients of one input of an operation. It holds no tensor or size.

    Attributes:
        form: Takes the operation, the input's index, the cotangents and the memo. If it returns
            `None`, the node serves the input.
        replaces_autograd: The form's total is the input's gradient, and costs no more.
        edge: The tensor that the form is for, if that lies beyond the input.
        is_bias: The input is the bias of a linear layer or a convolution.
        rows: If `form` treats the rows of the output alike, and reads no saved tensor but those
            that have the same rows, their names. Operations whose `form`s compare equal can then
            be laid end to end.
    """

    form: Callable[[Operation, int, Cotangents, Memo], Form | None]
    replaces_autograd: bool = False
    edge: Edge | None = None
    is_bias: bool = False
    rows: tuple[str, ...] | None = None


class DirectStatistic(Protocol):
    """A way to one statistic of an operation's shared inputs that makes no form.

    Attributes:
        method: What `explain` calls it.
    """

    method: str

    def read(
        self, op: Operation, grad: Tensor, wants_total: Sequence[bool]
    ) -> list[tuple[Tensor, Tensor | None]] | None:
        """Return each input's value, and its gradient if wanted; `None` if forms must serve."""


class OperationDerivatives:
    """The derivatives of the operations that a family of layers is made of.

    Attributes:
        layers: The classes of module in the family.
        kinds: Those of its operations. A class that lists them starts a family of its own.
        params: The parameters that it can also serve for a caller with a module.
    """

    layers: tuple[type[nn.Module], ...] = ()
    kinds: Collection[str] = ()
    params: Sequence[str] = ()

    def needs_module(self) -> bool:
        """Tell whether a module's calls must be served through the module, and not by `bind`."""
        return False

    def layer_of(self, op: Operation, layouts: OutputLayouts) -> type[nn.Module] | None:
        """Return the class whose rule is to serve `op`; `None` if it is another family's."""
        return self.layers[0]

    def bind(self, op: Operation, index: int, layouts: OutputLayouts) -> Bound | None:
        """Return the way to the form of input `index`, if there is a fast one."""
        return None

    def bind_input(self, op: Operation, wanted: Collection[int]) -> InputProduct | None:
        """Return the way to carry columns to the layer's input, if it beats calling the node."""
        return layer_input_product(op, wanted)

    def bind_statistic(
        self, op: Operation, bounds: Mapping[int, Bound | None], layouts: OutputLayouts, need: Need
    ) -> DirectStatistic | None:
        """Return a way to `need` alone that beats the forms of `bounds`, if there is one."""
        return None


def sample_axis(layouts: OutputLayouts, or_groups: bool = False) -> int | None:
    """Return the samples' axis in an operation's only output; `None` if shared, -1 for others.

    Owners along several axes count as others, unless `or_groups` asks for the last of those axes.
    """
    if layouts is None:
        return None
    is_single = list(layouts) == [0] and (or_groups or type(layouts[0]) is Layout)
    return layouts[0].axis if is_single else -1


def past_copies(edge: Edge, transposes: bool = False) -> tuple[Edge, bool]:
    """Skip the casts and copies of a parameter, which leave a form as it is.

    With `transposes`, skip those of a matrix too, and tell whether they leave it transposed.
    """
    transposed = False
    while edge.op.source is not None:
        kind = edge.op.kind
        if kind == "T" and transposes:
            transposed = not transposed
        elif kind not in kinds.COPIES or edge.dtype.is_complex:
            break
        edge = edge.op.input(0)
    return edge, transposed


def may_view_parameter(edge: Edge | None) -> bool:
    """Tell whether an optimiser that steps during the pass may change this tensor."""
    while edge is not None and edge.op.kind in _VIEWS:
        edge = edge.op.inputs[0]
    return edge is not None and isinstance(edge.op.leaf, nn.Parameter)


_VIEWS = (kinds.REARRANGEMENTS - {"Clone", "ToCopy"}) | {
    *("Expand", "Slice", "Select", "Unbind", "AsStrided", "Diagonal", "Unfold")
}
