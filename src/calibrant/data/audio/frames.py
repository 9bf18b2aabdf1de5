"""Cuts recordings into the frames that a model with a state takes, one in each call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from calibrant.data.audio.choosing import choose_feeder
from calibrant.data.audio.decoding import open_recording, read_stretch
from calibrant.data.audio.feeders import Feeder, FittingFeeder
from calibrant.data.item import Item, Lazy
from calibrant.data.options import Data
from calibrant.data.spec import Feed, InputSpec
from calibrant.errors import CalibrantError, warn

_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")
# A model that is told its rate, and leaves the length open, is framed as Silero's voice detectors are: each frame
# repeats the last 4 ms of the one before.
_TOLD_RATE = 16_000
_TOLD_HOP_SECONDS = 0.032
_TOLD_FRAME_SECONDS = 0.036
_FEWEST_BINS = 33
_HOPS_IN_A_SPECTRUM = 4


@dataclass(frozen=True)
class Framer:
    feeder: Feeder
    length: int  # in samples
    hop: int
    is_spectrum: bool  # the model takes the magnitudes of a frame's spectrum, and not its samples
    constants: Feed

    def feed(self, frame: np.ndarray) -> Feed:
        return self.feeder.feed([np.abs(np.fft.rfft(frame, axis=0)) if self.is_spectrum else frame])


def choose_framer(data: Data, specs: Sequence[InputSpec]) -> Framer | None:
    """None if the model takes any length, and nothing says how long its frames are."""
    told = [spec for spec in specs if spec.name.lower() in _RATE_INPUTS and spec.shape in ((), (1,))]
    if told and data.sample_rate is None and data.preprocessor is None:
        data = replace(data, sample_rate=_TOLD_RATE)
    feeder = choose_feeder(data, [spec for spec in specs if not spec.state and spec not in told])
    constants = {spec.name: np.full([1] * len(spec.shape or ()), feeder.rate, spec.dtype) for spec in told}
    window = feeder.window
    is_spectrum = _takes_a_spectrum(feeder) and data.frame_length != window

    if window and is_spectrum:
        length = 2 * (window - 1)
        hop = length // _HOPS_IN_A_SPECTRUM
    elif given := window or data.frame_length:
        length = hop = given
    elif told:
        length = round(_TOLD_FRAME_SECONDS * feeder.rate)
        hop = round(_TOLD_HOP_SECONDS * feeder.rate)
    else:
        return None
    if data.frame_length not in (None, length):
        raise CalibrantError(
            f"The model takes frames of {length} samples. Leave out --frame-length {data.frame_length}."
        )
    framer = Framer(feeder, length, data.hop_length or hop, is_spectrum, constants)
    if data.hop_length is None:
        form = ", as the magnitudes of their spectrum without a window" if is_spectrum else ""
        warn(
            f"The model is given frames of {length} samples, one every {hop}, at {feeder.rate} Hz{form}. If it is used "
            "otherwise, give --frame-length and --hop-length, or an array of frames for each recording."
        )
    return framer


def read_frames(files: Sequence[Path], framer: Framer) -> Iterator[Item]:
    """One item for each file, whose arrays are stacks of calls."""
    shapes = {
        name: array.shape for name, array in framer.feed(np.zeros((framer.length, framer.feeder.channels))).items()
    }
    for file in files:
        count, feeds = _frames_of(file, framer)
        stacks = {name: _stack(feeds, name, (count, *shape)) for name, shape in shapes.items()}
        yield Item(str(file), stacks | framer.constants, file=file)


def _takes_a_spectrum(feeder: Feeder) -> bool:
    """A real FFT of a power of two has one bin more than half of it, which no waveform's frame is likely to have."""
    bins = feeder.window or 0
    is_raw = isinstance(feeder, FittingFeeder) and not feeder.extractor.framing.bins
    return is_raw and bins >= _FEWEST_BINS and (bins - 1).bit_count() == 1


def _frames_of(file: Path, framer: Framer) -> tuple[int, Callable[[int], Feed]]:
    """Their number, and a function that gives each. Silence comes before the recording, and fills its last frame."""
    recording = open_recording(file)
    rate = framer.feeder.rate
    length = recording.length_at(rate)
    count = math.ceil(length / framer.hop)
    if not count:
        raise CalibrantError(f"{file} holds no sound. Remove it.")

    @cache
    def padded() -> np.ndarray:
        samples = read_stretch(recording, rate, 0, length, framer.feeder.channels)
        return np.pad(samples, ((max(framer.length - framer.hop, 0), framer.length), (0, 0)))

    return count, lambda index: framer.feed(padded()[index * framer.hop :][: framer.length])


def _stack(feeds: Callable[[int], Feed], name: str, shape: tuple[int, ...]) -> Lazy:
    return Lazy(shape, lambda start, stop: np.stack([feeds(index)[name] for index in range(start, stop)]))
