"""Generated sound, such as a voice's speech. It is compared by its spectra, since its waveform says nothing.

A slight change of pitch or of a phoneme's length gives another waveform that sounds the same. So both are turned into
mel spectra in decibels, and aligned by dynamic time warping (Sakoe and Chiba 1978). Many voices also draw noise, so
that two runs of the float model differ. With d the RMS distance between aligned spectra,

    agreement = 1 - sqrt(d(quantized, float)**2 - d(float again, float)**2) / (the spread of the float spectra)

Warping would hide a change of speed, so the lengths are compared too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.data.spec import batch_rows
from calibrant.evaluate.intervals import Sampling, ratio
from calibrant.evaluate.tasks.labels import LabelMismatch
from calibrant.evaluate.tasks.signature import Output, Signature
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task, second_run_of

# In samples. The model's rate is not known, and from 16 to 48 kHz these suit speech.
_WINDOW = 1024
_HOP = 256
_BANDS = 40
_ASSUMED_RATE = 22_050  # only spaces the bands
_RANGE_DB = 60.0  # below the float model's loudest; anything fainter is silence
_MOST_FRAMES = 2000  # a longer sound gets longer hops, since warping takes the square of this
_SHORTEST = 2048


@dataclass(frozen=True)
class Spoken:
    """One sample. Distances are mean squares, in dB**2, and lengths are in samples."""

    distance: float
    own_distance: float  # between two runs of the float model
    spread: float
    float_length: int
    quantized_length: int


@dataclass(frozen=True, eq=False)
class Speech(Task):
    name = "speech"
    noticeable_below = 0.8
    collapsed_below = 0.55
    is_judged_by_values = False

    def can_compare(self, want: Outputs, got: Outputs, feed: Feed) -> bool:
        before, after = (np.shape(outputs[self.outputs[0]]) for outputs in (want, got))
        return len(before) == len(after) and math.prod(after) % batch_rows(feed) == 0

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Spoken]:
        (name,) = self.outputs
        runs = (want[name], got[name], want.get(second_run_of(name), want[name]))
        waves = [np.reshape(run, (batch_rows(feed), np.size(run) // batch_rows(feed))) for run in runs]
        return [_spoken(*each) for each in zip(*waves, strict=True)][: len(samples)]

    def agreement(self, records: Sequence[Spoken], sampling: Sampling) -> Agreement:
        spreads = [record.spread for record in records]
        added = sampling.estimate(ratio([record.distance - record.own_distance for record in records], spreads))
        lengths = ratio([each.quantized_length for each in records], [each.float_length for each in records])
        change = sampling.estimate(lambda counts: abs(lengths(counts) - 1))
        distance = math.sqrt(np.mean([record.distance for record in records]))
        own = math.sqrt(np.mean([record.own_distance for record in records]))
        note = f"they are {distance:.1f} dB from float's" + (f", whose own noise gives {own:.1f}" if own else "")
        return Agreement(
            "spectra kept",
            added and added.mapped(lambda share: 1 - math.sqrt(min(max(share, 0), 1))),
            note,
            others={"length kept": change.mapped(lambda share: 1 - min(max(2 * share, 0), 1))} if change else {},
        )

    def metric(self, records: Sequence[Spoken], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        raise LabelMismatch("generated sound has no metric")

    def changes(self, records: Sequence[Spoken]) -> list[Change]:
        return [
            Change(
                record.distance - record.own_distance,
                f"spectra {math.sqrt(record.distance):.1f} dB apart, "
                f"at {record.quantized_length / max(record.float_length, 1):.0%} of the length",
            )
            for record in records
        ]


def _spoken(want: np.ndarray, got: np.ndarray, again: np.ndarray) -> Spoken:
    hop = max(_HOP, math.ceil(len(want) / _MOST_FRAMES))
    spectra = [_mel_decibels(wave, hop) for wave in (want, got, again)]
    before, after, second = (np.maximum(each, spectra[0].max() - _RANGE_DB) for each in spectra)
    return Spoken(_distance(before, after), _distance(before, second), float(before.var(0).mean()), len(want), len(got))


def _mel_decibels(wave: np.ndarray, hop: int) -> np.ndarray:
    """As (frames, bands). NaN is taken as a loud click."""
    values = np.nan_to_num(wave.astype(np.float64), nan=1e6, posinf=1e6, neginf=-1e6)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(values, _WINDOW // 2), _WINDOW)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))) ** 2
    return 10 * np.log10(power @ _mel_filters() + 1e-20)


@cache
def _mel_filters() -> np.ndarray:
    """Triangles that are evenly spaced on the mel scale, as (frequencies, bands)."""
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / _ASSUMED_RATE) / 700)
    steps = mels / mels[-1] * (_BANDS + 1)
    return np.maximum(1 - np.abs(steps[:, None] - np.arange(1, _BANDS + 1)), 0)


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """Taken both ways, since a path may skip frames of one side."""
    if np.array_equal(first, second):
        return 0.0
    return (_warped_distance(first, second) + _warped_distance(second, first)) / 2


def _warped_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The mean square distance on the best path that takes each frame of `first`, and 0 to 2 steps in `second`."""
    longest = max(3 * (len(first) - 1) // 2, 1)
    if len(second) > longest:  # or no path would reach its end
        second = second[np.linspace(0, len(second) - 1, longest).round().astype(int)]
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    totals = np.full(len(second) + 2, np.inf)  # the first two entries lie before the start
    totals[2] = squares[0, 0]
    for row in squares[1:]:
        totals[2:] = row + np.minimum(np.minimum(totals[2:], totals[1:-1]), totals[:-2])
    return max(float(totals[-1]) / first.size, 0.0)


def find(signature: Signature, named: bool) -> Speech | None:
    waves = [output for output in signature.outputs if _is_one_signal(output, batch_rows(signature.feed))]
    if not named:
        waves = [output for output in waves if _is_generated(output, signature)]
    return Speech((waves[0].name,)) if waves else None


def _is_one_signal(output: Output, rows: int) -> bool:
    length = max(output.example.shape, default=0)
    return output.is_float and length >= _SHORTEST and output.example.size == rows * length


def _is_generated(output: Output, signature: Signature) -> bool:
    """A model that takes as long a signal as it gives, such as a denoiser, must keep the waveform itself."""
    length = max(output.example.shape)
    if any(2 * max(array.shape, default=0) > length for array in signature.feed.values()):
        return False
    swings = output.example.min() < 0 < output.example.max()
    is_upsampled = "ConvTranspose" in signature.operators and np.abs(output.example).max() <= 1
    return bool(swings and (is_upsampled or output.is_named("audio|wav|speech")) and not output.is_named("embed|feat"))
