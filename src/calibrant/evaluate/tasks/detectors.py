"""The forms in which detectors give their boxes, and how each is decoded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from calibrant.evaluate.tasks.boxes import Detections, from_centres, suppress, surest
from calibrant.evaluate.tasks.scores import log_probabilities, sigmoid
from calibrant.evaluate.tasks.task import Columns

# The score from which a box counts as found, and the overlap for suppression: Ultralytics' defaults for YOLOv5.
THRESHOLD = 0.25
_MOST_OVERLAP = 0.45

_MOST_CANDIDATES = 3000  # in an image; bounds the time of suppression
LIKELY = 0.05  # a candidate with this score could become an object
_FEWEST_LIKELY = 10  # so many are taken as likely in any case

Arrays = Mapping[str, Any]


class Detector(Protocol):
    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs that it decodes."""

    @property
    def has_boxes(self) -> bool:
        """False if `decode` only tells candidates apart, and not where they are in the image."""

    @property
    def threshold(self) -> float:
        """The score from which a box counts as found."""

    @property
    def count(self) -> int | None:
        """The number of classes, if the shapes tell it."""

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        """The objects in each of a batch's images that score above this, in the model's own coordinates."""

    def likely(self, name: str, outputs: Arrays) -> np.ndarray | None:
        """True for the values of this output that belong to a likely candidate; None if all do."""

    def columns(self, name: str, shape: tuple[int, ...]) -> Columns | None:
        """What the columns of one of its outputs hold; None if they are all alike."""


def _best_classes(corners: np.ndarray, scores: np.ndarray, above: float, suppressed: bool) -> list[Detections]:
    """From boxes (batch, candidates, 4) and their scores (batch, candidates, classes)."""
    found = [
        surest(boxes, by_class.max(axis=1), by_class.argmax(axis=1), above, _MOST_CANDIDATES)
        for boxes, by_class in zip(corners, scores, strict=True)
    ]
    return [suppress(each, _MOST_OVERLAP) for each in found] if suppressed else found


def _likely(scores: np.ndarray) -> np.ndarray:
    """As (batch, candidates, 1)."""
    best = scores.max(axis=2, keepdims=True)
    return best >= min(LIKELY, np.sort(best, axis=None)[-_FEWEST_LIKELY:][0])


@dataclass(frozen=True)
class Joined:
    """YOLO's one output: for each candidate its box, then its objectness if there is one, then its class scores.

    Keypoints, the coefficients of a mask or an angle may follow. Those are not decoded.
    """

    outputs: tuple[str, ...]
    count: int
    candidates_last: bool
    has_objectness: bool
    has_corners: bool  # and not centres and sizes
    threshold: float = THRESHOLD
    has_boxes = True

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        table = self._table(outputs)
        corners = table[..., :4] if self.has_corners else from_centres(table)
        return _best_classes(corners, self._scores(table), above, suppressed=True)

    def likely(self, name: str, outputs: Arrays) -> np.ndarray:
        likely = _likely(self._scores(self._table(outputs)))
        return likely.swapaxes(1, 2) if self.candidates_last else likely

    def columns(self, name: str, shape: tuple[int, ...]) -> Columns:
        axis = 1 if self.candidates_last else 2
        first_class = 4 + self.has_objectness
        kinds = np.digitize(np.arange(shape[axis]), [4, first_class, first_class + self.count])
        return Columns(axis, kinds, decoded=kinds < 3)

    def _table(self, outputs: Arrays) -> np.ndarray:
        table = outputs[self.outputs[0]].astype(np.float32, copy=False)
        return table.swapaxes(1, 2) if self.candidates_last else table

    def _scores(self, table: np.ndarray) -> np.ndarray:
        if self.has_objectness:
            return table[..., 4:5] * table[..., 5 : 5 + self.count]
        return table[..., 4 : 4 + self.count]


@dataclass(frozen=True)
class ClassScores:
    """An output of the shape (batch, candidates, classes)."""

    output: str
    gives_logits: bool
    background: int | None  # the class that stands for no object, where the scores go through a softmax

    def read(self, outputs: Arrays) -> np.ndarray:
        """As probabilities, with 0 for the background."""
        scores = outputs[self.output].astype(np.float32)
        if self.background is None:
            return sigmoid(scores) if self.gives_logits else scores
        if self.gives_logits:
            scores = np.exp(log_probabilities(scores, from_probabilities=False))
        scores[..., self.background] = 0
        return scores


