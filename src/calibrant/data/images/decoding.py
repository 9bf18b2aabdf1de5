"""Opens image files: upright, with 8 bits for each channel."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageFile, ImageOps

from calibrant.data.drawing import draw
from calibrant.data.images.depth import as_8_bit, deep_pixels
from calibrant.data.images.geometry import Size
from calibrant.errors import CalibrantError, warn

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif", ".gif", ".tif", ".tiff", ".jp2", ".pgm", ".ppm")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels

_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "AVIF", "GIF", "TIFF", "JPEG2000", "PPM"]
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_FILES_INSPECTED = 256  # for their depth; more would delay the first batch


def image_size(file: Path) -> Size:
    """The size that `ImageReader` gives, from the file's header."""
    with _opened(file) as image:
        # Pillow turns a TIFF itself, and already tells its upright size.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            return Size(image.width, image.height)
        return Size(image.height, image.width)


class ImageReader:
    """Reads the images of one set of data, whose files of more than 8 bits all have one depth."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files

    def read(self, file: Path, channels: int) -> Image.Image:
        with _opened(file) as stored:
            if stored.format != "MPO" and getattr(stored, "is_animated", False):  # a phone's JPEG holds a preview too
                warn(
                    f"Only the first page or frame of each image in {file.parent} is read. To use all, save each alone."
                )
            pixels = deep_pixels(stored, file)
            if pixels is None:
                image = ImageOps.exif_transpose(stored)
            else:  # Pillow's own conversion would clip them at 255, or keep only the upper byte
                image = Image.fromarray(as_8_bit(pixels, file, lambda: self._brightest))
            if image.has_transparency_data:
                image = image.convert("RGBA")
            return image.convert(MODES[channels])

    @cached_property
    def _brightest(self) -> float:
        brightest = 0.0
        for file in draw(self._files, _FILES_INSPECTED):
            with _opened(file) as stored:
                if (pixels := deep_pixels(stored, file)) is not None:
                    brightest = max(brightest, float(pixels.max()))
        return brightest


def decoded_image(content: BinaryIO, origin: str) -> Image.Image:
    """In RGB, from the bytes that a record holds."""
    with _opened(content, f"The image in {origin}") as stored:
        return ImageOps.exif_transpose(stored).convert("RGBA").convert("RGB")


@contextmanager
def _opened(file: Path | BinaryIO, name: str | None = None) -> Iterator[ImageFile.ImageFile]:
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=_FORMATS)
        with image:
            yield image
    except CalibrantError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise CalibrantError(f"{name or file} cannot be read as an image ({error}). Repair or remove it.") from error
