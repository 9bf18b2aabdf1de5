"""What a model's config files say about its inputs."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.support.files import read_json

_CAUSAL_ARCHITECTURE = re.compile(r"(ForCausalLM|LMHeadModel)$")
_HEADLESS_ARCHITECTURE = re.compile(r"(?!.*(LMHead|EncoderDecoder|MT)Model)\w+Model")
# These families number positions from one past the id of their padding token, as fairseq did.
_POSITIONS_AFTER_PADDING = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta")

# Each family of models has its own words for these sizes. The first that a config holds counts.
_HEADS = ("num_attention_heads", "decoder_attention_heads", "num_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_HEAD_SIZE = ("head_size", "head_dim", "d_kv")
_WIDTH = ("hidden_size", "d_model", "n_embd", "dim")
_UNSAID_POSITIONS = {"clip": 77, "siglip": 64}  # their configs leave out what equals transformers' defaults
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class ModelConfig:
    """None stands for what the files do not say."""

    kv_heads: int | None = None  # the heads in a decoder's cache
    head_size: int | None = None
    max_positions: int | None = None  # the most tokens that the model takes
    text_length: int | None = None  # the tokens to which sentence-transformers cuts a text
    first_position: int = 0
    pad_id: int | None = None
    is_causal: bool = False  # a decoder by itself, which predicts each next token
    is_encoder_decoder: bool = False
    classifies_texts: bool = False  # such a head takes pairs also without token types, as RoBERTa's does
    embeds_texts: bool = False  # it has no head, so each text of a pair gets a vector of its own
    cache_inputs: tuple[str, ...] = ()  # their names, with %d for the number of the layer

    def names_a_cache(self, name: str) -> bool:
        return re.sub(r"\d+", "%d", name) in self.cache_inputs


def read_model_config(folder: Path | None) -> ModelConfig:
    """From transformers' config.json, onnxruntime-genai's genai_config.json and sentence-transformers' files."""
    if folder is None:
        return ModelConfig()
    config = _from_transformers(read_settings(folder / "config.json"))
    if genai := _section(read_settings(folder / "genai_config.json"), "model"):
        config = _with_genai(config, genai)
    if (folder / "modules.json").is_file():  # an embedding model, even if it was made from a language model
        length = _size(read_settings(folder / "sentence_bert_config.json"), "max_seq_length")
        config = replace(config, is_causal=False, text_length=length)
        if read_settings(folder / "config_sentence_transformers.json").get("model_type") != "CrossEncoder":
            config = replace(config, embeds_texts=not config.classifies_texts)
    return config


def read_settings(file: Path) -> dict[str, Any]:
    """The JSON object in a config file, or an empty one if there is no such file."""
    if not file.is_file():
        return {}
    settings = read_json(file)
    if not isinstance(settings, dict):
        raise CalibrantError(f"{file} holds no JSON object. Copy it again from the original model.")
    return settings


def _from_transformers(whole: dict[str, Any]) -> ModelConfig:
    settings = _section(whole, "text_config") or _section(whole, "decoder") or whole
    heads = _size(settings, *_HEADS)
    kv_heads = _size(settings, *_KV_HEADS) or heads
    if settings.get("multi_query") and not settings.get("new_decoder_architecture"):
        kv_heads = 1
    head_size = _size(settings, *_HEAD_SIZE)
    width = _size(settings, *_WIDTH)
    if head_size is None and width and heads:
        head_size = width // heads

    pad_id = _size(settings, "pad_token_id", least=0)
    first_position = 0
    if settings.get("model_type") in _POSITIONS_AFTER_PADDING and pad_id is not None:
        first_position = pad_id + 1
    positions = _size(settings, *_POSITIONS, least=first_position + 1) or _UNSAID_POSITIONS.get(
        str(whole.get("model_type"))
    )

    architectures = whole.get("architectures")
    names = architectures if isinstance(architectures, list) else []
    return ModelConfig(
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=positions and positions - first_position,
        first_position=first_position,
        pad_id=pad_id,
        is_causal=any(_CAUSAL_ARCHITECTURE.search(str(name)) for name in names),
        classifies_texts=any(str(name).endswith("ForSequenceClassification") for name in names),
        embeds_texts=any(_HEADLESS_ARCHITECTURE.fullmatch(str(name)) for name in names),
        is_encoder_decoder=whole.get("is_encoder_decoder") is True,
    )


def _with_genai(config: ModelConfig, model: dict[str, Any]) -> ModelConfig:
    """This file describes the export, so it counts before the config of the checkpoint."""
    decoder = _section(model, "decoder")
    inputs = _section(decoder, "inputs")
    caches = [inputs.get(key) for key in ("past_key_names", "past_value_names", "past_names")]
    return replace(
        config,
        kv_heads=_size(decoder, *_KV_HEADS, *_HEADS) or config.kv_heads,
        head_size=_size(decoder, *_HEAD_SIZE) or config.head_size,
        max_positions=_size(model, "context_length") or config.max_positions,
        is_causal="encoder" not in model,
        cache_inputs=tuple(re.sub(r"\d+", "%d", name) for name in caches if isinstance(name, str)),
    )


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key)
    return section if isinstance(section, dict) else {}


def _size(settings: dict[str, Any], *keys: str, least: int = 1) -> int | None:
    """The first of these keys that holds a whole number. Configs write null or -1 for "none"."""
    values = (settings.get(key) for key in keys)
    return next((value for value in values if type(value) is int and value >= least), None)
