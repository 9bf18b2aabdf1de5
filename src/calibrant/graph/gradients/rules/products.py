"""Gradients of matrix products, and of the operators that slide a window over their input."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from calibrant.graph.gradients.rules.step import BackwardStep, Rule, summed_to


def _matmul(step: BackwardStep, index: int) -> np.ndarray:
    """LiteRT's can transpose the last two axes of either factor first."""
    flipped = [step.attribute("transA"), step.attribute("transB")]
    left, right = (step.input(side).swapaxes(-1, -2) if flipped[side] else step.input(side) for side in (0, 1))
    gradient = _product_gradient(left, right, step.gradient, index)
    return gradient.swapaxes(-1, -2) if flipped[index] else gradient


def _product_gradient(left: np.ndarray, right: np.ndarray, gradient: np.ndarray, index: int) -> np.ndarray:
    shape = (left, right)[index].shape
    if right.ndim == 1:
        right = right[:, None]
        gradient = gradient[..., None]
    if left.ndim == 1:
        left = left[None]
        gradient = gradient[..., None, :]
    if index == 0 and right.ndim == 2:  # one product is faster than one for each sample
        return (gradient.reshape(-1, right.shape[1]) @ right.T).reshape(shape)
    if index == 0:
        return summed_to(left.shape, gradient @ right.swapaxes(-1, -2)).reshape(shape)
    return summed_to(right.shape, left.swapaxes(-1, -2) @ gradient).reshape(shape)


def _gemm(step: BackwardStep, index: int) -> np.ndarray:
    if index == 2:
        return summed_to(step.input(2).shape, step.gradient * np.float32(step.attribute("beta", 1.0)))
    gradient = step.gradient.reshape(-1, step.gradient.shape[-1]) * np.float32(step.attribute("alpha", 1.0))
    given = step.input(0)  # LiteRT's may have any shape, and is cut into rows
    if index == 0:
        product = gradient @ (step.input(1) if step.attribute("transB") else step.input(1).T)
        return product.T if step.attribute("transA") else product.reshape(given.shape)
    product = (given if step.attribute("transA") else given.reshape(len(gradient), -1).T) @ gradient
    return product.T if step.attribute("transB") else product


class _Windows:
    """The positions in a large map that each tap of a kernel meets, for all positions in a small one.

    The large map is a convolution's input, or a transposed convolution's output. It is taken with its padding.
    """

    def __init__(
        self, step: BackwardStep, kernel: tuple[int, ...], large: tuple[int, ...], small: tuple[int, ...]
    ) -> None:
        rank = len(kernel)
        self._kernel = kernel
        self._strides = step.attribute("strides", [1] * rank)
        self._dilations = step.attribute("dilations", [1] * rank)
        self._small = small
        auto_pad = step.attribute("auto_pad", "NOTSET")
        self.padded_size = []
        self.interior = [slice(None), slice(None)]
        for axis in range(rank):
            reach = (small[axis] - 1) * self._strides[axis] + (kernel[axis] - 1) * self._dilations[axis] + 1
            missing = max(reach - large[axis], 0)
            if auto_pad == "SAME_UPPER":
                before = missing // 2
            elif auto_pad == "SAME_LOWER":
                before = missing - missing // 2
            else:
                before = step.attribute("pads", [0] * rank)[axis]
            self.padded_size.append(max(reach, before + large[axis]))
            self.interior.append(slice(before, before + large[axis]))

    def blank(self, leading: tuple[int, ...], fill: float = 0) -> np.ndarray:
        return np.full((*leading, *self.padded_size), fill, np.float32)

    def padded(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        padded = self.blank(values.shape[:2], fill)
        padded[tuple(self.interior)] = values
        return padded

    def unpadded(self, padded: np.ndarray) -> np.ndarray:
        return padded[tuple(self.interior)]

    def taps(self) -> Iterator[tuple[slice, ...]]:
        for tap in np.ndindex(*self._kernel):
            region = [slice(None), slice(None)]
            for offset, stride, dilation, size in zip(tap, self._strides, self._dilations, self._small, strict=True):
                region.append(slice(offset * dilation, offset * dilation + (size - 1) * stride + 1, stride))
            yield tuple(region)


def _conv(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    shape = step.input(0).shape
    weight = step.input(1)
    groups = step.attribute("group", 1)
    positions = step.gradient.shape[2:]
    gradient = step.gradient.reshape(shape[0], groups, len(weight) // groups, -1)
    by_tap = np.moveaxis(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), 3, 0)

    windows = _Windows(step, weight.shape[2:], shape[2:], positions)
    total = windows.blank(shape[:2])
    for region, matrices in zip(windows.taps(), by_tap, strict=True):
        transposed = np.ascontiguousarray(matrices.swapaxes(1, 2))
        is_outer_product = transposed.shape[2] == 1  # BLAS is slow at these, and depthwise layers have many
        product = transposed * gradient if is_outer_product else transposed @ gradient
        total[region] += product.reshape(*shape[:2], *positions)
    return windows.unpadded(total)


def _conv_transpose(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    shape = step.input(0).shape
    weight = step.input(1)
    groups = step.attribute("group", 1)
    by_tap = np.moveaxis(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), 3, 0)

    windows = _Windows(step, weight.shape[2:], step.gradient.shape[2:], shape[2:])
    gradient = windows.padded(step.gradient)
    total = np.zeros(shape, np.float32)
    for region, matrices in zip(windows.taps(), by_tap, strict=True):
        met = gradient[region].reshape(shape[0], groups, weight.shape[1], -1)
        total += (np.ascontiguousarray(matrices) @ met).reshape(shape)
    return total


def _pool(step: BackwardStep, index: int) -> np.ndarray:
    x = step.input(0)
    kernel = tuple(step.attribute("kernel_shape"))
    windows = _Windows(step, kernel, x.shape[2:], step.gradient.shape[2:])
    total = windows.blank(x.shape[:2])
    if step.op.kind == "AveragePool":
        for region in windows.taps():
            total[region] += step.gradient / math.prod(kernel)
        return windows.unpadded(total)

    padded = windows.padded(x, -np.inf)
    unclaimed = step.gradient.copy()  # of values that tie, only the first gets it
    for region in windows.taps():
        claimed = unclaimed * (padded[region] == step.output)
        total[region] += claimed
        unclaimed -= claimed
    return windows.unpadded(total)


def _in_either_layout(rule: Rule) -> Rule:
    """The rules for maps are written for channels that come first."""

    def laid_out(step: BackwardStep, index: int) -> np.ndarray | None:
        op = step.op
        if not op.channels_last:
            return rule(step, index)
        if op.input(0) not in step.values or (len(op.inputs) > 1 and op.input(1) not in step.network.constants):
            return None  # only a constant kernel is described in ONNX's layout
        maps = {name: np.moveaxis(step.values[name], -1, 1) for name in (op.inputs[0], op.outputs[0])}
        gradient = rule(BackwardStep(op, step.network, maps, [np.moveaxis(step.gradient, -1, 1)]), index)
        return None if gradient is None else np.moveaxis(gradient, 1, -1)

    return laid_out


RULES: dict[str, Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _in_either_layout(_conv),
    "ConvTranspose": _in_either_layout(_conv_transpose),
    "AveragePool": _in_either_layout(_pool),
    "MaxPool": _in_either_layout(_pool),
}
