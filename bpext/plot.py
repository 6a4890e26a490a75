"""Pictures of the summaries in `bpext.study`. They need matplotlib, the extra `plot`.

Each function draws into `ax`, or into a new figure one column wide, and returns the axes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bpext.study.summaries import NoiseScale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["gradient_noise_scale", "per_sample_norms", "signal_to_noise"]

# From Okabe and Ito's palette, whose colours stay apart under colour blindness.
_BLUE, _VERMILION = "#0072B2", "#D55E00"


def per_sample_norms(
    norms: Tensor,
    marked: Tensor | Sequence[int] | None = None,
    labels: tuple[str, str] = ("other samples", "marked samples"),
    bins: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Draw a histogram of gradient norms on a logarithmic axis.

    Args:
        norms: What `bpext.per_sample_norms` returns. Norms of zero are counted in a note.
        marked: A mask or the indices of samples that get a histogram of their own.
        labels: The legend's entries for the other samples and for the marked ones.
        bins: The number of bars.
        ax: The matplotlib axes to draw into.
    """
    values = torch.as_tensor(norms).detach().cpu().double()
    shown = values.isfinite() & (values > 0)
    if values.ndim != 1 or not shown.any():
        raise ValueError("norms must be a vector with at least one positive, finite norm.")
    chosen = torch.zeros_like(shown)
    if marked is not None and len(marked):
        chosen[torch.as_tensor(marked).cpu()] = True
    low, high = values[shown].min().log10().item(), values[shown].max().log10().item()
    edges = torch.logspace(low - 0.02, high + 0.02, bins + 1, dtype=torch.float64).tolist()
    ax = _axes(ax)
    for part, colour, label in zip((~chosen, chosen), (_BLUE, _VERMILION), labels):
        if (part := part & shown).any():
            ax.hist(
                values[part].tolist(),
                edges,
                histtype="stepfilled",
                facecolor=(colour, 0.45),
                edgecolor=colour,
                label=label,
            )
    hidden = int((~shown).sum())
    note = f" ({hidden} zero or not finite, not shown)" if hidden else ""
    ax.set(xscale="log", xlabel=f"Per-sample gradient norm{note}", ylabel="Samples")
    if chosen.any():
        ax.legend(frameon=False)
    return ax


def gradient_noise_scale(
    estimates: Sequence[NoiseScale],
    steps: Sequence[float] | None = None,
    smoothing: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw the noise scale through training: each estimate, and the ratio of moving averages.

    Args:
        estimates: What `bpext.gradient_noise_scale` returned at each step, for one batch size.
        steps: The step of each estimate. By default 0, 1, 2, ...
        smoothing: The decay of the moving averages of noise and signal, from 0 to below 1.
        ax: The matplotlib axes to draw into.
    """
    if not estimates or not all(isinstance(estimate, NoiseScale) for estimate in estimates):
        raise ValueError("estimates must list what `gradient_noise_scale` returned at each step.")
    steps = range(len(estimates)) if steps is None else steps
    if len(steps) != len(estimates):
        raise ValueError(f"There are {len(steps)} steps for {len(estimates)} estimates.")
    if not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must be at least 0 and below 1, not {smoothing!r}.")
    noise, signal, smooth = 0.0, 0.0, []
    for estimate in estimates:
        if math.isfinite(estimate.noise + estimate.signal):  # A GradScaler's steps may overflow.
            noise, signal = smoothing * noise + estimate.noise, smoothing * signal + estimate.signal
        smooth.append(NoiseScale(noise, signal).scale)
    ax = _axes(ax)
    single = [estimate.scale for estimate in estimates]
    ax.plot(steps, single, ".", color=_BLUE, alpha=0.35, markersize=4, mew=0, label="one batch")
    ax.plot(steps, smooth, color=_BLUE, linewidth=1.6, label="moving average")
    ax.set(yscale="log", xlabel="Step", ylabel="Gradient noise scale (samples)")
    ax.legend(frameon=False)
    return ax


def signal_to_noise(ratios: Mapping[str, float], ax: Axes | None = None) -> Axes:
    """Draw one row for each parameter, in the model's order, on a logarithmic axis.

    Args:
        ratios: What `bpext.signal_to_noise` returns. A ratio off the axis is given in words.
        ax: The matplotlib axes to draw into.
    """
    if not isinstance(ratios, Mapping) or not ratios:
        raise ValueError("ratios must be what `signal_to_noise` returned: numbers by name.")
    ax = _axes(ax, height=0.9 + 0.24 * len(ratios))
    ax.set_xscale("log")
    for row, ratio in enumerate(ratios.values()):
        if 0 < ratio < math.inf:
            ax.plot(ratio, row, "o", color=_BLUE, clip_on=False, zorder=3)
        else:
            text = {0: "no signal", math.inf: "no noise"}.get(max(ratio, 0), "undefined")
            ax.text(0.02, row, text, va="center", color="0.4", transform=ax.get_yaxis_transform())
    if shown := [math.log10(ratio) for ratio in ratios.values() if 0 < ratio < math.inf]:
        # Whole decades, so that the axis has at least two short labels.
        ax.set_xlim(10 ** math.floor(min(shown)), 10 ** (math.floor(max(shown)) + 1))
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.set_yticks(range(len(ratios)), list(ratios))
    ax.set(ylim=(len(ratios) - 0.5, -0.5), xlabel="Signal-to-noise ratio of one sample")
    ax.grid(axis="y", color="0.9")
    return ax


def _axes(ax: Axes | None, height: float = 3.0) -> Axes:
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(
                "bpext.plot needs matplotlib. Install it with `pip install bpext[plot]`."
            ) from error
        _, ax = pyplot.subplots(figsize=(4.6, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax
