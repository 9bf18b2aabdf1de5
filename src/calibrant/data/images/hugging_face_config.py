"""The common keys of a preprocessor_config.json, for following it where transformers is not there to do so."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat

from calibrant.data.images.config_file import ConfigFile, PerChannel, Side
from calibrant.data.images.families import FAMILIES
from calibrant.data.images.geometry import Cut, Size, with_both_edges, with_longest_edge, with_shortest_edge
from calibrant.data.images.steps import Scaling, Steps
from calibrant.errors import CalibrantError, some_names, warn

_CONVNEXT_SQUEEZES_FROM = 384  # pixels; below this it crops
_KEYS_WITHOUT_EFFECT_ON_PIXELS = {
    "_processor_class",
    "_valid_processor_keys",
    "do_convert_annotations",
    "do_convert_rgb",
    "do_reduce_labels",
    "feature_extractor_type",
    "format",
    "image_processor_type",
    "mask_pad_size",
    "mask_size",
    "processor_class",
    "reduce_labels",
}


class Edges(BaseModel, frozen=True):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None

    @property
    def exact(self) -> Size | None:
        return Size(self.height, self.width) if self.height and self.width else None


class ProcessorConfig(BaseModel, frozen=True):
    """The defaults here are for a config that names no processor of `FAMILIES`."""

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

    def steps(self) -> Steps:
        return Steps(self.cut, self.resample, self.scaling, self.canvas, bgr=self.do_flip_channel_order)

    def cut(self, image: Size) -> Cut:
        side = self.size.shortest_edge
        if self.do_resize and self.crop_pct and side:
            square = Size(side, side)
            if side >= _CONVNEXT_SQUEEZES_FROM:
                return Cut(square, square)
            return Cut.centred(with_shortest_edge(image, int(side / self.crop_pct)), square)
        resized = self._resized(image) if self.do_resize else image
        return Cut.centred(resized, self.window or resized)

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

    def _resized(self, image: Size) -> Size:
        edges = self.size
        if edges.shortest_edge and edges.longest_edge:
            return with_both_edges(image, edges.shortest_edge, edges.longest_edge)
        if edges.shortest_edge:
            return with_shortest_edge(image, edges.shortest_edge)
        if edges.longest_edge:
            return with_longest_edge(image, edges.longest_edge)
        return edges.exact or image


def processor_name(file: ConfigFile) -> str | None:
    """Such as "ViT" for ViTImageProcessor, and for its older and newer names."""
    given = file.settings.get("image_processor_type") or file.settings.get("feature_extractor_type")
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(given)) if given else None


def common_keys(file: ConfigFile, settings: Mapping[str, Any]) -> ProcessorConfig:
    """These settings, with each of the older ways to write a size brought into today's."""
    settings = dict(settings)
    size = settings.get("size")
    if size is not None and not isinstance(size, dict | list) and _number_is_shortest_edge(file):
        settings["size"] = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    for key in ("size", "crop_size", "pad_size"):
        if key in settings and not isinstance(settings[key], dict):
            sides = settings[key] if settings[key] and isinstance(settings[key], list) else [settings[key]]
            settings[key] = {"height": sides[0], "width": sides[-1]}
    return file.validated(ProcessorConfig, settings)


def followed_config(file: ConfigFile) -> ProcessorConfig:
    """The config over its processor's defaults. Warns of all that is not followed."""
    name = processor_name(file)
    family = FAMILIES.get(name or "")
    followed = family.keys if family else {*ProcessorConfig.model_fields, "max_size"}
    settings = {key: value for key, value in file.settings.items() if key in followed}
    config = common_keys(file, {**family.defaults, **settings} if family else settings)

    known = followed | _KEYS_WITHOUT_EFFECT_ON_PIXELS
    left = [key for key, value in file.settings.items() if key not in known and value is not False]
    if isinstance(size := file.settings.get("size"), dict):
        left += [f"size.{key}" for key in size if key not in Edges.model_fields]
    if family is None:
        left += _switches_without_values(file)
    remedy = "For the processor's exact pixels, install transformers and give no --mean, --std or --bgr."
    if left:
        warn(f"These keys of {file.path} are not followed: {some_names(left)}. {remedy}")
    elif name and family is None:
        warn(f"{file.path} is for the processor {name!r}, whose own steps and defaults are not followed. {remedy}")
    if config.do_center_crop and config.crop_size != Edges() and not config.window:
        raise CalibrantError(f"The crop_size in {file.path} needs a height and a width. Check the file.")
    return config


def _number_is_shortest_edge(file: ConfigFile) -> bool:
    """What a size that is one number means. Otherwise it is the side of a square."""
    if family := FAMILIES.get(processor_name(file) or ""):
        return family.number_is_shortest_edge
    return any(file.settings.get(key) for key in ("do_center_crop", "crop_pct", "max_size"))


def _switches_without_values(file: ConfigFile) -> list[str]:
    """Steps that the config turns on, but leaves to the defaults of a processor that is not known."""
    needs = {"do_resize": "size", "do_center_crop": "crop_size", "do_normalize": "image_mean", "do_pad": "pad_size"}
    return [switch for switch, key in needs.items() if file.settings.get(switch) and key not in file.settings]
