"""What a model's own file says about its input: how pixels are scaled, or the rate of sound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# ONNX's standard key Image.NominalPixelRange. Each value stands for a mean and a std of pixels from 0 to 255.
_PIXEL_RANGES = {"nominalrange_0_255": (0.0, 1.0), "normalized_0_1": (0.0, 255.0), "normalized_1_1": (127.5, 127.5)}
_CONFIG = "preprocessor_config.json"


@dataclass(frozen=True)
class Declared:
    """Empty or None where the model does not say.

    Attributes:
        mean: Subtracted from pixels of 0 to 255; one number, or one for each channel.
        std: Divides them after that.
        bgr: Blue comes first.
        sample_rate: In Hz.
        config: A preprocessor's config that lies beside the model's file.
    """

    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    bgr: bool = False
    sample_rate: int | None = None
    config: Path | None = None


def declared_by(metadata: Mapping[str, str], files: Sequence[Path], gives_boxes: bool) -> Declared:
    """From the keys that exporters write.

    Args:
        metadata: The model's keys and their texts.
        files: The model's files, of which the first is its own. It has none if it was given in memory.
        gives_boxes: Whether its first output has three axes. YOLOv5's classifiers have the keys of its detectors, but
            another scaling.
    """
    values = {key.lower(): text.strip().lower() for key, text in metadata.items()}
    scaling = _PIXEL_RANGES.get(values.get("image.nominalpixelrange", ""))
    if values.get("author") == "ultralytics" or (gives_boxes and {"stride", "names"} <= values.keys()):
        scaling = _PIXEL_RANGES["normalized_0_1"]
    rate = values.get("sample_rate") or values.get("sampling_rate") or ""
    return Declared(
        mean=scaling[:1] if scaling else (),
        std=scaling[1:] if scaling else (),
        bgr=values.get("image.bitmappixelformat", "").startswith("bgr"),
        sample_rate=int(rate) if rate.isdecimal() and len(rate) < 10 else None,
        config=_config_beside(files[0]) if files else None,
    )


def _config_beside(file: Path) -> Path | None:
    """Hugging Face's repositories keep their graphs one folder below their configs."""
    folder = file.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each / _CONFIG for each in folders if (each / _CONFIG).is_file()), None)
