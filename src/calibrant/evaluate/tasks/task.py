"""`Task`: what every task offers, and the records in which it answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Estimate, Sampling, Statistic
from calibrant.evaluate.tasks.boxes import Detections
from calibrant.evaluate.tasks.parts import find_layout, without_padding
from calibrant.evaluate.tasks.signature import is_cache

Outputs = Mapping[str, Any]


def second_run_of(name: str) -> str:
    """Where the float model draws random numbers, its outputs also hold a second run's under these names."""
    return f"{name} (second run)"


@dataclass(frozen=True)
class Agreement:
    """How much of the float model's answer is kept, from 0 to 1."""

    name: str
    kept: Estimate | None  # None if the float model's answers give nothing to compare
    note: str = ""  # more about it, for a person
    # Shares that the first can hide, such as that of the pixels which are no background. They are judged as it is.
    others: Mapping[str, Estimate] = field(default_factory=dict)
    is_telling: bool = True  # False if a model that ignores its input would agree as well


@dataclass(frozen=True)
class Metric:
    """The task's own measure against the labels, for both models."""

    name: str
    of_float: Statistic
    of_quantized: Statistic
    is_error: bool = False  # lower is better
    trials: int | None = None  # where it is a share of things that were counted, their number
    chance: float | None = None  # what guessing would score
    expected_drop: Estimate | None = None  # judged by margins


@dataclass(frozen=True, eq=False)
class Columns:
    """What a task knows of the columns of an output, along one axis."""

    axis: int
    kinds: np.ndarray  # a number for each column, equal for those that hold the same kind of thing
    decoded: np.ndarray  # whether the agreement reads each


@dataclass(frozen=True)
class Change:
    """What became of one sample's answer."""

    loss: float  # 0 for no change; the higher, the worse
    text: str
    boxes: tuple[Detections, Detections] | None = None  # the float model's, and the quantized model's
    texts: tuple[str, str] | None = None  # likewise


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """Decodes a model's outputs, and scores one model against another.

    `compare` reduces each sample to a small record of the task's own kind; the other methods work on those records.
    """

    name: ClassVar[str]
    # An agreement below these is a noticeable loss, and a collapse. Higher ones warn sooner, and more often in vain.
    noticeable_below: ClassVar[float] = 0.9
    collapsed_below: ClassVar[float] = 0.5
    # Whether good agreement shows that the outputs are of use, although their values have moved.
    overrules_sqnr: ClassVar[bool] = True
    # False where even a good model's values can be far from float's, so that the agreement alone counts.
    is_judged_by_values: ClassVar[bool] = True

    outputs: tuple[str, ...] = ()  # those that it decodes

    @property
    def listed_outputs(self) -> tuple[str, ...]:
        """The outputs whose items may come in any order and number."""
        return ()

    @abstractmethod
    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> Sequence[Any]:
        """A record for each of the batch's samples, from the float model's outputs and the quantized model's.

        Raises `LabelMismatch` if it needs the labels already, and they do not fit.
        """

    @abstractmethod
    def agreement(self, records: Sequence[Any], sampling: Sampling) -> Agreement:
        """The measure that needs no labels."""

    @abstractmethod
    def metric(self, records: Sequence[Any], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        """The measure against the labels, which every sample has. Raises `LabelMismatch` if they do not fit."""

    @abstractmethod
    def changes(self, records: Sequence[Any]) -> list[Change]:
        """What a person would say of each sample."""

    def check_labels(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Raise `LabelMismatch` if these few labelled samples show already that the labels do not fit."""

    def columns(self, name: str, shape: tuple[int, ...]) -> Columns | None:
        """For an output that holds several kinds of thing. Without them, an output is decoded whole or not at all."""
        return None

    def guided(self, feed: Feed, want: Outputs) -> Feed:
        """What the quantized model is run on, once the float model has answered this feed."""
        return feed

    def can_compare(self, want: Outputs, got: Outputs, feed: Feed) -> bool:
        """Whether these outputs have the shapes that `compare` needs."""
        return all(np.shape(want[name]) == np.shape(got[name]) for name in self.outputs)

    def error_weights(self, outputs: Outputs, feed: Feed) -> dict[str, np.ndarray]:
        """Weights w that make the sum of w * error**2, over all outputs, a relative squared error in the task's terms.

        Each part of each float output is weighted by 1 / its energy, so that 1e-3 means 30 dB. Masks, padding and all
        else that does not bear on the answer get 0, and caches are left out. A weight broadcasts to its output.
        """
        weights = {}
        for name, array in outputs.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not is_cache(name):
                values = without_padding(self.signal(name, outputs), feed)
                weights[name] = find_layout([values]).weights(values)
        return weights

    def signal(self, name: str, outputs: Outputs) -> np.ndarray:
        """The values of an output that its errors are measured against, with NaN where they do not matter."""
        return outputs[name]
