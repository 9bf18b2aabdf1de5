"""A class for each pixel. The metric is the mean, over the classes, of intersection over union (mIoU)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Sampling, Statistic
from calibrant.evaluate.tasks.labels import LabelMismatch
from calibrant.evaluate.tasks.maps import MapAgreement, compare_maps, label_map, map_agreement, map_change
from calibrant.evaluate.tasks.scores import NO_CLASS, chosen_classes, in_unit_range
from calibrant.evaluate.tasks.signature import SOFTMAX, Signature, image_input
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_MOST_CLASSES = 255  # that are counted where the output is a map of classes, and does not tell their number


@dataclass(frozen=True, eq=False)
class Segmented:
    """One image. With labels, each model has the intersection and the union of each class, as (2, classes)."""

    agreement: MapAgreement
    float_overlaps: np.ndarray | None = None
    quantized_overlaps: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Segmentation(Task):
    name = "segmentation"

    class_axis: int | None = None  # None if the output is the map of classes itself
    count: int = _MOST_CLASSES
    threshold: float = 0.0  # for a single channel, which tells an object from the background

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Segmented]:
        records = []
        for sample, before, after in zip(samples, self._maps(want), self._maps(got), strict=False):
            agreement = compare_maps(before, after)
            if sample.label is None:
                records.append(Segmented(agreement))
            else:
                labels = label_map(sample, before.shape, self.count)
                records.append(Segmented(agreement, self._overlaps(before, labels), self._overlaps(after, labels)))
        return records

    def agreement(self, records: Sequence[Segmented], sampling: Sampling) -> Agreement:
        return map_agreement([record.agreement for record in records], "pixel", sampling)

    def metric(self, records: Sequence[Segmented], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        return Metric(
            "mean IoU",
            _mean_iou(np.array([record.float_overlaps for record in records])),
            _mean_iou(np.array([record.quantized_overlaps for record in records])),
        )

    def changes(self, records: Sequence[Segmented]) -> list[Change]:
        return [map_change(record.agreement, "pixel") for record in records]

    def _maps(self, outputs: Outputs) -> np.ndarray:
        array = outputs[self.outputs[0]]
        if self.class_axis is None:
            return array.astype(np.int64)
        return chosen_classes(array, self.class_axis, self.threshold)

    def _overlaps(self, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if classes.max() >= self.count:
            raise LabelMismatch(f"a map of more than {self.count} classes cannot be scored")
        counted = labels != NO_CLASS
        intersections = np.bincount(labels[counted & (classes == labels)], minlength=self.count)
        predicted = np.bincount(classes[counted & (classes >= 0)], minlength=self.count)
        labelled = np.bincount(labels[counted], minlength=self.count)
        return np.array([intersections, predicted + labelled - intersections])


def _mean_iou(overlaps: np.ndarray) -> Statistic:
    def statistic(counts: np.ndarray) -> float:
        intersections, unions = np.tensordot(counts, overlaps, axes=1)
        present = unions > 0
        return float(np.mean(intersections[present] / unions[present])) if present.any() else math.nan

    return statistic


def find(signature: Signature, named: bool) -> Segmentation | None:
    image = image_input(signature.feed)
    if image is None and not named:
        return None
    class_axis = 3 if image and image.channels_last else 1
    for output in signature.per_sample:
        if output.is_integer and len(output.shape) in (3, 4) and (named or output.producer == "ArgMax"):
            return Segmentation((output.name,))
    maps = [output for output in signature.per_sample if output.is_float and len(output.shape) == 4]
    likely = [output for output in maps if output.is_named("logit|seg|mask") or output.producer in SOFTMAX]
    if named:
        likely = (likely or maps)[:1]
    elif len(signature.outputs) > len(maps):
        return None  # masks beside boxes or scores belong to single objects
    if len(likely) != 1:
        return None
    (output,) = likely
    channels = output.shape[class_axis]
    if channels > 1 and output.producer == "Sigmoid" and not named:
        return None  # a mask for each class, which may overlap
    threshold = 0.5 if in_unit_range(output.example) else 0.0
    return Segmentation((output.name,), class_axis, max(channels, 2), threshold)
