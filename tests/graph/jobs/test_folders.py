"""Folders through each job. onnxruntime-genai's layout is in tests/test_examples.py."""

import gc
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import calibrant
from calibrant import CalibrantError, Data
from calibrant.hub import Layout, ModelFolder
from calibrant.hub.heads import task_of
from tests.hub.folders import SMALL, WORDS, contents, make, save_tokenizer, sentences
from tests.support import build, decibels, session, strict_json


@pytest.fixture
def embedder(tmp_path):
    """As sentence-transformers and transformers.js keep it: the graph in onnx/, beside other forms of the weights."""
    model = build(
        """(int64[N, T] input_ids) => (float[N, T, 48] last_hidden_state) {
            embedded = Gather(table, input_ids)
            last_hidden_state = MatMul(embedded, weight)
        }""",
        table=(WORDS, 64),
        weight=(64, 48),
    )
    files = {
        "config.json": {"architectures": ["BertForTokenClassification"]},
        "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "model.safetensors": "float",
        "onnx/model_fp16.onnx": "float",
    }
    folder = make(tmp_path / "embedder", files)
    save_tokenizer(folder)
    onnx.save(model, folder / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    (tmp_path / "texts.txt").write_text("\n".join(sentences(64)))
    return folder


def test_an_exported_folder_needs_no_pytorch(embedder, tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); from calibrant.cli import main; exit(main())"
    )
    arguments = ["quantize", "embedder", "--data", "texts.txt", "-o", "out", "--json"]
    run = subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert strict_json(run.stdout)["task"]["name"] == "embedding"

    written = contents(tmp_path / "out")
    configs = {"config.json", "modules.json", "1_Pooling/config.json", "tokenizer.json"}
    assert set(written) == {*configs, "onnx/model.onnx", "README.md", "calibrant.json"}
    feed = {"input_ids": np.arange(3, 60)[None]}
    before, after = (session(tmp_path / name / "onnx/model.onnx").run(None, feed)[0] for name in ("embedder", "out"))
    assert 25 < decibels(before, after) < 80


def test_every_job_takes_a_folder(embedder, tmp_path, cli):
    texts = tmp_path / "texts.txt"
    result = calibrant.quantize(embedder, texts, stats=calibrant.calibrate(embedder, texts), output=tmp_path / "out")
    assert f"{result.comparison.sqnr_db:.1f} dB" in (tmp_path / "out/README.md").read_text(encoding="utf-8")
    of_folder = calibrant.compare(embedder, tmp_path / "out", texts)
    assert of_folder.sqnr_db == calibrant.compare(embedder, result, texts).sqnr_db < 80
    assert [
        layer["quantized"] for layer in json.loads(cli("inspect", str(tmp_path / "out"), "--json").out)["layers"]
    ] == [True]

    result.save(tmp_path / "alone.onnx")
    assert (tmp_path / "alone.onnx").read_bytes() == (tmp_path / "out/onnx/model.onnx").read_bytes()
    with pytest.raises(CalibrantError, match="overwrite the input"):
        result.save(embedder / "onnx/model.onnx")


def test_a_bad_output_is_refused_before_the_data_is_read(embedder, tmp_path):
    with pytest.raises(CalibrantError, match="Nothing was replaced"):
        calibrant.quantize(embedder, tmp_path / "missing.txt", output=make(tmp_path / "mine", {"notes": ""}))


def test_a_model_of_parts_is_refused_one_file_before_its_export(tmp_path):
    config = {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
    checkpoint = make(tmp_path / "t5", {"config.json": config, "model.safetensors": ""})
    with pytest.raises(CalibrantError, match="several graphs"):
        calibrant.quantize(checkpoint, output=tmp_path / "t5.onnx")


def test_a_rerankers_checkpoint_becomes_a_folder(tmp_path, monkeypatch, capsys):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(**SMALL, vocab_size=WORDS, num_labels=1, initializer_range=0.1)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path / "reranker")
    save_tokenizer(tmp_path / "reranker")
    pairs = zip(["query", *sentences(64)], ["passage", *sentences(64, seed=1)], strict=True)
    (tmp_path / "pairs.tsv").write_text("\n".join(map("\t".join, pairs)))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    result = calibrant.quantize(tmp_path / "reranker", Data(tmp_path / "pairs.tsv", text_column="query,passage"))
    gc.collect()
    result.save(tmp_path / "out")
    assert (result.comparison.task.name, capsys.readouterr().out) == ("ranking", "")
    assert "bert.encoder.layer.0.output.dense" in [layer.name.partition("/")[0] for layer in result.plan.layers]
    written = contents(tmp_path / "out")
    assert set(written) == {
        "config.json",
        "tokenizer.json",
        "model.onnx",
        "onnx/model.onnx",
        "README.md",
        "calibrant.json",
    }
    assert b"site-packages" not in written["model.onnx"]

    ids = np.random.default_rng(0).integers(3, WORDS, (40, 21))
    ids[:, [0, 10, 20]] = [1, 2, 2]
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.indices(ids.shape)[1] // 11}
    expected = model(**{name: torch.tensor(array) for name, array in feed.items()}).logits.detach().numpy()
    assert 20 < decibels(expected, session(tmp_path / "out/model.onnx").run(["logits"], feed)[0]) < 80

    assert len(list(tmp_path.glob("calibrant-*/reranker"))) == 1
    del result
    gc.collect()
    assert not list(tmp_path.glob("calibrant-*/reranker"))


@pytest.mark.parametrize(
    ("head", "settings", "logits", "reads_pairs", "task"),
    [
        ("ForSequenceClassification", {}, (None, 1), True, "ranking"),
        ("ForSequenceClassification", {"sentence_transformers": {}}, (None, 1), False, "ranking"),
        ("ForSequenceClassification", {"problem_type": "regression"}, (None, 1), False, "regression"),
        ("ForSequenceClassification", {}, (None, 3), True, None),
        ("ForTokenClassification", {}, (None, None, 9), False, "token-classification"),
        ("ForCausalLM", {}, (None, None, 99), False, "language-modelling"),
        ("ForCausalLM", {}, (None, 1, 99), False, None),
        ("ForCausalLM", {}, None, False, None),
    ],
)
def test_the_config_names_the_task_if_the_graph_agrees(tmp_path, head, settings, logits, reads_pairs, task):
    make(tmp_path, {"config.json": {"architectures": [f"Any{head}"], **settings}})
    assert task_of(ModelFolder("model", tmp_path, Layout.ONNX), logits, reads_pairs) == task
