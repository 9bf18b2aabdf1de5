"""Recognises a tokenizer by what it does, among the ways of splitting text that are built into llama.cpp.

The file holds only a name for the way, so any step or setting that is not the known one needs a template.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calibrant.llm.container import NeedsTemplate

SPACE = "\u2581"  # SentencePiece's mark for a space

Step = dict[str, Any]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]
)

_GPT2_WORDS: Step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTES: Step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_DIGITS: Step = {"type": "Digits", "individual_digits": True}
_NFC: Step = {"type": "NFC"}
_MARK_SPACES: Step = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND_SPACE: Step = {"type": "Prepend", "prepend": SPACE}


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _metaspace(prepend: str) -> Step:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend, "split": False}


@dataclass(frozen=True)
class Splitting:
    """One way from text to the words that merges work on.

    Args:
        name: The file's `tokenizer.ggml.pre`.
        steps: The normalizers and then the pre-tokenizers, as tokenizer.json has them.
        whole_words_first: A word that is in the vocabulary is taken without merging.
        sentencepiece: Merges work on characters, and bytes are only for those that the vocabulary lacks.
        prepends_space: A space is put before the text.
    """

    name: str
    steps: Sequence[Step]
    whole_words_first: bool = False
    sentencepiece: bool = False
    prepends_space: bool = False


SPLITTINGS = (
    Splitting("gpt-2", [_GPT2_WORDS]),
    Splitting("smollm", [_DIGITS, _GPT2_WORDS]),
    Splitting("llama-bpe", [_split(_LLAMA3), _BYTES], whole_words_first=True),
    Splitting("smaug-bpe", [_split(_LLAMA3), _BYTES]),
    Splitting("tekken", [_split(_TEKKEN), _BYTES], whole_words_first=True),
    Splitting("qwen2", [_split(_QWEN2), _BYTES]),
    Splitting("qwen2", [_NFC, _split(_QWEN2), _BYTES]),  # llama.cpp expects text that is composed already
    # Llama 2's and Mistral's one SentencePiece model, in the forms that versions of transformers have saved it in.
    Splitting("default", [_PREPEND_SPACE, _MARK_SPACES], sentencepiece=True, prepends_space=True),
    Splitting("default", [_metaspace("first")], sentencepiece=True, prepends_space=True),
    Splitting("default", [_metaspace("always")], sentencepiece=True, prepends_space=True),
    Splitting("default", [_MARK_SPACES], sentencepiece=True),
    Splitting("default", [_metaspace("never")], sentencepiece=True),
)


def splitting_of(tokenizer: Mapping[str, Any]) -> Splitting:
    """The way of a tokenizer, given in the form of tokenizer.json."""
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise NeedsTemplate(f"a {model['type']} tokenizer")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise NeedsTemplate(f"a tokenizer with {setting} = {model[setting]!r}")
    steps = _steps(tokenizer["normalizer"]) + _steps(tokenizer["pre_tokenizer"])
    settings = {"ignore_merges": model["ignore_merges"], "byte_fallback": model["byte_fallback"]}
    for known in SPLITTINGS:
        expected = {"ignore_merges": known.whole_words_first, "byte_fallback": known.sentencepiece}
        if steps == known.steps and settings == expected:
            return known
    raise NeedsTemplate(f"a tokenizer that splits text in an unknown way: {json.dumps([*steps, settings])}")


def _steps(step: Step | None) -> list[Step]:
    """A normalizer or pre-tokenizer as a flat list, without the setting that changes only offsets."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [{key: value for key, value in step.items() if key != "trim_offsets"}]
    members = step.get("normalizers") or step.get("pretokenizers") or []
    return [inner for member in members for inner in _steps(member)]
