"""Offer BackPACK's methods on the stock layers' derivative objects, to callers with a module.

Each method calls the stock layer's function on `module.input0`, and binds the family to the
operations that this makes, just as a pass does.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from bpext.core.derivatives.basederivatives import BaseParameterDerivatives, Grads, Subsampling
from bpext.core.derivatives.families import OperationDerivatives
from bpext.core.forms import Dense, Form, Need, summarize
from bpext.core.graph.operations import Graph, Operation, Scan
from bpext.core.recording.holding import stand_in
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import Layout
from bpext.errors import UnsupportedError
from bpext.utils.constants import constant
from bpext.utils.overriding import defining_class, overrides
from bpext.utils.subsampling import spread

_PRODUCTS = {"weight": "_weight_jac_t_mat_prod", "bias": "_bias_jac_t_mat_prod"}


class StockDerivatives(OperationDerivatives, BaseParameterDerivatives):
    """Differentiates a stock layer with `weight` and `bias`.

    Attributes:
        samples_axis: Where the operation that reads the parameters has the samples.
    """

    params = tuple(_PRODUCTS)
    samples_axis = 0

    def needs_module(self) -> bool:
        names = "param_form", "param_mjp", "jac_t_mat_prod", "_jac_t_mat_prod", *_PRODUCTS.values()
        return overrides(self, defining_class(self, "kinds"), *names)

    def has_batch_axis(self, module: Any, input_shape: Sequence[int]) -> bool:
        return len(input_shape) > 1

    def param_form(
        self, param_str: str, module: Any, g_inp: Grads, g_out: Grads, mat: Tensor
    ) -> Form:
        method = _PRODUCTS.get(param_str)
        if method is None or overrides(self, StockDerivatives, "param_mjp", method):
            return super().param_form(param_str, module, g_inp, g_out, mat)
        return self._forms(param_str, module, [mat])[0]

    def _weight_jac_t_mat_prod(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._product("weight", *args, **kwargs)

    def _bias_jac_t_mat_prod(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._product("bias", *args, **kwargs)

    def _product(
        self,
        name: str,
        module: Any,
        g_inp: Grads,
        g_out: Grads,
        mat: Tensor,
        sum_batch: bool = True,
        subsampling: Subsampling = None,
    ) -> Tensor:
        # The whole batch takes part, since batch statistics and frequencies depend on all of it.
        count = len(module.input0)
        columns = spread(mat, 1, subsampling, count)
        forms = self._forms(name, module, columns.split(1) if sum_batch else [columns])
        if subsampling is not None:
            forms = [form.select(constant(subsampling, mat.device) % count) for form in forms]
        if sum_batch:
            return torch.stack([form.weighted_sum() for form in forms]).to(mat.dtype)
        return summarize(forms[0], [Need.DENSE])[Need.DENSE].to(mat.dtype)

    def _forms(self, name: str, module: Any, blocks: Sequence[Tensor]) -> list[Form]:
        """Return the form of the parameter `name` for each block of columns [V, N, *out]."""
        samples, shape = len(module.input0), getattr(module, name).shape
        if not blocks[0].numel():
            return [Dense(block.new_zeros(len(block), samples, *shape)) for block in blocks]
        path = self.operations_from(name, module, module.input0)
        for op, source in pairwise(path):  # Those above the layer's own only reshape or add.
            index = [edge and edge.op for edge in op.inputs].index(source)
            layout = Layout(samples, self.samples_axis, op.shapes[0][self.samples_axis] // samples)
            if op.kind in self.kinds and (bound := self.bind(op, index, {0: layout})):
                grads = (Cotangent(x.reshape(len(x), *op.shapes[0]), layout) for x in blocks)
                forms: list[Any] = [bound.form(op, index, {0: one}, {}) for one in grads]
                return [form.reshaped(shape) for form in forms]
        raise UnsupportedError(
            f"{type(self).__name__} cannot serve '{name}' of {type(module).__name__} for an input "
            f"of shape {list(module.input0.shape)}. Give the input an axis of samples first."
        )

    def operations_from(self, name: str, module: Any, inputs: Tensor) -> list[Operation]:
        """Call the stock layer, and list the operations from its output down to one tensor.

        That is a parameter, or "input". The call changes nothing, and runs no code of a subclass.
        """
        dtype = torch.promote_types(module.weight.dtype, inputs.dtype)
        state = dict(module.named_buffers(recurse=False))
        state |= {key: getattr(module, key) for key in self.params if hasattr(module, key)}
        state["input"] = inputs.contiguous()
        for key, tensor in state.items():
            if tensor is not None and tensor.is_floating_point():
                state[key] = tensor.to(dtype)
        varied = state[name] = state[name].detach().requires_grad_()
        stock = next((kind for kind in self.layers if isinstance(module, kind)), self.layers[0])
        layer = stand_in(module, stock, **state)
        has_size = getattr(module, "transposed", False) and hasattr(module, "input1")
        output_size = [module.input1] if has_size else []
        with torch.enable_grad():
            graph = Graph(Scan([stock.forward(layer, state["input"], *output_size)]))
        return graph.ordered(graph.leading_to(op for op in graph.order if op.leaf is varied))
