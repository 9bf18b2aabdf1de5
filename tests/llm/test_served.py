"""What is reported of a GGUF file is what llama.cpp makes of it, with its programs or without."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers

import calibrant
from calibrant import CalibrantError
from calibrant.llm.gguf.kernels import input_rounding
from tests.llm.checkpoints import TEXT, edit_tensors, hide_llama_cpp, save_checkpoint
from tests.llm.families import in_llama_cpp, needs_programs

pytestmark = pytest.mark.usefixtures("few_tokens")

WINDOWS = list(np.random.default_rng(0).integers(0, 500, (8, 1, 64)))
TEST = [window[:, ::-1] for window in WINDOWS[:3]]
DOWN = "model.layers.0.mlp.down_proj.weight"


def with_large_inputs(folder, factor, channels):
    """The same function, in which some channels of the first down projection's input are this much larger."""

    def enlarge(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][channels] *= factor
        tensors[DOWN][:, channels] /= factor

    save_checkpoint(folder, num_hidden_layers=1, max_position_embeddings=128)
    edit_tensors(folder, enlarge)
    return folder


def only_down(type_name):
    return calibrant.Recipe(weights="f16").rule("*.down_proj", weights=type_name)


def test_the_rounding_of_inputs_is_ggmls():
    inputs = np.random.default_rng(0).standard_t(2, (9, 64)).astype(np.float32)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    got = input_rounding("q4_0")(torch.from_numpy(inputs)).numpy()
    np.testing.assert_allclose(got, gguf.dequantize(gguf.quantize(inputs, q8_0), q8_0), rtol=1e-6)


@needs_programs
@pytest.mark.parametrize("type_name", ["q8_0", "q6_k", "q5_1"])
def test_both_ways_report_the_loss_from_rounded_inputs(type_name, tmp_path, monkeypatch):
    folder = with_large_inputs(tmp_path / "model", 300, slice(None, None, 64))
    path = tmp_path / "model.gguf"
    real = calibrant.quantize(folder, WINDOWS, eval_data=TEST, recipe=only_down(type_name), output=path).comparison
    hide_llama_cpp(monkeypatch)
    simulated = calibrant.compare(folder, path, TEST)
    assert simulated.outputs[0].kl_divergence == pytest.approx(real.outputs[0].kl_divergence, rel=0.1)
    monkeypatch.setattr("calibrant.llm.gguf.reading.input_rounding", lambda _: None)
    assert calibrant.compare(folder, path, TEST).outputs[0].kl_divergence < real.outputs[0].kl_divergence / 3


@needs_programs
def test_a_sum_that_overflows_is_a_collapse_both_ways(tmp_path, monkeypatch):
    folder = with_large_inputs(tmp_path / "model", 20_000, slice(32))
    path = tmp_path / "model.gguf"
    assert calibrant.quantize(folder, WINDOWS, recipe=only_down("q5_1"), output=path).comparison.verdict == "collapsed"
    assert not all(np.isfinite(in_llama_cpp(path, word)[1]).all() for word in TEXT.split()[:8])
    hide_llama_cpp(monkeypatch)
    assert calibrant.compare(folder, path, TEST).verdict == "collapsed"


@pytest.mark.parametrize(
    ("factor", "channels", "avoided"),
    [(20_000, slice(32), {"q4_1", "q5_1", "f16"}), (300, slice(1), {"q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k"})],
    ids=["overflow", "one large channel"],
)
@pytest.mark.parametrize("share", [0.34, 0.42, 0.95])
def test_the_mix_avoids_the_types_that_ruin_an_input(factor, channels, avoided, share, tmp_path):
    folder = with_large_inputs(tmp_path / "model", factor, channels)
    size = int(share * (folder / "model.safetensors").stat().st_size / 2)
    assert (
        calibrant.quantize(folder, WINDOWS, target="gguf", max_size=size, verify=False).plan.types[DOWN] not in avoided
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("plain") / "model", tokenizer="llama3", num_hidden_layers=1)
    calibrant.quantize(folder, WINDOWS, weights="q4_0", verify=False, output=folder.with_suffix(".gguf"))
    return folder


