"""Turns one clip into features of a given length, so that clips can be cut and padded to what a model takes.

Features have a time axis, whose entries are called steps here: samples of a waveform, or frames of a spectrogram.
transformers' extractors compute them, but do not tell how many steps a clip fills. `_FRAMINGS` says that.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_KALDI_FRAME = 400
_KALDI_HOP = 160


@dataclass(frozen=True)
class Framing:
    """The default is that of a waveform."""

    first: int = 1  # the samples that make one step
    hop: int = 1  # the further samples that make each further step
    bins: tuple[int, ...] = ()  # the values in a step, if there are several
    time_axis: int = 0
    usual_steps: int | None = None  # the length that every clip is padded to, if there is one
    padded_per_step: int = 1  # what a step counts for in the extractor's `max_length`

    def steps_in(self, samples: int) -> int:
        """How many steps a clip of so many samples fills."""
        return max((samples - self.first) // self.hop + 1, 0)

    def samples_in(self, steps: int) -> int:
        """The longest clip that fits in so many steps."""
        return self.first + steps * self.hop - 1

    def shape(self, steps: int) -> tuple[int, ...]:
        """The shape of one clip's features."""
        return (*self.bins, steps) if self.time_axis else (steps, *self.bins)


@dataclass(frozen=True)
class Extractor:
    rate: int
    framing: Framing = Framing()
    library: Any = None  # transformers' extractor; without one, the features are the samples

    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        """The features of a clip, padded to so many steps."""
        if self.library is None:
            return np.pad(samples, (0, steps - len(samples)))
        library = copy.copy(self.library)
        library.max_length = length = steps * self.framing.padded_per_step  # AST's takes it from there
        with np.errstate(all="ignore"):  # some divide silence by its deviation
            outputs = library(
                [samples.copy()], sampling_rate=self.rate, padding="max_length", max_length=length, truncation=True
            )
        return np.nan_to_num(outputs[library.model_input_names[0]][0], posinf=0, neginf=0)


# By the name of transformers' class.
_FRAMINGS: dict[str, Callable[[Any], Framing]] = {
    "Wav2Vec2FeatureExtractor": lambda _: Framing(),
    "WhisperFeatureExtractor": lambda it: Framing(
        1, it.hop_length, (it.feature_size,), time_axis=1, usual_steps=it.nb_max_frames, padded_per_step=it.hop_length
    ),
    "ASTFeatureExtractor": lambda it: Framing(_KALDI_FRAME, _KALDI_HOP, (it.num_mel_bins,), usual_steps=it.max_length),
    "Speech2TextFeatureExtractor": lambda it: Framing(_KALDI_FRAME, _KALDI_HOP, (it.num_mel_bins,)),
    "SeamlessM4TFeatureExtractor": lambda it: Framing(  # each step holds `stride` frames side by side
        _KALDI_FRAME + (it.stride - 1) * _KALDI_HOP,
        it.stride * _KALDI_HOP,
        (it.num_mel_bins * it.stride,),
        padded_per_step=it.stride,
    ),
}


def framed(library: Any) -> Extractor | None:
    """One of transformers' extractors with its framing, or None if that is not known."""
    framing_of = _FRAMINGS.get(type(library).__name__)
    return Extractor(library.sampling_rate, framing_of(library), library) if framing_of else None
