"""Loads a Hugging Face tokenizer, with version 0.2x or 1 of the `tokenizers` library."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.data.hub import companion_file
from calibrant.data.tokenizer_config import TokenizerConfig, read_tokenizer_config
from calibrant.errors import CalibrantError, import_extra
from calibrant.support.files import read_bytes, read_text

CHARACTERS_AT_ONCE = 1 << 16
_MAX_TOKENIZER_BYTES = 256 << 20
_DEFINITION = "tokenizer.json"
_OLDER_FILES = ("vocab.txt", "merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "spm.model")


class Tokenizer:
    """A private copy of the user's tokenizer, so that its padding and truncation can be changed."""

    def __init__(self, given: Any) -> None:
        self._given = given
        import tokenizers

        self._library: Any = tokenizers
        self._is_version_1 = hasattr(self._library, "CompiledTokenizer")
        definition = _definition(given)
        try:
            self._editable = self._library.Tokenizer.from_str(definition)
            whole_texts = self._compiled()
        except Exception as error:  # the library raises nothing narrower
            raise CalibrantError(f"{given} is not a tokenizer.json ({error}). Check the path.") from error
        self.max_length: int | None = self._setting(self._editable.truncation, "max_length")
        self.pad_id: int = self._setting(self._editable.padding, "pad_id") or whole_texts.token_to_id("<pad>") or 0
        self.truncate_to(None)

    @cached_property
    def config(self) -> TokenizerConfig:
        return read_tokenizer_config(self._given)

    @cached_property
    def named_pad_id(self) -> int:
        """That of the token which the tokenizer's config names for padding."""
        named = self._encoder.token_to_id(self.config.special_tokens.get("pad_token", ""))
        return self.pad_id if named is None else named

    def truncate_to(self, length: int | None) -> None:
        """From now on, cut encodings to this many tokens, or not at all. They are never padded."""
        editable = self._editable
        if self._is_version_1:
            editable.padding = None
            editable.truncation = self._library.Truncation(length) if length else None
        else:
            editable.no_padding()
            editable.no_truncation()
            if length:
                editable.enable_truncation(length)
        self._encoder = self._compiled()

    def encode(self, text: str, second_text: str | None = None) -> Any:
        """The encoding of a text or a pair, which has `ids` and `type_ids`."""
        if second_text is None:
            return self._encoder.encode(text)
        if self._is_version_1:
            return self._encoder.encode((text, second_text))
        return self._encoder.encode(text, second_text)

    def bare_ids(self, text: str) -> list[int]:
        """The tokens of a text, without the special ones that the tokenizer puts around it."""
        return self._encoder.encode(text, add_special_tokens=False).ids

    def leading_tokens(self, prefix: str) -> int:
        """How many tokens a prefix takes at the start of a text, with the special ones before it."""
        ids, bare = self.encode(prefix).ids, self.bare_ids(prefix)
        ends_in_a_special_token = bool(ids) and ids[-1:] != bare[-1:]
        return len(ids) - ends_in_a_special_token

    def start_of(self, text: str, tokens: int) -> str:
        """Enough of a text to give its first tokens. Tokenizing takes a hundred bytes for each character."""
        length = CHARACTERS_AT_ONCE
        while length < len(text) and len(self.bare_ids(text[:length])) < tokens:
            length *= 2
        return text[: 2 * length]  # so that the last of those tokens is not from a word that was cut

    def decode(self, ids: list[int]) -> str:
        return self._encoder.decode(ids)

    def _compiled(self) -> Any:
        return self._editable.compile() if self._is_version_1 else self._editable

    def _setting(self, settings: Any, name: str) -> int | None:
        if settings is None:
            return None
        return getattr(settings, name) if self._is_version_1 else settings[name]


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (_DEFINITION, *_OLDER_FILES))


def sentencepiece_in(folder: Path) -> Any:
    """The processor of the folder's tokenizer.model; None if it has none."""
    file = folder / "tokenizer.model"
    if not file.is_file():
        return None
    processor = import_extra("sentencepiece", "llm").SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(read_bytes(file, _MAX_TOKENIZER_BYTES))
    except RuntimeError:  # Llama 3 has a file of tiktoken's under this name
        return None
    return processor


def _definition(given: Any) -> str:
    if isinstance(given, str | os.PathLike) and holds_tokenizer(Path(given)) and not Path(given, _DEFINITION).is_file():
        given = _converted(Path(given))
    if isinstance(given, str | os.PathLike):
        return read_text(companion_file(given, _DEFINITION), _MAX_TOKENIZER_BYTES)
    backend = getattr(given, "backend_tokenizer", given)  # transformers wraps the library's tokenizer
    if not hasattr(backend, "to_str"):
        raise CalibrantError(f"{type(given).__name__} is not a fast tokenizer. Give the path of a tokenizer.json.")
    return backend.to_str()


def _converted(folder: Path) -> Any:
    """The tokenizer of a folder from before tokenizer.json, which only transformers can put together."""
    try:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # from a missing library to a vocabulary that it refuses
        raise CalibrantError(
            f"{folder} has no {_DEFINITION}, and transformers could not make one ({' '.join(str(error).split())[:200]}"
            f"). Install transformers, or give --tokenizer with a {_DEFINITION}."
        ) from error
