"""GGUF files in the real llama.cpp, against transformers and the tokenizers library."""

import json
import subprocess
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import sentencepiece
import torch
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer
from transformers import AutoModel, AutoTokenizer

import calibrant
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.llm.formats import GGUF
from tests.llm.checkpoints import TEXT, Checkpoint, edit_json, logits_with, save_checkpoint, write
from tests.llm.families import in_llama_cpp, needs_programs
from tests.support import decibels

pytestmark = needs_programs

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e5, "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
MODELS = {
    "SmolLM": ("llama", "smollm", {"tie_word_embeddings": True}),
    "Llama 2": ("llama", "sentencepiece", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "Llama 3": ("llama", "llama3", {"rope_parameters": LLAMA3_ROPE}),
    "Mistral": ("mistral", "tekken", {"head_dim": 32}),
    "Qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "Qwen3": ("qwen3", "qwen2", {"head_dim": 128, "tie_word_embeddings": True, "rms_norm_eps": 1e-3}),
}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def tokenize(file, text):
    printed = run("llama-tokenize", "-m", file, "-p", text, "--ids", "--no-escape", "--log-disable")
    return [int(number) for number in printed.strip("[]\n").split(",")]


def as_f16(folder):
    source = Checkpoint(folder)
    write(GGUF.container_for(source), source, "f16", folder.with_suffix(".gguf"))
    return folder.with_suffix(".gguf")


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_the_tokens_and_logits_of_transformers(name, tmp_path):
    model_type, tokenizer, settings = MODELS[name]
    folder = save_checkpoint(tmp_path / "model", model_type, tokenizer, **settings)
    tokens, logits = in_llama_cpp(as_f16(folder), TEXT)
    assert tokens == AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert decibels(logits_with(folder, {}, tokens)[-1], logits) > 45


def test_every_type_computes_with_the_values_that_were_rounded(tmp_path):
    folder = save_checkpoint(tmp_path / "model", num_hidden_layers=3)
    source = Checkpoint(folder)
    container = GGUF.container_for(source)
    types = dict(zip(container.slots, cycle(GGUF_TYPES)))
    assert set(types.values()) == set(GGUF_TYPES)
    rounded = write(container, source, types, tmp_path / "mixed.gguf")
    tokens, logits = in_llama_cpp(tmp_path / "mixed.gguf", TEXT)
    # llama.cpp may round the activations to 8 bits, which costs far less than these weights do.
    agreement = decibels(logits_with(folder, rounded, tokens)[-1], logits)
    assert agreement > decibels(logits_with(folder, {}, tokens)[-1], logits) + 10


@pytest.mark.parametrize("kind", ["gpt2", "smollm", "llama3", "llama3 with merges", "qwen2", "tekken"])
def test_each_byte_level_tokenizer_splits_alike_around_added_tokens(kind, tmp_path):
    folder = save_checkpoint(tmp_path / "model", tokenizer=kind, num_hidden_layers=1)
    text = f" {TEXT}</s>user<think> {TEXT[::-1]}"
    assert tokenize(as_f16(folder), text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("prepends", [True, False])
def test_the_older_form_of_a_sentencepiece_tokenizer_splits_alike(prepends, tmp_path):
    folder = save_checkpoint(tmp_path / "model", tokenizer="sentencepiece", num_hidden_layers=1)
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    if prepends:
        steps.insert(0, {"type": "Prepend", "prepend": "▁"})
    older = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(older))
    text = f" {TEXT}</s>user{TEXT[::-1]}"
    assert tokenize(as_f16(folder), text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def test_a_sentencepiece_model_splits_by_its_own_scores(tmp_path):
    """As in Llama 2's, runs of spaces merge last, though their ids are low."""
    folder = save_checkpoint(tmp_path / "model", tokenizer="sentencepiece", num_hidden_layers=1)
    proto = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    before = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    for piece in proto.pieces:
        piece.score = -1e9 if len(piece.piece) > 1 and set(piece.piece) == {"▁"} else piece.score
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    text = "a\n    total  the   count"
    want = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text, add_bos=True)
    assert tokenize(as_f16(folder), text) == want != before.encode(text, add_bos=True)


def test_a_model_that_attends_both_ways_does_so(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "qwen2", "qwen2", is_causal=False)
    tokens, logits = in_llama_cpp(as_f16(folder), TEXT)
    assert decibels(logits_with(folder, {}, tokens)[-1], logits) > 45


POOLINGS = {
    "mean": ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda hidden: hidden.mean(0)),
    "cls": ({"pooling_mode": "cls"}, lambda hidden: hidden[0]),
    "last": ({"pooling_mode_lasttoken": True}, lambda hidden: hidden[-1]),
}


def save_embedding_model(folder, pooling, steps=()):
    """As sentence-transformers saves one: without a head, and without the prefix of its tensors."""
    save_checkpoint(folder, "qwen3", "qwen2", head_dim=64, tie_word_embeddings=False)
    AutoModel.from_pretrained(folder).save_pretrained(folder)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *((step, "") for step in steps)]
    listing = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.parametrize("kind", POOLINGS)
def test_an_embedding_model_pools_as_sentence_transformers_does(kind, tmp_path):
    pooling, pool = POOLINGS[kind]
    folder = save_embedding_model(tmp_path / "model", pooling)
    calibrant.quantize(folder, weights="f16", verify=False, output=tmp_path / "model.gguf")
    options = ["--embedding", "--embd-normalize", -1, "--threads", 1, "--save-logits", "--logits-output-dir", tmp_path]
    run("llama-debug", "-m", tmp_path / "model.gguf", "-p", "the river's mouth", *options)
    got = np.fromfile(tmp_path / "llamacpp-model-embeddings.bin", np.float32)
    tokens = AutoTokenizer.from_pretrained(folder).encode("the river's mouth")
    with torch.no_grad():
        want = pool(AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state[0])
    assert decibels(want.numpy(), got) > 45


@pytest.mark.parametrize(
    ("pooling", "steps", "message"),
    [
        ({"pooling_mode_max_tokens": True}, [], "pooling max_tokens"),
        ({"pooling_mode": "mean"}, ["LayerNorm"], "LayerNorm"),
    ],
)
def test_a_pooling_that_llama_cpp_lacks_is_refused(pooling, steps, message, tmp_path):
    with pytest.raises(calibrant.CalibrantError, match=message):
        calibrant.quantize(save_embedding_model(tmp_path / "model", pooling, steps), output=tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["someone/student-of-Phi-3", "delphi3/llama", "someone/modern-bert-teacher"])
def test_the_name_on_the_hub_changes_no_token(name, tmp_path):
    folder = save_checkpoint(tmp_path / "model", num_hidden_layers=1)
    source = Checkpoint(folder)
    source.folder = replace(source.folder, hub_name=name)
    write(GGUF.container_for(source), source, "f16", tmp_path / "model.gguf")
    text = "</s>  the river"
    assert tokenize(tmp_path / "model.gguf", text) == AutoTokenizer.from_pretrained(folder).encode(text)
