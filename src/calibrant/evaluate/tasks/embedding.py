"""Embeddings: a vector for each sample, which is used to find similar ones.

The agreement is the share of each sample's nearest neighbours, among the samples, that stay so. It is at most the mean
cosine between the two models' vectors, since an index that one model built must serve the other. With class labels the
metric is the accuracy of taking the nearest neighbour's class.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Sampling, lowest, ratio
from calibrant.evaluate.tasks.labels import LabelMismatch, class_of
from calibrant.evaluate.tasks.pooling import Pooling
from calibrant.evaluate.tasks.signature import Signature, real_tokens
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_MOST_NEIGHBOURS = 10
_SAMPLES_PER_NEIGHBOUR = 4  # with more neighbours than a quarter of the samples, chance alone would keep many
_ROWS_AT_ONCE = 512  # of the table of similarities
_NARROWEST = 8  # a shorter vector is no embedding

Pair = tuple[np.ndarray, np.ndarray]
"""One sample's vector from the float model and from the quantized one, each of length 1, or 0 if it is not finite."""


@dataclass(frozen=True, eq=False)
class Embedding(Task):
    name = "embedding"
    # The last of the neighbours is a close call even for a good model.
    noticeable_below = 0.75
    overrules_sqnr = False  # only the pooled vector is judged, and the user may pool otherwise

    pooling: Pooling = field(default_factory=Pooling)

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Pair]:
        return list(zip(self.vectors(want, feed, samples), self.vectors(got, feed, samples), strict=True))

    def agreement(self, records: Sequence[Pair], sampling: Sampling) -> Agreement:
        before, after = _stacked(records)
        answered = before.any(axis=1)
        if not answered.any():
            return Agreement("cosine", None)
        cosine = sampling.loss((1 - cosines(before, after)) * answered, answered).mapped(lambda lost: max(1 - lost, 0))
        count = neighbour_count(len(records))
        if not count:
            return Agreement("cosine", cosine)
        kept = sampling.share(_neighbours_kept(before, after, count) * answered, count * answered)
        assert kept
        note = f"of the {count} nearest; mean cosine {cosine.value:.5f}"
        return Agreement("nearest neighbours kept", lowest([kept, cosine]), note)

    def metric(self, records: Sequence[Pair], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        labels = np.array([str(class_of(sample)) for sample in samples])
        if len(set(labels)) in (1, len(labels)):
            raise LabelMismatch("nearest neighbours need several classes, and samples that share one")
        correct = [labels[_neighbours(vectors, 1)[:, 0]] == labels for vectors in _stacked(records)]
        return Metric("nearest-neighbour accuracy", ratio(correct[0]), ratio(correct[1]), trials=len(records))

    def changes(self, records: Sequence[Pair]) -> list[Change]:
        return [Change(float(1 - cosine), f"cosine {cosine:.5f}") for cosine in cosines(*_stacked(records))]

    def vectors(self, outputs: Outputs, feed: Feed, samples: Sequence[Sample]) -> np.ndarray:
        """One for each sample."""
        array = outputs[self.outputs[0]].astype(np.float32)
        if array.ndim == 3:
            is_real = real_tokens(feed, array.shape[:2])[: len(samples)]
            prefix_tokens = np.array([sample.prefix_tokens for sample in samples])
            array = self.pooling.pooled(array[: len(samples)], is_real, prefix_tokens)
        return unit_vectors(array[: len(samples)])


def unit_vectors(array: np.ndarray) -> np.ndarray:
    """Each row at length 1, or 0 if it is not finite."""
    vectors = array.astype(np.float32).reshape(len(array), -1)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, lengths, out=np.zeros_like(vectors), where=np.isfinite(lengths) & (lengths > 0))


def neighbour_count(candidates: int) -> int:
    return min(candidates // _SAMPLES_PER_NEIGHBOUR, _MOST_NEIGHBOURS)


def _stacked(records: Sequence[Pair]) -> Pair:
    return np.array([before for before, _ in records]), np.array([after for _, after in records])


def cosines(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Of rows of length 1. Rounding would leave that of equal ones a little below 1."""
    products = np.clip(np.sum(before * after, axis=1, dtype=np.float64), 0, 1)
    return np.where((before == after).all(axis=1), 1.0, products)


def _neighbours_kept(before: np.ndarray, after: np.ndarray, count: int) -> np.ndarray:
    """How many of each sample's nearest are still so. Copies of a vector stand for each other."""
    _, vector_of = np.unique(before, axis=0, return_inverse=True)
    old, new = (vector_of.ravel()[_neighbours(vectors, count)] for vectors in (before, after))
    return (old[:, :, None] == new[:, None, :]).any(axis=2).sum(axis=1)


def _neighbours(vectors: np.ndarray, count: int) -> np.ndarray:
    """The indices of each vector's nearest others, by cosine."""
    found = []
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        similarities = vectors[start : start + _ROWS_AT_ONCE] @ vectors.T
        np.fill_diagonal(similarities[:, start:], -np.inf)
        found.append(np.argpartition(-similarities, count - 1, axis=1)[:, :count])
    return np.concatenate(found)


def find(signature: Signature, named: bool) -> Embedding | None:
    floats = [output for output in signature.per_sample if output.is_float and not output.selected]
    vectors = [output for output in floats if len(output.shape) == 2 and output.shape[1] > 1]
    sequences = [output for output in floats if len(output.shape) == 3]
    likely = [output for output in vectors if output.is_named("embed") or output.producer == "LpNormalization"]
    likely += [output for output in sequences if output.is_named("last_hidden_state|token_embeddings")]
    likely += [output for output in vectors if output.is_named("pool|feature")]
    if named:
        likely = likely or vectors or sequences
    elif any(output.holds_scores for output in signature.outputs):
        return None
    else:
        likely = [output for output in likely if output.shape[-1] >= _NARROWEST]
    return Embedding((likely[0].name,), signature.pooling) if likely else None
