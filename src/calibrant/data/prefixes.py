"""What is put before each text, such as "query: ", and how pairs are taken apart for an embedding model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from calibrant.data.model_config import read_settings
from calibrant.data.options import Data
from calibrant.data.sample import Sample, Side
from calibrant.errors import CalibrantError

# The prompts that sentence-transformers' encode_query and encode_document look for, in this order.
_QUERY_PROMPTS = ("query",)
_PASSAGE_PROMPTS = ("document", "passage", "corpus")
MATCHING = 1  # the label of a pair that has none, whose two parts are taken to belong together


@dataclass(frozen=True)
class Prefixes:
    single: str | None  # for a text by itself; None if the user gave one for each text of a pair
    first: str
    second: str

    @classmethod
    def of(cls, data: Data) -> Prefixes:
        """The user's, or else the model's own."""
        given = [data.text_prefix] if isinstance(data.text_prefix, str) else data.text_prefix
        if given is not None:
            return cls(given[0] if len(given) == 1 else None, given[0], given[-1])
        settings = read_settings(data.model_folder / "config_sentence_transformers.json") if data.model_folder else {}
        prompts = settings.get("prompts")
        default = _prompt(prompts, settings.get("default_prompt_name"))
        if settings.get("model_type") == "CrossEncoder":  # its prompt stands once, before the pair
            return cls(default, default, "")
        return cls(
            default, _prompt(prompts, *_QUERY_PROMPTS) or default, _prompt(prompts, *_PASSAGE_PROMPTS) or default
        )

    def before(self, sample: Sample) -> str:
        """The prefix of its first text."""
        if sample.side is Side.PASSAGE:
            return self.second
        if sample.side is Side.QUERY or sample.second_text is not None:
            return self.first
        if self.single is None:
            raise CalibrantError(
                f"There are two text prefixes, but {sample.name} is one text. Give one, or --text-column A,B for pairs."
            )
        if self.single and sample.is_chat:
            raise CalibrantError(f"{sample.name} is a chat, which takes no text prefix. Leave out --text-prefix.")
        return self.single

    def put_before(self, sample: Sample) -> Sample:
        second_text = None if sample.second_text is None else self.second + sample.second_text
        return replace(sample, text=self.before(sample) + (sample.text or ""), second_text=second_text)


def taken_apart(sample: Sample, gets_a_label: bool) -> list[Sample]:
    """The query and the passage of a pair. A text by itself stays as it is."""
    if sample.second_text is None:
        return [sample]
    label = MATCHING if sample.label is None and gets_a_label else sample.label
    texts = {Side.QUERY: sample.text, Side.PASSAGE: sample.second_text}
    shared = replace(sample, label=label, second_text=None, pair=sample.name)
    return [replace(shared, name=f"{sample.name}, {side}", text=text, side=side) for side, text in texts.items()]


def _prompt(prompts: Any, *names: Any) -> str:
    """The first of these that is not empty."""
    known = {name: text for name, text in prompts.items() if isinstance(text, str)} if isinstance(prompts, dict) else {}
    return next((known[name] for name in names if isinstance(name, str) and known.get(name)), "")
