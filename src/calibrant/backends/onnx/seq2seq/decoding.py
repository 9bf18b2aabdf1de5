"""`Decoding`: which token may follow, by a model's generation_config.json. Of those, the likeliest is taken."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError, warn
from calibrant.hub import ModelFolder

_FILE = "generation_config.json"
# Tokens, where the config sets no limit. A higher one cuts fewer texts short, and waits longer for one that never ends.
_USUAL_LENGTH = 256
_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings")
# Settings that change which token is taken, with the value at which they do not.
_NOT_FOLLOWED = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "return_timestamps": False,
}

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Decoding:
    """A text's first token is at position 0.

    Attributes:
        start: That token.
        ends: The tokens that end a text.
        padding: What follows the end, while other texts of the batch go on.
        prescribed: The only tokens that some positions allow, such as those that name a language.
        suppressed: Not allowed at any other position.
        suppressed_first: Nor at the first position after the prescribed ones.
        max_length: The most tokens in a text, with the first.
    """

    start: int
    ends: Tokens
    padding: int
    prescribed: Mapping[int, Tokens]
    suppressed: Tokens
    suppressed_first: Tokens
    max_length: int

    def choose(self, logits: np.ndarray, position: int) -> np.ndarray:
        """Each text's token at this position, from logits of the shape (texts, vocabulary)."""
        if allowed := self.prescribed.get(position):
            return np.array(allowed)[logits[:, allowed].argmax(axis=1)]
        scores = logits.copy()
        scores[:, self.suppressed] = -np.inf
        if position == max(self.prescribed, default=0) + 1:
            scores[:, self.suppressed_first] = -np.inf
        return scores.argmax(axis=1)

    @property
    def highest_token(self) -> int:
        prescribed = (token for allowed in self.prescribed.values() for token in allowed)
        return max(self.start, self.padding, *self.ends, *prescribed, *self.suppressed, *self.suppressed_first)


def read_decoding(folder: ModelFolder) -> Decoding:
    """From generation_config.json. What that leaves out comes from config.json, where older models have it."""
    config = folder.config
    settings: dict[str, Any] = {}
    for source in (config.get("decoder"), config, folder.read_config(_FILE)):
        if isinstance(source, dict):
            settings |= {name: value for name, value in source.items() if value is not None}
    if "decoder_start_token_id" not in settings and "bos_token_id" not in settings:
        raise CalibrantError(
            f"{folder.name} does not say which token its decoder starts with. Put the model's {_FILE} and "
            "config.json in the folder."
        )
    try:
        decoding = _decoding(settings)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise CalibrantError(
            f"The settings for generation in {folder.name} cannot be read ({error}). Mend its {_FILE}."
        ) from error
    if ignored := [name for name, neutral in _NOT_FOLLOWED.items() if settings.get(name, neutral) != neutral]:
        warn(
            f"{folder.name} sets {', '.join(ignored)}, but its texts are generated here by taking the likeliest token. "
            "That holds for both models, so the figures compare them fairly; your own may differ."
        )
    return decoding


def _decoding(settings: Mapping[str, Any]) -> Decoding:
    start = _token(settings.get("decoder_start_token_id", settings.get("bos_token_id")))
    ends = _tokens(settings.get("eos_token_id", []))
    prescribed = _prescribed(settings)
    return Decoding(
        start=start,
        ends=ends,
        padding=_token(settings.get("pad_token_id", ends[0] if ends else start)),
        prescribed=prescribed,
        suppressed=_tokens(settings.get("suppress_tokens", [])),
        suppressed_first=_tokens(settings.get("begin_suppress_tokens", [])),
        max_length=_max_length(settings, prompt_length=1 + len(prescribed)),
    )


def _prescribed(settings: Mapping[str, Any]) -> dict[int, Tokens]:
    forced = settings.get("forced_decoder_ids", [])
    prescribed = {_token(position): _tokens(token) for position, token in forced if token is not None}
    if "forced_bos_token_id" in settings:
        prescribed[1] = _tokens(settings["forced_bos_token_id"])
    if "no_timestamps_token_id" not in settings:
        return prescribed

    # Whisper's text starts with its language and its task, if it knows several, and then says that it has no times.
    no_timestamps = _tokens(settings["no_timestamps_token_id"])
    if not settings.get("is_multilingual", "lang_to_id" in settings):
        return {1: no_timestamps}
    language = _named_language(settings) or prescribed.get(1) or _tokens(list(settings["lang_to_id"].values()))
    task = prescribed.get(2)
    if "task" in settings or task is None:
        task = _tokens(settings["task_to_id"][settings.get("task", "transcribe")])
    return {1: language, 2: task, 3: no_timestamps}


def _named_language(settings: Mapping[str, Any]) -> Tokens:
    """Its token; none if the model is to tell the language itself."""
    if "language" not in settings:
        return ()
    code = settings["language"].strip("<|>").lower()
    token = settings["lang_to_id"].get(f"<|{code}|>")
    if token is None:
        warn(f"The language {code!r} in {_FILE} is no code such as 'en', so the model tells each clip's language.")
        return ()
    return _tokens(token)


def _max_length(settings: Mapping[str, Any], prompt_length: int) -> int:
    length = settings.get("max_length", _USUAL_LENGTH)
    if "max_new_tokens" in settings:
        length = prompt_length + settings["max_new_tokens"]
    length = min([length, *(settings[name] for name in _POSITION_LIMITS if name in settings)])
    if type(length) is not int or length <= prompt_length:
        raise ValueError(f"a length of {length!r} leaves no room for a text")
    return length


def _tokens(given: Any) -> Tokens:
    return tuple(map(_token, given if isinstance(given, list) else [given]))


def _token(given: Any) -> int:
    if type(given) is not int or given < 0:
        raise ValueError(f"{str(given)[:40]!r} is not the number of a token")
    return given
