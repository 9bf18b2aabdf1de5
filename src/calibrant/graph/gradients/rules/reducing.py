"""Gradients of reductions, Softmax and normalizations."""

import math

import numpy as np

from calibrant.graph.gradients.rules.step import BackwardStep, Rule


def _reduced_axes(step: BackwardStep) -> tuple[int, ...]:
    rank = step.input(0).ndim
    if step.op.kind.startswith("Global"):
        return tuple(range(1, rank - 1) if step.op.channels_last else range(2, rank))
    axes = step.input(1).ravel().tolist() if step.has_input(1) else step.attribute("axes")
    if not axes and not step.attribute("noop_with_empty_axes"):
        return tuple(range(rank))
    return tuple(axis % rank for axis in axes or ())


def _reduce(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    x = step.input(0)
    axes = _reduced_axes(step)
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    gradient = step.gradient.reshape(kept_shape)
    y = step.output.reshape(kept_shape)
    match step.op.kind:
        case "ReduceSum":
            return np.broadcast_to(gradient, x.shape)
        case "ReduceMean" | "GlobalAveragePool":
            return np.broadcast_to(gradient / math.prod(x.shape[axis] for axis in axes), x.shape)
        case "ReduceSumSquare":
            return 2 * gradient * x
        case "ReduceL2":
            return gradient / y * x
        case _:  # a maximum or a minimum, which values that tie share
            is_extreme = x == y
            return gradient * is_extreme / is_extreme.sum(axes, keepdims=True, dtype=np.float32)


def _softmax(step: BackwardStep, index: int) -> np.ndarray:
    weighted = step.gradient * step.output
    weighted -= step.output * weighted.sum(step.attribute("axis", -1), keepdims=True)
    return weighted


def _log_softmax(step: BackwardStep, index: int) -> np.ndarray:
    return step.gradient - np.exp(step.output) * step.gradient.sum(step.attribute("axis", -1), keepdims=True)


def _through_normalization(
    x: np.ndarray, gradient: np.ndarray, axes: tuple[int, ...], epsilon: float, centres: bool
) -> np.ndarray:
    """For y = (x - mean) / sqrt(variance + epsilon). The gradient loses its parts along y and along a constant."""
    if centres:
        x = x - x.mean(axes, keepdims=True)
        gradient = gradient - gradient.mean(axes, keepdims=True)
    variance = np.mean(x * x, axes, keepdims=True) + np.float32(epsilon)
    along_x = np.mean(gradient * x, axes, keepdims=True) / variance
    return (gradient - x * along_x) / np.sqrt(variance)


def _layer_normalization(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    x = step.input(0)
    axes = tuple(range(step.attribute("axis", -1) % x.ndim, x.ndim))
    centres = step.op.kind == "LayerNormalization"
    return _through_normalization(x, step.gradient * step.input(1), axes, step.attribute("epsilon", 1e-5), centres)


def _skip_layer_normalization(step: BackwardStep, index: int) -> np.ndarray | None:
    """It normalizes the sum of its first two inputs, and may give that sum as its fourth output."""
    if index > 1:
        return None
    centres = step.op.kind == "com.microsoft.SkipLayerNormalization"
    total = step.input(0) + step.input(1)
    bias_index = 4 if centres else 3
    if step.has_input(bias_index):
        total += step.input(bias_index)
    epsilon = step.attribute("epsilon", 1e-12)
    gradient = _through_normalization(total, step.gradient * step.input(2), (-1,), epsilon, centres)
    if len(step.output_gradients) > 3 and step.output_gradients[3] is not None:
        gradient += step.output_gradients[3]
    return gradient if step.input(index).shape == gradient.shape else None


def _per_channel(values: np.ndarray, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - 2))


def _group_normalization(step: BackwardStep, index: int) -> np.ndarray | None:
    """InstanceNormalization has a group for each channel."""
    if index != 0:
        return None
    x = step.input(0)
    scale = step.input(1)
    gradient = step.gradient * _per_channel(np.repeat(scale, x.shape[1] // len(scale)), x.ndim)
    grouped = (len(x), step.attribute("num_groups", x.shape[1]), -1)
    epsilon = step.attribute("epsilon", 1e-5)
    return _through_normalization(x.reshape(grouped), gradient.reshape(grouped), (2,), epsilon, True).reshape(x.shape)


def _batch_normalization(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    factors = step.input(1) / np.sqrt(step.input(4) + np.float32(step.attribute("epsilon", 1e-5)))
    return step.gradient * _per_channel(factors, step.gradient.ndim)


_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare")

RULES: dict[str, Rule] = {
    **dict.fromkeys((*_REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool"), _reduce),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _layer_normalization,
    "SimplifiedLayerNormalization": _layer_normalization,
    "com.microsoft.SkipLayerNormalization": _skip_layer_normalization,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_normalization,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _group_normalization,
    "BatchNormalization": _batch_normalization,
}
