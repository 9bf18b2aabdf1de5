"""Gradients of the operators that rearrange, select or repeat values."""

import numpy as np

from calibrant.graph.gradients.rules.step import BackwardStep, Rule, summed_to


def _reshape(step: BackwardStep, index: int) -> np.ndarray | None:
    return step.gradient.reshape(step.input(0).shape) if index == 0 else None


def _transpose(step: BackwardStep, index: int) -> np.ndarray:
    order = step.attribute("perm")
    return step.gradient.transpose(np.argsort(order)) if order else step.gradient.T


def _expand(step: BackwardStep, index: int) -> np.ndarray | None:
    return summed_to(step.input(0).shape, step.gradient) if index == 0 else None


def _concat(step: BackwardStep, index: int) -> np.ndarray:
    axis = step.attribute("axis")
    sizes = [step.input(part).shape[axis] for part in range(index + 1)]
    return step.gradient.take(range(sum(sizes[:-1]), sum(sizes)), axis)


def _split(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    parts = [
        np.zeros(step.values[name].shape, np.float32) if gradient is None else gradient
        for name, gradient in zip(step.op.outputs, step.output_gradients, strict=True)
    ]
    join = np.stack if step.op.kind == "litert.UNPACK" else np.concatenate
    return join(parts, step.attribute("axis", 0))


def _pack(step: BackwardStep, index: int) -> np.ndarray:
    return step.gradient.take(index, step.attribute("axis"))


def _slice(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    gradient = np.zeros(step.input(0).shape, np.float32)
    starts = step.input(1).tolist()
    axes = step.input(3).tolist() if step.has_input(3) else range(len(starts))
    strides = step.input(4).tolist() if step.has_input(4) else [1] * len(starts)
    region = [slice(None)] * gradient.ndim
    for axis, start, end, stride in zip(axes, starts, step.input(2).tolist(), strides, strict=True):
        region[axis] = slice(start, end, stride)
    gradient[tuple(region)] = step.gradient.reshape(gradient[tuple(region)].shape)  # LiteRT's may drop axes
    return gradient


def _gather(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    shape = step.input(0).shape
    axis = step.attribute("axis", 0) % len(shape)
    positions = step.input(1).ravel()
    flattened = step.gradient.reshape(*shape[:axis], len(positions), *shape[axis + 1 :])
    return _scattered(flattened, positions % shape[axis], axis, shape[axis])


def _pad(step: BackwardStep, index: int) -> np.ndarray | None:
    """The few values that reflecting or repeating the edge uses twice count once."""
    if index != 0:
        return None
    shape = step.input(0).shape
    axes = step.input(3).tolist() if step.has_input(3) else range(len(shape))
    gradient = step.gradient
    for axis, before in zip(axes, step.input(1).tolist(), strict=False):
        positions = np.arange(shape[axis]) + before
        gradient = gradient.take(positions, axis, mode="clip")
    return gradient


def _resize(step: BackwardStep, index: int) -> np.ndarray | None:
    """Any mode is taken for the nearest neighbour."""
    if index != 0:
        return None
    gradient = step.gradient
    for axis, size in enumerate(step.input(0).shape):
        resized = gradient.shape[axis]
        if resized != size:
            gradient = _scattered(gradient, np.arange(resized) * size // resized, axis, size)
    return gradient


def _depth_to_space(step: BackwardStep, index: int) -> np.ndarray:
    count, channels, height, width = step.input(0).shape
    block = step.attribute("blocksize")
    blocks = step.gradient.reshape(count, -1, height, block, width, block)
    order = (0, 1, 3, 5, 2, 4) if step.attribute("mode", "DCR") == "CRD" else (0, 3, 5, 1, 2, 4)
    return blocks.transpose(order).reshape(count, channels, height, width)


def _scattered(gradient: np.ndarray, positions: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Each slice along `axis`, added at its position in an axis of this size."""
    slices = np.moveaxis(gradient, axis, 0)
    total = np.zeros((size, *slices.shape[1:]), np.float32)
    np.add.at(total, positions, slices)
    return np.moveaxis(total, 0, axis)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
    "litert.PACK": _pack,
    "litert.UNPACK": _split,
}
