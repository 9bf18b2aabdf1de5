"""The signal-to-quantization-noise ratio, SQNR = 10 log10(sum of x**2 / sum of error**2), and one output's figures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.evaluate.intervals import Estimate, Interval, lowest

BEST_SQNR = 200.0  # dB; stands for no error, since JSON has no infinity
CHUNK = 1 << 17  # values that are widened to float64 at once; more would leave the cache
ENDLESS = 1e200  # the noise of a NaN; finite, so that it can be multiplied by 0
_MASK = 1e30


@dataclass(frozen=True)
class OutputComparison:
    """One output of the quantized model against the float model's. Figures that do not apply to it are None."""

    name: str
    sqnr_db: float | None = None  # of its worst part, without masks, padding and a constant offset
    cosine: float | None = None
    top1_agreement: float | None = None  # for integers and text, the share that is equal
    kl_divergence: float | None = None
    float_perplexity: float | None = None
    quantized_perplexity: float | None = None
    mismatched_batches: int = 0  # their shapes differ, so they count in no figure
    worst_part: str = ""  # such as "columns 4 to 84", where it has several
    telling_samples: float | None = None  # about how many samples hold the signal of its sparsest part
    undefined_share: float = 0.0  # of the float model's own values that are NaN, and so count in no figure
    # The 95% bounds on the figures above.
    sqnr_interval: Interval | None = None
    top1_interval: Interval | None = None  # for integers and text; the task has that of a classifier's logits
    kl_interval: Interval | None = None
    perplexity_interval: Interval | None = None  # of the quantized model's, given the float model's

    @property
    def perplexity_ratio(self) -> float | None:
        if self.float_perplexity and self.quantized_perplexity:
            return self.quantized_perplexity / self.float_perplexity
        return None


def worst_sqnr(outputs: Sequence[OutputComparison]) -> Estimate | None:
    """The worst output's SQNR. None if no output has one, or if the float model gave only NaN for an output."""
    if any(output.undefined_share == 1 for output in outputs):
        return None
    figures = [Estimate(output.sqnr_db, output.sqnr_interval) for output in outputs if output.sqnr_db is not None]
    if any(output.mismatched_batches for output in outputs):
        figures.append(Estimate(-BEST_SQNR, (-BEST_SQNR, -BEST_SQNR)))
    return lowest(figures) if figures else None


def in_decibels(noise_over_signal: float) -> float:
    return decibels(1.0, noise_over_signal)


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return BEST_SQNR
    if signal == 0 or not math.isfinite(noise):
        return -BEST_SQNR
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -BEST_SQNR), BEST_SQNR)


class Error:
    """Signal and noise of a tensor, summed over batches. A new NaN or infinity is endless noise."""

    def __init__(self) -> None:
        self.signal = 0.0
        self.noise = 0.0

    def add(self, reference: np.ndarray, actual: np.ndarray, mask: float = _MASK) -> None:
        """Values whose reference has the size of `mask` or more are skipped."""
        reference = reference.reshape(-1)
        actual = actual.reshape(-1)
        for start in range(0, reference.size, CHUNK):
            want = reference[start : start + CHUNK].astype(np.float64)
            got = actual[start : start + CHUNK].astype(np.float64)
            real = np.abs(want) < mask
            if not real.all():
                want = want[real]
                got = got[real]
            with np.errstate(all="ignore"):
                self.signal += float(want @ want)
                got -= want
                noise = float(got @ got)
            self.noise += math.inf if math.isnan(noise) else noise

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)
