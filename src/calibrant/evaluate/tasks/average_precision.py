"""COCO's mean average precision (Lin et al. 2014).

For each class and each overlap from 0.5 to 0.95, the best precision at or beyond each of 101 recalls is averaged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.evaluate.intervals import Statistic
from calibrant.evaluate.tasks.boxes import Detections, matched

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False)
class _OneClass:
    """A class's detections in all images, the surest first."""

    hits: np.ndarray  # (overlaps, detections)
    images: np.ndarray  # of each detection
    true_images: np.ndarray  # of each true box

    def average_precision(self, counts: np.ndarray) -> float:
        total = counts[self.true_images].sum()
        if not total:
            return math.nan
        weights = counts[self.images]
        correct = np.cumsum(self.hits * weights, axis=1)
        precision = correct / np.maximum(np.cumsum(weights), 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recalls_reached = np.searchsorted(_RECALLS, correct / total, side="right")
        newly_reached = np.diff(recalls_reached, axis=1, prepend=0)
        return float(np.sum(best_from_here * newly_reached) / (len(_OVERLAPS) * len(_RECALLS)))


def mean_average_precision(found: Sequence[Detections], truth: Sequence[Detections]) -> Statistic:
    """From the objects that a model found in each image, and those that are there."""
    hits = np.concatenate([matched(*pair, _OVERLAPS) for pair in zip(found, truth, strict=True)], axis=1)
    order = np.argsort(-np.concatenate([each.scores for each in found]), kind="stable")
    classes = np.concatenate([each.classes for each in found])[order]
    images = _image_of_each(found)
    true_classes = np.concatenate([each.classes for each in truth])
    true_images = _image_of_each(truth)
    by_class = []
    for index in np.unique(true_classes):
        chosen = order[classes == index]
        by_class.append(_OneClass(hits[:, chosen], images[chosen], true_images[true_classes == index]))

    def statistic(counts: np.ndarray) -> float:
        precisions = [each.average_precision(counts) for each in by_class]
        present = [precision for precision in precisions if not math.isnan(precision)]
        return sum(present) / len(present) if present else math.nan

    return statistic


def _image_of_each(detections: Sequence[Detections]) -> np.ndarray:
    return np.repeat(np.arange(len(detections)), [len(each) for each in detections])
