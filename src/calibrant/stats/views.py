"""A tensor as a layer sees it: a list of rows, each of which gives one row of output."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.stats import kernels


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution. `pads` is ONNX's list, or its name for padding that keeps the size."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | str

    def placement(self, size: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """For an input of this spatial size: the output's size, and the padding before each axis."""
        outputs, before = [], []
        for axis, (length, stride) in enumerate(zip(size, self.strides, strict=True)):
            span = (self.kernel[axis] - 1) * self.dilations[axis] + 1
            if isinstance(self.pads, str):
                padding = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
                before.append((padding + (self.pads == "SAME_LOWER")) // 2)
            else:
                padding = self.pads[axis] + self.pads[axis + len(size)]
                before.append(self.pads[axis])
            outputs.append(max((length + padding - span) // stride + 1, 0))
        return outputs, before


@dataclass(frozen=True)
class View:
    """The rows of `tensor` along its channel axis (1 or -1), or the patches that a window cuts from it."""

    tensor: str
    axis: int
    window: Window | None = None

    def by_channel(self, array: np.ndarray) -> np.ndarray:
        """The array reshaped to (before, channels, after)."""
        axis = self.axis % array.ndim
        cube = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
        cube.flags.writeable = False  # one compiled signature serves read-only and writable arrays
        return cube

    def row_count(self, array: np.ndarray) -> int:
        if self.window is None:
            return array.size // array.shape[self.axis]
        return len(array) * math.prod(self.window.placement(array.shape[2:])[0])

    def rows(self, array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The rows with these numbers. A patch lists all taps of its first channel, then of the next."""
        cube = self.by_channel(array)
        if self.window is None:
            before, after = np.divmod(numbers, cube.shape[2])
            return cube[before, :, after]
        size = array.shape[2:]
        outputs, padding = self.window.placement(size)
        sample, *corner = np.unravel_index(numbers, (len(array), *outputs))
        taps = np.indices(self.window.kernel).reshape(len(size), -1)
        at = [
            corner[axis][:, None] * self.window.strides[axis] - padding[axis] + taps[axis] * self.window.dilations[axis]
            for axis in range(len(size))
        ]
        inside = np.all([(index >= 0) & (index < length) for index, length in zip(at, size, strict=True)], axis=0)
        return kernels.patches(
            cube, np.ascontiguousarray(sample), np.where(inside, np.ravel_multi_index(at, size, mode="clip"), -1)
        )
