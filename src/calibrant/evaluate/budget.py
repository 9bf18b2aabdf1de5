"""`Budget`: how much accuracy a model may lose, and how large it may be.

A bound on accuracy is met only if the whole 95% interval of its figure lies within it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.evaluate.accuracy import Accuracy
from calibrant.evaluate.intervals import Estimate
from calibrant.evaluate.metrics import in_decibels, worst_sqnr
from calibrant.evaluate.tasks.signature import is_cache
from calibrant.evaluate.wording import describe_estimate, describe_sqnr

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


# A search that has brought a loss this far within its limit stops. If the interval still reaches beyond, samples lack.
_WELL_WITHIN = 1 / 3
_NOTICEABLE_ERROR = 0.1  # relative, as 20 dB


@dataclass(frozen=True)
class Demand:
    """A loss that must be shown to lie within a limit."""

    loss: Estimate | None  # None if it could not be measured
    limit: float
    shown: str  # a clause with the figure

    @property
    def is_met(self) -> bool:
        # Both may be shares of a few samples, which binary fractions miss by a hair.
        return self.loss is not None and self._bounds[1] <= self.limit + 1e-12

    @property
    def is_broken(self) -> bool:
        return self.loss is not None and self._bounds[0] > self.limit

    @property
    def wants_more_bits(self) -> bool:
        """Whether a more accurate model is worth trying. It is not where only more samples could show the demand."""
        if self.loss is None or self.is_met:
            return False
        can_be_shown = self.loss.finest_loss <= self.limit
        return self.is_broken or (can_be_shown and self.loss.value > _WELL_WITHIN * self.limit)

    @property
    def _bounds(self) -> tuple[float, float]:
        assert self.loss
        return self.loss.interval or (-math.inf, math.inf)


def _demands_beside_the_task(accuracy: Accuracy, max_drop: float) -> Iterator[Demand]:
    """The task's figure says nothing of the parts that it does not read, so their relative error is bounded too."""
    scoring = accuracy.scoring
    if not scoring.task.outputs:
        return  # the generic agreement covers every part
    limit = _NOTICEABLE_ERROR if scoring.is_error else max(max_drop, _NOTICEABLE_ERROR)
    for output in accuracy.evidence:
        for part in output.parts:
            if not (part.is_decoded or part.is_idle or is_cache(output.name)):
                sqnr = describe_sqnr(part.error.mapped(in_decibels))
                yield Demand(part.error, limit**2, f"output {output.name!r} has an SQNR of {sqnr}")


@dataclass(frozen=True)
class Budget:
    """With a `metric`, `max_drop` bounds the fall of that. Without, it bounds the fall of the task's own figure."""

    min_sqnr: float | None = None
    metric: Callable[[Any], float] | None = None
    max_drop: float | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.metric is not None and self.max_drop is None:
            raise CalibrantError(
                "metric and max_drop go together: a score of an InferenceSession, and how far it may fall."
            )
        if not abs(self.min_sqnr or 0) < 1000 or not 0 <= (self.max_drop or 0) < math.inf:
            raise CalibrantError("min_sqnr must be a finite number of decibels, and max_drop a finite number from 0.")

    @property
    def bounds_accuracy(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    @property
    def needs_samples(self) -> bool:
        """A user's own metric brings its own."""
        return self.min_sqnr is not None or (self.max_drop is not None and self.metric is None)

    def __bool__(self) -> bool:
        return self.bounds_accuracy or self.max_bytes is not None

    def demands(self, accuracy: Accuracy) -> list[Demand]:
        """What the samples have to show. A user's own metric is not among it."""
        demands = []
        if self.min_sqnr is not None:
            sqnr = worst_sqnr(accuracy.outputs)
            noise = sqnr and sqnr.mapped(lambda decibels: 10 ** (-decibels / 10))
            shown = f"the SQNR is {describe_sqnr(sqnr)}" if sqnr else ""
            demands.append(Demand(noise, 10 ** (-self.min_sqnr / 10), shown))
        if self.max_drop is not None and self.metric is None:
            for each in (accuracy, *accuracy.others.values()):
                drop = each.scoring.drop
                shown = f"the drop is {describe_estimate(drop, '{:.3g}'.format)}" if drop else ""
                demands.append(Demand(drop, self.max_drop, shown))
                demands += _demands_beside_the_task(each, self.max_drop)
        return demands

    def __str__(self) -> str:
        parts = []
        if self.min_sqnr is not None:
            parts.append(f"an SQNR of {self.min_sqnr:g} dB")
        if self.max_drop is not None:
            parts.append(f"a drop of at most {self.max_drop:g}")
        if self.max_bytes is not None:
            parts.append(f"at most {self.max_bytes:,} bytes")
        return " and ".join(parts)


@dataclass(frozen=True)
class BudgetOutcome:
    goal: str  # such as "30 dB"
    met: bool
    undecided: bool = False  # it is not met, and the samples do not show it to be broken either
    bounds_accuracy: bool = False
    float_score: float | None = None  # by the user's own metric
    quantized_score: float | None = None


def parse_size(size: int | float | str | None) -> int | None:
    """Bytes, from their number or from a text such as "92MB" or "1.5 GiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*([kmg]i?)?b?", str(size).strip().lower())
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count < 1:
        raise CalibrantError(f"max_size is a number of bytes, or a size such as 92MB or 1.5GiB, not {size!r}.")
    return count
