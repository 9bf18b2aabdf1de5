"""Chooses the processor for a model's image input, from the config and the options that the user gave."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant.data.images.config_file import ConfigFile, find_config
from calibrant.data.images.geometry import MAX_SIDE, Size, largest_centre
from calibrant.data.images.hugging_face import (
    Rescaled,
    TransformersProcessor,
    load_processor,
    plain_processor,
)
from calibrant.data.images.hugging_face_config import common_keys
from calibrant.data.images.layout import ImageInput
from calibrant.data.images.processor import Processor
from calibrant.data.images.steps import Scaling, Steps
from calibrant.data.images.timm_config import IMAGENET, is_timm, timm_steps
from calibrant.data.options import IMAGENET_NAME, Data
from calibrant.errors import CalibrantError, warn

# A mean or std above this is meant for pixels of 0 to 255. Those for 0 to 1 are at most 1; the others about 50 to 130.
_LARGEST_UNIT_FIGURE = 5.0
_WIDE = Size(60, 100)
_TALL = Size(100, 60)


@dataclass(frozen=True)
class ChosenProcessor:
    processor: Processor
    size: Size | None  # of every image that it gives, where the model or the user fixes that


def choose_processor(data: Data, layout: ImageInput) -> ChosenProcessor:
    file = None if data.preprocessor == IMAGENET_NAME else find_config(data)
    if file is None:
        return _without_config(data, layout)
    if is_timm(file):
        size = _required_size(data, layout, timm_steps(file, None))
        return ChosenProcessor(_with_options(timm_steps(file, size), data, layout), size)

    common_keys(file, file.settings)  # refuses absurd sizes before any processor acts on them
    _given_size(data)  # likewise
    processor = load_processor(file)
    if data.mean is None and data.std is None and not layout.takes_integers:
        _warn_of_mixed_scales(processor.config.scaling, file)
    size = _required_size(data, layout, processor)
    if size is not None and not _always_gives(processor, size):
        processor = _set_to_size(processor, size, file, data, layout)
    return ChosenProcessor(_with_pixel_options(processor, data, layout), size)


def _without_config(data: Data, layout: ImageInput) -> ChosenProcessor:
    """A centre crop. The scaling is the user's or the model's, and is never guessed."""
    declared = layout.spec.declared
    scaling = Scaling()
    if data.preprocessor == IMAGENET_NAME:
        scaling = IMAGENET if layout.channels == 3 else scaling
    elif data.mean is None and data.std is None and not layout.takes_integers:
        if declared.mean and declared.std:
            scaling = Scaling(1, declared.mean, declared.std)
        elif declared.config:
            return choose_processor(replace(data, preprocessor=declared.config), layout)
        else:
            raise CalibrantError(
                f"Nothing says how input {layout.spec.name!r} wants its pixels, and a wrong guess would ruin the model "
                "unseen. Give --preprocessor with its config, or --preprocessor imagenet for ImageNet's normalization. "
                "Or give --mean and --std: 0 and 1 for pixels of 0 to 1, 0.5 and 0.5 for -1 to 1, or --mean 0 --std "
                "0.00392157 for 0 to 255."
            )
    size = _required_size(data, layout, None)
    if size is None:
        raise _no_size(layout)
    steps = Steps(partial(largest_centre, output=size), scaling=scaling, bgr=declared.bgr and not data.preprocessor)
    return ChosenProcessor(_with_options(steps, data, layout), size)


def _set_to_size(
    processor: TransformersProcessor, size: Size, file: ConfigFile, data: Data, layout: ImageInput
) -> TransformersProcessor:
    if data.image_size is None and {"size", "crop_size"} & file.settings.keys():
        warn(
            f"{file.path} does not give every image the size {size} that input {layout.spec.name!r} takes, so its "
            "size was set to that. Check that the config belongs to this model."
        )
    config = processor.config
    changes = config.changes_for(size)
    with suppress(CalibrantError):
        resized = processor.changed(changes)
        if _always_gives(resized, size):
            return resized
    warn(f"The processor of {file.path} cannot give images of {size}, so only its common keys are followed.")
    return plain_processor(common_keys(file, config.model_dump() | changes), file)


def _with_pixel_options(processor: TransformersProcessor, data: Data, layout: ImageInput) -> Processor:
    """The processor with the user's mean, std and channel order, for the input's channels and type."""
    config = processor.config
    keeps_scaling = data.mean is None and data.std is None and not layout.takes_integers
    if keeps_scaling and layout.channels == 3 and (config.do_flip_channel_order or not data.bgr):
        return processor
    scaling = _scaling_with_options(config.scaling, data, layout)
    return Rescaled(processor, scaling, layout.channels, swaps_colours=data.bgr and not config.do_flip_channel_order)


def _always_gives(processor: Processor, size: Size) -> bool:
    return processor.frame(_WIDE).size == processor.frame(_TALL).size == size


def _required_size(data: Data, layout: ImageInput, processor: Processor | None) -> Size | None:
    """Each side is the model's, or else the user's. If that leaves one side open, it is the processor's."""
    given = _given_size(data)
    height = layout.height or (given and given.height)
    width = layout.width or (given and given.width)
    if not height and not width:
        return None
    if height and width:
        size = Size(height, width)
    elif processor is not None:
        usual = processor.frame(_WIDE).size
        size = Size(height or usual.height, width or usual.width)
    else:
        raise _no_size(layout)
    if given and given != size:
        warn(f"Input {layout.spec.name!r} takes images of {size}, so the image size {given} is not followed.")
    return _within_limits(size)


