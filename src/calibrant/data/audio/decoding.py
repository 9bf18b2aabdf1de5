"""Decodes and resamples any stretch of an audio file, without reading the rest of it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data.damage import reporting_damage
from calibrant.errors import CalibrantError, import_extra

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff")
LOWEST_RATE = 1_000
HIGHEST_RATE = 768_000
_MOST_HOURS = 24
_FRAMES_SKIPPED_AT_ONCE = 1 << 20
# Read on both sides of a stretch, so that the resampler's filter and an MP3 decoder have settled where it begins.
_MARGIN_SECONDS = 0.25
_MOST_MISSING_SECONDS = 0.5  # the length in the header of an MP3 file may be an estimate
_WRONG_SIZE = re.compile(r"^data : (?P<stated>\d+) \(should be (?P<found>\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe states at least this many bytes
_LEAST_FOUND = 0.99  # some recorders count the header too
_LOUDEST = 100.0  # a mix of floats may well pass 1, but not by 40 dB


@dataclass(frozen=True)
class Recording:
    """An audio file, as its header describes it."""

    file: Path
    rate: int
    frames: int

    def length_at(self, rate: int) -> int:
        """How many samples it has once it is resampled."""
        return (2 * self.frames * rate + self.rate) // (2 * self.rate)


def open_recording(file: Path) -> Recording:
    with _opened(file) as sound:
        recording = Recording(file, sound.samplerate, sound.frames)
        _check_size(file, sound.extra_info)
    if not LOWEST_RATE <= recording.rate <= HIGHEST_RATE:
        raise CalibrantError(
            f"{file} has a rate of {recording.rate} Hz, outside the limits of {LOWEST_RATE} and {HIGHEST_RATE}. "
            "Resample it."
        )
    if recording.frames > _MOST_HOURS * 3600 * recording.rate:
        raise CalibrantError(
            f"{file} does not state its length, or is longer than the limit of {_MOST_HOURS} hours. "
            "Convert it again, or split it."
        )
    if recording.frames == 0:
        raise CalibrantError(f"{file} holds no sound. Remove it.")
    return recording


def read_stretch(recording: Recording, rate: int, start: int, stop: int, channels: int = 1) -> np.ndarray:
    """Samples `start` to `stop` at this rate, from -1 to 1, with the shape (samples, channels).

    A file with another number of channels is averaged to one, which each channel then holds.
    """
    # The two rates share an instant only every so many samples, and the reading must begin at such an instant.
    common = math.gcd(recording.rate, rate)
    margin = round(_MARGIN_SECONDS * rate)
    instants_before = max(start - margin, 0) // (rate // common)
    first_frame = instants_before * (recording.rate // common)
    skipped = start - instants_before * (rate // common)
    last_frame = min(math.ceil((stop + margin) * recording.rate / rate), recording.frames)

    with _opened(recording.file) as sound:
        _skip_to(sound, first_frame)
        samples = sound.read(last_frame - first_frame, dtype="float32", always_2d=True)
    _check(samples, recording, expected=last_frame - first_frame)

    if samples.shape[1] != channels:
        samples = samples.mean(axis=1, keepdims=True)
    if recording.rate != rate:
        samples = import_extra("soxr", "audio").resample(samples, recording.rate, rate)
    samples = samples[skipped : skipped + stop - start]
    samples = np.pad(samples, ((0, stop - start - len(samples)), (0, 0)))
    return np.broadcast_to(samples, (stop - start, channels))


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio")
    with reporting_damage(file), soundfile.SoundFile(file) as sound:
        yield sound


def _skip_to(sound: Any, frame: int) -> None:
    """The codecs of telephones, such as GSM and G.721, can only be read from the start."""
    if sound.seekable():
        sound.seek(frame)
        return
    for start in range(0, frame, _FRAMES_SKIPPED_AT_ONCE):
        sound.read(min(_FRAMES_SKIPPED_AT_ONCE, frame - start), dtype="int16")


def _check_size(file: Path, log: str) -> None:
    """libsndfile reads what is left of a truncated WAV, and only notes the size that the header states."""
    sizes = _WRONG_SIZE.search(log)
    if sizes and int(sizes["stated"]) < _UNKNOWN_SIZE and int(sizes["found"]) < _LEAST_FOUND * int(sizes["stated"]):
        raise _truncated(file)


def _truncated(file: Path) -> CalibrantError:
    return CalibrantError(f"{file} is truncated: it ends sooner than its header says. Write it again.")


def _check(samples: np.ndarray, recording: Recording, expected: int) -> None:
    if len(samples) == 0 or expected - len(samples) > _MOST_MISSING_SECONDS * recording.rate:
        raise _truncated(recording.file)
    if not np.isfinite(samples).all():
        raise CalibrantError(f"{recording.file} contains NaN or infinity. Repair or remove it.")
    if (peak := float(np.abs(samples).max())) > _LOUDEST:
        raise CalibrantError(
            f"{recording.file} holds floats of up to {peak:g}, where full scale is 1, so it is unclear how loud it is. "
            "Divide them by their full scale, such as 32768, or save them as integers."
        )
