"""Calls transformers' own image processors. Only the installed library's code runs, never a repository's."""

from __future__ import annotations

import importlib.util
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from calibrant.data.images.config_file import ConfigFile
from calibrant.data.images.geometry import WHOLE, Size
from calibrant.data.images.hugging_face_config import ProcessorConfig, common_keys, processor_name
from calibrant.data.images.processor import PIXELS, Frame
from calibrant.errors import CalibrantError

_TRIAL = Size(64, 64)
_REMEMBERED_SIZES = 4096
_WHITE = 255


class TransformersProcessor:
    """Raises CalibrantError where the processor refuses its settings or an image."""

    def __init__(self, processor: Any, file: ConfigFile) -> None:
        self._processor = processor
        self._file = file
        self._remembered_frame = lru_cache(_REMEMBERED_SIZES)(self._measure_frame)
        self._black, self._white = self._black_and_white()

    @property
    def config(self) -> ProcessorConfig:
        """The common keys, with the processor's defaults."""
        settings = {key: value for key, value in self._processor.to_dict().items() if value is not None}
        return common_keys(self._file, {"do_normalize": False, **settings})

    def changed(self, changes: dict[str, Any]) -> TransformersProcessor:
        return TransformersProcessor(self._processor.from_dict(self._processor.to_dict() | changes), self._file)

    def frame(self, image: Size) -> Frame:
        return self._remembered_frame(image)

    def process(self, image: Image.Image) -> dict[str, np.ndarray]:
        try:
            outputs = self._processor(image, return_tensors="np")
            arrays = {name: np.asarray(batch)[0] for name, batch in outputs.items()}
            # A processor of videos has an axis for the frames.
            arrays[PIXELS] = arrays[PIXELS].reshape(3, *arrays[PIXELS].shape[-2:])
        except Exception as error:  # processors raise many kinds
            raise CalibrantError(f"{type(self._processor).__name__} gives no image for it ({error}).") from error
        return arrays

    def _black_and_white(self) -> tuple[np.ndarray, np.ndarray]:
        """What the two become in each channel, taken from a pixel that is not padding."""
        black = self.process(Image.new("RGB", _TRIAL, "black"))[PIXELS].reshape(3, -1).astype(float)
        white = self.process(Image.new("RGB", _TRIAL, "white"))[PIXELS].reshape(3, -1).astype(float)
        inside = np.abs(white - black).sum(axis=0).argmax()
        return black[:, inside], white[:, inside]

    def _measure_frame(self, image: Size) -> Frame:
        """No processor tells how it crops or pads. So it is shown an image whose colours are their own coordinates."""
        across, down = np.meshgrid(_centres(image.width), _centres(image.height))
        # Red and blue are alike, so that their order does not matter.
        ramps = np.stack([across, down, across], axis=-1) * _WHITE
        # Rounded at random, the 8 bits of many pixels average to a finer value.
        ramps = (ramps + np.random.default_rng(0).random((*image, 1))).astype(np.uint8)
        arrays = self.process(Image.fromarray(ramps))
        shapes = {name: array.shape for name, array in arrays.items()}
        if np.any(self._white == self._black):
            return Frame(shapes, WHOLE)
        across, down, _ = (arrays[PIXELS] - self._black[:, None, None]) / (self._white - self._black)[:, None, None]

        # A row or column of padding is flat, where one of the image holds a ramp.
        rows = np.flatnonzero(np.ptp(across, axis=1) > 0)
        columns = np.flatnonzero(np.ptp(down, axis=0) > 0)
        if min(len(rows), len(columns)) < 2:
            return Frame(shapes, WHOLE)
        left, right = _ends_of_ramp(across[rows].mean(axis=0), columns)
        top, bottom = _ends_of_ramp(down[:, columns].mean(axis=1), rows)
        return Frame(shapes, (left, top, right, bottom))


def load_processor(file: ConfigFile) -> TransformersProcessor | None:
    """The config's processor on Pillow, or None if transformers or that processor is not installed."""
    name = processor_name(file)
    has_model_config = file.path.name == "preprocessor_config.json" and file.path.with_name("config.json").is_file()
    if not (name or has_model_config) or importlib.util.find_spec("transformers") is None:
        return None
    try:
        import transformers

        if name is None:
            auto = transformers.AutoImageProcessor
            processor = auto.from_pretrained(file.path.parent, backend="pil", trust_remote_code=False)
        else:
            # Processors that have only one implementation have no suffix.
            kind = getattr(transformers, f"{name}ImageProcessorPil", None)
            kind = kind or getattr(transformers, f"{name}ImageProcessor", None)
            if kind is None:
                return None
            processor = kind.from_dict(dict(file.settings))
    except Exception as error:  # from a missing dependency to a setting that it refuses
        raise CalibrantError(f"transformers does not load it ({' '.join(str(error).split())[:200]}).") from error
    return TransformersProcessor(processor, file)


def _centres(length: int) -> np.ndarray:
    return (np.arange(length) + 0.5) / length


def _ends_of_ramp(line: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """The values at both ends of the line, of the straight ramp through its pixels that lie `inside` the image."""
    if len(inside) > 3:
        inside = inside[1:-1]  # resampling bends the ramp at the image's edges
    slope, start = np.polyfit(_centres(len(line))[inside], line[inside], deg=1)
    return float(start), float(start + slope)
