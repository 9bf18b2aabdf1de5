"""The usual feature extractors in NumPy. Their fields have the names and defaults of transformers' own.

An extractor's output has a time axis, whose entries are called steps here: samples of a waveform, or frames of a
spectrogram.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, FiniteFloat

from calibrant.data.audio.decoding import HIGHEST_RATE, LOWEST_RATE
from calibrant.data.audio.spectra import KALDI_FRAME, kaldi_frames, kaldi_log_mel, kaldi_samples, whisper_log_mel

Rate = Annotated[int, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)]
Bins = Annotated[int, Field(ge=1, le=1024)]
Span = Annotated[int, Field(ge=16, le=16_384)]

_VARIANCE_FLOOR = 1e-7
_INT16_SCALE = 1 << 15  # Kaldi reads samples as integers
_HANNING = 1.0
_POVEY = 0.85


@dataclass(frozen=True)
class Extractor(ABC):
    sampling_rate: Rate = 16_000
    padding_value: FiniteFloat = 0.0

    time_axis: ClassVar[int] = 0

    @property
    def usual_steps(self) -> int | None:
        """The length that every clip is padded to, if there is one."""
        return None

    @abstractmethod
    def steps_in(self, samples: int) -> int:
        """How many steps a clip of so many samples fills."""

    @abstractmethod
    def samples_in(self, steps: int) -> int:
        """The longest clip that fits in so many steps."""

    @abstractmethod
    def shape(self, steps: int) -> tuple[int, ...]:
        """That of one clip's features."""

    @abstractmethod
    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        """The features of a clip, padded to so many steps."""

    def _padded(self, values: np.ndarray, length: int) -> np.ndarray:
        padding = np.full((length - len(values), *values.shape[1:]), self.padding_value, values.dtype)
        return np.concatenate([values, padding])


@dataclass(frozen=True)
class Waveform(Extractor):
    """The samples themselves, as wav2vec 2.0, HuBERT, WavLM and Moonshine take them."""

    do_normalize: bool = True
    return_attention_mask: bool = False

    def steps_in(self, samples: int) -> int:
        return samples

    def samples_in(self, steps: int) -> int:
        return steps

    def shape(self, steps: int) -> tuple[int, ...]:
        return (steps,)

    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        if not self.do_normalize:
            return self._padded(samples, steps)
        if self.return_attention_mask:
            return self._padded(_standardized(samples), steps)
        return _standardized(self._padded(samples, steps))  # without a mask, padding is part of the signal


@dataclass(frozen=True)
class Whisper(Extractor):
    feature_size: Bins = 80
    n_fft: Span = 400
    hop_length: Span = 160
    chunk_length: Annotated[int, Field(ge=1, le=600)] = 30  # seconds

    time_axis: ClassVar[int] = 1

    @property
    def usual_steps(self) -> int:
        return self.chunk_length * self.sampling_rate // self.hop_length

    def steps_in(self, samples: int) -> int:
        return math.ceil(samples / self.hop_length)

    def samples_in(self, steps: int) -> int:
        return steps * self.hop_length

    def shape(self, steps: int) -> tuple[int, ...]:
        return (self.feature_size, steps)

    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        padded = self._padded(samples, self.samples_in(steps))
        return whisper_log_mel(padded, self.sampling_rate, self.feature_size, self.n_fft, self.hop_length)


@dataclass(frozen=True)
class _Kaldi(Extractor):
    num_mel_bins: Bins = 80

    def steps_in(self, samples: int) -> int:
        return kaldi_frames(samples)

    def samples_in(self, steps: int) -> int:
        return kaldi_samples(steps)

    def shape(self, steps: int) -> tuple[int, ...]:
        return (steps, self.num_mel_bins)

    def _log_mel(self, samples: np.ndarray, taper_power: float) -> np.ndarray:
        if len(samples) < KALDI_FRAME:
            return np.zeros((0, self.num_mel_bins))
        return kaldi_log_mel(samples, self.sampling_rate, self.num_mel_bins, taper_power)


@dataclass(frozen=True)
class SpectrogramTransformer(_Kaldi):
    """That of the Audio Spectrogram Transformer. The mean and deviation are AudioSet's."""

    num_mel_bins: Bins = 128
    max_length: Span = 1024
    do_normalize: bool = True
    mean: FiniteFloat = -4.2677393
    std: Annotated[FiniteFloat, Field(gt=0)] = 4.5689974

    @property
    def usual_steps(self) -> int:
        return self.max_length

    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        features = self._log_mel(samples, _HANNING)
        features = np.pad(features, ((0, steps - len(features)), (0, 0)))
        return (features - self.mean) / (2 * self.std) if self.do_normalize else features


@dataclass(frozen=True)
class SpeechToText(_Kaldi):
    do_ceptral_normalize: bool = True  # spelt as in the configs
    normalize_means: bool = True
    normalize_vars: bool = True

    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        features = self._log_mel(samples * _INT16_SCALE, _POVEY)
        if self.do_ceptral_normalize and self.normalize_means:
            features = features - features.mean(axis=0)
        if self.do_ceptral_normalize and self.normalize_vars:
            features = features / np.maximum(features.std(axis=0), _VARIANCE_FLOOR)
        return self._padded(features, steps)


@dataclass(frozen=True)
class Seamless(_Kaldi):
    """That of SeamlessM4T and Wav2Vec2-BERT, in which each step holds `stride` frames side by side."""

    stride: Annotated[int, Field(ge=2, le=2)] = 2

    def steps_in(self, samples: int) -> int:
        return kaldi_frames(samples) // self.stride

    def samples_in(self, steps: int) -> int:
        return kaldi_samples(steps * self.stride)

    def shape(self, steps: int) -> tuple[int, ...]:
        return (steps, self.num_mel_bins * self.stride)

    def extract(self, samples: np.ndarray, steps: int) -> np.ndarray:
        features = _standardized(self._log_mel(samples * _INT16_SCALE, _POVEY), ddof=1)
        frames = steps * self.stride
        return self._padded(features[:frames], frames).reshape(self.shape(steps))


# By the `feature_extractor_type` of a config.
EXTRACTORS: dict[str, type[Extractor]] = {
    "ASTFeatureExtractor": SpectrogramTransformer,
    "SeamlessM4TFeatureExtractor": Seamless,
    "Speech2TextFeatureExtractor": SpeechToText,
    "Wav2Vec2FeatureExtractor": Waveform,
    "WhisperFeatureExtractor": Whisper,
}


def _standardized(values: np.ndarray, ddof: int = 0) -> np.ndarray:
    """With a mean of 0 and a variance of 1 along time."""
    return (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0, ddof=ddof) + _VARIANCE_FLOOR)
