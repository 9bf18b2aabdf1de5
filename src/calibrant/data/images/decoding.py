"""Opens image files: upright, with 8 bits for each channel."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from calibrant.data.images.geometry import Size
from calibrant.errors import CalibrantError, warn

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels

_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF"]
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_WHITE_8_BIT = 255
_WHITE_16_BIT = 65535


def image_size(file: Path) -> Size:
    """The size that `read_image` gives, from the file's header."""
    with _opened(file) as image:
        # Pillow turns a TIFF itself, and already tells its upright size.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            return Size(image.width, image.height)
        return Size(image.height, image.width)


def read_image(file: Path, channels: int) -> Image.Image:
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
            image = Image.fromarray(_as_8_bit(np.asarray(image), file))
        if image.has_transparency_data:
            image = image.convert("RGBA")
        return image.convert(MODES[channels])


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=_FORMATS)
        with image:
            yield image
    except CalibrantError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise CalibrantError(f"{file} cannot be read as an image ({error}). Repair or remove it.") from error


def _as_8_bit(pixels: np.ndarray, file: Path) -> np.ndarray:
    """White is 1 in floats and 65535 in integers, unless the values show another scale. No file says which."""
    is_float = pixels.dtype.kind == "f"
    darkest = pixels.min()
    brightest = pixels.max()
    if not (darkest >= 0 and brightest <= (_WHITE_8_BIT if is_float else _WHITE_16_BIT)):
        raise CalibrantError(
            f"{file} holds {pixels.dtype} values from {darkest:g} to {brightest:g}, so it is unclear which is white. "
            "Save it with 8 or 16 bits, or give arrays that are ready for the model."
        )
    if is_float and brightest <= 1:
        return np.rint(pixels * _WHITE_8_BIT).astype(np.uint8)
    if brightest > _WHITE_8_BIT:
        return (pixels >> 8).astype(np.uint8)
    if brightest > 0:
        warn(
            f"Some {pixels.dtype.name} images in {file.parent} have no value above 255, so 255 was taken for white. "
            "If they mean otherwise, give arrays that are ready for the model."
        )
    return np.rint(pixels).astype(np.uint8)
