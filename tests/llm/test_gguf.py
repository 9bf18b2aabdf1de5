"""GGUF files as the `gguf` package reads them, and the checkpoints that are refused."""

import random
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from calibrant import CalibrantError
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.errors import CalibrantWarning
from calibrant.llm import tensors
from calibrant.llm.container import MatrixRole
from calibrant.llm.formats import GGUF
from calibrant.llm.gguf.vocabulary import vocabulary_keys
from calibrant.llm.shards import Shards
from tests.llm.checkpoints import TEMPLATE, Checkpoint, edit_json, edit_tensors, save_checkpoint, write

EMBEDDING = "model.embed_tokens.weight"
QUERIES = "model.layers.0.self_attn.q_proj.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    settings = {"intermediate_size": 96, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return Checkpoint(save_checkpoint(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, **settings))


@pytest.fixture(scope="module")
def container(source):
    return GGUF.container_for(source)


@pytest.fixture
def folder(source, tmp_path):
    """A copy of the checkpoint, to be changed."""
    return shutil.copytree(source.folder.path, tmp_path / "model")


def written_keys(folder):
    source = Checkpoint(folder)
    write(GGUF.container_for(source), source, "f16", folder.with_suffix(".gguf"))
    return {key: field.contents() for key, field in gguf.GGUFReader(folder.with_suffix(".gguf")).fields.items()}


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_has_the_promised_size_and_reads_back(source, container, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 25_000)
    choices = random.Random(seed)
    types = {name: choices.choice(list(slot.options)) for name, slot in container.slots.items()}
    rounded = write(container, source, types, tmp_path / "out.gguf")
    assert container.size(types) == (tmp_path / "out.gguf").stat().st_size
    written = container.open(tmp_path / "out.gguf")
    assert written.types == types
    for name in source.shapes:
        stored = source.read(name).astype(np.float16 if name in types else np.float32)
        expected = rounded.get(name, stored)
        np.testing.assert_array_equal(written.read(name), expected)
        np.testing.assert_array_equal(written.read(name, slice(30, 70)), expected[30:70])


def test_a_slot_offers_the_types_that_divide_its_rows(container):
    assert set(container.slots[QUERIES].options) == set(GGUF_TYPES)
    assert set(container.slots[DOWN].options) == {"mxfp4", "q4_0", "iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0", "f16"}
    assert container.slots[DOWN].options["q4_0"].size == 256 * 3 * 18
    assert list(container.slots[QUERIES].options)[:: len(GGUF_TYPES) - 1] == ["iq2_xxs", "f16"]
    with pytest.raises(CalibrantError, match="rows of 96 values, cannot be q4_k"):
        container.size(dict.fromkeys(container.slots, "q4_k"))


def test_a_later_run_goes_on_from_the_parts_that_are_whole(source, container, tmp_path):
    types = dict.fromkeys(container.slots, "q4_0")
    rounded = write(container, source, types, tmp_path / "first.gguf")
    shards = Shards(tmp_path / "first.gguf.parts")
    cut_short = next(shards.folder.glob("*q_proj*"))
    cut_short.write_bytes(cut_short.read_bytes()[:-1])
    assert types.keys() - shards.types().keys() == {QUERIES}

    later = GGUF.container_for(source)
    with pytest.raises(CalibrantError, match="q_proj"):
        later.finish(shards, types, tmp_path / "second.gguf")
    assert not list(tmp_path.glob("*second*"))

    halves = np.split(source.read(QUERIES).astype(np.float32), 2)
    later.store(shards, QUERIES, (round_blocks(half, GGUF_TYPES["q4_0"]) for half in halves))
    np.testing.assert_array_equal(later.restore(shards, QUERIES, slice(100, 300)), rounded[QUERIES][100:])
    later.finish(shards, types, tmp_path / "second.gguf")
    assert (tmp_path / "second.gguf").read_bytes() == (tmp_path / "first.gguf").read_bytes()
    with pytest.raises(CalibrantError, match="no iq4_nl version"):
        later.finish(shards, types | {QUERIES: "iq4_nl"}, tmp_path / "second.gguf")


def test_a_part_of_another_format_version_is_not_trusted(tmp_path):
    Shards(tmp_path).put("a/b", "q4_0", {"packed": np.zeros((1, 18), np.uint8)})
    assert Shards(tmp_path).types() == {"a/b": "q4_0"}
    save_file({"packed": np.zeros(1)}, next(tmp_path.iterdir()), {"format_version": "2", "type": "q4_0"})
    assert Shards(tmp_path).types() == {}


def test_a_changed_norm_is_written_in_place_of_the_stored_one(container, tmp_path):
    shards = Shards(tmp_path / "parts")
    shards.put_values("model.norm.weight", np.arange(256.0))
    container.finish(shards, dict.fromkeys(container.slots, "f16"), tmp_path / "out.gguf")
    np.testing.assert_array_equal(container.open(tmp_path / "out.gguf").read("model.norm.weight"), np.arange(256))
    assert shards.types() == {}


def test_special_tokens_and_the_template_are_in_the_file(folder):
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=[7, 1, 8, 9]))
    with pytest.warns(CalibrantWarning, match="three end tokens"):
        keys = written_keys(folder)
    assert [keys[f"tokenizer.ggml.{kind}_token_id"] for kind in ("bos", "eos", "eot", "eom")] == [0, 1, 7, 8]
    assert keys["tokenizer.chat_template"] == TEMPLATE
    kinds = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert [kinds[token] for token in ("a", "</s>", "<think>", "[PAD511]")] == [1, 3, 4, 5]


