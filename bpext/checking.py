"""Compare extensions with a per-sample loop, on the user's own model and batch."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.context import backpack
from bpext.core.curvature.functional import as_module
from bpext.core.forms import Dense
from bpext.core.sample_loop import Problem, SampleLoop
from bpext.core.trial import without_trace
from bpext.errors import OutsideGradientWarning, UnsupportedError, UsageError, warn
from bpext.extensions import firstorder
from bpext.extensions.backprop_extension import BackpropExtension, check_extensions
from bpext.extensions.firstorder.statistic import GradientStatistic, PerSampleGradients
from bpext.instrument import temporarily_extended, unwrapped

#: A function of one parameter's per-sample gradients, or the results by parameter name.
Reference = Callable[[Tensor], Any] | Mapping[str, Any]

_DEFAULT_RTOL = {8: 1e-8, 4: 1e-3}
_HALF_RTOL = 5e-2
# Some gradients, such as that of an attention layer's key bias, are zero but for rounding. So
# entries this far below `rtol` times the model's largest count as noise.
_NOISE = 1e-3


class Comparison(NamedTuple):
    """One result of one parameter. `error` is relative to the largest expected entry."""

    savefield: str
    parameter: str
    error: float
    remark: str = ""

    def __str__(self) -> str:
        found = self.remark or f"relative error {self.error:.1e}"
        return f"`{self.savefield}` of '{self.parameter}': {found}"


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. It is true if every comparison is within `rtol`."""

    comparisons: tuple[Comparison, ...]
    rtol: float

    @property
    def worst(self) -> Comparison:
        return max(self.comparisons, key=lambda comparison: comparison.error)

    @property
    def failures(self) -> list[Comparison]:
        """The comparisons beyond `rtol`, worst first."""
        failed = [one for one in self.comparisons if one.error > self.rtol]
        return sorted(failed, key=lambda comparison: -comparison.error)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        count, failures = len(self.comparisons), self.failures
        verdict = f"FAILED: {len(failures)} of {count} results differ from"
        verdict = verdict if failures else f"passed: all {count} results match"
        lines = [f"check {verdict} the loop (rtol {self.rtol:.0e}). The worst:"]
        return "\n  ".join(lines + [str(one) for one in failures[:10] or [self.worst]])


def check(
    model: nn.Module,
    loss: Callable[..., Tensor],
    inputs: Any,
    targets: Any = None,
    *extensions: BackpropExtension,
    rtol: float | None = None,
    references: Mapping[str, Reference] | None = None,
) -> CheckReport:
    """Compare what `extensions` compute on one batch with what plain autograd gives.

    Both runs draw the same dropout masks. `.grad`, results, buffers and the random streams stay
    as they were. Use a small batch: the loop holds a gradient for each sample, and takes a
    backward pass for each sample, for each output of a sample (the Gauss-Newton matrix, which is
    split at the model's outputs), or for each number of a parameter (the Hessian). The loop
    tells the samples by shape, so choose a batch size that no other axis of the outputs has.

    Args:
        model: Any model. It need not be extended, unless its `batch_dim` is not 0.
        loss: Called as `loss(outputs, targets)`, or as `loss(outputs)` if `targets` is `None`.
            For curvature it is a module or one of torch's functional losses, or calls a loss
            module that is extended.
        inputs: The model's argument, a tuple of its arguments, or a mapping of its keywords.
        targets: Passed to `loss`.
        *extensions: What to check, with the rules that they hold. By default `BatchGrad()`.
        rtol: The largest error that passes. By default 1e-8 in float64, 1e-3 in float32, and
            5e-2 in half precision or under autocast.
        references: By savefield, for quantities that `check` does not know: a function from a
            parameter's per-sample gradients [N, *P] to its result, or the results by name.
    """
    model = unwrapped(model, "check")
    if isinstance(targets, BackpropExtension):
        targets, extensions = None, (targets, *extensions)
    extensions = extensions or (firstorder.BatchGrad(),)
    check_extensions(extensions, "check")
    if not callable(loss):
        raise TypeError(f"check needs a loss module or function, not {loss!r}.")
    loss = as_module(loss)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not named:
        raise UsageError("The model has no trainable parameter to check. Unfreeze one.")
    references = references or {}
    expectations = [_expectation(one, references.get(one.savefield)) for one in extensions]
    rtol = _default_rtol(list(named.values())) if rtol is None else rtol

    args = inputs if type(inputs) is tuple else () if isinstance(inputs, Mapping) else (inputs,)
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    batch_dim = model.__dict__.get("_bpext_batch_dim", 0)
    problem = Problem(model, loss, args, kwargs, targets, batch_dim)
    modules = [model, loss] if isinstance(loss, nn.Module) else [model]
    results, has_penalty = _run_extensions(problem, modules, extensions, named)
    comparisons = []
    with without_trace(*modules):
        loop = SampleLoop(problem, list(named.values()), has_penalty)
        for extension, expectation, found in zip(extensions, expectations, results):
            expected = expectation(_Context(extension, loop, list(named), rtol))
            for name, reached, one in zip(named, loop.reached, expected):
                if one is not None and (reached or found[name] is not None):
                    error, remark = _compare(found[name], one, rtol)
                    comparisons.append(Comparison(extension.savefield, name, error, remark))
    if not comparisons:
        raise UsageError("Nothing was compared. Key `references` by the model's parameter names.")
    return CheckReport(tuple(comparisons), rtol)


def _default_rtol(parameters: Sequence[Tensor]) -> float:
    if any(torch.is_autocast_enabled(p.device.type) for p in parameters):
        return _HALF_RTOL
    return max(_DEFAULT_RTOL.get(p.dtype.itemsize, _HALF_RTOL) for p in parameters)


