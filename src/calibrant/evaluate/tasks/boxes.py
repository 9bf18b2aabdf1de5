"""Boxes with scores: their overlap, non-maximum suppression, and matching one set with another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects that a model finds in one image, the surest first."""

    corners: np.ndarray  # (objects, 4): left, top, right and bottom
    scores: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, chosen: np.ndarray | slice) -> Detections:
        """A copy of some of them, which holds no memory of the others."""
        return Detections(self.corners[chosen].copy(), self.scores[chosen].copy(), self.classes[chosen].copy())


def surest(corners: np.ndarray, scores: np.ndarray, classes: np.ndarray, above: float, most: int) -> Detections:
    """The best few of the candidates that score above a threshold. Those that are not finite are no objects."""
    chosen = np.flatnonzero((scores > above) & np.isfinite(corners).all(axis=1))
    chosen = chosen[np.argsort(-scores[chosen], kind="stable")[:most]]
    return Detections(corners[chosen].astype(np.float64), scores[chosen], classes[chosen].astype(np.int64))


def from_centres(boxes: np.ndarray) -> np.ndarray:
    """Corners, from centres and sizes."""
    centres = boxes[..., :2]
    sizes = boxes[..., 2:4]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection over union (IoU) of each of the first boxes with each of the second."""
    starts = np.maximum(first[:, None, :2], second[None, :, :2])
    ends = np.minimum(first[:, None, 2:], second[None, :, 2:])
    shared = np.maximum(ends - starts, 0).prod(axis=2)
    unions = _areas(first)[:, None] + _areas(second)[None, :] - shared
    is_same = (first[:, None] == second[None, :]).all(axis=2)  # also if they have no area
    return np.divide(shared, unions, out=is_same.astype(np.float64), where=unions > 0)


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(axis=1)


def suppress(found: Detections, most_overlap: float) -> Detections:
    """Non-maximum suppression: drops each box that overlaps a surer one of its class which is kept."""
    kept = np.ones(len(found), bool)
    for index in range(len(found)):
        if kept[index]:
            rivals = index + 1 + np.flatnonzero(found.classes[index + 1 :] == found.classes[index])
            overlap = overlaps(found.corners[index : index + 1], found.corners[rivals])[0]
            kept[rivals[overlap > most_overlap]] = False
    return found.take(kept)


def matched(found: Detections, truth: Detections, least_overlaps: np.ndarray) -> np.ndarray:
    """Whether each found box has a true one, for each threshold, as (thresholds, found)."""
    table = class_overlaps(found, truth)
    return np.array([partners(table, least) >= 0 for least in least_overlaps], bool).reshape(len(least_overlaps), -1)


def class_overlaps(found: Detections, truth: Detections) -> np.ndarray:
    """The overlap of each found box with each true one, or -1 if their classes differ."""
    return np.where(found.classes[:, None] == truth.classes, overlaps(found.corners, truth.corners), -1.0)


def partners(table: np.ndarray, least_overlap: float) -> np.ndarray:
    """From `class_overlaps`, the index of each found box's true one, or -1.

    The surest box goes first, and takes the free true box of its class that it overlaps most, as in COCO's evaluation.
    """
    indices = np.full(len(table), -1)
    free = np.ones(table.shape[1], bool)
    for index in np.flatnonzero((table >= least_overlap).any(axis=1)):
        candidates = np.where(free, table[index], -1.0)
        best = candidates.argmax()
        if candidates[best] >= least_overlap:
            indices[index] = best
            free[best] = False
    return indices
