"""Each task's own figure, worked out without Calibrant."""

import numpy as np

from benchmarks.measuring import sqnr
from benchmarks.models import MODELS

CONFIDENCE, NMS_OVERLAP, MATCH_OVERLAP = 0.25, 0.45, 0.5


def score(name, outputs, labels):
    """Accuracy, or Spearman's correlation, in percent; None for a model without labels."""
    task = MODELS[name][1]
    if task == "stsb":
        from scipy.stats import spearmanr

        unit = outputs[0] / np.linalg.norm(outputs[0], axis=1, keepdims=True)
        return 100 * spearmanr((unit[::2] * unit[1::2]).sum(1), labels).statistic
    return 100 * np.mean(outputs[0].argmax(1) == labels) if task in ("imagenet", "sst2") else None


def worst_sqnr(name, reference, outputs):
    if MODELS[name][1] == "detection":  # the boxes would hide the scores
        return sqnr(reference[0][..., 4], outputs[0][..., 4])
    return min(map(sqnr, reference, outputs))


def sample_sqnrs(name, reference, outputs):
    """Each sample's SQNR, in its worst output. One that is all zeros in float has none."""
    sqnrs = []
    for row in range(len(reference[0])):
        pairs = [(want[row], got[row]) for want, got in zip(reference, outputs, strict=True) if want[row].any()]
        if pairs:
            sqnrs.append(worst_sqnr(name, *zip(*pairs, strict=True)))
    return sqnrs


def window_sqnrs(float_model, model, windows):
    """Of a language model's logits, without the offset that each token's share."""
    sqnrs = []
    for window in windows:
        logits = [each.run(None, window)[0] for each in (float_model, model)]
        sqnrs.append(sqnr(*(each - each.mean(axis=-1, keepdims=True) for each in logits)))
    return sqnrs


def agreement(name, reference, outputs):
    """The share of the float model's answers that is kept: top-1 classes, or detections as an F1."""
    task = MODELS[name][1]
    if task in ("imagenet", "sst2", "speech"):
        return np.mean(outputs[0].argmax(-1) == reference[0].argmax(-1))
    if task != "detection":
        return None
    wanted, found = ([detections(rows) for rows in each[0]] for each in (reference, outputs))
    return 2 * sum(map(matches, wanted, found)) / sum(map(len, wanted + found))


def detections(rows, confidence=CONFIDENCE):
    """YOLOv5's rows, after its usual threshold and NMS, as (corners, class)."""
    rows = rows[rows[:, 4] > confidence]
    scores = rows[:, 4] * rows[:, 5:].max(axis=1)
    kept = []
    for row in rows[np.argsort(-scores)][: np.sum(scores > confidence)]:
        box = np.r_[row[:2] - row[2:4] / 2, row[:2] + row[2:4] / 2]
        kind = row[5:].argmax()
        if all(other_kind != kind or overlap(box, other) < NMS_OVERLAP for other, other_kind in kept):
            kept.append((box, kind))
    return kept


def matches(wanted, found):
    free = list(found)
    for box, kind in wanted:
        overlaps = [overlap(box, other) * (other_kind == kind) for other, other_kind in free]
        if overlaps and max(overlaps) >= MATCH_OVERLAP:
            del free[int(np.argmax(overlaps))]
    return len(found) - len(free)


def overlap(first, second):
    shared = np.prod(np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0))
    return shared / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - shared)
