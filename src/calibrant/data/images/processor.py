"""What the reader needs of whatever turns an image into a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from calibrant.data.images.geometry import Box, Size

# Hugging Face's names for a processor's outputs.
PIXELS = "pixel_values"
MASK = "pixel_mask"


@dataclass(frozen=True)
class Frame:
    """What a processor makes of any image of one size."""

    shapes: Mapping[str, tuple[int, ...]]  # of its outputs, without a batch axis
    crop: Box  # see `Sample.crop`

    @property
    def size(self) -> Size:
        return Size(*self.shapes[PIXELS][-2:])


class Processor(Protocol):
    def frame(self, image: Size) -> Frame: ...

    def process(self, image: Image.Image) -> dict[str, np.ndarray]:
        """Arrays without a batch axis. PIXELS is one of them, as (channels, height, width)."""
