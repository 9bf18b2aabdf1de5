"""Cuts recordings into clips that fit the model, and groups those into batches that are decoded when loaded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from calibrant.data.audio.choosing import choose_feeder
from calibrant.data.audio.decoding import Recording, open_recording, read_stretch
from calibrant.data.audio.feeders import Feeder
from calibrant.data.audio.frames import choose_framer, read_frames
from calibrant.data.item import Item, Lazy
from calibrant.data.options import Data
from calibrant.data.sample import Sample
from calibrant.data.spec import Feed, InputSpec
from calibrant.data.streams import is_stream
from calibrant.errors import CalibrantError, warn

# For a model that takes any length. Longer keeps more transcripts usable, but attention's memory grows with the square.
_LONGEST_SECONDS = 60
_SHORTEST_SECONDS = 0.04  # two frames of a spectrogram, and more than the first convolutions of a speech model span
_SHORTEST_LAST_SHARE = 0.1  # of a window; a last clip of a few samples would be nothing but padding


@dataclass(frozen=True)
class _Clip:
    """A stretch of a recording, in samples at the model's rate."""

    recording: Recording
    start: int
    stop: int
    sample: Sample


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    """One clip a batch, unless the user or the model says otherwise. Clips that share one are padded to the longest."""
    if is_stream(specs, given=()) and (framer := choose_framer(data, specs)):
        yield from read_frames(files, framer)
        return
    if data.frame_length or data.hop_length:
        raise CalibrantError(
            "--hop-length goes with --frame-length, and both are for a model that keeps a state between calls. "
            "Give both for such a model, or leave them out."
        )
    feeder = choose_feeder(data, [spec for spec in specs if not spec.state])
    clips = _clips(files, feeder)
    while batch := list(islice(clips, feeder.batch_size or data.batch_size or 1)):
        yield _item(batch, feeder)


def _clips(files: Sequence[Path], feeder: Feeder) -> Iterator[_Clip]:
    rate = feeder.rate
    has_warned = False
    for file in files:
        recording = open_recording(file)
        length = recording.length_at(rate)
        if length < min(_SHORTEST_SECONDS * rate, feeder.window or math.inf):
            raise CalibrantError(f"{file} is shorter than {_SHORTEST_SECONDS} s, too short for a model. Remove it.")
        stretches = _stretches(length, feeder)
        if len(stretches) == 1:
            yield _Clip(recording, 0, length, Sample(str(file), file=file))
            continue
        if not has_warned:
            seconds = (feeder.window or _LONGEST_SECONDS * rate) / rate
            warn(
                f"Recordings longer than {seconds:.3g} s, such as {file}, are cut into windows, each of which counts "
                "as a sample. To choose the cuts yourself, give shorter files."
            )
            has_warned = True
        for start, stop in stretches:
            name = f"{file}, {start / rate:.2f}-{stop / rate:.2f} s"
            yield _Clip(recording, start, stop, Sample(name, file=file, is_excerpt=True))


def _stretches(length: int, feeder: Feeder) -> list[tuple[int, int]]:
    """Full windows and a remainder, or for a model without a window, parts of equal length."""
    window = feeder.window
    if window is None:
        count = math.ceil(length / (_LONGEST_SECONDS * feeder.rate))
        return list(pairwise(length * part // count for part in range(count + 1)))
    latest_start = max(length - math.ceil(_SHORTEST_LAST_SHARE * window), 0)
    return [(min(start, latest_start), min(start + window, length)) for start in range(0, length, window)]


def _item(clips: Sequence[_Clip], feeder: Feeder) -> Item:
    @cache  # several inputs come from one decoding
    def feed() -> Feed:
        return feeder.feed([_decoded(clip, feeder) for clip in clips])

    def lazy(name: str, shape: tuple[int, ...]) -> Lazy:
        return Lazy(shape, lambda start, stop: feed()[name][start:stop])

    shapes = feeder.shapes([clip.stop - clip.start for clip in clips])
    samples = [clip.sample for clip in clips]
    origin = samples[0].name if len(clips) == 1 else f"{samples[0].name} to {samples[-1].name}"
    file = samples[0].file if len(clips) == 1 else None
    return Item(origin, {name: lazy(name, shape) for name, shape in shapes.items()}, samples, file)


def _decoded(clip: _Clip, feeder: Feeder) -> np.ndarray:
    return read_stretch(clip.recording, feeder.rate, clip.start, clip.stop, feeder.channels)
