"""Warns of options that have no effect on the kind of data that was given."""

from calibrant.data.kinds import Kind
from calibrant.data.options import Data
from calibrant.errors import warn

_PIXEL_OPTIONS = ("mean", "std", "image_size", "bgr")


def warn_of_unused_options(data: Data, kind: Kind) -> None:
    """The data's owner may believe that pixels of 0 to 255 are being scaled, or that a signal is being resampled."""
    if kind is not Kind.AUDIO and data.sample_rate is not None:
        warn(f"sample_rate has no effect on {data}, which is not audio files. Leave it out, or give audio files.")
    if kind is Kind.AUDIO and (unused := _given(data, _PIXEL_OPTIONS)):
        warn(f"The options for image files ({unused}) have no effect on {data}, which is audio. Leave them out.")
    if kind in (Kind.ARRAYS, Kind.TEXT) and (unused := _given(data, ("preprocessor", *_PIXEL_OPTIONS))):
        warn(
            f"The options for image files ({unused}) have no effect on {data}: arrays go to the model as "
            "they are. Give image files, or arrays that are already scaled and normalized."
        )


def _given(data: Data, options: tuple[str, ...]) -> str:
    return ", ".join(name for name in options if getattr(data, name) is not None and getattr(data, name) is not False)
