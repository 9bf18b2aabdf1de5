"""Recognises the form in which a detector gives its boxes, from one batch's outputs and the graph's last steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from calibrant.core.network.operators import DETECTION_POSTPROCESS
from calibrant.data.spec import batch_rows
from calibrant.evaluate.tasks.detectors import (
    LIKELY,
    THRESHOLD,
    Anchors,
    ClassScores,
    Column,
    Detector,
    Final,
    Joined,
    Paired,
)
from calibrant.evaluate.tasks.scores import are_probabilities, in_unit_range
from calibrant.evaluate.tasks.signature import Output, Signature, image_input

# The scores from which a box counts as found where there are no anchors. The second is that of DETR's demonstration.
_QUERY_THRESHOLD = 0.5
_SOFTMAX_THRESHOLD = 0.7

_MOST_QUERIES = 1000  # a model with more candidates has anchors, and needs suppression
_FEWEST_ANCHORS = 100
_COCO_CLASSES = 80
_WITH_EXTRAS = ("pose", "segment", "obb")  # Ultralytics' tasks whose rows go on after the scores
LARGEST_SHARE = 4.0  # boxes with larger coordinates are in pixels, not in shares of the image


def find_detector(signature: Signature, named: bool) -> Detector | None:
    detector: Detector | None = _postprocessed(signature)
    if detector:
        return detector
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
    return _anchors(signature, named) if named or image_input(signature.feed) else None


def _postprocessed(signature: Signature) -> Final | None:
    """The operator that ends the models of TensorFlow's object detection API. Its outputs have a fixed order."""
    names = {output.position: output.name for output in signature.outputs if output.producer == DETECTION_POSTPROCESS}
    if not {0, 1, 2} <= names.keys():
        return None
    return Final(Column(names[0]), Column(names[2]), Column(names[1]), valid=names.get(3), y_first=True)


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
        if table.shape[2] < 5 or not in_unit_range(table[..., 4]):
            continue
        has_corners = _has_corners(boxes)
        if not (has_corners or boxes[..., 2:].min() >= 0):
            continue
        in_pixels = boxes.max() > LARGEST_SHARE
        scores = _leading([in_unit_range(column) for column in np.moveaxis(table[..., 4:], 2, 0)])
        if not in_pixels or scores < table.shape[2] - 4:  # the values alone do not tell scores from what else is there
            joined_scores = _scores_by_branch(output.branches.get(1 if candidates_last else 2), candidates_last)
            if not (joined_scores or is_hinted or (in_pixels and table.shape[1] >= _FEWEST_ANCHORS)):
                continue
            scores = min(scores, joined_scores or scores)
        if signature.kind in _WITH_EXTRAS and signature.class_names:
            scores = min(scores, len(signature.class_names))
        has_objectness = _has_objectness(table[..., : 4 + scores], len(signature.class_names), candidates_last)
        return Joined((output.name,), scores - has_objectness, candidates_last, has_objectness, has_corners)
    return None


def _leading(flags: Sequence[bool] | np.ndarray) -> int:
    """How many are true before the first that is not."""
    return int(np.argmin([*flags, False]))


def _scores_by_branch(branches: np.ndarray | None, candidates_last: bool) -> int:
    """The number of columns in the branch that follows the box; 0 if none begins there."""
    if branches is None or branches[4] in branches[:4]:
        return 0
    count = _leading(branches[4:] == branches[4])
    if count == 1 and not candidates_last and len(branches) > 5:  # an objectness, if one whole branch follows
        following = _leading(branches[5:] == branches[5])
        count += following if following == np.sum(branches == branches[5]) else 0
    return count


def _has_objectness(table: np.ndarray, named_classes: int, candidates_last: bool) -> bool:
    """YOLOv5 and v7 have it, and v8 and later do not."""
    scores = table.shape[2] - 4
    for classes in (named_classes or _COCO_CLASSES, _COCO_CLASSES):
        if scores in (classes, classes + 1):
            return scores > classes
    if scores == 1:
        return False
    # Most candidates are empty. With an objectness, that is low there while the classes still add up to about 1.
    if np.median(table[..., 4]) < LIKELY:
        return bool(np.median(table[..., 5:].sum(axis=2, dtype=np.float32)) > THRESHOLD)
    return not candidates_last


def _paired(boxes: Output, others: Sequence[Output], named: bool) -> Paired | Anchors | None:
    if boxes.example.ndim != 3 or not boxes.example.size:
        return None
    for output in others:
        scores = output.example
        fits = output.is_float and scores.ndim == 3 and scores.shape[:2] == boxes.example.shape[:2]
        if not fits or output.selected or not (named or output.holds_scores or output.is_named("conf")):
            continue
        class_scores = _class_scores(output)
        has_corners = _has_corners(boxes.example)
        are_offsets = not has_corners and bool(np.mean(boxes.example[..., 2:] < 0) > 0.1)  # no size is negative
        has_anchors = scores.shape[1] > _MOST_QUERIES or not class_scores.gives_logits or are_offsets
        threshold = _threshold(class_scores, has_anchors)
        if are_offsets:
            return Anchors(class_scores, scores.shape[2], threshold)
        return Paired(boxes.name, class_scores, scores.shape[2], threshold, has_corners, suppressed=has_anchors)
    return None


def _anchors(signature: Signature, named: bool) -> Anchors | None:
    """Scores for many candidates, most of them empty, beside at least four numbers for each."""
    tables = [output for output in signature.per_sample if output.is_float and output.example.ndim == 3]
    tables = [output for output in tables if output.example.shape[1] >= _FEWEST_ANCHORS and not output.selected]
    for output in tables:
        _, candidates, count = output.example.shape
        class_scores = _class_scores(output)
        is_empty = np.median(class_scores.read({output.name: output.example}).max(axis=2)) < THRESHOLD
        has_boxes = any(
            each is not output and each.shape[1:2] == (candidates,) and each.shape[2:] >= (4,) for each in tables
        )
        if has_boxes and is_empty and (count == 1 or output.holds_scores or output.is_named("conf") or named):
            return Anchors(class_scores, count, _threshold(class_scores, has_anchors=True))
    return None


def _class_scores(output: Output) -> ClassScores:
    gives_logits = not in_unit_range(output.example)
    return ClassScores(output.name, gives_logits, _background(output.example, gives_logits))


def _threshold(scores: ClassScores, has_anchors: bool) -> float:
    if scores.background is not None:
        return _SOFTMAX_THRESHOLD
    return THRESHOLD if has_anchors else _QUERY_THRESHOLD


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
    fits = table.shape[-1] in (5, 6) or (table.shape[-1] > 6 and output.selected)  # keypoints or a mask may follow
    if not is_listed or not fits or not in_unit_range(table[..., 4]):
        return None
    if table.shape[-1] >= 6:
        fits = _are_whole(table[..., 5]) and _has_corners(table)
        return Final(Column(name, 0), Column(name, 4), Column(name, 5)) if fits else None
    labels = [other for other in signature.outputs if other.is_integer and other.example.shape == table.shape[:-1]]
    if _has_corners(table) and (labels or output.selected):
        return Final(Column(name, 0), Column(name, 4), Column(labels[0].name) if labels else None)
    return None
