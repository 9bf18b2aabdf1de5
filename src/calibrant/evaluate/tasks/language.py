"""Causal language modelling. The agreement is that of the likeliest next token, and the metric the perplexity."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Estimate, Sampling, Statistic, ratio
from calibrant.evaluate.tasks.maps import label_map
from calibrant.evaluate.tasks.scores import NO_CLASS, are_probabilities, chosen_classes, log_probabilities
from calibrant.evaluate.tasks.signature import Output, Signature, real_tokens
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_CHUNK = 1 << 17  # scores that are worked on at once, so that they stay in the cache
_LARGEST_EXPONENT = 700  # of a float


@dataclass(frozen=True)
class Predicted:
    """One text. A loss is the negative log-likelihood of the tokens that were `scored`."""

    tokens: int
    kept: int
    scored: int
    float_loss: float
    quantized_loss: float


@dataclass(frozen=True)
class Perplexities:
    of_float: float
    log_rise: Estimate  # of the quantized model's over it

    @property
    def of_quantized(self) -> Estimate:
        return self.log_rise.mapped(lambda rise: _perplexity_at(math.log(self.of_float) + rise))


@dataclass(frozen=True, eq=False)
class LanguageModelling(Task):
    name = "language-modelling"
    # The likeliest token is often a close call, so the verdict goes by the KL divergence and the perplexity instead.
    noticeable_below = 0.0
    collapsed_below = 0.0

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Predicted]:
        float_scores = want[self.outputs[0]]
        quantized_scores = got[self.outputs[0]]
        is_real = real_tokens(feed, float_scores.shape[:2])
        records = []
        for row, sample in enumerate(samples):
            real = is_real[row]
            before = chosen_classes(float_scores[row], axis=1)[real]
            after = chosen_classes(quantized_scores[row], axis=1)[real]
            # A text is its own label. Labels that are given leave tokens out, as transformers does with -100.
            tokens = feed["input_ids"][row]
            if sample.label is not None:
                tokens = label_map(sample, real.shape, float_scores.shape[2])
            places = np.flatnonzero(real[:-1] & real[1:] & (tokens[1:] >= 0) & (tokens[1:] < float_scores.shape[2]))
            records.append(
                Predicted(
                    tokens=int(np.sum(before != NO_CLASS)),
                    kept=int(np.sum((before == after) & (before != NO_CLASS))),
                    scored=len(places),
                    float_loss=_negative_log_likelihood(float_scores[row], places, tokens[places + 1]),
                    quantized_loss=_negative_log_likelihood(quantized_scores[row], places, tokens[places + 1]),
                )
            )
        return records

    def can_compare(self, want: Outputs, got: Outputs, feed: Feed) -> bool:
        return super().can_compare(want, got, feed) and want[self.outputs[0]].shape[:2] == feed["input_ids"].shape

    def agreement(self, records: Sequence[Predicted], sampling: Sampling) -> Agreement:
        tokens = [record.tokens for record in records]
        return Agreement("next-token agreement", sampling.share([record.kept for record in records], tokens))

    def metric(self, records: Sequence[Predicted], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        scored = [record.scored for record in records]
        return Metric(
            "perplexity",
            _perplexity(ratio([record.float_loss for record in records], scored)),
            _perplexity(ratio([record.quantized_loss for record in records], scored)),
            is_error=True,
        )

    def perplexities(self, records: Sequence[Predicted], sampling: Sampling) -> Perplexities | None:
        """None if no token was scored."""
        scored = [record.scored for record in records]
        rise = sampling.estimate(ratio([record.quantized_loss - record.float_loss for record in records], scored))
        if rise is None:
            return None
        return Perplexities(_perplexity_at(sum(record.float_loss for record in records) / sum(scored)), rise)

    def changes(self, records: Sequence[Predicted]) -> list[Change]:
        changes = []
        for record in records:
            changed = record.tokens - record.kept
            text = f"the likeliest next token changed at {changed} of {record.tokens} places"
            changes.append(Change(changed / max(record.tokens, 1), text))
        return changes


def _perplexity_at(mean_loss: float) -> float:
    return math.exp(np.minimum(mean_loss, _LARGEST_EXPONENT))


def _perplexity(mean_loss: Statistic) -> Statistic:
    return lambda counts: _perplexity_at(mean_loss(counts))


def _negative_log_likelihood(scores: np.ndarray, places: np.ndarray, tokens: np.ndarray) -> float:
    """The sum of -log p of these tokens, by the scores at these places of one text."""
    from_probabilities = are_probabilities(scores[:1])
    total = 0.0
    for part in chunks(len(places), scores.shape[1]):
        logs = log_probabilities(scores[places[part]], from_probabilities)
        total -= float(np.take_along_axis(logs, tokens[part, None], axis=1).sum(dtype=np.float64))
    return total


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Cuts rows of this width into runs that take little memory."""
    step = max(_CHUNK // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def find(signature: Signature, named: bool) -> LanguageModelling | None:
    tokens = signature.feed.get("input_ids")
    if tokens is None or tokens.ndim != 2 or not tokens.size:
        return None
    for output in signature.per_sample:
        shape = output.example.shape
        fits = output.is_float and len(shape) == 3 and shape[:2] == tokens.shape
        if not fits or tokens.min() < 0 or tokens.max() >= shape[2]:
            continue
        if named or (output.holds_scores and _is_causal(output, tokens, signature.feed)):
            return LanguageModelling((output.name,))
    return None


def _is_causal(output: Output, tokens: np.ndarray, feed: Feed) -> bool:
    """A masked language model has scores of the same shape, but they favour the present token, not the next."""
    is_real = real_tokens(feed, tokens.shape)
    lead = 0.0  # of the present token over the next, in log probability, less 1 for each place
    for scores, text, real in zip(output.example, tokens, is_real, strict=True):
        places = np.flatnonzero(real[:-1] & real[1:])
        lead += (
            _negative_log_likelihood(scores, places, text[places + 1])
            - _negative_log_likelihood(scores, places, text[places])
            - len(places)
        )
    return lead < 0
