"""What each result should be according to the per-sample loop, and how far one is from that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.forms import Dense
from bpext.diagnosis.sample_loop import SampleLoop
from bpext.errors import UnsupportedError
from bpext.extensions import firstorder
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients

#: A function of one parameter's per-sample gradients, or the results by parameter name.
Reference = Callable[[Tensor], Any] | Mapping[str, Any]

# Some gradients, such as that of an attention layer's key bias, are zero but for rounding. So
# entries this far below `rtol` times the model's largest count as noise.
_NOISE = 1e-3


class Context(NamedTuple):
    """What an expectation is computed from. `names` are those of the loop's parameters."""

    extension: BackpropExtension
    loop: SampleLoop
    names: list[str]
    rtol: float

    def chosen(self, tensor: Tensor) -> Tensor:
        """Take the rows of the extension's samples, in float64."""
        indices = self.extension.get_subsampling()
        return _precise(tensor if indices is None else tensor[indices])


class _Expected(NamedTuple):
    """A value, how far rounding may move it, and what makes a result comparable with it."""

    value: Any
    noise: float
    view: Callable[[Any], Any] = lambda result: result


Expectation = Callable[[Context], Iterator[_Expected | None]]

_STATISTICS: dict[type[GradientStatistic], Callable[[Tensor], Tensor]] = {
    firstorder.BatchGrad: lambda g: g,
    firstorder.BatchL2Grad: lambda g: _flat(g).square().sum(1),
    firstorder.SumGradSquared: lambda g: g.square().sum(0),
    firstorder.Variance: lambda g: g.var(0, correction=0),
    firstorder.BatchDotGrad: lambda g: _flat(g) @ _flat(g).T,
}


def expectation_for(extension: BackpropExtension, reference: Reference | None) -> Expectation:
    """Choose the function that gives the expected result of each parameter."""
    if isinstance(reference, Mapping):
        return lambda context: _with_floor([reference.get(name) for name in context.names], context)
    if reference is not None:
        return functools.partial(_statistic, lambda g, *_: reference(g))
    if isinstance(extension, firstorder.ClippedGrad):
        return functools.partial(_clipped, extension)
    if isinstance(extension, GradientStatistic):
        return functools.partial(_statistic, functools.partial(_formula, extension))
    if extension.savefield in _CURVATURE:
        return _CURVATURE[extension.savefield]
    raise UnsupportedError(
        f"`check` has no reference for {type(extension).__name__}. Pass references="
        f'{{"{extension.savefield}": f}}, where f maps the per-sample gradients [N, *P] of a '
        "parameter to its result, or is a dict of the results by parameter name. For a sampled "
        "or factored curvature, check the same rules with DiagGGNExact."
    )


def _formula(extension: GradientStatistic, g: Tensor, parameter: Tensor, name: str) -> Any:
    """Compute one parameter's result, by a formula here or else from explicit gradients."""
    evaluate = type(extension).evaluate
    if isinstance(extension, firstorder.GradDot):
        if (queries := extension.queries.get(parameter)) is None:
            return None
        if evaluate is firstorder.GradDot.evaluate:
            return _flat(g) @ _flat(_precise(queries)).to(g).T
    for kind, formula in _STATISTICS.items():
        if isinstance(extension, kind) and evaluate is kind.evaluate:
            return formula(g)
    return extension.evaluate(PerSampleGradients(Dense(g[None]), (), parameter, name))


def _statistic(formula: Callable[..., Any], context: Context) -> Iterator[_Expected | None]:
    """Expect a statistic, which rounding moves about as far as jitter in the gradients does."""
    gradients = context.loop.gradients
    size = _NOISE * context.rtol * max(map(_largest, gradients))
    for stack, *owner in zip(gradients, context.loop.parameters, context.names):
        chosen = context.chosen(stack)
        if (value := formula(chosen, *owner)) is None:
            yield None
            continue
        jittered = torch.empty_like(chosen).uniform_(-size, size).add_(chosen)
        moved = zip(_numbers(formula(jittered, *owner)), _numbers(value))
        noise = max((_largest(a - b) for a, b in moved if a.shape == b.shape), default=0.0)
        yield _Expected(value, noise)


