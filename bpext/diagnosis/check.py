"""Compare extensions with a per-sample loop, on the user's own model and batch."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bpext.context import backpack, distinct
from bpext.core import torch_api
from bpext.core.curvature.functional import as_module
from bpext.diagnosis.expectations import Context, Reference, compare, expectation_for
from bpext.diagnosis.report import CheckReport, Comparison
from bpext.diagnosis.sample_loop import Problem, SampleLoop
from bpext.diagnosis.trial import without_trace
from bpext.errors import OutsideGradientWarning, UsageError, warn
from bpext.extensions import firstorder
from bpext.extensions.backprop_extension import BackpropExtension, check_extensions
from bpext.instrument import unwrapped
from bpext.study.setting import trainable

_DEFAULT_RTOL = {8: 1e-8, 4: 1e-3}
_HALF_RTOL, _TF32_RTOL = 5e-2, 1e-2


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
        rtol: The largest error that passes. By default 1e-8 in float64, 1e-3 in float32, 1e-2
            in TF32, and 5e-2 in half precision or under autocast.
        references: By savefield, for quantities that `check` does not know: a function from a
            parameter's per-sample gradients [N, *P] to its result, or the results by name.
    """
    model = unwrapped(model, "check")
    if isinstance(targets, BackpropExtension):
        targets, extensions = None, (targets, *extensions)
    extensions = extensions or (firstorder.BatchGrad(),)
    check_extensions(extensions, "check")
    extensions = tuple(distinct(map(_beside_the_gradient, extensions)))
    if not callable(loss):
        raise TypeError(f"check needs a loss module or function, not {loss!r}.")
    loss = as_module(loss)
    named = trainable(model)
    references = references or {}
    expectations = [expectation_for(one, references.get(one.savefield)) for one in extensions]
    rtol = _default_rtol(list(named.values())) if rtol is None else rtol

    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = inputs if type(inputs) is tuple else (inputs,), {}
    batch_dim = model.__dict__.get("_bpext_batch_dim", 0)
    problem = Problem(model, loss, args, kwargs, targets, batch_dim)
    modules = [model, loss] if isinstance(loss, nn.Module) else [model]
    results, grads, has_penalty = _run_extensions(problem, modules, extensions, named)
    comparisons = []
    with without_trace(*modules):
        loop = SampleLoop(problem, list(named.values()), has_penalty)
        for extension, expectation, found in zip(extensions, expectations, results):
            expected = expectation(Context(extension, loop, list(named), rtol))
            for name, reached, one in zip(named, loop.reached, expected):
                if one is not None and (reached or found[name] is not None):
                    error, remark = compare(found[name], one, rtol)
                    comparisons.append(Comparison(extension.savefield, name, error, remark))
    if not comparisons:
        raise UsageError("Nothing was compared. Key `references` by the model's parameter names.")
    comparisons += _disturbances(list(named), grads, loop.total, rtol)
    return CheckReport(tuple(comparisons), rtol)


def _disturbances(
    names: list[str], found: Sequence[Tensor | None], plain: Sequence[Tensor | None], rtol: float
) -> Iterator[Comparison]:
    """Yield a failure for each gradient that the extensions have changed."""
    size = max(float(grad.norm()) for grad in plain if grad is not None)
    for name, ours, theirs in zip(names, found, plain):
        if ours is None or theirs is None:
            continue
        if (distance := float((ours - theirs).norm())) > rtol * size:
            error = distance / size if size else math.inf
            yield Comparison("grad", name, error, "the pass itself is disturbed")


def _beside_the_gradient(extension: BackpropExtension) -> BackpropExtension:
    """Switch `replace_grad` off in a copy, because the gradient is compared too."""
    if extension.replace_grad:
        extension = copy.copy(extension)
        extension.replace_grad = False
    return extension


def _default_rtol(parameters: Sequence[Tensor]) -> float:
    if any(torch.is_autocast_enabled(p.device.type) for p in parameters):
        return _HALF_RTOL
    if any(torch_api.rounds_to_tf32(p, convolution=p.ndim > 2) for p in parameters):
        return _TF32_RTOL
    return max(_DEFAULT_RTOL.get(p.dtype.itemsize, _HALF_RTOL) for p in parameters)


def _run_extensions(
    problem: Problem,
    modules: Sequence[nn.Module],
    extensions: Sequence[BackpropExtension],
    named: Mapping[str, Tensor],
) -> tuple[list[dict[str, Any]], Sequence[Tensor | None], bool]:
    """Return each extension's results by name, the gradients, and whether there is a penalty."""
    fields = [extension.savefield for extension in extensions]
    with without_trace(*modules, extended=True):
        loss = problem.loss_of(problem.outputs())
        with warnings.catch_warnings(record=True) as caught, backpack(*extensions):
            warnings.simplefilter("always")
            found = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
        results = [{name: p.__dict__.get(field) for name, p in named.items()} for field in fields]
    for one in caught:
        warn(one.category, str(one.message))
    grads = [grad if grad is None else grad.to_dense() for grad in found]
    return results, grads, any(one.category is OutsideGradientWarning for one in caught)
