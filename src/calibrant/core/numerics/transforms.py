"""Changes of a tensor's channels that a neighbouring weight can undo, so that the model computes the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class ChannelTransform:
    """`x' = (x - shift) * gain`, with one float32 value of each for every channel. Gains are positive.

    For a layer `y = W x + b`, with W as a matrix of (outputs, inputs):

        reading x' instead of x    W' = W / gain          b' = b + W shift
        writing y' instead of y    W' = gain * W          b' = (b - shift) * gain
    """

    gain: np.ndarray
    shift: np.ndarray | None = None

    def apply(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        """The transformed values of a tensor whose channels lie along `axis`."""
        channels_last = np.moveaxis(values, axis, -1)
        if self.shift is not None:
            channels_last = channels_last - self.shift
        return np.moveaxis(channels_last * self.gain, -1, axis)

    def repeated(self, taps: int) -> ChannelTransform:
        """The same transform for a convolution's patches, in which each channel has `taps` neighbouring columns."""
        shift = None if self.shift is None else np.repeat(self.shift, taps)
        return ChannelTransform(np.repeat(self.gain, taps), shift)

    def with_trailing_axes(self, count: int) -> ChannelTransform:
        """The same transform, shaped to broadcast against a tensor with `count` axes after its channels."""
        shape = (-1,) + (1,) * count
        shift = None if self.shift is None else self.shift.reshape(shape)
        return ChannelTransform(self.gain.reshape(shape), shift)

    def fold_into_consumer(
        self, matrix: np.ndarray, bias: np.ndarray | None, groups: int = 1
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The matrix and bias of a layer that reads the transformed tensor and gives its old output.

        A grouped convolution's matrix has the columns of one group; the transform has those of all.
        """
        by_group = matrix.reshape(groups, -1, matrix.shape[1])
        if self.shift is not None:
            response = (by_group @ self.shift.reshape(groups, -1, 1)).ravel()
            bias = response if bias is None else response + bias
        folded = by_group / self.gain.reshape(groups, 1, -1)
        return folded.reshape(matrix.shape), bias

    def fold_into_producer(self, matrix: np.ndarray, bias: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The matrix and bias of a layer whose output is the transformed tensor."""
        if bias is None and self.shift is not None:
            bias = np.zeros_like(self.shift)
        return matrix * self.gain[:, None], None if bias is None else self.apply(bias)
