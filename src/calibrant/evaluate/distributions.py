"""Figures for an output that holds logits or probabilities: top-1 agreement and KL divergence."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from calibrant.data import Feed
from calibrant.data.spec import batch_rows
from calibrant.evaluate.intervals import Estimate, Sampling
from calibrant.evaluate.metrics import OutputComparison
from calibrant.evaluate.tasks.language import chunks
from calibrant.evaluate.tasks.scores import are_probabilities, log_probabilities
from calibrant.evaluate.tasks.signature import real_tokens

# What is summed for each sample.
_ROWS, _AGREEING, _DIVERGENCE = range(3)


@dataclass(frozen=True)
class Distributions:
    """The divergence is the mean of the sum of p (log p - log q), where p is the float model's."""

    top1_agreement: float
    divergence: Estimate

    def added_to(self, output: OutputComparison) -> OutputComparison:
        return replace(
            output,
            top1_agreement=self.top1_agreement,
            kl_divergence=self.divergence.value,
            kl_interval=self.divergence.interval,
        )


class DistributionError:
    """Keeps a few sums for each sample, or for each batch where the first axis does not go over the samples."""

    def __init__(self) -> None:
        self._by_batch: list[np.ndarray] = []

    def add(self, want: np.ndarray, got: np.ndarray, feed: Feed, samples: int | None) -> None:
        """Only the first `samples` rows count, if that is given."""
        if set(want.shape[2:]) == {1}:
            want = want.reshape(want.shape[:2])
        classes = want.shape[-1]
        if want.ndim > 3 or classes < 2 or (want.ndim == 1 and batch_rows(feed) > 1):
            return
        counted = np.atleast_1d(real_tokens(feed, want.shape[:-1]) & ~np.isnan(want.max(axis=-1)))
        if samples is not None:
            counted[samples:] = False
        want = want.reshape(-1, classes)
        got = got.reshape(-1, classes)
        rows = np.flatnonzero(counted)
        sample_of = rows // counted[0].size if samples else np.zeros(len(rows), int)
        sums = np.zeros((samples or 1, 3))
        from_probabilities = bool(rows.size) and are_probabilities(want[rows[:1]])
        for part in chunks(len(rows), classes):
            before = log_probabilities(want[rows[part]], from_probabilities)
            after = log_probabilities(got[rows[part]], from_probabilities)
            np.add.at(sums, sample_of[part], _of_rows(before, after))
        self._by_batch.append(sums)

    def result(self, sampling: Sampling) -> Distributions | None:
        """None if no row was counted."""
        sums = np.concatenate(self._by_batch).T if self._by_batch else np.zeros((3, 0))
        if not sums[_ROWS].any():
            return None
        if sums.shape[1] != len(sampling):
            sampling = Sampling(range(sums.shape[1]), range(sums.shape[1]))
        divergence = sampling.loss(np.maximum(sums[_DIVERGENCE], 0), sums[_ROWS])
        return Distributions(float(sums[_AGREEING].sum() / sums[_ROWS].sum()), divergence)


def _of_rows(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The three terms for each row of log probabilities."""
    agreeing = before.argmax(axis=1) == after.argmax(axis=1)
    divergence = np.sum(np.exp(before) * (before - after), axis=1, dtype=np.float64)
    return np.column_stack([np.ones(len(before)), agreeing, divergence])
