"""Calibrant's own processor: resize, crop, rescale, normalize and pad, in transformers' order and arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from calibrant.data.images.geometry import Cut, Size
from calibrant.data.images.processor import PIXELS, Frame
from calibrant.errors import CalibrantError


@dataclass(frozen=True)
class Scaling:
    """Pixels of 0 to 255 become (pixel * factor - mean) / std."""

    factor: float = 1 / 255
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """For an image with its channels last."""
        rescaled = (pixels * self.factor).astype(np.float32)
        return (rescaled - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


@dataclass(frozen=True)
class Steps:
    cut: Callable[[Size], Cut]
    resample: int = Image.Resampling.BILINEAR
    scaling: Scaling = Scaling()
    canvas: Size | None = None  # filled with zeros below and to the right, after scaling
    bgr: bool = False  # before scaling, so that mean and std are in the model's order
    channels: int = 3

    def frame(self, image: Size) -> Frame:
        cut = self.cut(image)
        size = self.canvas or cut.window
        return Frame({PIXELS: (self.channels, *size)}, cut.span(size))

    def process(self, image: Image.Image) -> dict[str, np.ndarray]:
        cut = self.cut(Size(image.height, image.width))
        left, top, right, bottom = cut.part
        part = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        resized = image.resize((cut.resized.width, cut.resized.height), self.resample, part)
        window = resized.crop((cut.left, cut.top, cut.left + cut.window.width, cut.top + cut.window.height))
        pixels = np.atleast_3d(np.asarray(window))
        if self.bgr:
            pixels = blue_first(pixels)
        return {PIXELS: self._padded(self.scaling.apply(pixels).transpose(2, 0, 1), cut.window)}

    def _padded(self, pixels: np.ndarray, size: Size) -> np.ndarray:
        if self.canvas is None:
            return pixels
        below = self.canvas.height - size.height
        right = self.canvas.width - size.width
        if below < 0 or right < 0:
            raise CalibrantError(f"An image of {size} does not fit the pad_size of {self.canvas}. Check the config.")
        return np.pad(pixels, ((0, 0), (0, below), (0, right)))


def blue_first(pixels: np.ndarray) -> np.ndarray:
    """Reverses the colours along the last axis. Alpha stays last."""
    return np.concatenate([pixels[..., :3][..., ::-1], pixels[..., 3:]], axis=-1)
