"""Every kind of architecture goes through a template from llama.cpp's converter, and is judged in llama.cpp."""

import gguf
import numpy as np
import pytest
import torch
import transformers

import calibrant
from calibrant import CalibrantError
from calibrant.hub import find_folder
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.gguf import converter
from tests.llm.checkpoints import edit_json, hide_llama_cpp
from tests.llm.families import FAMILIES, in_llama_cpp, needs_converter, needs_programs, save_family
from tests.support import decibels

pytestmark = [needs_converter, pytest.mark.usefixtures("few_tokens")]

WINDOWS = list(np.random.default_rng(0).integers(3, 400, (4, 1, 64)))
PROMPT = "The river's mouth isn't far: we'll walk"
# The converter turns these within each head, so their rows are not the checkpoint's.
UNMATCHED = {"deepseek_v3": ["blk.0.attn_k_b.weight", "blk.1.attn_k_b.weight"]}


def values_in(file):
    tensors = gguf.GGUFReader(file).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def agreement_with_transformers(folder, file):
    tokens, logits = in_llama_cpp(file, PROMPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return decibels(model(torch.tensor([tokens])).logits[0, -1].numpy(), logits)


@needs_programs
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_transformers(family, convert, tmp_path):
    """In float, within the precision of 16 bits. Solved, each tensor stays near the converter's, and the logits too."""
    folder = save_family(tmp_path / "model", family)
    options = {"template": convert(folder), "verify": False}
    calibrant.quantize(folder, WINDOWS, weights="f16", output=tmp_path / "float.gguf", **options)
    assert agreement_with_transformers(folder, tmp_path / "float.gguf") > 35

    result = calibrant.quantize(folder, WINDOWS, weights="q8_0", output=tmp_path / "solved.gguf", **options)
    assert [
        layer.name for layer in result.plan.layers if "without data" in layer.reason and "embed" not in layer.name
    ] == UNMATCHED.get(family, [])
    assert result.comparison.weights.integer_bytes_share > 0.8
    want, got = values_in(options["template"]), values_in(tmp_path / "solved.gguf")
    assert want.keys() == got.keys()
    assert min(decibels(want[name], got[name]) for name in want if want[name].any()) > 20
    assert agreement_with_transformers(folder, tmp_path / "solved.gguf") > 10


@needs_programs
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss", "gpt2", "granitemoe", "gemma4_text", "bloom"])
def test_the_simulation_finds_what_llama_cpp_does(family, convert, tmp_path, monkeypatch):
    """These have permuted columns, turned experts, Conv1D, split stacks, more tables and joined heads."""
    folder = save_family(tmp_path / "model", family)
    options = {"template": convert(folder), "eval_data": [window[:, ::-1] for window in WINDOWS], "weights": "q4_0"}
    real = calibrant.quantize(folder, WINDOWS, target="gguf", **options).comparison
    hide_llama_cpp(monkeypatch)
    simulated = calibrant.quantize(folder, WINDOWS, target="gguf", **options).comparison
    assert [each.runtime.execution for each in (real, simulated)] == ["run", "simulated"]
    assert simulated.outputs[0].kl_divergence == pytest.approx(real.outputs[0].kl_divergence, rel=0.15, abs=5e-5)


def test_experts_that_are_stored_turned_and_have_biases_are_solved(convert, tmp_path, monkeypatch):
    folder = save_family(tmp_path / "model", "gpt_oss")
    template = convert(folder)
    hide_llama_cpp(monkeypatch)
    recipe = calibrant.Recipe(weights="f16").rule("*.experts.*", weights="q4_0")
    options = {"template": template, "target": "gguf", "recipe": recipe, "eval_data": WINDOWS}
    solved = calibrant.quantize(folder, WINDOWS, **options).comparison.outputs[0]
    monkeypatch.setattr("calibrant.llm.solving.validated", lambda *_: (None, 0.0))
    assert (
        solved.kl_divergence < 0.8 * calibrant.quantize(folder, WINDOWS, **options).comparison.outputs[0].kl_divergence
    )


def test_some_of_a_layers_experts_matrices_can_stay_float(convert, tmp_path):
    folder = save_family(tmp_path / "model", "mixtral")
    options = {"template": convert(folder), "verify": False, "output": tmp_path / "model.gguf"}
    calibrant.quantize(folder, WINDOWS, weights="q4_0", exclude="*.0.*.w1", **options)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert [types[f"blk.0.ffn_{name}.weight"] for name in ("gate_exps", "up_exps", "gate_inp")] == [
        "F16",
        "Q4_0",
        "F32",
    ]
    with pytest.raises(CalibrantError, match="must all have one type"):
        calibrant.quantize(folder, WINDOWS, weights="q4_0", exclude="*.experts.0.w1", **options)


@needs_programs
def test_one_command_runs_the_converter_and_leaves_only_the_file(tmp_path):
    folder = save_family(tmp_path / "private name", "gemma2")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = calibrant.quantize(folder, WINDOWS, weights="q8_0", output=tmp_path / "model.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "private name"]
    assert b"rivate" not in (tmp_path / "model.gguf").read_bytes()
    assert agreement_with_transformers(folder, tmp_path / "model.gguf") > 20
    compared = calibrant.compare(folder, tmp_path / "model.gguf", WINDOWS)
    assert compared.outputs[0].kl_divergence == pytest.approx(result.comparison.outputs[0].kl_divergence, rel=1)


@needs_programs
def test_a_granite_that_transformers_saved_is_converted_rightly_or_refused_at_once(convert, tmp_path):
    folder = save_family(tmp_path / "model", "granitemoehybrid")
    edit_json(folder / "config.json", lambda config: config.update(layer_types=["linear_attention", "full_attention"]))
    with pytest.raises(CalibrantError, match=r"does not load the model's template.*ssm_in"):
        calibrant.quantize(folder, WINDOWS, template=convert(folder), output=tmp_path / "model.gguf")
    staged = converter._staged(CheckpointFiles(find_folder(folder, checkpoint=True)), tmp_path / "staged")
    assert agreement_with_transformers(folder, convert(staged)) > 30
