"""Which of a model's inputs takes the images, and in what layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from calibrant.data.images.decoding import MODES
from calibrant.data.images.processor import MASK, PIXELS
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError


@dataclass(frozen=True)
class ImageInput:
    spec: InputSpec
    has_batch_axis: bool
    channels_last: bool
    channels: int
    height: int | None  # None where the model leaves it open
    width: int | None

    @property
    def takes_integers(self) -> bool:
        """Such a model scales its pixels itself."""
        return self.spec.dtype.kind in "iu"


def image_input(data: Data, specs: Sequence[InputSpec]) -> ImageInput:
    """The input named pixel_values, or else the first with 3 or 4 axes."""
    candidates = [spec for spec in specs if len(spec.shape or ()) in (3, 4) and spec.name != MASK]
    if not candidates:
        raise CalibrantError(f"{data} holds images, but no input of the model has 3 or 4 axes. Give arrays instead.")
    spec = next((spec for spec in candidates if spec.name == PIXELS), candidates[0])
    assert spec.shape
    axes = [size if isinstance(size, int) else None for size in spec.shape[-3:]]
    channels_last = axes[0] not in MODES and axes[2] in MODES
    if channels_last:
        height, width, channels = axes
    else:
        channels, height, width = axes
    if channels and channels not in MODES:
        raise CalibrantError(f"Input {spec.name!r} has {channels} channels, which no image has. Give arrays instead.")
    return ImageInput(spec, len(spec.shape) == 4, channels_last, channels or 3, height, width)
