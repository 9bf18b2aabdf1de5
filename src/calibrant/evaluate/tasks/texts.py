"""What the tasks share whose answer is a text that the model writes token by token.

Two models part ways at the first token that they choose differently, and their later logits then say nothing about each
other. So the quantized model writes its own text, and gives the logits that it has along the float model's.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from numbers import Real

from calibrant.data import Feed, Sample
from calibrant.evaluate.tasks.labels import wrong_kind
from calibrant.evaluate.tasks.signature import Signature
from calibrant.evaluate.tasks.task import Change, Outputs, Task

# The outputs of a model that generates.
TEXT = "generated_text"  # one for each sample
TOKENS = "generated_tokens"  # (samples, tokens); as an input, the tokens to give the logits along
LOGITS = "logits"  # (tokens of all samples, vocabulary)

_QUOTED_WORDS = 6


@dataclass(frozen=True)
class WrittenTexts:
    """What both models wrote for one sample."""

    by_float: str
    by_quantized: str

    @property
    def is_unchanged(self) -> bool:
        return self.by_float == self.by_quantized


@dataclass(frozen=True, eq=False)
class TextTask(Task):
    outputs: tuple[str, ...] = (TEXT, LOGITS)

    @abstractmethod
    def loss(self, written: WrittenTexts) -> float:
        """How much of the float model's text is lost. It orders the worst samples."""

    def guided(self, feed: Feed, want: Outputs) -> Feed:
        return {**feed, TOKENS: want[TOKENS]}

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[WrittenTexts]:
        return [WrittenTexts(str(want[TEXT][row]), str(got[TEXT][row])) for row in range(len(samples))]

    def changes(self, records: Sequence[WrittenTexts]) -> list[Change]:
        return [
            Change(self.loss(written), _first_difference(written), texts=(written.by_float, written.by_quantized))
            for written in records
        ]


def generates(signature: Signature) -> bool:
    return {TEXT, TOKENS, LOGITS} <= {output.name for output in signature.outputs}


def count_unchanged(records: Sequence[WrittenTexts]) -> str:
    return f"{sum(written.is_unchanged for written in records)} of {len(records)} texts are unchanged"


def reference_texts(samples: Sequence[Sample]) -> list[str]:
    """The labels. Among texts a number is one too, but numbers alone are another task's labels."""
    has_text = any(isinstance(sample.label, str) for sample in samples)
    for sample in samples:
        if not has_text or not isinstance(sample.label, str | Real):
            raise wrong_kind(sample, "a text for each sample")
    return [str(sample.label) for sample in samples]


def differing_runs(before: Sequence[str], after: Sequence[str]) -> list[tuple[slice, slice]]:
    """Where two lists of words differ: each run in the first, with what the second has in its place."""
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [(slice(*edit[1:3]), slice(*edit[3:5])) for edit in edits if edit[0] != "equal"]


def _first_difference(written: WrittenTexts) -> str:
    before = written.by_float.split()
    after = written.by_quantized.split()
    runs = differing_runs(before, after)
    if not runs:
        return "the same words"
    old, new = runs[0]
    text = f"{_quoted(before[old])} -> {_quoted(after[new])}"
    return f"{text}, the first of {len(runs)} changes" if len(runs) > 1 else text


def _quoted(words: Sequence[str]) -> str:
    if not words:
        return "nothing"
    ending = " ..." if len(words) > _QUOTED_WORDS else ""
    return f'"{" ".join(words[:_QUOTED_WORDS])}{ending}"'
