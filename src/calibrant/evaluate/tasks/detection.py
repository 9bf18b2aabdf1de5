"""Object detection. Boxes are matched by class and overlap, and never by their place in the output.

The agreement is the share of the float model's boxes that are kept. Where the quantized model has more boxes, it is the
share of those instead, so that invented boxes count against it too; one that the float model only just missed is not
invented. The metric is COCO's mean average precision.

Most lost boxes have only crossed the threshold, and forty photos hold few of those. So the interval comes from the same
counts, averaged over thresholds around the real one, to which every box that scores near it adds evidence.

Users choose thresholds of their own, so the scores of the surest boxes are judged too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from calibrant.data import Boxes, Feed, Sample
from calibrant.data.spec import batch_rows
from calibrant.evaluate.intervals import Estimate, Sampling
from calibrant.evaluate.tasks.average_precision import mean_average_precision
from calibrant.evaluate.tasks.boxes import Detections, class_overlaps, partners
from calibrant.evaluate.tasks.detector_forms import LARGEST_SHARE, find_detector
from calibrant.evaluate.tasks.detectors import Detector, Joined
from calibrant.evaluate.tasks.labels import LabelMismatch, indices_by_name, wrong_kind
from calibrant.evaluate.tasks.parts import PartLayout
from calibrant.evaluate.tasks.scores import sigmoid
from calibrant.evaluate.tasks.signature import Signature, image_input
from calibrant.evaluate.tasks.task import Agreement, Change, Columns, Metric, Outputs, Task

_MATCH = 0.5  # the overlap from which two boxes are the same object
_NEAR_MISS = 0.1  # below the threshold; a wider margin forgives more gained boxes
# The thresholds that are averaged over lie this far to each side, in logits. Further gives a narrower interval, around
# a figure that is further from the count's.
_BLUR = 0.8
_SUREST_SHARE = 0.25
# Average precision also ranks unsure boxes. These two are the usual bounds for COCO.
_LOWEST_SCORE = 0.001
_MOST_RANKED = 100
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})  # those of its 91 that are used


class Counts(NamedTuple):
    """The boxes of one image above a threshold."""

    matches: float
    by_float: float
    by_quantized: float  # without those that the float model has too, just below the threshold


@dataclass(frozen=True, eq=False)
class Detected:
    """One image. Corners are shares of the image file's width and height."""

    found: tuple[Detections, Detections]  # by the float model, and by the quantized one
    counts: Counts
    blurred: Counts  # their means over the thresholds
    overlap: float  # summed over the matches
    new_scores: np.ndarray  # the quantized model's, for each box that the float model found; 0 if it has no such box
    ranked: tuple[Detections, Detections]  # with labels, the unsure ones too