def _run_extensions(
    problem: Problem,
    modules: Sequence[nn.Module],
    extensions: Sequence[BackpropExtension],
    named: Mapping[str, Tensor],
) -> tuple[list[dict[str, Any]], bool]:
    """Each extension's results by name, and whether some gradient belongs to no sample."""
    fields = [extension.savefield for extension in extensions]
    if len(set(fields)) < len(fields):
        raise UsageError("Two of the extensions write the same attribute. Check them one by one.")
    with ExitStack() as stack:
        stack.enter_context(without_trace(*modules))
        for module in modules:
            stack.enter_context(temporarily_extended(module))
        loss = problem.loss_of(problem.outputs())
        with warnings.catch_warnings(record=True) as caught, backpack(*extensions):
            warnings.simplefilter("always")
            torch.autograd.grad(loss, list(named.values()), allow_unused=True)
        results = [{name: p.__dict__.get(field) for name, p in named.items()} for field in fields]
    for one in caught:
        warn(one.category, str(one.message))
    return results, any(one.category is OutsideGradientWarning for one in caught)


class _Context(NamedTuple):
    extension: BackpropExtension
    loop: SampleLoop
    names: list[str]
    rtol: float

    def chosen(self, tensor: Tensor) -> Tensor:
        indices = self.extension.get_subsampling()
        return _precise(tensor if indices is None else tensor[indices])


class _Expected(NamedTuple):
    """A value, how far rounding may move it, and what makes a result comparable with it."""

    value: Any
    noise: float
    view: Callable[[Any], Any] = lambda result: result


Expectation = Callable[[_Context], Iterator[_Expected | None]]

_STATISTICS: dict[Any, Callable[[Tensor], Tensor]] = {
    firstorder.BatchGrad.evaluate: lambda g: g,
    firstorder.BatchL2Grad.evaluate: lambda g: _flat(g).square().sum(1),
    firstorder.SumGradSquared.evaluate: lambda g: g.square().sum(0),
    firstorder.Variance.evaluate: lambda g: g.var(0, correction=0),
    firstorder.BatchDotGrad.evaluate: lambda g: _flat(g) @ _flat(g).T,
}


def _expectation(extension: BackpropExtension, reference: Reference | None) -> Expectation:
    if isinstance(reference, Mapping):
        return lambda context: _with_floor([reference.get(name) for name in context.names], context)
    if reference is not None:
        return functools.partial(_statistic, reference)
    if isinstance(extension, firstorder.ClippedGrad):
        return functools.partial(_clipped, extension.max_norm)
    if isinstance(extension, GradientStatistic):
        formula = _STATISTICS.get(type(extension).evaluate)
        own = extension.evaluate
        return functools.partial(
            _statistic, formula or (lambda g: own(PerSampleGradients(Dense(g[None]))))
        )
    if extension.savefield in _CURVATURE:
        return _CURVATURE[extension.savefield]
    raise UnsupportedError(
        f"`check` has no reference for {type(extension).__name__}. Pass references="
        f'{{"{extension.savefield}": f}}, where f maps the per-sample gradients [N, *P] of a '
        "parameter to its result, or is a dict of the results by parameter name. For a sampled "
        "or factored curvature, check the same rules with DiagGGNExact."
    )


def _statistic(formula: Callable[[Tensor], Any], context: _Context) -> Iterator[_Expected]:
    """Rounding moves a statistic about as far as jitter in the gradients does."""
    gradients = context.loop.gradients
    size = _NOISE * context.rtol * max(map(_largest, gradients))
    for stack in gradients:
        chosen = context.chosen(stack)
        jittered = torch.empty_like(chosen).uniform_(-size, size).add_(chosen)
        value = formula(chosen)
        moved = zip(_numbers(formula(jittered)), _numbers(value))
        noise = max((_largest(a - b) for a, b in moved if a.shape == b.shape), default=0.0)
        yield _Expected(value, noise)


def _clipped(max_norm: float, context: _Context) -> Iterator[_Expected | None]:
    gradients = context.loop.gradients
    squares = [_flat(_precise(stack)).square().sum(1).cpu() for stack in gradients]
    factors = (max_norm / torch.stack(squares).sum(0).sqrt()).clamp(max=1)
    totals = [torch.tensordot(factors.to(g), g, 1) for g in map(_precise, gradients)]
    return _with_floor(totals, context)


def _with_floor(values: Sequence[Any], context: _Context) -> Iterator[_Expected | None]:
    numbers = [x for value in values if value is not None for x in _numbers(value)]
    noise = _NOISE * context.rtol * max(map(_largest, numbers), default=0.0)
    return (None if value is None else _Expected(value, noise) for value in values)


def _per_sample(context: _Context, read: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """Stack `read(H J, J)` over the samples, for each parameter's Jacobian J."""
    rows = [
        [read(torch.tensordot(hessian.to(j), j, 1), j) for j in map(_precise, jacobians)]
        for hessian, jacobians in context.loop.gauss_newton_factors()
    ]
    return [context.chosen(torch.stack(column)) for column in zip(*rows)]


def _ggn_diagonals(context: _Context) -> list[Tensor]:
    return _per_sample(context, lambda left, right: (left * right).sum(0))


def _fingerprint(left: Tensor, right: Tensor) -> Tensor:
    """The diagonal of left^T right, and its product with a fixed vector."""
    left, right = _flat(left), _flat(right)
    vector = torch.arange(right.shape[1]).to(right).cos()
    return torch.stack([(left * right).sum(0), left.T @ (right @ vector)])


def _square_root(context: _Context) -> Iterator[_Expected | None]:
    """A square root is not unique, so compare the matrices that it stands for."""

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


def _compare(result: Any, expected: _Expected, rtol: float) -> tuple[float, str]:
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
    """The tensors and plain numbers in a result."""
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
