"""Rounds a weight below 8 bits, given the full second moments of its input.

First the weight is moved so as to undo some of the error that earlier layers left. If the layer reads X where the float
model has X + E, and its output is added to a tensor that lacks R, the least-squares answer is

    W' = W + (W E'X + R'X) (X'X)^-1

as in Arai and Ichikawa 2025, "Quantization Error Propagation", with R added. Then come the clipping search and GPTQ.
"""

import math

import numpy as np

from calibrant.algorithms.gptq import MomentFactor, damped, round_with_feedback
from calibrant.algorithms.weight_clipping import clipped_grid
from calibrant.numerics import Grid, Scheme
from calibrant.parallel import parallel_map
from calibrant.stats import GramStats

_DRIFT_SHARE = 0.5  # of that move; all of it fits the calibration text too closely
_ROWS_AT_ONCE = 512  # of the weight, on one thread; more take more memory


def round_low_bit(
    matrix: np.ndarray,
    gram: GramStats,
    scheme: Scheme,
    gain: np.ndarray | None = None,
    *,
    clipping: bool = True,
    feedback: bool = True,
) -> tuple[Grid, np.ndarray]:
    """A grid and codes for `matrix / gain`, for a layer whose input is multiplied by `gain`.

    `feedback` stands for GPTQ and the move before it, and needs an integer format.
    """
    gains = np.ones(matrix.shape[1], np.float32) if gain is None else gain
    moments = damped(gram.gram * np.outer(gains, gains), gram.count)
    factor = MomentFactor.of(moments[None]) if feedback else None
    has_drift = gram.drift is not None or gram.output_drift is not None
    inverse_root = factor.inverse_root() if factor and has_drift else None

    def round_rows(rows: slice) -> tuple[Grid, np.ndarray]:
        wanted = np.divide(matrix[rows], gains, order="C")
        if inverse_root is not None:
            wanted += _DRIFT_SHARE * (_missing_output(matrix, gram, rows) * gains) @ inverse_root.T @ inverse_root
        grid = clipped_grid(wanted, np.diag(moments), scheme) if clipping else scheme.fit(wanted)
        if factor is None:
            return grid, grid.quantize(wanted)
        return grid, round_with_feedback(wanted, grid, [factor])

    if scheme.granularity == "tensor":
        return round_rows(slice(None))
    grids, codes = zip(*parallel_map(round_rows, _even_parts(len(matrix))), strict=True)
    scale = np.concatenate([grid.scale for grid in grids])
    zero_point = np.concatenate([grid.zero_point for grid in grids])
    return Grid(scheme, scale, zero_point), np.concatenate(codes)


def _missing_output(matrix: np.ndarray, gram: GramStats, rows: slice) -> np.ndarray:
    """W E'X + R'X, for some rows of W."""
    missing = np.zeros(matrix[rows].shape, np.float32)
    if gram.drift is not None:
        missing += matrix[rows] @ gram.drift.T
    if gram.output_drift is not None:
        missing += gram.output_drift.T[rows]
    return missing


def _even_parts(count: int) -> list[slice]:
    """An even number of equal parts, so that two cores finish together."""
    part_count = 2 * math.ceil(count / (2 * _ROWS_AT_ONCE))
    size = math.ceil(count / part_count)
    return [slice(start, start + size) for start in range(0, count, size)]
