"""Weights below 8 bits, from the full second moments of their input: scaling (AWQ), clipping search and GPTQ."""

from collections.abc import Sequence

import numpy as np

from calibrant.algorithms.gptq import MomentFactor, regularized, round_with_feedback
from calibrant.algorithms.smoothing import truncated_to_bfloat16
from calibrant.numerics import Grid, Scheme
from calibrant.parallel import parallel_map
from calibrant.stats import GramStats

_STRENGTHS = (0.0, 0.15, 0.3, 0.45, 0.6)
_SHRINKS = (1.0, 0.94, 0.88, 0.82, 0.76)
_SAMPLED_OUTPUTS = 96
_ROWS_AT_ONCE = 512
_DRIFT_SHARE = 0.5  # undoing all of it fits the calibration text too closely


def input_gain(matrices: Sequence[np.ndarray], gram: GramStats, scheme: Scheme) -> np.ndarray:
    """Factors for the input's channels. Busy channels shrink, so that their weights grow and round more finely."""
    energy = np.diag(gram.gram) + 1e-30
    size = np.sqrt(np.maximum(energy / np.median(energy), 1e-2))
    stacked = np.vstack([matrix[:: -(-len(matrix) // _SAMPLED_OUTPUTS)] for matrix in matrices])
    spread = np.sqrt(np.mean(stacked**2, axis=0, dtype=np.float64)) + 1e-30
    spread = np.clip(spread / np.median(spread), 1 / 8, 8)

    def error(gain: np.ndarray) -> float:
        scaled = stacked / gain
        return float(np.sum(((scheme.fit(scaled).snap(scaled) - scaled) * gain) ** 2, axis=0) @ energy)

    gains = [size**-strength * spread**evenness for strength in _STRENGTHS for evenness in (0.0, 0.5)]
    return min((truncated_to_bfloat16(gain).astype(np.float32) for gain in gains), key=error)


def clipped_grid(matrix: np.ndarray, energy: np.ndarray, scheme: Scheme) -> Grid:
    """For each block, the range with the least error, weighing each column by the energy of its input."""
    low, high = scheme.extremes(matrix)
    if scheme.granularity == "tensor":
        return scheme.grid(low, high)
    starts = np.arange(0, matrix.shape[1], scheme.block_size if scheme.granularity == "block" else matrix.shape[1])
    weights = (energy / (energy.max() + 1e-30)).astype(np.float32)
    errors = []
    for shrink in _SHRINKS:
        error = scheme.grid(low * shrink, high * shrink).snap(matrix) - matrix
        errors.append(np.add.reduceat(error * error * weights, starts, axis=1).reshape(low.shape))
    best = np.array(_SHRINKS, np.float32)[np.argmin(errors, axis=0)]
    return scheme.grid(low * best, high * best)


def compress(
    matrix: np.ndarray,
    gram: GramStats,
    scheme: Scheme,
    gain: np.ndarray | None = None,
    *,
    clipping: bool = True,
    feedback: bool = True,
) -> tuple[Grid, np.ndarray]:
    """A grid and codes for `matrix / gain`, for a layer whose input is multiplied by `gain`."""
    factors = np.ones(matrix.shape[1], np.float32) if gain is None else gain
    moments = regularized(gram.gram * np.outer(factors, factors), gram.count)
    block = MomentFactor.of(moments[None]) if feedback and not scheme.format.is_float else None
    root = block.inverse_root() if block and not (gram.drift is None and gram.output_drift is None) else None

    def solve(rows: slice) -> tuple[Grid, np.ndarray]:
        wanted = np.divide(matrix[rows], factors, order="C")
        if root is not None:
            missing = 0 if gram.drift is None else matrix[rows] @ gram.drift.T
            missing += 0 if gram.output_drift is None else gram.output_drift.T[rows]
            wanted += _DRIFT_SHARE * (missing * factors) @ root.T @ root
        grid = clipped_grid(wanted, np.diag(moments), scheme) if clipping else scheme.fit(wanted)
        return grid, round_with_feedback(wanted, grid, [block]) if block else grid.quantize(wanted)

    if scheme.granularity == "tensor":
        return solve(slice(None))
    size = -(-len(matrix) // (2 * -(-len(matrix) // (2 * _ROWS_AT_ONCE))))
    grids, codes = zip(*parallel_map(solve, [slice(at, at + size) for at in range(0, len(matrix), size)]), strict=True)
    scale, zero_point = (np.concatenate([getattr(grid, part) for grid in grids]) for part in ("scale", "zero_point"))
    return Grid(scheme, scale, zero_point), np.concatenate(codes)