@dataclass(frozen=True)
class Paired:
    """Boxes in one output and their class scores in another, as DETR and SSD give them."""

    boxes: str
    scores: ClassScores
    count: int
    threshold: float
    has_corners: bool
    suppressed: bool
    has_boxes = True

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.boxes, self.scores.output

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        boxes = outputs[self.boxes].astype(np.float32, copy=False)
        corners = boxes if self.has_corners else from_centres(boxes)
        return _best_classes(corners, self.scores.read(outputs), above, self.suppressed)

    def likely(self, name: str, outputs: Arrays) -> np.ndarray:
        return _likely(self.scores.read(outputs))

    def columns(self, name: str, shape: tuple[int, ...]) -> None:
        return None


@dataclass(frozen=True)
class Anchors:
    """Scores for anchors that are not in the model's file, as BlazeFace gives them.

    The boxes are offsets from those anchors, and cannot be decoded. So each anchor stands for a box of its own.
    """

    scores: ClassScores
    count: int
    threshold: float
    has_boxes = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.scores.output,)

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        scores = self.scores.read(outputs)
        squares_in_a_row = np.arange(scores.shape[1])[:, None] * [1.0, 0, 1, 0] + [0, 0, 1, 1]
        return _best_classes(np.broadcast_to(squares_in_a_row, (*scores.shape[:2], 4)), scores, above, suppressed=False)

    def likely(self, name: str, outputs: Arrays) -> np.ndarray:
        return _likely(self.scores.read(outputs))

    def columns(self, name: str, shape: tuple[int, ...]) -> None:
        return None


@dataclass(frozen=True)
class Column:
    """Where one fact about each box is: in an output of its own, or from `start` on in a wider one."""

    output: str
    start: int | None = None

    def read(self, outputs: Arrays, width: int = 1) -> np.ndarray:
        """As (all boxes of the batch, width)."""
        array = outputs[self.output]
        if self.start is not None:
            array = array[..., self.start : self.start + width]
        return array.reshape(-1, width).astype(np.float64)


@dataclass(frozen=True)
class Final:
    """The boxes that are left after suppression inside the model. Their number and their order may vary."""

    corners: Column
    scores: Column
    classes: Column | None
    images: Column | None = None  # the index of each box's image, where all are in one list
    valid: str | None = None  # the output that says how many boxes of each image are real
    y_first: bool = False
    threshold: float = THRESHOLD
    count: None = None
    has_boxes = True

    @property
    def outputs(self) -> tuple[str, ...]:
        names = [column.output for column in (self.corners, self.scores, self.classes) if column]
        if self.valid:
            names.append(self.valid)
        return tuple(dict.fromkeys(names))

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        corners = self.corners.read(outputs, 4)
        if self.y_first:
            corners = corners[:, [1, 0, 3, 2]]
        scores = self.scores.read(outputs)[:, 0]
        classes = np.zeros(len(scores))
        if self.classes:
            classes = np.rint(np.nan_to_num(self.classes.read(outputs)[:, 0]))
        if self.images:
            image_of = np.rint(self.images.read(outputs)[:, 0])
        else:
            image_of = np.arange(len(scores)) * rows // max(len(scores), 1)
        found = []
        for row in range(rows):
            chosen = np.flatnonzero(image_of == row)
            if self.valid:
                chosen = chosen[: int(outputs[self.valid].ravel()[row])]
            found.append(surest(corners[chosen], scores[chosen], classes[chosen], above, _MOST_CANDIDATES))
        return found

    def likely(self, name: str, outputs: Arrays) -> None:
        return None

    def columns(self, name: str, shape: tuple[int, ...]) -> Columns | None:
        kinds = np.zeros(shape[-1], int)
        for kind, column in enumerate((self.corners, self.scores, self.classes, self.images), 1):
            if column and column.output == name and column.start is not None:
                kinds[column.start : column.start + (4 if column is self.corners else 1)] = kind
        return Columns(len(shape) - 1, kinds, decoded=kinds > 0) if kinds.any() else None