def edited(plain, tmp_path, old, new):
    content = plain.with_suffix(".gguf").read_bytes()
    assert old in content
    (tmp_path / "edited.gguf").write_bytes(content.replace(old, new, 1))
    return tmp_path / "edited.gguf"


@needs_programs
def test_the_figures_the_tokens_and_the_speed_are_llama_cpps(plain):
    """Each window ends where another of llama.cpp's programs gave its logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    tokens, _ = in_llama_cpp(plain.with_suffix(".gguf"), "The river")
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    prompts = [tokenizer.decode(tokens[1:count]) for count in range(2, len(tokens) + 1)]
    got = torch.tensor(np.stack([in_llama_cpp(plain.with_suffix(".gguf"), prompt)[1] for prompt in prompts]))
    with torch.no_grad():
        want = model(torch.tensor([tokens])).logits[0, 1:].log_softmax(-1)
    total = float((want.exp() * (want - got.log_softmax(-1))).sum())

    whole, first = (
        calibrant.compare(plain, plain.with_suffix(".gguf"), [np.array([each])]) for each in (tokens, tokens[:1])
    )
    found = whole.outputs[0].kl_divergence * len(tokens) - first.outputs[0].kl_divergence
    assert found == pytest.approx(total, rel=0.02)
    assert re.search(
        r"run on llama.cpp(.|\n)*[\d.]+ tokens a second(.|\n)*100.0% of the checkpoint's tokens", str(whole)
    )


@needs_programs
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"llama-bpe", b"starcoder", "splits"),
        (b"add_bos_token\x07\0\0\0\x01", b"add_bos_token\x07\0\0\0\0", "begins a text"),
    ],
)
def test_other_tokens_in_llama_cpp_lower_the_verdict(plain, tmp_path, old, new, cause):
    tokens = transformers.AutoTokenizer.from_pretrained(plain).encode(TEXT)
    comparison = calibrant.compare(plain, edited(plain, tmp_path, old, new), [np.array([tokens])])
    assert any(cause in each.cause for each in comparison.findings if each.verdict == "different")


@needs_programs
def test_a_file_that_llama_cpp_does_not_load_is_not_passed_on_a_simulation(plain, tmp_path):
    comparison = calibrant.compare(plain, edited(plain, tmp_path, b"llama-bpe", b"unheardof"), TEST)
    assert any("llama.cpp does not run it" in each.cause for each in comparison.findings)
    assert comparison.runtime.execution == "simulated"


@needs_programs
def test_an_odd_vocabulary_is_run_at_any_length(tmp_path):
    folder = save_checkpoint(tmp_path / "model", vocab_size=513, num_hidden_layers=1)
    windows = [WINDOWS[0][:, :length] for length in range(5, 9)]
    result = calibrant.quantize(folder, WINDOWS, eval_data=windows, weights="q8_0", target="gguf")
    assert result.comparison.runtime.execution == "run"
    assert result.comparison.outputs[0].kl_divergence < 1e-3


def test_the_reason_for_staying_float_is_the_true_one(tmp_path):
    folder = save_checkpoint(tmp_path / "model", hidden_size=64, intermediate_size=72, num_hidden_layers=1)
    for options in ({}, {"weights": "q4_0"}):
        result = calibrant.quantize(folder, WINDOWS, target="gguf", verify=False, **options)
        assert "down_proj.weight: its rows of 72 weights are no multiple of 32" in str(result)
    odd = save_checkpoint(tmp_path / "odd", hidden_size=80, intermediate_size=72, num_hidden_layers=1)
    with pytest.raises(CalibrantError, match="Nothing can be quantized"):
        calibrant.quantize(odd, WINDOWS, target="gguf")


@pytest.mark.parametrize("with_weights", [False, True])
def test_an_adapter_is_refused_with_the_way_to_merge_it(with_weights, tmp_path):
    folder = save_checkpoint(tmp_path / "tuned", num_hidden_layers=1)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not with_weights:
        for name in ("model.safetensors", "config.json"):
            (folder / name).unlink()
    with pytest.raises(CalibrantError, match="merge_and_unload"):
        calibrant.quantize(folder, output=tmp_path / "model.gguf")
