import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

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
        sentences = [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)][:300]
    encoded = AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_token_type_ids=False, return_tensors="pt"
    )
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(name)(**encoded).logits.numpy()
    got = session("sentiment.int8.onnx").run(None, {key: value.numpy() for key, value in encoded.items()})[0]
    assert decibels(expected, got) > 31


def test_generation(example, download, shared, capsys):
    download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    comparison = example("generate.py", shared / "data/wikitext2/wiki.valid.raw", 10)["result"].comparison
    assert "Paris" in capsys.readouterr().out.splitlines()[-1]
    assert {kernel.kernel for kernel in comparison.kernels} == {"MatMulNBits"}
    assert comparison.outputs[0].quantized_perplexity < 1.25 * comparison.outputs[0].float_perplexity
