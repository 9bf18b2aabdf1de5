"""A tensor as a layer sees it: a list of rows, each of which gives one row of output."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.core.stats import kernels


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution, as ONNX's Conv gives it.

    Args:
        kernel: The number of taps along each spatial axis.
        strides: The step between two outputs along each.
        dilations: The step between two taps along each.
        pads: The padding before each axis and then after each, or "SAME_UPPER" or "SAME_LOWER".
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | str

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """The spatial size of the output, for an input of this spatial size."""
        lengths = []
        for axis, length in enumerate(size):
            before, after = self.padding(size, axis)
            room = before + length + after - self._span(axis)
            lengths.append(max(room // self.strides[axis] + 1, 0))
        return tuple(lengths)

    def padding(self, size: tuple[int, ...], axis: int) -> tuple[int, int]:
        """The padding before and after one spatial axis, for an input of this spatial size."""
        if not isinstance(self.pads, str):
            return self.pads[axis], self.pads[axis + len(size)]
        outputs = math.ceil(size[axis] / self.strides[axis])
        total = max((outputs - 1) * self.strides[axis] + self._span(axis) - size[axis], 0)
        smaller_half = total // 2
        if self.pads == "SAME_LOWER":
            return total - smaller_half, smaller_half
        return smaller_half, total - smaller_half

    def tap_positions(self, size: tuple[int, ...], outputs: list[np.ndarray]) -> np.ndarray:
        """Where in a flattened channel each tap of some outputs lies, as (outputs, taps); -1 stands for padding.

        Args:
            size: The spatial size of the input.
            outputs: For each spatial axis, the outputs' indices along it.
        """
        taps = np.indices(self.kernel).reshape(len(size), -1)
        indices = []
        for axis in range(len(size)):
            before, _ = self.padding(size, axis)
            first_tap = outputs[axis] * self.strides[axis] - before
            indices.append(first_tap[:, None] + taps[axis] * self.dilations[axis])
        within_axes = [(index >= 0) & (index < length) for index, length in zip(indices, size, strict=True)]
        return np.where(np.all(within_axes, axis=0), np.ravel_multi_index(indices, size, mode="clip"), -1)

    def _span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1


@dataclass(frozen=True)
class View:
    """One way to cut a tensor into rows.

    Args:
        tensor: The tensor's name.
        axis: Its channel axis, 1 or -1. Without a window, a row is the channels at one position.
        window: If given, a row is the patch that a convolution multiplies for one output.
    """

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
        """How many rows the array has."""
        if self.window is None:
            return array.size // array.shape[self.axis]
        size = np.moveaxis(array, self.axis, 1).shape[2:]
        return len(array) * math.prod(self.window.output_size(size))

    def rows(self, array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The array's rows with these numbers. A patch lists all taps of its first channel, then of the next."""
        if self.window is not None and self.axis != 1:
            channels_first = np.ascontiguousarray(np.moveaxis(array, self.axis, 1))
            return View(self.tensor, 1, self.window).rows(channels_first, numbers)
        cube = self.by_channel(array)
        if self.window is None:
            before, after = np.divmod(numbers, cube.shape[2])
            return cube[before, :, after]
        size = array.shape[2:]
        samples, *outputs = np.unravel_index(numbers, (len(array), *self.window.output_size(size)))
        return kernels.patches(cube, np.ascontiguousarray(samples), self.window.tap_positions(size, outputs))
