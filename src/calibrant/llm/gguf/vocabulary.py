"""A checkpoint's tokenizer as GGUF's keys: tokens, merges or scores, special tokens and chat templates."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from calibrant.data.tokenizer import sentencepiece_in
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.llm.container import FloatCheckpoint, NeedsTemplate
from calibrant.llm.gguf.splitting import SPACE, splitting_of

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_FURTHER_STOPS = ("eot_token_id", "eom_token_id")  # llama.cpp stops at these as it does at the end token


def vocabulary_keys(source: FloatCheckpoint) -> dict[str, Any]:
    """Every `tokenizer.` key of the file, unless llama.cpp would tokenize differently."""
    tokenizer, described = _load(source)
    splitting = splitting_of(described)
    model = described["model"]
    tokens, kinds = _tokens(model["vocab"], tokenizer.added_tokens_decoder, source.config.vocab_size)
    keys: dict[str, Any] = {"pre": splitting.name}
    if splitting.sentencepiece:
        keys |= _sentencepiece_keys(tokens, kinds, model, _own_scores(source.folder.path))
        keys["add_space_prefix"] = splitting.prepends_space
    else:
        merges = [f"{left} {right}" for left, right in model["merges"]]
        keys |= {"model": "gpt2", "tokens": tokens, "token_type": kinds, "merges": merges}
    keys |= _special_tokens(tokenizer, source)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(tokenizer.chat_template)


def _load(source: FloatCheckpoint) -> tuple[Any, dict[str, Any]]:
    """transformers' tokenizer, and the steps that the model was trained with.

    The steps come from tokenizer.json where there is one. transformers rebuilds them from the tokenizer's class, and so
    loses SmolLM's splitting of digits.
    """
    folder = source.folder.path
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise CalibrantError(f"{source.folder.name} has no tokenizer, which GGUF includes. Save it into the folder.")
    file = folder / "tokenizer.json"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        backend = Tokenizer.from_file(str(file)) if file.is_file() else tokenizer.backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise CalibrantError(
            f"The tokenizer of {source.folder.name} did not load: {error}. Give the folder a valid tokenizer.json."
        ) from error
    return tokenizer, json.loads(backend.to_str())


def _tokens(vocabulary: Mapping[str, int], added: Mapping[int, Any], rows: int) -> tuple[list[str], list[int]]:
    """Each token's text and kind, by id. Rows of the embedding that no token uses get a placeholder."""
    highest = max([*vocabulary.values(), *added])
    if highest >= rows:
        raise CalibrantError(
            f"The tokenizer has ids up to {highest}, and the embedding has only {rows} rows. "
            "Use the tokenizer that belongs to this model, or resize the embedding."
        )
    tokens = [f"[PAD{index}]" for index in range(rows)]
    kinds = [int(TokenType.UNUSED)] * rows
    for text, index in vocabulary.items():
        tokens[index] = text
        kinds[index] = int(TokenType.NORMAL)
    for index, token in added.items():
        if token.lstrip or token.rstrip or token.single_word:
            raise NeedsTemplate(f"the added token {token.content!r}, which depends on the text around it")
        tokens[index] = token.content
        kinds[index] = int(TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
    if len(set(tokens)) < rows:
        raise NeedsTemplate("a tokenizer that gives one text two ids")
    return tokens, kinds


def _own_scores(folder: Path) -> dict[str, float]:
    """Those of its SentencePiece model, if it has one. transformers' merges do not keep the order that they give."""
    model = sentencepiece_in(folder)
    return (
        {model.id_to_piece(index): model.get_score(index) for index in range(model.get_piece_size())} if model else {}
    )


def _sentencepiece_keys(
    tokens: Sequence[str], kinds: Sequence[int], model: Mapping[str, Any], own_scores: Mapping[str, float]
) -> dict[str, Any]:
    if not _BYTE_TOKENS.issubset(tokens):
        raise NeedsTemplate("a SentencePiece tokenizer without a token for each byte")
    texts = list(tokens)
    refined = list(kinds)
    for index, text in enumerate(tokens):
        if text in _BYTE_TOKENS:
            refined[index] = int(TokenType.BYTE)
        elif text == model["unk_token"]:
            refined[index] = int(TokenType.UNKNOWN)
        elif kinds[index] == TokenType.USER_DEFINED:
            texts[index] = text.replace(SPACE, " ")  # llama.cpp looks for these before it marks the spaces
    pieces = {text for text, kind in zip(tokens, refined, strict=True) if kind == TokenType.NORMAL}
    scores = own_scores if pieces.issubset(own_scores) else _scores(pieces, model["merges"])
    last = -float(len(model["merges"]))
    return {
        "model": "llama",
        "tokens": texts,
        "token_type": refined,
        "scores": [scores.get(text, last) for text in tokens],
    }


def _scores(pieces: set[str], merges: Sequence[Sequence[str]]) -> dict[str, float]:
    """Scores under which SentencePiece's rule merges in the order of the list.

    That rule joins any two neighbours that spell a piece, the best score first. A list of merges does the same only if
    it has every such pair.
    """
    listed = {(left, right) for left, right in merges}
    for piece in pieces:
        for cut in range(1, len(piece)):
            pair = (piece[:cut], piece[cut:])
            if pair not in listed and pieces.issuperset(pair):
                raise NeedsTemplate(f"a tokenizer that never merges {pair}, which llama.cpp would")
    scores: dict[str, float] = {}
    for rank, (left, right) in enumerate(merges):
        scores.setdefault(left + right, -float(rank))
    return scores


def _special_tokens(tokenizer: Any, source: FloatCheckpoint) -> dict[str, int | bool]:
    """The tokenizer's special tokens, completed from the configs, and which of them it adds to a text."""
    rows = source.config.vocab_size
    generation = source.folder.read_config("generation_config.json")
    starts = _ids(rows, tokenizer.bos_token_id, source.config.bos_token_id)
    stops = _ids(rows, tokenizer.eos_token_id, generation.get("eos_token_id"), source.config.eos_token_id)
    if not stops:
        raise CalibrantError(
            f"{source.folder.name} names no end token, so llama.cpp would assume one. "
            "Set eos_token in tokenizer_config.json."
        )
    keys: dict[str, int | bool] = dict(zip(("eos_token_id", *_FURTHER_STOPS), stops, strict=False))
    if beyond := stops[len(keys) :]:
        names = some_names(tokenizer.convert_ids_to_tokens(beyond))
        warn(f"GGUF has keys for three end tokens, which leaves out {names}. Give them to llama.cpp as stop strings.")
    keys["bos_token_id"] = (starts or stops)[0]  # without the key, llama.cpp would take an ordinary token
    for key, index in (("unknown_token_id", tokenizer.unk_token_id), ("padding_token_id", tokenizer.pad_token_id)):
        if index is not None:
            keys[key] = index

    plain = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a")
    for before in ([], [keys["bos_token_id"]]):
        for after in ([], [keys["eos_token_id"]]):
            if framed == [*before, *plain, *after]:
                return keys | {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    raise NeedsTemplate("a tokenizer that adds other tokens to a text than one at its start and one at its end")


def _ids(rows: int, *mentions: int | list[int] | None) -> list[int]:
    """The distinct ids that some configs mention, in order."""
    ids: list[int | None] = []
    for mention in mentions:
        ids += mention if isinstance(mention, list) else [mention]
    return list(dict.fromkeys(index for index in ids if isinstance(index, int) and 0 <= index < rows))


def _template_keys(template: str | Mapping[str, str] | None) -> dict[str, Any]:
    """A tokenizer has no chat template, one, or several by name."""
    if not template:
        return {}
    if isinstance(template, str):
        return {"tokenizer.chat_template": template}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(template.items())}
    keys = _template_keys(named.pop("default", None))
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys
