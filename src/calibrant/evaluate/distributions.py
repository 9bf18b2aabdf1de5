"""Figures for an output that holds logits or probabilities: top-1 agreement, KL divergence and perplexity."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from calibrant.data import Feed
from calibrant.evaluate.intervals import Estimate, Sampling, ratio
from calibrant.evaluate.metrics import OutputComparison
from calibrant.evaluate.tasks.language import chunks, perplexity
from calibrant.evaluate.tasks.scores import are_probabilities, log_probabilities
from calibrant.evaluate.tasks.signature import batch_rows, real_tokens

# What is summed for each sample. The last two are negative log-likelihoods of the tokens that were scored.
_ROWS, _AGREEING, _DIVERGENCE, _SCORED, _FLOAT_LOSS, _QUANTIZED_LOSS = range(6)


@dataclass(frozen=True)
class Distributions:
    """The divergence is the mean of the sum of p (log p - log q), where p is the float model's."""

    top1_agreement: float
    divergence: Estimate
    float_perplexity: float | None = None
    log_perplexity_rise: Estimate | None = None

    def added_to(self, output: OutputComparison) -> OutputComparison:
        output = replace(
            output,
            top1_agreement=self.top1_agreement,
            kl_divergence=self.divergence.value,
            kl_interval=self.divergence.interval,
        )
        if self.float_perplexity is None or self.log_perplexity_rise is None:
            return output
        start = math.log(self.float_perplexity)
        after = self.log_perplexity_rise.mapped(lambda rise: perplexity(start + rise))
        return replace(
            output,
            float_perplexity=self.float_perplexity,
            quantized_perplexity=after.value,
            perplexity_interval=after.interval,
        )


class DistributionError:
    """Keeps a few sums for each sample, or for each batch where the first axis does not go over the samples."""

    def __init__(self, predicts_tokens: bool) -> None:
        self._predicts_tokens = predicts_tokens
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
        next_tokens = self._next_tokens(feed, counted, classes).ravel()
        want = want.reshape(-1, classes)
        got = got.reshape(-1, classes)
        rows = np.flatnonzero(counted)
        sample_of = rows // counted[0].size if samples else np.zeros(len(rows), int)
        sums = np.zeros((samples or 1, 6))
        from_probabilities = bool(rows.size) and are_probabilities(want[rows[:1]])
        for part in chunks(len(rows), classes):
            before = log_probabilities(want[rows[part]], from_probabilities)
            after = log_probabilities(got[rows[part]], from_probabilities)
            np.add.at(sums, sample_of[part], _of_rows(before, after, next_tokens[rows[part]]))
        self._by_batch.append(sums)

    def result(self, sampling: Sampling) -> Distributions | None:
        """None if no row was counted."""
        sums = np.concatenate(self._by_batch).T if self._by_batch else np.zeros((6, 0))
        if not sums[_ROWS].any():
            return None
        if sums.shape[1] != len(sampling):
            sampling = Sampling(range(sums.shape[1]), range(sums.shape[1]))
        divergence = sampling.loss(np.maximum(sums[_DIVERGENCE], 0), sums[_ROWS])
        found = Distributions(float(sums[_AGREEING].sum() / sums[_ROWS].sum()), divergence)
        if not sums[_SCORED].any():
            return found
        return replace(
            found,
            float_perplexity=perplexity(sums[_FLOAT_LOSS].sum() / sums[_SCORED].sum()),
            log_perplexity_rise=sampling.estimate(ratio(sums[_QUANTIZED_LOSS] - sums[_FLOAT_LOSS], sums[_SCORED])),
        )

    def _next_tokens(self, feed: Feed, counted: np.ndarray, classes: int) -> np.ndarray:
        """The token that each place should predict, or -1."""
        following = np.full(counted.shape, -1)
        if self._predicts_tokens and feed["input_ids"].shape == counted.shape:
            tokens = feed["input_ids"][:, 1:]
            following[:, :-1] = np.where(counted[:, 1:] & (tokens < classes), tokens, -1)
        return following


def _of_rows(before: np.ndarray, after: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The six terms for each row of log probabilities."""
    rows = np.arange(len(tokens))
    is_scored = tokens >= 0
    terms = [
        np.ones(len(rows)),
        before.argmax(axis=1) == after.argmax(axis=1),
        np.sum(np.exp(before) * (before - after), axis=1, dtype=np.float64),
        is_scored,
        -before[rows, tokens] * is_scored,
        -after[rows, tokens] * is_scored,
    ]
    return np.column_stack(terms)
