"""A Granite with experts, as the Mixtral that computes the same.

transformers has no rule by which to load a GraniteMoe's packed experts, and has one for Mixtral's. The two differ only
in four constant factors, which move into the weights:

| Granite multiplies | So Mixtral's |
| --- | --- |
| the embedding by e | residual stream is 1 / e of Granite's, and its norms' epsilon 1 / e^2 |
| each branch by r before it is added | output and down projections are r / e times Granite's |
| the attention's scores by a, in place of 1 / sqrt(d) | query projection is a sqrt(d) times Granite's |
| the logits by 1 / s | final norm is 1 / s times Granite's |
"""

from __future__ import annotations

from dataclasses import replace

from calibrant.llm.checkpoint.files import CheckpointFiles

_FACTORS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
# Mixtral's defaults differ, so none of these may be left to them.
_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "num_local_experts", "num_experts_per_tok", "max_position_embeddings", "rope_parameters"),
)
_RENAMED = {
    ".gate_proj.weight": ".w1.weight",
    ".up_proj.weight": ".w3.weight",
    ".down_proj.weight": ".w2.weight",
    ".router.layer.weight": ".gate.weight",
    ".router.weight": ".gate.weight",
}


def has_equal_mixtral(files: CheckpointFiles) -> bool:
    return files.config.model_type == "granitemoe" and not files.config.attention_bias


def as_mixtral(files: CheckpointFiles) -> CheckpointFiles:
    """`files` has separate experts."""
    config = files.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    branch = config.residual_multiplier / config.embedding_multiplier
    factors = {
        ".q_proj.weight": config.attention_multiplier * head_size**0.5,
        ".o_proj.weight": branch,
        ".down_proj.weight": branch,
        ".norm.weight": 1 / config.logits_scaling,
    }
    tensors = {}
    for name, tensor in files.tensors.items():
        factor = next((factor for ending, factor in factors.items() if f".{name}".endswith(ending)), 1.0)
        renamed = (name.removesuffix(old) + new for old, new in _RENAMED.items() if name.endswith(old))
        tensors[next(renamed, name)] = replace(tensor, factor=factor)

    document = {key: value for key, value in files.config_json.items() if key not in (*_FACTORS, "attention_bias")}
    document |= {key: getattr(config, key) for key in _SETTINGS}
    document |= {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "rms_norm_eps": config.rms_norm_eps / config.embedding_multiplier**2,
    }
    return files.seen_as(tensors, document)
