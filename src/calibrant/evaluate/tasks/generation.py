"""Translation, summaries, captions and any other generated text. Both the metric and the agreement are chrF.

    chrF = (1 + b**2) P R / (b**2 P + R), with b = 2

P and R are the precision and recall of the runs of 1 to 6 characters, without spaces, averaged over those lengths
(Popovic 2015, "chrF: character n-gram F-score for automatic MT evaluation"). The counts are summed over all samples
first, as in sacreBLEU, whose figure is 100 times this one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Sample
from calibrant.evaluate.intervals import Sampling, Statistic
from calibrant.evaluate.tasks.signature import Signature
from calibrant.evaluate.tasks.task import Agreement, Metric
from calibrant.evaluate.tasks.texts import TextTask, WrittenTexts, count_unchanged, generates, reference_texts

_LONGEST_RUN = 6
_WEIGHT_OF_RECALL = 2


@dataclass(frozen=True, eq=False)
class Generation(TextTask):
    name = "generation"
    # One close call sends a text another way, which is often as good. So a good model keeps less than a classifier.
    noticeable_below = 0.75
    collapsed_below = 0.4

    def agreement(self, records: Sequence[WrittenTexts], sampling: Sampling) -> Agreement:
        references = [written.by_float for written in records]
        kept = chrf(references, [written.by_quantized for written in records])
        return Agreement("chrF against float's text", sampling.score(kept), count_unchanged(records))

    def metric(self, records: Sequence[WrittenTexts], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        references = reference_texts(samples)
        return Metric(
            "chrF",
            chrf(references, [written.by_float for written in records]),
            chrf(references, [written.by_quantized for written in records]),
            trials=_word_count(references),
        )

    def loss(self, written: WrittenTexts) -> float:
        if written.is_unchanged:
            return 0.0
        kept = chrf([written.by_float], [written.by_quantized])(np.ones(1))
        return 1.0 if math.isnan(kept) else 1 - kept


def chrf(references: Sequence[str], texts: Sequence[str]) -> Statistic:
    """From 0 to 1, and NaN if all the references are empty."""
    by_sample = np.array([_run_counts(*pair) for pair in zip(references, texts, strict=True)], np.float64)

    def statistic(counts: np.ndarray) -> float:
        in_reference, in_text, in_both = np.tensordot(counts, by_sample, axes=1).T
        if not in_reference.any():
            return math.nan
        if not in_both.any():
            return 0.0
        counted = (in_reference > 0) & (in_text > 0)
        precision = np.mean(in_both[counted] / in_text[counted])
        recall = np.mean(in_both[counted] / in_reference[counted])
        weight = _WEIGHT_OF_RECALL**2
        return float((1 + weight) * precision * recall / (weight * precision + recall))

    return statistic


def _run_counts(reference: str, text: str) -> list[tuple[int, int, int]]:
    """For each length, the runs in the reference, in the text and in both. A length beyond the reference's has none."""
    counts = []
    for length in range(1, _LONGEST_RUN + 1):
        wanted = _runs(reference, length)
        found = _runs(text, length) if wanted else Counter()
        counts.append((wanted.total(), found.total(), (wanted & found).total()))
    return counts


def _runs(text: str, length: int) -> Counter[str]:
    joined = "".join(text.split())
    return Counter(joined[start : start + length] for start in range(len(joined) - length + 1))


def _word_count(texts: Sequence[str]) -> int:
    return sum(len(text.split()) for text in texts)


def find(signature: Signature, named: bool) -> Generation | None:
    return Generation() if generates(signature) else None
