"""compressed-tensors folders, loaded by transformers with the compressed-tensors package."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from calibrant import CalibrantError
from calibrant.llm.container import MatrixRole
from calibrant.llm.formats import COMPRESSED_TENSORS
from calibrant.llm.shards import Shards
from tests.llm.checkpoints import (
    TEMPLATE,
    Checkpoint,
    edit_json,
    edit_tensors,
    logits_with,
    save_checkpoint,
    write,
)
from tests.support import decibels

pytest.importorskip("compressed_tensors")

IDS = list(range(3, 40))
SMALL = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 64, "tokenizer": None}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ARCHITECTURES = {
    "qwen2": {},  # biases
    "gpt_neox": {},  # a head that transformers renames
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32, "pad_token_id": 1},  # linear layers outside the blocks
    "mixtral": {"num_local_experts": 8},  # experts that transformers renames
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return Checkpoint(save_checkpoint(folder, dtype=torch.bfloat16, intermediate_size=192, tie_word_embeddings=True))


def loaded_logits(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def check_written(container, source, types, folder, least_decibels=90):
    """transformers and our reader both find the rounded values, in a file of the promised size."""
    if isinstance(types, str):
        types = dict.fromkeys(container.slots, types)
    rounded = write(container, source, types, folder)
    agreement = decibels(logits_with(source.folder.path, rounded, IDS), loaded_logits(folder))
    assert agreement > least_decibels
    assert container.size(types) == (folder / "model.safetensors").stat().st_size
    written = container.open(folder)
    assert written.types == types
    for name in source.shapes:
        expected = rounded.get(name, source.read(name).astype(np.float32))
        np.testing.assert_array_equal(written.read(name), expected)
        np.testing.assert_array_equal(written.read(name, slice(1, 3)), expected[1:3])
    for name, expected in rounded.items():
        np.testing.assert_array_equal(container.restore(Shards(folder.with_suffix(".parts")), name), expected)
    return agreement


@pytest.mark.parametrize(
    ("weights", "block_size", "group"), [("int4", None, 64), ("int4", 32, 32), ("int8", None, None)]
)
def test_weight_only_models_load_with_the_rounded_values(llama, weights, block_size, group, tmp_path):
    container = COMPRESSED_TENSORS.container_for(llama, block_size=block_size)
    check_written(container, llama, weights, tmp_path / "out")
    assert config_of(tmp_path / "out")["config_groups"]["group_0"]["weights"]["group_size"] == group
    assert not container.open(tmp_path / "out").input_roundings


def test_w8a8_rounds_the_inputs_too(llama, tmp_path):
    container = COMPRESSED_TENSORS.container_for(llama, activations="int8")
    assert check_written(container, llama, "int8", tmp_path / "out", least_decibels=20) < 60
    assert container.open(tmp_path / "out").input_roundings.keys() == container.slots.keys()
    assert all(list(slot.options) == ["int8", "none"] for slot in container.slots.values())


def test_the_folder_has_the_tokenizer_and_a_card(llama, tmp_path):
    container = COMPRESSED_TENSORS.container_for(llama)
    types = dict.fromkeys(container.slots, "int4")
    write(container, llama, types, tmp_path / "out")
    container.finish(Shards(tmp_path / "out.parts"), types, tmp_path / "out", evidence="KL divergence 0.25")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert "KL divergence 0.25" in (tmp_path / "out" / "README.md").read_text()
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")
    assert container.left_in_float == {"model.embed_tokens.weight": "it is an embedding"}


def test_types_mix_but_not_within_what_vllm_fuses(llama, tmp_path):
    container = COMPRESSED_TENSORS.container_for(llama)
    types = {name: "int4" if "self_attn" in name else "int8" for name in container.slots}
    types["model.layers.1.mlp.down_proj.weight"] = "none"
    check_written(container, llama, types, tmp_path / "out")
    assert all("Linear" not in group["targets"] for group in config_of(tmp_path / "out")["config_groups"].values())
    for member in ("self_attn.v_proj", "mlp.up_proj"):
        with pytest.raises(CalibrantError, match="run as one layer"):
            container.size(types | {f"model.layers.0.{member}.weight": "none"})


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_other_architectures_load(model_type, tmp_path):
    source = Checkpoint(save_checkpoint(tmp_path / "model", model_type, **SMALL | ARCHITECTURES[model_type]))
    container = COMPRESSED_TENSORS.container_for(source)
    check_written(container, source, "int4", tmp_path / "out")
    matrices = {name for name, shape in source.shapes.items() if len(shape) > 1}
    assert container.slots.keys() | container.left_in_float.keys() == matrices
    assert all(".layers." not in name or name.endswith("gate.weight") for name in container.left_in_float)
    assert all(".layers." in name and not name.endswith("gate.weight") for name in container.slots)


@pytest.mark.parametrize(("activations", "experts"), [("none", "int4"), ("int8", "int8")])
def test_experts_take_a_type_of_their_own(activations, experts, tmp_path):
    source = Checkpoint(save_checkpoint(tmp_path / "model", "qwen3_moe", **SMALL | EXPERTS))
    container = COMPRESSED_TENSORS.container_for(source, activations)
    assert "none" not in container.slots["model.layers.0.mlp.experts.0.up_proj.weight"].options
    types = {name: experts if slot.role is MatrixRole.EXPERT else "int8" for name, slot in container.slots.items()}
    check_written(container, source, types, tmp_path / "out", least_decibels=90 if activations == "none" else 20)


def test_experts_that_are_left_stacked_are_ignored_under_vllms_names(tmp_path):
    source = Checkpoint(save_checkpoint(tmp_path / "model", "granitemoe", num_local_experts=4, **SMALL))
    container = COMPRESSED_TENSORS.container_for(source)
    check_written(container, source, "int4", tmp_path / "out")
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in container.left_in_float
    patterns = [entry.removeprefix("re:") for entry in config_of(tmp_path / "out")["ignore"] if entry.startswith("re:")]
    assert any(re.match(pattern, "model.layers.0.block_sparse_moe.experts.0.gate_proj") for pattern in patterns)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama4_text", {"num_local_experts": 2, "head_dim": 16, "intermediate_size_mlp": 64}, "Llama4TextExperts"),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 40}, "neither stay float nor be quantized"),
    ],
)
def test_experts_that_transformers_would_not_load_are_refused(model_type, settings, message, tmp_path):
    source = Checkpoint(save_checkpoint(tmp_path, model_type, **SMALL | settings))
    with pytest.raises(CalibrantError, match=message):
        COMPRESSED_TENSORS.container_for(source)


def test_a_checkpoint_of_the_base_model_keeps_its_names(tmp_path):
    folder = save_checkpoint(tmp_path / "model", tie_word_embeddings=True, **SMALL)
    edit_tensors(folder, lambda tensors: tensors.update({name[6:]: tensors.pop(name) for name in list(tensors)}))
    source = Checkpoint(folder)
    container = COMPRESSED_TENSORS.container_for(source)
    assert "layers.0.mlp.up_proj.weight" in container.slots
    types = {name: "int4" if "mlp" in name else "int8" for name in container.slots}
    check_written(container, source, types, tmp_path / "out")


def test_a_stored_copy_of_a_tied_head_is_left_out(tmp_path):
    folder = save_checkpoint(tmp_path / "model", tie_word_embeddings=True, **SMALL)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + 0}))
    source = Checkpoint(folder)
    write(COMPRESSED_TENSORS.container_for(source), source, "int4", tmp_path / "out")
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")


def test_layers_that_fit_no_kernel_stay_float_with_those_they_are_fused_with(tmp_path):
    narrow = SMALL | {"intermediate_size": 72, "head_dim": 4, "num_attention_heads": 8, "num_key_value_heads": 1}
    source = Checkpoint(save_checkpoint(tmp_path / "model", **narrow))
    container = COMPRESSED_TENSORS.container_for(source)
    assert {name.split(".")[-2] for name in container.slots} == {"o_proj", "gate_proj", "up_proj"}
    assert "shares a scheme" in container.left_in_float["model.layers.0.self_attn.q_proj.weight"]
    check_written(container, source, "int4", tmp_path / "out")


def test_a_model_of_conv1d_layers_is_sent_to_onnx(tmp_path):
    source = Checkpoint(save_checkpoint(tmp_path, "gpt2", **SMALL))
    with pytest.raises(CalibrantError, match=r"no Conv1D layers.*ONNX"):
        COMPRESSED_TENSORS.container_for(source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 128}, "Use a block size of 64 or 32"),
        ({"block_size": 16}, "It takes: 128, 64, 32"),
        ({"block_size": 32, "activations": "int8"}, "one scale for each row"),
        ({"activations": "int16"}, "not int16"),
    ],
)
def test_what_vllm_does_not_take_is_refused(llama, settings, message):
    with pytest.raises(CalibrantError, match=message):
        COMPRESSED_TENSORS.container_for(llama, **settings)


def test_a_folder_that_would_be_misread_is_refused(llama, tmp_path):
    container = COMPRESSED_TENSORS.container_for(llama)
    with pytest.raises(CalibrantError, match="not in the compressed-tensors format"):
        container.open(llama.folder.path)
    write(container, llama, "int4", tmp_path / "out")
    edit_tensors(tmp_path / "out", lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale"))
    with pytest.raises(CalibrantError, match="made from this model"):
        container.open(tmp_path / "out")
    edit_json(
        tmp_path / "out" / "config.json",
        lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(symmetric=False),
    )
    with pytest.raises(CalibrantError, match="other than symmetric"):
        container.open(tmp_path / "out")
