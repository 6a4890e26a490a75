"""Numbers that researchers read off the results: norms, the noise scale, signal to noise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bpext.core import torch_api
from bpext.core.engine.report import last_report
from bpext.errors import UsageError, listed
from bpext.extensions.firstorder.sample_sums import SampleSums, norms_of, sums_of
from bpext.instrument import unwrapped
from bpext.study import sharded
from bpext.study.passes import data_parallel_in, merged_fields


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
        """The ratio noise / signal, in samples: infinite without signal, NaN without gradient."""
        return _ratio(self.noise, self.signal)

    def __float__(self) -> float:
        return self.scale


def per_sample_norms(model: nn.Module) -> Tensor:
    """Give the norm of each sample's gradient over all parameters, [N], from `BatchL2Grad`.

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
    """Estimate the simple noise scale of McCandlish et al. (2018), from `BatchL2Grad`.

    It is the batch size at which the mean gradient's noise is as large as its signal, whatever
    the loss's reduction. `.grad` must have been cleared before the passes, and may be clipped or
    cleared after them. If `Variance` was active too, noise far below the signal keeps its digits.
    """
    parts = _estimates(model, "gradient_noise_scale").values()
    return NoiseScale(sum(part.noise for part in parts), sum(part.signal for part in parts))


def signal_to_noise(model: nn.Module) -> dict[str, float]:
    """Divide each parameter's squared expected gradient by its summed variance, by name.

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
    """Find the parameters that took part. Each must have `batch_l2` for the same samples."""
    model = unwrapped(model, caller)
    parameters = sharded.named_parameters(model)
    found = {n: p for n, p in parameters.items() if vars(p).get("batch_l2") is not None}
    if not found:
        raise UsageError(
            f"{caller} needs `batch_l2`, which no parameter has. Pass BatchL2Grad() to `backpack` "
            "or `accumulate` first, or to an Accumulator and call `finish`."
        )
    require_extended(model, caller)
    sizes = sorted({len(vars(p)["batch_l2"]) for p in found.values()})
    if len(sizes) > 1:
        raise UsageError(
            f"`batch_l2` has {sizes[0]} samples for some parameters and {sizes[1]} for others. "
            f"Give {caller} a part of the model that saw one batch."
        )
    return found


def require_extended(model: nn.Module, caller: str) -> None:
    """Raise if a parameter outside the extended parts has `.grad`."""
    extended = [module for module in model.modules() if "_bpext_batch_dim" in vars(module)]
    covered = {id(p) for module in extended for p in module.parameters(recurse=False)}
    parameters = dict(model.named_parameters())
    trained = (n for n, p in parameters.items() if p.requires_grad and p.grad is not None)
    if extended and (missed := [n for n in trained if id(parameters[n]) not in covered]):
        raise UsageError(
            f"{caller} would leave out {listed(missed)}, outside the extended part of the model. "
            "Extend the whole model, or pass only that part."
        )


def _require_merged(model: nn.Module, parameters: Mapping[str, Tensor], caller: str) -> None:
    wrapper = data_parallel_in(model)
    is_shared = wrapper is not None and wrapper.process_group.size() > 1
    is_shared |= any(sharded.ranks_holding(p) > 1 for p in parameters.values())
    if is_shared and "batch_l2" not in merged_fields(unwrapped(model, caller)):
        raise UsageError(
            f"`.grad` is that of all ranks, but `batch_l2` is this rank's. Call `merge_ranks` "
            f"before {caller}, give the Accumulator a `group`, or pass `model.module` for a step "
            "under `no_sync`."
        )


def _estimates(model: nn.Module, caller: str) -> dict[str, NoiseScale]:
    parameters = _measured(model, caller)
    _require_merged(model, parameters, caller)
    sums, report = sums_of(parameters.values()), last_report(model)
    if sums.obstacle is not None:
        raise UsageError(f"{caller} does not know the sum of the gradients. {sums.obstacle}")
    has_variance = report is not None and {"batch_l2", "variance"} <= set(report.fields)
    found = {}
    for name, parameter in parameters.items():
        samples = len(vars(parameter)["batch_l2"])
        if samples < 2:
            raise UsageError(f"{caller} needs at least 2 samples to tell noise from signal.")
        mean_square = _sum(vars(parameter)["batch_l2"]) / samples
        squared_mean = _squared_sum(sums, name, parameter) / samples**2
        spread = max(mean_square - squared_mean, 0.0)
        if has_variance and (variance := vars(parameter).get("variance")) is not None:
            exact = sharded.sum_over_shards(_sum(torch_api.local_part(variance)), variance)
            # It disagrees if only one of the two results has been merged or rescaled.
            if abs(exact - spread) <= 0.01 * mean_square:
                spread = exact
        noise = spread * samples / (samples - 1)
        found[name] = NoiseScale(noise, squared_mean - noise / samples)
    return found


def _squared_sum(sums: SampleSums, name: str, parameter: Tensor) -> float:
    if id(parameter) in sums.apart:
        return float(norms_of({0: sums.apart[id(parameter)]})[0]) ** 2
    if id(parameter) not in sums.norms:
        raise UsageError(
            f"The pass that wrote `batch_l2` of '{name}' has given it no gradient. Use "
            "BatchL2Grad in a pass that is for the parameters."
        )
    return sharded.sum_over_shards(float(sums.norms[id(parameter)]) ** 2, parameter)


def _sum(tensor: Tensor) -> float:
    return float(tensor.detach().sum(dtype=torch.float32 if tensor.is_mps else torch.float64))
