"""Run a Function's `backward` so that its result shows every path that a gradient could take.

A zero in a saved tensor, or a mask that is off, hides a path that another step may take. So this
run replaces the result of each operation on the gradient by positive noise wherever it depends on
the gradient. That takes operations whose pattern of dependence follows from the shapes alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph.isolation import Grads, Isolation
from bpext.core.graph.kinds import names
from bpext.core.graph.snapshot import reachable
from bpext.core.torch_api import Operator, storage_id, tensors_in
from bpext.utils.generators import host_streams

#: Elementwise, but not tagged so in every version of torch.
_ELEMENTWISE = names(
    "masked_fill where threshold_backward hardtanh_backward leaky_relu_backward elu_backward "
    "gelu_backward silu_backward mish_backward softplus_backward native_dropout_backward"
)
#: Positive numbers cannot cancel in these.
_MOVEMENTS = names(
    "alias detach view unsafe_view reshape_alias squeeze unsqueeze expand t transpose permute "
    "slice select split split_with_sizes unbind cat stack copy to_copy lift_fresh fill zero "
    "slice_backward select_backward sum mean max amax linalg_vector_norm"
)
#: Linear in the gradient, with factors that the other operands give.
_PRODUCTS = names(
    "mm bmm mv addmm baddbmm convolution convolution_backward native_layer_norm_backward "
    "softmax_backward_data log_softmax_backward_data"
)
_READS_ON_HOST = names("tolist numpy __array__")
_READING_TAGS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class Flow(Isolation):
    """The mode of one such run.

    Attributes:
        depends_on_values: In another step the gradient may take other paths.
        factors: The absolute values of the Python floats that the gradient was combined with.
    """

    def __init__(self) -> None:
        super().__init__()
        self.depends_on_values = False
        self.factors: set[float] = set()
        #: The storages whose numbers come from the gradient.
        self._carriers: set[int | None] = set()
        self._may_run_kernel = False
        self._may_have_index = False

    def call_node(self, node: torch_api.Node, grads: Grads) -> list[Tensor | None]:
        """Run a Python Function, and return the pattern of its gradient for each input."""
        state = *torch_api.function_tensors(node), *reachable(vars(node))
        has_index = any(_is_index_or_mask(x) for x in state if isinstance(x, Tensor))
        self._carriers.update(map(storage_id, tensors_in(grads)))
        streams = host_streams()
        results = super().call_node(node, grads)
        self.depends_on_values |= host_streams() != streams
        if self._may_run_kernel or not all(map(self._carries, tensors_in(results))):
            # What a kernel does cannot be seen, but only what it may have been given.
            self.depends_on_values |= has_index or self._may_have_index
        return results

    def before_method(self, name: str, tensor: Tensor) -> None:
        super().before_method(name, tensor)
        self.depends_on_values |= name in _READS_ON_HOST
        if name in ("data_ptr", "__dlpack__"):
            self._may_run_kernel |= self._carries(tensor)
            self._may_have_index |= not tensor.is_floating_point()

    def call(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        carriers = list(filter(self._carries, tensors_in(args)))
        if self.depends_on_values or not torch_api.is_aten(operator):
            self._may_run_kernel |= bool(carriers)
            self.depends_on_values |= torch_api.is_higher_order(operator)
            return super().call(operator, args, kwargs)
        name = torch_api.schema_of(operator).name
        if not tensors_in(args) or name.startswith("new_") or name.endswith("_like"):
            self._may_run_kernel |= "empty" in name  # A kernel in C++ shows in nothing else.
            carriers = []
            result = operator(*args, **kwargs)
        elif name in _MOVEMENTS:
            result = operator(*args, **kwargs)
            if carriers and name in ("select", "unbind") and args[0].any():
                # An empty slice is an absent sample's, and any list may say where that goes.
                self.depends_on_values |= not all(x.any() for x in tensors_in(result))
        elif _is_elementwise(operator, name, args, carriers):
            result = self._elementwise(operator, args, kwargs, carriers)
        elif _is_product(operator, name, args, carriers):
            result = (
                self._product(operator, args, kwargs) if carriers else operator(*args, **kwargs)
            )
        else:
            self._may_have_index = True
            reads_values = any(tag in operator.tags for tag in _READING_TAGS)
            self.depends_on_values |= bool(carriers) or reads_values
            result = operator(*args, **kwargs)
        storages = set(map(storage_id, tensors_in(result)))
        self.depends_on_values |= None in storages and bool(carriers)  # It is sparse.
        if carriers:
            self._carriers |= storages
        else:  # A new storage may take the place of one that was freed.
            self._carriers -= storages - set(map(storage_id, tensors_in([*args, *kwargs.values()])))
        return result

    def _carries(self, value: object) -> bool:
        return isinstance(value, Tensor) and storage_id(value) in self._carriers

    def _elementwise(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], carriers: list[Tensor]
    ) -> Any:
        reached = sum(x != 0 for x in carriers)
        result = operator(*args, **kwargs)
        if carriers:
            self.factors.update(abs(x) for x in (*args, *kwargs.values()) if isinstance(x, float))
            _fill_with_noise(tensors_in(result), reached)
        return result

    def _product(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        args = list(args)
        for number, value in enumerate(args):
            if isinstance(value, Tensor) and not self._carries(value):
                self.depends_on_values |= value.layout is not torch.strided
                args[number] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
                _fill_with_noise([args[number]], 1)
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            _fill_with_noise([tensor], tensor != 0)
        return result


def _is_elementwise(operator: Operator, name: str, args: Any, carriers: list[Tensor]) -> bool:
    if name == "index_put":  # As in `grad[x < 0] = 0`, which moves nothing.
        return len(carriers) == 1 and carriers[0] is args[0]
    return name in _ELEMENTWISE or torch.Tag.pointwise in operator.tags


def _is_product(operator: Operator, name: str, args: Any, carriers: list[Tensor]) -> bool:
    is_in_place = bool(torch_api.written_by(operator, args, {}))
    return name in _PRODUCTS and len(carriers) <= 1 and not is_in_place


def _fill_with_noise(tensors: Iterable[Tensor], where: Tensor | int) -> None:
    for tensor in tensors:
        tensor.copy_((torch.rand(tensor.shape, device=tensor.device) + 1) * where)


def _is_index_or_mask(tensor: Tensor) -> bool:
    """Tell whether a tensor may route samples. A matrix that keeps them apart is half zeros."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not torch_api.has_storage(tensor):
        return True
    return bool(2 * (tensor != 0).sum() <= tensor.numel())
