"""Whole runs with `device=`, against those on the CPU."""

import gc

import numpy as np
import pytest
import torch

import calibrant
from calibrant import CalibrantError
from calibrant.flow import walk
from calibrant.llm import prompts, sensitivity, texts
from tests.gpu.conftest import REAL
from tests.llm.checkpoints import GEMMA4, save_checkpoint

SMALL = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 128, "dtype": torch.bfloat16}
TOKENS = list(np.random.default_rng(0).integers(0, 500, (6, 1, 128)))
TEXT = {"data": TOKENS[:4], "eval_data": TOKENS[4:]}
COMPRESSED = {"target": "compressed-tensors"}
RUNS = {
    "a mix of GGUF's types": ("llama", {"tie_word_embeddings": True}, {"target": "gguf", "max_size": "120kB"}),
    "W8A8": ("qwen2", {}, COMPRESSED | {"activations": "int8"}),
    "a mix with experts": ("granitemoe", {"num_local_experts": 3}, COMPRESSED | {"max_size": "205kB"}),
    "carried keys and values": ("gemma4_text", GEMMA4, COMPRESSED | {"max_size": "400kB"}),
}

pytestmark = pytest.mark.filterwarnings("ignore:(NOTICEABLY DIFFERENT|ACCURACY COLLAPSED)")  # the models are random


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    monkeypatch.setattr(walk, "_FEWEST_ROWS", 512)
    monkeypatch.setattr(texts, "_FEWEST_TOKENS", 256)
    monkeypatch.setattr(sensitivity, "TOKENS", 256)
    monkeypatch.setattr(prompts, "LONGEST_PASSAGE", 4)


@pytest.mark.parametrize("run", RUNS)
def test_a_gpu_gives_a_model_as_good_as_the_cpus(gpu, run, tmp_path):
    family, settings, options = RUNS[run]
    folder = save_checkpoint(tmp_path / "float", family, "qwen2", **SMALL | settings)
    output = tmp_path / ("out.gguf" if options["target"] == "gguf" else "out")
    on_cpu = calibrant.quantize(folder, **TEXT, **options).comparison.outputs[0].kl_divergence
    with gpu.running() as used:
        result = calibrant.quantize(folder, **TEXT, **options, device=gpu.name, output=output)
    reported = result.comparison.outputs[0].kl_divergence
    assert reported == pytest.approx(on_cpu, rel=0.35)
    assert calibrant.compare(folder, output, TEXT["eval_data"]).outputs[0].kl_divergence == pytest.approx(
        reported, rel=0.02
    )
    if not REAL:
        assert used.products == {torch.bfloat16, torch.float32}
        gc.collect()
        assert used.held_bytes == 0


@pytest.mark.skipif(REAL == "mps", reason="its peak memory cannot be read")
def test_the_gpu_holds_one_decoder_layer_at_a_time(gpu, tmp_path):
    peaks = []
    for layers in (1, 1, 4) if REAL else (1, 4):  # on a real one, the first run also makes the libraries' workspaces
        sizes = SMALL | {"intermediate_size": 128, "num_hidden_layers": layers}
        folder = save_checkpoint(tmp_path / str(len(peaks)), **sizes)
        with gpu.running() as used:
            calibrant.quantize(folder, TOKENS[:2], weights="int8", verify=False, device=gpu.name, **COMPRESSED)
        peaks.append(used.peak_bytes)
    one_layer = 4 * (3 * 64 * 128 + 3 * 64 * 64)
    assert peaks[-1] - peaks[-2] < 2 * one_layer


@pytest.mark.parametrize(
    ("name", "message"), [("gpu", "Choose from cpu, cuda"), ("cuda:-1", "no device"), ("cuda:99", "is not available")]
)
def test_a_device_that_is_not_there_is_refused_at_once(name, message, tmp_path):
    with pytest.raises(CalibrantError, match=message):
        calibrant.quantize(tmp_path / "no model", device=name, **COMPRESSED)


def test_a_graph_is_sent_to_its_providers(case):
    with pytest.raises(CalibrantError, match="give --provider"):
        calibrant.quantize(case.model, case.data, device="cuda")
