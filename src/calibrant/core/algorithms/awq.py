"""Activation-aware scaling: shrink the busy channels of a layer's input, so that their weights grow and round finely.

    gain_c = (size of input channel c) ** -strength * (size of weight column c) ** evenness

The exponents with the least output error after nearest rounding win. Lin et al. 2023, "AWQ: Activation-aware Weight
Quantization for LLM Compression and Acceleration".
"""

from collections.abc import Sequence

import numpy as np

from calibrant.core.algorithms.gains import truncated_to_bfloat16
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


def input_gain(matrices: Sequence[np.ndarray], gram: np.ndarray, scheme: Scheme) -> np.ndarray:
    """A factor for each channel of the input that these layers share. `gram` is that input's X'X."""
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
        truncated_to_bfloat16(input_sizes**-strength * column_sizes**evenness).astype(np.float32)
        for strength in _STRENGTHS
        for evenness in _EVENNESSES
    ]
    return min(candidates, key=output_error)
