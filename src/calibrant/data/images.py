"""Image files, resized and normalized for the model's one image input."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data.hub import companion_file
from calibrant.data.item import Item, Lazy
from calibrant.data.options import Data
from calibrant.data.sample import Sample
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError, warn
from calibrant.files import read_json

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff")
MAX_SIDE = 16384
_BATCH_SIZE = 4
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_BILINEAR = 2


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int] | None = None  # height, width
    kept: float | None = 1.0  # the share of the image that a centre crop keeps; None squeezes the whole image
    resample: int = _BILINEAR
    rescale: float = 1 / 255
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    @classmethod
    def from_config(cls, file: Path) -> Preprocessing:
        try:
            config = {key.lower(): value for key, value in read_json(file).items() if value is not None}
            if not {"size", "crop_size", "image_mean", "image_std", "rescale_factor"} & config.keys():
                raise ValueError("it has no size, image_mean or image_std")
            size, kept = _sides(config.get("size")), None
            if size and config.get("do_center_crop") and (crop := _sides(config.get("crop_size"))):
                size, kept = crop, min(min(crop) / min(size), 1.0)
            elif size and "crop_pct" in config and min(size) < 384:
                kept = float(config["crop_pct"])
            if kept is not None and not 0 < kept <= 1:
                raise ValueError("its crop is not within the image")
            normalize = config.get("do_normalize", True)
            return cls(
                size,
                kept,
                range(6)[int(config.get("resample", _BILINEAR))],
                float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0,
                np.ravel(config.get("image_mean", 0) if normalize else 0).astype(float).tolist(),
                np.ravel(config.get("image_std", 1) if normalize else 1).astype(float).tolist(),
            )
        except CalibrantError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise CalibrantError(f"{file} is not an image preprocessor's config ({error}). Check the file.") from error

    def crop(self, file: Path) -> tuple[float, float, float, float]:
        from PIL import Image

        assert self.size
        if self.kept is None:
            return (0.0, 0.0, 1.0, 1.0)
        try:
            with Image.open(file) as image:
                turned = image.format != "TIFF" and image.getexif().get(0x0112) in (5, 6, 7, 8)
                width, height = image.size[::-1] if turned else image.size
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise CalibrantError(f"{file} cannot be read as an image ({error}). Repair or remove it.") from error
        zoom = min(width / self.size[1], height / self.size[0]) * self.kept
        left = (1 - self.size[1] * zoom / width) / 2
        top = (1 - self.size[0] * zoom / height) / 2
        return (left, top, 1 - left, 1 - top)

    def apply(self, file: Path, channels: int) -> np.ndarray:
        """The image as (height, width, channels), with pixels from 0 to 255."""
        from PIL import Image, ImageOps

        assert self.size
        try:
            with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
                opened = Image.open(file, formats=["JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF"])
            with opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA" if image.has_transparency_data else image.mode)
                image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
        except (OSError, ValueError, SyntaxError, Warning, Image.DecompressionBombError) as error:
            raise CalibrantError(f"{file} cannot be read as an image ({error}). Repair or remove it.") from error
        (height, width), box = self.size, None
        if self.kept is not None:
            zoom = min(image.width / width, image.height / height) * self.kept
            left, top = max(image.width - width * zoom, 0) / 2, max(image.height - height * zoom, 0) / 2
            box = (left, top, image.width - left, image.height - top)
        return np.asarray(image.resize((width, height), self.resample, box)).reshape(height, width, channels)


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    spec = next((spec for spec in specs if spec.shape and len(spec.shape) in (3, 4)), None)
    if spec is None or spec.shape is None:
        raise CalibrantError(f"{data} holds images, but no input of the model has 3 or 4 axes. Give arrays instead.")
    sides = [size if isinstance(size, int) else None for size in spec.shape[-3:]]
    channels_last = sides[0] not in (1, 3, 4) and sides[2] in (1, 3, 4)
    channels = sides.pop(2 if channels_last else 0) or 3
    if channels not in (1, 3, 4):
        raise CalibrantError(f"Input {spec.name!r} has {channels} channels, which no image has. Give arrays instead.")
    steps = _preprocessing(data, spec, sides, channels)
    assert steps.size
    shape = (*steps.size, channels) if channels_last else (channels, *steps.size)

    mean, std = np.array(steps.mean, np.float32), np.array(steps.std, np.float32)

    def lazy(part: Sequence[Path]) -> Lazy:
        def read(start: int, stop: int) -> np.ndarray:
            pixels = np.stack([steps.apply(file, channels) for file in part[start:stop]])
            pixels = pixels[..., ::-1] if data.bgr else pixels
            if spec.dtype.kind not in "iu":
                pixels = (pixels * np.float32(steps.rescale) - mean) / std
            return pixels if channels_last else pixels.transpose(0, 3, 1, 2)

        return Lazy((len(part), *shape), read)

    size = 1 if len(spec.shape) == 3 else spec.fixed(0) or data.batch_size or _BATCH_SIZE
    for start in range(0, len(files), size):
        part = files[start : start + size]
        origin = str(part[0]) + (f" to {part[-1].name}" if len(part) > 1 else "")
        samples = [Sample(str(file), image=file, crop=steps.crop(file)) for file in part]
        yield Item(origin, {spec.name: lazy(part) if len(spec.shape) == 4 else lazy(part).entry(0)}, samples)


def _preprocessing(data: Data, spec: InputSpec, sides: list[int | None], channels: int) -> Preprocessing:
    config = data.preprocessor
    if config is None and data.is_path and Path(data.source, "preprocessor_config.json").is_file():
        config = data.source
    steps = Preprocessing.from_config(companion_file(config, "preprocessor_config.json")) if config else Preprocessing()
    given: dict[str, Any] = {name: getattr(data, name) for name in _IMAGENET if getattr(data, name) is not None}
    if not (config or given or spec.dtype.kind in "iu"):
        given = _IMAGENET if channels == 3 else {}
        normalized = " and normalized as for ImageNet" if given else ""
        warn(
            f"No preprocessing was given, so pixels were scaled to 0-1{normalized}. "
            "If the model expects otherwise, give --preprocessor, or --mean and --std."
        )
    size = _sides(data.image_size) or steps.size or (None, None)
    height, width = (fixed or free for fixed, free in zip(sides, size, strict=True))
    if height is None or width is None:
        raise CalibrantError(f"Input {spec.name!r} takes images of any size. Give --image-size or --preprocessor.")
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise CalibrantError(f"An image size is from 1 to {MAX_SIDE}, not {height} x {width}. Check the settings.")
    steps = replace(steps, size=(height, width), **given)
    if {np.size(steps.mean), np.size(steps.std)} - {1, channels} or not np.all(steps.std):
        raise CalibrantError(f"mean and std need 1 or {channels} values each, and no std of 0. Check the settings.")
    return steps


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        named = {key.lower(): value for key, value in size.items()}
        size = named.get("shortest_edge") or (named["height"], named["width"])
    return None if size is None else (int(np.ravel(size)[0]), int(np.ravel(size)[-1]))
