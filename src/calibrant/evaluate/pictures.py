"""A sample's photo for the report: small, inside the page, and with the boxes of both models."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant.evaluate.scoring import WorstSample
from calibrant.evaluate.tasks.boxes import Detections

_LONGEST_SIDE = 384  # pixels; a larger picture is sharper, and makes a larger page
_MOST_BOXES = 50  # of each model


@dataclass(frozen=True)
class DrawnBox:
    """A box, in percent of the picture's width and height."""

    left: float
    top: float
    width: float
    height: float
    caption: str


@dataclass(frozen=True)
class Picture:
    source: str  # a data URI
    float_frames: Sequence[DrawnBox] = ()
    quantized_frames: Sequence[DrawnBox] = ()


def picture_of(worst: WorstSample, class_names: Sequence[str] = ()) -> Picture | None:
    """None if the sample is no image, or if its file can no longer be read."""
    source = _thumbnail(worst.sample.image) if worst.sample.image else None
    if source is None:
        return None
    if worst.change.boxes is None:
        return Picture(source)
    before, after = worst.change.boxes
    return Picture(source, _frames(before, class_names), _frames(after, class_names))


def _thumbnail(path: Path) -> str | None:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            small = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    small.info.clear()  # where and when it was taken is not for the page
    content = io.BytesIO()
    small.save(content, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _frames(found: Detections, class_names: Sequence[str]) -> list[DrawnBox]:
    frames = []
    corners = np.round(100 * np.clip(found.corners[:_MOST_BOXES], 0, 1), 1).tolist()
    for (left, top, right, bottom), score, index in zip(corners, found.scores, found.classes, strict=False):
        name = class_names[index] if 0 <= index < len(class_names) else f"class {index}"
        frames.append(
            DrawnBox(left, top, round(abs(right - left), 1), round(abs(bottom - top), 1), f"{name} {score:.2f}")
        )
    return frames
