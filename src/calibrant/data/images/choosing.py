"""Chooses the processor for a model's image input, from the config and the options that the user gave."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant.data.images.config_file import ConfigFile, find_config
from calibrant.data.images.geometry import MAX_SIDE, Size, largest_centre
from calibrant.data.images.hugging_face import load_processor
from calibrant.data.images.hugging_face_config import common_keys, followed_config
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
class Choice:
    processor: Processor
    size: Size | None  # of every image that it gives, where the model or the user fixes that


def choose_processor(data: Data, layout: ImageInput) -> Choice:
    file = None if data.preprocessor == IMAGENET_NAME else find_config(data)
    if file is None:
        return _without_config(data, layout)
    if is_timm(file):
        size = _required_size(data, layout, timm_steps(file, None))
        return Choice(_with_options(timm_steps(file, size), data, layout), size)

    common_keys(file, file.settings)  # refuses absurd sizes before any processor acts on them
    _given_size(data)  # likewise
    leaves_values_alone = data.mean is None and data.std is None and not data.bgr
    if leaves_values_alone and layout.channels == 3 and not layout.takes_integers:
        try:
            if choice := _through_transformers(file, data, layout):
                return choice
        except CalibrantError as error:
            warn(f"{file.path} is followed without its own processor: {error}")
    return _through_own_steps(file, data, layout)


def _without_config(data: Data, layout: ImageInput) -> Choice:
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
    return Choice(_with_options(steps, data, layout), size)


def _through_transformers(file: ConfigFile, data: Data, layout: ImageInput) -> Choice | None:
    processor = load_processor(file)
    if processor is None:
        return None
    config = processor.config
    _warn_of_mixed_scales(config.scaling, file)
    return _fitted(processor, lambda size: processor.changed(config.changes_for(size)), file, data, layout)


def _through_own_steps(file: ConfigFile, data: Data, layout: ImageInput) -> Choice:
    config = followed_config(file)
    if data.mean is None and data.std is None and not layout.takes_integers:
        _warn_of_mixed_scales(config.scaling, file)

    def at_size(size: Size) -> Steps:
        changed = common_keys(file, config.model_dump() | config.changes_for(size))
        return _with_options(changed.steps(), data, layout)

    return _fitted(_with_options(config.steps(), data, layout), at_size, file, data, layout)


def _fitted(
    processor: Processor, at_size: Callable[[Size], Processor], file: ConfigFile, data: Data, layout: ImageInput
) -> Choice:
    """The processor as it is if it gives the size that is required, and otherwise set to that size."""
    size = _required_size(data, layout, processor)
    if size is None or _always_gives(processor, size):
        return Choice(processor, size)
    if data.image_size is None and {"size", "crop_size"} & file.settings.keys():
        warn(
            f"{file.path} does not give every image the size {size} that input {layout.spec.name!r} takes, so its "
            "size was set to that. Check that the config belongs to this model."
        )
    resized = at_size(size)
    if not _always_gives(resized, size):
        raise CalibrantError(f"The processor cannot be set to give images of {size}.")
    return Choice(resized, size)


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
    given = {name: np.ravel(value) for name, value in (("mean", data.mean), ("std", data.std)) if value is not None}
    scaling = replace(steps.scaling, **given)  # type: ignore[arg-type]
    if layout.takes_integers:
        scaling = Scaling(factor=1)
        if given:
            warn(f"Input {layout.spec.name!r} takes integers, so it gets pixels of 0 to 255 without mean and std.")
    elif any(np.abs(value).max(initial=0) > _LARGEST_UNIT_FIGURE for value in given.values()):
        scaling = replace(scaling, factor=1)
        warn("The mean and std are too large for pixels of 0 to 1, so they were applied to pixels of 0 to 255.")
    if {len(scaling.mean), len(scaling.std)} - {1, layout.channels} or not np.all(scaling.std):
        raise CalibrantError(
            f"mean and std need 1 or {layout.channels} values each, and no std of 0. Check the settings."
        )
    return replace(steps, scaling=scaling, bgr=steps.bgr or data.bgr, channels=layout.channels)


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
