"""Numbers that researchers read off the results: norms, the noise scale, signal to noise."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bpext.core.engine.report import last_report
from bpext.errors import UsageError, listed
from bpext.study import sharded
from bpext.study.passes import OTHER_LOSS, data_parallel_in, innermost, last_norms, merged_fields


class NoiseScale(NamedTuple):
    """Unbiased estimates for the distribution that the samples' gradients g_n were drawn from.

    Both carry the square of the loss's factor, which cancels in `scale`. To smooth over steps of
    one batch size, average the two and then divide: a ratio of noisy estimates is itself biased.

    Attributes:
        noise: The trace of the covariance of g_n.
        signal: The squared norm of the expected g_n. A small batch can make it negative.
    """

    noise: float
    signal: float

    @property
    def scale(self) -> float:
        """noise / signal, in samples. Infinite if the batch shows no signal, NaN if no gradient."""
        return _ratio(self.noise, self.signal)

    def __float__(self) -> float:
        return self.scale


def per_sample_norms(model: nn.Module) -> Tensor:
    """The norm of each sample's gradient over all parameters, [N], from `BatchL2Grad`.

    Like `batch_l2`, it includes the loss's factor: under a mean loss it is 1/N of the norm of the
    sample's own gradient.
    """
    squares = [vars(p)["batch_l2"] for p in _measured(model, "per_sample_norms").values()]
    first = squares[0]
    # The sum of the squares may overflow where its root does not.
    wide = torch.float32 if first.is_mps else torch.float64
    norms = torch.stack([x.to(first.device, wide) for x in squares]).sum(0).sqrt()
    return norms.to(torch.promote_types(first.dtype, torch.float32))


def gradient_noise_scale(model: nn.Module) -> NoiseScale:
    """The simple noise scale of McCandlish et al. (2018), from `BatchL2Grad` and `.grad`.

    It is the batch size at which the mean gradient's noise is as large as its signal, whatever
    the loss's reduction. `.grad` must stem from the same samples alone. If `Variance` was active
    too, that is checked, and noise far below the signal keeps its digits.
    """
    parts = _estimates(model, "gradient_noise_scale").values()
    return NoiseScale(sum(part.noise for part in parts), sum(part.signal for part in parts))


def signal_to_noise(model: nn.Module) -> dict[str, float]:
    """By parameter name, the squared norm of the expected gradient over the summed variance.

    This is the inverse of each parameter's own noise scale, and needs what `gradient_noise_scale`
    needs. It is 0 where the batch shows no signal, and NaN where all gradients are zero.
    """
    parts = _estimates(model, "signal_to_noise")
    return {name: _ratio(max(part.signal, 0.0), part.noise) for name, part in parts.items()}


def _ratio(above: float, below: float) -> float:
    if below <= 0:
        return math.inf if above > 0 else math.nan
    return above / below


def _measured(model: nn.Module, caller: str) -> dict[str, nn.Parameter]:
    """The parameters that took part, each of which must have `batch_l2` for the same samples."""
    model = innermost(model, caller)
    parameters = sharded.named_parameters(model)
    found = {n: p for n, p in parameters.items() if vars(p).get("batch_l2") is not None}
    if not found:
        raise UsageError(
            f"{caller} needs `batch_l2`, which no parameter has. Pass BatchL2Grad() to `backpack` "
            "or `accumulate` first, or to an Accumulator and call `finish`."
        )
    extended = [module for module in model.modules() if "_bpext_batch_dim" in vars(module)]
    covered = {id(p) for module in extended for p in module.parameters(recurse=False)}
    parameters = dict(model.named_parameters())
    trained = (n for n, p in parameters.items() if p.requires_grad and p.grad is not None)
    if extended and (missed := [n for n in trained if id(parameters[n]) not in covered]):
        raise UsageError(
            f"{caller} would leave out {listed(missed)}, outside the extended part of the model. "
            "Extend the whole model, or pass only that part."
        )
    sizes = sorted({len(vars(p)["batch_l2"]) for p in found.values()})
    if len(sizes) > 1:
        raise UsageError(
            f"`batch_l2` has {sizes[0]} samples for some parameters and {sizes[1]} for others. "
            f"Give {caller} a part of the model that saw one batch."
        )
    return found


def _refuse_foreign_gradients(model: nn.Module, caller: str) -> None:
    measured, last = last_norms(model), last_report(model)
    if last is not None and last.wrote_grad and 0 <= measured.number < last.number:
        raise UsageError(
            f"{caller} needs `batch_l2` and `.grad` of one pass, but a later pass without "
            "BatchL2Grad has written `.grad`. Pass BatchL2Grad() to that one too."
        )
    if last is not None and last.replaced_grad:
        raise UsageError(
            f"{caller} needs the gradient, but `.grad` holds a clipped sum. Measure in a pass "
            "without `replace_grad`."
        )
    if any(measured.uncleared):
        raise UsageError(
            f"{caller} needs `.grad` of the measured samples alone, but their passes added to "
            "earlier gradients, or something else has written or cleared it. Call `zero_grad` "
            "before them, and run all the batches through `accumulate` or an Accumulator."
        )
    merged = merged_fields(innermost(model, caller))
    if OTHER_LOSS in merged:
        raise UsageError(
            f"{caller} needs `.grad` of the loss that the merged results describe. Average it with "
            "DDP and merge with the default `weight`, or use an Accumulator with `group`."
        )
    wrapper = data_parallel_in(model)
    shared = wrapper is not None and wrapper.process_group.size() > 1
    parameters: Any = filter(sharded.is_sharded, sharded.named_parameters(model).values())
    shared |= any(p.requires_grad and p.device_mesh.size() > 1 for p in parameters)
    if shared and "batch_l2" not in merged:
        raise UsageError(
            f"`.grad` is that of all ranks, but `batch_l2` is this rank's. Call `merge_ranks` "
            f"before {caller}, give the Accumulator a `group`, or pass `model.module` for a step "
            "under `no_sync`."
        )


def _estimates(model: nn.Module, caller: str) -> dict[str, NoiseScale]:
    parameters, found, stale = _measured(model, caller), {}, []
    _refuse_foreign_gradients(model, caller)
    norms = last_norms(model)
    current = "variance" in norms.fields
    for name, parameter in parameters.items():
        squares = vars(parameter)["batch_l2"]
        variance = vars(parameter).get("variance") if current else None
        samples, grad = len(squares), parameter.grad
        if samples < 2:
            raise UsageError(f"{caller} needs at least 2 samples to tell noise from signal.")
        total = (norms.squares or {}).get(id(parameter))
        if total is None:
            if grad is None:
                raise UsageError(f"'{name}' has no `.grad`. Call {caller} before `zero_grad`.")
            total = _sum(grad.coalesce().values() if grad.is_sparse else grad, power=2)
        mean_square, squared_mean = _sum(squares) / samples, total / samples**2
        spread = max(mean_square - squared_mean, 0.0) if variance is None else _sum(variance)
        noise = spread * samples / (samples - 1)
        found[name] = NoiseScale(noise, squared_mean - noise / samples)
        # Wide enough for autocast, under which `.grad` is summed in half precision.
        slack = 0.05 * squared_mean + max(1e-3, 4 * torch.finfo(squares.dtype).eps) * mean_square
        stale.append((abs(mean_square - spread - squared_mean) - slack, mean_square, name))
    # A gradient that is zero in theory, such as a key bias's, is nothing but rounding errors.
    floor = 1e-6 * sum(mean_square for _, mean_square, _ in stale)
    if names := [name for excess, _, name in stale if excess > floor]:
        raise UsageError(
            f"`.grad` and the results of {listed(names)} do not stem from the same samples. Clear "
            f"`.grad` before the pass, and call {caller} before clipping, but after `merge_ranks` "
            "or `remove_scale` with all the extensions."
        )
    if names := [n for n, p in parameters.items() if not norms.squares and norms.has_changed(p)]:
        raise UsageError(
            f"`.grad` of {listed(names)} has changed since the backward pass, so it no longer fits "
            f"`batch_l2`. Call {caller} before `clip_grad_norm_` and the optimiser's step."
        )
    return found


def _sum(tensor: Tensor, power: int = 1) -> float:
    wide = torch.float32 if tensor.is_mps else torch.float64
    total: Any = tensor.detach().to(wide).pow(power).sum()
    return float(total.full_tensor() if sharded.is_sharded(total) else total)
