"""The forms in which detectors give their boxes, and how each is recognised and decoded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from calibrant.tasks.boxes import Detections, from_centres, suppress, surest
from calibrant.tasks.scores import are_probabilities, in_unit_range, log_probabilities, sigmoid
from calibrant.tasks.signature import Output, Signature, batch_rows, image_input

# The scores from which a box counts as found, and the overlap for suppression: Ultralytics' defaults for YOLOv5, and
# for a softmax over classes the threshold of DETR's demonstration.
_THRESHOLD = 0.25
_QUERY_THRESHOLD = 0.5
_SOFTMAX_THRESHOLD = 0.7
_MOST_OVERLAP = 0.45

_MOST_CANDIDATES = 3000  # in an image; bounds the time of suppression
_MOST_QUERIES = 1000  # a model with more candidates has anchors, and needs suppression
_LIKELY = 0.05  # a candidate with this score could become an object
_FEWEST_LIKELY = 10  # so many are taken as likely in any case
_COCO_CLASSES = 80
LARGEST_SHARE = 4.0  # boxes with larger coordinates are in pixels, not in shares of the image

Arrays = Mapping[str, Any]


class Detector(Protocol):
    @property
    def outputs(self) -> tuple[str, ...]:
        """Those that it decodes. The first holds the boxes."""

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
    return best >= min(_LIKELY, np.sort(best, axis=None)[-_FEWEST_LIKELY:][0])


@dataclass(frozen=True)
class Joined:
    """YOLO's one output: for each candidate its box, then its objectness if there is one, then its class scores."""

    outputs: tuple[str, ...]
    count: int
    candidates_last: bool
    has_objectness: bool
    has_corners: bool  # and not centres and sizes
    threshold: float = _THRESHOLD

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        table = self._table(outputs)
        corners = table[..., :4] if self.has_corners else from_centres(table)
        return _best_classes(corners, self._scores(table), above, suppressed=True)

    def likely(self, name: str, outputs: Arrays) -> np.ndarray:
        likely = _likely(self._scores(self._table(outputs)))
        return likely.swapaxes(1, 2) if self.candidates_last else likely

    def _table(self, outputs: Arrays) -> np.ndarray:
        table = outputs[self.outputs[0]].astype(np.float32, copy=False)
        return table.swapaxes(1, 2) if self.candidates_last else table

    def _scores(self, table: np.ndarray) -> np.ndarray:
        return table[..., 4:5] * table[..., 5:] if self.has_objectness else table[..., 4:]


@dataclass(frozen=True)
class Paired:
    """Boxes in one output and their class scores in another, as DETR and SSD give them."""

    outputs: tuple[str, ...]
    count: int
    threshold: float
    gives_logits: bool
    background: int | None  # the class that stands for no object, where the scores go through a softmax
    has_corners: bool
    suppressed: bool

    def decode(self, outputs: Arrays, rows: int, above: float) -> list[Detections]:
        boxes = outputs[self.outputs[0]].astype(np.float32, copy=False)
        corners = boxes if self.has_corners else from_centres(boxes)
        return _best_classes(corners, self._scores(outputs), above, self.suppressed)

    def likely(self, name: str, outputs: Arrays) -> np.ndarray:
        return _likely(self._scores(outputs))

    def _scores(self, outputs: Arrays) -> np.ndarray:
        scores = outputs[self.outputs[1]].astype(np.float32)
        if self.background is None:
            return sigmoid(scores) if self.gives_logits else scores
        if self.gives_logits:
            scores = np.exp(log_probabilities(scores, from_probabilities=False))
        scores[..., self.background] = 0
        return scores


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
    threshold: float = _THRESHOLD
    count: None = None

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


def find_detector(signature: Signature, named: bool) -> Detector | None:
    detector: Detector | None
    boxes = [output for output in signature.outputs if output.is_float and output.example.shape[-1:] == (4,)]
    for output in boxes:
        if named or output.is_named("box") or image_input(signature.feed):
            others = [other for other in signature.outputs if other is not output]
            detector = _paired(output, others, named) or _final_apart(output, others, signature, named)
            if detector:
                return detector
    for output in signature.outputs:
        is_hinted = named or output.is_named("det|box|yolo") or bool(signature.class_names)
        if output.is_float and (is_hinted or image_input(signature.feed)):
            detector = _final_joined(output, signature, is_hinted) or _joined(output, signature, is_hinted)
            if detector:
                return detector
    return None


def _has_corners(boxes: np.ndarray) -> bool:
    """A right edge is never left of the left one, while a width is often less than the centre."""
    return bool(np.all(boxes[..., 2:4] >= boxes[..., :2]))


def _are_whole(values: np.ndarray) -> bool:
    return bool(np.all(values == np.rint(values)))


