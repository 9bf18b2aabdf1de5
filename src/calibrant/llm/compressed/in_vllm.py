"""Where vLLM's models differ from transformers', as far as that decides whether a folder loads.

vLLM builds its own model, looks up each linear layer's name in the config's `ignore` and `targets`, and then expects
the tensors of the scheme that it found. So the config must know a layer by vLLM's name, and a layer that vLLM builds or
loads only in float must stay float. None of this can be told from transformers' classes. It holds for vLLM 0.36.
"""

import re
from typing import Any

# Neighbours that vLLM joins into one layer, and that layer's name. Most of its models would find the joined layer by
# its members' names. Some have no `packed_modules_mapping` for it, and some of Gemma 4's layers have no `v_proj`.
_FUSED = {
    r"[qkv]_proj|(?<=\.self\.)(query|key|value)": "qkv_proj",
    r"(gate|up)_proj": "gate_up_proj",
    r"w[13]": "w13",
    r"c_fc_[01]": "c_fc",
    r"q_a_proj|kv_a_proj_with_mqa": "fused_qkv_a_proj",
    r"in_proj_(qkv|z)": "in_proj_qkvz",
    r"in_proj_[ab]": "in_proj_ba",
    r"wq_a|wkv": "fused_wqa_wkv",
    r"(key|value)_proj": "kv_proj",
}
_NO_NAME = "re:^$"
# Sparse attention's indexer, DeepSeek-V4's compressor and the hyper-connections of Qwen4-Exp.
_BUILT_IN_FLOAT = re.compile(r"\.(indexer\.(wk|weights_proj)|compressor\.(wkv|wgate)|input_mix_weight_(down|up))$")

# vLLM reads their experts only stacked, and the format packs only separate ones.
FAMILIES_WITH_STACKS_ONLY = frozenset({"zaya"})
# vLLM has no model of its own for these and cannot run transformers', even in float. With the last version that could.
_UNSUPPORTED_FAMILIES = {
    **{"bamba": "0.23", "minimax": "0.23", "mpt": "0.28", "jamba": "0.34"},
    **dict.fromkeys(("cpmant", "diffllama", "gpt_neo", "gpt_neox_japanese", "qwen4_moe_text", "qwen4_text")),
    **dict.fromkeys(("recurrent_gemma", "rwkv", "xglm", "xlnet", "xlstm", "zamba")),
}


def vllm_name(layer: str, config: Any) -> str:
    """The entry of `ignore` or `targets` by which vLLM finds a layer. Layers with the same entry share a scheme.

    Args:
        layer: The layer's name in the checkpoint.
        config: The checkpoint's config, from transformers.
    """
    name = _renamed(layer, config.get_text_config())
    parent = name.rpartition(".")[0]
    return next((f"{parent}.{fused}" for members, fused in _FUSED.items() if re.search(rf"\.({members})$", name)), name)


def _renamed(layer: str, config: Any) -> str:
    """Apply what a family's model in vLLM calls differently, and does not itself translate in the config."""

    def with_mixers_numbered_from(first: int, prefix: str) -> str:
        mixer = r".*layers\.(\d+)\.(mamba_decoder\.)?(mamba\.|(?=linear$))"
        return re.sub(mixer, lambda found: f"{prefix}{first + int(found[1])}.{'mixer.' if found[3] else ''}", layer)

    match config.model_type:
        case "beam":
            return re.sub(r"\.([qkv]|output_gate)_proj$", ".qkv_gate_proj", layer)
        case "falcon_h1":
            return with_mixers_numbered_from(config.num_hidden_layers, "model.").replace(".self_attn.", ".")
        case "gemma3n_text":
            return re.sub(r"\b(altup_projections|per_layer_model_projection)\b", r"self_decoder.\1", layer)
        case "granitemoehybrid":
            return layer.replace(".mamba.", ".mixer.")
        case "minicpm3" if layer.endswith(".q_a_proj"):
            return _NO_NAME
        case "zamba2" if ".shared_transformer." in layer:
            return r"re:model\.(qkv_proj|o_proj|linear_[qkv]_adapter|feed_forward)"
        case "zamba2":
            return with_mixers_numbered_from(config.layers_block_type.count("hybrid"), "")
        case "zaya":
            return re.sub(r"\.qkv_proj\.[qkv]_proj\w*$", ".qkv_proj.proj", layer)
    return layer


def why_float_in_vllm(layer: str, parent: Any, config: Any, is_packed: bool) -> str | None:
    """Why vLLM could not load this linear layer quantized, or None if it could.

    Args:
        layer: The layer's name in the checkpoint.
        parent: The module that holds it in transformers' model.
        config: The checkpoint's config, from transformers.
        is_packed: Whether it would be stored as `weight_packed` and `weight_shape`, which W8A8's layers are not.
    """
    if hasattr(parent, "x_proj") and hasattr(parent, "dt_proj"):
        return "vLLM builds the first Mamba's mixer only in float"
    if _BUILT_IN_FLOAT.search(layer):
        return "vLLM builds it only in float"
    if vllm_name(layer, config) == _NO_NAME:
        return "vLLM gives it no name by which to find its scheme"
    if is_packed and config.model_type == "bloom" and layer.endswith(".query_key_value"):
        return "vLLM regroups it by head, which fails on packed weights and works with --activations int8"
    return None


def family_warning(config: Any) -> str | None:
    """What to tell the user if vLLM is known not to run this family at all."""
    family = config.get_text_config().model_type
    if family not in _UNSUPPORTED_FAMILIES:
        return None
    last = _UNSUPPORTED_FAMILIES[family]
    remedy = f"Serve the folder with vLLM {last} or older" if last else "To serve it, choose another target"
    return f"vLLM 0.36 runs no {family!r} model, float or quantized. {remedy}."
