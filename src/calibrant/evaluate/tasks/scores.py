"""Reads logits and probabilities, for the tasks that choose among classes."""

import numpy as np

NO_CLASS = -1  # the choice among scores that hold NaN
_LARGEST = 1e30


def are_probabilities(scores: np.ndarray, axis: int = -1) -> bool:
    """Whether the scores along an axis are shares of a whole."""
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis, dtype=np.float64), 1, atol=1e-2))


def in_unit_range(scores: np.ndarray) -> bool:
    """With a little room, since a runtime's sigmoid is an approximation."""
    return bool(np.all((scores >= -1e-3) & (scores <= 1 + 1e-3)))


def log_probabilities(scores: np.ndarray, from_probabilities: bool) -> np.ndarray:
    """The log-softmax along the last axis. It is finite whatever the scores hold."""
    values = scores.astype(np.float32)
    if not (values.min(initial=0) >= -_LARGEST and values.max(initial=0) <= _LARGEST):
        values = np.clip(np.nan_to_num(values, copy=False), -_LARGEST, _LARGEST)
    if from_probabilities:
        values = np.log(np.maximum(values, 1e-12))
    values -= values.max(axis=-1, keepdims=True, initial=-np.inf)
    values -= np.log(np.exp(values).sum(axis=-1, keepdims=True))
    return values


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits.astype(np.float32))


def chosen_classes(scores: np.ndarray, axis: int, threshold: float = 0.0) -> np.ndarray:
    """The class with the highest score. A single score chooses class 1 if it is above the threshold, and else 0."""
    best = scores.max(axis)
    classes = (best > threshold).astype(int) if scores.shape[axis] == 1 else scores.argmax(axis)
    return np.where(np.isnan(best), NO_CLASS, classes)
