"""Each kind of output folder loads as it is written, in the library that the manual names. `make libraries` has them.

onnxruntime-genai's is in tests/test_examples.py. A library takes long to start, so one test asks it everything.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import calibrant
from calibrant import Data
from tests.hub.folders import (
    SMALL,
    WORDS,
    chat_checkpoint,
    embedding_checkpoint,
    make,
    save_named_tokenizer,
    save_photos,
    sentences,
    two_tower_checkpoint,
)
from tests.support import decibels, normal

HERE = Path(__file__).parent
LIBRARIES = HERE.parents[1] / ".libraries"
IDS = [[1, 17, 90, 33, 150, 2]]
PROMPTS = {"query": "7 8 ", "document": "9 "}

pytestmark = pytest.mark.skipif(not (LIBRARIES / "installed").exists(), reason="needs `make libraries`")


def ask(command, jobs):
    run = subprocess.run(command, input=json.dumps(jobs, default=str), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


def quantized(folder, data):
    calibrant.quantize(folder, data, verify=False, output=f"{folder}-int8")
    return Path(f"{folder}-int8")


def reranker_checkpoint(folder):
    config = transformers.BertConfig(**SMALL, vocab_size=WORDS, num_labels=1, initializer_range=0.2)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    save_named_tokenizer(folder, ["input_ids", "token_type_ids", "attention_mask"])
    return model


def flan_checkpoint(folder):
    """As in flan-t5-small, the heads do not add up to the model's width."""
    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 3, "num_layers": 1, "d_ff": 64, "feed_forward_proj": "gated-gelu"}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, vocab_size=WORDS, decoder_start_token_id=0)
    ).eval()
    model.generation_config.max_length = 6
    model.save_pretrained(folder)
    save_named_tokenizer(folder, ["input_ids", "attention_mask"])
    return model


def step_logits(model, tokens):
    """The float model's logits for the last four of these tokens."""
    tokens = torch.tensor(tokens)
    if model.config.is_encoder_decoder:
        return model(input_ids=torch.tensor(IDS), decoder_input_ids=tokens).logits[0, -5:-1].numpy()
    return model(tokens).logits[0, -5:-1].numpy()


@torch.no_grad()
def test_folders_load_in_sentence_transformers_optimum_and_transformers_js(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    texts = sentences(48)
    pairs = [{"query": query, "passage": passage} for query, passage in zip(texts, sentences(48, 1), strict=True)]
    rows = np.random.default_rng(0).integers(0, 258, (12, 4, 10))
    tokens = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]
    make(tmp_path / "photos", {"texts.txt": "\n".join(texts)})
    save_photos(tmp_path / "photos", 24)
    embedder = embedding_checkpoint("embedder", {"pooling_mode_mean_tokens": True}, PROMPTS)
    reranker, flan = reranker_checkpoint("reranker"), flan_checkpoint("flan")
    llama, clip = chat_checkpoint("llama"), two_tower_checkpoint("clip")
    data = {"embedder": pairs, "reranker": pairs, "flan": texts, "llama": tokens, "clip": tmp_path / "photos"}
    out = {name: quantized(tmp_path / name, Data(source)) for name, source in data.items()}
    monkeypatch.setattr("calibrant.backends.onnx.save.LARGEST_SINGLE_FILE", 1000)
    calibrant.quantize("./embedder", texts, verify=False, output="large")
    assert Path("large/model.onnx_data").stat().st_size > WORDS * 32

    text = "17 90 33 150"
    questions = [[text, passage] for passage in ("4 5", "61 62", "120 14", "99 98")]
    jobs = [["embed", out["embedder"], [text]], ["embed", tmp_path / "large", [text]]]
    jobs += [["rerank", out["reranker"], questions], ["generate", out["flan"], IDS], ["generate", out["llama"], IDS]]
    *embedded, scores, from_flan, from_llama = ask([LIBRARIES / "bin/python", "-P", HERE / "in_python.py"], jobs)

    for query, document in embedded:
        for vector, prompt in ((query, [7, 8]), (document, [9])):
            states = embedder(torch.tensor([[1, *prompt, *IDS[0][1:]]])).last_hidden_state
            assert 20 < decibels(states.mean(1).numpy(), np.array(vector)) < 80
    ids = torch.tensor([[*IDS[0], *map(int, passage.split()), 2] for _, passage in questions])
    logits = reranker(ids, token_type_ids=(torch.arange(9) >= 6).long().expand(4, 9)).logits[:, 0].numpy()
    assert all(15 < decibels(logits, np.array(each)) < 80 for each in scores)
    for model, (logits, tokens) in ((flan, from_flan), (llama, from_llama)):
        assert 15 < decibels(step_logits(model, tokens), np.array(logits)) < 80

    pixels = normal(2, 3, 32, 32, scale=0.4)
    jobs = [["run", folder, IDS, "last_hidden_state"] for folder in (out["embedder"], tmp_path / "large")]
    jobs += [["run", out["clip"], IDS, "image_embeds", pixels.tolist()]]
    jobs += [["generate", out["flan"], IDS], ["generate", out["llama"], IDS]]
    *states, photos, flan_tokens, llama_tokens = ask(["node", HERE / "in_javascript.mjs", LIBRARIES], jobs)

    expected = embedder(torch.tensor(IDS)).last_hidden_state.numpy()
    assert all(20 < decibels(expected, np.array(each)) < 80 for each in states)
    assert 15 < decibels(clip(torch.tensor(IDS), torch.tensor(pixels)).image_embeds.numpy(), np.array(photos)) < 80
    assert (flan_tokens, llama_tokens) == (from_flan[1], from_llama[1])
