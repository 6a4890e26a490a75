"""Per-sample gradients in the style of `torch.nn.utils`, with no `extend` and no block."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from bpext.core.engine import dispatch
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Need
from bpext.core.graph.operations import Operation
from bpext.core.recording import records
from bpext.core.recording.records import ModelCallRecord
from bpext.core.torch_api import owner_of
from bpext.errors import SampleLayoutError, UsageError
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients, as_result
from bpext.instrument import temporarily_extended


def call_for_per_sample_grads(
    module: nn.Module,
    *,
    batch_size: int | None = None,
    loss_reduction: str = "sum",
    batch_first: bool = True,
) -> Callable[..., Any]:
    """Return a function that calls `module`, so that `backward` then fills `p.grad_sample`.

    `grad_sample` has the shape [N, *P]. `.grad` is filled as usual.

    Args:
        module: Any module. It is left as it was.
        batch_size: The number of samples, if the inputs and outputs do not tell.
        loss_reduction: "sum" or "mean". For "mean" the loss's 1/N is undone.
        batch_first: The samples lie along axis 0 of the inputs, and not along axis 1. If that
            axis does not reach the outputs, they lie along the same axis of the outputs.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"call_for_per_sample_grads needs an nn.Module, not {module!r}.")
    if loss_reduction not in ("sum", "mean"):
        raise UsageError(f'loss_reduction must be "sum" or "mean", not {loss_reduction!r}.')
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise UsageError(f"batch_size must be a positive integer or None, not {batch_size!r}.")
    for name, parameter in module.named_parameters():
        if getattr(parameter, "grad_sample", None) is not None:
            raise UsageError(
                f"'{name}' still has a `grad_sample`, to which the new one would be added. "
                "Set it to None, or delete it, after each step."
            )

    def attach(model_call: ModelCallRecord) -> None:
        model_call.order = _Order(module, batch_size, loss_reduction == "mean")
        model_call.samples = batch_size or model_call.samples

    @functools.wraps(module.forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with temporarily_extended(module, 0 if batch_first else 1), _on_model_call(attach):
            return module(*args, **kwargs)

    return call


@contextmanager
def _on_model_call(action: Callable[[ModelCallRecord], None]) -> Iterator[None]:
    """Make the next call an outermost one, even inside another model, and pass it to `action`."""
    thread = records.thread
    previous = thread.on_model_call, thread.open_calls
    thread.on_model_call, thread.open_calls = action, []
    try:
        yield
    finally:
        thread.on_model_call, thread.open_calls = previous


class _Order:
    """A request that needs no block. It lives in the graph of a forward call.

    Attributes:
        fulfil: Stops watching the engine for it, as the end of the graph does.
    """

    def __init__(self, module: nn.Module, batch_size: int | None, mean: bool) -> None:
        self.parameters = {id(parameter) for parameter in module.parameters()}
        self.batch_size, self.mean = batch_size, mean
        dispatch.hold()
        self.fulfil = weakref.finalize(self, dispatch.release)

    @staticmethod
    def extension(orders: Sequence[_Order]) -> GradientStatistic:
        """Make the extension that serves all the orders of a pass."""
        return _GradSample(orders)


class _GradSample(GradientStatistic):
    needs = (Need.DENSE,)

    def __init__(self, orders: Sequence[_Order]) -> None:
        super().__init__("grad_sample")
        self.orders = {key: order for order in orders for key in order.parameters}

    def discard(self, parameters: Iterable[Tensor]) -> None:
        """Passes add up, as they do in `torch.nn.utils`."""

    def evaluate(self, gradients: PerSampleGradients) -> Tensor:
        return gradients.dense()

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        for leaf in plan.leaves:
            order, found = self.orders.get(id(owner_of(leaf.leaf))), plan.layouts.batch_size(leaf)
            if order is not None and order.batch_size not in (None, found):
                raise SampleLayoutError(
                    f"batch_size is {order.batch_size}, but '{backward.wanted[leaf]}' met {found} "
                    "samples. Correct `batch_size` or `batch_first`."
                )
        backward.require_memory(self, plan, copies=1)
        if not backward.request.keep_graph and not backward.request.inputs:
            for order in set(self.orders.values()):
                backward.at_end(order.fulfil)

    def receive(
        self,
        backward: BackwardPass,
        leaf: Operation,
        gradients: PerSampleGradients | None,
        given: list[Any],
    ) -> None:
        order = self.orders.get(id(owner_of(leaf.leaf)))
        if order is not None and gradients is not None:
            result = self.evaluate(gradients)
            result = as_result(result * len(result) if order.mean else result, leaf)
            earlier = getattr(leaf.leaf, self.savefield, None)
            backward.publish(self, leaf, result if earlier is None else earlier + result)
