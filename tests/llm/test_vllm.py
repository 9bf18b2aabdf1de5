"""What vLLM needs of a compressed-tensors folder. The names are those of the layers that vLLM 0.36 builds."""

import json
import re
import warnings

import pytest
from safetensors.numpy import load_file

import calibrant
from calibrant import CalibrantError
from calibrant.errors import CalibrantWarning
from calibrant.llm.formats import COMPRESSED_TENSORS
from tests.llm.checkpoints import GEMMA4, Checkpoint, save_checkpoint, write
from tests.llm.test_compressed import IDS, check_written

SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "tokenizer": None}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 16}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
SETTINGS = {
    "deepseek_v32": LATENT | {"index_n_heads": 8},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128},
    "gemma3n_text": GEMMA4 | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": GEMMA4 | {"attention_k_eq_v": True},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "jamba": {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "minicpm3": LATENT,
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"], "num_key_value_heads": 4},
    "zaya": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 512, "head_dim": 16},
}


def checkpoint(tmp_path, family):
    return Checkpoint(save_checkpoint(tmp_path / "model", family, **SMALL | SETTINGS.get(family, {})))


def bits_in_vllm(folder, name):
    """The bits that the config gives the layer of this name, without any help from a fused layer's members."""

    def is_among(entries):
        return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if is_among(config["ignore"]):
        return None
    groups = config["config_groups"].values()
    (group,) = [group for group in groups if is_among(group["targets"]) or "Linear" in group["targets"]]
    return group["weights"]["num_bits"]


@pytest.mark.parametrize(
    ("family", "stored", "in_vllm"),
    [
        ("stablelm", r"0\.self_attn\.[qkv]_proj", "model.layers.0.self_attn.qkv_proj"),
        ("stablelm", r"0\.mlp\.(gate|up)_proj", "model.layers.0.mlp.gate_up_proj"),
        ("gptj", r"0\.attn\.[qkv]_proj", "transformer.h.0.attn.qkv_proj"),
        ("gemma4_text", r"1\.self_attn\.[qk]_proj", "model.layers.1.self_attn.qkv_proj"),
        ("deepseek_v32", r"0\.self_attn\.(q|kv)_a_proj", "model.layers.0.self_attn.fused_qkv_a_proj"),
        ("beam", r"0\.self_attn\.([qkv]|output_gate)_proj", "model.layers.0.self_attn.qkv_gate_proj"),
        ("falcon_h1", r"0\.self_attn\.[qkv]_proj", "model.layers.0.qkv_proj"),
        ("falcon_h1", r"1\.mamba\.in_proj", "model.3.mixer.in_proj"),
        ("gemma3n_text", r"altup_projections\.1", "model.self_decoder.altup_projections.1"),
        ("granitemoehybrid", r"0\.mamba\.out_proj", "model.layers.0.mixer.out_proj"),
        ("zamba2", r"0\.mamba\.out_proj", "2.mixer.out_proj"),
        ("zamba2", r"1\.mamba_decoder\.mamba\.out_proj", "3.mixer.out_proj"),
        ("zamba2", r"2\.linear", "4.linear"),
        ("zaya", r"0\.self_attn\.qkv_proj\.", "model.layers.0.self_attn.qkv_proj.proj"),
    ],
)
def test_a_layer_with_a_type_of_its_own_is_found_under_vllms_name(family, stored, in_vllm, tmp_path):
    source = checkpoint(tmp_path, family)
    container = COMPRESSED_TENSORS.container_for(source)
    members = [name for name in container.slots if re.search(stored, name)]
    assert len({container.slots[name].fused for name in members}) == 1
    for own_type, bits in (("none", None), ("int8", 8)):
        types = dict.fromkeys(container.slots, "int4") | dict.fromkeys(members, own_type)
        write(container, source, types, tmp_path / own_type)
        assert bits_in_vllm(tmp_path / own_type, in_vllm) == bits
        assert not container.open(tmp_path / own_type).differences


@pytest.mark.parametrize(
    ("family", "stored", "reason", "in_vllm"),
    [
        ("jamba", "model.layers.0.mamba.in_proj", "first Mamba's mixer", None),
        ("jamba", "model.layers.0.mamba.out_proj", "first Mamba's mixer", None),
        ("bloom", "transformer.h.0.self_attention.query_key_value", "regroups it by head", None),
        ("deepseek_v32", "model.layers.0.self_attn.indexer.wk", "only in float", None),
        ("deepseek_v32", "model.layers.0.self_attn.indexer.weights_proj", "only in float", None),
        ("minicpm3", "model.layers.0.self_attn.q_a_proj", "no name", ""),
        ("zamba2", "model.layers.1.shared_transformer.self_attn.o_proj", "layers share it", "model.o_proj"),
        (
            "gemma3n_text",
            "model.per_layer_model_projection",
            "outside",
            "model.self_decoder.per_layer_model_projection",
        ),
    ],
)
def test_a_layer_that_loads_only_in_float_stays_float(family, stored, reason, in_vllm, tmp_path):
    source = checkpoint(tmp_path, family)
    container = COMPRESSED_TENSORS.container_for(source)
    assert reason in container.left_in_float[f"{stored}.weight"]
    check_written(container, source, "int4", tmp_path / "out", least_decibels=60)
    assert f"{stored}.weight" in load_file(tmp_path / "out" / "model.safetensors")
    assert bits_in_vllm(tmp_path / "out", stored if in_vllm is None else in_vllm) is None


def test_blooms_attention_is_quantized_under_w8a8_and_is_read_back_so(tmp_path):
    source = checkpoint(tmp_path, "bloom")
    write(COMPRESSED_TENSORS.container_for(source, activations="int8"), source, "int8", tmp_path / "out")
    written = COMPRESSED_TENSORS.container_for(source).open(tmp_path / "out")  # as `compare` does, knowing no scheme
    assert written.types["transformer.h.0.self_attention.query_key_value.weight"] == "int8"


@pytest.mark.parametrize("family", ["mamba", "falcon_mamba"])
def test_a_model_of_only_first_mamba_mixers_is_refused(family, tmp_path):
    with pytest.raises(CalibrantError, match=r"first Mamba's mixer only in float.*ONNX"):
        COMPRESSED_TENSORS.container_for(checkpoint(tmp_path, family))


def test_experts_that_vllm_reads_only_stacked_are_refused_with_the_way_round(tmp_path):
    folder = checkpoint(tmp_path, "zaya").folder.path
    with pytest.raises(CalibrantError, match=r"--exclude '\*\.gate_up_proj'"):
        calibrant.quantize(folder, [{"input_ids": [IDS]}], target="compressed-tensors", output=tmp_path / "out")


@pytest.mark.parametrize(("family", "remedy"), [("jamba", "vLLM 0.34 or older"), ("xglm", "another target")])
def test_a_family_that_vllm_does_not_run_is_announced_before_the_work(family, remedy, tmp_path):
    with pytest.warns(CalibrantWarning, match=f"runs no '{family}' model.*{remedy}"):
        COMPRESSED_TENSORS.container_for(checkpoint(tmp_path, family))


def test_a_family_that_vllm_runs_gets_no_warning(tmp_path):
    with warnings.catch_warnings(action="error", category=CalibrantWarning):
        COMPRESSED_TENSORS.container_for(checkpoint(tmp_path, "stablelm"))
