"""Figures for an output that holds logits or probabilities: top-1 agreement, KL divergence and perplexity."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from calibrant.data import Feed
from calibrant.measure.metrics import OutputComparison
from calibrant.tasks.language import chunks, perplexity
from calibrant.tasks.scores import are_probabilities, log_probabilities
from calibrant.tasks.signature import real_tokens


class DistributionError:
    """Summed over batches. The divergence is the sum of p (log p - log q), where p is the float model's."""

    def __init__(self, predicts_tokens: bool) -> None:
        self._predicts_tokens = predicts_tokens
        self._rows = 0
        self._agreeing = 0
        self._divergence = 0.0
        self._tokens = 0
        self._float_surprise = 0.0
        self._quantized_surprise = 0.0

    def add(self, want: np.ndarray, got: np.ndarray, feed: Feed, samples: int | None) -> None:
        """Only the first `samples` rows count, if that is given."""
        if set(want.shape[2:]) == {1}:
            want = want.reshape(want.shape[:2])
        classes = want.shape[-1]
        if want.ndim > 3 or classes < 2:
            return
        counted = real_tokens(feed, want.shape[:-1]) & ~np.isnan(want.max(axis=-1))
        if samples is not None and want.ndim > 1:
            counted[samples:] = False
        next_tokens = self._next_tokens(feed, counted, classes).ravel()
        want = want.reshape(-1, classes)
        got = got.reshape(-1, classes)
        rows = np.flatnonzero(counted)
        from_probabilities = bool(rows.size) and are_probabilities(want[rows[:1]])
        for part in chunks(len(rows), classes):
            before = log_probabilities(want[rows[part]], from_probabilities)
            after = log_probabilities(got[rows[part]], from_probabilities)
            self._rows += len(before)
            self._agreeing += int(np.sum(before.argmax(axis=1) == after.argmax(axis=1)))
            self._divergence += float(np.sum(np.exp(before) * (before - after), dtype=np.float64))
            tokens = next_tokens[rows[part]]
            scored = np.flatnonzero(tokens >= 0)
            self._tokens += len(scored)
            self._float_surprise -= float(before[scored, tokens[scored]].sum(dtype=np.float64))
            self._quantized_surprise -= float(after[scored, tokens[scored]].sum(dtype=np.float64))

    def added_to(self, output: OutputComparison) -> OutputComparison:
        if self._rows:
            divergence = max(self._divergence / self._rows, 0.0)
            output = replace(output, top1_agreement=self._agreeing / self._rows, kl_divergence=divergence)
        if self._tokens:
            output = replace(
                output,
                float_perplexity=perplexity(self._float_surprise / self._tokens),
                quantized_perplexity=perplexity(self._quantized_surprise / self._tokens),
            )
        return output

    def _next_tokens(self, feed: Feed, counted: np.ndarray, classes: int) -> np.ndarray:
        """The token that each place should predict, or -1."""
        following = np.full(counted.shape, -1)
        if self._predicts_tokens and feed["input_ids"].shape == counted.shape:
            tokens = feed["input_ids"][:, 1:]
            following[:, :-1] = np.where(counted[:, 1:] & (tokens < classes), tokens, -1)
        return following
