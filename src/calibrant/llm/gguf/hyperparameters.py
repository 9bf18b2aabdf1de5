"""A config as GGUF's keys: the sizes, the context, the rotary embedding, and what an embedding model adds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from calibrant.errors import warn
from calibrant.hub import ModelFolder
from calibrant.hub.folder import read_modules
from calibrant.llm.container import FloatCheckpoint, NeedsTemplate
from calibrant.llm.gguf.families import Family, head_size, unsupported

# The parameters that each scaling has in the file.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_ROPE_BASICS = ("rope_type", "type", "rope_theta")
# What llama.cpp assumes of the others.
_ROPE_ASSUMPTIONS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# By sentence-transformers' names for them: as the value of "pooling_mode", and as the switches of older versions.
_POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), gguf.PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), gguf.PoolingType.CLS),
    "lasttoken": gguf.PoolingType.LAST,
}


@dataclass(frozen=True)
class Hyperparameters:
    """What llama.cpp needs of a config.

    Args:
        keys: The file's keys. An int is stored as uint32, and a float as float32.
        rope_divisors: What each rotary frequency is divided by, where keys cannot say so.
    """

    keys: Mapping[str, int | float | str]
    rope_divisors: np.ndarray | None


def hyperparameters_of(source: FloatCheckpoint, family: Family) -> Hyperparameters:
    """The keys of a checkpoint's configs, unless they ask for something that these cannot hold."""
    config = source.config
    rope = _checked_rope(config.rope_parameters, family)
    keys: dict[str, int | float | str] = {
        "block_count": config.num_hidden_layers,
        "context_length": _context_length(config),
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size(config),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = float(rope["factor"])
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
    if not getattr(config, "is_causal", True):
        keys["attention.causal"] = False
    if source.folder.pools_tokens:
        keys["pooling_type"] = int(_pooling(source.folder))
    divisors = _llama3_divisors(rope, head_size(config)) if rope["rope_type"] == "llama3" else None
    return Hyperparameters({f"{family.architecture}.{key}": value for key, value in keys.items()}, divisors)


def _pooling(folder: ModelFolder) -> gguf.PoolingType:
    """llama.cpp pools in one way, and then can only normalize."""
    steps = {str(step.get("type")).rpartition(".")[2]: step for step in read_modules(folder.path)}
    if others := sorted(steps.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise unsupported(f"the sentence-transformers step {others[0]}, which llama.cpp would leave out")
    config = folder.read_config(f"{steps['Pooling'].get('path') or '.'}/config.json")
    switched_on = [
        key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on
    ]
    named = config.get("pooling_mode") or switched_on or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise unsupported(f"the pooling {' and '.join(map(str, modes))}, where llama.cpp has mean, cls and lasttoken")
    return _POOLINGS[modes[0]]


def _checked_rope(parameters: Mapping[str, Any], family: Family) -> dict[str, Any]:
    rope = {key: value for key, value in parameters.items() if value is not None}
    kind = rope.setdefault("rope_type", "default")
    if kind == "dynamic":
        raise unsupported("the rope type 'dynamic', which llama.cpp does not apply")
    if kind not in family.rope_types:
        raise NeedsTemplate(f"the rope type {kind!r}")
    for key in _ROPE_PARAMETERS[kind]:
        if key not in rope:
            raise unsupported(f"the rope type {kind!r} without its {key}")
    for key, value in rope.items():
        if key not in (*_ROPE_BASICS, *_ROPE_PARAMETERS[kind]) and _ROPE_ASSUMPTIONS.get(key) != value:
            raise NeedsTemplate(f"the rope parameter {key} = {value!r}")
    return rope


def _context_length(config: Any) -> int:
    """llama.cpp has no sliding window for these families, so it agrees with transformers only within the window."""
    longest = config.max_position_embeddings
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if window is None or window >= longest or (layer_types and "sliding_attention" not in layer_types):
        return longest
    warn(
        f"llama.cpp does not apply this model's sliding window, so the file gives a context of {window} tokens, "
        f"not {longest}. For longer prompts, use --target compressed-tensors."
    )
    return window


def _llama3_divisors(rope: Mapping[str, Any], size: int) -> np.ndarray:
    """Llama 3.1's scaling: slow frequencies are divided by `factor`, fast ones kept, and those between are blended.

    A frequency's place between the two is that of its turns within the original context, from `low_freq_factor` to
    `high_freq_factor`.
    """
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
