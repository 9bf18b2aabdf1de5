"""The processors of transformers whose pixels Calibrant matches without it, and their defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    number_is_shortest_edge: bool = False  # how it reads a size that is one number

    @property
    def keys(self) -> set[str]:
        """Those that the processor acts on."""
        return {"do_resize", "resample", "do_rescale", "rescale_factor", *self.defaults}


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _normalized(mean: tuple[float, ...], std: tuple[float, ...]) -> dict[str, Any]:
    return {"do_normalize": True, "image_mean": mean, "image_std": std}


_HALVES = _normalized((0.5,), (0.5,))
_IMAGENET = _normalized((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OPENAI = _normalized((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_BICUBIC = {"resample": Image.Resampling.BICUBIC}
_CROPPED = {"do_center_crop": True, "crop_size": _square(224)}
_UNCROPPED = _CROPPED | {"do_center_crop": False}

_CLIP = Family({"size": {"shortest_edge": 224}} | _BICUBIC | _CROPPED | _OPENAI, number_is_shortest_edge=True)
_MOBILENET = Family({"size": {"shortest_edge": 256}} | _CROPPED | _HALVES, number_is_shortest_edge=True)

FAMILIES = {
    "Beit": Family({"size": _square(224)} | _BICUBIC | _UNCROPPED | _HALVES),
    "Bit": _CLIP,
    "Blip": Family({"size": _square(384)} | _BICUBIC | _UNCROPPED | _OPENAI),
    "CLIP": _CLIP,
    "ConvNext": Family(
        {"size": {"shortest_edge": 384}, "crop_pct": 0.875} | _BICUBIC | _HALVES, number_is_shortest_edge=True
    ),
    "DeiT": Family({"size": _square(256)} | _BICUBIC | _CROPPED | _HALVES),
    "Detr": Family(
        {"size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": 1333, "do_pad": True, "pad_size": {}}
        | _IMAGENET,
        number_is_shortest_edge=True,
    ),
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": Family(
        {
            "size": {"shortest_edge": 224},
            "do_center_crop": True,
            "crop_size": _square(256),
            "do_flip_channel_order": True,
            "do_normalize": False,
            "image_mean": (0.5,),
            "image_std": (0.5,),
        }
        | _BICUBIC,
        number_is_shortest_edge=True,
    ),
    "RTDetr": Family({"size": _square(640), "do_pad": False, "pad_size": {}} | _IMAGENET | {"do_normalize": False}),
    "Sam": Family({"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": _square(1024)} | _IMAGENET),
    "Segformer": Family({"size": _square(512)} | _IMAGENET),
    "Siglip": Family({"size": _square(224)} | _BICUBIC | _UNCROPPED | _HALVES, number_is_shortest_edge=True),
    "ViT": Family({"size": _square(224)} | _UNCROPPED | _HALVES),
}
