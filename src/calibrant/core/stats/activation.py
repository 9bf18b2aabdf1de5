"""`ActivationStats`: the distribution of one tensor over many batches."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calibrant.core.numerics import scale_and_zero_point
from calibrant.core.stats import trustformers
from calibrant.core.stats.summary import DEFAULT_DECAY, Extremes, Summary, summarize
from calibrant.errors import CalibrantError, some_names
from calibrant.support.files import check_version, parse_json

JSON_VERSION = 1


class ActivationStats:
    """Extremes, moments and a histogram of the finite values seen. NaN and infinities are only counted.

    Apart from the moving averages, nothing depends on the order of the updates, or on how they were shared out among
    statistics that are then merged.
    """

    def __init__(self) -> None:
        self._summary = Summary()
        self._updates: list[Extremes] = []

    def update(self, tensor: Any, ema_decay: float = DEFAULT_DECAY) -> None:
        """Add a tensor's values.

        Args:
            tensor: A NumPy array, a PyTorch tensor or nested lists, of any real type. It is counted as float32.
            ema_decay: The weight of its extremes in `ema_min` and `ema_max`, from 0 to 1.
        """
        if not 0 <= ema_decay <= 1:
            raise CalibrantError(f"ema_decay is the weight of the new batch, from 0 to 1, not {ema_decay!r}.")
        add_summary(self, summarize(tensor), decay=float(ema_decay))

    def merge(self, other: ActivationStats) -> ActivationStats:
        """New statistics of the values of both; neither is changed.

        Args:
            other: Statistics of other values of the same tensor.
        """
        return assemble(self._summary + other._summary, self._updates + other._updates)

    def copy(self) -> ActivationStats:
        """Equal statistics, which can be updated without changing these."""
        return assemble(self._summary, self._updates)

    __copy__ = copy

    @property
    def min_val(self) -> float:
        """The lowest finite value; infinity if there is none."""
        return self._summary.low

    @property
    def max_val(self) -> float:
        """The highest finite value; minus infinity if there is none."""
        return self._summary.high

    @property
    def sum(self) -> float:
        """The sum of the finite values."""
        return float(self._summary.total)

    @property
    def sum_squares(self) -> float:
        """The sum of the squares of the finite values."""
        return float(self._summary.squares)

    @property
    def count(self) -> int:
        """The number of finite values."""
        return self._summary.histogram.total

    @property
    def nan_count(self) -> int:
        """The number of values that were NaN."""
        return self._summary.nans

    @property
    def inf_count(self) -> int:
        """The number of values that were infinite."""
        return self._summary.infinities

    @property
    def histogram(self) -> list[tuple[float, int]]:
        """(value, count) for each bin in use, ascending. Exact zeros have a bin of their own."""
        values, counts = self._summary.points()
        return list(zip(values.tolist(), counts.tolist(), strict=True))

    @property
    def batch_extremes(self) -> list[tuple[float, float]]:
        """(minimum, maximum) of each update, in the order of the data."""
        return [(update.low, update.high) for update in updates_of(self)]

    @property
    def ema_min(self) -> float:
        """The exponential moving average of the updates' minima; infinity if there are none."""
        return _moving_average([(update.low, update.decay) for update in updates_of(self)], empty=math.inf)

    @property
    def ema_max(self) -> float:
        """The exponential moving average of the updates' maxima; minus infinity if there are none."""
        return _moving_average([(update.high, update.decay) for update in updates_of(self)], empty=-math.inf)

    def mean(self) -> float:
        """The mean of the finite values; 0 if there are none."""
        return float(self._summary.total / self.count) if self.count else 0.0

    def variance(self) -> float:
        """The population variance of the finite values; 0 if there are none."""
        if self.min_val >= self.max_val:
            return 0.0
        squared_deviations = self._summary.squares - self._summary.total**2 / self.count
        return max(0.0, float(squared_deviations / self.count))

    def percentile(self, p: float) -> float:
        """As `numpy.percentile` of the finite values, to a relative error of 2^-9.

        Args:
            p: In percent, from 0 to 100.
        """
        if not 0 <= p <= 100:
            raise CalibrantError(f"A percentile is in percent, from 0 to 100, not {p!r}.")
        check_not_empty(self)
        return self._summary.percentile(p)

    def rebin(self, edges: ArrayLike) -> np.ndarray:
        """How many values lie between each two neighbouring edges, as floats.

        Exact zeros are left out, since every grid holds them. A bin of `histogram` that an edge cuts is shared in
        proportion, and values beyond the outer edges count in the first or the last interval.

        Args:
            edges: At least two ascending numbers.
        """
        edges = np.asarray(edges, np.float64)
        if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) >= 0).all():
            raise CalibrantError("edges must be a list of at least two ascending numbers, as numpy.linspace gives.")
        histogram = self._summary.histogram
        return np.diff(histogram.cumulative(edges[1:-1]), prepend=0, append=histogram.counts.sum())

    def magnitudes(self) -> ActivationStats:
        """The statistics of the absolute values, for choosing a symmetric range.

        Where signs are mixed, their `min_val` and `sum` are only as exact as the bins, and an update's minimum is 0.
        """
        updates = [
            update._replace(low=max(update.low, -update.high, 0.0), high=max(-update.low, update.high))
            for update in self._updates
        ]
        return assemble(self._summary.magnitudes(), updates)

    def without_masks(self) -> ActivationStats:
        """These statistics less mask values such as -3.4e38; itself if it has none. Ranges are chosen from this."""
        summary = self._summary.without_masks()
        if summary is self._summary:
            return self

        def clipped(value: float) -> float:
            return min(max(value, summary.low), summary.high)

        updates = [update._replace(low=clipped(update.low), high=clipped(update.high)) for update in self._updates]
        return assemble(summary, updates)

    def get_quantization_params(
        self, symmetric: bool = False, bits: int = 8, percentile: float = 100.0
    ) -> tuple[float, int]:
        """The (scale, zero_point) of integers that span these values, less any masks.

        Args:
            symmetric: Signed integers with a zero point of 0, rather than unsigned ones with their own.
            bits: The integers' width, from 2 to 32.
            percentile: Clip above this percentile and below 100 minus it. In percent; 100 clips nothing.
        """
        if not 2 <= bits <= 32:
            raise CalibrantError(f"bits must be from 2 to 32, not {bits!r}.")
        check_clipping_level(percentile)
        real = self.without_masks()
        low = real.percentile(100 - percentile)
        high = real.percentile(percentile)
        lowest_code = -(2 ** (bits - 1)) if symmetric else 0
        highest_code = lowest_code + 2**bits - 1
        scale, zero_point = scale_and_zero_point(low, high, (lowest_code, highest_code), symmetric)
        return float(scale), int(zero_point)

    def to_json(self) -> str:
        """Strict JSON from which `from_json` makes equal statistics. It has trustformers' keys, and more."""
        figures = {"sum": self.sum, "sum_squares": self.sum_squares, "ema_min": self.ema_min, "ema_max": self.ema_max}
        document = {
            "version": JSON_VERSION,
            "count": self.count,
            **(figures if self.count else dict.fromkeys(figures)),
            "histogram": self.histogram,
            **self._summary.scalars(),
            "bins": self._summary.histogram.bins.tolist(),
            "counts": self._summary.histogram.counts.tolist(),
            "updates": updates_of(self),
        }
        return json.dumps(document, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> ActivationStats:
        """The statistics that a text holds.

        Args:
            text: What `to_json` returns, or what trustformers saves for one layer. Percentiles of the second are only
                as exact as its 1,000 bins. `Statistics.load` reads its files of several layers.
        """
        origin = "The statistics' text"
        document = parse_json(text, origin)
        if trustformers.is_calibration(document):
            if len(document) > 1:
                raise CalibrantError(
                    f"{origin} holds {len(document)} layers: {some_names(list(document))}. Give one layer's entry, or "
                    "read the whole .json file with Statistics.load."
                )
            (document,) = document.values()
        stats = cls()
        stats._summary, stats._updates = parts_of_document(document, origin)
        return stats

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActivationStats) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        return f"ActivationStats(count={self.count}, min_val={self.min_val:g}, max_val={self.max_val:g})"


