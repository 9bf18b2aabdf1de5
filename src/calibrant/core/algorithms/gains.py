"""Channel gains: each channel of a tensor is multiplied by a factor, which the weights that read it undo.

    gain_c = (size of channel c) ** -strength * (size of the weights on channel c) ** evenness

Large channels then leave the others more levels, and their weights grow and round more finely. This is SmoothQuant
(Xiao et al. 2023), AWQ (Lin et al. 2023) and cross-layer equalization (Nagel et al. 2019). They differ in what is
rounded, and so in how the exponents are chosen: here for low-bit weights and for inputs with a scale for each token,
and in `smoothing` and `row_scaling` for a graph's 8-bit activations.
"""

from collections.abc import Sequence

import numpy as np

from calibrant.core.algorithms.sampling import evenly_spaced_rows
from calibrant.core.numerics import Scheme

# Each pair of exponents costs one rounding of the sampled outputs. Nearest rounding would pick more strength, but the
# solver that follows protects busy channels too: on SmolLM2-135M, strengths up to 0.6 leave it 4% more error.
_STRENGTHS = (0.0, 0.1, 0.2)
_EVENNESSES = (0.0, 0.5)
_SAMPLED_OUTPUTS = 96
# Bounds relative to the median, so that a dead channel or column gets no extreme gain.
_LEAST_ENERGY = 1e-2
_MOST_COLUMN_RATIO = 8
_MOST_DOUBLINGS = 4  # of a gain that is a power of two, either way


def channel_gain(
    channel_sizes: np.ndarray, strength: float, weight_sizes: np.ndarray | float = 1.0, evenness: float = 0.0
) -> np.ndarray:
    return channel_sizes**-strength * weight_sizes**evenness


def awq_gain(matrices: Sequence[np.ndarray], gram: np.ndarray, scheme: Scheme) -> np.ndarray:
    """For low-bit weights: the gain with the least output error after nearest rounding. `gram` is the input's X'X."""
    energy = np.diag(gram) + 1e-30
    input_sizes = np.sqrt(np.maximum(energy / np.median(energy), _LEAST_ENERGY))
    weights = np.vstack([evenly_spaced_rows(matrix, _SAMPLED_OUTPUTS) for matrix in matrices])
    column_sizes = np.sqrt(np.mean(weights**2, axis=0, dtype=np.float64)) + 1e-30
    column_sizes = np.clip(column_sizes / np.median(column_sizes), 1 / _MOST_COLUMN_RATIO, _MOST_COLUMN_RATIO)

    def output_error(gain: np.ndarray) -> float:
        scaled = weights / gain
        errors = (scheme.fit(scaled).snap(scaled) - scaled) * gain
        return float(np.sum(errors**2, axis=0) @ energy)

    candidates = [
        truncated_to_bfloat16(channel_gain(input_sizes, strength, column_sizes, evenness)).astype(np.float32)
        for strength in _STRENGTHS
        for evenness in _EVENNESSES
    ]
    return min(candidates, key=output_error)


def power_of_two_gain(matrices: Sequence[np.ndarray], energy: np.ndarray) -> np.ndarray:
    """SmoothQuant's usual gain, in a form that norms and scales take on without rounding.

    `energy` is the sum of the squares of each channel of the input that the matrices share.
    """
    tiny = np.finfo(np.float32).tiny
    weight_energy = sum(np.square(matrix).sum(axis=0) for matrix in matrices)
    doublings = np.log2(channel_gain(np.sqrt(energy + tiny), 0.5, np.sqrt(weight_energy + tiny), 0.5))
    doublings = np.clip(np.rint(doublings - np.median(doublings)), -_MOST_DOUBLINGS, _MOST_DOUBLINGS)
    return np.exp2(doublings).astype(np.float32)


def truncated_to_bfloat16(values: np.ndarray) -> np.ndarray:
    """As float64, but with only the top half of a float32, so that a model can record them exactly in little space."""
    bits = values.astype(np.float32).view(np.uint32)
    return (bits & np.uint32(0xFFFF0000)).view(np.float32).astype(np.float64)
