"""The keys of a preprocessor_config.json that say how large an image comes out, and how its pixels are scaled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat

from calibrant.data.images.config_file import ConfigFile, PerChannel, Side
from calibrant.data.images.geometry import Size
from calibrant.data.images.steps import Scaling


class Edges(BaseModel, frozen=True):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None

    @property
    def exact(self) -> Size | None:
        return Size(self.height, self.width) if self.height and self.width else None


class ProcessorConfig(BaseModel, frozen=True):
    """The defaults here are for a config that names no processor."""

    do_resize: bool = True
    size: Edges = Edges()
    resample: Image.Resampling = Image.Resampling.BILINEAR
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] | None = None
    do_center_crop: bool = False
    crop_size: Edges = Edges()
    do_rescale: bool = True
    rescale_factor: FiniteFloat = 1 / 255
    do_normalize: bool = True
    image_mean: PerChannel = (0.0,)
    image_std: PerChannel = (1.0,)
    do_flip_channel_order: bool = False
    do_pad: bool = False
    pad_size: Edges = Edges()

    @property
    def scaling(self) -> Scaling:
        factor = self.rescale_factor if self.do_rescale else 1.0
        return Scaling(factor, self.image_mean, self.image_std) if self.do_normalize else Scaling(factor)

    @property
    def window(self) -> Size | None:
        return self.crop_size.exact if self.do_center_crop else None

    @property
    def canvas(self) -> Size | None:
        return self.pad_size.exact if self.do_pad else None

    def changes_for(self, wanted: Size) -> dict[str, Any]:
        """The keys to change so that every image comes out at this size, cropped or padded in the same proportion."""
        exact = wanted._asdict()
        if self.canvas and self.size.longest_edge and not self.size.shortest_edge:
            return {"do_resize": True, "size": {"longest_edge": min(wanted)}, "pad_size": exact}
        if self.crop_pct and self.size.shortest_edge and wanted.height == wanted.width:
            return {"do_resize": True, "size": {"shortest_edge": wanted.height}}
        changes = {"do_resize": True, "size": exact, "do_pad": False}
        if self.window:
            before_crop = self.size.shortest_edge or min(self.size.exact or self.window)
            margin = max(before_crop / min(self.window), 1)
            changes["crop_size"] = exact
            if self.size.exact:
                changes["size"] = {name: round(side * margin) for name, side in exact.items()}
            else:
                changes["size"] = {"shortest_edge": round(max(wanted) * margin)}
        return changes


def processor_name(file: ConfigFile) -> str | None:
    """Such as "ViT" for ViTImageProcessor, and for its older and newer names."""
    given = file.settings.get("image_processor_type") or file.settings.get("feature_extractor_type")
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(given)) if given else None


def common_keys(file: ConfigFile, settings: Mapping[str, Any]) -> ProcessorConfig:
    """These settings, with each of the older ways to write a size brought into today's."""
    settings = dict(settings)
    size = settings.get("size")
    is_cropped_or_bounded = any(settings.get(key) for key in ("do_center_crop", "crop_pct", "max_size"))
    if size is not None and not isinstance(size, dict | list) and is_cropped_or_bounded:
        settings["size"] = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    for key in ("size", "crop_size", "pad_size"):
        if key in settings and not isinstance(settings[key], dict):
            sides = settings[key] if settings[key] and isinstance(settings[key], list) else [settings[key]]
            settings[key] = {"height": sides[0], "width": sides[-1]}
    return file.validated(ProcessorConfig, settings)
