"""Calls transformers' own image processors. Only the installed library's code runs, never a repository's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from calibrant.data.hub import import_transformers
from calibrant.data.images.config_file import ConfigFile
from calibrant.data.images.geometry import WHOLE, Size
from calibrant.data.images.hugging_face_config import Edges, ProcessorConfig, common_keys, processor_name
from calibrant.data.images.processor import PIXELS, Frame
from calibrant.data.images.steps import Scaling, blue_first
from calibrant.errors import CalibrantError, some_names, warn

_TRIAL = Size(64, 64)
_REMEMBERED_SIZES = 4096
_WHITE = 255
_KEYS_WITHOUT_EFFECT = ("do_convert_rgb", "feature_extractor_type", "image_processor_type", "processor_class")
_KEY_OF_SWITCH = {
    "do_resize": "size",
    "do_center_crop": "crop_size",
    "do_normalize": "image_mean",
    "do_pad": "pad_size",
}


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

    def unscaled(self, pixels: np.ndarray) -> np.ndarray:
        """Its output as values of 0 to 255, with the channels last."""
        return np.rint((pixels.transpose(1, 2, 0) - self._black) / (self._white - self._black) * _WHITE)

    def padding(self, pixels: np.ndarray) -> np.ndarray:
        """Where its output was filled with zeros after it was scaled."""
        is_zero = np.logical_and(~pixels.any(axis=0), self._black.any())
        return np.logical_or(is_zero.all(axis=0), is_zero.all(axis=1, keepdims=True))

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


@dataclass(frozen=True)
class Rescaled:
    """A processor's resizing, cropping and padding, with other channels or another scaling of the pixels.

    Its own scaling is undone afterwards, since some processors ignore their mean and std, or apply them twice.
    """

    processor: TransformersProcessor
    scaling: Scaling
    channels: int
    swaps_colours: bool

    def frame(self, image: Size) -> Frame:
        frame = self.processor.frame(image)
        return Frame({**frame.shapes, PIXELS: (self.channels, *frame.size)}, frame.crop)

    def process(self, image: Image.Image) -> dict[str, np.ndarray]:
        arrays = self.processor.process(image.convert("RGB"))
        pixels = self.processor.unscaled(arrays[PIXELS])[..., : self.channels]
        if image.mode == "RGBA":
            alpha = self.processor.process(image.getchannel("A").convert("RGB"))[PIXELS]
            pixels = np.dstack([pixels, self.processor.unscaled(alpha)[..., 0]])
        scaled = self.scaling.apply(blue_first(pixels) if self.swaps_colours else pixels)
        scaled[self.processor.padding(arrays[PIXELS])] = 0
        return arrays | {PIXELS: scaled.transpose(2, 0, 1)}


def load_processor(file: ConfigFile) -> TransformersProcessor:
    """The config's own processor, on Pillow. Where transformers has none, a plain one follows the common keys."""
    name = processor_name(file)
    try:
        processor = _own_processor(file, name)
        if processor is not None:
            return TransformersProcessor(processor, file)
    except Exception as error:  # from a missing dependency to a setting that it refuses
        cause = " ".join(str(error).split())[:200]
        if isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
            raise CalibrantError(
                f"The processor of {file.path} needs a package that is missing ({cause}). Install that, or give arrays."
            ) from error
        warn(f"{file.path} is followed without its own processor, which transformers does not load ({cause}).")
    else:
        if name:
            warn(f"transformers has no processor {name!r}, so only the common keys of {file.path} are followed.")
    if left := _keys_beyond_the_common(file):
        warn(f"These keys of {file.path} are not followed: {some_names(left)}. To use them, give arrays.")
    return plain_processor(common_keys(file, file.settings), file)


def plain_processor(config: ProcessorConfig, file: ConfigFile) -> TransformersProcessor:
    """One that does just what the common keys say."""
    if config.do_center_crop and config.crop_size != Edges() and not config.window:
        raise CalibrantError(f"The crop_size in {file.path} needs a height and a width. Check the file.")
    size = config.size
    name = "ViT"
    if config.crop_pct and size.shortest_edge:
        name = "ConvNext"
    elif size.longest_edge and not size.shortest_edge:
        name = "Sam"
    elif config.do_flip_channel_order:
        name = "MobileViT"
    settings = {key: value for key, value in config.model_dump(exclude_none=True).items() if value != {}}
    settings |= {
        "do_resize": config.do_resize and size != Edges(),
        "do_center_crop": config.window is not None,
        "do_pad": config.canvas is not None,
        **_scaled_as(config.scaling),
    }
    return TransformersProcessor(getattr(import_transformers(), f"{name}ImageProcessorPil").from_dict(settings), file)


def _scaled_as(scaling: Scaling) -> dict[str, Any]:
    """The settings with which a processor scales so."""
    mean, std = (values if len(values) > 1 else [values[0]] * 3 for values in (scaling.mean, scaling.std))
    return {
        "do_rescale": True,
        "rescale_factor": scaling.factor,
        "do_normalize": True,
        "image_mean": list(map(float, mean)),
        "image_std": list(map(float, std)),
    }


def _own_processor(file: ConfigFile, name: str | None) -> Any:
    transformers = import_transformers()
    if name:
        # Processors that have only one implementation have no suffix.
        kind = getattr(transformers, f"{name}ImageProcessorPil", None)
        kind = kind or getattr(transformers, f"{name}ImageProcessor", None)
        return kind and kind.from_dict(dict(file.settings))
    if file.path.name == "preprocessor_config.json" and file.path.with_name("config.json").is_file():
        return transformers.AutoImageProcessor.from_pretrained(file.path.parent, backend="pil", trust_remote_code=False)
    return None


def _keys_beyond_the_common(file: ConfigFile) -> list[str]:
    """With the steps that the config turns on, but leaves to the defaults of a processor that is not known."""
    settings = file.settings
    known = {*ProcessorConfig.model_fields, "max_size", *_KEYS_WITHOUT_EFFECT}
    left = [key for key, value in settings.items() if key not in known and value is not False]
    if isinstance(settings.get("size"), dict):
        left += [f"size.{key}" for key in settings["size"] if key not in Edges.model_fields]
    return left + [switch for switch, key in _KEY_OF_SWITCH.items() if settings.get(switch) and key not in settings]


def _centres(length: int) -> np.ndarray:
    return (np.arange(length) + 0.5) / length


def _ends_of_ramp(line: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """The values at both ends of the line, of the straight ramp through its pixels that lie `inside` the image."""
    if len(inside) > 3:
        inside = inside[1:-1]  # resampling bends the ramp at the image's edges
    slope, start = np.polyfit(_centres(len(line))[inside], line[inside], deg=1)
    return float(start), float(start + slope)
