"""FP8, NVFP4 and MXFP4 folders, in transformers with the compressed-tensors package."""

from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import calibrant
from calibrant import CalibrantError
from calibrant.core.algorithms import low_bit
from calibrant.torch import load_compressed
from tests.llm.checkpoints import edit_tensors, save_checkpoint

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.usefixtures("few_tokens")

TOKENS = np.random.default_rng(0).integers(0, 500, (12, 1, 64))
CALIBRATION, TEST = list(TOKENS[:8]), list(TOKENS[8:])
SMALL = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 128, "dtype": torch.bfloat16}
SCHEMES = [
    {"weights": "fp8"},
    {"activations": "fp8"},
    {"weights": "nvfp4"},
    {"activations": "nvfp4"},
    {"weights": "mxfp4"},
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its keys are much larger than its queries, so that the two would get different global scales."""
    folder = save_checkpoint(tmp_path_factory.mktemp("llama"), **SMALL)

    def unbalance(tensors):
        tensors["model.layers.0.self_attn.k_proj.weight"] *= 8
        tensors["model.layers.0.self_attn.q_proj.weight"] /= 8

    edit_tensors(folder, unbalance)
    return folder


def quantized(folder, output, **options):
    return calibrant.quantize(
        folder, CALIBRATION, eval_data=TEST, target="compressed-tensors", output=output, **options
    )


def log_probabilities(folder):
    model = load_compressed(folder, dtype=torch.float32)
    with torch.no_grad():
        with suppress(RuntimeError):  # the first call unpacks the weights, and FP4 into bfloat16
            model(torch.tensor(TEST[0]))
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.dtype == torch.bfloat16 else parameter.data
        return model(torch.tensor(np.concatenate(TEST))).logits.log_softmax(-1)


def divergence_in_transformers(folder, output):
    want = log_probabilities(folder)
    return float((want.exp() * (want - log_probabilities(output))).sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", {"weights": "mxfp4"}),
        ("llama", {"activations": "nvfp4"}),
        ("falcon", {"weights": "nvfp4"}),
        ("falcon", {"weights": "int4"}),
        ("falcon", {"activations": "fp8"}),
        ("falcon", {"activations": "int8"}),
    ],
    ids=str,
)
def test_the_printed_line_loads_a_model_that_runs(family, scheme, tmp_path):
    folder = save_checkpoint(tmp_path / "float", family, None, **SMALL | {"dtype": torch.float16})
    line = quantized(folder, tmp_path / "out", **scheme)._loading().removeprefix("Load it with ")
    with torch.no_grad():
        got = eval(line)(torch.tensor(np.concatenate(TEST))).logits.float().log_softmax(-1)
    want = log_probabilities(folder)
    assert (want.exp() * (want - got)).sum(-1).mean() < 0.05


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_transformers_finds_what_was_reported(llama, scheme, tmp_path):
    result = quantized(llama, tmp_path / "out", **scheme)
    reported = result.comparison.outputs[0].kl_divergence
    assert reported == pytest.approx(divergence_in_transformers(llama, tmp_path / "out"), rel=0.1)
    assert reported < (0.002 if "fp8" in scheme.values() else 0.03)
    assert result.comparison.quantized_bytes == (tmp_path / "out/model.safetensors").stat().st_size
    assert calibrant.compare(llama, tmp_path / "out", TEST).outputs == result.comparison.outputs


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_experts_load_too(scheme, tmp_path):
    folder = save_checkpoint(tmp_path / "model", "mixtral", num_local_experts=4, num_hidden_layers=1, **SMALL)
    reported = quantized(folder, tmp_path / "out", **scheme).comparison.outputs[0].kl_divergence
    assert reported == pytest.approx(divergence_in_transformers(folder, tmp_path / "out"), rel=0.2)
    if "nvfp4" in scheme.values():  # whose global scales plain transformers would leave out
        with pytest.raises(ValueError, match="load_compressed"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_what_vllm_joins_has_one_global_scale_and_inputs_have_calibrated_ones(llama, tmp_path):
    quantized(llama, tmp_path / "out", activations="nvfp4")
    tensors = load_file(tmp_path / "out/model.safetensors")
    for layers in (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]):
        for scale in ("weight_global_scale", "input_global_scale"):
            assert len({float(tensors[f"model.layers.0.{layer}.{scale}"]) for layer in layers}) == 1

    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32).requires_grad_(False)
    peaks = {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(lambda _, given, name=name: peaks.update({name: given[0].abs().max()}))
    model(torch.tensor(np.concatenate(CALIBRATION)))
    for name, peak in peaks.items():
        assert 1.5 < 448 * 6 / float(peak * tensors[f"{name}.input_global_scale"]) < 8


@pytest.mark.parametrize("weights", ["fp8", "nvfp4", "mxfp4"])
def test_the_data_helps(llama, weights, tmp_path, monkeypatch):
    solved = quantized(llama, tmp_path / "solved", weights=weights).comparison.outputs[0]
    monkeypatch.setattr(
        "calibrant.llm.solving.round_blocks", lambda matrix, number, *_: low_bit.round_blocks(matrix, number)
    )
    assert (
        solved.kl_divergence
        < 0.9 * quantized(llama, tmp_path / "blind", weights=weights).comparison.outputs[0].kl_divergence
    )


def test_a_mix_takes_floats_only_where_a_rule_names_them(llama, tmp_path):
    recipe = calibrant.Recipe().rule("*.down_proj", weights="nvfp4").rule("*.o_proj", weights="fp8")
    result = quantized(llama, tmp_path / "out", recipe=recipe, max_size=190_000)
    floats = {name.split(".")[-2] for name, kind in result.plan.types.items() if "fp" in kind}
    assert floats == {"down_proj", "o_proj"}
    reported = result.comparison.outputs[0].kl_divergence
    assert reported == pytest.approx(divergence_in_transformers(llama, tmp_path / "out"), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "mxfp4", "activations": "nvfp4"}, "takes no mxfp4 weights"),
        ({"weights": "int4", "activations": "fp8"}, "takes no int4 weights"),
        ({"activations": "nvfp4", "block_size": 32}, "each 16 weights"),
        ({"weights": "fp8", "block_size": 32}, "Leave out --block-size"),
    ],
)
def test_what_vllm_has_no_scheme_for_is_refused(llama, options, message, tmp_path):
    with pytest.raises(CalibrantError, match=message):
        quantized(llama, tmp_path / "out", **options)
