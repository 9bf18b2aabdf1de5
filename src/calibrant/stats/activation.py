"""`ActivationStats`: the distribution of one tensor over many batches."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.files import check_version, parse_json
from calibrant.numerics.scheme import scale_and_zero_point
from calibrant.stats.histogram import Histogram
from calibrant.stats.summary import Summary, summarize

JSON_VERSION = 1
DEFAULT_DECAY = 0.01


class Extremes(NamedTuple):
    """One update. Updates made by hand have no position or digest, and keep the order in which they came."""

    low: float
    high: float
    decay: float = DEFAULT_DECAY
    position: int = -1
    digest: int = 0


class ActivationStats:
    """Extremes, moments and a histogram of the finite values seen. NaN and infinities are only counted."""

    def __init__(self) -> None:
        self._summary = Summary()
        self._updates: list[Extremes] = []

    def update(self, tensor: Any, ema_decay: float = DEFAULT_DECAY) -> None:
        """Add a tensor's values. `ema_decay` is the weight of its extremes in the moving averages."""
        if not 0 <= ema_decay <= 1:
            raise CalibrantError(f"ema_decay is the weight of the new batch, from 0 to 1, not {ema_decay!r}.")
        self._add(summarize(tensor), decay=float(ema_decay))

    def merge(self, other: ActivationStats) -> ActivationStats:
        """New statistics of the values of both; neither is changed."""
        merged = self.copy()
        merged._absorb(other)
        return merged

    def copy(self) -> ActivationStats:
        return self._of(self._summary, self._updates)

    __copy__ = copy

    @property
    def min_val(self) -> float:
        return self._summary.low

    @property
    def max_val(self) -> float:
        return self._summary.high

    @property
    def sum(self) -> float:
        return float(self._summary.total)

    @property
    def sum_squares(self) -> float:
        return float(self._summary.squares)

    @property
    def count(self) -> int:
        return self._summary.histogram.total

    @property
    def nan_count(self) -> int:
        return self._summary.nans

    @property
    def inf_count(self) -> int:
        return self._summary.infinities

    @property
    def histogram(self) -> list[tuple[float, int]]:
        """(value, count) for each bin in use, ascending."""
        values, counts = self._points()
        return list(zip(values.tolist(), counts.tolist(), strict=True))

    @property
    def batch_extremes(self) -> list[tuple[float, float]]:
        """(minimum, maximum) of each update, in the order of the data."""
        return [(update.low, update.high) for update in self._ordered_updates()]

    @property
    def ema_min(self) -> float:
        return self._moving_average("low", math.inf)

    @property
    def ema_max(self) -> float:
        return self._moving_average("high", -math.inf)

    def mean(self) -> float:
        return float(self._summary.total / self.count) if self.count else 0.0

    def variance(self) -> float:
        """The population variance."""
        if self.min_val >= self.max_val:
            return 0.0
        return max(0.0, float((self._summary.squares - self._summary.total**2 / self.count) / self.count))

    def percentile(self, p: float) -> float:
        """As `numpy.percentile` of the values, with p from 0 to 100, to a relative error of 2^-9."""
        if not 0 <= p <= 100:
            raise CalibrantError(f"A percentile is in percent, from 0 to 100, not {p!r}.")
        self._require_values()
        values, counts = self._points()
        last = self.count - 1
        position = last * (p / 100)
        ranks = np.array([math.floor(position), math.ceil(position)])
        found = values[np.searchsorted(np.cumsum(counts), ranks, side="right")]
        below, above = np.select([ranks == 0, ranks == last], [self.min_val, self.max_val], found)
        return float(below + (position - ranks[0]) * (above - below))

    def get_quantization_params(
        self, symmetric: bool = False, bits: int = 8, percentile: float = 100.0
    ) -> tuple[float, int]:
        """(scale, zero_point) for signed symmetric or unsigned affine integers, clipping at `percentile` percent."""
        if not 2 <= bits <= 32:
            raise CalibrantError(f"bits must be from 2 to 32, not {bits!r}.")
        check_clipping_level(percentile)
        real = self.without_masks()
        bounds = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if symmetric else (0, 2**bits - 1)
        low, high = real.percentile(100 - percentile), real.percentile(percentile)
        scale, zero_point = scale_and_zero_point(low, high, bounds, symmetric)
        return float(scale), int(zero_point)

    def without_masks(self) -> ActivationStats:
        """These statistics less mask values such as -3.4e38; itself if it has none. Ranges are chosen from this."""
        kept = self._summary.histogram.without_masks()
        if kept is self._summary.histogram:
            return self
        (starts, ends), (values, counts) = kept.edges(), kept.points()
        zero = [0.0] * bool(kept.zeros)
        low, high = max(self.min_val, min([*starts[:1], *zero])), min(self.max_val, max([*ends[-1:], *zero]))
        moments: dict[str, Any] = {"total": Fraction(values @ counts), "squares": Fraction(values**2 @ counts)}
        summary = replace(self._summary, histogram=kept, low=float(low), high=float(high), **moments)
        updates = [
            update._replace(low=min(max(update.low, low), high), high=max(min(update.high, high), low))
            for update in self._updates
        ]
        return self._of(summary, updates)

    def to_json(self) -> str:
        histogram = self._summary.histogram
        shown = {name: getattr(self, name) for name in ("sum", "sum_squares", "ema_min", "ema_max")}
        return json.dumps(
            {
                "version": JSON_VERSION,
                "count": self.count,
                **{name: value if self.count else None for name, value in shown.items()},
                "histogram": self.histogram,
                **self._scalars(),
                "bins": histogram.bins.tolist(),
                "counts": histogram.counts.tolist(),
                "updates": self._ordered_updates(),
            },
            allow_nan=False,
        )

    @classmethod
    def from_json(cls, text: str) -> ActivationStats:
        fields = parse_json(text, "The statistics' text")
        try:
            check_version(fields["version"], JSON_VERSION, "The statistics' text")
            updates = [Extremes(float(a), float(b), float(c), int(d), int(e)) for a, b, c, d, e in fields["updates"]]
            return cls._restore(
                fields, np.array(fields["bins"], np.int32), np.array(fields["counts"], np.int64), updates
            )
        except CalibrantError:
            raise
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise CalibrantError(f"This is not the text that ActivationStats.to_json writes: {error!r}.") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActivationStats) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        return f"ActivationStats(count={self.count}, min_val={self.min_val:g}, max_val={self.max_val:g})"

    @classmethod
    def _of(cls, summary: Summary, updates: list[Extremes]) -> ActivationStats:
        stats = cls()
        stats._summary, stats._updates = summary, list(updates)
        return stats

    def _add(self, summary: Summary, decay: float = DEFAULT_DECAY, position: int = -1, digest: int = 0) -> None:
        self._summary += summary
        if summary.low <= summary.high:
            self._updates.append(Extremes(summary.low, summary.high, decay, position, digest))

    def _absorb(self, other: ActivationStats) -> None:
        self._summary += other._summary
        self._updates += other._updates

    def _scalars(self) -> dict[str, Any]:
        """What `_restore` needs beside the arrays. JSON has no infinity, so empty extremes are null."""
        summary = self._summary
        return {
            "min_val": self.min_val if self.count else None,
            "max_val": self.max_val if self.count else None,
            "exact_sums": [summary.total.as_integer_ratio(), summary.squares.as_integer_ratio()],
            "zeros": summary.histogram.zeros,
            "nan_count": summary.nans,
            "inf_count": summary.infinities,
        }

    @classmethod
    def _restore(
        cls, scalars: dict[str, Any], bins: np.ndarray, counts: np.ndarray, updates: list[Extremes]
    ) -> ActivationStats:
        histogram = Histogram(bins, counts, int(scalars["zeros"]))
        histogram.check()
        low, high = (float(scalars["min_val"]), float(scalars["max_val"])) if histogram.total else (math.inf, -math.inf)
        total, squares = (Fraction(int(above), int(below)) for above, below in scalars["exact_sums"])
        nans, infinities = int(scalars["nan_count"]), int(scalars["inf_count"])
        return cls._of(Summary(histogram, low, high, total, squares, nans, infinities), updates)

    def _ordered_updates(self) -> list[Extremes]:
        return sorted(self._updates, key=lambda update: (update.position, update.digest))

    def _moving_average(self, side: str, empty: float) -> float:
        average = empty
        for index, update in enumerate(self._ordered_updates()):
            value = getattr(update, side)
            average = average + update.decay * (value - average) if index else value
        return average

    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        values, counts = self._summary.histogram.points()
        return np.clip(values, self.min_val, self.max_val), counts

    def _require_values(self) -> None:
        if not self.count:
            raise CalibrantError("These statistics are empty. Call update() with at least one finite value first.")


def check_clipping_level(percentile: float) -> None:
    if not 50 < percentile <= 100:
        meant = f" For the fraction {percentile:g}, write {percentile * 100:g}." if 0.5 < percentile <= 1 else ""
        raise CalibrantError(f"A clipping percentile is in percent, above 50 and up to 100, not {percentile!r}.{meant}")


def updates_of(stats: ActivationStats) -> list[Extremes]:
    """The extremes of each update, in the order of the data."""
    return stats._ordered_updates()


def add_summary(stats: ActivationStats, summary: Summary) -> None:
    """As `update`, for a tensor that was counted elsewhere."""
    stats._add(summary)
