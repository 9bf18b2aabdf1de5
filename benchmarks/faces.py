"""BlazeFace's faces, decoded as MediaPipe decodes them."""

import numpy as np

from benchmarks.scores import overlap

THRESHOLD = 0.5
SAME_FACE = 0.5  # the overlap from which two models have found the same face
SUPPRESSED = 0.3
# By the number of anchors: the input's side, and for each map its side and its anchors in a cell.
LAYOUTS = {896: (128, ((16, 2), (8, 6))), 2304: (192, ((48, 1),))}


def faces_kept(want, got):
    """The share of the float model's faces that the other finds too. Each is (offsets, logits)."""
    found = []
    for before, after in zip(_faces(*want), _faces(*got), strict=True):
        found += [any(overlap(face, other) >= SAME_FACE for other in after) for face in before]
    return float(np.mean(found))


def _faces(offsets, logits):
    side, maps = LAYOUTS[logits.shape[1]]
    cells = [(np.mgrid[:size, :size].reshape(2, -1).T[:, ::-1] + 0.5) / size for size, _ in maps]
    anchors = np.concatenate([np.repeat(each, count, axis=0) for each, (_, count) in zip(cells, maps, strict=True)])
    for image_offsets, image_logits in zip(offsets, logits[..., 0], strict=True):
        centres = anchors + image_offsets[:, :2] / side
        halves = image_offsets[:, 2:4] / side / 2
        boxes = np.hstack([centres - halves, centres + halves])
        kept = []
        for index in np.argsort(-image_logits)[: np.sum(image_logits > np.log(THRESHOLD / (1 - THRESHOLD)))]:
            if all(overlap(boxes[index], other) < SUPPRESSED for other in kept):
                kept.append(boxes[index])
        yield kept