@dataclass(frozen=True, eq=False)
class Detection(Task):
    name = "detection"
    # Boxes near the threshold come and go even with a good model.
    noticeable_below = 0.85

    detector: Detector = field(kw_only=True)
    class_names: tuple[str, ...] = ()
    in_pixels: bool = False

    @property
    def listed_outputs(self) -> tuple[str, ...]:
        return self.outputs if self.detector.count is None else ()

    def can_compare(self, want: Outputs, got: Outputs, feed: Feed) -> bool:
        if self.detector.count is not None:
            return super().can_compare(want, got, feed)
        return all(np.ndim(want[name]) == np.ndim(got[name]) for name in self.outputs)

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Detected]:
        threshold = self.detector.threshold
        is_labelled = any(isinstance(sample.label, Boxes) for sample in samples)
        # Some room below the lowest of the thresholds, so that a box there still finds its partner.
        faintest = float(sigmoid(_logit(threshold) - _BLUR - 0.5))
        above = _LOWEST_SCORE if is_labelled else faintest
        decoded = [self.detector.decode(outputs, batch_rows(feed), above) for outputs in (want, got)]
        records = []
        for sample, *candidates in zip(samples, *decoded, strict=False):
            before, after = (self._on_image(each, sample, feed) for each in candidates)
            found = _above(before, threshold), _above(after, threshold)
            ranked = before.take(slice(_MOST_RANKED)), after.take(slice(_MOST_RANKED))
            counts, overlap = _counts(before, found[1], threshold)
            candidates_after = _above(after, faintest)
            blurred = _blurred_counts(_above(before, faintest), candidates_after, threshold)
            partner = partners(class_overlaps(found[0], candidates_after), _MATCH)
            new_scores = np.append(candidates_after.scores, 0.0)[partner]
            records.append(Detected(found, counts, blurred, overlap, new_scores, ranked))
        return records

    def agreement(self, records: Sequence[Detected], sampling: Sampling) -> Agreement:
        matches, boxes = _matches_and_boxes([record.counts for record in records])
        likely_matches, likely_boxes = _matches_and_boxes([record.blurred for record in records])
        expected = sampling.loss(likely_boxes - likely_matches, likely_boxes, worst_unseen=0) if boxes.any() else None
        expected = expected and expected.widened_to(0.0, 0.0)  # only the count shows that boxes are lost
        others = {}
        if sure := _scores_of_the_surest(records, self.detector.threshold, sampling):
            others["scores of the surest"] = sure
        if matches.any() and self.detector.has_boxes:
            lost = np.maximum(matches - [record.overlap for record in records], 0)
            others["their overlap"] = sampling.loss(lost, matches, worst_unseen=0).mapped(lambda gap: max(1 - gap, 0))
        before, after = np.sum([tuple(map(len, record.found)) for record in records], axis=0)
        things = "boxes" if self.detector.has_boxes else "anchors"
        note = (
            f"float finds {before} {things} above {self.detector.threshold:g} and the quantized model {after}; "
            f"{matches.sum():.0f} match"
        )
        return Agreement("detections kept", sampling.share(matches, boxes, expected), note, others)

    def metric(self, records: Sequence[Detected], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        self.check_labels(samples)
        before = [record.ranked[0] for record in records]
        after = [record.ranked[1] for record in records]
        # Where several numberings of the classes are possible, the float model shows which is its own.
        truths = [_truth(samples, numbering) for numbering in self._numberings(samples[0].label.categories)]
        truth = max(truths, key=lambda truth: mean_average_precision(before, truth)(np.ones(len(records))))
        return Metric("mAP", mean_average_precision(before, truth), mean_average_precision(after, truth), chance=0.01)

    def check_labels(self, samples: Sequence[Sample]) -> None:
        if not self.detector.has_boxes:
            raise LabelMismatch("the model's boxes are offsets from anchors that are not in its file")
        for sample in samples:
            if not isinstance(sample.label, Boxes):
                raise wrong_kind(sample, "boxes, as in a COCO file")

    def changes(self, records: Sequence[Detected]) -> list[Change]:
        changes = []
        for record in records:
            before, after = map(len, record.found)
            lost = before - int(record.counts.matches)
            gained = after - int(record.counts.matches)
            if self.detector.has_boxes:
                changes.append(Change(lost + gained, f"{lost} of {before} boxes lost, {gained} gained", record.found))
            else:
                changes.append(Change(lost + gained, f"{lost} of {before} anchors lost, {gained} gained"))
        return changes

    def columns(self, name: str, shape: tuple[int, ...]) -> Columns | None:
        return self.detector.columns(name, shape) if name in self.outputs else None

    def error_weights(self, outputs: Outputs, feed: Feed) -> dict[str, np.ndarray]:
        """Only likely candidates count, and their boxes apart from their scores, whatever their sizes."""
        weights = super().error_weights(outputs, feed)
        if isinstance(self.detector, Joined):
            (name,) = self.outputs
            columns = self.detector.columns(name, outputs[name].shape)
            part_of = (np.arange(len(columns.kinds)) >= 4).astype(int) + ~columns.decoded
            layout = PartLayout(axis=columns.axis, part_of=part_of, offsets=np.zeros(len(part_of)))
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


def _above(found: Detections, threshold: float) -> Detections:
    return found.take(found.scores > threshold)


def _logit(scores: np.ndarray | float) -> np.ndarray:
    inside = np.clip(np.asarray(scores, np.float64), 1e-9, 1 - 1e-9)
    return np.log(inside / (1 - inside))


def _counts(candidates: Detections, after: Detections, threshold: float) -> tuple[Counts, float]:
    """From all of the float model's candidates and the boxes that the quantized one finds. Also the sum of overlaps."""
    before = _above(candidates, threshold)
    table = class_overlaps(after, before)
    partner = partners(table, _MATCH)
    matches = int(np.sum(partner >= 0))
    nearly = partners(class_overlaps(after, _above(candidates, threshold - _NEAR_MISS)), _MATCH)
    near_misses = max(int(np.sum(nearly >= 0)) - matches, 0)
    overlap = float(table[partner >= 0, partner[partner >= 0]].sum())
    return Counts(matches, len(before), len(after) - near_misses), overlap


def _blurred_counts(before: Detections, after: Detections, threshold: float) -> Counts:
    """Each box counts by the share of the thresholds that it is above."""

    def share_above(scores: np.ndarray, centre: float = threshold) -> np.ndarray:
        return np.clip(0.5 + (_logit(scores) - _logit(centre)) / (2 * _BLUR), 0, 1)

    partner = partners(class_overlaps(after, before), _MATCH)
    partner_scores = np.append(before.scores, 0.0)[partner]
    found = share_above(after.scores)
    matches = np.minimum(found, share_above(partner_scores))
    near_misses = np.minimum(found, share_above(partner_scores, threshold - _NEAR_MISS)) - matches
    return Counts(matches.sum(), share_above(before.scores).sum(), (found - near_misses).sum())


def _scores_of_the_surest(records: Sequence[Detected], threshold: float, sampling: Sampling) -> Estimate | None:
    """How much of their lead over the threshold the float model's surest boxes keep. None if it finds none."""
    all_scores = np.concatenate([record.found[0].scores for record in records])
    if not len(all_scores):
        return None
    least = np.quantile(all_scores, 1 - _SUREST_SHARE)
    changes = []
    leads = []
    for record in records:
        scores = record.found[0].scores
        is_sure = scores >= least
        changes.append(np.abs(np.maximum(record.new_scores, threshold) - scores)[is_sure].sum())
        leads.append((scores - threshold)[is_sure].sum())
    return sampling.loss(changes, leads, worst_unseen=0).mapped(lambda lost: max(1 - lost, 0))


def _matches_and_boxes(counts: Sequence[Counts]) -> tuple[np.ndarray, np.ndarray]:
    """For each image. The boxes are those of the model that finds more in all."""
    matches, by_float, by_quantized = np.array(counts, np.float64).T
    return matches, np.maximum(by_float if by_float.sum() >= by_quantized.sum() else by_quantized, matches)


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
    in_pixels = detector.has_boxes and (not candidates.size or bool(candidates.max() > LARGEST_SHARE))
    return Detection(detector.outputs, signature.class_names, in_pixels, detector=detector)
