"""Brings images of more than 8 bits down to 8.

Cameras and scanners put 10, 12 or 14 bits into files of 16, and no file says so. A dark frame looks the same, so the
depth is that of the brightest value among all the images.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from calibrant.errors import CalibrantError, warn

_DEPTHS = (8, 10, 12, 14, 16)
_WHITE = 255
# How Pillow unpacks 16-bit colour: it keeps the upper byte, which is the first (B) or the second (L).
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def deep_pixels(image: ImageFile.ImageFile, file: Path) -> np.ndarray | None:
    """The upright values of an image that is opened but not yet loaded; None if it has 8 bits."""
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(ImageOps.exif_transpose(image))
        _check_range(pixels, file)
        return pixels
    if not (image.tile and all(_DEEP_COLOUR.fullmatch(_unpacker(tile.args)) for tile in image.tile)):
        return None
    upper = np.asarray(ImageOps.exif_transpose(image), np.uint16)
    with Image.open(file, formats=[str(image.format)]) as again:
        again.tile = [tile._replace(args=_for_the_other_byte(tile.args)) for tile in again.tile]
        pixels = upper << 8 | np.asarray(ImageOps.exif_transpose(again))
    return pixels[..., :3]


def as_8_bit(pixels: np.ndarray, file: Path, brightest_of_all: Callable[[], float]) -> np.ndarray:
    """White is 1 or 255 in floats, and in integers the top of the least depth that holds every value."""
    brightest = float(pixels.max())
    if brightest < 1 << _DEPTHS[-2]:
        brightest = max(brightest, brightest_of_all())
    if pixels.dtype.kind == "f":
        if brightest <= 1:
            return np.rint(pixels * _WHITE).astype(np.uint8)
        _say_what_is_white(_WHITE, pixels, file)
        return np.rint(pixels).astype(np.uint8)
    bits = next(bits for bits in _DEPTHS if brightest < 1 << bits)
    if brightest and bits < _DEPTHS[-1]:
        _say_what_is_white((1 << bits) - 1, pixels, file)
    return (pixels >> (bits - 8)).astype(np.uint8)


def _say_what_is_white(white: int, pixels: np.ndarray, file: Path) -> None:
    warn(
        f"The {pixels.dtype.name} images in {file.parent} have no value above {white}, so {white} was taken for white. "
        "If they mean otherwise, give arrays that are ready for the model."
    )


def _check_range(pixels: np.ndarray, file: Path) -> None:
    darkest = pixels.min()
    brightest = pixels.max()
    if not (darkest >= 0 and brightest <= (_WHITE if pixels.dtype.kind == "f" else (1 << _DEPTHS[-1]) - 1)):
        raise CalibrantError(
            f"{file} holds {pixels.dtype} values from {darkest:g} to {brightest:g}, so it is unclear which is white. "
            "Save it with 8 or 16 bits, or give arrays that are ready for the model."
        )


def _unpacker(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _for_the_other_byte(arguments: object) -> tuple[object, ...] | str:
    other = _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_BYTE[match[2]], _unpacker(arguments))
    return (other, *arguments[1:]) if isinstance(arguments, tuple) else other
