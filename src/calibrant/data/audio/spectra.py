"""The two kinds of log-mel spectrogram that speech models are trained on: Whisper's and Kaldi's.

Both cut the signal into overlapping frames, taper each, take its power spectrum |FFT|^2, sum that under triangular
filters spaced evenly in mels, and take the logarithm.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

KALDI_FRAME = 400
KALDI_HOP = 160
_KALDI_FFT = 512
_KALDI_LOWEST_HERTZ = 20
_KALDI_PREEMPHASIS = 0.97

_WHISPER_HIGHEST_HERTZ = 8000
_WHISPER_FLOOR = 1e-10
_WHISPER_DECADES = 8  # kept below the loudest value

# Slaney's mel scale (Auditory Toolbox, 1998) is linear up to 1000 Hz, and logarithmic above.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_LOG_PER_MEL = np.log(6.4) / 27


def whisper_log_mel(samples: np.ndarray, rate: int, bins: int, frame: int, hop: int) -> np.ndarray:
    """(bins, len(samples) // hop) values of about -1 to 1 (Radford et al. 2022, section 2.2)."""
    centred = np.pad(samples.astype(np.float64), frame // 2, mode="reflect")
    frames = sliding_window_view(centred, frame)[::hop][: len(samples) // hop]
    power = _power_spectra(frames * np.hanning(frame + 1)[:-1], frame)

    corners = _slaney_hertz(np.linspace(0, _slaney_mels(_WHISPER_HIGHEST_HERTZ), bins + 2))
    filters = _triangles(np.linspace(0, rate // 2, frame // 2 + 1), corners)
    filters *= 2 / (corners[2:] - corners[:-2])  # each gets an area of 1

    logarithms = np.log10(np.maximum(power @ filters, _WHISPER_FLOOR)).T
    logarithms = np.maximum(logarithms, logarithms.max() - _WHISPER_DECADES)
    return (logarithms + 4) / 4


def kaldi_log_mel(samples: np.ndarray, rate: int, bins: int, taper_power: float) -> np.ndarray:
    """(frames, bins) values, as Kaldi's compute-fbank-feats gives them without dither (Povey et al. 2011).

    The taper is a Hann window raised to `taper_power`: 1 is Kaldi's "hanning", and 0.85 its "povey".
    """
    frames = sliding_window_view(samples.astype(np.float64), KALDI_FRAME)[::KALDI_HOP]
    frames = frames - frames.mean(axis=1, keepdims=True)
    previous = np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    frames = frames - _KALDI_PREEMPHASIS * previous
    power = _power_spectra(frames * np.hanning(KALDI_FRAME) ** taper_power, _KALDI_FFT)

    corners = np.linspace(_kaldi_mels(_KALDI_LOWEST_HERTZ), _kaldi_mels(rate // 2), bins + 2)
    filters = _triangles(_kaldi_mels(np.fft.rfftfreq(_KALDI_FFT, 1 / rate)), corners)
    return np.log(np.maximum(power @ filters, np.finfo(np.float32).eps))


def kaldi_frames(samples: int) -> int:
    """How many whole frames fit in so many samples."""
    return max((samples - KALDI_FRAME) // KALDI_HOP + 1, 0)


def kaldi_samples(frames: int) -> int:
    """How many samples so many frames span."""
    return KALDI_FRAME + (frames - 1) * KALDI_HOP


def _power_spectra(frames: np.ndarray, size: int) -> np.ndarray:
    return np.abs(np.fft.rfft(frames, size)) ** 2


def _triangles(points: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """(points, filters) weights. Filter i rises from corner i to 1 at the next, and falls to 0 at the one after."""
    filters = [np.interp(points, corners[index : index + 3], [0, 1, 0]) for index in range(len(corners) - 2)]
    return np.stack(filters, axis=1)


def _slaney_mels(hertz: float) -> float:
    """For frequencies above the knee."""
    return _KNEE_MELS + np.log(hertz / _KNEE_HERTZ) / _LOG_PER_MEL


def _slaney_hertz(mels: np.ndarray) -> np.ndarray:
    above_knee = _KNEE_HERTZ * np.exp((mels - _KNEE_MELS) * _LOG_PER_MEL)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HERTZ / _KNEE_MELS, above_knee)


def _kaldi_mels(hertz: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(hertz / 700)
