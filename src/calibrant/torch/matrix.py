"""Sees any tensor as a matrix whose rows, or blocks of rows, share a scale, and finds the grid for it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from calibrant.core.calibrators import Calibrator, MinMax, ranges_of_groups
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.stats import as_float32
from calibrant.errors import CalibrantError


def matrix_scheme(scheme: Scheme) -> Scheme:
    """The scheme as it applies to the matrix: channels are its rows, and blocks are cut along them."""
    return replace(scheme, axis=1 if scheme.granularity == "block" else 0)


def row_axis(tensor: torch.Tensor, scheme: Scheme) -> int:
    """The tensor's axis that becomes the rows. All others become the columns, so small kernels get no tiny blocks."""
    if scheme.granularity == "tensor" or tensor.ndim < 2:
        return 0
    if not -tensor.ndim <= scheme.axis < tensor.ndim:
        raise CalibrantError(f"A tensor of shape {tuple(tensor.shape)} has no axis {scheme.axis}. Choose another.")
    axis = scheme.axis % tensor.ndim
    if scheme.granularity == "channel":
        return axis
    return 1 if axis == 0 else 0


def as_matrix(name: str, tensor: torch.Tensor, scheme: Scheme) -> np.ndarray:
    values = as_float32(tensor)
    if not np.isfinite(values).all():
        raise CalibrantError(f"{name} holds NaN or infinity, so it has no range. Repair it, or filter it out.")
    if values.ndim < 2:
        return values.reshape(1, -1)
    axis = row_axis(tensor, scheme)
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def as_tensor(matrix: np.ndarray, like: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The inverse of `as_matrix`."""
    values = torch.from_numpy(matrix).to(like)
    if like.ndim < 2:
        return values.reshape(like.shape)
    axis = row_axis(like, scheme)
    return values.reshape(like.movedim(axis, 0).shape).movedim(0, axis)


def calibrated_grid(name: str, matrix: np.ndarray, calibrator: Calibrator, scheme: Scheme) -> Grid:
    """The grid with the calibrator's range for each group of values that shares a scale."""
    scheme = matrix_scheme(scheme)
    if type(calibrator) is MinMax:
        return scheme.fit(matrix)
    if scheme.granularity == "tensor":
        low, high = ranges_of_groups(calibrator, matrix.reshape(1, -1), scheme, name)
        return scheme.grid(low[0], high[0])
    if scheme.granularity == "channel":
        return scheme.grid(*ranges_of_groups(calibrator, matrix, scheme, name))

    # Each row's last block may be shorter than the others.
    rows, columns = matrix.shape
    whole, rest = np.hsplit(matrix, [columns - columns % scheme.block_size])
    lows = []
    highs = []
    for part, length in ((whole, scheme.block_size), (rest, rest.shape[1])):
        if part.size:
            low, high = ranges_of_groups(calibrator, part.reshape(-1, length), scheme, name)
            lows.append(low.reshape(rows, -1))
            highs.append(high.reshape(rows, -1))
    return scheme.grid(np.hstack(lows), np.hstack(highs))
