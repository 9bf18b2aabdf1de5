"""The processor for models without a Hugging Face config: resize, crop, and scale the pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from calibrant.data.images.geometry import Cut, Size
from calibrant.data.images.processor import PIXELS, Frame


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
    bgr: bool = False  # before scaling, so that mean and std are in the model's order
    channels: int = 3

    def frame(self, image: Size) -> Frame:
        cut = self.cut(image)
        return Frame({PIXELS: (self.channels, *cut.window)}, cut.span)

    def process(self, image: Image.Image) -> dict[str, np.ndarray]:
        cut = self.cut(Size(image.height, image.width))
        left, top, right, bottom = cut.part
        part = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        resized = image.resize((cut.resized.width, cut.resized.height), self.resample, part)
        window = resized.crop((cut.left, cut.top, cut.left + cut.window.width, cut.top + cut.window.height))
        pixels = np.atleast_3d(np.asarray(window))
        if self.bgr:
            pixels = blue_first(pixels)
        return {PIXELS: self.scaling.apply(pixels).transpose(2, 0, 1)}


def blue_first(pixels: np.ndarray) -> np.ndarray:
    """Reverses the colours along the last axis. Alpha stays last."""
    return np.concatenate([pixels[..., :3][..., ::-1], pixels[..., 3:]], axis=-1)
