import csv
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.hub.folders import chat_checkpoint, sentences
from tests.support import decibels, session

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    return run


def test_policy(example):
    comparison = example("policy.py")["result"].comparison
    assert (comparison.data, comparison.sqnr_db > 30) == ("held-out", True)
    assert [kernel.integer for kernel in comparison.kernels] == [True] * 6
    feed = {"camera": np.zeros((1, 3, 96, 96), "f"), "joints": np.zeros((1, 7), "f")}
    assert session("policy.int8.onnx").run(["actions"], feed)[0].shape == (1, 7)


def test_sentiment(example, download, shared):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    download(name, "model.safetensors")
    example("sentiment.py", shared / "data/sst2/train.tsv")
    with (shared / "data/sst2/dev.tsv").open(encoding="utf-8") as file:
        texts = [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)][:300]
    encoded = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(name)(**encoded).logits.numpy()
    got = session("sentiment.int8.onnx").run(None, {key: value.numpy() for key, value in encoded.items()})[0]
    assert decibels(expected, got) > 31


def test_generation(example, tmp_path, monkeypatch):
    """A tiny model goes through onnxruntime-genai's own builder, and generates there once it is quantized."""
    pytest.importorskip("onnxruntime_genai")
    import torch

    original = chat_checkpoint(tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)
    command = "builder -i checkpoint -o float -p fp32 -e cpu --extra_options hf_token=false"
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    chats = [{"messages": [{"role": "user", "content": text}]} for text in sentences(24)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))

    names = example("generate.py", "float", "chats.jsonl")
    comparison = names["result"].comparison
    assert {kernel.kernel for kernel in comparison.kernels} == {"MatMulNBits"}
    assert comparison.task.name == "language-modelling"
    assert not list(Path("chat-int4").glob("*.data"))
    # Random weights have no sense to keep, but each token should be among those that the float model thinks likely.
    tokens = torch.tensor([[*names["prompt"], *names["answer"]]])
    logits = original(tokens).logits[0, len(names["prompt"]) - 1 : -1]
    ranks = (logits > logits.gather(1, torch.tensor(names["answer"])[:, None].long())).sum(1)
    assert len(names["answer"]) > 5
    assert ranks.max() < 10, ranks