def assemble(summary: Summary, updates: Iterable[Extremes]) -> ActivationStats:
    """The statistics that have this summary and these updates."""
    stats = ActivationStats()
    stats._summary = summary
    stats._updates = list(updates)
    return stats


def summary_of(stats: ActivationStats) -> Summary:
    """All that the statistics know apart from their updates."""
    return stats._summary


def updates_of(stats: ActivationStats) -> list[Extremes]:
    """The extremes of each update, in the order of the data."""
    return sorted(stats._updates, key=lambda update: (update.position, update.digest))


def add_summary(
    stats: ActivationStats, summary: Summary, *, decay: float = DEFAULT_DECAY, position: int = -1, digest: int = 0
) -> None:
    """As `stats.update`, for a tensor that was counted elsewhere. The other arguments are those of `Extremes`."""
    stats._summary += summary
    has_finite_values = summary.low <= summary.high
    if has_finite_values:
        stats._updates.append(Extremes(summary.low, summary.high, decay, position, digest))


def parts_of_document(document: Any, origin: object) -> tuple[Summary, list[Extremes]]:
    """The summary and updates in one tensor's parsed JSON, ours or trustformers'. `origin` names it in errors."""
    try:
        if trustformers.is_tensor(document):
            return trustformers.read_tensor(document, origin)
        check_version(document["version"], JSON_VERSION, origin)
        bins = np.array(document["bins"], np.int32)
        counts = np.array(document["counts"], np.int64)
        updates = [
            Extremes(float(low), float(high), float(decay), int(position), int(digest))
            for low, high, decay, position, digest in document["updates"]
        ]
        return Summary.restore(document, bins, counts), updates
    except CalibrantError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise CalibrantError(
            f"{origin} is not what ActivationStats.to_json or trustformers writes ({error!r}). Save it again."
        ) from error


def check_not_empty(stats: ActivationStats) -> None:
    """Raise unless the statistics hold a finite value."""
    if not stats.count:
        raise CalibrantError("These statistics are empty. Call update() with at least one finite value first.")


def check_clipping_level(percentile: float) -> None:
    """Raise unless clipping at this percentile, and at 100 minus it, leaves a range."""
    if 50 < percentile <= 100:
        return
    message = f"A clipping percentile is in percent, above 50 and up to 100, not {percentile!r}."
    if 0.5 < percentile <= 1:
        message += f" For the fraction {percentile:g}, write {percentile * 100:g}."
    raise CalibrantError(message)


def _moving_average(values_and_decays: list[tuple[float, float]], empty: float) -> float:
    if not values_and_decays:
        return empty
    average, _ = values_and_decays[0]
    for value, decay in values_and_decays[1:]:
        average += decay * (value - average)
    return average