def _clipped(extension: firstorder.ClippedGrad, context: Context) -> Iterator[_Expected | None]:
    gradients = dict(zip(map(id, context.loop.parameters), map(_precise, context.loop.gradients)))
    groups, totals = extension.max_norm, {}
    if not isinstance(groups, list):
        groups = [{"params": context.loop.parameters, "max_norm": groups}]
    for group in groups:
        own = {id(p): gradients[id(p)] for p in group["params"] if id(p) in gradients}
        norms = sum(_flat(stack).square().sum(1).cpu() for stack in own.values()) ** 0.5
        for key, stack in own.items():
            divisors = norms + extension.gamma if extension.normalize else norms
            factors = torch.as_tensor(group["max_norm"] / divisors).to(stack)
            factors = factors.nan_to_num(0, 0) if extension.normalize else factors.clamp(max=1)
            totals[key] = torch.tensordot(factors, stack, 1)
    return _with_floor(list(map(totals.get, gradients)), context)


def _with_floor(values: Sequence[Any], context: Context) -> Iterator[_Expected | None]:
    """Expect these values, up to a noise that the largest of them sets."""
    numbers = [x for value in values if value is not None for x in _numbers(value)]
    noise = _NOISE * context.rtol * max(map(_largest, numbers), default=0.0)
    return (None if value is None else _Expected(value, noise) for value in values)


def _per_sample(context: Context, read: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """Stack `read(H J, J)` over the samples, for each parameter's Jacobian J."""
    rows = [
        [read(torch.tensordot(hessian.to(j), j, 1), j) for j in map(_precise, jacobians)]
        for hessian, jacobians in context.loop.gauss_newton_factors()
    ]
    return [context.chosen(torch.stack(column)) for column in zip(*rows)]


def _ggn_diagonals(context: Context) -> list[Tensor]:
    return _per_sample(context, lambda left, right: (left * right).sum(0))


def _fingerprint(left: Tensor, right: Tensor) -> Tensor:
    """Stack the diagonal of left^T right, and its product with a fixed vector."""
    left, right = _flat(left), _flat(right)
    vector = torch.arange(right.shape[1]).to(right).cos()
    return torch.stack([(left * right).sum(0), left.T @ (right @ vector)])


def _square_root(context: Context) -> Iterator[_Expected | None]:
    """Expect the matrices that a square root stands for, since the root is not unique."""

    def view(root: Tensor) -> Tensor:
        return torch.stack([_fingerprint(one, one) for one in _precise(root).unbind(1)])

    expected = _with_floor(_per_sample(context, _fingerprint), context)
    return (one and one._replace(view=view) for one in expected)


_CURVATURE: dict[str, Expectation] = {
    "diag_ggn_exact": lambda c: _with_floor([x.sum(0) for x in _ggn_diagonals(c)], c),
    "diag_ggn_exact_batch": lambda c: _with_floor(_ggn_diagonals(c), c),
    "sqrt_ggn_exact": _square_root,
    "diag_h": lambda c: _with_floor(c.loop.hessian_diagonal, c),
    "diag_h_batch": lambda c: _with_floor(c.loop.sample_hessian_diagonals, c),
}


def compare(result: Any, expected: _Expected, rtol: float) -> tuple[float, str]:
    """Give the relative error of a result, and a remark if that is infinite."""
    if result is None:
        return math.inf, "there is no result"
    found, wanted = _numbers(expected.view(result)), _numbers(expected.value)
    shapes = [[list(x.shape) for x in side] for side in (found, wanted)]
    if shapes[0] != shapes[1]:
        shown = [side[0] if len(side) == 1 else side for side in shapes]
        return math.inf, f"the shape is {shown[0]}, and not {shown[1]}"
    worst = 0.0
    for ours, theirs in zip(found, wanted):
        difference = _largest(ours.to(theirs) - theirs)
        if not math.isfinite(difference):
            return math.inf, "the result or the reference is not finite"
        if difference:
            scale = _largest(theirs) + (expected.noise / rtol if rtol else 0)
            worst = max(worst, difference / scale if scale else math.inf)
    return worst, ""


def _numbers(value: Any) -> list[Tensor]:
    """List the tensors and plain numbers in a result, in float64."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _numbers(item)]
    if isinstance(value, Tensor):
        return [_precise(value.detach())]
    return [torch.tensor(value, dtype=torch.float64)]


def _precise(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))


def _largest(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, math.inf)) if tensor.numel() else 0.0
