"""Ranking, in two forms: a score for each sample, by which samples are sorted; or the best items for each sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Sampling, Statistic, ratio
from calibrant.evaluate.tasks.labels import LabelMismatch, class_indices, numbers
from calibrant.evaluate.tasks.signature import Signature
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_MOST_PAIRS = 200_000  # beyond this, each sample is paired with only some of the others
_TOP = 10  # items that are taken where the model scores all of them


@dataclass(frozen=True, eq=False)
class ScoreRanking(Task):
    """As a cross-encoder's. Both measures are the share of pairs of samples that are in the right order.

    That is (1 + Kendall's tau) / 2, and for labels of 0 and 1 the area under the ROC curve.
    """

    name = "ranking"
    noticeable_below = 0.95
    collapsed_below = 0.75  # a shuffle keeps half

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[list[float]]:
        scores = np.stack([want[self.outputs[0]].ravel(), got[self.outputs[0]].ravel()], axis=1)
        return scores[: len(samples)].tolist()

    def agreement(self, records: Sequence[list[float]], sampling: Sampling) -> Agreement:
        before, after = np.array(records).T
        return Agreement("pairs kept in order", sampling.score(concordance(before, after)))

    def metric(self, records: Sequence[list[float]], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        relevance = np.concatenate([numbers(sample, 1) for sample in samples])
        if np.ptp(relevance) == 0:
            raise LabelMismatch("all samples have the same one, so they give no order")
        before, after = np.array(records).T
        return Metric("pairwise accuracy", concordance(relevance, before), concordance(relevance, after), chance=0.5)

    def changes(self, records: Sequence[list[float]]) -> list[Change]:
        scores = np.array(records)
        places = np.argsort(np.argsort(-scores, axis=0, kind="stable"), axis=0) + 1
        return [
            Change(float(abs(old - new)), f"place {old} (score {before:.4g}) -> place {new} (score {after:.4g})")
            for (old, new), (before, after) in zip(places, scores, strict=True)
        ]


def concordance(truth: np.ndarray, scores: np.ndarray) -> Statistic:
    """Of the pairs that differ in truth, the share that the scores put in that order. A tie counts as half."""
    count = len(truth)
    distances = np.arange(1, count)
    if count * len(distances) > _MOST_PAIRS:
        distances = np.random.default_rng(0).choice(distances, max(_MOST_PAIRS // count, 1), replace=False)
    first = np.repeat(np.arange(count), len(distances))
    second = (first + np.tile(distances, count)) % count
    order = np.nan_to_num(np.sign(truth[first] - truth[second]))
    kept = np.nan_to_num((1 + order * np.sign(scores[first] - scores[second])) / 2)
    share = ratio(kept * np.abs(order), np.abs(order))
    return lambda counts: share(counts[first] * counts[second])


@dataclass(frozen=True, eq=False)
class ItemRanking(Task):
    """As a retriever's or a recommender's. Which items come back counts, and not their order."""

    name = "ranking"
    noticeable_below = 0.8

    def compare(
        self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(self._items(want), self._items(got), strict=True))[: len(samples)]

    def agreement(self, records: Sequence[tuple[np.ndarray, np.ndarray]], sampling: Sampling) -> Agreement:
        kept = [np.isin(before, after).sum() for before, after in records]
        totals = [len(before) for before, _ in records]
        return Agreement(f"top-{totals[0]} items kept", sampling.share(kept, totals))

    def metric(
        self, records: Sequence[tuple[np.ndarray, np.ndarray]], samples: Sequence[Sample], sampling: Sampling
    ) -> Metric:
        items = class_indices(samples, None, ())
        return Metric(
            f"top-{len(records[0][0])} accuracy",
            ratio([item in before for item, (before, _) in zip(items, records, strict=True)]),
            ratio([item in after for item, (_, after) in zip(items, records, strict=True)]),
            trials=len(records),
            chance=0.0,
        )

    def changes(self, records: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Change]:
        lost = [(int(np.isin(before, after, invert=True).sum()), len(before)) for before, after in records]
        return [Change(count / total, f"{count} of {total} items lost") for count, total in lost]

    def _items(self, outputs: Outputs) -> np.ndarray:
        array = outputs[self.outputs[0]]
        array = array.reshape(len(array), -1)
        if array.dtype.kind != "f":
            return array
        count = min(_TOP, math.ceil(array.shape[1] / 4))
        return np.argsort(-array, axis=1, kind="stable")[:, :count].copy()


def find(signature: Signature, named: bool) -> Task | None:
    vectors = [output for output in signature.per_sample if len(output.shape) <= 2 and output.example.size]
    for output in vectors:
        if output.is_integer and output.example[0].size > 1 and (named or output.producer == "TopK"):
            return ItemRanking((output.name,))
    floats = [output for output in vectors if output.is_float and not output.selected]
    single = [output for output in floats if output.example[0].size == 1]
    if single and (named or (len(signature.outputs) == 1 and _reads_pairs(signature.feed))):
        return ScoreRanking((single[0].name,))
    return ItemRanking((floats[0].name,)) if floats and named else None


def _reads_pairs(feed: Feed) -> bool:
    """Whether each sample is two texts, such as a query and a passage."""
    return "token_type_ids" in feed and bool(feed["token_type_ids"].any())