def _joined(output: Output, signature: Signature, is_hinted: bool) -> Joined | None:
    array = output.example
    if array.ndim != 3 or len(array) != batch_rows(signature.feed) or not array.size:
        return None
    for candidates_last in (array.shape[1] < array.shape[2], array.shape[1] >= array.shape[2]):
        table = array.swapaxes(1, 2) if candidates_last else array
        boxes = table[..., :4]
        if table.shape[2] < 5 or not in_unit_range(table[..., 4:]):
            continue
        has_corners = _has_corners(boxes)
        has_sizes = bool(boxes[..., 2:].min() >= 0)
        if (has_corners or has_sizes) and (is_hinted or boxes.max() > LARGEST_SHARE):
            has_objectness = _has_objectness(table, len(signature.class_names), candidates_last)
            count = table.shape[2] - (5 if has_objectness else 4)
            return Joined((output.name,), count, candidates_last, has_objectness, has_corners)
    return None


def _has_objectness(table: np.ndarray, named_classes: int, candidates_last: bool) -> bool:
    """YOLOv5 and v7 have it, and v8 and later do not."""
    scores = table.shape[2] - 4
    for classes in (named_classes or _COCO_CLASSES, _COCO_CLASSES):
        if scores in (classes, classes + 1):
            return scores > classes
    if scores == 1:
        return False
    # Most candidates are empty. With an objectness, that is low there while the classes still add up to about 1.
    if np.median(table[..., 4]) < _LIKELY:
        return bool(np.median(table[..., 5:].sum(axis=2, dtype=np.float32)) > _THRESHOLD)
    return not candidates_last


def _paired(boxes: Output, others: Sequence[Output], named: bool) -> Paired | None:
    if boxes.example.ndim != 3 or not boxes.example.size:
        return None
    for output in others:
        scores = output.example
        fits = output.is_float and scores.ndim == 3 and scores.shape[:2] == boxes.example.shape[:2]
        if not fits or output.selected or not (named or output.holds_scores or output.is_named("conf")):
            continue
        gives_logits = not in_unit_range(scores)
        has_anchors = scores.shape[1] > _MOST_QUERIES or not gives_logits
        background = _background(scores, gives_logits)
        if background is not None:
            threshold = _SOFTMAX_THRESHOLD
        elif has_anchors:
            threshold = _THRESHOLD
        else:
            threshold = _QUERY_THRESHOLD
        return Paired(
            outputs=(boxes.name, output.name),
            count=scores.shape[2],
            threshold=threshold,
            gives_logits=gives_logits,
            background=background,
            has_corners=_has_corners(boxes.example),
            suppressed=has_anchors,
        )
    return None


def _background(scores: np.ndarray, gives_logits: bool) -> int | None:
    """The first class if most candidates choose it, else the last; None if each class has a sigmoid of its own."""
    classes = scores.shape[2]
    if classes == 1 or (not gives_logits and not are_probabilities(scores)):
        return None
    if gives_logits and np.median(scores.max(axis=2)) < -1:
        return None  # most candidates are empty, and no class speaks for them
    return 0 if np.mean(scores.argmax(axis=2) == 0) > 0.5 else classes - 1


def _final_apart(boxes: Output, others: Sequence[Output], signature: Signature, named: bool) -> Final | None:
    """Boxes, scores and classes in an output each."""
    shape = boxes.example.shape[:-1]
    rows = batch_rows(signature.feed)
    is_listed = (len(shape) == 2 and shape[0] == rows) or (len(shape) == 1 and rows == 1)
    if not is_listed or not (named or boxes.selected or boxes.is_named("boxes")):
        return None
    valid = next((output.name for output in others if output.is_named("num") and output.example.size == rows), None)
    beside = [output for output in others if output.example.shape in (shape, (*shape, 1)) and output.name != valid]
    classes = next((output for output in beside if output.is_integer or output.is_named("class|label")), None)
    scores = [output for output in beside if output.is_float and output is not classes]
    scores = [output for output in scores if in_unit_range(output.example)]
    if not scores:
        return None
    return Final(
        Column(boxes.name),
        Column(scores[0].name),
        Column(classes.name) if classes else None,
        valid=valid,
        y_first=boxes.is_named("^detection_boxes"),  # TensorFlow's object detection API
    )


def _final_joined(output: Output, signature: Signature, is_hinted: bool) -> Final | None:
    """One row for each box: corners, score and class; or image, corners, class and score; or corners and score."""
    table = output.example
    name = output.name
    rows = batch_rows(signature.feed)
    if table.ndim not in (2, 3) or not (is_hinted or output.selected):
        return None
    if table.ndim == 2 and table.shape[1] == 7:
        if _are_whole(table[:, [0, 5]]) and _has_corners(table[:, 1:]) and in_unit_range(table[:, 6]):
            return Final(Column(name, 1), Column(name, 6), Column(name, 5), images=Column(name, 0))
        return None
    is_listed = len(table) == rows if table.ndim == 3 else rows == 1
    if not is_listed or table.shape[-1] not in (5, 6) or not in_unit_range(table[..., 4]):
        return None
    if table.shape[-1] == 6:
        fits = _are_whole(table[..., 5]) and _has_corners(table)
        return Final(Column(name, 0), Column(name, 4), Column(name, 5)) if fits else None
    labels = [other for other in signature.outputs if other.is_integer and other.example.shape == table.shape[:-1]]
    if _has_corners(table) and (labels or output.selected):
        return Final(Column(name, 0), Column(name, 4), Column(labels[0].name) if labels else None)
    return None
