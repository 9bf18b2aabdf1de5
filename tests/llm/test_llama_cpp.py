"""GGUF files in the real llama.cpp, against transformers and the tokenizers library."""

import shutil
import subprocess
from itertools import cycle

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.llm.formats import GGUF
from tests.llm.checkpoints import TEXT, Checkpoint, edit_json, logits_with, save_checkpoint, write
from tests.support import decibels

pytestmark = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's programs on PATH")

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


def evaluate(file):
    """The tokens of TEXT, and the logits after the last."""
    output = file.with_suffix(".logits")
    options = ["--no-escape", "--no-warmup", "--threads", 1, "--device", "none", "--fit", "off"]
    run("llama-debug", "-m", file, "-p", TEXT, "--save-logits", "--logits-output-dir", output, *options)
    tokens = np.fromfile(output / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    return tokens.tolist(), np.fromfile(output / f"llamacpp-{file.stem}.bin", np.float32)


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
    tokens, logits = evaluate(as_f16(folder))
    assert tokens == AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert decibels(logits_with(folder, {}, tokens)[-1], logits) > 45


def test_every_type_computes_with_the_values_that_were_rounded(tmp_path):
    folder = save_checkpoint(tmp_path / "model")
    source = Checkpoint(folder)
    container = GGUF.container_for(source)
    types = dict(zip(container.slots, cycle(GGUF_TYPES)))
    assert set(types.values()) == set(GGUF_TYPES)
    rounded = write(container, source, types, tmp_path / "mixed.gguf")
    tokens, logits = evaluate(tmp_path / "mixed.gguf")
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