def _given_size(data: Data) -> Size | None:
    if data.image_size is None:
        return None
    sides = np.ravel(data.image_size)
    if sides.dtype.kind not in "iuf" or len(sides) not in (1, 2) or not np.isfinite(sides).all():
        raise CalibrantError(f"An image size is one side, or a height and a width, not {data.image_size!r}.")
    return _within_limits(Size(int(sides[0]), int(sides[-1])))


def _within_limits(size: Size) -> Size:
    if min(size) < 1 or max(size) > MAX_SIDE:
        raise CalibrantError(f"An image size is from 1 to {MAX_SIDE}, not {size}. Check the settings.")
    return size


def _no_size(layout: ImageInput) -> CalibrantError:
    return CalibrantError(
        f"Input {layout.spec.name!r} takes images of any size. Give --image-size, or --preprocessor with its config."
    )


def _with_options(steps: Steps, data: Data, layout: ImageInput) -> Steps:
    """The steps with the user's mean, std and channel order, for the input's channels and type."""
    scaling = _scaling_with_options(steps.scaling, data, layout)
    return replace(steps, scaling=scaling, bgr=steps.bgr or data.bgr, channels=layout.channels)


def _scaling_with_options(scaling: Scaling, data: Data, layout: ImageInput) -> Scaling:
    given = {name: np.ravel(value) for name, value in (("mean", data.mean), ("std", data.std)) if value is not None}
    scaling = replace(scaling, **given)  # type: ignore[arg-type]
    if layout.takes_integers:
        scaling = Scaling(factor=1)
        if given:
            warn(f"Input {layout.spec.name!r} takes integers, so it gets pixels of 0 to 255 without mean and std.")
    elif any(np.abs(value).max(initial=0) > _LARGEST_UNIT_FIGURE for value in given.values()):
        scaling = replace(scaling, factor=1)
        warn("The mean and std are too large for pixels of 0 to 1, so they were applied to pixels of 0 to 255.")
    if {len(scaling.mean), len(scaling.std)} - {1, layout.channels} or not np.all(scaling.std):
        raise CalibrantError(
            f"Input {layout.spec.name!r} has {layout.channels} channel(s), so mean and std need one value or one for "
            "each, and no std of 0. Give such --mean and --std."
        )
    return scaling


def _warn_of_mixed_scales(scaling: Scaling, file: ConfigFile) -> None:
    """The config is still followed: only its owner knows which of its keys is meant."""
    white = 255 * scaling.factor
    mean = np.abs(scaling.mean).max(initial=0)
    if white <= _LARGEST_UNIT_FIGURE < mean:
        warn(
            f"{file.path} scales pixels to 0-{white:.3g}, but its image_mean of {mean:g} is for 0 to 255. "
            "Set its do_rescale to false, or divide its image_mean and image_std by 255."
        )
    elif 0 < mean <= 1 and white > _LARGEST_UNIT_FIGURE >= np.max(scaling.std, initial=0):
        warn(
            f"{file.path} leaves pixels at 0-{white:.3g}, but its image_mean of {mean:g} is for 0 to 1. "
            "Set its do_rescale to true, with a rescale_factor of 1/255."
        )
