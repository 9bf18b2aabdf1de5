"""Gives clips to a model's inputs: fitted to its shapes where the extractor's framing is known, or else by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from calibrant.data.audio.extractors import Extractor
from calibrant.data.spec import Feed, InputSpec
from calibrant.errors import CalibrantError

_MASK = "attention_mask"
_USUAL_NAMES = ("input_values", "input_features")
_STEREO = 2
_INT16 = np.iinfo(np.int16)

Shapes = dict[str, tuple[int, ...]]


class Feeder(Protocol):
    @property
    def rate(self) -> int:
        """Samples a second."""

    @property
    def channels(self) -> int: ...

    @property
    def window(self) -> int | None:
        """The most samples that the model takes at once, if it has such a limit."""

    @property
    def batch_size(self) -> int | None:
        """The clips in each call, if the model fixes that."""

    def shapes(self, lengths: Sequence[int]) -> Shapes:
        """The shapes of the inputs for one batch of clips with so many samples."""

    def feed(self, clips: Sequence[np.ndarray]) -> Feed:
        """The inputs for one batch of clips, each of the shape (samples, channels)."""


@dataclass(frozen=True)
class FittingFeeder:
    """The model's input may have more axes than the features: for the batch, and for one or two channels."""

    extractor: Extractor
    spec: InputSpec
    mask: InputSpec | None
    has_batch_axis: bool
    feature_axes: tuple[int, ...]
    stereo_axis: int | None

    @classmethod
    def of(cls, extractor: Extractor, specs: Sequence[InputSpec]) -> FittingFeeder | None:
        """None if the model has no input with as many axes as the features."""
        candidates = [spec for spec in specs if spec.name in _USUAL_NAMES]
        candidates += [spec for spec in specs if spec.dtype.kind == "f" or spec.dtype == np.int16]
        spec = next((spec for spec in candidates if spec.shape and spec.name != _MASK), None)
        if spec is None or spec.shape is None:
            return None
        has_batch_axis = len(spec.shape) > 1
        axes = range(int(has_batch_axis), len(spec.shape))
        narrow = [axis for axis in axes if spec.fixed(axis) in (1, _STEREO)]
        feature_axes = tuple(axis for axis in axes if axis not in narrow)
        if len(feature_axes) != len(extractor.framing.shape(1)):
            return None
        mask = next((spec for spec in specs if spec.name == _MASK), None)
        stereo_axis = next((axis for axis in narrow if spec.fixed(axis) == _STEREO), None)
        return cls(extractor, spec, mask, has_batch_axis, feature_axes, stereo_axis)

    @property
    def rate(self) -> int:
        return self.extractor.rate

    @property
    def channels(self) -> int:
        return 1 if self.stereo_axis is None else _STEREO

    @property
    def window(self) -> int | None:
        return self._fixed_steps and self.extractor.framing.samples_in(self._fixed_steps)

    @property
    def batch_size(self) -> int | None:
        return self.spec.fixed(0) if self.has_batch_axis else 1

    def shapes(self, lengths: Sequence[int]) -> Shapes:
        steps = self._steps(lengths)
        shape = [self.spec.fixed(axis) or 1 for axis in range(len(self.spec.shape or ()))]
        for axis, size in zip(self.feature_axes, self.extractor.framing.shape(steps), strict=True):
            shape[axis] = size
        if self.has_batch_axis:
            shape[0] = len(lengths)
        shapes = {self.spec.name: tuple(shape)}
        if self.mask is not None:
            shapes[self.mask.name] = (len(lengths), steps)
        return shapes

    def feed(self, clips: Sequence[np.ndarray]) -> Feed:
        lengths = [len(clip) for clip in clips]
        steps = self._steps(lengths)
        values = np.stack([self._features(clip, steps) for clip in clips]).astype(np.float32)
        if self.spec.dtype == np.int16:
            values = np.rint(values * -_INT16.min).clip(_INT16.min, _INT16.max)
        feed: Feed = {self.spec.name: values.reshape(self.shapes(lengths)[self.spec.name])}
        if self.mask is not None:
            filled = np.array([self.extractor.framing.steps_in(length) for length in lengths])
            feed[self.mask.name] = np.arange(steps) < filled[:, None]
        return feed

    @property
    def _fixed_steps(self) -> int | None:
        return (
            self.spec.fixed(self.feature_axes[self.extractor.framing.time_axis]) or self.extractor.framing.usual_steps
        )

    def _steps(self, lengths: Sequence[int]) -> int:
        return self._fixed_steps or self.extractor.framing.steps_in(max(lengths))

    def _features(self, clip: np.ndarray, steps: int) -> np.ndarray:
        is_channels_last = self.stereo_axis is not None and self.stereo_axis > self.feature_axes[-1]
        channels = [self.extractor.extract(channel, steps) for channel in clip.T]
        return np.stack(channels, axis=-1 if is_channels_last else 0)


@dataclass(frozen=True)
class ByNameFeeder:
    """Feeds each output of an extractor to the input of its name. Only the installed library's code runs."""

    extractor: Any
    specs: Sequence[InputSpec]
    channels: int = 1

    @property
    def rate(self) -> int:
        return self.extractor.sampling_rate

    @property
    def window(self) -> int | None:
        """Extractors that have one would crop a longer clip to it."""
        limits = (getattr(self.extractor, name, None) for name in ("n_samples", "nb_max_samples"))
        return next((limit for limit in limits if isinstance(limit, int)), None)

    @property
    def batch_size(self) -> int | None:
        return self.specs[0].fixed(0)

    def shapes(self, lengths: Sequence[int]) -> Shapes:
        """An extractor tells them only by running."""
        silence = [np.zeros((length, 1), np.float32) for length in lengths]
        with np.errstate(all="ignore"):
            return {name: array.shape for name, array in self.feed(silence).items()}

    def feed(self, clips: Sequence[np.ndarray]) -> Feed:
        try:
            outputs = self.extractor([clip[:, 0].copy() for clip in clips], sampling_rate=self.rate)
            return {spec.name: np.asarray(outputs[spec.name]) for spec in self.specs if spec.name in outputs}
        except Exception as error:  # extractors raise many kinds
            raise CalibrantError(
                f"{type(self.extractor).__name__} gives no features for the audio ({error}). "
                "Leave out the batch size, or give arrays."
            ) from error
