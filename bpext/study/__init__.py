"""From one batch to a study: whole data sets, several processes, and summaries of the results."""

from bpext.study.accumulation import accumulate
from bpext.study.accumulator import Accumulator
from bpext.study.step import merge_ranks, remove_scale
from bpext.study.summaries import (
    NoiseScale,
    gradient_noise_scale,
    per_sample_norms,
    signal_to_noise,
)

__all__ = [
    "Accumulator",
    "NoiseScale",
    "accumulate",
    "gradient_noise_scale",
    "merge_ranks",
    "per_sample_norms",
    "remove_scale",
    "signal_to_noise",
]
