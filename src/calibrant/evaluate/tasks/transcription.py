"""Speech or print to text. The metric is the word error rate, and the agreement the share of words that are kept.

    word error rate = (substitutions + deletions + insertions) / words in the references

Both are summed over all samples, after case and punctuation are taken out.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from calibrant.data import Sample
from calibrant.evaluate.intervals import Sampling, Statistic, ratio
from calibrant.evaluate.tasks.signature import Signature
from calibrant.evaluate.tasks.task import Agreement, Metric
from calibrant.evaluate.tasks.texts import TextTask, WrittenTexts, count_unchanged, generates, reference_texts

_AUDIO_INPUTS = ("input_features", "input_values")
# Thai, Lao, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")
_APOSTROPHE = "'"
_CURLY_APOSTROPHE = "\u2019"


@dataclass(frozen=True, eq=False)
class Transcription(TextTask):
    name = "transcription"

    def agreement(self, records: Sequence[WrittenTexts], sampling: Sampling) -> Agreement:
        """Against the longer of the two texts, so that invented words count as lost ones do."""
        lengths = [max(len(words_of(each.by_float)), len(words_of(each.by_quantized))) for each in records]
        kept = [length - self.loss(written) for length, written in zip(lengths, records, strict=True)]
        return Agreement("words kept", sampling.share(kept, lengths), count_unchanged(records))

    def metric(self, records: Sequence[WrittenTexts], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        references = reference_texts(samples)
        return Metric(
            "word error rate",
            word_error_rate(references, [written.by_float for written in records]),
            word_error_rate(references, [written.by_quantized for written in records]),
            is_error=True,
            trials=sum(len(words_of(reference)) for reference in references),
        )

    def loss(self, written: WrittenTexts) -> float:
        return edit_distance(words_of(written.by_float), words_of(written.by_quantized))


def word_error_rate(references: Sequence[str], texts: Sequence[str]) -> Statistic:
    right = [words_of(reference) for reference in references]
    errors = [edit_distance(words, words_of(text)) for words, text in zip(right, texts, strict=True)]
    return ratio(errors, [len(words) for words in right])


def words_of(text: str) -> list[str]:
    """In lower case and without punctuation, but for an apostrophe within a word."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace(_CURLY_APOSTROPHE, _APOSTROPHE)
    spaced = "".join(" " if _is_punctuation(character) else character for character in plain)
    words = (word.strip(_APOSTROPHE) for word in _UNSPACED.sub(r" \1 ", spaced).split())
    return [word for word in words if word]


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """The fewest substitutions, deletions and insertions that turn one into the other (Wagner and Fischer 1974)."""
    previous = list(range(len(second) + 1))
    for row, word in enumerate(first, start=1):
        current = [row]
        for column, other in enumerate(second):
            substituted = previous[column] + (word != other)
            current.append(min(substituted, previous[column + 1] + 1, current[column] + 1))
        previous = current
    return previous[-1]


def _is_punctuation(character: str) -> bool:
    return character != _APOSTROPHE and unicodedata.category(character).startswith("P")


def find(signature: Signature, named: bool) -> Transcription | None:
    hears_speech = any(name in signature.feed for name in _AUDIO_INPUTS)
    return Transcription() if generates(signature) and (named or hears_speech) else None