def test_named_templates_are_kept(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    keys = written_keys(folder)
    assert keys["tokenizer.chat_template"] == TEMPLATE
    assert keys["tokenizer.chat_template.tool_use"] == "{{ tools }}"


def test_the_context_ends_with_a_sliding_window(folder):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 100}
    edit_json(folder / "config.json", lambda config: config.update(mistral))
    with pytest.warns(CalibrantWarning, match="sliding window"):
        assert written_keys(folder)["llama.context_length"] == 100


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(folder, factor):
    edit_tensors(folder, lambda stored: stored.update({"lm_head.weight": stored[EMBEDDING] * factor}))
    container = GGUF.container_for(Checkpoint(folder))
    assert any(slot.role is MatrixRole.HEAD for slot in container.slots.values()) == (factor == 2)


def test_smollm2_is_recognised_by_its_own_file_and_not_by_its_class(folder, download):
    """transformers rebuilds this tokenizer as GPT-2's, without the splitting of digits."""
    files = ("tokenizer.json", "tokenizer_config.json")
    published = download("HuggingFaceTB/SmolLM2-135M-Instruct", *files)
    for file in files:
        shutil.copyfile(published / file, folder / file)
    with pytest.raises(CalibrantError, match="only 512 rows"):
        GGUF.container_for(Checkpoint(folder))
    edit_json(folder / "config.json", lambda config: config.update(vocab_size=49152))
    assert vocabulary_keys(Checkpoint(folder))["tokenizer.ggml.pre"] == "smollm"


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


LLAMA3_ROPE = rope("llama3", factor=2.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "the model type 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        (rope("dynamic", factor=2.0), "rope type 'dynamic'"),
        (rope("yarn", factor=2.0, original_max_position_embeddings=256, beta_fast=8.0), "beta_fast = 8"),
        (rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor = 0.5"),
        ({"model_type": "qwen3", "architectures": None} | LLAMA3_ROPE, "rope type 'llama3'"),
        ({"model_type": "qwen2", "architectures": None, "head_dim": 32}, "head_dim of 32"),
        ({"attention_bias": True}, "lacks .*q_proj.bias"),
        ({"tie_word_embeddings": False}, "lacks 'lm_head.weight'"),
        ({"intermediate_size": 128}, "config.json implies"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized already"),
    ],
)
def test_a_config_that_llama_cpp_would_compute_differently_is_refused(folder, changes, message):
    edit_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(CalibrantError, match=message):
        GGUF.container_for(Checkpoint(folder))


def test_an_unknown_tensor_is_refused_and_stored_frequencies_are_not(folder):
    edit_tensors(folder, lambda stored: stored.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32)}))
    GGUF.container_for(Checkpoint(folder))
    edit_tensors(folder, lambda stored: stored.update({"model.norm.bias": np.ones(256)}))
    with pytest.raises(CalibrantError, match=r"does not use: 'model\.norm\.bias'"):
        GGUF.container_for(Checkpoint(folder))


def ends_twice(tokenizer):
    ending = [{"SpecialToken": {"id": "</s>", "type_id": 0}}] * 2
    tokenizer["post_processor"]["single"] += ending
    tokenizer["post_processor"]["special_tokens"] = {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"}), "unknown way.*Lowercase"),
        (lambda tokenizer: tokenizer["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True), "unknown way"),
        (lambda tokenizer: tokenizer["model"].update(ignore_merges=True), "unknown way"),
        (lambda tokenizer: tokenizer["model"].update(dropout=0.1), "dropout"),
        (lambda tokenizer: tokenizer["model"].update(type="WordLevel", unk_token="a"), "WordLevel"),
        (lambda tokenizer: tokenizer["added_tokens"][-1].update(lstrip=True), "<think>"),
        (lambda tokenizer: tokenizer.pop("model"), "did not load"),
        (ends_twice, "adds other tokens"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(folder, change, message):
    edit_json(folder / "tokenizer.json", change)
    with pytest.raises(CalibrantError, match=message):
        GGUF.container_for(Checkpoint(folder))


def test_merges_that_scores_cannot_express_are_refused(tmp_path):
    folder = save_checkpoint(tmp_path, tokenizer="sentencepiece", num_hidden_layers=1)
    (folder / "tokenizer.model").unlink()
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop(0))
    with pytest.raises(CalibrantError, match="never merges"):
        GGUF.container_for(Checkpoint(folder))


def test_a_checkpoint_without_a_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CalibrantError, match="has no tokenizer"):
        GGUF.container_for(Checkpoint(folder))


def test_a_weight_beyond_float16_leaves_the_earlier_file(folder):
    edit_tensors(folder, lambda stored: stored.update({DOWN: np.full((256, 96), 1e6, np.float32)}))
    folder.with_suffix(".gguf").write_text("earlier")
    with pytest.raises(CalibrantError, match="too large for float16"):
        written_keys(folder)
    assert folder.with_suffix(".gguf").read_text() == "earlier"


@pytest.mark.parametrize("kept", [0, 3, 100, 5000, -100])
def test_a_file_that_was_cut_short_is_refused(source, container, kept, tmp_path):
    file = tmp_path / "out.gguf"
    write(container, source, "f16", file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(CalibrantError, match="damaged"):
        container.open(file)
