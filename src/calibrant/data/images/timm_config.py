"""timm's `pretrained_cfg`, followed as `timm.data.transforms_imagenet_eval` follows it."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from PIL import Image
from pydantic import BaseModel, Field

from calibrant.data.images.config_file import ConfigFile, PerChannel, Side
from calibrant.data.images.geometry import Cut, Size, with_shortest_edge
from calibrant.data.images.steps import Scaling, Steps
from calibrant.errors import warn

IMAGENET = Scaling(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

CropShare = Annotated[float, Field(ge=0.1, le=10)]


class TimmConfig(BaseModel, frozen=True):
    input_size: tuple[int, Side, Side]
    test_input_size: tuple[int, Side, Side] | None = None
    crop_pct: CropShare = 0.875
    test_crop_pct: CropShare | None = None
    crop_mode: str = "center"
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bicubic"
    mean: PerChannel = tuple(IMAGENET.mean)
    std: PerChannel = tuple(IMAGENET.std)


def is_timm(file: ConfigFile) -> bool:
    return "input_size" in file.settings and not {"size", "image_mean"} & file.settings.keys()


def timm_steps(file: ConfigFile, size: Size | None) -> Steps:
    """timm's models take any size, so `size` replaces the config's, as timm's --img-size does."""
    config = file.validated(TimmConfig, file.settings)
    window = size or Size(*config.input_size[1:])
    share = config.crop_pct
    if config.test_input_size and config.test_crop_pct and window == config.test_input_size[1:]:
        share = config.test_crop_pct
    if config.crop_mode not in ("center", "squash"):
        warn(f"The crop_mode {config.crop_mode!r} in {file.path} is not followed; the centre is cropped instead.")
    before_crop = Size(math.floor(window.height / share), math.floor(window.width / share))

    def cut(image: Size) -> Cut:
        resized = before_crop if config.crop_mode == "squash" else _covering(image, before_crop)
        return Cut(resized, window, _offset(resized.height, window.height), _offset(resized.width, window.width))

    return Steps(cut, Image.Resampling[config.interpolation.upper()], Scaling(mean=config.mean, std=config.std))


def _covering(image: Size, least: Size) -> Size:
    """The smallest size with the image's proportions that covers `least`."""
    if least.height == least.width:
        return with_shortest_edge(image, least.height)
    shrink = min(image.height / least.height, image.width / least.width)
    return Size(round(image.height / shrink), round(image.width / shrink))


def _offset(length: int, window: int) -> int:
    """Where torchvision's centre crop starts. It rounds halves to even, and down where it pads."""
    if window > length:
        return -((window - length) // 2)
    return round((length - window) / 2)
