"""Per-sample gradients and curvature by plain autograd, one backward pass at a time.

This is what `check` compares with, so it uses nothing of the engine.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core.recording.records import tensors_in
from bpext.core.torch_api import uses_batch_statistics
from bpext.diagnosis.trial import call_on_copies, map_tensors, same_state_afterwards
from bpext.errors import UnsupportedError

#: One tensor for each trainable parameter.
PerParameter = list[Tensor]

_NOBODY = -1
_WAY_OUT = (
    "Call `model.eval()` if it has dropout, let it return a tensor with the samples along "
    "`batch_dim`, or pass the expected results as `references`."
)


class Problem(NamedTuple):
    """A model, a loss and one batch."""

    model: nn.Module
    loss: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any
    batch_dim: int

    def loss_of(self, outputs: Any) -> Tensor:
        loss = self.loss(outputs) if self.targets is None else self.loss(outputs, self.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "The loss must return one number that depends on a trainable parameter. Use "
                'reduction="mean" or "sum", and do not detach it.'
            )
        return loss.reshape(())

    def outputs(self) -> Any:
        return call_on_copies(self.model, self.args, self.kwargs)

    def length(self, tensor: Tensor) -> int | None:
        """Give the length of `batch_dim`, if the tensor has that axis."""
        dim = self.batch_dim
        return tensor.shape[dim] if -tensor.ndim <= dim < tensor.ndim else None

    def only(self, sample: int, samples: int) -> Problem:
        """Cut the problem down to a batch of one."""

        def cut(tensor: Tensor) -> Tensor:
            if self.length(tensor) == samples:
                return tensor.narrow(self.batch_dim, sample, 1)
            return tensor[sample : sample + 1] if tensor.shape == (samples,) else tensor

        args, kwargs, targets = map_tensors(cut, (self.args, self.kwargs, self.targets))
        return self._replace(args=args, kwargs=kwargs, targets=targets)


class SampleLoop:
    """A loop of backward passes, each with the gradient of all samples but one zeroed.

    Where the outputs do not hold the samples, each sample is run as a batch of its own. A graph
    that a backward pass uses up is made anew for each pass.

    Args:
        problem: What to differentiate.
        parameters: With respect to what.
        has_penalty: A gradient that bypasses the outputs belongs to no sample.

    Attributes:
        total: The gradient of the loss, from the first pass through a fresh graph.
        reached: Whether the loss depends on each parameter.
    """

    def __init__(self, problem: Problem, parameters: Sequence[Tensor], has_penalty: bool) -> None:
        self.problem, self.parameters, self.has_penalty = problem, parameters, has_penalty
        self._forward()
        found = torch.autograd.grad(self.loss, parameters, None, True, allow_unused=True)
        self.reached = [grad is not None for grad in found]
        self.total = [grad if grad is None else grad.to_dense().clone() for grad in found]
        self._graph_lasts = self._can_repeat()

    def _can_repeat(self) -> bool:
        """Tell whether a second pass through the graph gives the same gradient."""
        try:
            again = _gradient(self.loss, self.parameters)
        except Exception:  # Whatever a Function or a hook raises when its state is gone.
            return False
        return all(x is None or torch.equal(x, y) for x, y in zip(self.total, again))

    def _renew(self) -> None:
        if not self._graph_lasts:
            self._forward()

    def _forward(self) -> None:
        problem = self.problem
        self._batch_norm_inputs: list[Tensor] = []
        with ExitStack() as hooks:
            hooks.enter_context(same_state_afterwards(problem.model))
            for module in problem.model.modules():
                if uses_batch_statistics(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._note_batch_norm))
            outputs = problem.outputs()
            self.loss = problem.loss_of(outputs)
        found = {id(x): x for x in tensors_in(outputs) if x.grad_fn is not None}.values()
        inputs = tensors_in((problem.args, problem.kwargs))
        self.samples = next(filter(None, map(problem.length, [*inputs, *found])), 1)
        lengths = list(filter(None, map(problem.length, found)))
        if lengths and lengths[0] > 1 and all(length % self.samples for length in lengths):
            self.samples = lengths[0]  # No output is a fold of the input's axis.
        self.anchors = [x for x in found if problem.length(x) == self.samples]

    def _note_batch_norm(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not args or not args[0].requires_grad:
            return args
        self._batch_norm_inputs.append(args[0].clone())
        return (self._batch_norm_inputs[-1],)

    @functools.cached_property
    def gradients(self) -> PerParameter:
        """The per-sample gradients, [N, *P]."""
        return self._stacked(self._sample_gradients(create_graph=False), self.samples)

    @functools.cached_property
    def hessian_diagonal(self) -> PerParameter:
        """The Hessian's diagonal. It takes a backward pass for each number of each parameter."""
        self._renew()
        return self._diagonals(_gradient(self.loss, self.parameters, create_graph=True))

    @functools.cached_property
    def sample_hessian_diagonals(self) -> PerParameter:
        """The diagonals of the samples' Hessians, [N, *P]."""
        diagonals = map(self._diagonals, self._sample_gradients(create_graph=True))
        return self._stacked(diagonals, self.samples)

    def gauss_newton_factors(self) -> Iterator[tuple[Tensor, PerParameter]]:
        """Yield the loss's Hessian [D, D] in each sample's outputs, and their Jacobians [D, *P]."""
        places = range(len(self.anchors))
        last = [a for a in places if not any(self._feeds(a, b) for b in places)]
        if not last:
            raise UnsupportedError(f"`check` finds no output that holds the samples. {_WAY_OUT}")
        self._renew()
        outputs = [self.anchors[place] for place in last]
        slopes = _gradient(self.loss, outputs, create_graph=True)
        for sample in range(self.samples):

            def own(tensors: Sequence[Tensor], sample: int = sample) -> Tensor:
                dim = self.problem.batch_dim
                return torch.cat([x.select(dim, sample).flatten() for x in tensors])

            hessian = torch.stack([own(_gradient(slope, outputs)) for slope in own(slopes)])
            if not hessian.any():
                hessian = own(list(map(_log_softmax_curvature, outputs, slopes))).diag()
            rows = (self._row(own, last, index) for index in range(len(hessian)))
            yield hessian, self._stacked(rows, len(hessian))

    def _row(self, own: Callable[..., Tensor], places: list[int], index: int) -> PerParameter:
        self._renew()
        return _gradient(own([self.anchors[place] for place in places])[index], self.parameters)

    def _feeds(self, first: int, second: int) -> bool:
        """Tell whether the second anchor is another one, and was computed from the first."""
        if first == second:
            return False
        self._renew()
        end, start = self.anchors[second].sum(), self.anchors[first]
        return torch.autograd.grad(end, start, None, True, allow_unused=True)[0] is not None

    def _stacked(self, rows: Iterator[PerParameter], count: int) -> PerParameter:
        stacks = [p.new_empty(count, *p.shape) for p in self.parameters]
        for index, row in enumerate(rows):
            for stack, value in zip(stacks, row):
                stack[index] = value.detach()
        return stacks

    def _diagonals(self, grads: PerParameter) -> PerParameter:
        diagonals = [p.new_zeros(p.shape) for p in self.parameters]
        for diagonal, grad, parameter in zip(diagonals, grads, self.parameters):
            for index, entry in enumerate(grad.flatten()):
                diagonal.view(-1)[index] = _gradient(entry, [parameter])[0].flatten()[index]
        return diagonals

    def _sample_gradients(self, create_graph: bool) -> Iterator[PerParameter]:
        bypassing = self._masked(_NOBODY, create_graph)
        if any(bool(grad.any()) for grad in bypassing) and not (self.has_penalty and self.anchors):
            yield from self._one_by_one(create_graph)
            return
        for sample in range(self.samples):
            yield list(map(torch.sub, self._masked(sample, create_graph), bypassing))

    @functools.cached_property
    def _batch_norm_grads(self) -> list[Tensor]:
        if any(len(x) != self.samples for x in self._batch_norm_inputs):
            raise UnsupportedError(
                "`check` cannot tell each sample's share behind a BatchNorm layer whose input does "
                "not have the samples on axis 0. Call `model.eval()`."
            )
        self._renew()
        return _gradient(self.loss, self._batch_norm_inputs) if self._batch_norm_inputs else []

    def _masked(self, sample: int, create_graph: bool) -> PerParameter:
        """Differentiate the loss with the gradient of all other samples zeroed."""

        def keep(grad: Tensor | None, dim: int) -> Tensor | None:
            if grad is None:
                return None
            mask = torch.arange(self.samples, device=grad.device) == sample
            return grad.movedim(dim, -1).where(mask, 0).movedim(-1, dim)

        # Below BatchNorm, a sample's share is its own row of the whole batch's gradient.
        shares = [keep(grad, 0) for grad in self._batch_norm_grads]
        self._renew()
        with ExitStack() as hooks:
            for anchor in self.anchors:
                hook = functools.partial(keep, dim=self.problem.batch_dim)
                hooks.enter_context(anchor.register_hook(hook))
            for tensor, share in zip(self._batch_norm_inputs, shares):
                hooks.enter_context(tensor.register_hook(lambda _, share=share: share))
            return _gradient(self.loss, self.parameters, create_graph)

    def _one_by_one(self, create_graph: bool) -> Iterator[PerParameter]:
        """Run each sample as a batch of its own, and weigh it as the batch's loss does."""
        singles = [self.problem.only(sample, self.samples) for sample in range(self.samples)]
        losses = [single.loss_of(single.outputs()) for single in singles]
        total, tolerance = torch.stack(losses).sum(), 100 * torch.finfo(self.loss.dtype).eps
        factors = [
            factor
            for factor in (1, 1 / self.samples)
            if torch.isclose(factor * total, self.loss, tolerance, 0)
        ]
        if not factors:
            raise UnsupportedError(
                "`check` has no per-sample loop for this model: its outputs do not hold all "
                "samples, and the batch's loss is neither the sum nor the mean of the losses of "
                f"single samples. {_WAY_OUT}"
            )
        for loss in losses:
            yield _gradient(factors[0] * loss, self.parameters, create_graph)


def _log_softmax_curvature(output: Tensor, slope: Tensor) -> Tensor:
    """Return the diagonal in log-probabilities that gives cross-entropy's Hessian in the logits."""
    for axis in range(output.ndim):
        if output.logsumexp(axis).abs().max() < torch.finfo(output.dtype).eps ** 0.5:
            return (-slope.sum(axis, keepdim=True) * output.exp()).detach()
    return torch.zeros_like(output)


def _gradient(value: Tensor, inputs: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    grads = torch.autograd.grad(value, inputs, None, True, create_graph, materialize_grads=True)
    return [grad.to_dense() for grad in grads]
