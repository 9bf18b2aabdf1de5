"""Object detection. Boxes are matched by class and overlap, and never by their place in the output.

The agreement is the share of the float model's boxes that are kept. Where the quantized model has more boxes, it is the
share of those instead, so that invented boxes count against it too; one that the float model only just missed is not
invented. The metric is COCO's mean average precision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.data import Boxes, Feed, Sample
from calibrant.tasks.average_precision import mean_average_precision
from calibrant.tasks.boxes import Detections, matched
from calibrant.tasks.detectors import LARGEST_SHARE, Detector, Joined, find_detector
from calibrant.tasks.labels import LabelMismatch, indices_by_name, wrong_kind
from calibrant.tasks.parts import Layout
from calibrant.tasks.signature import Signature, batch_rows, image_input
from calibrant.tasks.task import Agreement, Change, Metric, Outputs, Task

_MATCH = np.array([0.5])  # the overlap from which two boxes are the same object
_NEAR_MISS = 0.1  # below the threshold; a wider margin forgives more gained boxes
# Average precision also ranks unsure boxes. These two are the usual bounds for COCO.
_LOWEST_SCORE = 0.001
_MOST_RANKED = 100
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})  # those of its 91 that are used


@dataclass(frozen=True, eq=False)
class Detected:
    """One image. Corners are shares of the image file's width and height."""

    found: tuple[Detections, Detections]  # by the float model, and by the quantized one
    matches: int
    near_misses: int  # gained boxes that the float model has too, just below the threshold
    ranked: tuple[Detections, Detections]  # with labels, the unsure ones too


@dataclass(frozen=True, eq=False)
class Detection(Task):
    name = "detection"
    # Boxes near the threshold come and go even with a good model.
    noticeable_below = 0.85

    detector: Detector = field(kw_only=True)
    class_names: tuple[str, ...] = ()
    in_pixels: bool = False

    def can_compare(self, want: Outputs, got: Outputs, feed: Feed) -> bool:
        if self.detector.count is not None:
            return super().can_compare(want, got, feed)
        return all(np.ndim(want[name]) == np.ndim(got[name]) for name in self.outputs)

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Detected]:
        threshold = self.detector.threshold
        is_labelled = any(isinstance(sample.label, Boxes) for sample in samples)
        above = _LOWEST_SCORE if is_labelled else threshold - _NEAR_MISS
        decoded = [self.detector.decode(outputs, batch_rows(feed), above) for outputs in (want, got)]
        records = []
        for sample, *candidates in zip(samples, *decoded, strict=False):
            before, after = (self._on_image(each, sample, feed) for each in candidates)
            found = before.take(before.scores > threshold), after.take(after.scores > threshold)
            ranked = before.take(slice(_MOST_RANKED)), after.take(slice(_MOST_RANKED))
            matches = int(matched(found[1], found[0], _MATCH).sum())
            nearly_found = before.take(before.scores > threshold - _NEAR_MISS)
            near_misses = max(int(matched(found[1], nearly_found, _MATCH).sum()) - matches, 0)
            records.append(Detected(found, matches, near_misses, ranked))
        return records

    def agreement(self, records: Sequence[Detected]) -> Agreement:
        table = np.array([(record.matches, record.near_misses, *map(len, record.found)) for record in records])

        def statistic(counts: np.ndarray) -> float:
            matches, near_misses, before, after = counts @ table
            boxes = max(before, after - near_misses)
            return float(matches / boxes) if boxes else math.nan

        matches, near_misses, before, after = table.sum(axis=0).tolist()
        threshold = self.detector.threshold
        note = f"float finds {before} boxes above {threshold:g} and the quantized model {after}; {matches} match"
        return Agreement("detections kept", statistic, max(before, after - near_misses), note)

    def metric(self, records: Sequence[Detected], samples: Sequence[Sample]) -> Metric:
        for sample in samples:
            if not isinstance(sample.label, Boxes):
                raise wrong_kind(sample, "boxes, as in a COCO file")
        before = [record.ranked[0] for record in records]
        after = [record.ranked[1] for record in records]
        # Where several numberings of the classes are possible, the float model shows which is its own.
        truths = [_truth(samples, numbering) for numbering in self._numberings(samples[0].label.categories)]
        truth = max(truths, key=lambda truth: mean_average_precision(before, truth)(np.ones(len(records))))
        return Metric("mAP", mean_average_precision(before, truth), mean_average_precision(after, truth), chance=0.01)

    def changes(self, records: Sequence[Detected]) -> list[Change]:
        changes = []
        for record in records:
            before, after = map(len, record.found)
            lost = before - record.matches
            gained = after - record.matches
            changes.append(Change(lost + gained, f"{lost} of {before} boxes lost, {gained} gained", record.found))
        return changes

    def error_weights(self, outputs: Outputs, feed: Feed) -> dict[str, np.ndarray]:
        """Only likely candidates count, and their boxes apart from their scores, whatever their sizes."""
        weights = super().error_weights(outputs, feed)
        if isinstance(self.detector, Joined):
            (name,) = self.outputs
            axis = 1 if self.detector.candidates_last else 2
            is_score = np.arange(outputs[name].shape[axis]) >= 4
            layout = Layout(axis=axis, part_of=is_score.astype(int), offsets=np.zeros(len(is_score)))
            weights[name] = layout.weights(self.signal(name, outputs))
        return weights

    def signal(self, name: str, outputs: Outputs) -> np.ndarray:
        likely = self.detector.likely(name, outputs) if name in self.outputs else None
        return outputs[name] if likely is None else np.where(likely, outputs[name], np.nan)

    def _on_image(self, found: Detections, sample: Sample, feed: Feed) -> Detections:
        shares = found.corners
        image = image_input(feed)
        if self.in_pixels and image:
            shares = shares / np.tile([image.width, image.height], 2)
        left, top, right, bottom = sample.crop
        return replace(found, corners=np.tile([left, top], 2) + shares * np.tile([right - left, bottom - top], 2))

    def _numberings(self, categories: dict[int, str]) -> list[dict[int, int]]:
        """The ways in which the data set's category ids may map onto the model's classes."""
        by_name = indices_by_name(list(categories.values()), self.class_names)
        if by_name and len(by_name) == len(set(categories.values())):
            return [{category: by_name[name] for category, name in categories.items()}]
        ids = sorted(categories)
        count = self.detector.count
        numberings = [{category: category for category in ids}]
        if count is None or count - len(ids) in (0, 1):
            numberings.append({category: index for index, category in enumerate(ids)})
            numberings.append({category: index + 1 for index, category in enumerate(ids)})
        if count in (None, len(_COCO_IDS)) and set(ids) <= set(_COCO_IDS):
            numberings.append({category: _COCO_IDS.index(category) for category in ids})
        fitting = [each for each in numberings if each and (count is None or max(each.values()) < count)]
        if not fitting:
            raise LabelMismatch(f"their {len(ids)} categories cannot be mapped onto the model's {count} classes")
        return fitting


def _truth(samples: Sequence[Sample], numbering: dict[int, int]) -> list[Detections]:
    truth = []
    for sample in samples:
        boxes = sample.label
        if not set(boxes.classes.tolist()) <= set(numbering):
            raise LabelMismatch(f"{sample.name} has a box of a category that is not listed")
        classes = np.array([numbering[category] for category in boxes.classes.tolist()], np.int64)
        truth.append(Detections(boxes.corners.reshape(-1, 4), np.ones(len(classes)), classes))
    return truth


def find(signature: Signature, named: bool) -> Detection | None:
    detector = find_detector(signature, named)
    if detector is None:
        return None
    examples = {output.name: output.example for output in signature.outputs}
    candidates = detector.decode(examples, batch_rows(signature.feed), above=-math.inf)[0].corners
    in_pixels = not candidates.size or bool(candidates.max() > LARGEST_SHARE)
    return Detection(detector.outputs, signature.class_names, in_pixels, detector=detector)
